"""The orders of axes that can turn one side's shape into the other's."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import permutations

Shape = tuple[int, ...]
# The order in which the candidate holds the reference's axes; None if it is the same.
Axes = tuple[int, ...] | None
_MOST_AXES_PERMUTED = 5  # 120 orders; only the usual moves of the channels are tried beyond


def reordered(shape: Shape, axes: Axes) -> Shape:
    return shape if axes is None else tuple(shape[axis] for axis in axes)


def squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def channel_moves(rank: int) -> list[tuple[int, ...]]:
    """Channels first to channels last, and back."""
    return list(dict.fromkeys([(0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))])) if rank >= 3 else []


def interface_layouts(reference: Shape, candidate: Shape) -> tuple[Axes, ...]:
    """For inputs and outputs, where a reshape in the place of a transpose is a fault and not a layout."""
    found = layouts(reference, candidate, any_order=False)
    return tuple(axes for axes in found if squeezed(reordered(reference, axes)) == squeezed(candidate)) or found


@lru_cache(maxsize=4096)
def layouts(reference: Shape, candidate: Shape, *, any_order: bool) -> tuple[Axes, ...]:
    """The axis orders that could turn one shape into the other, likeliest first, no two with the same effect.

    Equal shapes are taken as they are, or with their channels moved, unless `any_order` is set.
    """
    if math.prod(reference) != math.prod(candidate):
        return ()
    rank, target = len(reference), squeezed(candidate)
    usual: list[Axes] = [None, *channel_moves(rank)]
    long_axes = [axis for axis in range(rank) if reference[axis] != 1]
    others: list[Axes] = []
    if len(long_axes) <= _MOST_AXES_PERMUTED and (any_order or squeezed(reference) != target):
        unit_axes = [axis for axis in range(rank) if reference[axis] == 1]
        others = [(*unit_axes, *order) for order in permutations(long_axes)]
    fitting = [axes for axes in (*usual, *others) if squeezed(reordered(reference, axes)) == target]
    fitting.sort(key=lambda axes: reordered(reference, axes) != candidate)
    distinct: dict[Shape, Axes] = {}
    for axes in (*fitting, *([] if squeezed(reference) == target else [None] if fitting else usual)):
        distinct.setdefault(tuple(a for a in axes or range(rank) if reference[a] != 1), axes)
    return tuple(distinct.values())
