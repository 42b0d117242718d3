"""Integers as floats in [0, 1] or [-1, 1], the way GPU textures read and write them."""

from __future__ import annotations

from typing import Literal, TypeAlias, get_args

import numpy as np

from tensorkind.dtypes import DType, DTypeLike
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import DTypeError
from tensorkind.numerics.affine import exact_float
from tensorkind.numerics.arrays import Array, ArrayLike, as_array, as_parts
from tensorkind.numerics.cast import cast
from tensorkind.numerics.rules import require_choice

Rule: TypeAlias = Literal["texture", "plain"]


def normalize(x: ArrayLike, dtype: DTypeLike = "float32", *, rule: Rule = "texture") -> Array:
    """Integers, or vectors of them, divided by their type's maximum.

    The texture rule clamps the signed minimum to -1; the plain rule leaves it just below.
    """
    array, target = as_array(x), find_dtype(dtype)
    source = find_dtype(array.dtype)
    result = cast(array, _working_type(source, target, rule))
    values = as_parts(result) if source.is_vector else result
    values /= source.max
    if rule == "texture":
        np.maximum(values, -1, out=values)
    return result if values.dtype == target.numpy else cast(result, target)


def denormalize(x: ArrayLike, dtype: DTypeLike, *, rule: Rule = "texture") -> Array:
    """Floats, or vectors of them, times the maximum of the integer type `dtype`, saturated.

    The texture rule clamps to -1 first and rounds to the nearest integer; the plain rule truncates.
    """
    array, target = as_array(x), find_dtype(dtype)
    source = find_dtype(array.dtype)
    scaled = cast(array, _working_type(target, source, rule))
    values = as_parts(scaled) if source.is_vector else scaled
    if rule == "texture":
        np.maximum(values, -1, out=values)
    with np.errstate(over="ignore"):  # infinity saturates as well
        values *= target.max
    return cast(scaled, target, rounding="nearest_even" if rule == "texture" else "toward_zero")


def _working_type(integer: DType, real: DType, rule: Rule) -> DType:
    """The plain rule computes as C would; the texture rule widens for integers that float32 cannot hold."""
    require_choice("rule", rule, get_args(Rule))
    if not (integer.is_integer and real.is_float):
        raise DTypeError(f"Cannot hold normalised {integer} values as {real}; expected an integer and a float type.")
    types = (real, integer) if rule == "texture" else (real,)
    return max((exact_float(each.scalar) for each in types), key=lambda each: each.bits)
