"""Affine quantisation, real = (stored - zero_point) * scale: checks or chooses the parameters and runs the kernels."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from tensorkind.dtypes import SCALARS, DType
from tensorkind.errors import InputError
from tensorkind.numerics.arrays import Array, ArrayLike, as_array
from tensorkind.numerics.cast import cast, refuse
from tensorkind.numerics.grouping import Grouping
from tensorkind.numerics.rules import Rounding
from tensorkind.numerics.tiles import Kernel, run_tiles

_SINGLE, _DOUBLE = SCALARS["float32"], SCALARS["float64"]


@cache
def exact_float(dtype: DType) -> DType:
    """float32 if that holds every value of the type, else float64."""
    return _SINGLE if dtype.is_lossless_to(_SINGLE) else _DOUBLE


def as_parameters(name: str, given: ArrayLike, grouping: Grouping, dtype: DType) -> Array:
    """Scales or zero points as a contiguous array of the shape that the grouping needs. One number serves all."""
    if type(given) in (float, int) and abs(given) <= dtype.max:
        return np.full(grouping.shape, given, dtype.numpy) if grouping.shape else np.array(given, dtype.numpy)
    array = as_array(given)
    if array.dtype != dtype.numpy:
        array = cast(array, dtype)
    if array.size == 1:
        return np.full(grouping.shape, array.reshape(()))
    # A vector along an axis may come in the shape in which it would broadcast.
    if array.shape != grouping.shape and (grouping.block or array.squeeze().shape != grouping.shape):
        expected = f"shape {grouping.shape}" if grouping.shape else "one number; pass axis= or block= for more"
        raise InputError(f"{name} has shape {array.shape}; expected {expected}.")
    return np.ascontiguousarray(array).reshape(grouping.shape)


def as_zero_points(given: ArrayLike, grouping: Grouping, stored: DType) -> Array | None:
    """None if all are zero."""
    if type(given) is int and not given:
        return None
    zeros = as_parameters("zero_point", given, grouping, exact_float(stored))
    return zeros if zeros.any() else None


def find_ranges(array: Array, source: DType, grouping: Grouping, dtype: DType) -> tuple[Array, Array]:
    """The least and greatest finite value of each group, with zero included."""
    from tensorkind.numerics.kernels.affine import range_kernel

    kernel, grid = range_kernel(source, f"f{dtype.bits}", grouping.per_lane), grouping.grid
    size = math.prod(grouping.shape) * grouping.repeats * grouping.copies
    if not array.size:
        return np.zeros(grouping.shape, dtype.numpy), np.zeros(grouping.shape, dtype.numpy)
    if grouping.block:
        # Tiles of whole slabs share no block, so all threads can write to one pair of arrays.
        lows, highs = np.zeros((2, *grouping.shape), dtype.numpy)
        whole = grid.row * grid.rows if grid.run == 1 or grid.row % grid.run else grid.run
        run_tiles(kernel, (array,), lows, highs, *grid, unit=whole)
        return lows, highs

    def tile_ranges(arguments: tuple[Any, ...]) -> Array:
        ranges = np.zeros((2, size), dtype.numpy)
        kernel((*arguments, ranges, ranges[1], *grid))
        return ranges

    ranges = np.array(run_tiles(tile_ranges, (array,), unit=1 if size < 1024 else 64 * size))
    return grouping.fold(ranges[:, 0], np.minimum), grouping.fold(ranges[:, 1], np.maximum)


def choose_parameters(
    lows: Array, highs: Array, target: DType, symmetric: bool, rounding: Rounding
) -> tuple[Array, Array | int]:
    """The scales and zero points with which the target just spans each range."""
    if symmetric:
        middle = int(target.max + 1) // 2 if target.is_integer and not target.min else 0
        scales = np.maximum(-lows, highs) / lows.dtype.type(target.max - middle)
        return _usable(scales), middle
    steps = lows.dtype.type(target.max - target.min)
    scales = _usable((highs / 2 - lows / 2) / (steps / 2))  # halved, as the width itself could overflow
    return scales, cast(lows.dtype.type(target.min) - lows / scales, target, rounding=rounding)


def _usable(scales: Array) -> Array:
    """A group of zeros gets scale 1, and no scale is subnormal."""
    return np.where(scales > 0, np.maximum(scales, np.finfo(scales.dtype).smallest_normal), 1)


@cache
def _kernel(
    source: DType, target: DType, scale_size: int, zero_size: int, per_lane: bool, rounding: Rounding | None
) -> Kernel:
    from tensorkind.numerics.kernels.affine import affine_kernel

    zero = f"f{8 * zero_size}" if zero_size else None
    return affine_kernel(source, target, f"f{8 * scale_size}", zero, per_lane, rounding)


def apply_affine(
    array: Array,
    source: DType,
    out: Array,
    target: DType,
    grouping: Grouping,
    scales: Array,
    zeros: Array | None,
    rounding: Rounding | None,
) -> None:
    """Quantises into the contiguous `out`, or dequantises if there is no rounding."""
    if not array.size:
        return
    zero_size = 0 if zeros is None else zeros.itemsize
    kernel = _kernel(source, target, scales.itemsize, zero_size, grouping.per_lane, rounding)
    scales = grouping.expand(scales)
    zeros = scales if zeros is None else grouping.expand(zeros)
    for refused in run_tiles(kernel, (array,), out, scales, zeros, *grouping.grid):
        if refused >= 0:
            refuse(array, refused, target)
