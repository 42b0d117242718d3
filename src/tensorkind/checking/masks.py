"""Attention masks put values far below all others into a tensor, where they would drown any error."""

import numpy as np

from tensorkind.numerics.arrays import Array

_MILDEST = 9e3  # the mildest mask in use is -10,000, to which a score is added
_EXTREME = 1e8  # masks from -1e9 down are all the same to a softmax, and converters trade one for another
_GAP = 30  # a mask lies this many times farther out than any real value; a distribution's tail has no such gap
_SAME_LEVEL = 2**-8  # what rounding to 8 bits does to a mask


def masked(expected: Array, actual: Array) -> Array | None:
    """Where both hold a mask; None if nowhere."""
    if expected.dtype.kind != "f" or actual.dtype.kind != "f" or not expected.size:
        return None
    if expected.min() > -_MILDEST and expected.max() < _EXTREME**3:  # a minimum is masked by the type's largest value
        return None
    far = (expected < -_MILDEST) | (expected > _EXTREME**3)
    rest = np.abs(expected[~far & np.isfinite(expected)])
    if not (far.any() and rest.size) or np.abs(expected[far]).min() / _GAP < rest.max():
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        is_level = np.abs(actual - expected) <= _SAME_LEVEL * np.abs(expected)
        is_extreme = np.maximum(np.abs(actual), np.abs(expected)) > _EXTREME
        return np.asarray(far & (actual * np.sign(expected) > _MILDEST) & (is_level | is_extreme))


def lone_masks(side: Array, other: Array) -> int:
    """How many values one side masks where the other holds an ordinary number."""
    where = masked(side, side)
    return 0 if where is None else int(np.count_nonzero(where & (np.abs(other) < _MILDEST)))


def without_masks(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Both, with minus infinity for the masks that they share: comparisons and statistics leave that out."""
    where = masked(expected, actual)
    if where is None:
        return actual, expected
    return np.where(where, actual.dtype.type(-np.inf), actual), np.where(where, expected.dtype.type(-np.inf), expected)


def same_extremes(first: Array, second: Array) -> tuple[Array, Array]:
    """Two constants, with 0 where both stand for an infinity: a narrow type holds a mask or an open bound as it can."""
    with np.errstate(invalid="ignore"):
        is_far = (np.minimum(np.abs(first), np.abs(second)) > _MILDEST) & (np.sign(first) == np.sign(second))
        where = is_far & (np.maximum(np.abs(first), np.abs(second)) > _EXTREME)
    return (np.where(where, 0, first), np.where(where, 0, second)) if where.any() else (first, second)
