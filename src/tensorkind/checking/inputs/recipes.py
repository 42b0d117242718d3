"""Seeded values that make an input's faults show. Zeros, or noise of any size, would hide them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import numpy as np

from tensorkind.checking.inputs.images import ImageLayout, image_layout, normalized, pixel_levels
from tensorkind.checking.inputs.preprocessing import Levels, Preprocessing
from tensorkind.checking.inputs.reach import reach_of
from tensorkind.checking.inputs.shapes import InputSpecs
from tensorkind.checking.pairing.layouts import Shape
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.settings import Range
from tensorkind.dtypes import Kind
from tensorkind.errors import InputError
from tensorkind.models.graph import Graph, Role
from tensorkind.numerics.arrays import Array

# Inner ranges are calibrated on real data, which noise overshoots. Successive samples use these shares of the range.
_STRENGTHS = (0.5, 1.0, 0.25, 0.125)
_WORDS = ("tensor", "Kind", "", "two words", "naïve", "数値", "42", "the quick brown fox", "a", "Zebra")
_DEEPEST_INDEX_PATH = 200
_FEW = 8


class Mood(Enum):
    """For floats that nothing gives a range. The later ones are tried if outputs are NaN or constant."""

    USUAL = auto()
    POSITIVE = auto()  # a logarithm or a root of noise is NaN
    LOUD = auto()  # as for pixels in 0 to 255


class Recipe(Protocol):
    def draw(self, random: np.random.Generator, shape: Shape, sample: int) -> Array:
        """Real values. `str` says what they are."""


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float
    integers: bool = False

    def draw(self, random: np.random.Generator, shape: Shape, sample: int) -> Array:
        if self.integers:
            return np.asarray(random.integers(math.ceil(self.low), math.floor(self.high), shape, endpoint=True))
        return np.asarray(random.uniform(self.low, self.high, shape))

    def __str__(self) -> str:
        return f"uniform in {self.low:.4g} to {self.high:.4g}"


@dataclass(frozen=True)
class Normal:
    def draw(self, random: np.random.Generator, shape: Shape, sample: int) -> Array:
        return np.asarray(random.standard_normal(shape, np.float32))

    def __str__(self) -> str:
        return "standard normal"


@dataclass(frozen=True)
class Calibrated:
    low: float
    high: float

    def draw(self, random: np.random.Generator, shape: Shape, sample: int) -> Array:
        strength = _STRENGTHS[sample % len(_STRENGTHS)]
        reach = min(-self.low, self.high)
        if reach <= (self.high - self.low) / 50:  # one-sided data, such as a spectrum
            return np.asarray(random.uniform(self.low, self.high, shape) * strength**0.5)
        spread = math.sqrt(-self.low * self.high) / 8 * strength
        return np.asarray(np.clip(random.standard_normal(shape, np.float32) * spread, self.low, self.high))

    def __str__(self) -> str:
        return f"noise of several strengths within the calibrated range, {self.low:.4g} to {self.high:.4g}"


@dataclass(frozen=True)
class Picture:
    """Detail at every scale, as photographs have."""

    layout: ImageLayout
    black: tuple[float, ...]
    white: tuple[float, ...]
    reason: str

    def draw(self, random: np.random.Generator, shape: Shape, sample: int) -> Array:
        batch, height, width, channels = self.layout.as_nhwc(shape)
        field = np.zeros((batch, 1, 1, channels), np.float32)
        octaves = max(height, width, 2).bit_length()
        for octave in reversed(range(octaves)):
            rows, columns = -(-height >> octave), -(-width >> octave)
            field = field.repeat(2, 1).repeat(2, 2)[:, :rows, :columns]
            # Coarse detail is stronger than fine.
            field += (random.random(field.shape, np.float32) - 0.5) * min(1.0, 0.3 * 1.5**octave)
        contrast = _STRENGTHS[sample % len(_STRENGTHS)] ** 0.5 / math.sqrt(octaves)
        return self.layout.place(np.clip(0.5 + field * contrast, 0, 1), self.black, self.white).reshape(shape)

    def __str__(self) -> str:
        return f"synthetic images in {min(self.black):.4g} to {max(self.white):.4g}{self.reason}"


@dataclass(frozen=True)
class Indices:
    """One from each stretch of the table, so that no long run of its rows goes untested."""

    rows: int

    def draw(self, random: np.random.Generator, shape: Shape, sample: int) -> Array:
        count = math.prod(shape)
        # Successive samples take interleaved parts of each stretch.
        within = (sample % 4 + random.random(count)) / 4 if count * 4 <= self.rows else random.random(count)
        ids = ((np.arange(count) + within) * self.rows / max(count, 1)).astype(np.int64)
        if count > 1 and sample == 0:
            ids[0], ids[-1] = 0, self.rows - 1
        return random.permutation(ids).reshape(shape)

    def __str__(self) -> str:
        return f"indices across a table of {self.rows} rows"


@dataclass(frozen=True)
class Positions:
    start: int

    def draw(self, random: np.random.Generator, shape: Shape, sample: int) -> Array:
        return np.broadcast_to(self.start + np.arange(shape[-1]), shape).copy()

    def __str__(self) -> str:
        return f"positions from {self.start}"


@dataclass(frozen=True)
class Mask:
    def draw(self, random: np.random.Generator, shape: Shape, sample: int) -> Array:
        length = shape[-1]
        kept = random.integers((length + 1) // 2, max(length, 2), (*shape[:-1], 1))
        if sample % 2 and kept.size:
            kept.flat[0] = length
        return (np.arange(length) < kept).astype(np.int64)

    def __str__(self) -> str:
        return "a mask with padding"


@dataclass(frozen=True)
class Lengths:
    """Of the rows of a padded batch, of which the longest has no padding."""

    longest: int

    def draw(self, random: np.random.Generator, shape: Shape, sample: int) -> Array:
        lengths = np.asarray(random.integers((self.longest + 1) // 2, self.longest, shape, endpoint=True))
        lengths.flat[:1] = self.longest
        return lengths

    def __str__(self) -> str:
        return f"lengths of up to {self.longest}"


@dataclass(frozen=True)
class OneOf:
    options: tuple[int, ...] | tuple[str, ...]
    description: str

    def draw(self, random: np.random.Generator, shape: Shape, sample: int) -> Array:
        options = np.array(self.options, object if isinstance(self.options[0], str) else np.int64)
        picks = (random.permutation(math.prod(shape)) + sample) % len(options)
        return options[picks].reshape(shape)

    def __str__(self) -> str:
        return self.description


_PIXELS: dict[Mood, Levels] = {
    Mood.USUAL: ((-1.0,), (1.0,), ""),
    Mood.POSITIVE: ((0.0,), (1.0,), ""),
    Mood.LOUD: ((0.0,), (255.0,), ""),
}
_NOISE: dict[Mood, Recipe] = {Mood.USUAL: Normal(), Mood.POSITIVE: Uniform(0.05, 1), Mood.LOUD: Uniform(-100, 100)}


def choose_recipe(
    specs: InputSpecs,
    pair: Pair,
    shape: Shape,
    graphs: Sequence[tuple[Graph, str, Mapping[str, Shape]]],
    *,
    past: int,
    requested: Range | None,
    preprocessing: Preprocessing,
    mood: Mood,
) -> Recipe:
    """`graphs` holds each model with its name for the input and its inputs' shapes."""
    spec, name = specs.reference, specs.reference.name
    if spec.dtype.kind is Kind.STRING:
        return OneOf(_WORDS, "assorted words")
    words = f"{name} {specs.candidate.name}".lower()
    exact = [end.encoding.dtype for end in (pair.reference, pair.candidate) if end.encoding.is_exact]
    layout = image_layout(specs, shape)
    if requested:
        if exact and not (
            max(t.min for t in exact)
            <= math.ceil(requested[0])
            <= math.floor(requested[1])
            <= min(t.max for t in exact)
        ):
            raise InputError(
                f"Input {name!r} is {exact[0]}, which does not fit the range {requested[0]:g}:{requested[1]:g}."
            )
        return Uniform(*requested, integers=bool(exact))
    rows = [found for graph, known_as, shapes in graphs if (found := table_rows(graph, known_as, shapes))]
    if shape and "mask" in words and not pair.coarser.quantization:
        return Mask()
    if shape and exact and re.search("position|pos_id", words):
        return Positions(past)
    if rows:
        return Indices(min(*rows, *(int(t.max) + 1 for t in exact), 2**62))
    if layout and all(t.bits == 8 and t.is_integer for t in exact):
        black, white, reason = (
            normalized(preprocessing, pair, layout.as_nhwc(shape)[3]) or pixel_levels(specs, pair) or _PIXELS[mood]
        )
        return Picture(layout, black, white, reason)
    if math.isfinite(pair.limits[0]):
        return Calibrated(*pair.limits)
    if not exact:
        # A few numbers that set a size, as the pace of speech does, are near 1.
        is_setting = math.prod(shape) <= _FEW and any(reach_of(g, known_as).sets_sizes for g, known_as, _ in graphs)
        return Uniform(0.5, 1) if is_setting else _NOISE[mood]
    if any(t.kind is Kind.BOOL for t in exact):
        return OneOf((0, 1), "true and false")
    tested = [value for graph, known_as, _ in graphs for value in graph.tested_values(known_as)]
    if tested and math.prod(shape) == 1:
        return OneOf((tested[0],), f"{tested[0]}, which the model tests for")
    lengths = [other[1] for other in graphs[0][2].values() if len(other) > 1 and other[0] == math.prod(shape)]
    if len(shape) < 2 and lengths and lengths[0] and re.search(r"len(gth)?s?(\b|_)", words):
        return Lengths(min(lengths[0], *(int(t.max) for t in exact)))
    narrowest = min(exact, key=lambda t: t.bits)
    if narrowest.bits <= 16:
        return Uniform(max(t.min for t in exact), min(t.max for t in exact), integers=True)
    if len(shape) > 1 and any(table_rows(graph, other, shapes) for graph, _, shapes in graphs for other in shapes):
        return Mask()  # what else accompanies token ids
    # Few integers are likely sizes or lengths, and none may be 0 in case it divides.
    return Uniform(1, 8 if math.prod(shape) <= _FEW else 100, integers=True)


def table_rows(graph: Graph, name: str, input_shapes: Mapping[str, Shape]) -> int | None:
    """The rows of the smallest table that an input indexes, directly or after being moved about."""
    found, pending, seen = [], [name], {name}
    while pending and len(seen) < _DEEPEST_INDEX_PATH:
        tensor = pending.pop()
        for operator in graph.consumers.get(tensor, []):
            if operator.role is Role.LOOKUP and operator.inputs[1:2] == (tensor,):
                found.append(_extent(graph, operator.inputs[0], operator.lookup_axis, input_shapes))
            elif operator.role in (Role.LAYOUT, Role.CONVERT, Role.PAD, Role.SELECT, Role.LOOKUP):
                fresh = [output for output in operator.outputs if output not in seen]
                seen.update(fresh)
                pending += fresh
    return min(filter(None, found), default=None)


def _extent(graph: Graph, table: str, axis: int, input_shapes: Mapping[str, Shape]) -> int | None:
    while table not in graph.constants and table in graph.producers and graph.producers[table].role is Role.CONVERT:
        table = graph.producers[table].inputs[0]
    shape = input_shapes.get(table) or (graph.specs[table].shape if table in graph.specs else None)
    size = shape[axis] if shape and -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else None
