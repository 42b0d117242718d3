"""The kernel that copies a transposed array into C order, in square blocks that are turned in registers."""

from functools import cache

from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.kernels.build import build
from tensorkind.numerics.kernels.lanes import Lanes
from tensorkind.numerics.kernels.program import Memory, Program


@cache
def transpose_kernel(itemsize: int, side: int) -> Kernel:
    """Takes (source, out, starts, planes, rows, columns, column stride, row stride), with strides in elements.

    `starts` holds a pair of offsets for each plane. Columns are contiguous in the source, and rows in `out`. A plane
    has at least `side` of both.
    """
    return build(_transpose, (f"u{8 * itemsize}", side), "array array array i64 i64 i64 i64 i64")


def _transpose(
    program: Program,
    element: str,
    side: int,
    source: Memory,
    out: Memory,
    starts: Memory,
    planes: Lanes,
    rows: Lanes,
    columns: Lanes,
    column_stride: Lanes,
    row_stride: Lanes,
) -> None:
    half = side // 2
    with program.each(planes) as plane, program.each(columns, side) as left, program.each(rows, side) as top:
        row, column = top.at_most(rows - side), left.at_most(columns - side)  # the last blocks overlap their neighbours
        first = starts.load(plane * 2, "i64") + column * column_stride + row
        lines = [source.load(first + column_stride * line, element, side) for line in range(side)]
        for _ in range(half.bit_length()):
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines = [part for upper, lower in pairs for part in upper.interleave(lower).halves()]
        first = starts.load(plane * 2 + 1, "i64") + row * row_stride + column
        for line, values in enumerate(lines):
            out.store(first + row_stride * line, values)
