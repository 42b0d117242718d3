"""A tensor seen in another arrangement, without copying it."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tensorkind.dtypes import SCALARS
from tensorkind.files.buffers import Bytes
from tensorkind.files.tensors import Tensor
from tensorkind.files.values import ArrayValues, Elementwise, Values
from tensorkind.numerics.arrays import Array


def part(tensor: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    """The elements from `start` on that fill `shape`. Of a block format, they must be whole blocks."""
    blocks = tensor.blocks
    if blocks:
        size = blocks.stored.shape[1]
        stored = part(blocks.stored, start // blocks.length * size, (math.prod(shape) // blocks.length, size))
        blocks = replace(blocks, stored=stored)
    return replace(tensor, shape=shape, open=lambda: _Part(tensor.open(), start, shape), blocks=blocks)


def rearranged(tensor: Tensor, arrange: Callable[[Array], Array], shape: tuple[int, ...] | None = None) -> Tensor:
    """The elements of the view that `arrange` makes, in their order there, in `shape` or the tensor's own."""
    shape = tensor.shape if shape is None else shape

    def open_view() -> Values:
        return _Part(ArrayValues(tensor.dtype, arrange(tensor.open().mapped())), 0, shape)

    return replace(tensor, shape=shape, open=open_view)


def computed(tensor: Tensor, function: Callable[[Array], Array]) -> Tensor:
    """`function` of each element, in float32."""
    single = SCALARS["float32"]

    def apply(piece: Array) -> Array:
        with np.errstate(all="ignore"):
            return function(piece.astype(np.float32))

    return replace(tensor, dtype=single, open=lambda: Elementwise(single, tensor.open(), apply, tensor.shape))


class _Part(Values):
    def __init__(self, source: Values, offset: int, shape: tuple[int, ...]) -> None:
        super().__init__(source.dtype, shape)
        self._source, self._offset = source, offset

    def flat(self, start: int, stop: int) -> Array:
        low = self._offset + start
        return self._source.flat(low - low % 8, self._offset + stop)[low % 8 :]

    def packed(self, start: int, stop: int) -> Bytes:
        if self._offset % 8:
            return super().packed(start, stop)
        return self._source.packed(self._offset + start, self._offset + stop)
