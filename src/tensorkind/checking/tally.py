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
from tensorkind.numerics.compare import Comparison, compare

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

    def add(self, link: Link, pairs: Sequence[tuple[Array, Array]], start: int, tolerance: Tolerance) -> list[float]:
        """Takes both sides' values for consecutive samples, and returns each sample's SNR."""
        is_regular = len({(ours.shape, theirs.shape) for ours, theirs in pairs}) == 1
        stacks = [np.stack(side) for side in zip(*pairs, strict=True)] if is_regular else []
        aligned = link.stacked(len(pairs)).aligned(*stacks) if is_regular else None
        found = compare(*aligned, rtol=tolerance.rtol or 0, atol=tolerance.atol or 0) if aligned else None
        is_ordinary = aligned and aligned[0].dtype == aligned[1].dtype == np.float32 and np.isfinite(aligned).all()
        if len(pairs) > 1 and not is_ordinary:
            return [snr for index, pair in enumerate(pairs, start) for snr in self.add(link, [pair], index, tolerance)]
        self.samples += len(pairs)
        if aligned is None or found is None:
            self.identical = False
            conflict = f"its shape is {format_shape(pairs[0][1].shape)}, against {format_shape(pairs[0][0].shape)}"
            self.shape_conflict = self.shape_conflict or conflict
            snrs = [-math.inf]
        else:
            snrs = self._add_aligned(link, *aligned, found)
        self.worst = min(self.worst, *((snr, index) for index, snr in enumerate(snrs, start)))
        return snrs

    def _add_aligned(self, link: Link, actual: Array, expected: Array, found: Comparison) -> list[float]:
        nonfinite = found.nan_mismatches + found.inf_mismatches
        is_blank = actual.dtype.kind in "fc" and not found.signal_energy and not nonfinite
        self.values += found.count
        self.numbers += found.count - (int(np.isnan(expected).sum()) if is_blank else 0)
        self.signal += found.signal_energy
        self.error += found.error_energy
        self.max_abs_error = max(self.max_abs_error, found.max_abs_error)
        self.identical &= found.identical and link.reference.encoding.dtype == link.candidate.encoding.dtype
        self.mismatches += found.mismatches
        self.nonfinite_mismatches += nonfinite
        if not link.coarser.is_exact and actual.size and _is_classifier_shaped(actual[0]):
            winners = [side.reshape(math.prod(side.shape[:2]), -1).argmax(1) for side in (actual, expected)]
            self.rows += len(winners[0])
            self.same_top += int(np.count_nonzero(winners[0] == winners[1]))
        signals, errors = [found.signal_energy], [found.error_energy]
        if len(actual) > 1:
            rows = (
                side.reshape(len(actual), side[0].size)
                for side in (expected, np.subtract(actual, expected, dtype=float))
            )
            signals, errors = (np.einsum("ij,ij->i", side, side, dtype=float).tolist() for side in rows)
        self.largest_sample_error = max(self.largest_sample_error, *errors)
        if nonfinite or (found.mismatches and not found.error_energy):
            return [-math.inf]
        return list(map(decibels, signals, errors))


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
        outputs = [OutputTally() for _ in links]
        snrs = [
            output.add(
                link, [(ours[link.names[0]], theirs[link.names[1]]) for ours, theirs in results], start, tolerance
            )
            for output, link in zip(outputs, links, strict=True)
        ]
        lowest = ((min(each), index) for index, each in enumerate(zip(*snrs, strict=True), start))
        return cls(outputs, sorted(lowest)[:_WORST_KEPT])

    def merge(self, later: "Tally") -> None:
        for ours, theirs in zip(self.outputs, later.outputs, strict=True):
            ours.merge(theirs)
        self.worst = sorted(self.worst + later.worst)[:_WORST_KEPT]
