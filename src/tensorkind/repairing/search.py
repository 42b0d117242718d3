"""Finds a cheap set of units that meets the target. Harm is not additive, so every set is tried, not predicted."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate

Kept = frozenset[int]
_SWAPS = 2  # the costliest few make up most of a set's cost


def ranking(harms: Sequence[float], costs: Sequence[float], among: Collection[int]) -> list[int]:
    """Those that do the most harm for their cost first."""
    return sorted(among, key=lambda place: (-harms[place] / costs[place], costs[place]))


def cheapest(
    ranked: Sequence[int], required: Kept, costs: Sequence[float], is_enough: Callable[[Kept], bool]
) -> Kept | None:
    """None if even all of them are not enough."""
    kept = _first_enough(ranked, required, is_enough)
    if kept is None:
        return None
    kept = _without_needless(kept, [place for place in reversed(ranked) if place in kept], is_enough)
    for _ in range(_SWAPS):
        if not (optional := kept - required):
            break
        costliest = max(optional, key=costs.__getitem__)
        others = [place for place in ranked if place not in kept and costs[place] < costs[costliest]]
        affordable = others[: bisect_left(list(accumulate(costs[place] for place in others)), costs[costliest])]
        if not affordable or (swapped := _first_enough(affordable, kept - {costliest}, is_enough)) is None:
            break
        kept = _without_needless(swapped, [place for place in reversed(ranked) if place in swapped], is_enough)
    return kept


def _first_enough(ranked: Sequence[int], base: Kept, is_enough: Callable[[Kept], bool]) -> Kept | None:
    if is_enough(base):
        return base
    if not is_enough(base.union(ranked)):
        return None
    return base.union(
        ranked[: bisect_left(range(len(ranked)), True, 1, key=lambda n: is_enough(base.union(ranked[:n])))]
    )


def _without_needless(kept: Kept, doubted: Sequence[int], is_enough: Callable[[Kept], bool]) -> Kept:
    """Drops as many at once as it can, the first of `doubted` first."""
    if not doubted:
        return kept
    if is_enough(fewer := kept.difference(doubted)):
        return fewer
    for half in (doubted[: len(doubted) // 2], doubted[len(doubted) // 2 :]) if len(doubted) > 1 else ():
        kept = _without_needless(kept, half, is_enough)
    return kept
