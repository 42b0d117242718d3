"""The kernel that takes integers to normalised floats, or back."""

from functools import cache

from tensorkind.dtypes import DType
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.kernels.build import build
from tensorkind.numerics.kernels.decode import decode, stored_as
from tensorkind.numerics.kernels.encode import Encoder
from tensorkind.numerics.kernels.lanes import Lanes, select
from tensorkind.numerics.kernels.program import Memory, Program
from tensorkind.numerics.kernels.rounding import Rounder
from tensorkind.numerics.rules import overflow_choices

_WIDTH = 32


@cache
def normalize_kernel(source: DType, target: DType, working: DType, as_texture: bool) -> Kernel:
    """Takes (start, count, tile, out), fills out[start:], and returns a refused index or -1."""
    return build(_normalize, (source, target, working, as_texture), "i64 i64 array array")


def _normalize(
    program: Program,
    source: DType,
    target: DType,
    working: DType,
    as_texture: bool,
    start: Lanes,
    count: Lanes,
    tile: Memory,
    out: Memory,
) -> None:
    for step in program.steps(count, _WIDTH):
        values = decode(program, step.load(tile.streamed(count), stored_as(source)), source).to(f"f{working.bits}")
        if source.is_integer:
            values = values / float(source.max)
        if as_texture:
            values = select(values < -1.0, values.like(-1.0), values)
        if target.is_integer:
            values = values * float(target.max)
        rounder = Rounder("nearest_even" if as_texture or source.is_integer else "toward_zero")
        encoder = Encoder(program, target, overflow_choices(target)[0], rounder)
        step.store_result(out, encoder.encode(values), start)
        encoder.report(step, start)
