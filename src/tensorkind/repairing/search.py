"""Finds a cheap set of units that meets the target. Harm is not additive, so a forecast proposes and runs decide."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tensorkind.repairing.forecast import Forecast, Kept

_MOST_REFINEMENTS = 4  # each costs a run, and the forecast is soon as near as the samples let it be
_BLIND_STEP = 4.0  # of the loss, while it is not known how far away the target is
_DOUBTED = 3  # the costliest few make up most of a set's cost, so each has to show that it is needed


@dataclass(frozen=True)
class Trial:
    is_enough: bool
    excess: float  # its loss over that which the target allows; NaN if that is not known


def cheapest(
    forecast: Forecast, start: Trial, tried: Callable[[Kept], Trial], may_do: Callable[[Kept], bool]
) -> Kept | None:
    """None if even all units are not enough. `start` is the required ones' trial; `may_do` rules sets out cheaply."""
    kept, trial = forecast.required, start
    best, meeting, failing, refinements = kept if trial.is_enough else None, 0.0, math.inf, 0
    while best != forecast.required and refinements < _MOST_REFINEMENTS:
        loss = forecast.loss(kept)
        meeting, failing = (max(meeting, loss), failing) if trial.is_enough else (meeting, min(failing, loss))
        if not failing:  # what is missing was not seen alone
            best = best or (forecast.everything if tried(forecast.everything).is_enough else None)
            return best and _without_needless(best, forecast.by_cost(best), lambda each: tried(each).is_enough)
        budget = loss / trial.excess if trial.excess > 0 else math.nan
        if not meeting < budget < failing:
            budget = math.sqrt(meeting * failing) or failing / _BLIND_STEP
        kept = forecast.cheapest(budget)
        if best is not None and forecast.cost(kept) >= forecast.cost(best):
            break
        if (trial := tried(kept)).is_enough:
            best = kept
        refinements += best is not None
    assert best is not None
    for place in forecast.by_cost(best)[:_DOUBTED]:
        best = _without_needless(best, [place], lambda each: may_do(each) and tried(each).is_enough)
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
