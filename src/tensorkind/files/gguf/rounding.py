"""What rounding to each of ggml's block formats can do to a tensor, whichever quantiser chose the scales.

A quantiser that searches for its scales, above all with an importance matrix, gives no useful bound on one value's
error. But rounding never puts two values that share a scale in the opposite order, and that shows changes far below
one step. What keeps the order, such as a wrong scale, shows in the size of the error.
"""

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkind.numerics.arrays import Array

# A scale is a float16, which is good to the first near zero, and elsewhere to the second share of itself.
_SCALE_UNDERFLOW, _SCALE_ROUNDING = 2.0**-25, 2.0**-11
# Of a block's peak: the scale's own rounding, and a passage through bfloat16 on the way to the quantiser.
_ON_THE_WAY = _SCALE_ROUNDING + 2.0**-8
# Even rounding errs by step / sqrt(12). A search for scales trades some of that for the values that matter more.
_SEARCH_MARGIN = 1.5
# It may give up a few large values of a row altogether, and more where levels are scarce: 2 at four bits. That is
# over twice what ggml's quantisers did to language models' weights under their importance matrices.
_GIVEN_UP_PER_STEP, _MOST_GIVEN_UP = 16, 4
# Such a trade also shrinks a tensor, by up to this share of its relative error. Only lattices grow one as much.
_SHRINKAGE, _GROWTH = 0.35, 0.1
_STANDARD_ERRORS, _LEAST_BLOCKS = 5, 16  # fewer blocks of equal weight give no standard error
# Values spread evenly have a third of their peak's energy. With more, they crowd on few levels and may all err alike.
_CROWDED = 0.42
# What a row on a lattice keeps at least of the original. Unrelated rows of 256 values share 0.06 by chance.
_LEAST_KEPT = 0.15
_MOST_KEPT = 1.5  # a fitted scale shrinks a row, and does not grow it by half
_LISTED_ROWS = 8


class Rounding(NamedTuple):
    """`step` and `bound` are shares of the largest magnitude in a block."""

    step: float  # between levels; where they are uneven, that of even levels with the same error
    floor: float  # the error where a scale underflows
    bound: float = math.inf  # on any one error, where the format prescribes its scale
    ordered: bool = True  # false for lattices, which round several values as one point
    bias: float = 0  # how much a prescribed scale can shrink or grow a tensor

    def after(self, other: Rounding) -> Rounding:
        return Rounding(
            self.step + other.step,
            self.floor + other.floor,
            self.bound + other.bound,
            self.ordered and other.ordered,
            self.bias + other.bias,
        )


def _searched(levels: float, reach: int, *, ordered: bool = True) -> Rounding:
    """`levels` are the steps from -peak to peak, and `reach` is the largest multiple of the float16 scale."""
    return Rounding(2 / levels, reach * _SCALE_UNDERFLOW, ordered=ordered)


_TERNARY = Rounding(1, _SCALE_UNDERFLOW, 1 / 2 + _ON_THE_WAY, bias=0.5)
ROUNDINGS = {
    "Q8_0": Rounding(1 / 127, 127 * _SCALE_UNDERFLOW, 1 / 254 + _ON_THE_WAY),
    "TQ1_0": _TERNARY,
    "TQ2_0": _TERNARY,
    "MXFP4": Rounding(1 / 2, 2.0**-120, 1 / 4 + _ON_THE_WAY, bias=0.1),  # a peak just under 8 is clipped to 6
    "NVFP4": Rounding(1 / 4, 6 * 2.0**-9),  # its scale is a float8
    "Q4_0": _searched(16, 8),
    "Q4_1": _searched(15, 16),
    "Q5_0": _searched(32, 16),
    "Q5_1": _searched(31, 32),
    "Q2_K": _searched(3, 15 * 4),
    "Q3_K": _searched(8, 32 * 4),
    "Q4_K": _searched(15, 63 * 16),
    "Q5_K": _searched(31, 63 * 32),
    "Q6_K": _searched(64, 128 * 32),
    "IQ4_NL": _searched(14, 127),
    "IQ4_XS": _searched(14, 32 * 127),
    "IQ3_S": _searched(7, 31 * 15, ordered=False),
    "IQ3_XXS": _searched(4.5, 8 * 62, ordered=False),
    "IQ2_S": _searched(3.5, 4 * 43, ordered=False),
    "IQ2_XS": _searched(3, 4 * 43, ordered=False),
    "IQ2_XXS": _searched(2.5, 4 * 43, ordered=False),
    "IQ1_M": _searched(2.5, 17, ordered=False),
    "IQ1_S": _searched(2.5, 17, ordered=False),
}


class _Sums(NamedTuple):
    signal: float  # of the expected values squared
    error: float  # of the errors squared
    usual: float  # what that may be
    product: float  # of the errors times the expected values
    peaks: float  # what the signal would be with every value at its block's peak
    # Over the blocks, for the standard error of the gain.
    product_squares: float
    product_signals: float
    signal_squares: float


