"""Did an output survive? Each test returns the rule that it broke, or None. No type or scale has a say here."""

import math

from tensorkind.checking.judging import thresholds as limit
from tensorkind.checking.measuring.figures import Survival


def against_variation(floor: float) -> str:
    return f"≥ {floor:g} dB against its variation"


def as_a_whole(floor: float) -> str:
    return f"≥ {floor:g} dB as a whole"


def lost_on_invented(survival: Survival, floor: float) -> str | None:
    """Invented inputs vary an output far less than real ones do, so its parts are held to their size instead."""
    if survival.whole_db < floor:
        return as_a_whole(floor)
    if survival.parts_level_db < limit.SIGNAL_GONE_DB and not survival.is_probability:
        return f"≥ {limit.SIGNAL_GONE_DB:g} dB in its parts"
    return None


def parts_gone(survival: Survival) -> str | None:
    """Classes that never occur have no variation to speak of, so probabilities are spared."""
    is_gone = survival.rough_parts_db < limit.SIGNAL_GONE_DB and not survival.is_probability
    return against_variation(limit.SIGNAL_GONE_DB) if is_gone else None


def lost_on_real(survival: Survival) -> str | None:
    if lost := _accuracy_lost(survival):
        return lost
    points = limit.LOST_POINTS if survival.is_surely_choice else limit.SURELY_LOST_POINTS
    if survival.regret and _surely_over(survival.regret, survival.rows, points):
        return f"at most {points:.0%} of expected accuracy lost"
    if survival.is_surely_choice and survival.kl and survival.kl > limit.MOST_KL:
        return f"KL ≤ {limit.MOST_KL:g}"
    if survival.db < limit.SURVIVING_PARTS_DB:
        return against_variation(limit.SURVIVING_PARTS_DB)
    whole_floor = limit.SURVIVING_PARTS_DB if survival.is_surely_choice else limit.SURVIVING_WHOLE_DB
    return lost_on_invented(survival, whole_floor) or parts_gone(survival)


def least_top1(*, is_invented: bool) -> float:
    return limit.INVENTED_TOP1 if is_invented else 1 - limit.CHANGED_PICKS


def picks_lost(survival: Survival, *, is_invented: bool) -> str | None:
    """For an output of indices or truth values."""
    least = least_top1(is_invented=is_invented)
    is_lost = _surely_over(1 - (survival.top1 or 0), survival.rows, 1 - least)
    return _accuracy_lost(survival) or (f"top-1 agreement ≥ {least:.0%}" if is_lost else None)


def _accuracy_lost(survival: Survival) -> str | None:
    lost = survival.accuracy[0] - survival.accuracy[1] if survival.accuracy else 0
    is_lost = lost > 0 and _surely_over(lost, survival.rows, limit.LOST_POINTS)
    return f"at most {limit.LOST_POINTS:.0%} of accuracy lost" if is_lost else None


def _surely_over(share: float, rows: int, most: float) -> bool:
    """By more than half its standard error, so that one near tie among a few samples fails nothing."""
    return share - math.sqrt(max(share * (1 - share), 0) / rows) / 2 > most
