"""Compares two tensors of any types in one pass."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tensorkind.dtypes import DType, FloatFormat, Kind
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import DTypeError, InputError
from tensorkind.numerics.arrays import Array, ArrayLike, as_array, as_parts, index_of
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.measures import Comparison, Energies
from tensorkind.numerics.tiles import TILE, each_tile, memory_order, run_tiles
from tensorkind.numerics.vectors import format_value

__all__ = ["Comparison", "assert_close", "compare", "default_tolerance", "has_lost_signal", "underflow_error"]

_LARGEST_ATOL = 1e-5
# Below this SNR the error is about as large as the values themselves: all zeros give 0 dB.
LEAST_SIGNAL_DB = 1.0
_ATOL_SHARE = 0.01  # of the expected values' root mean square
# Where sums of squares leave this range, the pass is repeated on values times 2^+-_RESCALE.
_SAFE_ENERGY = (2.0**-800, 2.0**900)
_RESCALE = 600
_MANY_STRINGS = 1000  # fewer are not worth a kernel of their own


def default_tolerance(*types: DType) -> tuple[float, float]:
    """(rtol, atol) for comparing these types: the coarser one's, and none if either holds no floats."""
    layouts = [dtype.float_format for dtype in types if dtype.float_format]
    if len(layouts) < len(types):
        return 0.0, 0.0
    # One step for 8-bit floats, and more for types with digits to spare: 2 for bfloat16, 16 for float32.
    rtol = max(min(0.5, layout.eps * 2 ** (layout.mantissa_bits // 5)) for layout in layouts)
    return rtol, max(min(rtol, _LARGEST_ATOL), underflow_error(*types))


def underflow_error(*types: DType) -> float:
    """The error of rounding a value near zero."""
    return max((dtype.float_format.smallest_positive / 2 for dtype in types if dtype.float_format), default=0.0)


def has_lost_signal(result: Comparison, underflow: float) -> bool:
    """Whether one side has next to nothing of the other, as when a type's `underflow_error` swallows the values."""
    return result.snr_db < LEAST_SIGNAL_DB and bool(result.energies.signal or result.max_abs_error <= underflow)


def _coarser(types: tuple[DType, DType]) -> FloatFormat | None:
    """The format whose steps are ulps; None where those are the steps of an integer."""
    layouts = [dtype.float_format for dtype in types if dtype.float_format]
    return max(layouts, key=lambda layout: (layout.eps, layout.smallest_normal)) if len(layouts) == 2 else None


@dataclass(frozen=True)
class _Plan:
    kernel: Kernel
    rtol: float
    atol: float
    least_atol: float
    has_float64: bool


@cache
def _plan(actual: np.dtype[Any], expected: np.dtype[Any], by_ulps: bool) -> _Plan | None:
    """None for strings and vectors."""
    # An int48 dtype equals int64 as a key, and so must be treated as one.
    types = (
        find_dtype(actual.str if actual.metadata else actual),
        find_dtype(expected.str if expected.metadata else expected),
    )
    if any(dtype.kind is Kind.STRING or dtype.is_vector for dtype in types):
        return None
    from tensorkind.numerics.kernels.compare import compare_kernel

    has_float64 = any(dtype.float_format and dtype.float_format.bits == 64 for dtype in types)
    kernel = compare_kernel(*types, _coarser(types), by_ulps)
    return _Plan(kernel, *default_tolerance(*types), underflow_error(*types), has_float64)


def compare(
    actual: ArrayLike,
    expected: ArrayLike,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    ulps: float | None = None,
) -> Comparison:
    """Measures how `actual` differs from `expected`, which has the same shape and any type.

    A value agrees if |actual - expected| <= atol + rtol * |expected|, or if it is within `ulps` steps of the coarser
    type. NaN agrees with NaN, and an infinity with itself. Once any tolerance is given, the others are zero.
    """
    found, wanted = as_array(actual), as_array(expected)
    if found.shape != wanted.shape:
        raise InputError(
            f"Cannot compare shape {found.shape} with the expected shape {wanted.shape}; reshape or transpose one side."
        )
    plan = _plan(found.dtype, wanted.dtype, bool(ulps))
    if plan is None:
        return _compare_other(found, wanted, rtol, atol, ulps)
    if rtol is not None or atol is not None or ulps is not None:
        return _measure(plan, found, wanted, _limit("rtol", rtol), _limit("atol", atol), _limit("ulps", ulps))

    result = _measure(plan, found, wanted, plan.rtol, plan.atol, 0.0)
    if result.max_abs_error and result.energies.signal:
        # A fixed atol would pass any two tensors of tiny values.
        root = math.sqrt(result.energies.signal / found.size) * 2.0 ** (result.energies.exponent // 2)
        atol = max(plan.least_atol, _ATOL_SHARE * root)
        if atol < plan.atol and atol < result.max_abs_error:
            result = _measure(plan, found, wanted, plan.rtol, atol, 0.0)
    if result.max_abs_error and result.ok and has_lost_signal(result, plan.least_atol):
        return _measure(plan, found, wanted, plan.rtol, 0.0, 0.0)
    return result


def _limit(name: str, value: float | None) -> float:
    if value is None:
        return 0.0
    if not (isinstance(value, float | int | np.floating | np.integer) and value >= 0):
        raise InputError(f"{name} is {value!r}; expected a number that is not negative.")
    return float(value)


def _measure(
    plan: _Plan, actual: Array, expected: Array, rtol: float, atol: float, ulps: float, shift: int = 0
) -> Comparison:
    sides, limits = (actual, expected), (rtol, atol, ulps, 2.0**-shift)
    # Two large tensors that are transposed alike are read as they lie. Only the first mismatch needs C order.
    axes = memory_order(expected) if expected.size > TILE and not expected.flags.c_contiguous else []
    turned = axes != sorted(axes) and axes == memory_order(actual)
    tiles = run_tiles(plan.kernel, tuple(side.transpose(axes) for side in sides) if turned else sides, *limits)
    totals = tiles[0]
    if len(tiles) > 1:
        columns = list(zip(*tiles, strict=True))
        in_order = each_tile(plan.kernel, sides, *limits) if turned and any(columns[2]) else tiles
        first = next((tile[1] for tile in in_order if tile[2]), 0)
        totals = (any(columns[0]), first, *map(sum, columns[2:5]), *map(max, columns[5:8]), *map(sum, columns[8:]))
    changed, first, mismatches, nans, infinities, max_abs, max_rel, max_ulp, signal, error, energy, product = totals
    if plan.has_float64 and not shift and (signal or max_abs):
        largest = max(signal, energy)
        if not _SAFE_ENERGY[0] < largest < _SAFE_ENERGY[1]:
            return _measure(plan, actual, expected, rtol, atol, ulps, _RESCALE if largest > 1 else -_RESCALE)
    return Comparison(
        actual.shape,
        not changed,
        mismatches,
        index_of(first, actual.shape) if mismatches else None,
        nans,
        infinities,
        max_abs,
        max_rel,
        max_ulp,
        Energies(signal, error, energy, product, 2 * shift),
        rtol,
        atol,
        ulps,
    )


def _compare_other(
    actual: Array, expected: Array, rtol: float | None, atol: float | None, ulps: float | None
) -> Comparison:
    found, wanted = find_dtype(actual.dtype), find_dtype(expected.dtype)
    if found.is_vector and wanted.is_vector and found.lanes == wanted.lanes:
        return compare(as_parts(actual), as_parts(expected), rtol=rtol, atol=atol, ulps=ulps)
    if found != wanted:
        raise DTypeError(
            f"Cannot compare {found} with the expected {wanted}; strings need strings, and vectors as many lanes."
        )
    # Each unequal string counts as an error of one in a signal of ones.
    equal = _equal_strings(actual.reshape(-1), expected.reshape(-1)).reshape(actual.shape)
    return compare(equal, np.ones_like(equal))


def _equal_strings(actual: Array, expected: Array) -> Array:
    if actual.dtype.kind != expected.dtype.kind:
        actual, expected = actual.astype(object, copy=False), expected.astype(object, copy=False)
    if actual.dtype == object and actual.size >= _MANY_STRINGS:
        from tensorkind.numerics.kernels.strings import equal_strings

        if (found := equal_strings(actual, expected)) is not None:
            return found
    kind = _text_type(expected)
    if kind is not None:
        with suppress(ValueError):  # from an object that has no single truth value
            equal: Array = actual == expected
            if equal.all() or _text_type(actual[~equal]) is kind:  # what equals text needs no look at its type
                return equal
    return np.fromiter(map(_same_text, actual, expected, strict=True), bool, actual.size)


def _text_type(array: Array) -> type | None:
    """str or bytes, if all elements are of that type."""
    if array.dtype != object and not hasattr(array.dtype, "na_object"):
        return bytes if array.dtype.kind == "S" else str
    items = array.tolist()
    try:
        "".join(items)  # four times as fast as asking each for its type
    except TypeError:
        return bytes if {*map(type, items)} == {bytes} else None
    return str


def _same_text(left: object, right: object) -> bool:
    if not (isinstance(left, str | bytes) and isinstance(right, str | bytes)):
        raise DTypeError(f"Cannot compare the objects {left!r:.40} and {right!r:.40}; expected str or bytes.")
    if isinstance(left, str) == isinstance(right, str):
        return left == right
    return (
        len({text.encode(errors="surrogateescape") if isinstance(text, str) else text for text in (left, right)}) == 1
    )


def assert_close(
    actual: ArrayLike,
    expected: ArrayLike,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    ulps: float | None = None,
) -> None:
    """Raises AssertionError unless `compare` finds that every value agrees."""
    __tracebackhide__ = True
    found, wanted = as_array(actual), as_array(expected)
    result = compare(found, wanted, rtol=rtol, atol=atol, ulps=ulps)
    if result.first_mismatch is None:
        return
    index = result.first_mismatch[: found.ndim]
    lane = f", lane {result.first_mismatch[-1]}" if len(result.first_mismatch) > found.ndim else ""
    verdict, *measures = str(result).split("; ")
    lines = [
        f"{find_dtype(found.dtype)} is not close to the expected {find_dtype(wanted.dtype)}: {verdict}",
        f"first at {list(index)}{lane}: found {format_value(found[index])}, expected {format_value(wanted[index])}",
    ]
    if result.max_abs_error and find_dtype(found.dtype).kind is not Kind.STRING:
        lines.append("; ".join(measures))
    if result.nan_mismatches or result.inf_mismatches:
        lines.append(f"{result.nan_mismatches} with NaN on one side, {result.inf_mismatches} with unequal infinities")
    raise AssertionError("\n  ".join(lines))
