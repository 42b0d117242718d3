"""The kernel that converts one numeric type to another."""

from functools import cache

from tensorkind.dtypes import DType
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.kernels.build import build
from tensorkind.numerics.kernels.decode import SINGLE, decode, stored_as
from tensorkind.numerics.kernels.encode import Encoder
from tensorkind.numerics.kernels.lanes import Lanes, select
from tensorkind.numerics.kernels.program import Memory, Program
from tensorkind.numerics.kernels.rounding import Rounder, noise
from tensorkind.numerics.rules import CastRule

_WIDTH = 32


@cache
def cast_kernel(
    source: DType, target: DType, rule: CastRule, to_complex: bool = False, swapped: bool = False
) -> Kernel:
    """Takes (start, count, tile, out, seed), converts the tile into out[start:], and returns a refused index or -1.

    With `to_complex`, an imaginary zero follows each value. With `swapped`, the tile has the other byte order.
    """
    return build(_cast, (source, target, rule, to_complex, swapped), "i64 i64 array array u64")


def _cast(
    program: Program,
    source: DType,
    target: DType,
    rule: CastRule,
    to_complex: bool,
    swapped: bool,
    start: Lanes,
    count: Lanes,
    tile: Memory,
    out: Memory,
    seed: Lanes,
) -> None:
    for step in program.steps(count, _WIDTH):
        codes = step.load(tile.streamed(count), stored_as(source))
        values = decode(program, codes.apply("bswap") if swapped and codes.bits > 8 else codes, source)
        if rule.through_float32:
            values = values.to("f32")
        if rule.by_exponent_field:
            values, normal = abs(values.to("f32")), SINGLE.smallest_normal
            values = select(values < normal, select(values > target.min, values.like(normal), target.min), values)
        random_bits = noise(seed, start + step.index, _WIDTH) if rule.rounding == "stochastic" else None
        encoder = Encoder(program, target, rule.overflow, Rounder(rule.rounding, random_bits), rule.nan_code)
        codes = encoder.encode(values, source)
        if to_complex:
            pairs = codes.interleave(codes.like(0))
            step.split(2).store_result(out, pairs, start * 2)
        else:
            step.store_result(out, codes, start)
        encoder.report(step, start)
