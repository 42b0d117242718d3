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
# Errors have a long tail, so a few samples more often understate them: passing needs twice this margin.
_STANDARD_ERRORS, _FEWEST_TO_FORETELL = 3, 8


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
    def of(cls, watched: Sequence[Watched], tolerance: Tolerance, precision: float, *, is_invented: bool) -> "Target":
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

    def foretell(
        self, samples: Sequence[Sample], expected: Sequence[Values], actual: Sequence[Values], stretch: float
    ) -> bool | None:
        """Whether more samples would meet the target, if these few leave no doubt. A count of decisions always does."""
        spread = 0.0
        for pair in (watched.pair for watched in self.watched):
            aligned = [pair.aligned(a[pair.names[0]], b[pair.names[1]]) for a, b in zip(expected, actual, strict=True)]
            errors = [compare(*each).error_energy for each in aligned if each]
            if self.is_counted or pair.coarser.is_exact or len(errors) < max(len(samples), _FEWEST_TO_FORETELL):
                return None
            spread = max(spread, float(np.std(errors) / (np.mean(errors) or 1)) / math.sqrt(len(errors)))
        doubt = math.sqrt(1 + _STANDARD_ERRORS * spread)
        if not self.measure(samples, expected, actual, stretch / doubt).is_met:
            return False
        return True if self.measure(samples, expected, actual, stretch * doubt**2).is_met else None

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
