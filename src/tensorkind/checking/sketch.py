"""What is kept of a large inner tensor: enough to pair it, in whichever order the other side holds its axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from tensorkind.checking.pairing.layouts import Axes, Shape, channel_moves, reordered
from tensorkind.numerics.arrays import Array

SKETCH_SIZE = 2048  # gives an SNR to a fifth of a decibel
_MOST_ORDERS = 6


@dataclass(frozen=True)
class Sketch:
    shape: Shape
    dtype: np.dtype[np.generic]
    samples: Mapping[Shape, Array]  # by the order of the axes that are longer than 1
    infinities: int  # positive ones; counted only in the narrow floats that may overflow

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Of the whole tensor."""
        return self.size * self.dtype.itemsize


Glimpse = Mapping[str, Array | Sketch]
Glimpses = Sequence[tuple[Glimpse, Glimpse]]  # both sides' tensors, for a few samples


def sketch_of(values: Array) -> Array | Sketch:
    """Small tensors stay whole."""
    if values.size <= SKETCH_SIZE * _MOST_ORDERS or values.dtype.kind in "OUST":
        return values
    long = _long_axes(values.shape, None)
    # Of four axes the first is a batch, which stays where it is.
    fixed, free = (long[:1], long[1:]) if len(long) == 4 else ((), long)
    orders = [(*fixed, *order) for order in permutations(free)] if len(free) <= 3 else [long]
    orders += [_long_axes(values.shape, axes) for axes in channel_moves(values.ndim)]
    units = [axis for axis in range(values.ndim) if axis not in long]
    samples = {order: values.take(_positions(values.shape, (*units, *order))) for order in dict.fromkeys(orders)}
    is_narrow = values.itemsize < 4 and values.dtype.kind not in "iub"
    return Sketch(values.shape, values.dtype, samples, infinities_in(values) if is_narrow else 0)


def sampled(values: Array | Sketch, axes: Axes = None, count: int = SKETCH_SIZE) -> Array | None:
    """Values from places that depend on the size alone, once the axes are reordered. None if those were not kept."""
    if not isinstance(values, Sketch):
        return values.take(_positions(values.shape, axes, count))
    found = values.samples.get(_long_axes(values.shape, axes))
    return found if found is None else found[:count]


def kept_of(values: Array | Sketch) -> Array:
    return next(iter(values.samples.values())) if isinstance(values, Sketch) else values


def infinities_in(values: Array | Sketch) -> int:
    return values.infinities if isinstance(values, Sketch) else int(np.count_nonzero(values == math.inf))


def _long_axes(shape: Shape, axes: Axes) -> Shape:
    return tuple(axis for axis in axes or range(len(shape)) if shape[axis] != 1)


@lru_cache(maxsize=1024)
def _positions(shape: Shape, axes: Axes, count: int = SKETCH_SIZE) -> NDArray[np.intp]:
    size = math.prod(shape)
    flat = np.arange(size) if size <= count else np.random.default_rng(size).integers(size, size=SKETCH_SIZE)[:count]
    if axes is None:
        return flat
    coordinates = np.unravel_index(flat, reordered(shape, axes))
    return np.asarray(np.ravel_multi_index(tuple(coordinates[place] for place in np.argsort(axes)), shape))
