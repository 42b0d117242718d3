"""The kernel that summarises a tensor in one pass."""

import math
from functools import cache

from tensorkind.dtypes import DType, Kind
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.kernels.build import build
from tensorkind.numerics.kernels.decode import DOUBLE, as_double, decode, stored_as
from tensorkind.numerics.kernels.lanes import Lanes, select
from tensorkind.numerics.kernels.program import Memory, Program, Variable


@cache
def stats_kernel(dtype: DType) -> Kernel:
    """Takes (start, count, tile, scale).

    Returns: the counts of all values, NaNs, infinities and zeros; the least and greatest finite value; the first
    finite value; and the sums of the distances from that, each times `scale`, and of their squares.
    """
    limit = "f64" if dtype.is_float else "u64" if dtype.kind is Kind.UINT else "i64"
    return build(_stats, (dtype, limit), "i64 i64 array f64", f"i64 i64 i64 i64 {limit} {limit} f64 f64 f64")


def _stats(
    program: Program, dtype: DType, limit: str, _start: Lanes, count: Lanes, tile: Memory, scale: Lanes
) -> list[Lanes]:
    def single(index: Lanes) -> Lanes:
        return decode(program, tile.load(index, stored_as(dtype), 1), dtype).reduce(Lanes.at_least)

    # Distances from a value of the data keep the variance exact however large the mean is.
    first = program.variable(0, "i64")
    if dtype.is_float:
        with program.repeat(lambda: (first.value < count - 1) & ~single(first.value).is_finite()):
            first.value += 1
    pivot = single(first.value)
    if dtype.is_float:
        pivot = select(pivot.is_finite(), pivot, 0)
    centre, centre_residue = as_double(pivot, dtype)

    low, high = Variable(pivot.spread(program.width)), Variable(pivot.spread(program.width))
    nans, infinities, zeros = (program.variable(0, "i64") for _ in range(3))
    total, squares = (program.variable(0, "f64", program.width) for _ in range(2))
    for step in program.steps(count, program.width):
        values = decode(program, step.load(tile.streamed(count), stored_as(dtype)), dtype)
        zeros.value += step.only(values.equals(0)).count()
        usable = Variable(select(step.only(program.constant(1, "u1", program.width)), values, pivot))
        if dtype.is_float:
            with program.when((~values.is_finite()).any(), rare=True):
                nans.value += values.is_nan().count()
                infinities.value += abs(values).equals(math.inf).count()
                usable.value = select(values.is_finite(), usable.value, pivot)
        low.value, high.value = low.value.at_most(usable.value), high.value.at_least(usable.value)
        wide, residue = as_double(usable.value, dtype)
        distance = wide * scale - centre * scale if dtype.float_format == DOUBLE else wide - centre
        if residue is not None and centre_residue is not None:
            distance += residue - centre_residue
        total.value += distance
        squares.value = distance.multiply_add(distance, squares.value)
    limits = [low.value.min().to(limit), high.value.max().to(limit)]
    return [count, nans.value, infinities.value, zeros.value, *limits, centre, total.value.sum(), squares.value.sum()]
