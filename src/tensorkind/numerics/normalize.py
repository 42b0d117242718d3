"""Integers as floats in [0, 1] or [-1, 1], the way GPU textures read and write them."""

from typing import Literal, get_args

from tensorkind.dtypes import DType, DTypeLike
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import DTypeError
from tensorkind.numerics.affine import exact_float
from tensorkind.numerics.arrays import Array, ArrayLike, as_array, as_parts
from tensorkind.numerics.cast import refuse
from tensorkind.numerics.rules import require_choice
from tensorkind.numerics.tiles import produce, run_tiles

type Rule = Literal["texture", "plain"]


def normalize(x: ArrayLike, dtype: DTypeLike = "float32", *, rule: Rule = "texture") -> Array:
    """Integers, or vectors of them, divided by their type's maximum.

    The texture rule clamps the signed minimum to -1; the plain rule leaves it just below.
    """
    array, target = as_array(x), find_dtype(dtype)
    source = find_dtype(array.dtype)
    return _rescaled(array, source, target, _working_type(source, target, rule), rule)


def denormalize(x: ArrayLike, dtype: DTypeLike, *, rule: Rule = "texture") -> Array:
    """Floats, or vectors of them, times the maximum of the integer type `dtype`, saturated.

    The texture rule clamps to -1 first and rounds to the nearest integer; the plain rule truncates.
    """
    array, target = as_array(x), find_dtype(dtype)
    source = find_dtype(array.dtype)
    return _rescaled(array, source, target, _working_type(target, source, rule), rule)


def _rescaled(array: Array, source: DType, target: DType, working: DType, rule: Rule) -> Array:
    from tensorkind.numerics.kernels.normalize import normalize_kernel

    if target.is_vector and (target.lanes != source.lanes or not source.is_vector):
        raise DTypeError(f"Cannot turn {source} into {target}; a vector needs as many lanes.")
    kernel = normalize_kernel(source.scalar, target.scalar, working, rule == "texture")

    def fill(values: Array, result: Array) -> None:
        lanes = as_parts(values) if source.is_vector else values
        for refused in run_tiles(kernel, (lanes,), result):
            if refused >= 0:
                refuse(lanes, refused, target.scalar)

    return produce(fill, array, target.vector(source.lanes) if source.is_vector else target, None, any_order=True)


def _working_type(integer: DType, real: DType, rule: Rule) -> DType:
    """The plain rule computes as C would; the texture rule widens for integers that float32 cannot hold."""
    require_choice("rule", rule, get_args(Rule.__value__))
    if not (integer.is_integer and real.is_float):
        raise DTypeError(f"Cannot hold normalised {integer} values as {real}; expected an integer and a float type.")
    types = (real, integer) if rule == "texture" else (real,)
    return max((exact_float(each.scalar) for each in types), key=lambda each: each.bits)
