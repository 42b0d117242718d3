"""Compares and explains pairs of stored tensors, piece by piece."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Literal, NamedTuple

import numpy as np

from tensorkind.dtypes import DType, Kind
from tensorkind.files.diff.block_pairs import compare_rounded, is_rounded
from tensorkind.files.narrow_floats import native_piece
from tensorkind.files.quantized import RealValues, dequantized
from tensorkind.files.streaming import map_pieces
from tensorkind.files.tensors import Tensor
from tensorkind.files.values import SPAN, Values
from tensorkind.files.views import part
from tensorkind.jobs import Progress
from tensorkind.numerics.arrays import Array, index_of
from tensorkind.numerics.compare import (
    LEAST_SIGNAL_DB,
    Comparison,
    compare,
    default_tolerance,
    has_lost_signal,
    underflow_error,
)
from tensorkind.numerics.explain import Cause, explain

Verdict = Literal["identical", "agree", "differ", "inconclusive"]


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    ulps: float | None = None


@dataclass(frozen=True)
class TensorDiff:
    name: str
    verdict: Verdict
    a_type: str
    b_type: str
    a_shape: tuple[int, ...]
    b_shape: tuple[int, ...]
    # The measures are None where the shapes, or strings against numbers, rule a comparison out.
    mismatches: int | None = None  # values, or lanes of vectors, beyond the tolerance
    first_mismatch: tuple[int, ...] | None = None
    nonfinite_mismatches: int | None = None
    max_abs_error: float | None = None  # over the finite pairs, as is the SNR
    snr_db: float | None = None
    causes: tuple[Cause, ...] = ()
    b_name: str | None = None  # where a converter has renamed it

    @property
    def severity(self) -> float:
        """Orders tensors from the least changed to the most."""
        return math.inf if self.snr_db is None or self.nonfinite_mismatches else -self.snr_db


@dataclass(frozen=True)
class Pair:
    a: Tensor
    b: Tensor
    limits: Tolerance | None = None  # in place of the default for the two types

    @property
    def name(self) -> str:
        return self.a.name or self.b.name

    @property
    def kinds_match(self) -> bool:
        a, b = self.a.dtype, self.b.dtype
        return (a.kind is Kind.STRING, a.is_vector, a.lanes) == (b.kind is Kind.STRING, b.is_vector, b.lanes)

    def as_stored(self) -> Pair:
        """A dump in a quantised tensor's own type holds its stored values, not its real ones."""
        if self.a.dtype != self.b.dtype:
            return self
        return Pair(replace(self.a, scaling=None), replace(self.b, scaling=None))


def compare_pairs(pairs: Sequence[Pair], tolerance: Tolerance, progress: Progress | None) -> list[TensorDiff]:
    comparable = {at: pair for at, pair in enumerate(pairs) if pair.kinds_match and pair.a.shape == pair.b.shape}
    total, done = sum(pair.a.size for pair in comparable.values()), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(min(done, total), total)

    # Equal bytes need no arithmetic, and no kernel has to be loaded for them.
    alike = {at: _as_bytes(pair) for at, pair in comparable.items() if _stored_alike(pair)}
    unequal: set[int] = set()

    def same_bytes(subject: tuple[int, Values, Values], start: int, stop: int) -> int:
        at, a, b = subject
        if at not in unequal and _equal(a.packed(start, stop), b.packed(start, stop)):
            return stop - start
        unequal.add(at)
        return 0

    for count in map_pieces(same_bytes, (((at, a.open(), b.open()), a.size) for at, (a, b) in alike.items())):
        advance(count)

    rest = {at: pair for at, pair in comparable.items() if at in unequal or at not in alike}
    rounded = {at: (p.a, p.b) for at, p in rest.items() if tolerance == Tolerance() and is_rounded(p.a, p.b)}

    def measure(subject: tuple[int, Values, Values], start: int, stop: int) -> tuple[int, int, Comparison]:
        at, a, b = subject
        return at, stop - start, _compare_piece(pairs[at], a, b, start, stop, tolerance)

    others = ((at, pair) for at, pair in rest.items() if at not in rounded)
    opened = (((at, dequantized(p.a).open(), dequantized(p.b).open()), p.a.size) for at, p in others)
    measured: dict[int, Comparison] = {}
    for at, count, piece in map_pieces(measure, opened):
        measured[at] = measured[at].merge(piece) if at in measured else piece
        advance(count)
    results = [_judged(pair, at in comparable, measured.get(at)) for at, pair in enumerate(pairs)]
    # Each piece may be within the rounding of its type while the whole has nothing left.
    for at, whole in measured.items() if tolerance == Tolerance() else ():
        types = [dequantized(side).dtype for side in (pairs[at].a, pairs[at].b)]
        if whole.ok and has_lost_signal(whole, underflow_error(*types)):
            (results[at],) = compare_pairs([pairs[at]], Tolerance(rtol=default_tolerance(*types)[0]), None)
    for at, whole, causes in compare_rounded(rounded, advance):
        results[at] = replace(_judged(pairs[at], True, whole), causes=causes)
    return results


