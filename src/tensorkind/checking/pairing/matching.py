"""A set of pairs as it grows."""

from collections.abc import Iterable

import numpy as np

from tensorkind.checking.pairing.layouts import Axes
from tensorkind.checking.pairing.pairs import Names, Pair, are_comparable
from tensorkind.checking.pairing.structure import Structures
from tensorkind.checking.sketch import Glimpses

# Tensors are alike if their difference has under 3% of their variation. Unrelated ones have 0 dB or less, and
# successive states of a residual network about 10 dB.
ALIKE_DB = 15.0


class Matching:
    """Pairs that are one to one, and of which no two come in opposite orders in the two graphs."""

    def __init__(self, structures: Structures, seen: Glimpses, given: Iterable[Pair]) -> None:
        self.structures, self.seen = structures, seen
        self.pairs: list[Pair] = []
        self.is_guessed = False  # whether a choice was made between values of which none were alike
        self._by_origin: tuple[dict[str, Pair], dict[str, Pair]] = ({}, {})
        self._places = np.empty((2, 16), np.intp)
        self._count, self._latest = 0, [-1, -1]
        for pair in given:
            self._keep(pair)

    def at(self, side: int, name: str) -> Pair | None:
        """The pair that holds a tensor's values."""
        return self._by_origin[side].get(self.structures[side].origin(name))

    def between(self, names: Names, axes: Axes) -> Pair:
        ours, theirs = (side[name].shape for side, name in zip(self.seen[0], names, strict=True))
        return Pair.between(self.structures[0].end(names[0]), self.structures[1].end(names[1]), axes, (ours, theirs))

    def add(self, pair: Pair) -> bool:
        ours, theirs = (end.encoding for end in pair.ends)
        is_usable = are_comparable(ours, theirs) and ours.is_exact == theirs.is_exact
        if not is_usable or self.at(0, pair.names[0]) or self.at(1, pair.names[1]):
            return False
        if self._crosses(pair):
            return False
        self._keep(pair)
        return True

    def _crosses(self, pair: Pair) -> bool:
        ours, theirs = self.structures
        here = ours.places[pair.names[0]], theirs.places[pair.names[1]]
        if here[0] > self._latest[0] and here[1] > self._latest[1]:
            return False
        others = self._places[:, : self._count]
        crossing = others[:, (others[0] < here[0]) != (others[1] < here[1])]
        return bool(crossing.size) and bool(
            (ours.precedes(crossing[0], here[0]) & theirs.precedes(here[1], crossing[1])).any()
            or (ours.precedes(here[0], crossing[0]) & theirs.precedes(crossing[1], here[1])).any()
        )

    def _keep(self, pair: Pair) -> None:
        self.pairs.append(pair)
        for structure, by_origin, name in zip(self.structures, self._by_origin, pair.names, strict=True):
            by_origin.setdefault(structure.origin(name), pair)
        places = [structure.places.get(name, -1) for structure, name in zip(self.structures, pair.names, strict=True)]
        if min(places) >= 0:
            if self._count == self._places.shape[1]:
                self._places = np.tile(self._places, 2)
            self._places[:, self._count] = places
            self._count, self._latest = self._count + 1, list(map(max, places, self._latest, strict=True))
