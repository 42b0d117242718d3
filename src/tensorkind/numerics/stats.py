"""Summarises a tensor in one pass."""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from tensorkind.dtypes import DType, Kind
from tensorkind.numerics.arrays import ArrayLike, as_array, as_parts, numeric_type, part_type
from tensorkind.numerics.tiles import memory_order, run_tiles


@dataclass(frozen=True)
class Stats:
    """`min`, `max`, `mean` and `std` cover the finite values, and are NaN if there are none."""

    count: int = 0  # of all values
    min: int | float = math.nan  # exact for integers
    max: int | float = math.nan
    mean: float = math.nan
    std: float = math.nan  # the sample deviation; 0 for one value
    nans: int = 0
    infinities: int = 0
    zeros: int = 0

    @property
    def finite(self) -> int:
        return self.count - self.nans - self.infinities

    def merge(self, other: Stats) -> Stats:
        """The statistics of both tensors together."""
        if not self.count:
            return other
        known = self if self.finite else other
        low, high, mean, std = known.min, known.max, known.mean, known.std
        if self.finite and other.finite:
            total = self.finite + other.finite
            low, high = min(self.min, other.min), max(self.max, other.max)
            half_gap = other.mean / 2 - self.mean / 2  # the whole gap could overflow
            shift = half_gap * (other.finite / total)
            mean = self.mean + shift + shift
            std = math.hypot(
                *(each.std * math.sqrt((each.finite - 1) / (total - 1)) for each in (self, other)),
                half_gap * math.sqrt(4 * self.finite * other.finite / (total * (total - 1))),
            )
        counts = (self.nans + other.nans, self.infinities + other.infinities, self.zeros + other.zeros)
        return Stats(self.count + other.count, low, high, mean, std, *counts)


def stats(x: ArrayLike) -> Stats:
    """Limits, mean, deviation and counts of special values. Lanes and complex parts each count as a value."""
    array = as_array(x)
    dtype = numeric_type(array.dtype, "summarise")
    if not array.size:
        return Stats()
    if dtype.is_vector or dtype.kind is Kind.COMPLEX:
        array = as_parts(array)
    if not array.flags.c_contiguous:
        array = array.transpose(memory_order(array))
    tiles: list[Stats] = run_tiles(partial(_tile_stats, part_type(dtype)), (array,))
    return reduce(Stats.merge, tiles)


def _tile_stats(dtype: DType, tile: tuple[Any, ...], scale: float = 1.0) -> Stats:
    from tensorkind.numerics.kernels.stats import stats_kernel

    count, nans, infinities, zeros, low, high, centre, total, squares = stats_kernel(dtype)((*tile, scale))
    finite = count - nans - infinities
    if not finite:
        return Stats(count, nans=nans, infinities=infinities)
    if scale == 1 and low != high and not 2.0**-400 < high - low < 2.0**400:  # only float64 squares leave its range
        return _tile_stats(dtype, tile, 2.0**-600 if high - low > 1 else 2.0**600)
    variance = max(0.0, squares - total * total / finite) / max(1, finite - 1)
    mean = (centre * scale + total / finite) / scale
    return Stats(count, low, high, mean, math.sqrt(variance) / scale, nans, infinities, zeros)
