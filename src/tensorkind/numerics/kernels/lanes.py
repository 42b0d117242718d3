"""Values for writing kernels: Python operators on them emit portable LLVM vector instructions.

Numba's loop vectoriser gives up on block maxima, half floats and mixed widths, and widens every integer to 64 bits.
Explicit vectors avoid all that, and LLVM lowers them to whatever the CPU has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

type Operand = Lanes | int | float

_FLOAT_TYPES = {"f16": ir.HalfType(), "f32": ir.FloatType(), "f64": ir.DoubleType()}


def llvm_type(element: str, width: int | None = None) -> Any:
    """An element is spelt by kind and bits: f32, i64, u8, or u1 for a truth value. A scalar has no width."""
    scalar = _FLOAT_TYPES.get(element) or ir.IntType(int(element[1:]))
    return ir.VectorType(scalar, width) if width else scalar


def call_intrinsic(builder: Any, name: str, returns: Any, arguments: Sequence[Any]) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = builder.module.globals.get(f"llvm.{name}") or ir.Function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, arguments)


def _arithmetic(signed: str, unsigned: str = "", floating: str = "") -> Callable[[Lanes, Operand], Lanes]:
    def emit(self: Lanes, other: Operand) -> Lanes:
        left, right = self.align(other)
        instruction = {"i": signed, "u": unsigned or signed, "f": floating}[self.kind]
        return left.wrap(getattr(self.builder, instruction)(left.value, right.value))

    return emit


def _comparison(symbol: str) -> Callable[[Lanes, Operand], Lanes]:
    def emit(self: Lanes, other: Operand) -> Lanes:
        left, right = self.align(other)
        floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        instruction = {"i": "icmp_signed", "u": "icmp_unsigned", "f": floating}[self.kind]
        return left.wrap(getattr(self.builder, instruction)(symbol, left.value, right.value), "u1")

    return emit


@dataclass(frozen=True, eq=False)
class Lanes:
    """A vector or a scalar in the kernel being built. Numbers and scalars spread over the lanes they meet."""

    builder: Any
    value: Any
    element: str

    __add__ = _arithmetic("add", floating="fadd")
    __sub__ = _arithmetic("sub", floating="fsub")
    __mul__ = _arithmetic("mul", floating="fmul")
    __truediv__ = _arithmetic("", floating="fdiv")
    __floordiv__ = _arithmetic("udiv")  # of indices, which are never negative
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr", "lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("A kernel value is not known while the kernel is built; use select or Program.when.")

    def __invert__(self) -> Lanes:
        return self ^ (1 << self.bits) - 1

    def __neg__(self) -> Lanes:
        return self.wrap(self.builder.fneg(self.value)) if self.kind == "f" else self.like(0) - self

    def __abs__(self) -> Lanes:
        return self.apply("fabs") if self.kind == "f" else select(self < 0, -self, self)

    @property
    def kind(self) -> str:
        return self.element[0]

    @property
    def bits(self) -> int:
        return int(self.element[1:])

    @property
    def width(self) -> int:
        """The number of lanes; 0 for a scalar."""
        return getattr(self.value.type, "count", 0)

    @property
    def suffix(self) -> str:
        """How the names of LLVM's intrinsics spell this type."""
        return (f"v{self.width}" if self.width else "") + self.element.replace("u", "i")

    def wrap(self, value: Any, element: str | None = None) -> Lanes:
        return Lanes(self.builder, value, element or self.element)

    def like(self, number: Operand, element: str | None = None) -> Lanes:
        """`number` in as many lanes as this has."""
        element = element or self.element
        if not isinstance(number, Lanes):
            number = self.wrap(llvm_type(element)(float(number) if element[0] == "f" else int(number)), element)
        if number.element != element:
            raise TypeError(f"A kernel mixes {element} with {number.element}.")
        return number.spread(self.width)

    def spread(self, width: int) -> Lanes:
        if self.width or not width:
            return self
        single = self.builder.insert_element(llvm_type(self.element, 1)(ir.Undefined), self.value, ir.IntType(32)(0))
        return self.wrap(single).pick([0] * width)

    def align(self, other: Operand) -> tuple[Lanes, Lanes]:
        right = self.like(other)
        return self.spread(right.width), right

    def apply(self, intrinsic: str, *others: Operand) -> Lanes:
        """One of LLVM's lane-wise intrinsics, such as floor or sqrt."""
        arguments = [self.value, *(self.like(other).value for other in others)]
        return self.wrap(call_intrinsic(self.builder, f"{intrinsic}.{self.suffix}", self.value.type, arguments))

    def multiply_add(self, factor: Operand, addend: Operand) -> Lanes:
        """Fused where the CPU can, so not for results that must be the same everywhere."""
        return self.apply("fmuladd", factor, addend)

    def at_least(self, low: Operand) -> Lanes:
        """The maximum; `low` where this is NaN."""
        return select(self > low, self, low)

    def at_most(self, high: Operand) -> Lanes:
        """The minimum; `high` where this is NaN."""
        return select(self < high, self, high)

    def is_nan(self) -> Lanes:
        return self.differs(self)

    def may_have_nan(self, register: int) -> Lanes:
        """Folds the lanes into two registers of that width, which one comparison tests. Infinities may cancel."""
        first, second = self.halves()
        if first.width > register:
            return (first + second).may_have_nan(register)
        return self.wrap(self.builder.fcmp_unordered("uno", first.value, second.value), "u1").any()

    def is_finite(self) -> Lanes:
        return abs(self) < float("inf")

    def leading_zeros(self) -> Lanes:
        arguments = [self.value, ir.IntType(1)(0)]
        return self.wrap(call_intrinsic(self.builder, f"ctlz.{self.suffix}", self.value.type, arguments))

    def view(self, element: str) -> Lanes:
        """The same bits as other elements; the number of lanes changes with their size."""
        target = llvm_type(element, self.width * self.bits // int(element[1:]))
        return self.wrap(self.builder.bitcast(self.value, target), element)

    def to(self, element: str) -> Lanes:
        """The conversion that C would make."""
        kind, bits = element[0], int(element[1:])
        if (kind == "f") != (self.kind == "f"):
            instruction = {"fi": "fptosi", "fu": "fptoui", "if": "sitofp", "uf": "uitofp"}[self.kind + kind]
        elif bits == self.bits:
            return self.wrap(self.value, element)
        elif bits < self.bits:
            instruction = "fptrunc" if kind == "f" else "trunc"
        else:
            instruction = {"f": "fpext", "i": "sext", "u": "zext"}[self.kind]
        return self.wrap(getattr(self.builder, instruction)(self.value, llvm_type(element, self.width)), element)

    def pick(self, lanes: Sequence[int], following: Lanes | None = None) -> Lanes:
        """The chosen lanes of this vector and the one that follows it."""
        second = self if following is None else following
        return self.wrap(
            self.builder.shuffle_vector(self.value, second.value, llvm_type("i32", len(lanes))(list(lanes)))
        )

    def top(self, element: str) -> Lanes:
        """The high bits of each lane."""
        parts = self.bits // int(element[1:])
        return self.view(element).pick(range(parts - 1, self.width * parts, parts))

    def interleave(self, other: Lanes) -> Lanes:
        return self.pick([lane // 2 + lane % 2 * self.width for lane in range(2 * self.width)], other)

    def halves(self) -> tuple[Lanes, Lanes]:
        return self.pick(range(self.width // 2)), self.pick(range(self.width // 2, self.width))

    def reduce(self, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """All lanes combined into a scalar, in a fixed order."""
        if self.width == 1:
            return self.wrap(self.builder.extract_element(self.value, ir.IntType(32)(0)))
        return combine(*self.halves()).reduce(combine)

    def sum(self) -> Lanes:
        return self.reduce(Lanes.__add__)

    def max(self) -> Lanes:
        return self.reduce(Lanes.at_least)

    def min(self) -> Lanes:
        return self.reduce(Lanes.at_most)

    def any(self) -> Lanes:
        return self._as_word().differs(0)

    def any_bit(self) -> Lanes:
        """Whether any of these integers is not zero."""
        if self.width <= 8:
            return self.differs(0).any()
        first, second = self.halves()
        return (first | second).any_bit()

    def count(self) -> Lanes:
        """How many of these truth values hold."""
        return self._as_word().apply("ctpop").to("i64")

    def first(self) -> Lanes:
        """The first lane that holds, if any does."""
        word = self._as_word()
        return ((word & -word) - 1).apply("ctpop").to("i64")

    def _as_word(self) -> Lanes:
        return self.wrap(self.builder.bitcast(self.value, ir.IntType(self.width)), f"u{self.width}")


def select(condition: Lanes, chosen: Operand, otherwise: Operand) -> Lanes:
    """At least one of the choices is a kernel value, which gives the type."""
    typed = chosen if isinstance(chosen, Lanes) else otherwise
    assert isinstance(typed, Lanes)
    typed = typed.spread(condition.width)
    return typed.wrap(condition.builder.select(condition.value, typed.like(chosen).value, typed.like(otherwise).value))


def either(conditions: Sequence[Lanes]) -> Lanes:
    return conditions[0] | either(conditions[1:]) if len(conditions) > 1 else conditions[0]


def join(vectors: Sequence[Lanes]) -> Lanes:
    """Two, four, eight... vectors of one width, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = join(vectors[: len(vectors) // 2]), join(vectors[len(vectors) // 2 :])
    return first.pick(range(2 * first.width), second)
