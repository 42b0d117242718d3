"""Chooses samples by their errors. Those have a long tail, where clipping shows, which a random few would miss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkind.checking.sides.protocol import Sample

_TAIL_FROM = 2.0  # times the median error; rounding alone seldom reaches that
_FEWEST_USUAL, _MOST_IN_A_STRATUM = 3, 8
_AFFORDABLE_WORK = 1 << 34  # multiplications; about a second's worth


@dataclass(frozen=True)
class Stratum:
    samples: Sequence[Sample]
    share: float  # of all the samples, that these stand for


def halves_of(errors: Sequence[float]) -> list[list[int]]:
    """Each gets one of the two worst samples, one of the next two, and so on; neither always gets the worse."""
    order = _worst_first(errors)
    twos = [sorted(order[at : at + 2]) for at in range(0, len(order), 2)]
    return [[two[half] for two in twos if two[half:]] for half in (0, 1)]


def strata_of(samples: Sequence[Sample], errors: Sequence[float], work: int) -> tuple[Stratum, Stratum]:
    """The tail, which may be empty, and a few of the others. `work` is what measuring on one sample takes."""
    order, affordable = _worst_first(errors), min(_AFFORDABLE_WORK // max(work, 1), _MOST_IN_A_STRATUM)
    tail = int(np.count_nonzero(np.array(errors) > _TAIL_FROM * np.median(errors)))
    worst, others = np.split(order, [min(max(tail, affordable), _MOST_IN_A_STRATUM)])
    middles = [part[len(part) // 2] for part in np.array_split(others, max(affordable, _FEWEST_USUAL)) if len(part)]
    return (
        Stratum([samples[place] for place in worst], len(worst) / len(samples)),
        Stratum([samples[place] for place in middles], len(others) / len(samples)),
    )


def _worst_first(errors: Sequence[float]) -> list[int]:
    return sorted(range(len(errors)), key=lambda place: -errors[place])
