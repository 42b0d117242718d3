"""Quantises and dequantises tensors, with affine parameters or in a block format."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, Literal

import numpy as np

from tensorkind.dtypes import SCALARS, DType, DTypeLike, Quantization
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import DTypeError, InputError
from tensorkind.numerics.affine import (
    Affine,
    as_parameters,
    choose_parameters,
    exact_float,
    find_ranges,
)
from tensorkind.numerics.arrays import Array, ArrayLike, as_array
from tensorkind.numerics.blocks import quantize_blocks
from tensorkind.numerics.cast import cast
from tensorkind.numerics.grouping import WHOLE_TENSOR, Grouping, find_grouping
from tensorkind.numerics.quantized import BLOCK_SCHEMES, Quantized
from tensorkind.numerics.rules import Rounding, require_choice

_TIES: dict[str, Rounding] = {"onnx": "nearest_even", "tflite": "nearest_away"}


@cache
def _real_type(native: np.dtype[Any]) -> DType:
    dtype = find_dtype(native.str if native.metadata else native)  # as a key, int48 is int64
    if dtype.is_vector or not (dtype.is_float or dtype.is_integer):
        raise DTypeError(f"Quantisation does not apply to {dtype}; expected scalar integers or floats.")
    return dtype


def _stored_type(name: DTypeLike) -> DType:
    try:
        dtype = find_dtype(name)
    except DTypeError as error:
        raise DTypeError(f"{error} The block formats are {', '.join(BLOCK_SCHEMES)}.") from None
    if _real_type(dtype.numpy).is_float and dtype.min >= 0:
        raise DTypeError(f"Cannot quantise to {dtype}, which has no sign and is meant for scales; use cast.")
    return dtype


def quantize(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    axis: int | None = None,
    block: int | None = None,
    symmetric: bool | None = None,
    rules: Literal["onnx", "tflite"] = "onnx",
    global_scale: float | None = None,
    out: ArrayLike | None = None,
) -> Quantized:
    """Stores round(x / scale) + zero_point, saturated, in `dtype`; or encodes `x` in a block format such as "mxfp4".

    There is one scale, one for each index along `axis`, or one for each `block` of elements along it (by default the
    last axis). Without `scale`, the parameters span the finite values: symmetrically, unless the type is unsigned or
    `symmetric` is False. Ties go to even under ONNX's rules, and away from zero under TFLite's.
    """
    array = x if type(x) is np.ndarray else as_array(x)
    source = _real_type(array.dtype)
    scheme = BLOCK_SCHEMES.get(dtype) if isinstance(dtype, str) else None
    if global_scale is not None and not (scheme and scheme.has_global_scale):
        raise InputError(f"global_scale is {global_scale}, but {dtype} has none; it belongs to nvfp4.")
    if scheme:
        chosen = scale is zero_point is out is None and symmetric is not False
        if not chosen or block not in (None, scheme.block) or rules != "onnx":
            raise InputError(f"{dtype} chooses its own scales for blocks of {scheme.block}; of the options, pass axis.")
        return quantize_blocks(array, source, scheme, axis, global_scale)

    if axis is block is None and type(scale) is float and (zero_point is None or type(zero_point) is int):
        name = dtype if type(dtype) is str else _stored_type(dtype).name
        affine, quantization = _per_tensor(array.dtype, name, scale, zero_point, rules)
        return Quantized(affine.apply(array, out), quantization)

    target, grouping = _stored_type(dtype), find_grouping(array.shape, axis, block)
    rounding = _rounding(target, rules)
    if scale is None:
        if zero_point is not None:
            raise InputError("zero_point is given without scale; pass both, or neither to choose them from the data.")
        if symmetric is False and not target.is_integer:
            raise InputError(f"{target} has no zero point to shift its range by; leave symmetric out.")
        symmetric = (target.is_float or target.min < 0) if symmetric is None else symmetric
        ranges = find_ranges(array, source, grouping, exact_float(source))
        scales, zero_point = choose_parameters(*ranges, target, symmetric, rounding)
        narrow = False
    else:
        scales = _checked_scales(scale, grouping, exact_float(source)).copy()
        zero_point = _checked_zero_points(zero_point, grouping, target)
        # QuantizeLinear divides in the type of the scale.
        narrow = rules == "onnx" and source.is_float and source.bits == 16 and as_array(scale).dtype == array.dtype
    values = Affine(source, target, grouping, scales, zero_point, rounding, narrow_quotient=narrow).apply(array, out)
    if grouping.axis is None:
        return Quantized(values, Quantization(float(scales), int(zero_point)))
    return Quantized(values, Quantization(scales, zero_point, grouping.axis, grouping.block))


@lru_cache(maxsize=1024)
def _per_tensor(
    native: np.dtype[Any], name: str, scale: float, zero_point: int | None, rules: str
) -> tuple[Affine, Quantization]:
    """Models use the same parameters call after call, and checking them takes longer than a small tensor does."""
    source, target = _real_type(native), _stored_type(name)
    scales = _checked_scales(scale, WHOLE_TENSOR, exact_float(source))
    zero = int(_checked_zero_points(zero_point, WHOLE_TENSOR, target))
    return Affine(source, target, WHOLE_TENSOR, scales, zero, _rounding(target, rules)), Quantization(
        float(scales), zero
    )


def _rounding(target: DType, rules: str) -> Rounding:
    require_choice("rules", rules, _TIES)
    return _TIES[rules] if target.is_integer else "nearest_even"


def _checked_scales(scale: ArrayLike, grouping: Grouping, dtype: DType) -> Array:
    scales = as_parameters("scale", scale, grouping, dtype)
    for extreme in (scales.min(initial=1), scales.max(initial=1)) if scales.ndim else (float(scales),):
        if not 0 < extreme < math.inf:
            raise InputError(f"A scale is {extreme} as {dtype}; expected finite numbers above zero.")
    return scales


def _checked_zero_points(zero_point: ArrayLike | None, grouping: Grouping, target: DType) -> Array | int:
    if zero_point is None:
        return 0
    low, high = (target.min, target.max) if target.is_integer else (0, 0)
    if type(zero_point) is int and low <= zero_point <= high:
        return zero_point
    zeros = as_parameters("zero_point", zero_point, grouping, SCALARS["float64"])
    wrong = zeros[(zeros < low) | (zeros > high) | (zeros != np.rint(zeros))]
    if wrong.size:
        expected = f"whole numbers from {low} to {high}" if target.is_integer else "0"
        raise InputError(f"A zero point is {wrong[0]:g}; expected {expected} for {target}.")
    return cast(zeros, target)


def dequantize(q: Quantized, dtype: DTypeLike = "float32", *, out: ArrayLike | None = None) -> Array:
    """The real values, (stored - zero_point) * scale. The product is in float32 unless `dtype` is float64."""
    if not isinstance(q, Quantized):
        raise InputError(f"Cannot dequantise a {type(q).__name__}; expected Quantized(values, Quantization(scale)).")
    array, parameters = as_array(q.values), q.quantization
    grouping = find_grouping(array.shape, parameters.axis, parameters.block)
    factor = 1.0 if q.global_scale is None else float(q.global_scale)
    if q.scheme is not None:
        require_choice("The scheme", q.scheme, BLOCK_SCHEMES)
        factor *= BLOCK_SCHEMES[q.scheme].element_scale
    scale, zero_point = parameters.scale, parameters.zero_point
    # As keys, 0.0 and -0.0 are one.
    is_plain = grouping.axis is None and type(scale) is float and type(zero_point) is int and scale * factor != 0
    plan: Callable[..., Affine] = _cached_dequantizer if is_plain else _dequantizer
    return plan(_real_type(array.dtype), find_dtype(dtype), grouping, scale, zero_point, factor).apply(array, out)


def _dequantizer(
    source: DType, target: DType, grouping: Grouping, scale: ArrayLike, zero_point: ArrayLike, factor: float
) -> Affine:
    if not target.is_float or target.is_vector or target.bits < 16:
        raise DTypeError(f"Cannot dequantise to {target}; expected float16, bfloat16, float32 or float64.")
    scales = as_parameters("scale", scale, grouping, exact_float(target))
    if factor != 1:
        scales = np.asarray(scales * factor)
    return Affine(source, target, grouping, scales, zero_point, None)


_cached_dequantizer = lru_cache(maxsize=1024)(_dequantizer)
