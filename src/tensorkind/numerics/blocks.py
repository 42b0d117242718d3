"""Quantises to the MX formats and NVFP4."""

from functools import cache

import numpy as np

from tensorkind.dtypes import SCALARS, DType, Quantization
from tensorkind.errors import InputError
from tensorkind.numerics.affine import exact_float, find_ranges
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.grouping import WHOLE_TENSOR, find_grouping
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.quantized import BlockScheme, Quantized
from tensorkind.numerics.tiles import contiguous, run_tiles

_SINGLE = SCALARS["float32"]
_SMALLEST_GLOBAL_SCALE = 2.0**-120  # keeps the reciprocal of every block's scale finite


@cache
def _kernel(source: DType, scheme: str) -> Kernel:
    from tensorkind.numerics.kernels.blocks import block_kernel

    return block_kernel(source, f"f{exact_float(source).bits}", scheme)


def quantize_blocks(
    array: Array, source: DType, scheme: BlockScheme, axis: int | None, global_scale: float | None
) -> Quantized:
    grouping = find_grouping(array.shape, axis, scheme.block)
    axis, last = grouping.axis or 0, array.ndim - 1
    if scheme.has_global_scale:
        global_scale = _global_scale(array, source, scheme, global_scale)

    rows = array if axis == last else array.swapaxes(axis, last)
    length, blocks = rows.shape[-1], grouping.shape[axis]
    if length % scheme.block:  # repeating the last element leaves the maximum of a ragged block as it is
        rows = np.pad(rows, [(0, 0)] * last + [(0, -length % scheme.block)], mode="edge")
    values = np.empty(rows.shape, scheme.element.numpy)
    scales = np.empty((*rows.shape[:-1], blocks), scheme.scale.numpy)
    run_tiles(_kernel(source, scheme.name), (rows,), values, scales, global_scale or 1.0, unit=scheme.block)
    if axis != last or length % scheme.block:
        values, scales = (contiguous(each.swapaxes(axis, last)) for each in (values[..., :length], scales))
    return Quantized(values, Quantization(scales, 0, axis, scheme.block), scheme.name, global_scale)


def _global_scale(array: Array, source: DType, scheme: BlockScheme, given: float | None) -> float:
    if given is None:
        low, high = find_ranges(array, source, WHOLE_TENSOR, _SINGLE)
        largest = max(-float(low), float(high))
        given = max(largest / (scheme.element.max * scheme.scale.max), _SMALLEST_GLOBAL_SCALE) if largest else 1.0
    elif not _SMALLEST_GLOBAL_SCALE <= given <= _SINGLE.max:
        raise InputError(f"global_scale is {given}; expected a finite float32 from {_SMALLEST_GLOBAL_SCALE:.3g}.")
    return float(np.float32(given))
