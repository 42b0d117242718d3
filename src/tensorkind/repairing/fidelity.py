"""How much of the reference's outputs a mix keeps, and whether that meets the target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkind.checking.encoding import Encoding
from tensorkind.checking.judging.outputs import Background, judge_output
from tensorkind.checking.judging.status import Status
from tensorkind.checking.measuring.figures import OutputError
from tensorkind.checking.measuring.output_loss import Watched, loss_of
from tensorkind.checking.pairing.pairs import End, Pair
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides.protocol import Sample, Values
from tensorkind.dtypes import SCALARS
from tensorkind.numerics.compare import compare

_TOTAL_LOSS = 1e6  # as a share of the signal; it stands for NaN and the like
_MOST_OCTAVES, _FINEST_OCTAVES = 14.9, 1 / 32  # 90 dB, to a fifth of a decibel


@dataclass(frozen=True)
class Fidelity:
    errors: Sequence[OutputError]
    loss: float  # one number that falls as the target comes nearer
    met: Sequence[bool]  # by each output

    @property
    def is_met(self) -> bool:
        return all(self.met)


@dataclass(frozen=True)
class Target:
    watched: Sequence[Watched]
    tolerance: Tolerance
    background: Background

    @classmethod
    def of(cls, watched: Sequence[Watched], tolerance: Tolerance, precision: float, *, is_invented: bool) -> Target:
        """Faulty operators are always replaced, so what is left is rounding."""
        faithful = frozenset({Status.ROUNDING})
        return cls(watched, tolerance, Background(precision, is_invented, faithful, is_seen=True, may_flip=True))

    def measure(
        self, samples: Sequence[Sample], expected: Sequence[Values], actual: Sequence[Values], stretch: float = 1.0
    ) -> Fidelity:
        """`stretch` multiplies the errors, to leave room for other samples."""
        errors = []
        for watched in self.watched:
            pair = watched.pair
            values = [(a[pair.names[0]], b[pair.names[1]]) for a, b in zip(expected, actual, strict=True)]
            if watched.labels is not None:
                watched = replace(watched, labels=watched.labels[[sample.index for sample in samples]])
            aligned = [pair.aligned(*each) for each in values] if stretch != 1 and not pair.coarser.is_exact else [None]
            if all(aligned):
                with np.errstate(invalid="ignore", over="ignore"):
                    values = [
                        (b, np.where(a == b, a, b + (a - b) * np.float32(stretch))) for a, b in filter(None, aligned)
                    ]
                ours, theirs = (End(end.name, Encoding(SCALARS["float32"]), end.grid) for end in pair.ends)
                watched = replace(watched, pair=Pair(ours, theirs))
            errors.append(loss_of(watched, values, 0, self.tolerance)[0].figures(watched))
        met = [judge_output(error, self.background, self.tolerance).verdict.passes for error in errors]
        return Fidelity(errors, sum(map(self._loss, errors)), met)

    def allowed_loss(self, samples: Sequence[Sample], expected: Sequence[Values], actual: Sequence[Values]) -> float:
        """At which errors like these would just meet the target. NaN if no share of them would."""
        allowed, low, high = math.nan, -_MOST_OCTAVES, 1.0
        while high - low > _FINEST_OCTAVES:
            middle = (low + high) / 2
            found = self.measure(samples, expected, actual, 2.0**middle)
            allowed, low, high = (found.loss, middle, high) if found.is_met else (allowed, low, middle)
        return allowed

    def error_energy(self, expected: Values, actual: Values) -> float:
        """Of one sample; infinite if an output has lost its shape or its numbers."""
        aligned = [w.pair.aligned(expected[w.pair.names[0]], actual[w.pair.names[1]]) for w in self.watched]
        found = [compare(*each) for each in aligned if each]
        is_broken = len(found) < len(aligned) or any(each.nan_mismatches or each.inf_mismatches for each in found)
        return math.inf if is_broken else sum(each.error_energy for each in found)

    @property
    def is_counted(self) -> bool:
        return self.tolerance.min_top1 is not None or any(watched.labels is not None for watched in self.watched)

    def _loss(self, error: OutputError) -> float:
        survival = error.survival
        if error.nonfinite or error.shape_conflict:
            return _TOTAL_LOSS
        if error.is_exact:
            return 1 - survival.top1 if survival.top1 is not None else float(bool(error.mismatches))
        if self.tolerance.limits_values:
            return _share(error.snr_db)
        if survival.kl is not None and self.tolerance.limits_choices:
            return survival.kl
        return sum(
            map(_share, (survival.whole_db, min(survival.parts_db, survival.rough_parts_db), survival.parts_level_db))
        )


def _share(db: float) -> float:
    return 10 ** (-max(db, -10 * math.log10(_TOTAL_LOSS)) / 10)
