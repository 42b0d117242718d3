"""The bit layout of a floating type, and the limits that follow from it."""

import math
from dataclasses import dataclass
from enum import StrEnum


class Specials(StrEnum):
    """Which bit patterns of a float format are not numbers."""

    IEEE = "ieee"  # the top exponent holds infinities and NaNs
    NAN_AT_TOP = "fn"  # only the all-ones magnitude is NaN
    NAN_AT_NEGATIVE_ZERO = "fnuz"
    NONE = "finite"


@dataclass(frozen=True)
class FloatFormat:
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials = Specials.IEEE
    signed: bool = True

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def has_infinity(self) -> bool:
        return self.specials is Specials.IEEE

    @property
    def has_nan(self) -> bool:
        return self.specials is not Specials.NONE

    @property
    def has_zero(self) -> bool:
        """A format without a mantissa has no subnormals, and zero is a subnormal."""
        return self.mantissa_bits > 0

    @property
    def has_negative_zero(self) -> bool:
        return self.signed and self.specials is not Specials.NAN_AT_NEGATIVE_ZERO

    @property
    def max_code(self) -> int:
        """The bit pattern of the largest finite value."""
        reserved = {Specials.IEEE: 1 << self.mantissa_bits, Specials.NAN_AT_TOP: 1}.get(self.specials, 0)
        return (1 << self.exponent_bits + self.mantissa_bits) - 1 - reserved

    @property
    def max_exponent(self) -> int:
        return (self.max_code >> self.mantissa_bits) - self.bias

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value."""
        return self.has_zero - self.bias

    @property
    def max(self) -> float:
        steps = 1 << self.mantissa_bits
        return math.ldexp(1 + self.max_code % steps / steps, self.max_exponent)

    @property
    def min(self) -> float:
        if self.signed:
            return -self.max
        return 0.0 if self.has_zero else self.smallest_normal

    @property
    def eps(self) -> float:
        return math.ldexp(1, -self.mantissa_bits)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, self.min_exponent)

    @property
    def smallest_positive(self) -> float:
        return math.ldexp(1, self.min_exponent - self.mantissa_bits)

    def fits_in(self, other: FloatFormat) -> bool:
        return (
            self.mantissa_bits <= other.mantissa_bits
            and other.min <= self.min
            and self.max <= other.max
            and self.smallest_positive >= other.smallest_positive
            and self.has_infinity <= other.has_infinity
            and self.has_nan <= other.has_nan
            and self.has_negative_zero <= other.has_negative_zero
        )
