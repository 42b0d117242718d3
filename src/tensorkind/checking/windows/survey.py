"""A first pass through both sides, which keeps a glimpse of every tensor; and later passes for whole ones."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain, takewhile

from tensorkind.checking.sides.protocol import Sample, Side, Sides, Values, both
from tensorkind.checking.sketch import Glimpse, Glimpses, Sketch, sketch_of
from tensorkind.checking.windows.walk import Route, Walk, every_tensor, in_windows
from tensorkind.jobs import Progress
from tensorkind.models.graph import Graph
from tensorkind.numerics.arrays import Array

# Samples are added until their inner tensors come to this much: few values need more samples to show as much.
_PAIRED_BYTES, _EXAMINED_BYTES = 1 << 23, 1 << 26
_WHOLE_BYTES = 1 << 25  # of a side's tensors; beyond that they are sketched, and computed again when needed
Tensors = dict[str, Array | Sketch]


class Survey:
    def __init__(self, sides: Sides, samples: Sequence[Sample], progress: Progress) -> None:
        # A graph that was traced on the first sample may not describe the others.
        samples = [samples[0], *takewhile(partial(_is_described, sides), samples[1:])]
        self.sides, self.routes = sides, [Route(side.graph) for side in sides]
        ours, theirs = both(
            partial(self._first_pass, 0, samples, lambda done, total: None),
            partial(self._first_pass, 1, samples, progress),
        )
        self.seen: Glimpses = list(zip(ours, theirs, strict=False))
        volume = max(_volume(side) for side in self.seen[0])
        self.samples = samples[: max(_EXAMINED_BYTES // max(volume, 1), len(self.seen))]

    def size(self, side: int, name: str) -> int:
        return self.seen[0][side][name].nbytes

    def whole(self, side: int, requests: Sequence[Collection[str]], count: int) -> Iterator[list[Values]]:
        """For each request, those tensors in each of the first samples."""
        samples, kept = self.samples[:count], [sample[side] for sample in self.seen[:count]]
        if expose := self.sides[side].expose:
            everything = [sample.feeds[side] | expose(sample) for sample in samples]
            return (everything for _ in requests)
        if len(kept) == len(samples) and not any(isinstance(kept[0][n], Sketch) for n in chain(*requests)):
            everything = [{n: v for n, v in values.items() if not isinstance(v, Sketch)} for values in kept]
            return (everything for _ in requests)
        return map(Walk(self.sides[side], self.routes[side], samples, chain(*requests)).take, requests)

    def again(self, side: int, replaced: Callable[[Sequence[Sequence[str]]], Iterator[list[Values]]]) -> Glimpses:
        """`seen`, once a side has run with other values. `replaced` gives those for each window of its tensors."""
        route, count = self.routes[side], len(self.seen)
        known = self.seen[0][side]
        windows = list(in_windows(route.places, lambda n: route.loads[n] + count * (n in known and known[n].nbytes)))
        walk = Walk(self.sides[side], route, self.samples[:count], route.places)
        fresh: list[Tensors] = [dict(sample.feeds[side]) for sample in walk.samples]
        is_sketched = any(isinstance(value, Sketch) for value in known.values())
        for window, fed in zip(windows, replaced(windows), strict=True):
            for tensors, values in zip(fresh, walk.take(window, fed), strict=True):
                tensors |= _sketched(values, route.graph) if is_sketched else values
        return [(old[0], new) if side else (new, old[1]) for old, new in zip(self.seen, fresh, strict=True)]

    def _first_pass(self, position: int, samples: Sequence[Sample], progress: Progress) -> Sequence[Glimpse]:
        side: Side = self.sides[position]
        if side.expose:
            volume = _volume(side.expose(samples[0]))
            return [s.feeds[position] | side.expose(s) for s in samples[: _samples_to_pair(volume)]]
        route, graph = self.routes[position], side.graph
        volume, done = _volume(samples[0].feeds[position]), 0
        walk = Walk(side, route, samples[: _samples_to_pair(volume)], route.places)
        found: list[Tensors] = [{} for _ in walk.samples]
        for window in every_tensor(walk):
            was_whole, volume = volume <= _WHOLE_BYTES, volume + _volume(window[0])
            walk.narrow(_samples_to_pair(volume))
            del found[len(walk.samples) :]
            if was_whole and volume > _WHOLE_BYTES:
                found = [_sketched(tensors, graph) for tensors in found]
            for place, tensors in enumerate(found):
                tensors |= window[place] if volume <= _WHOLE_BYTES else _sketched(window[place], graph)
            progress(done := done + len(window[0]), len(route.places))
        return [sample.feeds[position] | tensors for sample, tensors in zip(samples, found, strict=False)]


def _is_described(sides: Sides, sample: Sample) -> bool:
    return all(side.graph.holds_for(sample.feeds[side.position]) for side in sides)


def _volume(tensors: Glimpse) -> int:
    return sum(value.nbytes for value in tensors.values())


def _samples_to_pair(volume: int) -> int:
    return _PAIRED_BYTES // max(volume, 1) + 1


def _sketched(values: Glimpse, graph: Graph) -> Tensors:
    """Values with a scale for each channel mean nothing away from their places, so those stay whole."""
    return {
        name: value
        if isinstance(value, Sketch)
        or ((s := graph.specs.get(name)) and s.quantization and s.quantization.axis is not None)
        else sketch_of(value)
        for name, value in values.items()
    }
