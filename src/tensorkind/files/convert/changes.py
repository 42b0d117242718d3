"""What `convert` does to one tensor: another axis order, another type, and the error that this causes."""

import math
import threading
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal

import numpy as np

from tensorkind.dtypes import SCALARS, DType, Kind
from tensorkind.errors import InputError
from tensorkind.files.buffers import Bytes
from tensorkind.files.limits import subject
from tensorkind.files.narrow_floats import is_plain_float, recode, widened
from tensorkind.files.quantized import dequantized, in_blocks
from tensorkind.files.tensors import Tensor
from tensorkind.files.values import ArrayValues, Values
from tensorkind.numerics.arrays import Array, as_parts, index_of, part_type
from tensorkind.numerics.cast import cast
from tensorkind.numerics.compare import LEAST_SIGNAL_DB, Comparison, compare, underflow_error
from tensorkind.numerics.quantized import BLOCK_SCHEMES, BlockScheme
from tensorkind.numerics.rules import Overflow, Rounding, overflow_choices

Underflow = Literal["error", "zero"]


@dataclass(frozen=True)
class Retyping:
    target: DType | BlockScheme
    rounding: Rounding | None = None
    overflow: Overflow = "error"
    underflow: Underflow = "error"


class ErrorTally:
    """Compares the pieces of a tensor with what they were, in whatever order threads convert them."""

    def __init__(self, tensor: Tensor, retyping: Retyping | None) -> None:
        self._name, self._remaining, self._retyping = tensor.name, tensor.size, retyping
        self._pieces: dict[int, Comparison] = {}
        self._lock = threading.Lock()

    def add(self, start: int, after: Array, before: Array) -> Comparison:
        """The last piece raises InputError if the tensor has underflowed, which is before the output appears."""
        piece = compare(after, before, atol=math.inf)
        with self._lock:
            self._remaining -= after.size * (start not in self._pieces)
            self._pieces[start] = piece
            if not self._remaining:
                self._refuse_underflow()
        return piece

    def _refuse_underflow(self) -> None:
        total, retyping = self.total(), self._retyping
        if total is None or not retyping or retyping.underflow == "zero" or total.snr_db >= LEAST_SIGNAL_DB:
            return
        target = retyping.target
        if isinstance(target, BlockScheme):
            remedy = "Keep it as it is with --exclude"
        elif target.kind is Kind.BOOL or total.max_abs_error > (2 * underflow_error(target) or 1):
            return  # the values are too large, not too small, and --overflow has allowed that
        else:
            remedy = f"Use {_scaled_alternative(target)}, keep it as it is with --exclude"
        raise InputError(
            f"{subject(self._name)} is too small for {target.name}: rounding leaves nothing of its values "
            f"(SNR {total.snr_db:.1f} dB). {remedy}, or allow it with --underflow zero"
        )

    def total(self) -> Comparison | None:
        """None if no value could change."""
        return reduce(Comparison.merge, map(self._pieces.__getitem__, sorted(self._pieces))) if self._pieces else None


def _scaled_alternative(target: DType) -> str:
    """The block format that is nearest to a type."""
    schemes = BLOCK_SCHEMES.values()
    nearest = min(schemes, key=lambda each: (each.element != target.scalar, abs(each.element.bits - target.bits)))
    return "--to bfloat16 or " * (target.name == "float16") + f"a scaled format such as --to {nearest.name}"


