"""What a mix would lose if harms added up, and which mix is then the cheapest."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Kept = frozenset[int]
Remedies = Sequence[tuple[Kept, float]]  # harms, each with the units that have to be kept to end it


class Forecast:
    def __init__(self, harms: Remedies, costs: Sequence[float], required: Kept, optional: Collection[int]) -> None:
        self.required, self.everything = required, required.union(optional)
        self._costs = np.array(costs, np.float64)
        self._harms = [(units - required, harm) for units, harm in harms if harm and not units <= required]
        self._harms = [(units, harm) for units, harm in self._harms if units <= self.everything]
        self._touching: list[list[int]] = [[] for _ in costs]
        for number, (units, _) in enumerate(self._harms):
            for place in units:
                self._touching[place].append(number)

    def cost(self, kept: Kept) -> float:
        return float(self._costs[list(kept)].sum())

    def loss(self, kept: Kept) -> float:
        return math.fsum(harm for units, harm in self._harms if not units <= kept)

    def by_cost(self, kept: Kept) -> list[int]:
        """The optional ones, the costliest first."""
        return sorted(kept - self.required, key=lambda place: -self._costs[place])

    @cached_property
    def ranked(self) -> list[int]:
        """The optional units: those that take away the most harm for their cost first."""
        *_, (kept, _, _) = self._greedy()
        rest = self.by_cost(self.everything.difference(kept))
        return [*(place for place in kept if place not in self.required), *reversed(rest)]

    def cheapest(self, budget: float) -> Kept:
        """Of those that lose no more. The last step is the cheapest that suffices, not the best for its cost."""
        least, best = math.inf, self.everything
        for kept, gains, costs in self._greedy():
            now = frozenset(kept)
            missing, spent = self.loss(now) - budget, self.cost(now)
            enough = np.flatnonzero(gains >= missing)
            if missing <= 0 or enough.size:
                last = self._steps[enough[costs[enough].argmin()]] if missing > 0 else frozenset()
                found = self._pruned(now | last, budget)
                least, best = min((least, best), (self.cost(found), found), key=lambda each: each[0])
            if missing <= 0 or spent >= 2 * least:  # pruning seldom halves a set
                break
        return best

    @cached_property
    def _steps(self) -> list[Kept]:
        """The sets of units that end one harm, or all those of one unit."""
        around = (frozenset[int]().union(*(self._harms[n][0] for n in numbers)) for numbers in self._touching)
        return list(filter(None, dict.fromkeys([*(units for units, _ in self._harms), *around])))

    def _greedy(self) -> Iterator[tuple[dict[int, None], NDArray[np.float64], NDArray[np.float64]]]:
        """What is kept so far, in order, with what each step would then gain and cost."""
        kept, steps = dict.fromkeys(self.required), self._steps
        holding: list[list[int]] = [[] for _ in self._costs]
        for number, step in enumerate(steps):
            for place in step:
                holding[place].append(number)
        gains, costs, stale = np.zeros(len(steps)), np.zeros(len(steps)), set(range(len(steps)))
        while True:
            for number in stale:
                added = frozenset(place for place in steps[number] if place not in kept)
                near = (self._harms[n] for n in {n for place in added for n in self._touching[place]})
                gains[number] = sum(harm for units, harm in near if all(p in added or p in kept for p in units))
                costs[number] = self.cost(added) or math.inf
            yield kept, gains, costs
            if not gains.any():
                return
            step = steps[int((gains / costs).argmax())]
            kept |= dict.fromkeys(sorted(step))
            stale = {s for place in step for n in self._touching[place] for p in self._harms[n][0] for s in holding[p]}

    def _pruned(self, kept: Kept, budget: float) -> Kept:
        left, spare = set(kept), budget - self.loss(kept)
        for place in self.by_cost(kept):
            back = sum(harm for units, harm in map(self._harms.__getitem__, self._touching[place]) if units <= left)
            if back <= max(spare, 0):
                left.remove(place)
                spare -= back
        return frozenset(left)