def explained(pair: Pair, result: TensorDiff) -> TensorDiff:
    if result.causes or not pair.kinds_match or pair.a.size != pair.b.size or pair.a.dtype.kind is Kind.STRING:
        return result
    if pair.a.shape != pair.b.shape and all(_begin_alike(pair, n) for n in (min(pair.a.size, SPAN), pair.a.size)):
        return replace(result, causes=(Cause("reshaped", "the same values in the same order, in another shape"),))
    if _stored_alike(pair):
        pair = pair.as_stored()
    step = limits = None
    if pair.b.scaling and pair.b.dtype.is_integer and pair.b.scaling.axis is None:
        parameters = pair.b.scaling.quantization()
        step, zero = float(parameters.scale), int(parameters.zero_point)
        limits = ((pair.b.dtype.min - zero) * step, (pair.b.dtype.max - zero) * step)
    actual, expected = (dequantized(side).open().mapped() for side in (pair.b, pair.a))
    return replace(result, causes=explain(actual, expected, step=step, limits=limits))


def _begin_alike(pair: Pair, count: int) -> bool:
    a, b = (part(dequantized(side), 0, (count,)) for side in (pair.a, pair.b))
    return compare_pairs([Pair(a, b, pair.limits)], Tolerance(), None)[0].verdict != "differ"


def _as_bytes(pair: Pair) -> tuple[Tensor, Tensor]:
    a, b = (side.blocks.stored if side.blocks else side for side in (pair.a, pair.b))
    return a, b


def _stored_alike(pair: Pair) -> bool:
    """Whether equal bytes mean equal tensors."""
    a, b = pair.a, pair.b
    if a.dtype != b.dtype or a.dtype.kind is Kind.STRING or a.type_name != b.type_name:
        return False
    if a.scaling is None or b.scaling is None:
        return True
    return a.scaling.global_scale == b.scaling.global_scale and a.scaling.quantization() == b.scaling.quantization()


def _equal(a: Array, b: Array) -> bool:
    if len(a) < 4096 or len(a) % 8:
        return a.tobytes() == b.tobytes()
    return bool((a.view(np.uint64) == b.view(np.uint64)).all())


def _compare_piece(pair: Pair, a: Values, b: Values, start: int, stop: int, tolerance: Tolerance) -> Comparison:
    # Like integers, the codes of 8 bits or fewer are too far apart for a neighbour to count as the same.
    if tolerance == Tolerance() and a.dtype == b.dtype and a.dtype.bits <= 8:
        tolerance = Tolerance(atol=0)
    if tolerance.ulps is None:
        expected, actual = native_piece(a, start, stop), native_piece(b, start, stop)
        limits = pair.limits or _strictest_default(a.dtype, b.dtype) if tolerance == Tolerance() else tolerance
        result = compare(actual, expected, **limits._asdict())
        if result.ok or limits is tolerance:
            return result
        scaled = [(side, tensor) for side, tensor in ((a, pair.a), (b, pair.b)) if isinstance(side, RealValues)]
        # A scale so coarse that nothing of the values is left excuses nothing.
        if scaled and pair.a.type_name != pair.b.type_name and result.snr_db >= LEAST_SIGNAL_DB:
            steps = [(side.steps(start, stop), tensor) for side, tensor in scaled]
            return _within_quantization(result, actual, expected, steps)
    return compare(b.flat(start, stop), a.flat(start, stop), **tolerance._asdict())


def _within_quantization(
    result: Comparison, actual: Array, expected: Array, steps: list[tuple[Array, Tensor]]
) -> Comparison:
    """Allows each value the rounding error of the stored type, in units of that value's scale."""
    rtol = result.rtol + sum(default_tolerance(tensor.dtype)[0] for _, tensor in steps)
    with np.errstate(all="ignore"):
        allowance = reduce(np.add, (step * _rounding_error(tensor) for step, tensor in steps))
        np.fmax(allowance, np.float32(max(result.atol, 1e-37)), out=allowance)
        measured = compare(actual / allowance, expected / allowance, rtol=rtol, atol=1.001)
    if result.nan_mismatches or result.inf_mismatches or np.isinf(allowance).any():
        return result
    return replace(result, mismatches=measured.mismatches, first_mismatch=measured.first_mismatch)


@cache
def _strictest_default(*types: DType) -> Tolerance:
    """`compare` narrows its default atol for small values, but never below the error of rounding near zero."""
    rtol, atol = default_tolerance(*types)
    return Tolerance(rtol, min(atol, underflow_error(*types)))


def _rounding_error(tensor: Tensor) -> float:
    if tensor.dtype.float_format:
        return underflow_error(tensor.dtype)
    # mxint8 may clip a block's largest value by one step.
    return 1.0 if tensor.type_name == "mxint8" else 0.5


def _judged(pair: Pair, comparable: bool, found: Comparison | None) -> TensorDiff:
    a, b = pair.a, pair.b
    described = (a.type_name, b.type_name, a.shape, b.shape)
    if not comparable:
        return TensorDiff(pair.name, "differ", *described)
    if found is None or (found.ok and a.dtype.kind is Kind.STRING):
        verdict: Verdict = "identical" if a.type_name == b.type_name else "agree"
        return TensorDiff(pair.name, verdict, *described, 0, None, 0, 0.0, math.inf)
    first = found.first_mismatch
    return TensorDiff(
        pair.name,
        "agree" if found.ok else "differ",
        *described,
        found.mismatches,
        first and index_of(first[0], a.shape) + first[1:],
        found.nan_mismatches + found.inf_mismatches,
        found.max_abs_error,
        found.snr_db,
    )
