"""The kernel that measures every difference between two tensors in one pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from tensorkind.dtypes import DType, FloatFormat, Kind
from tensorkind.numerics.arrays import part_type
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.kernels.build import build
from tensorkind.numerics.kernels.decode import DOUBLE, SINGLE, as_double, decode, stored_as
from tensorkind.numerics.kernels.lanes import Lanes, either, select
from tensorkind.numerics.kernels.program import Memory, Program, Step, Variable
from tensorkind.numerics.kernels.screen import Records, Tolerance

_CHUNK = 256  # elements that are screened at once
_LONGEST_SPAN = 32 * _CHUNK  # that is measured between two tries of the screen
_ALIKE_ENERGIES = 2.0**12  # within this ratio, a product that is derived from them loses at most six bits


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
    values: Lanes  # as decoded
    parts: list[Lanes]  # float64: the value, or its real and imaginary part
    residue: Lanes | None  # what float64 lost of a 64-bit integer

    @staticmethod
    def load(program: Program, step: Step, memory: Memory, offset: Lanes, dtype: DType, parts: int) -> _Side:
        own_parts = 2 if dtype.kind is Kind.COMPLEX else 1
        dtype = part_type(dtype)
        codes = step.split(own_parts).load(memory, stored_as(dtype), offset * own_parts)
        values = decode(program, codes, dtype)
        wide, residue = as_double(values, dtype)
        split = [wide.pick(range(part, wide.width, own_parts)) for part in range(own_parts)]
        split += [split[0].like(0)] * (parts - own_parts)
        return _Side(codes & (1 << dtype.bits) - 1 if dtype.bits < 8 else codes, values, split, residue)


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
        self._absolute, self._relative, self._steps, *self.energies = (
            program.variable(0, "f64", program.width) for _ in range(7)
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
        for energy, sides in zip(self.energies, factors, strict=True):
            for left, right in zip(*sides, strict=True):
                energy.value = left.multiply_add(right, energy.value)

    def maxima(self) -> list[Lanes]:
        return [each.value.max() for each in (self._absolute, self._relative, self._steps)]


class _Pass:
    """One pass over two tiles."""

    def __init__(
        self,
        program: Program,
        types: tuple[DType, DType],
        tiles: list[Memory],
        coarser: FloatFormat | None,
        scale: Lanes,
    ) -> None:
        self._program, self._types, self._tiles, self._coarser = program, types, tiles, coarser
        self._parts = 2 if any(dtype.kind is Kind.COMPLEX for dtype in types) else 1
        self._eps = coarser.eps if coarser else 1.0
        self._totals = _Totals(program, coarser, scale if any(t.float_format == DOUBLE for t in types) else None)
        self._changed = program.variable(types[0] != types[1], "u1")
        self._first, self._mismatches, self._nans, self._infinities = (
            program.variable(initial, "i64") for initial in (-1, 0, 0, 0)
        )

    def _load(self, step: Step, offset: Lanes, *, ahead: bool = False) -> list[_Side]:
        tiles = self._tiles if ahead else [replace(tile, ahead=None) for tile in self._tiles]
        sides = zip(tiles, self._types, strict=True)
        return [_Side.load(self._program, step, tile, offset, dtype, self._parts) for tile, dtype in sides]

    def _whole_steps(self, offset: Lanes) -> Iterator[list[_Side]]:
        program = self._program
        with program.each(offset.like(_CHUNK), 2 * program.width) as index:
            yield self._load(Step(index, program.width), offset, ahead=True)
            yield self._load(Step(index + program.width, program.width), offset, ahead=program.width > 8)

    def _compare_bits(self, offset: Lanes, count: Lanes) -> None:
        program = self._program
        if self._types[0] == self._types[1]:
            with program.when(~self._changed.value):
                bits = program.variable(0, stored_as(part_type(self._types[0])), program.width * self._parts)
                for step in program.steps(count, program.width):
                    actual, expected = self._load(step, offset)
                    bits.value |= actual.codes ^ expected.codes
                self._changed.value = bits.value.differs(0).any()

    def measure(self, offset: Lanes, count: Lanes, rtol: Lanes, atol: Lanes, ulps: Lanes | None) -> None:
        """Takes in any elements, in float64."""
        program, totals = self._program, self._totals
        for step in program.steps(count, program.width):
            actual, expected = self._load(step, offset, ahead=True)
            pairs = _Pairs.of(actual, expected, step.only(program.constant(1, "u1", step.width)))
            error, size = _modulus(pairs.gaps), _modulus(pairs.wanted)
            finite = [Variable(each) for each in (error, size, *pairs.found, *pairs.wanted)]
            suspect = ~(size.multiply_add(-rtol, error) <= atol)  # beyond the tolerance, or not finite
            with program.when((suspect | totals.sets_record(error, size)).any()):
                wrong = Variable(suspect)
                if ulps is not None:
                    wrong.value &= _steps(error, size, self._coarser) > ulps * self._eps
                with program.when((~error.is_finite()).any(), rare=True):
                    special, lone_nan, lone_infinity = pairs.specials()
                    self._nans.value += lone_nan.count()
                    self._infinities.value += lone_infinity.count()
                    wrong.value = select(special, lone_nan | lone_infinity, wrong.value)
                    for part in finite:
                        part.value = select(special, 0, part.value)
                self._mismatches.value += wrong.value.count()
                with program.when((self._first.value < 0) & wrong.value.any(), rare=True):
                    self._first.value = offset + step.index + wrong.value.first()
                totals.add_relative(finite[0].value, finite[1].value)
            error, size, *parts = (each.value for each in finite)
            totals.add(error, size, parts[: self._parts], parts[self._parts :])
        self._compare_bits(offset, count)

    def skim(self, offset: Variable, end: Lanes, tolerance: Tolerance) -> None:
        """Takes in whole chunks, and moves `offset` on, for as long as float32 can tell all but their energies."""
        program, totals = self._program, self._totals
        assert self._coarser
        maxima = totals.maxima()
        records, is_covered = Records(program, self._coarser, *maxima), maxima[0] <= tolerance.atol
        sure = program.variable(1, "u1")
        with program.repeat(lambda: sure.value & (offset.value + _CHUNK <= end)):
            counts = program.variable(0, "i32", program.width)
            with program.when(is_covered):  # what sets no record is then within the tolerance
                for actual, expected in self._whole_steps(offset.value):
                    records.watch(actual.values, expected.values)
                counts.value += _CHUNK // program.width
            with program.when(~is_covered):
                for actual, expected in self._whole_steps(offset.value):
                    records.watch(actual.values, expected.values)
                    counts.value += tolerance.within(actual.values, expected.values).to("i32")
            wrong = offset.value.like(_CHUNK) - counts.value.sum().to("i64")
            sure.value = ~records.in_doubt() & (wrong.equals(0) | (self._first.value >= 0))
            with program.when(sure.value & (wrong > 0) & ~tolerance.is_zero):
                for actual, expected in self._whole_steps(offset.value):
                    counts.value += tolerance.beyond(actual.values, expected.values).to("i32")
                sure.value = counts.value.sum().equals(_CHUNK)
            with program.when(sure.value):
                sure.value = self._add_energies(offset.value)
            with program.when(sure.value):
                self._compare_bits(offset.value, offset.value.like(_CHUNK))
                self._mismatches.value += wrong
                offset.value += _CHUNK

    def _add_energies(self, offset: Lanes) -> Lanes:
        """Those of a finite chunk, unless this returns false. The product follows from the three sums of squares."""
        program, totals = self._program, self._totals.energies
        sums = [program.variable(0, "f64", program.width) for _ in range(3)]
        for actual, expected in self._whole_steps(offset):
            (found,), (wanted,) = actual.parts, expected.parts
            for total, values in zip(sums, (wanted, found - wanted, found), strict=True):
                total.value = values.multiply_add(values, total.value)
        signal, error, energy = (total.value for total in sums)
        added = (signal, error, energy, (signal + energy - error) * 0.5)
        after = [total.value + each for total, each in zip(totals, added, strict=True)]
        left, right = (Lanes.__add__(*after[side].halves()) for side in (0, 2))
        alike = ~(left.at_least(right) > left.at_most(right) * _ALIKE_ENERGIES).any()
        with program.when(alike):
            for total, value in zip(totals, after, strict=True):
                total.value = value
        return alike

    def results(self, start: Lanes) -> list[Lanes]:
        counts = [each.value for each in (self._mismatches, self._nans, self._infinities)]
        absolute, relative, steps = self._totals.maxima()
        errors = [absolute, relative, steps / self._eps, *(energy.value.sum() for energy in self._totals.energies)]
        return [self._changed.value.to("i64"), start + self._first.value, *counts, *errors]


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
    types = (actual_type, expected_type)
    tiles = [tile.streamed(count, without_branches=True) for tile in (actual_tile, expected_tile)]
    work = _Pass(program, types, tiles, coarser, scale)
    rtol, atol = rtol.at_most(DOUBLE.max), atol.at_most(DOUBLE.max)
    screened = not by_ulps and all(t.is_float and t.float_format and t.float_format.fits_in(SINGLE) for t in types)
    tolerance = Tolerance(rtol, atol)
    offset, span = program.variable(0, "i64"), program.variable(_CHUNK if screened else _LONGEST_SPAN, "i64")
    with program.repeat(lambda: offset.value < count):
        work.measure(offset.value, span.value.at_most(count - offset.value), rtol, atol, ulps if by_ulps else None)
        offset.value += span.value
        if screened:
            began = offset.value
            work.skim(offset, count, tolerance)
            # Data that the screen cannot settle, such as a mask of infinities, meets it less and less often.
            span.value = select(offset.value > began, _CHUNK, (span.value * 2).at_most(_LONGEST_SPAN))
    return work.results(start)
