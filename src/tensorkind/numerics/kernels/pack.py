"""The kernels that move between one element per item and densely packed bits."""

from functools import cache

from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.kernels.build import build
from tensorkind.numerics.kernels.lanes import Lanes
from tensorkind.numerics.kernels.program import Memory, Program, Step

_VECTOR_BYTES = 64


@cache
def pack_kernel(bits: int) -> Kernel:
    """Takes (start, count, tile, packed), and returns the index of an int48 that is out of range, or -1."""
    return build(_pack, (bits,), "i64 i64 array array")


@cache
def unpack_kernel(bits: int) -> Kernel:
    """Takes (start, count, tile, packed), and fills the tile."""
    return build(_unpack, (bits,), "i64 i64 array array")


def _grouping(bits: int) -> tuple[str, str, list[int]]:
    """An array's item; a word of items that packs into whole bytes; and the bytes of a vector that then hold data."""
    item_bits, word_bits = {1: (8, 64), 2: (8, 32), 4: (8, 16), 6: (8, 32), 48: (64, 64)}[bits]
    used = word_bits // item_bits * bits // 8
    return f"u{item_bits}", f"u{word_bits}", [byte for byte in range(_VECTOR_BYTES) if byte % (word_bits // 8) < used]


def _packed_span(step: Step, start: Lanes, bits: int) -> tuple[Lanes, Lanes | None]:
    """The first packed byte of a step, and how many it has if it is the ragged last."""
    size = None if step.remaining is None else step.remaining * bits + 7 >> 3
    return (start + step.index) * bits >> 3, size


def _pack(program: Program, bits: int, start: Lanes, count: Lanes, tile: Memory, packed: Memory) -> None:
    item, word, used = _grouping(bits)
    for step in program.steps(count, len(used) * 8 // bits):
        words = step.load(tile, item).view(word)
        if bits > 8:
            program.refuse(words + (1 << bits - 1) >= 1 << bits, start + step.index)
            joined = words
        else:
            joined = words.like(0)
            for place in range(words.bits // 8):
                joined |= words >> place * (8 - bits) & (1 << bits) - 1 << place * bits
        index, size = _packed_span(step, start, bits)
        packed.store(index, joined.view("u8").pick(used), size)


def _unpack(program: Program, bits: int, start: Lanes, count: Lanes, tile: Memory, packed: Memory) -> None:
    item, word, used = _grouping(bits)
    for step in program.steps(count, len(used) * 8 // bits):
        index, size = _packed_span(step, start, bits)
        data = packed.load(index, "u8", len(used), size)
        places = [used.index(byte) if byte in used else len(used) for byte in range(_VECTOR_BYTES)]
        words = data.pick(places, data.like(0)).view(word)
        if bits > 8:
            items = words.view("i64") << 64 - bits >> 64 - bits
        else:
            items = words.like(0)
            for place in range(words.bits // 8):
                items |= words << place * (8 - bits) & (1 << bits) - 1 << place * 8
        step.store(tile, items.view(item))
