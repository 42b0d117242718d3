"""Quantised tensors to and from real values, piece by piece."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tensorkind.dtypes import SCALARS, DType, Quantization
from tensorkind.files.buffers import Spool
from tensorkind.files.streaming import map_pieces
from tensorkind.files.tensors import Scaling, Tensor
from tensorkind.files.values import SPAN, Box, ItemValues, Values, boxes, spans
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.quantize import dequantize, quantize
from tensorkind.numerics.quantized import BlockScheme, Quantized
from tensorkind.numerics.stats import stats

# Told of each piece: where it starts, its values after the change, and before.
Observer = Callable[[int, Array, Array], None]


class RealValues(Values):
    """What a quantised tensor's stored values stand for."""

    def __init__(self, dtype: DType, stored: Values, scaling: Scaling) -> None:
        super().__init__(dtype, stored.shape)
        self._stored, self._scaling = stored, scaling
        self._scale, self._zero_point = scaling.scale.open().mapped(), scaling.zero_point.open().mapped()

    def flat(self, start: int, stop: int) -> Array:
        return self._dequantize(self._stored.flat(start, stop), self._zero_point, start)

    def steps(self, start: int, stop: int) -> Array:
        """For each element, what a stored 1 is worth."""
        return np.abs(self._dequantize(np.ones(stop - start, np.int8), np.zeros((), np.int8), start))

    def _dequantize(self, stored: Array, zero_point: Array, start: int) -> Array:
        scaling, result, done = self._scaling, np.empty(len(stored), self.dtype.numpy), 0
        for box in (
            [(slice(0, len(stored)),)] if scaling.axis is None else boxes(self.shape, start, start + len(stored))
        ):
            shape = tuple(part.stop - part.start for part in box)
            piece = slice(done, done := done + int(np.prod(shape)))
            parameters = self._parameters(box, zero_point)
            quantized = Quantized(stored[piece].reshape(shape), parameters, scaling.scheme, scaling.global_scale)
            dequantize(quantized, self.dtype, out=result[piece].reshape(shape))
        return result

    def _parameters(self, box: Box, zero_point: Array) -> Quantization:
        axis, block = self._scaling.axis, self._scaling.block
        if axis is None:
            return Quantization(self._scale, zero_point)
        along = box[axis]
        where: list[slice | Array] = list(box) if block else [along]
        if block and along.start % block:
            where[axis], block = np.arange(along.start, along.stop) // block, 1
        elif block:
            where[axis] = slice(along.start // block, -(-along.stop // block))
        scale, zeros = (part[tuple(where)] if part.ndim else part for part in (self._scale, zero_point))
        return Quantization(scale, zeros, axis, block)


def dequantized(tensor: Tensor, dtype: DType = SCALARS["float32"]) -> Tensor:
    scaling = tensor.scaling
    if scaling is None:
        return tensor
    return replace(tensor, dtype=dtype, scaling=None, open=lambda: RealValues(dtype, tensor.open(), scaling))


def in_blocks(tensor: Tensor, scheme: BlockScheme, observe: Observer) -> Tensor:
    """In blocks along the last axis. The elements and the scales are computed together, when either is opened."""
    scale_shape = (*tensor.shape[:-1], -(-tensor.shape[-1] // scheme.block))
    global_scale = _global_scale(tensor, scheme) if scheme.has_global_scale else None
    unopened: dict[str, Values] = {}

    def open_part(part: str) -> Values:
        if part not in unopened:
            source, elements, scales = tensor.open(), Spool(), Spool()
            for start, rows, length in _whole_blocks(tensor.size, tensor.shape[-1]):
                real = source.flat(start - start % 8, start + rows * length)[start % 8 :].reshape(rows, length)
                quantized = quantize(real, scheme.name, global_scale=global_scale)
                observe(start, dequantize(quantized), real)
                elements.write(quantized.values)
                scales.write(np.asarray(quantized.quantization.scale))
            unopened["elements"] = ItemValues(scheme.element, tensor.shape, elements.finish())
            unopened["scales"] = ItemValues(scheme.scale, scale_shape, scales.finish())
        return unopened.pop(part)

    scale = Tensor("", scheme.scale, scale_shape, partial(open_part, "scales"))
    scaling = Scaling(scale, Tensor.of("", 0), len(tensor.shape) - 1, scheme.block, scheme.name, global_scale)
    return replace(tensor, dtype=scheme.element, open=partial(open_part, "elements"), scaling=scaling)


def _whole_blocks(size: int, length: int) -> Iterator[tuple[int, int, int]]:
    """The start, rows and row length of pieces that split no block: several rows, or part of a long one."""
    if length > SPAN:
        yield from ((row + low, 1, high - low) for row in range(0, size, length) for low, high in spans(length))
    elif size:
        yield from ((low * length, high - low, length) for low, high in spans(size // length, SPAN // length))


def _global_scale(tensor: Tensor, scheme: BlockScheme) -> float | None:
    pieces = map_pieces(lambda values, start, stop: stats(values.flat(start, stop)), [(tensor.open(), tensor.size)])
    largest = max((max(-piece.min, piece.max) for piece in pieces if piece.finite), default=0.0)
    return quantize(np.array([largest], np.float64), scheme.name).global_scale
