"""Converts between any two numeric types, correctly rounded in one step."""

import hashlib
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensorkind.dtypes import DType, DTypeLike, Kind
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import DTypeError, InputError
from tensorkind.numerics.arrays import (
    Array,
    ArrayLike,
    as_array,
    as_parts,
    index_of,
    numeric_type,
    part_type,
)
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.quantized import BLOCK_SCHEMES
from tensorkind.numerics.rules import CastRules, Overflow, Rounding, cast_rule
from tensorkind.numerics.tiles import TILE, produce, run_tiles
from tensorkind.numerics.vectors import format_value


class _Plan(NamedTuple):
    kernel: Kernel
    result: np.dtype[Any]
    plain: bool  # real scalars on both sides
    source: DType
    target: DType


@cache
def _plan(
    native: np.dtype[Any], name: str, rounding: Rounding | None, overflow: Overflow | None, rules: CastRules | None
) -> _Plan:
    from tensorkind.numerics.kernels.cast import cast_kernel

    if name in BLOCK_SCHEMES:
        raise DTypeError(f"Cannot cast to {name}, which also has scales; use quantize(x, {name!r}).")
    source, target = numeric_type(native, "cast"), numeric_type(name, "cast to")
    if source.is_vector and not target.is_vector:
        target = target.vector(source.lanes)
    if (source.is_vector, source.lanes) != (target.is_vector, target.lanes):
        raise DTypeError(f"Cannot cast {source} to {target}; expected as many lanes on both sides. See as_vectors.")
    parts = part_type(source.storage if source.bits == 48 else source), part_type(target)
    to_complex = target.kind is Kind.COMPLEX and source.kind is not Kind.COMPLEX
    kernel = cast_kernel(*parts, cast_rule(*parts, rounding, overflow, rules), to_complex, not native.isnative)
    return _Plan(kernel, target.numpy, (part_type(source), parts[1]) == (source, target), source, target)


def cast(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    rounding: Rounding | None = None,
    overflow: Overflow | None = None,
    rules: CastRules | None = None,
    seed: int | None = None,
    out: ArrayLike | None = None,
) -> Array:
    """`x` as a new array of type `dtype`, or in `out`. As with `astype`, a transposed array gives a transposed result.

    By default ties go to even, a type with an infinity overflows to it and any other saturates, and NaN into a type
    without one is an error. `rules` follows another library instead. Stochastic rounding needs a `seed`.
    """
    array = x if type(x) is np.ndarray else as_array(x)
    plan = _plan(array.dtype, dtype if type(dtype) is str else find_dtype(dtype).name, rounding, overflow, rules)
    key = 0 if seed is None and rounding != "stochastic" else _noise_key(seed, rounding)
    if out is None and plan.plain and array.size <= TILE and array.flags.c_contiguous:
        result = np.empty(array.shape, plan.result)
        refused = plan.kernel((0, array.size, array, result, key))
        if refused >= 0:
            refuse(array, refused, plan.target)
        return result

    # Noise follows the index in C order, so that a stochastic result does not depend on the layout.
    return produce(partial(_convert, plan, key, rules), array, plan.target, out, any_order=seed is None)


def _noise_key(seed: int | None, rounding: Rounding | None) -> int:
    if rounding != "stochastic" or not isinstance(seed, int | np.integer):
        raise InputError(
            f"seed is {seed!r} and rounding is {rounding!r}; rounding='stochastic' and a whole-number seed go together."
        )
    return int.from_bytes(hashlib.blake2b(str(seed).encode(), digest_size=8).digest())


def _convert(plan: _Plan, key: int, rules: CastRules | None, array: Array, result: Array) -> None:
    from_complex, to_complex = plan.source.kind is Kind.COMPLEX, plan.target.kind is Kind.COMPLEX
    values = array
    if from_complex and not to_complex:
        values, imaginary = as_parts(array)[..., 0], as_parts(array)[..., 1]
        if plan.target.kind is Kind.BOOL:
            values = np.where(values == 0, imaginary, values).astype(values.dtype, copy=False)
        elif rules is None and (lost := np.flatnonzero(imaginary != 0)).size:
            index = index_of(lost[0], array.shape)
            raise InputError(
                f"The value {array[index]} at index {list(index)} has an imaginary part, which {plan.target} cannot "
                "hold; cast x.real or abs(x) instead."
            )
    elif from_complex or plan.source.is_vector:
        values = as_parts(array)
    stored = values if values.dtype.isnative else values.view(f"u{values.itemsize}")  # the kernel swaps the bytes
    for refused in run_tiles(plan.kernel, (stored,), result, key):
        if refused >= 0:
            refuse(values, refused, part_type(plan.target))


def refuse(values: Array, position: int, target: DType) -> NoReturn:
    """Raises the error for a value that a kernel found no code for."""
    index = index_of(position, values.shape)
    value = values[index]
    subject = f"The value {format_value(value)} at index {list(index)}"
    if value != value:
        raise InputError(f"{subject} cannot become {target}, which has no NaN; replace it first, as nan_to_num does.")
    raise InputError(
        f"{subject} is out of range for {target}; expected {target.min} to {target.max}. "
        "Clip it first, or cast with overflow='saturate'."
    )
