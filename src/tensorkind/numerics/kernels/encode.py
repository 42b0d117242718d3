"""Rounds float and integer lanes to the codes of any numeric type, in one step."""

import math
from dataclasses import dataclass, field

from tensorkind.dtypes import DType, FloatFormat, Kind, Specials
from tensorkind.numerics.kernels.decode import DOUBLE, HALF, NATIVE, SINGLE, format_of, stored_as
from tensorkind.numerics.kernels.lanes import Lanes, Operand, either, select
from tensorkind.numerics.kernels.program import Program, Step, Variable
from tensorkind.numerics.kernels.rounding import Rounder


@dataclass
class Encoder:
    """Encodes one vector. `refused` collects the lanes that have no code under these settings."""

    program: Program
    target: DType
    overflow: str
    rounder: Rounder = field(default_factory=Rounder)
    nan_code: int | None = None  # what NaN becomes in a type without one; None refuses it
    zero_point: Lanes | None = None  # added to a float once it is rounded to an integer
    refused: list[Lanes] = field(default_factory=list)

    def encode(self, values: Lanes, source: DType | None = None) -> Lanes:
        """`source` bounds integer values."""
        if self.target.kind is Kind.BOOL:
            codes = self._replace_nan(values.differs(0).to("u8"), values)
        elif values.kind == "f":
            codes = self._float(values) if self.target.is_float else self._whole(values)
        else:
            assert source is not None
            codes = (
                self._float(self._to_precision(values, source)) if self.target.is_float else self._fit(values, source)
            )
        return stored_codes(codes, self.target)

    def report(self, step: Step, offset: Lanes) -> None:
        """Ends the kernel at the first lane that was refused."""
        if self.refused:
            self.program.refuse(step.only(either(self.refused)), step.index + offset)

    def _replace_nan(self, codes: Lanes, values: Lanes) -> Lanes:
        if values.kind != "f":
            return codes
        if self.nan_code is None:
            self.refused.append(values.is_nan())
            return codes
        return select(values.is_nan(), self.nan_code, codes)

    def _where_nan(self, values: Lanes, replacement: Operand, codes: Lanes) -> Lanes:
        result = Variable(codes)
        with self.program.when(values.may_have_nan(self.program.width), rare=True):
            result.value = select(values.is_nan(), replacement, codes)
        return result.value

    def _fit(self, values: Lanes, source: DType) -> Lanes:
        """Integer to integer."""
        if self.overflow == "wrap":
            return self._wrap(values)
        fitted = values.at_least(self.target.min) if source.min < self.target.min else values
        fitted = fitted.at_most(self.target.max) if source.max > self.target.max else fitted
        if self.overflow == "error":
            self.refused.append(fitted.differs(values))
        return fitted

    def _wrap(self, values: Lanes) -> Lanes:
        if not 32 < self.target.bits < 64:
            return values
        spare = 64 - self.target.bits  # int48 lies sign-extended in an int64
        return values.to("i64") << spare >> spare

    def _whole(self, values: Lanes) -> Lanes:
        """Float to integer."""
        target = self.target
        if self.rounder.mode == "nearest_even" and self.overflow == "saturate" and target.bits <= 16:
            return self._small_whole(values)
        whole = self.rounder.whole(values)
        if self.zero_point is not None:
            whole = whole.to(self.zero_point.element) + self.zero_point
        if self.overflow == "wrap":
            self.refused.append(abs(whole).equals(math.inf))
            residue = whole - (whole * 2.0**-64).apply("trunc") * 2.0**64
            magnitude = abs(residue).at_least(0).to("u64")
            return self._replace_nan(self._wrap(select(residue < 0, -magnitude, magnitude)), values)
        if self.overflow == "error":
            self.refused.append((whole < target.min) | (whole >= target.max + 1))
        element = "i32" if target.bits < 32 else f"{'i' if target.kind is Kind.INT else 'u'}{target.storage.bits}"
        whole = whole.at_least(target.min)
        if target.bits <= NATIVE[whole.element].mantissa_bits:
            codes = whole.at_most(target.max).to(element)
        else:  # the maximum itself is no float
            codes = select(whole >= target.max + 1, target.max, whole.to(element))
        return self._replace_nan(codes, values)

    def _small_whole(self, values: Lanes) -> Lanes:
        """The usual case of `_whole`, in fewer instructions."""
        offset = values.like(0) if self.zero_point is None else self.zero_point.to(values.element)
        low, high = (offset.like(limit) - offset for limit in (self.target.min, self.target.max))
        total = values.at_least(low).at_most(high) + whole_number_magic(values) + offset
        return self._replace_nan(total.view(f"u{values.bits}"), values)

    def _to_precision(self, values: Lanes, source: DType) -> Lanes:
        """Integers as floats that round to the target as the integers themselves would."""
        layout = format_of(self.target)
        element = "f64" if layout == DOUBLE else "f32"
        carrier = NATIVE[element]
        if source.bits <= carrier.mantissa_bits or (layout == carrier and self.rounder.mode == "nearest_even"):
            return values.to(element)
        negative = values < 0
        magnitude = abs(values).view(f"u{values.bits}")
        spare = magnitude.like(values.bits - carrier.mantissa_bits - 1)
        places = spare - magnitude.leading_zeros().at_most(spare)
        if layout == carrier:
            top = magnitude & 1 << values.bits - 1  # set aside, so that rounding cannot carry out of the lanes
            steps = self.rounder.shift(magnitude ^ top, places, negative) + (top >> places)
        else:  # an odd last bit stands for all that was dropped, which makes the second rounding right
            steps = magnitude >> places
            steps |= (steps << places).differs(magnitude).to(steps.element)
        power = (places.to(f"u{carrier.bits}") + carrier.bias << carrier.mantissa_bits).view(element)
        rounded = steps.to(f"i{carrier.bits}").to(element) * power
        return select(negative, -rounded, rounded)

    def _float(self, values: Lanes) -> Lanes:
        """Float to float."""
        layout, source = format_of(self.target), NATIVE[values.element]
        if layout in NATIVE.values() and source.fits_in(layout):
            widened = values.to(f"f{layout.bits}")
            if self.overflow == "saturate":
                widened = select(values.is_nan(), widened, widened.at_least(layout.min).at_most(layout.max))
            return widened.view(f"u{layout.bits}")
        if self.rounder.mode == "nearest_even" and layout.signed:
            if source == DOUBLE and layout.bits <= 16 and self.overflow in ("infinity", "saturate"):
                return self._float(self._as_odd_single(values))
            if self.overflow in ("infinity", "error") and (codes := self._nearest_even(values, layout)) is not None:
                return codes if self.overflow == "infinity" else self._refuse_overflow(values, codes, layout)

        bits = values.view(f"u{values.bits}")
        negative = bits.view(f"i{values.bits}") < 0
        if not layout.signed and self.overflow == "saturate":
            codes = self._bounded(values.at_least(layout.min), negative, layout)
            return self._where_nan(values, _nan_code(layout), codes)
        codes = self._bounded(abs(values), negative, layout)
        nan = _nan_code(layout)
        if layout.has_nan and layout.has_negative_zero:
            codes = self._where_nan(values, nan, codes)
        if layout.signed:
            sign = self._sign_on_top(bits, codes.element) >> codes.bits - layout.bits & 1 << layout.bits - 1
            codes = codes | sign if layout.has_negative_zero else select(codes.equals(0), 0, codes | sign)
        else:
            below = values < 0 if layout.has_zero else values <= 0
            codes = select(below, nan, codes)
            if self.overflow == "error":
                self.refused.append(below)
        if not layout.has_nan:
            if self.nan_code is not None:  # ml_dtypes gives the zero of the opposite sign
                return self._where_nan(values, sign ^ self.nan_code, codes)
            return self._replace_nan(codes, values)
        return codes if layout.has_negative_zero else self._where_nan(values, nan, codes)

    def _nearest_even(self, values: Lanes, layout: FloatFormat) -> Lanes | None:
        """The codes, overflowing to infinity, of the formats that have a short way there."""
        source = NATIVE[values.element]
        if layout == SINGLE or (layout == HALF and source == SINGLE and self.program.converts_half):
            return values.to(f"f{layout.bits}").view(f"u{layout.bits}")
        if layout.exponent_bits != source.exponent_bits:
            return None
        # Infinity and the sign are in place already, so bfloat16 is the rounded top half.
        bits = values.view(f"u{values.bits}")
        rounded = bits + self.rounder.increment(bits, source.bits - layout.bits, values < 0)
        return self._where_nan(values, bits | 1 << source.mantissa_bits - 1, rounded).top(stored_as(self.target))

    def _refuse_overflow(self, values: Lanes, codes: Lanes, layout: FloatFormat) -> Lanes:
        """For the codes of `_nearest_even`. NaN gets the one code that it has under every other rule."""
        sign = 1 << layout.bits - 1
        special = codes & sign - 1 > layout.max_code
        result, overflowed = Variable(codes), Variable(special.like(0))
        with self.program.when(special.any(), rare=True):
            overflowed.value = special & values.is_finite()
            result.value = select(values.is_nan(), codes & sign | _nan_code(layout), codes)
        self.refused.append(overflowed.value)
        return result.value

    def _as_odd_single(self, values: Lanes) -> Lanes:
        """Float32 that rounds to 16 bits as this float64 does: an odd last bit stands for all that was dropped."""
        # So few bits are exact even among float32's subnormals, as far down as bfloat16 reaches.
        dropped = (1 << DOUBLE.mantissa_bits - HALF.mantissa_bits - 2) - 1
        bits = values.view("u64")
        single = ((bits | (bits & dropped) + dropped) & ~bits.like(dropped)).view("f64").to("f32")
        plain_nan = single.view("u32") & 1 << SINGLE.bits - 1 | _nan_code(SINGLE)
        return self._where_nan(single, plain_nan.view("f32"), single)

    def _sign_on_top(self, bits: Lanes, element: str) -> Lanes:
        """Narrower lanes whose top bit is the sign."""
        if self.program.width > 8 or element != "u8":
            return bits.top(element)
        # Only AVX-512 picks bytes from several registers at once; the others narrow them best with saturation.
        return self.program.saturated_bytes(bits.top("i32")).to(element)

    def _bounded(self, magnitude: Lanes, negative: Lanes, layout: FloatFormat) -> Lanes:
        """The codes of magnitudes, with overflow dealt with. NaN gives any code."""
        stored = stored_as(self.target)  # narrow lanes make all that follows cheap
        if self.overflow == "saturate":
            return self._round(magnitude.at_most(layout.max), negative, layout).to(stored)
        beyond = layout.max_code + 1
        ceiling = layout.max + math.ldexp(layout.eps, layout.max_exponent)
        ceiling = ceiling if ceiling < NATIVE[magnitude.element].max else math.inf
        codes = self._round(magnitude.at_most(ceiling), negative, layout).to(stored)
        infinite = magnitude.equals(math.inf)
        overflowed = codes.equals(beyond) & ~infinite if layout.has_infinity else codes.equals(beyond)
        if self.overflow == "error":
            self.refused.append(overflowed & ~magnitude.is_nan())
            return codes
        if self.overflow == "nan" and layout.has_infinity:
            codes = select(overflowed, _nan_code(layout), codes)
        # Otherwise the code after the largest value is the infinity or the NaN that is wanted.
        shrinks = self.rounder.shrinks(negative)
        return codes if shrinks is None else select(overflowed & shrinks & ~infinite, layout.max_code, codes)

    def _round(self, magnitude: Lanes, negative: Lanes, layout: FloatFormat) -> Lanes:
        source = NATIVE[magnitude.element]
        bits = magnitude.view(f"u{magnitude.bits}")
        places = source.mantissa_bits - layout.mantissa_bits
        one = 1 << source.mantissa_bits  # one step of the source's exponent field
        lowest = layout.min_exponent + source.bias  # that field at the target's smallest normal value

        if not layout.has_zero:
            if lowest == 0:  # the smallest value is subnormal in the source
                bits = bits.at_least(one // 2)
                return self.rounder.shift(bits.at_most(bits * 2 - one), places, negative)
            return self.rounder.shift(bits.at_least(lowest * one) - lowest * one, places, negative)

        if (
            self.rounder.mode == "nearest_even"
            and layout.bits <= 16
            and layout.max_exponent + places < source.max_exponent
        ):
            # Adding a power of two whose last place is the target's step makes the CPU round, subnormals included.
            # Its low bits carry the target's exponent field, so the sum's low bits are the code, from another origin.
            field = (bits >> source.mantissa_bits).at_least(lowest)
            magic = (field * (one + (1 << layout.mantissa_bits))).view(magnitude.element)
            total = magic.multiply_add(2.0**places, magnitude)  # the product is exact, fused or not
            origin = (lowest << layout.mantissa_bits) % (1 << self.target.storage.bits)
            return self.program.low_bits(total.view(bits.element), stored_as(self.target)) - origin

        exponent = (bits >> source.mantissa_bits).at_least(1).at_most(lowest)
        fixed_point = bits - (exponent - 1) * one
        wanted = bits.like(places + lowest) - exponent
        possible = wanted.at_most(bits.bits - 1)
        if self.rounder.noise is not None:  # only here does it matter how far below the smallest step a value is
            fixed_point = fixed_point >> (wanted - possible).at_most(bits.bits - 1)
        return self.rounder.shift(fixed_point, possible, negative)


def stored_codes(codes: Lanes, target: DType) -> Lanes:
    """The low bits of each lane, as an array of the type holds them."""
    codes = codes.to(stored_as(target))
    return codes & (1 << target.bits) - 1 if target.is_integer and target.bits < 8 else codes


def whole_number_magic(values: Lanes) -> Lanes:
    """Adding this rounds a float to a whole number, which the sum keeps in its low bits."""
    return values.like(1.5 / NATIVE[values.element].eps)


def _nan_code(layout: FloatFormat) -> int:
    quiet = 1 << layout.mantissa_bits - 1 if layout.specials is Specials.IEEE else 0
    return layout.max_code + 1 | quiet
