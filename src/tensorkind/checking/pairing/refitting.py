"""Carries pairs over from the usual inputs to others, on which equal values and sizes of 1 would mislead pairing."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorkind.checking.pairing.layouts import Shape, reordered, squeezed
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.pairing.structure import Structures


def refitted(pair: Pair, ours: Shape, theirs: Shape) -> Pair:
    """As at the usual sizes, axes of size 1 may come and go. If the shapes no longer correspond, it does not fit."""
    is_laid_out = pair.axes is None or len(pair.axes) == len(ours)
    is_same = is_laid_out and squeezed(reordered(ours, pair.axes)) == squeezed(theirs)
    if is_same or (is_laid_out and pair.reshape and math.prod(ours) == math.prod(theirs)):
        return Pair.between(*pair.ends, pair.axes, (ours, theirs))
    return replace(pair, reshape=None)


def carried_over(
    pairs: Sequence[Pair], earlier: Structures, now: Structures, given: Sequence[Pair]
) -> list[Pair] | None:
    """`given` and the inner pairs that still fit; None if a side has been traced into other operators."""
    if any(a.graph.operators != b.graph.operators for a, b in zip(earlier, now, strict=True)):
        return None
    found, taken = list(given), {pair.names for pair in given}
    for pair in (pair for pair in pairs if pair.names not in taken):
        if all(name in structure.observed for structure, name in zip(now, pair.names, strict=True)):
            ours, theirs = (structure.example[name].shape for structure, name in zip(now, pair.names, strict=True))
            found += [fitted] if (fitted := refitted(pair, ours, theirs)).fits(ours, theirs) else []
    return found
