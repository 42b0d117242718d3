"""Casts stored bytes as they are. Arrays of narrow floats need ml_dtypes, whose import takes longer than most files."""

from functools import cache

import numpy as np

from tensorkind.dtypes import SCALARS, DType
from tensorkind.files.values import Values
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.rules import Overflow, Rounding, cast_rule

SINGLE = SCALARS["float32"]


def is_plain_float(dtype: DType) -> bool:
    return dtype.is_float and not dtype.is_vector and not dtype.is_packed


def recode(
    data: Array, source: DType, target: DType, rounding: Rounding | None = None, overflow: Overflow | None = None
) -> Array | None:
    """Contiguous bytes of one plain float type as those of another; None if the cast refuses a value."""
    count = data.nbytes // source.nbytes()
    result = np.empty(target.nbytes(count), np.uint8)
    return result if _kernel(source, target, rounding, overflow)((0, count, data, result, 0)) < 0 else None


def widened(data: Array, dtype: DType) -> Array:
    """The values that the bytes of a plain float type hold, in one of NumPy's own types."""
    if hasattr(np, dtype.name):
        return data.view(dtype.name)
    exact = recode(data, dtype, SINGLE)
    assert exact is not None
    return exact.view(np.float32)


def native_piece(values: Values, start: int, stop: int) -> Array:
    """Like `flat`, but with narrow floats as float32."""
    if is_plain_float(values.dtype) and not hasattr(np, values.dtype.name):
        return widened(values.packed(start, stop), values.dtype)
    return values.flat(start, stop)


@cache
def _kernel(source: DType, target: DType, rounding: Rounding | None, overflow: Overflow | None) -> Kernel:
    from tensorkind.numerics.kernels.cast import cast_kernel

    return cast_kernel(source, target, cast_rule(source, target, rounding, overflow, None))
