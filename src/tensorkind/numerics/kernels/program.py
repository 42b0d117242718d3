"""Memory, variables and control flow for writing kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from tensorkind.numerics.kernels.lanes import Lanes, Operand, call_intrinsic, llvm_type, select

PREFETCH_DISTANCE = 8192  # bytes; hardware prefetchers stop at the end of a page
_CACHE_LINE = 64
_LONG_RUN = 1 << 18  # elements
_CACHED_RESULT = 8 << 20  # bytes
_ARRAY_ALIGNMENT = 16  # what NumPy gives, and the least that a store past the cache needs
_UNALIGNED = ir.IntType(32)(1)
_READ_DATA_INTO_L2 = [ir.IntType(32)(flag) for flag in (0, 2, 1)]


def _zeroed_slot(builder: Any, kind: Any) -> Any:
    """Stack space. LLVM keeps it in registers only if it is allocated in the function's first block."""
    with builder.goto_entry_block():
        slot = builder.alloca(kind)
    builder.store(kind(None), slot)
    return slot


@dataclass(frozen=True)
class Memory:
    """The data of a contiguous array. Indices count elements of the type that is read or written."""

    builder: Any
    address: Any
    masked_from: int  # the bits of the narrowest element that the CPU can load and store under a mask
    ahead: Lanes | None = None  # how many bytes to fetch ahead
    always_fetches: bool = False

    def streamed(self, count: Lanes, *, without_branches: bool = False) -> Memory:
        """For reading `count` elements in order. A long run is unlikely to be in the cache, and is fetched ahead.

        Without branches, a short run fetches what it reads anyway. That suits a loop that is short of registers.
        """
        ahead = select(count > _LONG_RUN, count.like(PREFETCH_DISTANCE), 0)
        return replace(self, ahead=ahead, always_fetches=without_branches)

    def load(self, index: Lanes, element: str, width: int = 0, count: Lanes | None = None) -> Lanes:
        """Lanes from `count` on are not read, and hold zero."""
        pointer = self._pointer(index, element, width)
        if count is None:
            self._prefetch(index, element, width)
            return index.wrap(self.builder.load(pointer, align=1), element)
        zeros = index.like(0, element).spread(width)
        if zeros.bits < self.masked_from:
            slot = _zeroed_slot(self.builder, zeros.value.type)
            self._copy(slot, pointer, count * (zeros.bits // 8))
            return zeros.wrap(self.builder.load(slot))
        arguments = [pointer, _UNALIGNED, _first_lanes(count, width).value, zeros.value]
        return zeros.wrap(call_intrinsic(self.builder, f"masked.load.{zeros.suffix}.p0", zeros.value.type, arguments))

    def store(self, index: Lanes, values: Lanes, count: Lanes | None = None) -> None:
        """Lanes from `count` on are not written."""
        pointer = self._pointer(index, values.element, values.width)
        if count is None:
            self.builder.store(values.value, pointer, align=1)
        elif values.bits < self.masked_from:
            slot = _zeroed_slot(self.builder, values.value.type)
            self.builder.store(values.value, slot)
            self._copy(pointer, slot, count * (values.bits // 8))
        else:
            arguments = [values.value, pointer, _UNALIGNED, _first_lanes(count, values.width).value]
            call_intrinsic(self.builder, f"masked.store.{values.suffix}.p0", ir.VoidType(), arguments)

    def _copy(self, target: Any, source: Any, size: Lanes) -> None:
        """Stands in for a mask, which LLVM would replace with a branch for every lane."""
        ends = [self.builder.bitcast(end, llvm_type("u8").as_pointer()) for end in (target, source)]
        call_intrinsic(self.builder, "memcpy.p0.p0.i64", ir.VoidType(), [*ends, size.value, ir.IntType(1)(0)])

    def store_result(self, index: Lanes, values: Lanes, count: Lanes | None = None) -> None:
        """`store`, for a long run. Far into a result, lines go past the cache and are not read before being written.

        Such stores are weakly ordered, until the lock that Python takes when the kernel returns.
        """
        if count is not None:
            self.store(index, values, count)
            return
        pointer = self._pointer(index, values.element, values.width)
        aligned = (index.wrap(self.builder.ptrtoint(pointer, index.value.type)) & _ARRAY_ALIGNMENT - 1).equals(0)
        far = index >= _CACHED_RESULT * 8 // values.bits
        with self.builder.if_else((far & aligned).value) as (streaming, caching):
            with streaming:
                store = self.builder.store(values.value, pointer, align=_ARRAY_ALIGNMENT)
                store.set_metadata("nontemporal", self.builder.module.add_metadata([ir.IntType(32)(1)]))
            with caching:
                self.store(index, values)

    def _prefetch(self, index: Lanes, element: str, width: int) -> None:
        """Asks for the vector that the loop will reach a little later. Addresses past the end are harmless."""
        size = int(element[1:]) // 8
        if self.ahead is None or size < 4:  # narrower data arrives fast enough
            return
        with nullcontext() if self.always_fetches else self.builder.if_then((self.ahead > 0).value):
            for line in range(0, width * size, _CACHE_LINE):
                pointer = self._pointer(index * size + self.ahead + line, "u8", 0)
                call_intrinsic(self.builder, "prefetch.p0", ir.VoidType(), [pointer, *_READ_DATA_INTO_L2])

    def _pointer(self, index: Lanes, element: str, width: int) -> Any:
        first = self.builder.bitcast(self.address, llvm_type(element).as_pointer())
        return self.builder.bitcast(self.builder.gep(first, [index.value]), llvm_type(element, width).as_pointer())


class Variable:
    """A value that changes inside loops and branches."""

    def __init__(self, initial: Lanes) -> None:
        self._initial = initial
        self._slot = _zeroed_slot(initial.builder, initial.value.type)
        self.value = initial

    @property
    def value(self) -> Lanes:
        return self._initial.wrap(self._initial.builder.load(self._slot))

    @value.setter
    def value(self, new: Lanes) -> None:
        self._initial.builder.store(self._initial.like(new).value, self._slot)


def lane_numbers(scalar: Lanes, width: int) -> Lanes:
    """0, 1, 2, ... for the kernel that `scalar` belongs to."""
    return scalar.wrap(llvm_type("i32", width)(list(range(width))), "i32")


def _first_lanes(count: Lanes, width: int) -> Lanes:
    return lane_numbers(count, width) < count.to("i32")


@dataclass(frozen=True)
class Step:
    """One vector's worth of a loop. `remaining` is set in the last step, where that is fewer than `width`."""

    index: Lanes
    width: int
    remaining: Lanes | None = None

    def load(self, memory: Memory, element: str, offset: Operand = 0) -> Lanes:
        return memory.load(self.index + offset, element, self.width, self.remaining)

    def store(self, memory: Memory, values: Lanes, offset: Operand = 0) -> None:
        memory.store(self.index + offset, values, self.remaining)

    def store_result(self, memory: Memory, values: Lanes, offset: Lanes) -> None:
        memory.store_result(self.index + offset, values, self.remaining)

    def only(self, condition: Lanes) -> Lanes:
        """`condition`, but false past the end."""
        return condition if self.remaining is None else condition & _first_lanes(self.remaining, self.width)

    def split(self, parts: int) -> Step:
        """The same step through elements that each consist of several parts."""
        return Step(self.index * parts, self.width * parts, None if self.remaining is None else self.remaining * parts)


class Program:
    """The kernel being built."""

    def __init__(self, builder: Any, cpu_features: str) -> None:
        self.builder = builder
        # Without these instructions LLVM calls a helper that the process may not have.
        self.converts_half = "+f16c" in cpu_features or builder.module.triple.startswith(("aarch64", "arm64"))
        # The 32-bit lanes of a register, or of two that are narrower than AVX2's. More running totals would spill.
        self.width = 16 if "+avx512f" in cpu_features else 8
        self._masked_from = 8 if "+avx512bw" in cpu_features else 32 if "+avx2" in cpu_features else 128
        self._packs = "+avx2" in cpu_features and "+avx512f" not in cpu_features
        self._end = builder.append_basic_block("end")
        self._refused = self.variable(-1, "i64")

    def constant(self, number: float, element: str, width: int = 0) -> Lanes:
        return Lanes(self.builder, ir.IntType(1)(0), "u1").like(number, element).spread(width)

    def variable(self, number: float, element: str, width: int = 0) -> Variable:
        return Variable(self.constant(number, element, width))

    def memory(self, address: Any) -> Memory:
        return Memory(self.builder, address, self._masked_from)

    def scratch(self, element: str, count: int) -> Memory:
        return self.memory(_zeroed_slot(self.builder, llvm_type(element, count)))

    def saturated_bytes(self, values: Lanes) -> Lanes:
        """32-bit integers, limited to signed bytes."""
        packed = self._packed(values, "packsswb")
        return values.at_least(-128).at_most(127).to("i8") if packed is None else packed

    def low_bits(self, values: Lanes, element: str) -> Lanes:
        packed = self._packed(values & 0xFF, "packuswb") if element == "u8" else None
        return (values if packed is None else packed).to(element)

    def _packed(self, values: Lanes, instruction: str) -> Lanes | None:
        """AVX2 narrows each half of a register apart. LLVM restores the order after every step, where once will do."""
        if not self._packs or (values.width, values.bits) != (32, 32):
            return None

        def pack(name: str, element: str, *sides: Lanes) -> Lanes:
            returns, arguments = llvm_type(element, 2 * sides[0].width), [side.value for side in sides]
            return values.wrap(call_intrinsic(self.builder, f"x86.avx2.{name}", returns, arguments), element)

        words = (pack("packssdw", "i16", *half.halves()) for half in values.halves())
        return pack(instruction, "i8", *words).view("i32").pick([0, 4, 1, 5, 2, 6, 3, 7]).view("i8")

    @contextmanager
    def when(self, condition: Lanes, *, rare: bool = False) -> Iterator[None]:
        with self.builder.if_then(condition.value, likely=False if rare else None):
            yield

    @contextmanager
    def repeat(self, condition: Callable[[], Lanes]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block(name) for name in ("test", "body", "after"))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().value, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def each(self, count: Lanes, stride: int = 1) -> Iterator[Lanes]:
        """Loops over range(0, count, stride)."""
        index = self.variable(0, "i64")
        with self.repeat(lambda: index.value < count):
            yield index.value
            index.value += stride

    def steps(self, count: Lanes, width: int) -> Iterator[Step]:
        """Loops over `count` elements. The body is emitted twice: for whole vectors, and masked for the rest."""
        remaining = count & width - 1
        with self.each(count - remaining, width) as index:
            yield Step(index, width)
        with self.when(remaining > 0):
            yield Step(count - remaining, width, remaining)

    def refuse(self, lanes: Lanes, index: Lanes) -> None:
        """Ends the kernel if any lane holds; its result is then `index` plus the first such lane."""
        with self.when(lanes.any(), rare=True):
            self._refused.value = index + lanes.first()
            self.builder.branch(self._end)

    def finish(self) -> Lanes:
        """The index that was refused, or -1."""
        self.builder.branch(self._end)
        self.builder.position_at_end(self._end)
        return self._refused.value
