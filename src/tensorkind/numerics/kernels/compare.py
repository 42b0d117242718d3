"""The kernel that measures every difference between two tensors in one pass."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, reduce

from tensorkind.dtypes import DType, FloatFormat, Kind
from tensorkind.numerics.arrays import part_type
from tensorkind.numerics.kernels.build import build
from tensorkind.numerics.kernels.decode import DOUBLE, as_double, decode, stored_as
from tensorkind.numerics.kernels.lanes import Lanes, select
from tensorkind.numerics.kernels.program import Memory, Program, Step, Variable
from tensorkind.numerics.tiles import Kernel

_WIDTH = 8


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
    ratio = real.at_most(imaginary) / larger
    return select((ratio > 0) & (ratio <= 1), larger * (ratio * ratio + 1).apply("sqrt"), real + imaginary)


def _either(conditions: list[Lanes]) -> Lanes:
    return reduce(Lanes.__or__, conditions)


def _steps_per_unit(size: Lanes, layout: FloatFormat) -> Lanes:
    """The reciprocal of the power of two at or below `size`, which is taken to be at least the smallest normal."""
    infinity = DOUBLE.max_code + 1
    power = size.at_least(layout.smallest_normal).view("u64") & infinity
    reciprocal = (power.like(2 * DOUBLE.bias << DOUBLE.mantissa_bits) - power).view("f64")
    return reciprocal.at_least(2.0**-DOUBLE.max_exponent) if layout == DOUBLE else reciprocal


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
    parts = 2 if any(dtype.kind is Kind.COMPLEX for dtype in types) else 1
    eps = coarser.eps if coarser else 1.0
    first = Variable(count)
    mismatches, nans, infinities = (program.variable(0, "i64") for _ in range(3))
    max_abs, max_rel, max_ulp, *energies = (program.variable(0, "f64", _WIDTH) for _ in range(7))
    changed_bits = program.variable(actual_type != expected_type, stored_as(part_type(actual_type)), _WIDTH * parts)

    def note_mismatches(lanes: Lanes, step: Step) -> None:
        mismatches.value += lanes.count()
        with program.when(lanes.any() & (step.index < first.value + 1), rare=True):
            first.value = first.value.at_most(step.index + lanes.first())

    # The lanes past the end hold equal codes, which differ in value only if one type has no zero.
    for step in program.steps(count, _WIDTH):
        actual = _Side.load(program, step, actual_tile, actual_type, parts)
        expected = _Side.load(program, step, expected_tile, expected_type, parts)
        if actual_type == expected_type:
            changed_bits.value |= actual.codes ^ expected.codes
        live = step.only(program.constant(1, "u1", _WIDTH))
        found, wanted = ([select(live, part, 0) for part in side.parts] for side in (actual, expected))
        gaps = [left - right for left, right in zip(found, wanted, strict=True)]
        if actual.residue is not None or expected.residue is not None:
            left, right = (gaps[0].like(0) if side.residue is None else side.residue for side in (actual, expected))
            gaps[0] += left - right

        if any(dtype.float_format for dtype in types):
            kept = [Variable(part) for part in (*found, *wanted, *gaps)]
            with program.when(_either([~gap.is_finite() for gap in gaps]).any(), rare=True):
                special = _either([~part.is_finite() for part in (*found, *wanted)])
                found_nan, wanted_nan = (_either([part.is_nan() for part in side]) for side in (found, wanted))
                unequal = _either([left.differs(right) for left, right in zip(found, wanted, strict=True)])
                lone_nan, lone_infinity = found_nan ^ wanted_nan, special & unequal & ~(found_nan | wanted_nan)
                nans.value += lone_nan.count()
                infinities.value += lone_infinity.count()
                note_mismatches(lone_nan | lone_infinity, step)
                for variable in kept:
                    variable.value = select(special, 0, variable.value)
            found, wanted, gaps = ([each.value for each in kept[at : at + parts]] for at in (0, parts, 2 * parts))

        error, size = _modulus(gaps), _modulus(wanted)
        in_steps = error * _steps_per_unit(size, coarser) if coarser else error
        wrong = error > size.multiply_add(rtol, atol)
        note_mismatches(wrong & (in_steps > ulps * eps) if by_ulps else wrong, step)
        max_abs.value = max_abs.value.at_least(error)
        max_ulp.value = max_ulp.value.at_least(in_steps)
        with program.when((error > max_rel.value * size).any(), rare=True):  # spares most of the divisions
            max_rel.value = select(size > 0, error / size, 0).at_least(max_rel.value)

        for left, right, gap in zip(found, wanted, gaps, strict=True):
            if all(dtype.float_format for dtype in types) and DOUBLE in (dtype.float_format for dtype in types):
                left, right = left * scale, right * scale
                gap = left - right  # this one cannot overflow
            elif DOUBLE in (dtype.float_format for dtype in types):
                left, right, gap = left * scale, right * scale, gap * scale
            for energy, (one, other) in zip(
                energies, [(right, right), (gap, gap), (left, left), (left, right)], strict=True
            ):
                energy.value = one.multiply_add(other, energy.value)

    return [
        changed_bits.value.differs(0).any().to("i64"),
        start + first.value,
        mismatches.value,
        nans.value,
        infinities.value,
        max_abs.value.max(),
        max_rel.value.max(),
        max_ulp.value.max() / eps,
        *(energy.value.sum() for energy in energies),
    ]
