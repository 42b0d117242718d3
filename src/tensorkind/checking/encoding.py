"""How a tensor's stored values stand for real ones, and how finely."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensorkind.dtypes import DType, Kind, Quantization, TensorSpec
from tensorkind.errors import FileError, InputError
from tensorkind.models.graph import TRANSPARENT, Graph, Role
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.cast import cast
from tensorkind.numerics.quantize import dequantize, quantize
from tensorkind.numerics.quantized import Quantized

_LONGEST_PASSAGE = 16
_LARGEST_SCALE = 1e37


@dataclass(frozen=True)
class Encoding:
    dtype: DType
    quantization: Quantization | None = None

    @classmethod
    def of(cls, spec: TensorSpec) -> Encoding:
        return cls(spec.dtype, spec.quantization)

    @property
    def is_exact(self) -> bool:
        """Integers that count or index, truth values and strings: nothing in them is rounded."""
        return self.quantization is None and self.dtype.float_format is None

    @cached_property
    def step(self) -> float:
        """The spacing of quantised integers; 0 for any other."""
        return float(np.max(self.quantization.scale)) if self.quantization and self.dtype.is_integer else 0.0

    @cached_property
    def eps(self) -> float:
        """The relative spacing of floats; 0 for any other."""
        return self.dtype.float_format.eps if self.dtype.float_format else 0.0

    @cached_property
    def limits(self) -> tuple[float, float]:
        """Where quantisation clips."""
        if self.quantization is None or self.quantization.axis is not None:
            return -math.inf, math.inf
        scale, zero = float(self.quantization.scale), int(self.quantization.zero_point)
        return (self.dtype.min - zero) * scale, (self.dtype.max - zero) * scale

    @cached_property
    def precision(self) -> float:
        """Significant bits."""
        if self.dtype.float_format:
            return self.dtype.float_format.mantissa_bits + 1
        return self.dtype.bits if self.quantization else math.inf

    def stacked(self) -> Encoding:
        """For the same tensor behind a new leading axis."""
        given = self.quantization
        if given is None or given.axis is None:
            return self
        if given.block:
            raise InputError(f"An input or output that is {self} cannot be checked.")
        return Encoding(self.dtype, replace(given, axis=given.axis + (given.axis >= 0)))

    def real(self, stored: Array) -> Array:
        if self.quantization:
            return dequantize(Quantized(stored, self.quantization))
        return cast(stored, "float32") if self.dtype.is_float and self.dtype.bits < 32 else stored

    def store(self, real: Array) -> Array:
        """The nearest values that this encoding holds."""
        if given := self.quantization:
            scaled = real if real.dtype.kind == "f" else cast(real, "float32")
            numbers = np.nan_to_num(scaled) if self.dtype.is_integer and np.isnan(scaled.min(initial=0)) else scaled
            return quantize(
                numbers, self.dtype, scale=given.scale, zero_point=given.zero_point, axis=given.axis, block=given.block
            ).values
        if real.dtype == self.dtype.numpy or self.dtype.kind is Kind.STRING:
            return real
        return cast(real, self.dtype, overflow="saturate")

    def rounded(self, real: Array) -> Array:
        """The nearest real values that this encoding holds."""
        return self.real(self.store(real))

    def clipped(self, real: Array) -> Array:
        """Within the range of each scale."""
        low, high = (self.real(np.full(real.shape, end, self.dtype.numpy)) for end in (self.dtype.min, self.dtype.max))
        return np.asarray(np.clip(real, low, high))

    def __str__(self) -> str:
        return f"{self.dtype} ({self.quantization})" if self.quantization else self.dtype.name


def refuse_impossible_scales(graph: Graph) -> None:
    """Runtimes compute with them all the same, but the tensor's values then stand for nothing."""
    for spec in (graph.specs[name] for name in graph.activations if name in graph.specs):
        if scales := spec.quantization:
            is_scaled = np.all((np.asarray(scales.scale) > 0) & (np.asarray(scales.scale) < _LARGEST_SCALE))
            zeros = np.asarray(scales.zero_point)
            if not (is_scaled and spec.dtype.min <= zeros.min() and zeros.max() <= spec.dtype.max):
                raise FileError(f"{graph.label}: tensor {spec.name!r} is {spec}, which no quantiser can have meant.")


def grid_of(graph: Graph, name: str, own: Encoding) -> Encoding:
    """The coarsest encoding that a tensor's values have just left or are about to enter.

    The float input or output of a quantised model is as coarse as the integers next to it.
    """

    def earlier(tensor: str) -> list[str]:
        producer = graph.producers.get(tensor)
        return list(producer.inputs[:1]) if producer and producer.role in TRANSPARENT else []

    def later(tensor: str) -> list[str]:
        readers = (op for op in graph.consumers.get(tensor, []) if op.role in (*TRANSPARENT, Role.PAD))
        return [written for op in readers if op.inputs[0] == tensor for written in op.outputs[:1]]

    grid = own
    for neighbours in (earlier, later):
        pending = [name]
        for _ in range(_LONGEST_PASSAGE):
            if not pending or grid.is_exact or grid.quantization:
                break
            grid = _coarser(grid, graph.specs.get(tensor := pending.pop()))
            pending += neighbours(tensor)
    return grid


def _coarser(grid: Encoding, spec: TensorSpec | None) -> Encoding:
    if spec is None or (spec.quantization and spec.quantization.axis is not None):
        return grid
    other = Encoding.of(spec)
    return other if other.precision < grid.precision or (other.quantization and not grid.quantization) else grid
