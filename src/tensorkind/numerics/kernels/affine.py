"""The kernels of affine quantisation: the range of each group, quantising and dequantising."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tensorkind.dtypes import DType
from tensorkind.numerics.grouping import Grid, Walk
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.kernels.build import build
from tensorkind.numerics.kernels.decode import decode, stored_as
from tensorkind.numerics.kernels.encode import Encoder
from tensorkind.numerics.kernels.lanes import Lanes, select
from tensorkind.numerics.kernels.program import Memory, Program, Step, Variable
from tensorkind.numerics.kernels.rounding import Rounder
from tensorkind.numerics.rules import Rounding, overflow_choices

_GRID = " i64" * len(Grid._fields)


@dataclass(frozen=True)
class _Affine:
    source: DType
    target: DType
    scale: str  # the element of the scales, and of the arithmetic
    zero: str | None  # that of the zero points, unless all are zero
    walk: Walk
    rounding: Rounding | None  # None when dequantising
    narrow_quotient: bool  # divide in the source's own precision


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

    def load_parameter(self, step: Step, memory: Memory, element: str) -> Lanes:
        if self.per_lane:
            return step.load(memory, element, self.parameter)
        return memory.load(self.parameter, element)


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
        for step in program.steps(run.length, how.walk.width):
            values = decode(program, step.load(tile.streamed(count), stored_as(how.source), run.offset), how.source)
            scale = run.load_parameter(step, scales, how.scale)
            zero = None if how.zero is None else run.load_parameter(step, zeros, how.zero)
            if how.rounding is None:
                values = (values if zero is None else values.to(zero.element) - zero).to(how.scale) * scale
                encoder = Encoder(program, how.target, overflow_choices(how.target)[0])
            else:
                values = values.to(how.scale) / scale
                if how.narrow_quotient:
                    values = decode(program, Encoder(program, how.source, "infinity").encode(values), how.source)
                encoder = Encoder(program, how.target, "saturate", Rounder(how.rounding), zero_point=zero)
            store = step.store_result if how.walk.long else step.store
            store(out, encoder.encode(values), start + run.offset)
            encoder.report(step, start + run.offset)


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
    per_lane, width = walk.per_lane, walk.width
    with _each_run(program, Grid(*grid), start, count, per_lane) as run:
        low, high = (program.variable(0, element, width) for _ in range(2))
        for step in program.steps(run.length, width):
            values = decode(program, step.load(tile.streamed(count), stored_as(source), run.offset), source).to(element)
            values = select(step.only(values.is_finite()), values, 0)
            if per_lane:
                step.store(lows, values.at_most(run.load_parameter(step, lows, element)), run.parameter)
                step.store(highs, values.at_least(run.load_parameter(step, highs, element)), run.parameter)
            else:
                low.value, high.value = values.at_most(low.value), values.at_least(high.value)
        if not per_lane:
            lows.store(run.parameter, low.value.min().at_most(lows.load(run.parameter, element)))
            highs.store(run.parameter, high.value.max().at_least(highs.load(run.parameter, element)))
