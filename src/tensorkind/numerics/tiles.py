"""Feeds arrays of any layout to a kernel in contiguous tiles, on several threads, with no full-size copy."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tensorkind.dtypes import DType
from tensorkind.errors import InputError
from tensorkind.numerics.arrays import Array, ArrayLike, output_array
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.threads import parallel_map

_Box = tuple[int, tuple[Any, ...]]  # the position of its first element in C order, and its index

# In elements. Neither depends on the number of threads, so neither do sums.
TILE = 1 << 19  # long enough to pay for waking a thread
_COPIED_TILE = 1 << 17  # stays in the cache between the copy and the kernel
_WORTH_A_KERNEL = 1 << 14
_BLOCK, _SMALL_BLOCK = 16, 4  # sides of the squares that are transposed at once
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


def each_tile(kernel: Kernel, sources: tuple[Array, ...], *rest: Any) -> Iterator[Any]:
    """`run_tiles` on one thread, for a caller that may stop early."""
    return (_run_box(kernel, sources, rest, box) for box in _boxes(sources[0].shape, 1))


def _run_box(kernel: Kernel, sources: Sequence[Array], rest: tuple[Any, ...], box: _Box) -> Any:
    tiles = [contiguous(source[box[1]]) for source in sources]
    return kernel((box[0], tiles[0].size, *tiles, *rest))


def produce(
    fill: Callable[[Array, Array], None], array: Array, target: DType, out: ArrayLike | None, *, any_order: bool
) -> Array:
    """The result, new or in `out`, of an element-wise `fill(array, result)` that needs a contiguous result of its own.

    With `any_order`, a transposed array gives a transposed result, which spares moving the elements.
    """
    if out is not None:
        result = output_array(out, target, array.shape)
        if result.flags.c_contiguous and not np.may_share_memory(array, result):
            fill(array, result)
        else:
            result[...] = produce(fill, array, target, None, any_order=any_order)
        return result
    if any_order and not array.flags.c_contiguous and (axes := memory_order(array)) != sorted(axes):
        with suppress(InputError):  # the pass in C order names the right index
            return produce(fill, array.transpose(axes), target, None, any_order=False).transpose(np.argsort(axes))
    result = np.empty(array.shape, target.numpy)
    fill(array, result)
    return result


def contiguous(array: Array) -> Array:
    """The array in C order and native byte order; itself if it is so already."""
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.c_contiguous:
        return array
    if array.itemsize not in (1, 2, 4, 8) or array.dtype.hasobject:
        return array.copy()
    bits = array.view(f"u{array.itemsize}")  # NumPy copies foreign types item by item
    result = np.empty(bits.shape, bits.dtype)
    if array.size <= _COPIED_TILE:
        _copy(bits, result)
    else:
        parallel_map(lambda box: _copy(bits[box[1]], result[box[1]]), _boxes(array.shape, 1))
    return result.view(array.dtype)


def _copy(source: Array, out: Array) -> None:
    """NumPy moves a transposed array one element at a time, and misses the cache for each."""
    size, last = source.itemsize, source.ndim - 1
    down = max(range(last), key=lambda axis: source.shape[axis] * (source.strides[axis] == size), default=last)
    side = min(source.shape[down], source.shape[last])
    transposed = source.strides[down] == size != source.strides[last] and source.flags.aligned
    if not transposed or side < _SMALL_BLOCK or source.size < _WORTH_A_KERNEL:
        out[...] = source
        return
    from tensorkind.numerics.kernels.transpose import transpose_kernel

    starts = np.zeros((1, 2), np.int64)
    for axis in range(last):
        if axis != down and source.shape[axis] > 1:
            offsets = np.outer(np.arange(source.shape[axis]), (source.strides[axis] // size, out.strides[axis] // size))
            starts = (starts[:, np.newaxis] + offsets).reshape(-1, 2)
    plane = (source.shape[down], source.shape[last], source.strides[last] // size, out.strides[down] // size)
    transpose_kernel(size, _BLOCK if side >= _BLOCK else _SMALL_BLOCK)((source, out, starts, len(starts), *plane))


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
