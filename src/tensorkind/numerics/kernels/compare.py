"""The kernel that measures every difference between two tensors in one pass."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tensorkind.dtypes import DType, FloatFormat, Kind
from tensorkind.numerics.arrays import part_type
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.kernels.build import build
from tensorkind.numerics.kernels.decode import DOUBLE, as_double, decode, stored_as
from tensorkind.numerics.kernels.lanes import Lanes, either, select
from tensorkind.numerics.kernels.program import Memory, Program, Step, Variable

_WIDTH = 16


@cache
def compare_kernel(actual: DType, expected: DType, coarser: FloatFormat | None, by_ulps: bool) -> Kernel:
    """Takes (start, count, actual, expected, rtol, atol, ulps, scale); values are times `scale` in the energies.

    Returns: whether any bit differs; the first mismatch; the counts of mismatches, of NaN and of infinity
    mismatches; the largest absolute, relative and ulp error; the energies of expected, error and actual; their product.
    """
    returns = "i64 i64 i64 i64 i64 f64 f64 f64 f64 f64 f64 f64"
    return build(_compare, (actual, expected, coarser, by_ulps), "i64 i64 array array f64 f64 f64 f64", returns)


@dataclass(frozen=True)
class _Side:
    """One vector of a tensor."""

    codes: Lanes
    parts: list[Lanes]  # float64: the value, or its real and imaginary part
    residue: Lanes | None  # what float64 lost of a 64-bit integer

    @staticmethod
    def load(program: Program, step: Step, memory: Memory, dtype: DType, parts: int) -> _Side:
        own_parts = 2 if dtype.kind is Kind.COMPLEX else 1
        dtype = part_type(dtype)
        codes = step.split(own_parts).load(memory, stored_as(dtype))
        values, residue = as_double(decode(program, codes, dtype), dtype)
        split = [values.pick(range(part, values.width, own_parts)) for part in range(own_parts)]
        split += [split[0].like(0)] * (parts - own_parts)
        return _Side(codes & (1 << dtype.bits) - 1 if dtype.bits < 8 else codes, split, residue)


def _modulus(parts: list[Lanes]) -> Lanes:
    if len(parts) == 1:
        return abs(parts[0])
    real, imaginary = map(abs, parts)
    larger = real.at_least(imaginary)
    ratio = imaginary.at_most(real) / larger  # in this order, NaN in either part reaches it
    return select((ratio > 0) & (ratio <= 1), larger * (ratio * ratio + 1).apply("sqrt"), real + imaginary)


def _steps(error: Lanes, size: Lanes, layout: FloatFormat | None) -> Lanes:
    """The error in ulps times epsilon: divided by the power of two at or below `size` or the smallest normal."""
    if layout is None:
        return error
    infinity = DOUBLE.max_code + 1
    power = size.at_least(layout.smallest_normal).view("u64") & infinity
    reciprocal = (power.like(2 * DOUBLE.bias << DOUBLE.mantissa_bits) - power).view("f64")
    return error * (reciprocal.at_least(2.0**-DOUBLE.max_exponent) if layout == DOUBLE else reciprocal)


class _Pairs(NamedTuple):
    """One vector of both tensors in float64. Each list has the value, or its real and imaginary part."""

    found: list[Lanes]
    wanted: list[Lanes]
    gaps: list[Lanes]

    @staticmethod
    def of(actual: _Side, expected: _Side, live: Lanes) -> _Pairs:
        found, wanted = ([select(live, part, 0) for part in side.parts] for side in (actual, expected))
        gaps = [left - right for left, right in zip(found, wanted, strict=True)]
        if actual.residue is not None or expected.residue is not None:
            left, right = (gaps[0].like(0) if side.residue is None else side.residue for side in (actual, expected))
            gaps[0] += left - right
        return _Pairs(found, wanted, gaps)

    def specials(self) -> tuple[Lanes, Lanes, Lanes]:
        """The lanes with any value that is not finite, with NaN on one side, and with unequal infinities."""
        special = either([~part.is_finite() for part in (*self.found, *self.wanted)])
        found_nan, wanted_nan = (either([part.is_nan() for part in side]) for side in (self.found, self.wanted))
        unequal = either([left.differs(right) for left, right in zip(self.found, self.wanted, strict=True)])
        return special, found_nan ^ wanted_nan, special & unequal & ~(found_nan | wanted_nan)


class _Totals:
    """The running maxima and sums over finite pairs."""

    def __init__(self, program: Program, coarser: FloatFormat | None, scale: Lanes | None) -> None:
        self._program, self._coarser, self._scale = program, coarser, scale
        self._absolute, self._relative, self._steps, *self._energies = (
            program.variable(0, "f64", _WIDTH) for _ in range(7)
        )

    def sets_record(self, error: Lanes, size: Lanes) -> Lanes:
        """Whether a relative error is the largest so far. Few are, which spares nearly every division."""
        return ~(error <= self._relative.value * size)

    def add_relative(self, error: Lanes, size: Lanes) -> None:
        with self._program.when(self.sets_record(error, size).any(), rare=True):
            self._relative.value = select(size > 0, error / size, 0).at_least(self._relative.value)

    def add(self, error: Lanes, size: Lanes, found: list[Lanes], wanted: list[Lanes]) -> None:
        self._absolute.value = self._absolute.value.at_least(error)
        self._steps.value = self._steps.value.at_least(_steps(error, size, self._coarser))
        gaps = [error]
        if self._scale is not None:
            found, wanted, gaps = ([part * self._scale for part in parts] for parts in (found, wanted, gaps))
            if self._coarser:  # the error itself may have overflowed
                gaps = [left - right for left, right in zip(found, wanted, strict=True)]
        factors = [(wanted, wanted), (gaps, gaps), (found, found), (found, wanted)]
        for energy, sides in zip(self._energies, factors, strict=True):
            for left, right in zip(*sides, strict=True):
                energy.value = left.multiply_add(right, energy.value)

    def results(self, eps: float) -> list[Lanes]:
        maxima = [self._absolute.value.max(), self._relative.value.max(), self._steps.value.max() / eps]
        return [*maxima, *(energy.value.sum() for energy in self._energies)]


def _compare(
    program: Program,
    actual_type: DType,
    expected_type: DType,
    coarser: FloatFormat | None,
    by_ulps: bool,
    start: Lanes,
    count: Lanes,
    actual_tile: Memory,
    expected_tile: Memory,
    rtol: Lanes,
    atol: Lanes,
    ulps: Lanes,
    scale: Lanes,
) -> list[Lanes]:
    layouts = (actual_type.float_format, expected_type.float_format)
    part_count = 2 if Kind.COMPLEX in (actual_type.kind, expected_type.kind) else 1
    totals = _Totals(program, coarser, scale if DOUBLE in layouts else None)
    eps = coarser.eps if coarser else 1.0
    first = Variable(count)
    mismatches, nans, infinities = (program.variable(0, "i64") for _ in range(3))
    changed_bits = program.variable(
        actual_type != expected_type, stored_as(part_type(actual_type)), _WIDTH * part_count
    )

    rtol, atol = rtol.at_most(DOUBLE.max), atol.at_most(DOUBLE.max)

    for step in program.steps(count, _WIDTH):
        actual = _Side.load(program, step, actual_tile.streamed(count), actual_type, part_count)
        expected = _Side.load(program, step, expected_tile.streamed(count), expected_type, part_count)
        if actual_type == expected_type:
            changed_bits.value |= actual.codes ^ expected.codes
        pairs = _Pairs.of(actual, expected, step.only(program.constant(1, "u1", _WIDTH)))
        error, size = _modulus(pairs.gaps), _modulus(pairs.wanted)
        finite = [Variable(each) for each in (error, size, *pairs.found, *pairs.wanted)]
        suspect = ~(size.multiply_add(-rtol, error) <= atol)  # beyond the tolerance, or not finite
        with program.when((suspect | totals.sets_record(error, size)).any()):
            wrong = Variable(suspect & (_steps(error, size, coarser) > ulps * eps) if by_ulps else suspect)
            with program.when((~error.is_finite()).any(), rare=True):
                special, lone_nan, lone_infinity = pairs.specials()
                nans.value += lone_nan.count()
                infinities.value += lone_infinity.count()
                wrong.value = select(special, lone_nan | lone_infinity, wrong.value)
                for part in finite:
                    part.value = select(special, 0, part.value)
            mismatches.value += wrong.value.count()
            with program.when(first.value.equals(count) & wrong.value.any(), rare=True):
                first.value = step.index + wrong.value.first()
            totals.add_relative(finite[0].value, finite[1].value)
        error, size, *parts = (each.value for each in finite)
        totals.add(error, size, parts[:part_count], parts[part_count:])

    changed = changed_bits.value.differs(0).any().to("i64")
    return [changed, start + first.value, mismatches.value, nans.value, infinities.value, *totals.results(eps)]
