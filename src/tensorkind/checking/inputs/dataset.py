"""The samples of one check. Each is made on demand from its index, so any process can make any of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from tensorkind.checking.inputs.preprocessing import Preprocessing
from tensorkind.checking.inputs.recipes import Mood, Recipe, choose_recipe, table_rows
from tensorkind.checking.inputs.shapes import MAX_GENERATED_ELEMENTS, InputSpecs, Sizes, candidate_shape, resolve
from tensorkind.checking.inputs.supplied import Given, Slot, gather, reference_shape
from tensorkind.checking.inputs.texts import is_text, text_supplies
from tensorkind.checking.pairing.layouts import Shape
from tensorkind.checking.pairing.pairs import End, Pair
from tensorkind.checking.results import InputSummary
from tensorkind.checking.settings import Feeding
from tensorkind.checking.sides.protocol import CANDIDATE, REFERENCE, Sample
from tensorkind.dtypes import dtype, format_shape
from tensorkind.errors import InputError, suggest
from tensorkind.models.graph import Graph, Role
from tensorkind.numerics.arrays import Array

USUAL_SAMPLES = 4
# A model with few inputs needs more samples to show as much.
MOST_DEFAULT_SAMPLES, _ENOUGH_VALUES = 32, 256
# A large input shows as much in fewer. Two still show whether the outputs follow it.
_FEWEST_SAMPLES, _MANY_VALUES = 2, 1 << 20


class Supplier(Protocol):
    @property
    def label(self) -> str: ...

    def __len__(self) -> int: ...

    def read(self, indices: range) -> list[Given]:
        """The samples, in as few stacks as their shapes allow."""

    def sample_name(self, index: int) -> str: ...


@dataclass(frozen=True)
class Feed:
    """One input of both models."""

    specs: InputSpecs
    pair: Pair
    shape: Shape  # on the reference's side
    recipe: Recipe | None = None
    supplier: Supplier | None = None
    has_given_range: bool = False

    def pair_for(self, shape: Shape) -> Pair:
        """Supplied samples need not all have one shape."""
        if shape == self.shape:
            return self.pair
        return Pair.between(*self.pair.ends, self.pair.axes, (shape, candidate_shape(self.specs, shape)))

    def values(self, seed: int, place: int, indices: range) -> Iterator[tuple[Array, Array]]:
        """Each sample's stored values for the reference and for the candidate."""
        if self.recipe:
            randoms = ((np.random.default_rng((seed, index, place)), index) for index in indices)
            drawn = np.stack([self.recipe.draw(random, self.shape, index) for random, index in randoms])
            pair = self.pair.stacked(len(drawn))
            # Rounding them further is the candidate's own first step.
            stored = np.asarray(pair.reference.encoding.store(drawn), order="C")
            stacks = [(stored, pair.to_candidate(stored))]
        else:
            assert self.supplier
            wanted = [indices] if len(self.supplier) > 1 else [range(1)] * len(indices)
            stacks = [self._converted(given) for part in wanted for given in self.supplier.read(part)]
        return ((ours[row, ...], theirs[row, ...]) for ours, theirs in stacks for row in range(len(ours)))

    def _converted(self, given: Given) -> tuple[Array, Array]:
        pair = self.pair_for(reference_shape(given, self.specs)).stacked(len(given.values))
        values, encoding = np.asarray(given.values, order="C"), given.encoding and given.encoding.stacked()
        laid_out = (values, pair.lay_out(values)) if given.position == REFERENCE else (pair.lay_back(values), values)
        stored = []
        for end, array in zip(pair.ends, laid_out, strict=True):
            real = encoding.real(array) if encoding and encoding != end.encoding else array
            stored.append(array if encoding == end.encoding else end.encoding.store(real))
            may_change = end.encoding.is_exact and encoding != end.encoding and not given.how
            if may_change and not np.array_equal(stored[-1], real):
                raise InputError(f"{given.label} holds values that input {end.name!r}, {end.encoding}, cannot.")
        return stored[0], stored[1]

    def summary(self) -> InputSummary:
        values = str(self.recipe)
        if self.supplier:
            (first,) = self.supplier.read(range(1))
            stored_as = dtype(first.values.dtype)
            converted = f"converted from {stored_as}" if first.encoding is None and not first.how else ""
            values = "; ".join(filter(None, (f"from {self.supplier.label}", first.how, converted)))
        names = [None if self.specs.only == 1 - position else name for position, name in enumerate(self.pair.names)]
        return InputSummary(
            names[0], names[1], self.specs.reference.dtype.name, self.shape, values, self.pair.describe()
        )


