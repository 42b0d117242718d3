"""Probes of other shapes. The usual sizes are even, and are the very ones that models are traced with."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorkind.checking.exploring.probes import Attempt, Probe, with_few_samples
from tensorkind.checking.inputs.dataset import Dataset, build_dataset
from tensorkind.checking.inputs.planning import Plan
from tensorkind.checking.inputs.reach import size_edges
from tensorkind.checking.inputs.shapes import Sizes, free_dimensions
from tensorkind.checking.judging.parting import Aim
from tensorkind.checking.settings import Feeding
from tensorkind.errors import InputError
from tensorkind.models.graph import Graph

ByKind = Mapping[str, int]
_SMALL = {"batch": 1, "length": 16, "height": 64, "width": 96, "past": 5}  # images keep to multiples of 32
_LONG_CONTEXTS = (257, 129)  # just past the shortest attention windows in use; the second if the first is refused
_DECODED = 3  # tokens that follow a long past
# Constants that both graphs hold are seldom wrong, so the sizes around them get only so many usual samples' work.
_EDGE_WORK, _LIGHT_EDGE_WORK, _LEAST_WORK = 2, 48, 1 / 4
_LIGHT_WEIGHT_BYTES, _LIGHT_VALUES = 1 << 22, 1 << 14  # a run of such a model costs nothing beside starting it
_MOST_VALUES = 1 << 25  # in a probe's inputs and outputs: a third of what a check may need beyond running the model


def is_light(graphs: Sequence[Graph], dataset: Dataset) -> bool:
    weights = max(graph.total_weight_bytes for graph in graphs)
    return weights <= _LIGHT_WEIGHT_BYTES and dataset.elements <= _LIGHT_VALUES


@dataclass
class SizeSearch:
    graphs: tuple[Graph, Graph]
    plan: Plan
    feeding: Feeding
    attempt: Attempt
    untried: list[str] = field(default_factory=list)  # flags for sizes that matter, but are too large to try unasked

    def __post_init__(self) -> None:
        feeds = self.plan.dataset.feeds
        supplied = {place for place, feed in enumerate(feeds) if feed.supplier}
        self.free = free_dimensions([f.specs for f in feeds], [f.shape for f in feeds], supplied, self.feeding.dims)
        self._usual = {each.kind: each.size for each in self.free}
        self._small = dict(self._usual)
        self._seen = {tuple(feed.shape for feed in feeds): True}

    def smallest(self, **sizes: int) -> Probe:
        """The smallest sizes that are known to serve, but for these kinds of dimension."""
        return self._probe(self._by_name(self._small | sizes))

    def starts(self) -> Iterator[Dataset]:
        """Inputs for a first step: with an empty past or, if the model takes none, with a short one."""
        yield self.smallest(past=0).dataset
        if "past" in self._usual:
            yield self.smallest().dataset

    def run(self) -> None:
        usual = self._usual
        smaller = {kind: min(size, _SMALL.get(kind, size)) for kind, size in usual.items()}
        options = (smaller, smaller | {"batch": usual.get("batch", 1)}, usual | {"batch": 1})
        small = self._small = next((sizes for sizes in options if self._try(sizes)), usual)
        length, height, width = (small.get(kind, 1) for kind in ("length", "height", "width"))
        # Halving leaves one of these odd at every depth if it rounds up, and the other if it rounds down.
        odd = {"length": length + 1 | 1, "height": height + 1 | 1, "width": width - 1 | 1}
        for change in (
            {"batch": 3},
            odd,
            {"height": odd["width"], "width": odd["height"], "length": length - 1 | 1},
            {"length": 1},
            {"height": 1, "width": 1},
            {"channels": 1},
            {"past": 0},
        ):
            self._try(small | change)
        self._try_unequal()
        longer = [size for size in _LONG_CONTEXTS if size > usual.get("length", 0)] or [2 * usual["length"] + 1]
        if "past" in usual:  # it makes a context long for far less work
            any(self._try(small | self._after_a_past(size)) for size in _LONG_CONTEXTS)
            longer = [usual.get("length", 0) * 5 // 4 + 1]
        any(self._try(small | {"length": size}) for size in longer)
        self._try_edges()

    def _by_name(self, sizes: ByKind) -> dict[str, int]:
        return {each.name: sizes.get(each.kind, each.size) for each in self.free}

    def _probe(self, dims: Mapping[str, int]) -> Probe:
        usual, feeding = self.plan.dataset, replace(self.feeding, dims={**self.feeding.dims, **dims})
        if not dims:
            return Probe(Aim.SHAPE, "the usual shapes", _sampled(usual))
        suppliers = {place: feed.supplier for place, feed in enumerate(usual.feeds) if feed.supplier}
        dataset = build_dataset(self.graphs, self.plan.slots, suppliers, feeding, Sizes(), mood=usual.mood)
        words = ", ".join(f"{name} {size}" for name, size in dims.items())
        flags = [word for name, size in dims.items() for word in ("--dim", f"{name}={size}")]
        return Probe(Aim.SHAPE, words, _sampled(dataset), flags)

    def _try(self, sizes: ByKind) -> bool:
        return self._try_named(self._by_name(sizes))

    def _try_named(self, dims: Mapping[str, int]) -> bool:
        """Returns whether the reference takes them."""
        try:
            probe = self._probe(dims)
        except InputError:  # the two sides' shapes correspond only at other sizes
            return False
        shapes = tuple(feed.shape for feed in probe.dataset.feeds)
        if shapes not in self._seen:
            self._seen[shapes] = self.attempt(probe) is not None
        return self._seen[shapes]

    def _try_unequal(self) -> None:
        """Lengths of different names, as an encoder's and a decoder's, are otherwise always equal."""
        dims = self._by_name(self._small)
        names = [name for each in self.free if each.kind == "length" for name in each.symbols]
        if len(names) > 1:
            self._try_named(dims | {name: self._small["length"] + 3 * place for place, name in enumerate(names)})

    def _try_edges(self) -> None:
        (our_compared, our_sliced), (their_compared, their_sliced) = map(size_edges, self.graphs)
        ours, theirs = our_compared | our_sliced, their_compared | their_sliced
        # Across formats most slices are one side's alone, since heads and gates are split in other ways.
        lone = ours ^ theirs
        suspects = lone if self.graphs[0].is_written_like(self.graphs[1]) else lone & (our_compared | their_compared)
        suspects = suspects if all(graph.operators for graph in self.graphs) else set()
        usual = self.plan.dataset
        values = usual.elements + sum(value.size for value in self.plan.first_results[0][0].values())
        left: float = _LIGHT_EDGE_WORK if is_light(self.graphs, usual) else _EDGE_WORK
        for edge in sorted(ours | theirs, key=lambda edge: (edge not in suspects, edge not in lone, edge)):
            for place, sizes in enumerate(self._around(edge)):
                work = max(self._growth(sizes), _LEAST_WORK)
                is_owed = edge in suspects and (place < 2 or is_light(self.graphs, usual))
                if work * values > max(_MOST_VALUES, values):
                    named = self._by_name(sizes).items()
                    self.untried += [" ".join(f"--dim {n}={size}" for n, size in named)] * (is_owed and place == 1)
                elif is_owed or work <= left:
                    left -= work
                    self._try(sizes)

    def _around(self, edge: int) -> Iterator[ByKind]:
        """The sizes at a constant, and far enough past it to show. The likeliest kind of dimension comes first."""
        for kinds in (("past",), ("length",), ("height", "width"), ("batch",)):
            for size in (edge, edge + edge // 4 + 1) if any(kind in self._usual for kind in kinds) else ():
                if kinds != ("past",):
                    yield self._small | dict.fromkeys(kinds, size) | {"past": 0}
                elif size > _DECODED:
                    yield self._small | self._after_a_past(size)

    def _after_a_past(self, total: int) -> dict[str, int]:
        length = _DECODED if "length" in self._usual else 1
        return {"past": total - length, "length": length}

    def _growth(self, sizes: ByKind) -> float:
        """Its work against that of a usual sample. A past is only read, while a length is computed with."""
        growth = 1.0
        for kind, usual in self._usual.items():
            growth *= 1 if kind == "past" else sizes[kind] / max(usual, 1)
        return max(growth, sizes.get("past", 0) / _LONG_CONTEXTS[0] ** 2 * _DECODED)


def _sampled(dataset: Dataset) -> Dataset:
    is_supplied = any(feed.supplier for feed in dataset.feeds)
    return replace(dataset, count=1) if is_supplied else with_few_samples(dataset)


def fixed_axes(dataset: Dataset) -> list[str]:
    """Those that only the candidate fixes."""
    found = [
        (ours if isinstance(ours, str) else f"axis {axis} of {feed.specs.reference.name}", theirs)
        for feed in dataset.feeds
        for axis, (ours, theirs) in enumerate(feed.specs.dims() or ())
        if isinstance(theirs, int) and not isinstance(ours, int)
    ]
    return [f"{name} at {size}" for name, size in dict.fromkeys(found)]
