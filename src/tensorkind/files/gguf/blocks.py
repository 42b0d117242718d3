"""The real values of a tensor in one of ggml's block formats."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from tensorkind.dtypes import SCALARS
from tensorkind.errors import InputError
from tensorkind.files.buffers import Buffer
from tensorkind.files.gguf.package import package
from tensorkind.files.limits import subject
from tensorkind.files.streaming import map_pieces
from tensorkind.files.tensors import Blocks, Tensor
from tensorkind.files.values import Values, spans
from tensorkind.numerics.arrays import Array

# The package makes several temporary arrays of a run's size, and they should stay in the processor's cache.
_RUN = 1 << 17


def block_tensor(name: str, kind: Any, shape: tuple[int, ...], buffer: Buffer, offset: int) -> Tensor:
    """`kind` is a GGMLQuantizationType."""
    length, size = package().GGML_QUANT_SIZES[kind]
    if not shape or shape[-1] % length:
        raise InputError(f"{subject(name)} is {kind.name}, but its rows are not whole blocks of {length} values")
    stored = Tensor.at(name, SCALARS["uint8"], (math.prod(shape) // length, size), buffer, offset)
    blocks = Blocks(kind.name, length, stored, hasattr(package().quants, kind.name))
    return Tensor(name, SCALARS["float32"], shape, partial(_BlockValues, blocks, shape), blocks=blocks)


@cache
def _decoder(format_name: str) -> Callable[[Array], Array]:
    """From one row of bytes for each block to one row of values."""
    codec = getattr(package().quants, format_name)
    codec.init_grid()
    decode: Callable[[Array], Array] = codec.dequantize_blocks
    return decode


class _BlockValues(Values):
    def __init__(self, blocks: Blocks, shape: tuple[int, ...]) -> None:
        super().__init__(SCALARS["float32"], shape)
        if not blocks.is_readable:
            raise InputError(
                f"{subject(blocks.stored.name)} is {blocks.format}, which the installed gguf package cannot dequantise"
            )
        self._decode, self._length, self._stored = _decoder(blocks.format), blocks.length, blocks.stored.open()

    def flat(self, start: int, stop: int) -> Array:
        low, high = start - start % self._length, stop + -stop % self._length
        result = np.empty(high - low, np.float32)
        self._fill(result, low)
        return result[start - low : stop - low]

    def array(self) -> Array:
        result = np.empty(self.size, np.float32)
        for _ in map_pieces(lambda _, start, stop: self._fill(result[start:stop], start), [(None, self.size)]):
            pass
        return result.reshape(self.shape)

    def _fill(self, result: Array, start: int) -> None:
        size = self._stored.shape[1]
        for low, high in spans(len(result), _RUN):
            data = self._stored.packed((start + low) // self._length * size, (start + high) // self._length * size)
            with np.errstate(all="ignore"):  # a damaged scale is NaN or infinite, and so are its values
                result[low:high] = self._decode(data.reshape(-1, size)).reshape(-1)
