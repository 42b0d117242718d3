"""Every rounding mode, for bits that are shifted out and for fractions."""

from dataclasses import dataclass

from tensorkind.numerics.kernels.lanes import Lanes, Operand, select
from tensorkind.numerics.kernels.program import lane_numbers


def noise(seed: Lanes, index: Lanes, width: int) -> Lanes:
    """32 random bits for each element from `index` on. They depend on seed and position alone, not on the thread."""
    position = lane_numbers(index, width).to("u32") + index.to("u32")
    mixed = position * 0x9E3779B1 + seed.to("u32")
    mixed = (mixed ^ mixed >> 16) * 0x85EBCA6B
    mixed = (mixed ^ mixed >> 13 ^ (seed >> 32).to("u32") + (index >> 32).to("u32")) * 0xC2B2AE35
    return mixed ^ mixed >> 16


@dataclass(frozen=True)
class Rounder:
    mode: str = "nearest_even"
    noise: Lanes | None = None  # for the stochastic mode

    def shift(self, magnitude: Lanes, places: Operand, negative: Lanes) -> Lanes:
        """magnitude / 2^places, rounded as befits the sign. The sum of both must fit the lanes."""
        return (magnitude + self.increment(magnitude, places, negative)) >> places

    def increment(self, magnitude: Lanes, places: Operand, negative: Lanes) -> Lanes:
        """What to add so that dropping `places` bits rounds."""
        unit = magnitude.like(1) << places
        below_unit = unit - 1
        match self.mode:
            case "nearest_even":
                odd = magnitude >> places & 1
                increment = (below_unit >> 1) + odd if isinstance(places, int) else below_unit + odd >> 1
            case "nearest_away":
                increment = unit >> 1
            case "toward_zero":
                increment = unit.like(0)
            case "up":
                increment = select(negative, 0, below_unit)
            case "down":
                increment = select(negative, below_unit, 0)
            case _:
                assert self.noise is not None
                leading = self.noise.to(unit.element) << unit.bits - 32
                increment = leading >> 1 >> unit.like(unit.bits - 1) - places
        return increment

    def shrinks(self, negative: Lanes) -> Lanes | None:
        """Where a directed mode rounds toward zero, and so never overflows; None for the other modes."""
        return {"toward_zero": negative.like(1), "up": negative, "down": ~negative}.get(self.mode)

    def whole(self, values: Lanes) -> Lanes:
        """Floats rounded to whole numbers."""
        if self.noise is None:
            names = {"nearest_even": "rint", "nearest_away": "round", "toward_zero": "trunc", "up": "ceil"}
            return values.apply(names.get(self.mode, "floor"))
        magnitude = abs(values)
        floor = magnitude.apply("floor")
        threshold = (self.noise >> 8).to("i32").to(values.element) * 2.0**-24
        return select(magnitude - floor > threshold, floor + 1, floor).apply("copysign", values)
