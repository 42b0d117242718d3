"""Finds a cheap set of units that meets the target. Harm is not additive, so a forecast proposes and runs decide."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tensorkind.repairing.forecast import Forecast, Kept

_MOST_REFINEMENTS = 4  # each costs a run, and the forecast is soon as near as the samples let it be
_WORTH_A_RUN = 0.95  # of the best cost so far; other samples would undo a smaller saving
_BLIND_STEP = 4.0  # of the loss, while it is not known how far away the target is
_DOUBTED = 3  # the costliest few make up most of a set's cost, so each has to show that it is needed
_SURELY_MORE = 1.15  # the same few samples tell how two like sets compare to within this factor


@dataclass(frozen=True)
class Trial:
    is_enough: bool
    excess: float  # its loss over that which the target allows; NaN if that is not known


def cheapest(forecast: Forecast, tried: Callable[[Kept], Trial], estimate: Callable[[Kept], float]) -> Kept | None:
    """None if even all units are not enough. `estimate` gives a loss sooner than a trial does."""
    if (start := tried(forecast.required)).is_enough:
        return forecast.required
    best, trial, failing, meeting, refinements = None, start, forecast.loss(forecast.required), 0.0, 0
    loss = failing
    while failing and refinements < _MOST_REFINEMENTS:
        budget = loss / trial.excess if trial.excess > 0 else math.nan
        if not meeting < budget < failing:
            budget = math.sqrt(meeting * failing) or failing / _BLIND_STEP
        loss = forecast.loss(kept := forecast.cheapest(budget))
        if best is not None and forecast.cost(kept) > _WORTH_A_RUN * forecast.cost(best):
            meeting, trial = budget, Trial(True, math.nan)
        elif (trial := tried(kept)).is_enough:
            best, meeting = kept, budget
        else:
            failing = loss
        refinements += best is not None
    if best is None:  # what is missing did no harm alone
        if not tried(best := forecast.everything).is_enough:
            return None
        return _without_needless(best, forecast.by_cost(best), lambda kept: tried(kept).is_enough)
    for place in forecast.by_cost(best)[:_DOUBTED]:
        fewer = best - {place}
        is_hopeless = tried(best).excess * estimate(fewer) > _SURELY_MORE * estimate(best) > 0
        best = fewer if not is_hopeless and tried(fewer).is_enough else best
    return best


def _without_needless(kept: Kept, doubted: list[int], is_enough: Callable[[Kept], bool]) -> Kept:
    """Drops as many at once as it can, the first of `doubted` first."""
    if not doubted:
        return kept
    if is_enough(fewer := kept.difference(doubted)):
        return fewer
    for half in (doubted[: len(doubted) // 2], doubted[len(doubted) // 2 :]) if len(doubted) > 1 else ():
        kept = _without_needless(kept, half, is_enough)
    return kept