@dataclass(frozen=True)
class Findings:
    """Of some rows of a tensor. Positions count from the tensor's start."""

    wrong: int  # values in blocks or rows that rounding cannot have made
    too_far: int  # those of them whose error is too large, not merely out of order
    first: int | None
    rows: tuple[int, ...]  # the first few wrong ones
    row_count: int
    sums: _Sums

    def merge(self, later: Findings) -> Findings:
        return Findings(
            self.wrong + later.wrong,
            self.too_far + later.too_far,
            later.first if self.first is None else self.first,
            (self.rows + later.rows)[:_LISTED_ROWS],
            self.row_count + later.row_count,
            _Sums(*map(operator.add, self.sums, later.sums, strict=True)),
        )

    @property
    def gain(self) -> float:
        """The factor that best turns the expected values into these."""
        return 1 + self.sums.product / self.sums.signal if self.sums.signal else 1.0

    @property
    def is_only_scaled(self) -> bool:
        """Whether what the gain leaves of the error is rounding."""
        left = self.sums.error - (self.gain - 1) ** 2 * self.sums.signal
        return left < min(self.sums.usual, self.sums.signal / 2) * self.gain**2

    def has_wrong_gain(self, rounding: Rounding) -> bool:
        """A small factor hides in each row's rounding, but not in the whole tensor's."""
        sums, excess = self.sums, self.gain - 1
        if sums.signal**2 <= _LEAST_BLOCKS * sums.signal_squares:
            return False
        left = max(sums.error / sums.signal - excess**2, 0)
        noise = left / (left + self.gain**2) if left else 0  # as a share of these values, so a factor leaves it alone
        scatter = sums.product_squares - 2 * excess * sums.product_signals + excess**2 * sums.signal_squares
        allowed = _STANDARD_ERRORS * math.sqrt(max(scatter, 0)) / sums.signal + _SCALE_ROUNDING + rounding.bias
        if sums.signal > _CROWDED * sums.peaks:
            allowed += rounding.step
        if excess < 0:  # the best fit to noisy levels is smaller by the share of the noise
            return -excess > allowed + noise + _SHRINKAGE * math.sqrt(noise)
        return excess > allowed + (_GROWTH if rounding.ordered else _SHRINKAGE) * math.sqrt(noise)


def judge(actual: Array, expected: Array, rounding: Rounding, block: int, row: int, start: int) -> Findings:
    """For whole rows of `row` values, in blocks of `block`, that begin at the position `start`."""
    from tensorkind.numerics.kernels.block_errors import block_errors_kernel

    sums, disordered = np.empty((len(actual) // block, 5)), np.zeros(len(actual) // block, bool)
    with np.errstate(all="ignore"):
        sides = (np.require(side, np.float32, ["C", "A"]) for side in (actual, expected))
        block_errors_kernel()((*sides, sums, disordered))
        peak, worst, signal, error, product = sums.T.reshape(5, -1, row // block)
        usual = block * (_SEARCH_MARGIN * rounding.step / math.sqrt(12) * peak + rounding.floor) ** 2
        if rounding.bound < math.inf:
            fits = (worst <= rounding.bound * peak + rounding.floor) & np.isfinite(error)
        else:
            given_up = min(_GIVEN_UP_PER_STEP * rounding.step, _MOST_GIVEN_UP)
            fits = error <= usual + max(given_up, _MOST_GIVEN_UP / 2) * peak**2
            fits &= (error.sum(1) <= usual.sum(1) + given_up * peak.max(1) ** 2)[:, None]
            # Weights of few distinct values may all err alike, but then none by more than a step.
            is_near = worst <= (rounding.step + _ON_THE_WAY) * peak + rounding.floor
            fits |= (is_near & np.isfinite(error)).all(1, keepdims=True)
            kept = 1 + product.sum(1) / signal.sum(1)
            is_unlike = (kept <= 0) | (kept > _MOST_KEPT) if rounding.ordered else kept <= _LEAST_KEPT
            fits &= ~(is_unlike & (signal.sum(1) > 4 * row * rounding.floor**2))[:, None]
        wrong = ~fits | (disordered.reshape(fits.shape) & rounding.ordered)
        parts = (signal, error, usual, product, block * peak**2, product**2, product * signal, signal**2)
        totals = _Sums(*(float(part.sum()) for part in parts))
    rows = np.flatnonzero(wrong.any(1)) + start // row
    first = start + int(wrong.argmax()) * block if len(rows) else None
    counts = (int(np.count_nonzero(mask)) * block for mask in (wrong, ~fits))
    return Findings(next(counts), next(counts), first, tuple(rows[:_LISTED_ROWS].tolist()), len(rows), totals)
