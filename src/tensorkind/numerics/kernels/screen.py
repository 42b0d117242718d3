"""Shows in float32 that a run of pairs sets no record of error, and counts those within the tolerance.

Float32 has twice the lanes of float64 but rounds, so every limit errs towards doubt. The caller measures a doubtful
run in float64, and the results are those of float64 throughout.
"""

from tensorkind.dtypes import FloatFormat
from tensorkind.numerics.kernels.decode import SINGLE
from tensorkind.numerics.kernels.lanes import Lanes, select
from tensorkind.numerics.kernels.program import Program

_MARGIN = 4 * SINGLE.eps  # twice what the roundings of a gap, a factor, a product and a sum can add up to
_LIFT = 2 / SINGLE.eps  # makes the least gap a normal number, so that a limit which underflows decides nothing
_EXACT_BELOW = 0.25  # of relative error; the difference of two floats within a factor of two is exact


def _below(limit: Lanes) -> Lanes:
    """A float32 that is at most this float64, lifted."""
    lifted = (limit * _LIFT).at_most(SINGLE.max)
    nearest = lifted.to("f32")
    rounded_down = (nearest.view("i32") - (nearest.to("f64") > lifted).to("i32")).view("f32")
    return select(lifted < SINGLE.smallest_normal, 0, rounded_down)


def _above(limit: Lanes) -> Lanes:
    """A float32 that is more than this float64, lifted, by the margin."""
    return (limit * (_LIFT * (1 + _MARGIN))).at_least(SINGLE.smallest_normal).to("f32")


def _gap(found: Lanes, wanted: Lanes) -> Lanes:
    return abs(found - wanted) * _LIFT


class Tolerance:
    """Lanes can be surely within it, surely beyond it, or neither."""

    def __init__(self, rtol: Lanes, atol: Lanes) -> None:
        self.atol = atol
        self.is_zero = (rtol + atol).equals(0)  # and then all that is not within it is beyond it
        self._low = [_below(limit * (1 - _MARGIN)) for limit in (rtol, atol)]
        self._high = [_above(limit) for limit in (rtol, atol)]

    def within(self, found: Lanes, wanted: Lanes) -> Lanes:
        return _gap(found, wanted) <= abs(wanted).multiply_add(*self._low)

    def beyond(self, found: Lanes, wanted: Lanes) -> Lanes:
        return _gap(found, wanted) > abs(wanted).multiply_add(*self._high)


class Records:
    """The largest errors so far: absolute, relative, and relative to the power of two that sets the size of an ulp."""

    def __init__(self, program: Program, layout: FloatFormat, absolute: Lanes, relative: Lanes, steps: Lanes) -> None:
        # Rounding noise often equals its record, which is harmless where the gaps are exact.
        share = select(relative < _EXACT_BELOW, relative.like(1), 1 - _MARGIN)
        self._absolute, self._steps = _below(absolute * share), _below(steps * share)
        self._relative = _below(relative * (1 - _MARGIN))
        self._least_power = program.constant(layout.smallest_normal, "f32").view("i32")
        self._largest = program.variable(0, "u32", program.width)  # as bits, in which NaN is the largest
        self._excess = [program.variable(0, "f32", program.width) for _ in range(2)]

    def watch(self, found: Lanes, wanted: Lanes) -> None:
        gap, size = _gap(found, wanted), abs(wanted).view("i32")
        power = (size & SINGLE.max_code + 1).at_least(self._least_power)
        self._largest.value = gap.view("u32").at_least(self._largest.value)
        # Zero has no relative error. One less than its bits is NaN, which the maximum passes over.
        for excess, base, record in zip(self._excess, (size - 1, power), (self._relative, self._steps), strict=True):
            excess.value = base.view("f32").multiply_add(-record, gap).at_least(excess.value)

    def in_doubt(self) -> Lanes:
        """Whether any pair so far may have set a record, or was not finite."""
        excess = self._excess[0].value.at_least(self._excess[1].value)
        return ((self._largest.value > self._absolute.view("u32")) | (excess > 0)).any()
