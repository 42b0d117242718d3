"""Feeds arrays of any layout to a kernel in contiguous tiles, on several threads, with no full-size copy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkind.numerics.arrays import Array
from tensorkind.numerics.threads import parallel_map

# In elements. Neither depends on the number of threads, so neither do sums.
TILE = 1 << 19  # long enough to pay for waking a thread
_COPIED_TILE = 1 << 17  # stays in the cache between the copy and the kernel


def run_tiles(
    kernel: Callable[[tuple[Any, ...]], Any], sources: tuple[Array, ...], *rest: Any, unit: int = 1
) -> list[Any]:
    """Calls kernel((start, count, *tiles, *rest)) over sources of one shape, and returns the results in C order.

    Every tile begins at a multiple of `unit` elements.
    """
    size = sources[0].size
    for source in sources:
        if not (source.flags.c_contiguous and source.dtype.isnative):
            break
    else:
        if size <= TILE:
            return [kernel((0, size, *sources, *rest))]
        flat = [source.reshape(-1) for source in sources]
        stride = _even_stride(size, TILE, math.lcm(unit, 64) if unit < TILE // 64 else unit)

        def run_slice(start: int) -> Any:
            return kernel((start, min(stride, size - start), *[each[start : start + stride] for each in flat], *rest))

        return parallel_map(run_slice, range(0, size, stride))

    def run_copy(tile: tuple[int, tuple[Any, ...]]) -> Any:
        copies = [contiguous(source[tile[1]]) for source in sources]
        return kernel((tile[0], copies[0].size, *copies, *rest))

    return parallel_map(run_copy, _boxes(sources[0].shape, unit))


def contiguous(array: Array) -> Array:
    """The array in C order and native byte order; itself if it is so already."""
    if not array.dtype.isnative:
        return array.byteswap().view(array.dtype.newbyteorder("=")).copy()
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


def _boxes(shape: tuple[int, ...], unit: int) -> list[tuple[int, tuple[Any, ...]]]:
    """The flat start and the index of boxes that cover a shape in C order."""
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
