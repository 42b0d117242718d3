"""The kernel of the MX formats and NVFP4, which finds each block's scale and rounds its elements while in cache."""

import math
from functools import cache

from tensorkind.dtypes import DType
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.kernels.build import build
from tensorkind.numerics.kernels.decode import NATIVE, decode, format_of, stored_as
from tensorkind.numerics.kernels.encode import Encoder
from tensorkind.numerics.kernels.lanes import Lanes, join, select
from tensorkind.numerics.kernels.program import PREFETCH_DISTANCE, Memory, Program
from tensorkind.numerics.quantized import BLOCK_SCHEMES, BlockScheme

_SMALLEST_BLOCK, _QUAD = 16, 4
_BATCH = PREFETCH_DISTANCE // 4  # elements; the next batch arrives while this one is rounded


@cache
def block_kernel(source: DType, element: str, scheme: str) -> Kernel:
    """Takes (start, count, tile, out, scales, global scale), with whole blocks."""
    return build(_blocks, (source, element, BLOCK_SCHEMES[scheme]), "i64 i64 array array array f64")


def _blocks(
    program: Program,
    source: DType,
    element: str,
    scheme: BlockScheme,
    start: Lanes,
    count: Lanes,
    tile: Memory,
    out: Memory,
    scales: Memory,
    global_scale: Lanes,
) -> None:
    bits = f"u{element[1:]}"  # as integers, magnitudes keep their order and NaN is the largest
    width = program.width  # so many blocks' scales are worked out side by side
    factors = program.scratch(element, _BATCH // scheme.block)

    def partial_maxima(index: Lanes) -> Lanes:
        codes = tile.load(index.at_most(count - scheme.block), stored_as(source), scheme.block)
        magnitudes = abs(decode(program, codes, source).to(element)).view(bits)
        while magnitudes.width > width:
            magnitudes = Lanes.at_least(*magnitudes.halves())
        return magnitudes

    with program.each(count, _BATCH) as batch:
        size = (count - batch).at_most(_BATCH)
        blocks = size // scheme.block
        with program.each(blocks, width) as block:
            rows = [partial_maxima(batch + (block + row) * scheme.block) for row in range(width)]
            largest = _row_maxima(rows).view(element)
            if scheme.has_global_scale:
                codes, factor = _float_scales(program, scheme, largest.to("f32"), global_scale.to("f32"))
            else:
                codes, factor = _power_scales(program, scheme, largest)
            scales.store((start + batch) // scheme.block + block, codes, (blocks - block).at_most(width))
            # A NaN scale makes its whole block NaN, so the elements do not matter.
            factors.store(block, select(largest.is_nan(), 0, factor.to(element)))

        for step in program.steps(size, 4 * program.width):
            values = decode(program, step.load(tile.streamed(count), stored_as(source), batch), source).to(element)
            firsts = (
                step.index // scheme.block + lane // scheme.block for lane in range(0, step.width, _SMALLEST_BLOCK)
            )
            scaled = values * join([factors.load(first, element).spread(_SMALLEST_BLOCK) for first in firsts])
            if scheme.element_scale != 1:
                scaled /= scheme.element_scale
            step.store(out, Encoder(program, scheme.element, "saturate", nan_code=0).encode(scaled), start + batch)


def _row_maxima(rows: list[Lanes]) -> Lanes:
    """Lane i is the maximum of rows[i]. Halving all rows together takes a third of the work of reducing each."""
    width = rows[0].width
    # Lanes move within groups of four first, which costs processors less than moving them across a register.
    for stride in (1 << level for level in range(width.bit_length() - 1)):
        if stride < _QUAD:
            low = [lane - lane % _QUAD + lane % 2 * 2 + lane // 2 % 2 * width for lane in range(width)]
        else:
            low = [lane // _QUAD * 2 * _QUAD + lane % _QUAD for lane in range(width)]
        high = [lane + (1 if stride < _QUAD else _QUAD) for lane in low]
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [first.pick(low, second).at_least(first.pick(high, second)) for first, second in pairs]
    return rows[0]


def _power_scales(program: Program, scheme: BlockScheme, largest: Lanes) -> tuple[Lanes, Lanes]:
    """MX: the codes of 2^(floor(log2(largest)) - the element's top exponent), and their reciprocals."""
    layout, carrier = format_of(scheme.scale), NATIVE[largest.element]
    top_exponent = math.floor(math.log2(scheme.element.max * scheme.element_scale))
    exponent = (largest.view(f"i{largest.bits}") >> carrier.mantissa_bits).to("i32") - carrier.bias
    codes = (exponent - top_exponent + layout.bias).at_least(0).at_most(layout.max_code)
    reciprocal = decode(program, (codes.like(2 * layout.bias) - codes).to("u8"), scheme.scale)
    return select(largest.is_nan(), layout.max_code + 1, codes).to("u8"), reciprocal


def _float_scales(program: Program, scheme: BlockScheme, largest: Lanes, global_scale: Lanes) -> tuple[Lanes, Lanes]:
    """NVFP4, with torchao's order of operations, on which the last bit depends."""
    wanted = largest / scheme.element.max / global_scale
    smallest = format_of(scheme.scale).smallest_normal
    codes = Encoder(program, scheme.scale, "saturate").encode(select(wanted < smallest, smallest, wanted))
    return codes, global_scale.like(1) / global_scale / decode(program, codes, scheme.scale)
