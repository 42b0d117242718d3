"""Reads elements of any numeric type as exact float32, float64 or integer lanes."""

import math

from tensorkind.dtypes import SCALARS, DType, FloatFormat, Kind, Specials
from tensorkind.numerics.kernels.lanes import Lanes, select
from tensorkind.numerics.kernels.program import Program


def format_of(dtype: DType) -> FloatFormat:
    assert dtype.float_format is not None
    return dtype.float_format


HALF, SINGLE, DOUBLE = (format_of(SCALARS[f"float{bits}"]) for bits in (16, 32, 64))
NATIVE = {"f32": SINGLE, "f64": DOUBLE}


def stored_as(dtype: DType) -> str:
    """The unsigned element that holds one item of an array."""
    return f"u{dtype.storage.bits}"


def decode(program: Program, codes: Lanes, dtype: DType) -> Lanes:
    """The values of stored codes: floats as f32 or f64, integers and truth values as 32- or 64-bit integers."""
    if dtype.float_format:
        return _decode_float(program, codes, dtype.float_format)
    if dtype.kind is Kind.BOOL:
        return codes.differs(0).to("i32")
    values = codes.view(f"{'i' if dtype.kind is Kind.INT else 'u'}{codes.bits}")
    if dtype.bits < 8:
        values = values << 8 - dtype.bits >> 8 - dtype.bits
    return values.to("i32") if values.bits < 32 else values


def _decode_float(program: Program, codes: Lanes, layout: FloatFormat) -> Lanes:
    if layout in NATIVE.values():
        return codes.view(f"f{layout.bits}")
    if layout.exponent_bits == SINGLE.exponent_bits and layout.has_infinity:
        return (codes.to("u32") << SINGLE.bits - layout.bits).view("f32")
    field_bits = layout.bits - layout.signed
    if program.converts_half and layout.signed and layout.max_code >> layout.mantissa_bits < 2**HALF.exponent_bits - 1:
        return _decode_as_half(codes, layout)

    wide = codes.to("u32")
    magnitude = wide & (1 << field_bits) - 1
    rebias = SINGLE.bias - layout.bias << SINGLE.mantissa_bits
    values = ((magnitude << SINGLE.mantissa_bits - layout.mantissa_bits) + rebias).view("f32")
    small = magnitude.to("i32").to("f32") * layout.smallest_positive if layout.has_zero else layout.smallest_normal
    values = select(magnitude < 1 << layout.mantissa_bits, small, values)
    if layout.has_infinity:
        values = select(magnitude.equals(layout.max_code + 1), math.inf, values)
    if layout.has_nan:
        values = select(_is_nan(wide, layout), math.nan, values)
    if layout.signed:
        values = (values.view("u32") | wide >> field_bits << SINGLE.bits - 1).view("f32")
    return values


def _decode_as_half(codes: Lanes, layout: FloatFormat) -> Lanes:
    """Moves the fields into a float16, which takes half as many instructions, and lets the CPU widen that."""
    moved = codes.to("u16") << HALF.bits - layout.bits
    if spare := HALF.exponent_bits - layout.exponent_bits:
        sign = 1 << HALF.bits - 1
        moved = (moved.view("i16") >> spare).view("u16") & (sign | sign - 1 >> spare)
        infinity = HALF.max_code + 1
        if layout.has_infinity:
            top = layout.max_code + 1 << HALF.mantissa_bits - layout.mantissa_bits
            moved = select((moved & top).equals(top), moved | infinity, moved)
        elif layout.has_nan:
            moved = select(_is_nan(codes, layout), moved | infinity | 1 << HALF.mantissa_bits - 1, moved)
    return moved.view("f16").to("f32") * 2.0 ** (HALF.bias - layout.bias)


def _is_nan(codes: Lanes, layout: FloatFormat) -> Lanes:
    if layout.specials is Specials.NAN_AT_NEGATIVE_ZERO:
        return codes.equals(1 << layout.bits - 1)
    return codes & (1 << layout.bits - layout.signed) - 1 > layout.max_code + layout.has_infinity


def as_double(values: Lanes, dtype: DType) -> tuple[Lanes, Lanes | None]:
    """Decoded values as float64 and, for 64-bit integers, exactly what that rounding lost."""
    rounded = values.to("f64")
    if values.kind == "f" or dtype.bits <= DOUBLE.mantissa_bits:
        return rounded, None
    low = values & (1 << values.bits - DOUBLE.mantissa_bits) - 1
    return rounded, ((values - low).to("f64") - rounded) + low.to("i32").to("f64")