@dataclass(frozen=True)
class Dataset:
    feeds: tuple[Feed, ...]
    count: int
    seed: int
    mood: Mood = Mood.USUAL
    is_replayed_noise: bool = False  # supplied, as by a recording, but generated in the first place

    @property
    def is_invented(self) -> bool:
        """Real data may come with a generated mask or state, but a supplied setting makes no noise real."""
        is_supplied = [bool(feed.supplier) for feed in self.feeds if math.prod(feed.shape) > 1 or len(self.feeds) == 1]
        is_uncalibrated = any(feed.recipe and feed.pair.coarser.step for feed in self.feeds)
        return self.is_replayed_noise or (self.is_generated and (is_uncalibrated or not any(is_supplied)))

    @property
    def supplied_count(self) -> int:
        """With any that `count` leaves out."""
        return max((len(feed.supplier) for feed in self.feeds if feed.supplier), default=0)

    @property
    def is_generated(self) -> bool:
        return any(feed.recipe for feed in self.feeds)

    @property
    def elements(self) -> int:
        """In one sample."""
        return sum(math.prod(feed.shape) for feed in self.feeds)

    @property
    def usual_count(self) -> int:
        if self.elements > _MANY_VALUES:
            return _FEWEST_SAMPLES
        return min(max(USUAL_SAMPLES, _ENOUGH_VALUES // max(self.elements, 1)), MOST_DEFAULT_SAMPLES)

    def name(self, index: int) -> str:
        named = (feed.supplier for feed in self.feeds if feed.supplier and len(feed.supplier) >= self.count)
        supplier = next(named, None)
        return supplier.sample_name(index) if supplier else f"sample {index}"

    def samples(self, indices: range) -> list[Sample]:
        samples = [Sample(index, self.count, self.name(index), ({}, {})) for index in indices]
        for place, feed in enumerate(self.feeds):
            positions = (REFERENCE, CANDIDATE) if feed.specs.only is None else (feed.specs.only,)
            for sample, values in zip(samples, feed.values(self.seed, place, indices), strict=True):
                for position in positions:
                    sample.feeds[position][feed.pair.names[position]] = values[position]
        return samples

    def sample(self, index: int) -> Sample:
        return self.samples(range(index, index + 1))[0]


def slots_for(graphs: tuple[Graph, Graph], described: Sequence[InputSpecs], feeding: Feeding) -> list[Slot]:
    slots, preprocessing = [], Preprocessing.of(graphs, feeding.normalize)
    for specs in described:
        owners = graphs if specs.only is None else (graphs[specs.only],) * 2
        owned = list(zip(owners, (specs.reference, specs.candidate), strict=True))
        ours, theirs = (End.of(graph, spec.name) for graph, spec in owned)
        pair = Pair.between(ours, theirs, specs.axes)
        _refuse_unusable(pair, specs, owners)
        spellings = [name for graph, spec in owned for name in (graph.public_names.get(spec.name), spec.name)]
        names = tuple(dict.fromkeys(name for name in spellings if name is not None))
        # A range without a name is not meant for token ids and masks.
        general = feeding.ranges.get(None) if not pair.coarser.is_exact or len(described) == 1 else None
        requested = next((feeding.ranges[name] for name in names if name in feeding.ranges), general)
        tables = (table_rows(graph, spec.name, {}) for graph, spec in owned if feeding.tokenizer)
        slots.append(Slot(specs, pair, names, requested, preprocessing, min(filter(None, tables), default=None)))
    known = [name for slot in slots for name in slot.names]
    for name in feeding.ranges:
        if name is not None and name not in known:
            raise InputError(f"--range: there is no input {name!r}; expected one of {known}.{suggest(name, known)}")
    if None in feeding.ranges and not any(slot.requested_range for slot in slots):
        raise InputError(
            f"--range applies to no input; name one, as in --range {known[0] if known else 'NAME'}=LOW:HIGH."
        )
    return slots


def _refuse_unusable(pair: Pair, specs: InputSpecs, graphs: Sequence[Graph]) -> None:
    if specs.reference.container:
        raise InputError(
            f"{graphs[0].label}: input {pair.names[0]!r} is a {specs.reference}; only `tensorkind.open` can feed one."
        )
    for end, other, graph in zip(pair.ends, pair.ends[::-1], graphs, strict=True):
        if end.encoding.is_exact and not other.encoding.is_exact and end.encoding.dtype.bits <= 16:
            operands = (graph.specs.get(op.inputs[0]) for op in graph.operators if op.role is Role.DOT and op.inputs)
            is_integer = any(spec and spec.dtype.is_integer for spec in operands)
            if is_integer and not any(spec.quantization for spec in graph.specs.values()):
                raise InputError(
                    f"{graph.label} is quantised but holds no scales, so {end.encoding} cannot be compared with "
                    f"{other.encoding}. Check it against the model that it was made from, or run that as MODEL@tosa."
                )


def suppliers_for(slots: Sequence[Slot], feeding: Feeding, *, splits_batches: bool) -> Mapping[int, Supplier]:
    """A batch counts as separate samples only if every input can do with a batch of one."""
    leading = [slot.specs.reference.shape[0] for slot in slots if slot.specs.reference.shape]
    can_split = all(dim == 1 or not isinstance(dim, int) for dim in leading)
    is_pinned = any(name == "batch" or name in leading for name in feeding.dims)
    texts = [item for name, item in feeding.data if feeding.tokenizer and is_text(item)]
    others = [(name, item) for name, item in feeding.data if not (feeding.tokenizer and is_text(item))]
    supplies = gather(others, slots, splits_batches=splits_batches and can_split and not is_pinned)
    if feeding.tokenizer is None:
        return supplies
    left = {place: slot for place, slot in enumerate(slots) if place not in supplies}
    return {**supplies, **text_supplies(left, texts, feeding)}


def build_dataset(
    graphs: tuple[Graph, Graph],
    slots: Sequence[Slot],
    suppliers: Mapping[int, Supplier],
    feeding: Feeding,
    sizes: Sizes,
    *,
    mood: Mood,
) -> Dataset:
    for supplier in suppliers.values():
        if not len(supplier):
            raise InputError(f"{supplier.label} holds no samples, so nothing would be compared.")
    described = [slot.specs for slot in slots]
    given = {
        place: reference_shape(supplier.read(range(1))[0], described[place]) for place, supplier in suppliers.items()
    }
    shapes, kinds = resolve(described, given, feeding.dims, sizes)
    both_shapes = [(shape, candidate_shape(specs, shape)) for specs, shape in zip(described, shapes, strict=True)]
    by_name = [
        {slot.pair.names[side]: both[side] for slot, both in zip(slots, both_shapes, strict=True)} for side in (0, 1)
    ]
    feeds = []
    for place, slot in enumerate(slots):
        pair = Pair.between(*slot.pair.ends, slot.specs.axes, both_shapes[place])
        if place in suppliers:
            feeds.append(Feed(slot.specs, pair, shapes[place], supplier=suppliers[place]))
            continue
        if math.prod(size or 1 for size in shapes[place]) > MAX_GENERATED_ELEMENTS or len(shapes[place]) > 32:
            raise InputError(
                f"{graphs[0].label}: input {slot.names[0]!r} would be {format_shape(shapes[place])}, "
                f"past the limit of {MAX_GENERATED_ELEMENTS} generated values in 32 dimensions."
            )
        models = list(zip(graphs, pair.names, by_name, strict=True))
        recipe = choose_recipe(
            slot.specs,
            pair,
            shapes[place],
            models,
            past=kinds["past"],
            requested=slot.requested_range,
            preprocessing=slot.preprocessing,
            mood=mood,
        )
        feeds.append(Feed(slot.specs, pair, shapes[place], recipe, has_given_range=bool(slot.requested_range)))

    dataset = Dataset(tuple(feeds), 1, feeding.seed, mood)
    if feeding.normalize and not any("--normalize" in feed.summary().values for feed in feeds):
        raise InputError(
            "--normalize applies to pictures, but none is supplied or generated; tensors are taken as they are."
        )
    counts = {len(supplier): supplier.label for supplier in suppliers.values() if len(supplier) > 1}
    if len(counts) > 1:
        listed = " and ".join(f"{count} in {label}" for count, label in counts.items())
        raise InputError(f"The inputs have different numbers of samples: {listed}.")
    if counts:
        return replace(dataset, count=min(*counts, feeding.samples or math.inf))  # type: ignore[arg-type]
    return replace(dataset, count=feeding.samples or dataset.usual_count) if dataset.is_generated else dataset
