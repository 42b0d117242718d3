"""A tensor of the reference and its counterpart in the candidate, and how values get from one to the other."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensorkind.checking.encoding import Encoding, grid_of
from tensorkind.checking.pairing.layouts import Axes, Shape, reordered
from tensorkind.checking.sketch import SKETCH_SIZE, Sketch, sampled
from tensorkind.dtypes import Kind, dtype
from tensorkind.models.graph import Graph, Role
from tensorkind.numerics.arrays import Array

Names = tuple[str, str]


@dataclass(frozen=True)
class End:
    name: str
    encoding: Encoding
    grid: Encoding  # see grid_of
    channels: Encoding | None = None  # what it has just been dequantised from, if that has a scale for each channel

    @classmethod
    def of(cls, graph: Graph, name: str, example: Array | Sketch | None = None) -> End:
        """`example` gives the type, which a file need not declare."""
        spec = graph.specs.get(name)
        element = graph.specs[name].dtype if example is None else dtype(example.dtype)
        encoding = Encoding(element, spec.quantization if spec else None)
        writer = graph.producers.get(name)
        codes = graph.specs.get(writer.inputs[0]) if writer and writer.role is Role.CONVERT and writer.inputs else None
        scales = codes and codes.dtype.is_integer and element.is_float and codes.quantization
        channels = Encoding.of(codes) if codes and scales and scales.axis is not None else None
        return cls(name, encoding, grid_of(graph, name, encoding), channels)

    def sampled(self, stored: Array | Sketch, axes: Axes, count: int = SKETCH_SIZE) -> Array | None:
        """Real values, from the places that a sketch keeps."""
        scales = self.encoding.quantization
        if scales and scales.axis is not None and not isinstance(stored, Sketch):
            return sampled(self.encoding.real(stored), axes, count)
        found = sampled(stored, axes, count)
        return found if found is None else self.encoding.real(found)


@dataclass(frozen=True)
class Pair:
    reference: End
    candidate: End
    axes: Axes = None
    reshape: tuple[Shape, Shape] | None = None  # both shapes, where reordering the axes is not enough

    @classmethod
    def between(
        cls, reference: End, candidate: End, axes: Axes = None, shapes: tuple[Shape, Shape] | None = None
    ) -> Pair:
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
    def is_counted(self) -> bool:
        """Indices, counts, truth values and strings, which are right or wrong rather than near or far."""
        return self.coarser.is_exact and not (self.coarser.dtype.is_integer and self.coarser.dtype.bits <= 16)

    @cached_property
    def coarser(self) -> Encoding:
        return max(self.reference.grid, self.candidate.grid, key=lambda grid: (grid.step, grid.eps))

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The real values that neither side clips."""
        lows, highs = zip(self.reference.grid.limits, self.candidate.grid.limits, strict=True)
        return max(lows), min(highs)

    def stacked(self, count: int) -> Pair:
        """For so many samples along a new leading axis, which are far quicker to convert together than one by one."""
        ours, theirs = (End(end.name, end.encoding.stacked(), end.grid.stacked()) for end in self.ends)
        axes = self.axes and (0, *(axis + 1 for axis in self.axes))
        return Pair(ours, theirs, axes, self.reshape and ((count, *self.reshape[0]), (count, *self.reshape[1])))

    def by_channel(self, real: Array, change: Callable[[Encoding, Array], Array]) -> Array:
        """Values in the candidate's layout, changed by each side's scales for single channels, if it has any."""
        if (ours := self.reference.channels) and ours != self.candidate.channels:
            real = self.lay_out(change(ours, self.lay_back(real)))
        return change(theirs, real) if (theirs := self.candidate.channels) and theirs != ours else real

    def shared(self, stored: Array) -> Array:
        """The reference's tensor, moved to the nearest values that the candidate can hold too."""
        if self.candidate.channels not in (None, self.reference.channels):
            real = self.lay_out(self.reference.encoding.real(stored))
            return self.reference.encoding.store(self.lay_back(self.by_channel(real, Encoding.rounded)))
        if self.reference.grid == self.candidate.grid or self.coarser.is_exact:
            return stored
        real = self.reference.encoding.real(stored)
        if math.isfinite(self.limits[0]):
            real = np.asarray(np.clip(real, *self.limits))
        if self.coarser.quantization is None or self.coarser.quantization.axis is None:
            real = self.coarser.rounded(real)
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

    def aligned(self, reference: Array | Sketch, candidate: Array | Sketch) -> tuple[Array, Array] | None:
        """(actual, expected) as real values in the candidate's layout; None if the shapes do not correspond."""
        if not self.fits(reference.shape, candidate.shape):
            return None
        if not (isinstance(reference, Sketch) or isinstance(candidate, Sketch)):
            expected = self.lay_out(self.reference.encoding.real(reference))
            return self.candidate.encoding.real(candidate), expected.reshape(candidate.shape)
        actual, wanted = self.candidate.sampled(candidate, None), self.reference.sampled(reference, self.axes)
        return None if actual is None or wanted is None else (actual, wanted)

    def fits(self, reference: Shape, candidate: Shape) -> bool:
        if self.axes is not None and len(self.axes) != len(reference):
            return False
        is_reshaped = self.reshape is not None and math.prod(reference) == math.prod(candidate)
        return is_reshaped or reordered(reference, self.axes) == candidate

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