def transposed(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    scaling = tensor.scaling
    if scaling and scaling.axis is not None:
        parts = (transposed(p, axes) if scaling.block and p.shape else p for p in (scaling.scale, scaling.zero_point))
        scale, zero_point = parts
        scaling = replace(scaling, scale=scale, zero_point=zero_point, axis=axes.index(scaling.axis % len(axes)))
    return replace(
        tensor,
        shape=tuple(tensor.shape[axis] for axis in axes),
        open=lambda: ArrayValues(tensor.dtype, tensor.open().mapped().transpose(axes)),
        scaling=scaling,
    )


def can_retype(tensor: Tensor, retyping: Retyping, *, all_types: bool) -> bool:
    dtype = tensor.dtype
    if isinstance(retyping.target, BlockScheme) and (
        not tensor.shape or part_type(dtype) != dtype or dtype.kind is Kind.BOOL
    ):
        return False
    return dtype.kind is not Kind.STRING and (all_types or dtype.is_float or tensor.scaling is not None)


def retyped(tensor: Tensor, retyping: Retyping, tally: ErrorTally) -> Tensor:
    target = retyping.target
    if isinstance(target, BlockScheme):

        def observe(start: int, after: Array, before: Array) -> None:
            if not (tally.add(start, after, before).ok and np.isfinite(after).all()):
                raise InputError(
                    f"{subject(tensor.name)} has NaN or infinite values, which {target.name} would lose or spread "
                    "over their blocks; keep it as it is with --exclude"
                )

        return tensor if tensor.type_name == target.name else in_blocks(dequantized(tensor), target, observe)
    real = dequantized(tensor, SCALARS["float64" if target.name == "float64" else "float32"])
    dtype = target.vector(real.dtype.lanes) if real.dtype.is_vector and not target.is_vector else target
    if dtype == real.dtype:
        return real
    return replace(real, dtype=dtype, open=lambda: _CastValues(dtype, real, retyping, tally))


class _CastValues(Values):
    def __init__(self, dtype: DType, source: Tensor, retyping: Retyping, tally: ErrorTally) -> None:
        super().__init__(dtype, source.shape)
        self._name, self._source, self._retyping = source.name, source.open(), retyping
        self._tally = None if source.dtype.is_lossless_to(dtype) else tally

    def flat(self, start: int, stop: int) -> Array:
        before = self._source.flat(start, stop)
        try:
            after = cast(before, self.dtype, rounding=self._retyping.rounding, overflow=self._retyping.overflow)
        except InputError as error:
            raise self._refusal(before, start) or InputError(f"{subject(self._name)}: {error}") from None
        if self._tally:
            self._tally.add(start, after, before)
        return after

    def packed(self, start: int, stop: int) -> Bytes:
        source, retyping = self._source, self._retyping
        if not (is_plain_float(source.dtype) and is_plain_float(self.dtype)):
            return super().packed(start, stop)
        before = source.packed(start, stop)
        after = recode(before, source.dtype, self.dtype, retyping.rounding, retyping.overflow)
        if after is None:
            return super().packed(start, stop)  # which names the value
        if self._tally:
            self._tally.add(start, widened(after, self.dtype), widened(before, source.dtype))
        return after

    def _refusal(self, before: Array, start: int) -> InputError | None:
        """Names the value by its place in the whole tensor, and the flag that lets it through."""
        target = part_type(self.dtype)
        parts = before[:, None] if part_type(self._source.dtype) == self._source.dtype else as_parts(before)
        with np.errstate(all="ignore"):
            wide = parts.astype(np.float64)
            excess = np.nan_to_num(np.maximum(wide - target.max, target.min - wide), nan=-1)
        layout = target.float_format
        if layout and layout.has_infinity:
            excess[np.isinf(wide)] = -1
        if np.isnan(wide).any() and not (layout and layout.has_nan):
            at, problem = np.isnan(wide).argmax(), f"and {target} has no NaN; keep it as it is with --exclude"
        elif excess.max() >= 0 and self._source.dtype.kind is not Kind.COMPLEX:
            allowed = " or ".join(f"--overflow {choice}" for choice in overflow_choices(target) if choice != "error")
            limits = f"{target.min:.10g} to {target.max:.10g}"
            at, problem = excess.argmax(), f"outside {target}'s range of {limits}. Allow it with {allowed}"
        else:
            return None
        index = list(index_of(start + int(at) // parts.shape[1], self.shape))
        return InputError(f"{subject(self._name)} has {wide.flat[at]:.9g} at {index}, {problem}")
