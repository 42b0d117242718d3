"""Output errors summed over samples, in constant memory. Tallies of consecutive samples merge into one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorkind.checking.encoding import Array
from tensorkind.checking.links import Link
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides import Values
from tensorkind.dtypes import format_shape
from tensorkind.numerics.compare import compare

_WORST_KEPT = 32


def decibels(signal: float, error: float) -> float:
    if not error:
        return math.inf
    return 10 * math.log10(ratio) if (ratio := signal / error) > 0 else -math.inf


@dataclass
class OutputTally:
    samples: int = 0
    values: int = 0
    numbers: int = 0  # the values that are not NaN on both sides
    signal: float = 0.0
    error: float = 0.0
    largest_sample_error: float = 0.0
    max_abs_error: float = 0.0
    identical: bool = True
    mismatches: int = 0  # beyond the user's tolerance, or unequal if there is none
    nonfinite_mismatches: int = 0
    shape_conflict: str | None = None
    worst: tuple[float, int] = (math.inf, 0)  # a sample's SNR and its index
    rows: int = 0
    same_top: int = 0

    @property
    def snr_db(self) -> float:
        return decibels(self.signal, self.error)

    def merge(self, later: "OutputTally") -> None:
        for name in (
            "samples",
            "values",
            "numbers",
            "signal",
            "error",
            "mismatches",
            "nonfinite_mismatches",
            "rows",
            "same_top",
        ):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.largest_sample_error = max(self.largest_sample_error, later.largest_sample_error)
        self.max_abs_error = max(self.max_abs_error, later.max_abs_error)
        self.identical &= later.identical
        self.shape_conflict = self.shape_conflict or later.shape_conflict
        self.worst = min(self.worst, later.worst)

    def add(self, link: Link, reference: Array, candidate: Array, index: int, tolerance: Tolerance) -> float:
        """Returns the sample's SNR."""
        self.samples += 1
        aligned = link.aligned(reference, candidate)
        snr = -math.inf
        if aligned is None:
            self.identical = False
            conflict = f"its shape is {format_shape(candidate.shape)}, against {format_shape(reference.shape)}"
            self.shape_conflict = self.shape_conflict or conflict
        else:
            actual, expected = aligned
            found = compare(actual, expected, rtol=tolerance.rtol or 0, atol=tolerance.atol or 0)
            nonfinite = found.nan_mismatches + found.inf_mismatches
            is_blank = actual.dtype.kind in "fc" and not found.signal_energy and not nonfinite
            self.values += found.count
            self.numbers += found.count - (int(np.isnan(expected).sum()) if is_blank else 0)
            self.signal += found.signal_energy
            self.error += found.error_energy
            self.largest_sample_error = max(self.largest_sample_error, found.error_energy)
            self.max_abs_error = max(self.max_abs_error, found.max_abs_error)
            self.identical &= found.identical and link.reference.encoding.dtype == link.candidate.encoding.dtype
            self.mismatches += found.mismatches
            self.nonfinite_mismatches += nonfinite
            if not nonfinite and (found.error_energy or not found.mismatches):
                snr = decibels(found.signal_energy, found.error_energy)
            if not link.coarser.is_exact and actual.size and _is_classifier_shaped(actual):
                scores = actual.reshape(len(actual), -1), expected.reshape(len(actual), -1)
                self.rows += len(actual)
                self.same_top += int(np.count_nonzero(scores[0].argmax(1) == scores[1].argmax(1)))
        self.worst = min(self.worst, (snr, index))
        return snr


def _is_classifier_shaped(values: Array) -> bool:
    """[batch, classes], perhaps with axes of size 1."""
    return values.dtype.kind == "f" and values.ndim >= 2 and 1 < max(values.shape[1:]) == math.prod(values.shape[1:])


@dataclass
class Tally:
    outputs: list[OutputTally]
    worst: list[tuple[float, int]] = field(default_factory=list)  # the lowest SNRs of any output, with their samples

    @classmethod
    def of(
        cls, links: Sequence[Link], results: Sequence[tuple[Values, Values]], start: int, tolerance: Tolerance
    ) -> "Tally":
        tally = cls([OutputTally() for _ in links])
        for index, (reference, candidate) in enumerate(results, start):
            snrs = [
                output.add(link, reference[link.reference.name], candidate[link.candidate.name], index, tolerance)
                for output, link in zip(tally.outputs, links, strict=True)
            ]
            tally.worst.append((min(snrs), index))
        tally.worst = sorted(tally.worst)[:_WORST_KEPT]
        return tally

    def merge(self, later: "Tally") -> None:
        for ours, theirs in zip(self.outputs, later.outputs, strict=True):
            ours.merge(theirs)
        self.worst = sorted(self.worst + later.worst)[:_WORST_KEPT]
