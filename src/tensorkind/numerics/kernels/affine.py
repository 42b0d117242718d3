"""The kernels of affine quantisation: the range of each group, quantising and dequantising."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tensorkind.dtypes import DType
from tensorkind.numerics.grouping import Grid, Walk
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.kernels.build import build
from tensorkind.numerics.kernels.decode import SINGLE, decode, stored_as
from tensorkind.numerics.kernels.encode import Encoder, stored_codes, whole_number_magic
from tensorkind.numerics.kernels.lanes import Lanes, select
from tensorkind.numerics.kernels.program import Memory, Program, Step, Variable
from tensorkind.numerics.kernels.rounding import Rounder
from tensorkind.numerics.rules import Rounding, overflow_choices

_GRID = " i64" * len(Grid._fields)
_RECIPROCAL_MARGIN = 4 * SINGLE.eps  # twice the roundings of the reciprocal, the bound, the product and the quotient


@dataclass(frozen=True)
class _Affine:
    source: DType
    target: DType
    scale: str  # the element of the scales, and of the arithmetic
    zero: str | None  # that of the zero points, unless all are zero
    walk: Walk
    rounding: Rounding | None  # None when dequantising
    narrow_quotient: bool  # divide in the source's own precision

    @property
    def multiplies(self) -> bool:
        """Whether a reciprocal settles nearly every code. Wider integers lie too often near a tie."""
        shared_scale = self.walk.long and not self.walk.per_lane and self.scale == "f32"
        to_nearest = self.rounding in ("nearest_even", "nearest_away") and not self.narrow_quotient
        return shared_scale and to_nearest and self.target.is_integer and self.target.bits <= 8


def affine_kernel(*settings: Any) -> Kernel:
    """For the fields of `_Affine`. Takes (start, count, tile, out, scales, zero points, *grid)."""
    return build(_affine, (_Affine(*settings),), "i64 i64 array array array array" + _GRID)


def range_kernel(source: DType, element: str, walk: Walk) -> Kernel:
    """Takes (start, count, tile, lows, highs, *grid), and widens both to take in the finite values."""
    return build(_range, (source, element, walk), "i64 i64 array array array" + _GRID)


@dataclass(frozen=True)
class _Run:
    """Consecutive elements of a tile whose parameters are the same, or else consecutive too."""

    offset: Lanes
    length: Lanes
    parameter: Lanes
    per_lane: bool

    def loader(self, memory: Memory, element: str) -> Callable[[Step], Lanes]:
        """Gives each step its parameters. One that the whole run shares is read now, outside the loop."""
        if self.per_lane:
            return lambda step: step.load(memory, element, self.parameter)
        shared = memory.load(self.parameter, element)
        return lambda _: shared


@contextmanager
def _each_run(program: Program, grid: Grid, start: Lanes, count: Lanes, per_lane: bool) -> Iterator[_Run]:
    offset = program.variable(0, "i64")
    with program.repeat(lambda: offset.value < count):
        row, column = (start + offset.value) // grid.row, (start + offset.value) % grid.row
        row_end = count.at_most(offset.value - column + grid.row)
        parameter_row = row // grid.rows * grid.slab_stride + row % grid.rows // grid.block
        if per_lane:
            yield _Run(offset.value, row_end - offset.value, parameter_row * grid.row + column, per_lane)
            offset.value = row_end
            return
        parameter = Variable(parameter_row * ((grid.row + grid.run - 1) // grid.run) + column // grid.run)
        run_end = Variable(offset.value - column % grid.run + grid.run)
        with program.repeat(lambda: offset.value < row_end):
            end = run_end.value.at_most(row_end)
            yield _Run(offset.value, end - offset.value, parameter.value, per_lane)
            offset.value = end
            run_end.value += grid.run
            parameter.value += 1


def _affine(
    program: Program,
    how: _Affine,
    start: Lanes,
    count: Lanes,
    tile: Memory,
    out: Memory,
    scales: Memory,
    zeros: Memory,
    *grid: Lanes,
) -> None:
    with _each_run(program, Grid(*grid), start, count, how.walk.per_lane) as run:
        load_scale = run.loader(scales, how.scale)
        load_zero = None if how.zero is None else run.loader(zeros, how.zero)
        bounds = _reciprocal_bounds(scales.load(run.parameter, how.scale)) if how.multiplies else None
        offset = start + run.offset
        for step in program.steps(run.length, min(how.walk.width, 4 * program.width)):
            values = decode(program, step.load(tile.streamed(count), stored_as(how.source), run.offset), how.source)
            scale, zero = load_scale(step), load_zero(step) if load_zero else None
            store = step.store_result if how.walk.long else step.store
            if bounds is None or step.remaining is not None:
                store(out, _codes(program, how, values, scale, zero, step, offset), offset)
                continue
            estimate, in_doubt = _estimate(program, values.to("f32"), bounds, zero, how.target)
            with program.when(in_doubt, rare=True):
                step.store(out, _codes(program, how, values, scale, zero, step, offset), offset)
            with program.when(~in_doubt):
                store(out, estimate, offset)


def _codes(
    program: Program, how: _Affine, values: Lanes, scale: Lanes, zero: Lanes | None, step: Step, offset: Lanes
) -> Lanes:
    if how.rounding is None:
        values = (values if zero is None else values.to(zero.element) - zero).to(how.scale) * scale
        encoder = Encoder(program, how.target, overflow_choices(how.target)[0])
    else:
        values = values.to(how.scale) / scale
        if how.narrow_quotient:
            values = decode(program, Encoder(program, how.source, "infinity").encode(values), how.source)
        encoder = Encoder(program, how.target, "saturate", Rounder(how.rounding), zero_point=zero)
    codes = encoder.encode(values)
    encoder.report(step, offset)
    return codes


def _reciprocal_bounds(scale: Lanes) -> list[Lanes]:
    """Factors whose products with any value lie strictly on both sides of its rounded quotient; else NaN."""
    reciprocal = scale.like(1) / scale
    reciprocal = select(reciprocal > 2 * SINGLE.smallest_normal, reciprocal, math.nan)
    return [reciprocal * (1 + side * _RECIPROCAL_MARGIN) for side in (-1, 1)]


def _estimate(
    program: Program, values: Lanes, bounds: list[Lanes], zero: Lanes | None, target: DType
) -> tuple[Lanes, Lanes]:
    """Codes without a division. They are exact unless the bounds disagree: near a tie, or on a huge value or NaN."""
    magic = whole_number_magic(values)
    low, high = (values.multiply_add(bound, magic) for bound in bounds)
    origin = magic.view("i32") if zero is None else magic.view("i32") - zero.to("i32")
    whole = low.view("i32") - origin
    codes = program.saturated_bytes(whole) if target.min == -128 else whole.at_least(target.min).at_most(target.max)
    return stored_codes(codes, target), (high - low).view("u32").any_bit()


def _range(
    program: Program,
    source: DType,
    element: str,
    walk: Walk,
    start: Lanes,
    count: Lanes,
    tile: Memory,
    lows: Memory,
    highs: Memory,
    *grid: Lanes,
) -> None:
    per_lane, width = walk.per_lane, min(walk.width, 4 * program.width)
    with _each_run(program, Grid(*grid), start, count, per_lane) as run:
        low, high = (program.variable(0, element, width) for _ in range(2))
        for step in program.steps(run.length, width):
            values = decode(program, step.load(tile.streamed(count), stored_as(source), run.offset), source).to(element)
            values = select(step.only(values.is_finite()), values, 0)
            if per_lane:
                step.store(lows, values.at_most(step.load(lows, element, run.parameter)), run.parameter)
                step.store(highs, values.at_least(step.load(highs, element, run.parameter)), run.parameter)
            else:
                low.value, high.value = values.at_most(low.value), values.at_least(high.value)
        if not per_lane:
            lows.store(run.parameter, low.value.min().at_most(lows.load(run.parameter, element)))
            highs.store(run.parameter, high.value.max().at_least(highs.load(run.parameter, element)))
