"""Integer rescaling as TOSA and TFLite do it: value * multiplier / 2^shift, with no floats."""

import math
from typing import Literal, get_args

import numpy as np

from tensorkind.dtypes import SCALARS, DTypeLike
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import DTypeError, InputError
from tensorkind.numerics.affine import as_parameters
from tensorkind.numerics.arrays import Array, ArrayLike, as_array
from tensorkind.numerics.cast import cast
from tensorkind.numerics.grouping import find_grouping
from tensorkind.numerics.rules import require_choice

type RescaleRounding = Literal["single", "double", "single_away"]

_SHIFTS = (2, 62)
_INT16, _INT32, _INT48, _INT64 = (SCALARS[f"int{bits}"] for bits in (16, 32, 48, 64))


def multiplier_and_shift(scale: ArrayLike, *, bits: Literal[16, 32] = 32) -> tuple[int, int] | tuple[Array, Array]:
    """The multiplier of `bits` bits and the shift with scale = multiplier / 2^shift, for one scale or an array.

    The shift is TOSA's; TFLite's is 31 minus it. A scale too small for any shift gets multiplier 0.
    """
    if bits not in (16, 32):
        raise InputError(f"bits is {bits!r}; expected 16 or 32.")
    scales, fraction_bits = cast(scale, "float64"), bits - 1
    fractions, exponents = np.frexp(scales)
    multipliers = np.floor(np.ldexp(fractions, fraction_bits) + 0.5)
    carried = multipliers == 2**fraction_bits
    multipliers, shifts = np.where(carried, multipliers / 2, multipliers), fraction_bits - exponents - carried
    wrong = scales[~((scales >= 0) & (scales < math.inf) & (shifts >= _SHIFTS[0]))]
    if wrong.size:
        raise InputError(f"A scale is {wrong[0]}; expected a number from 0 to below 2^{fraction_bits - _SHIFTS[0]}.")
    vanishes = shifts > _SHIFTS[1]
    multipliers, shifts = np.where(vanishes, 0, multipliers), np.where(vanishes, fraction_bits, shifts)
    if not scales.ndim:
        return int(multipliers), int(shifts)
    return multipliers.astype(f"int{bits}"), shifts.astype(np.int8)


def rescale(
    x: ArrayLike,
    multiplier: ArrayLike,
    shift: ArrayLike,
    dtype: DTypeLike = "int32",
    *,
    rounding: RescaleRounding = "single",
    input_zero_point: int = 0,
    output_zero_point: int = 0,
    axis: int | None = None,
) -> Array:
    """TOSA's RESCALE: (x - input_zero_point) * multiplier / 2^shift, ties up, plus output_zero_point, saturated.

    `multiplier` and `shift` are numbers, or vectors along `axis`. "double" rounding is TOSA's DOUBLE_ROUND, which most
    TFLite kernels use; "single_away" sends ties away from zero, as its reference FULLY_CONNECTED does.
    Values beyond int32 must fit int48, and take a 16-bit multiplier and single rounding.
    """
    array, target = as_array(x), find_dtype(dtype)
    if not target.is_integer or target.is_vector:
        raise DTypeError(f"Cannot rescale to {target}; expected a scalar integer type.")
    require_choice("rounding", rounding, get_args(RescaleRounding.__value__))
    grouping = find_grouping(array.shape, axis, None)
    trailing = () if grouping.axis is None else (1,) * (array.ndim - 1 - grouping.axis)

    def parameter(name: str, given: ArrayLike, low: float, high: float) -> Array:
        values = as_parameters(name, _integers(name, given, low, high), grouping, _INT64)
        return values.reshape(grouping.shape + trailing)

    multipliers, shifts = parameter("multiplier", multiplier, 0, _INT32.max), parameter("shift", shift, *_SHIFTS)
    values = _integers("x", array, _INT48.min, _INT48.max)
    values -= parameter("input_zero_point", input_zero_point, _INT32.min, _INT32.max)
    wide = values.size and not _INT32.min <= values.min() <= values.max() <= _INT32.max
    if wide and (rounding == "double" or multipliers.max() > _INT16.max):
        raise InputError(
            "x has values beyond int32, which take a 16-bit multiplier and single rounding; "
            "use multiplier_and_shift(scale, bits=16) and another rounding."
        )
    half = 1 << shifts - 1
    if rounding == "double":
        half = half + np.where(values < 0, -1, 1) * np.where(shifts > 31, 1 << 30, 0)
    elif rounding == "single_away":
        half = half - (values < 0)
    values *= multipliers
    values += half
    values >>= shifts
    values += parameter("output_zero_point", output_zero_point, _INT32.min, _INT32.max)
    return cast(values, target)


def _integers(name: str, given: ArrayLike, low: float, high: float) -> Array:
    """A copy as int64."""
    array = as_array(given)
    dtype = find_dtype(array.dtype)
    if not dtype.is_integer or dtype.is_vector:
        raise DTypeError(f"{name} holds {dtype}; expected scalar integers.")
    values = cast(array, _INT64)
    for extreme in (values.min(), values.max()) if values.size else ():
        if not low <= extreme <= high:
            raise InputError(f"{name} holds {extreme}; expected {low} to {high}.")
    return values
