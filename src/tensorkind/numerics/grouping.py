"""Which elements of a tensor share a scale: all of them, a slice along an axis, or a block along it."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorkind.errors import InputError
from tensorkind.numerics.arrays import Array

_SHORT_RUN = 16  # elements that share a scale; below this, vectors would be mostly empty
_LONG_ROW = 512


class Grid(NamedTuple):
    """How a kernel finds parameters. In C order the tensor is slabs of `rows` rows of `row` elements.

    Column c of row r in slab s uses parameter (s * slab_stride + r // block) * ceil(row / run) + c // run.
    """

    row: Any
    run: Any
    rows: Any = 1
    block: Any = 1
    slab_stride: Any = 0


class Walk(NamedTuple):
    """What is fixed in a kernel's code."""

    per_lane: bool  # neighbouring elements have different parameters
    long: bool  # runs take many steps

    @property
    def width(self) -> int:
        return 4 * _SHORT_RUN if self.long else _SHORT_RUN


@dataclass(frozen=True)
class Grouping:
    axis: int | None
    block: int | None
    shape: tuple[int, ...]  # of the scales
    grid: Grid
    # Kernels see each parameter `repeats` times in a row, and all of that `copies` times.
    repeats: int = 1
    copies: int = 1

    @cached_property
    def walk(self) -> Walk:
        per_lane = self.grid.run == 1
        long = self.axis is None or (self.grid.row if per_lane else self.grid.run) >= _LONG_ROW // 2
        return Walk(per_lane, long)

    def expand(self, parameters: Array) -> Array:
        if self.repeats == self.copies == 1:
            return parameters
        return np.tile(np.repeat(parameters, self.repeats), self.copies)

    def fold(self, expanded: Array, combine: np.ufunc) -> Array:
        """The opposite of `expand`, also for several expanded arrays that are stacked."""
        grouped = expanded.reshape(-1, math.prod(self.shape), self.repeats)
        folded: Array = combine.reduce(grouped, axis=(0, 2))
        return folded.reshape(self.shape)


WHOLE_TENSOR = Grouping(None, None, (), Grid(1 << 62, 1 << 62))


@lru_cache(maxsize=1024)
def find_grouping(shape: tuple[int, ...], axis: int | None, block: int | None) -> Grouping:
    """Blocks lie along the last axis unless `axis` is given."""
    if axis is None and block is None:
        return WHOLE_TENSOR
    axis = -1 if axis is None else axis
    if not (isinstance(axis, int | np.integer) and -len(shape) <= axis < len(shape)):
        raise InputError(f"axis is {axis!r}; expected one of the {len(shape)} axes of shape {shape}.")
    axis = int(axis) % len(shape)
    length, inner = shape[axis], math.prod(shape[axis + 1 :])
    if block is None:
        if inner >= _SHORT_RUN:
            return Grouping(axis, None, (length,), Grid(inner, inner, length))
        copies = max(1, min(math.prod(shape[:axis]), _LONG_ROW // max(1, length * inner)))
        return Grouping(axis, None, (length,), Grid(length * inner * copies, 1), inner, copies)
    if not (isinstance(block, int | np.integer) and block > 0):
        raise InputError(f"block is {block!r}; expected a whole number from 1.")
    block = int(block)
    blocks = -(-length // block)
    grid = Grid(length, block, slab_stride=1) if inner == 1 else Grid(inner, 1, length, block, blocks)
    return Grouping(axis, block, (*shape[:axis], blocks, *shape[axis + 1 :]), grid)
