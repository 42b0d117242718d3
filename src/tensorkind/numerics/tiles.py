"""Feeds arrays of any layout to a kernel in contiguous tiles, on several threads, with no full-size copy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorkind.numerics.arrays import Array
from tensorkind.numerics.threads import parallel_map

# Takes one tuple of arguments. Nothing is checked: arrays must be contiguous, native and large enough.
Kernel = Callable[[tuple[Any, ...]], Any]
_Box = tuple[int, tuple[Any, ...]]  # the position of its first element in C order, and its index

# In elements. Neither depends on the number of threads, so neither do sums.
TILE = 1 << 19  # long enough to pay for waking a thread
_COPIED_TILE = 1 << 17  # stays in the cache between the copy and the kernel
_LINE = 64  # tiles are whole vectors and cache lines


def run_tiles(kernel: Kernel, sources: tuple[Array, ...], *rest: Any, unit: int = 1) -> list[Any]:
    """Calls kernel((start, count, *tiles, *rest)) over sources of one shape, and returns the results in C order.

    Every tile begins at a multiple of `unit` elements.
    """
    for source in sources:
        if not (source.flags.c_contiguous and source.dtype.isnative):
            return parallel_map(partial(_run_box, kernel, sources, rest), _boxes(source.shape, unit))
    size = sources[0].size
    if size <= TILE:
        return [kernel((0, size, *sources, *rest))]
    stride = _even_stride(size, TILE, math.lcm(unit, _LINE) if unit < TILE // _LINE else unit)
    slices = [(start, (slice(start, start + stride),)) for start in range(0, size, stride)]
    return parallel_map(partial(_run_box, kernel, [source.reshape(-1) for source in sources], rest), slices)


def _run_box(kernel: Kernel, sources: Sequence[Array], rest: tuple[Any, ...], box: _Box) -> Any:
    tiles = [contiguous(source[box[1]]) for source in sources]
    return kernel((box[0], tiles[0].size, *tiles, *rest))


def contiguous(array: Array) -> Array:
    """The array in C order and native byte order; itself if it is so already."""
    if not array.dtype.isnative:
        return contiguous(array.byteswap().view(array.dtype.newbyteorder("=")))
    if array.flags.c_contiguous:
        return array
    if array.dtype.isbuiltin == 1 or array.itemsize not in (1, 2, 4, 8) or array.dtype.hasobject:
        return array.copy()
    return array.view(f"u{array.itemsize}").copy().view(array.dtype)  # NumPy copies foreign types item by item


def memory_order(array: Array) -> list[int]:
    """The axes from the longest stride to the shortest."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]) if array.strides[axis] else -math.inf)


def _even_stride(size: int, limit: int, unit: int) -> int:
    tiles = -(-size // limit)
    return -(-size // (tiles * unit)) * unit


def _boxes(shape: tuple[int, ...], unit: int) -> list[_Box]:
    """Boxes that cover a shape in C order."""
    if math.prod(shape) <= _COPIED_TILE:
        return [(0, (...,))]
    axis, inner = len(shape) - 1, 1
    while axis and (inner * shape[axis] <= _COPIED_TILE or inner * shape[axis] % unit):
        axis, inner = axis - 1, inner * shape[axis]
    stride = _even_stride(shape[axis], max(1, _COPIED_TILE // inner), unit // math.gcd(unit, inner))
    return [
        ((row * shape[axis] + at) * inner, (*leading, slice(at, at + stride)))
        for row, leading in enumerate(np.ndindex(shape[:axis]))
        for at in range(0, shape[axis], stride)
    ]
