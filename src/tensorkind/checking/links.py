"""A tensor of the reference and its counterpart in the candidate, and how values get from one to the other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import permutations

import numpy as np

from tensorkind.checking.encoding import Array, Encoding, grid_of
from tensorkind.dtypes import Kind, dtype
from tensorkind.models.graph import Graph

Shape = tuple[int, ...]
# The order in which the candidate holds the reference's axes; None if it is the same.
Axes = tuple[int, ...] | None
_MOST_AXES_PERMUTED = 5


@dataclass(frozen=True)
class End:
    name: str
    encoding: Encoding
    grid: Encoding  # see grid_of

    @classmethod
    def of(cls, graph: Graph, name: str, example: Array | None = None) -> "End":
        """`example` gives the type, which a file need not declare."""
        spec = graph.specs.get(name)
        element = graph.specs[name].dtype if example is None else dtype(example.dtype)
        encoding = Encoding(element, spec.quantization if spec else None)
        return cls(name, encoding, grid_of(graph, name, encoding))


@dataclass(frozen=True)
class Link:
    reference: End
    candidate: End
    axes: Axes = None
    reshape: tuple[Shape, Shape] | None = None  # both shapes, where reordering the axes is not enough

    @classmethod
    def between(
        cls, reference: End, candidate: End, axes: Axes = None, shapes: tuple[Shape, Shape] | None = None
    ) -> "Link":
        # A format that keeps no scales holds the same integers as its quantised twin.
        if reference.encoding.dtype == candidate.encoding.dtype:
            if reference.encoding.is_exact:
                reference = replace(candidate, name=reference.name)
            elif candidate.encoding.is_exact:
                candidate = replace(reference, name=candidate.name)
        differs = shapes is not None and reordered(shapes[0], axes) != shapes[1]
        return cls(reference, candidate, axes, shapes if differs else None)

    @property
    def ends(self) -> tuple[End, End]:
        return self.reference, self.candidate

    @cached_property
    def names(self) -> tuple[str, str]:
        return self.reference.name, self.candidate.name

    @cached_property
    def is_plain(self) -> bool:
        """Whether both sides store a value the same way."""
        return self.reference.encoding == self.candidate.encoding

    @cached_property
    def coarser(self) -> Encoding:
        return max(self.reference.grid, self.candidate.grid, key=lambda grid: (grid.step, grid.eps))

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The real values that neither side clips."""
        lows, highs = zip(self.reference.grid.limits, self.candidate.grid.limits, strict=True)
        return max(lows), min(highs)

    def stacked(self, count: int) -> "Link":
        """For so many samples along a new leading axis, which are far quicker to convert together than one by one."""
        ours, theirs = (End(end.name, end.encoding.stacked(), end.grid.stacked()) for end in self.ends)
        axes = self.axes and (0, *(axis + 1 for axis in self.axes))
        return Link(ours, theirs, axes, self.reshape and ((count, *self.reshape[0]), (count, *self.reshape[1])))

    def shared(self, stored: Array) -> Array:
        """The reference's tensor, moved to the nearest values that the candidate can hold too."""
        if self.reference.grid == self.candidate.grid or self.coarser.is_exact:
            return stored
        real = self.reference.encoding.real(stored)
        if math.isfinite(self.limits[0]):
            real = np.asarray(np.clip(real, *self.limits))
        if self.coarser.quantization is None or self.coarser.quantization.axis is None:
            real = self.coarser.real(self.coarser.store(real))
        return self.reference.encoding.store(real)

    def to_candidate(self, stored: Array) -> Array:
        """The reference's tensor in the candidate's layout and encoding."""
        moved = self.lay_out(stored if self.is_plain else self.reference.encoding.real(stored))
        return moved if self.is_plain else self.candidate.encoding.store(moved)

    def to_reference(self, stored: Array) -> Array:
        moved = self.lay_back(stored if self.is_plain else self.candidate.encoding.real(stored))
        return moved if self.is_plain else self.reference.encoding.store(moved)

    def lay_out(self, values: Array) -> Array:
        moved = np.asarray(values if self.axes is None else values.transpose(self.axes), order="C")
        return moved.reshape(self.reshape[1]) if self.reshape and math.prod(self.reshape[1]) == moved.size else moved

    def lay_back(self, values: Array) -> Array:
        moved = values.reshape(reordered(self.reshape[0], self.axes)) if self.reshape else values
        return np.asarray(moved if self.axes is None else moved.transpose(np.argsort(self.axes)), order="C")

    def aligned(self, reference: Array, candidate: Array) -> tuple[Array, Array] | None:
        """(actual, expected) as real values in the candidate's layout; None if the shapes do not correspond."""
        if self.axes is not None and len(self.axes) != reference.ndim:
            return None
        expected = self.lay_out(self.reference.encoding.real(reference))
        same_shape = expected.shape == candidate.shape or (self.reshape is not None and expected.size == candidate.size)
        if not same_shape:
            return None
        return self.candidate.encoding.real(candidate), expected.reshape(candidate.shape)

    def describe(self) -> str:
        """What separates the two sides' tensors, if anything."""
        parts = []
        if self.axes is not None:
            known: dict[Axes, str] = {(0, 2, 3, 1): "NCHW → NHWC", (0, 3, 1, 2): "NHWC → NCHW"}
            parts.append(known.get(self.axes, f"axes {self.axes}"))
        if self.reshape is not None:
            parts.append("reshaped")
        if not self.is_plain:
            parts.append(f"{self.reference.encoding} → {self.candidate.encoding}")
        return ", ".join(parts)


