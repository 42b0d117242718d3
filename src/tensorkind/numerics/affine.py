"""Affine quantisation, real = (stored - zero_point) * scale: checks or chooses the parameters and runs the kernels."""

import math
from functools import cache
from typing import Any

import numpy as np

from tensorkind.dtypes import SCALARS, DType
from tensorkind.errors import InputError
from tensorkind.numerics.arrays import Array, ArrayLike, as_array
from tensorkind.numerics.cast import cast, refuse
from tensorkind.numerics.grouping import Grouping, Walk
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.rules import Rounding
from tensorkind.numerics.tiles import TILE, memory_order, produce, run_tiles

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


def _as_zero_points(given: ArrayLike, grouping: Grouping, stored: DType) -> Array | None:
    """None if all are zero."""
    if type(given) is int and not given:
        return None
    zeros = as_parameters("zero_point", given, grouping, exact_float(stored))
    return zeros if zeros.any() else None


@cache
def _range_kernel(source: DType, bits: int, walk: Walk) -> Kernel:
    from tensorkind.numerics.kernels.affine import range_kernel

    return range_kernel(source, f"f{bits}", walk)


def find_ranges(array: Array, source: DType, grouping: Grouping, dtype: DType) -> tuple[Array, Array]:
    """The least and greatest finite value of each group, with zero included."""
    kernel, grid = _range_kernel(source, dtype.bits, grouping.walk), grouping.grid
    if not array.size:
        return np.zeros(grouping.shape, dtype.numpy), np.zeros(grouping.shape, dtype.numpy)
    if grouping.block:
        # Tiles of whole slabs share no block, so all threads can write to one pair of arrays.
        lows, highs = np.zeros((2, *grouping.shape), dtype.numpy)
        whole = grid.row * grid.rows if grid.run == 1 or grid.row % grid.run else grid.run
        run_tiles(kernel, (array,), lows, highs, *grid, unit=whole)
        return lows, highs

    size = math.prod(grouping.shape) * grouping.repeats * grouping.copies
    if grouping.axis is None and not array.flags.c_contiguous:
        array = array.transpose(memory_order(array))

    shape = grouping.shape if size == math.prod(grouping.shape) else size

    def tile_ranges(arguments: tuple[Any, ...]) -> tuple[Array, Array]:
        lows, highs = np.zeros(shape, dtype.numpy), np.zeros(shape, dtype.numpy)
        kernel((*arguments, lows, highs, *grid))
        return lows, highs

    # Each tile has its own arrays; long tiles keep their total small.
    ranges: list[tuple[Array, Array]] = run_tiles(tile_ranges, (array,), unit=1 if size < 1024 else 64 * size)
    if len(ranges) == 1 and shape == grouping.shape:
        return ranges[0]
    stacked: Array = np.array(ranges)
    return grouping.fold(stacked[:, 0], np.minimum), grouping.fold(stacked[:, 1], np.maximum)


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
def _kernel(*settings: Any) -> Kernel:
    from tensorkind.numerics.kernels.affine import affine_kernel

    return affine_kernel(*settings)


class Affine:
    """A kernel and its parameters, ready to quantise or, if there is no rounding, to dequantise."""

    def __init__(
        self,
        source: DType,
        target: DType,
        grouping: Grouping,
        scales: Array,
        zero_point: ArrayLike,
        rounding: Rounding | None,
        *,
        narrow_quotient: bool = False,
    ) -> None:
        zeros = _as_zero_points(zero_point, grouping, target if rounding else source)
        zero = None if zeros is None else f"f{8 * zeros.itemsize}"
        self._kernel = _kernel(
            source, target, f"f{8 * scales.itemsize}", zero, grouping.walk, rounding, narrow_quotient
        )
        self._parameters = (
            grouping.expand(scales),
            grouping.expand(scales if zeros is None else zeros),
            *grouping.grid,
        )
        self._target = target
        self._any_order = grouping.axis is None

    def apply(self, array: Array, out: ArrayLike | None) -> Array:
        if out is None and array.size <= TILE and array.flags.c_contiguous and array.dtype.isnative:
            result = np.empty(array.shape, self._target.numpy)
            refused = self._kernel((0, array.size, array, result, *self._parameters))
            if refused >= 0:
                refuse(array, refused, self._target)
            return result
        return produce(self._fill, array, self._target, out, any_order=self._any_order)

    def _fill(self, array: Array, result: Array) -> None:
        for refused in run_tiles(self._kernel, (array,), result, *self._parameters):
            if refused >= 0:
                refuse(array, refused, self._target)