def are_comparable(reference: Encoding, candidate: Encoding) -> bool:
    return all((reference.dtype.kind is kind) == (candidate.dtype.kind is kind) for kind in (Kind.STRING, Kind.COMPLEX))


def reordered(shape: Shape, axes: Axes) -> Shape:
    return shape if axes is None else tuple(shape[axis] for axis in axes)


def squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def channel_moves(rank: int) -> list[tuple[int, ...]]:
    """Channels first to channels last, and back."""
    return list(dict.fromkeys([(0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))])) if rank >= 3 else []


def interface_layouts(reference: Shape, candidate: Shape) -> tuple[Axes, ...]:
    """For inputs and outputs, where a reshape in the place of a transpose is a fault and not a layout."""
    found = layouts(reference, candidate, any_order=False)
    return tuple(axes for axes in found if squeezed(reordered(reference, axes)) == squeezed(candidate)) or found


@lru_cache(maxsize=4096)
def layouts(reference: Shape, candidate: Shape, *, any_order: bool) -> tuple[Axes, ...]:
    """The axis orders that could turn one shape into the other, likeliest first, no two with the same effect.

    Equal shapes are taken as they are, or with their channels moved, unless `any_order` is set.
    """
    if math.prod(reference) != math.prod(candidate):
        return ()
    rank, target = len(reference), squeezed(candidate)
    usual: list[Axes] = [None, *channel_moves(rank)]
    long_axes = [axis for axis in range(rank) if reference[axis] != 1]
    others: list[Axes] = []
    if len(long_axes) <= _MOST_AXES_PERMUTED and (any_order or squeezed(reference) != target):
        unit_axes = [axis for axis in range(rank) if reference[axis] == 1]
        others = [(*unit_axes, *order) for order in permutations(long_axes)]
    fitting = [axes for axes in (*usual, *others) if squeezed(reordered(reference, axes)) == target]
    fitting.sort(key=lambda axes: reordered(reference, axes) != candidate)
    distinct: dict[Shape, Axes] = {}
    for axes in (*fitting, *([] if squeezed(reference) == target else [None] if fitting else usual)):
        distinct.setdefault(tuple(a for a in axes or range(rank) if reference[a] != 1), axes)
    return tuple(distinct.values())
