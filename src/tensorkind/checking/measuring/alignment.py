"""Finds the order of axes, and the axis of a folded gain, under which two terms hold the same numbers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations, product

import numpy as np

from tensorkind.checking.measuring.terms import Term
from tensorkind.models.constants import Use
from tensorkind.numerics.arrays import Array

_SAMPLED = 256
_MOST_AXES = 5
_FIXED_LAYOUTS = ("conv", "depthwiseconv", "fullyconnected", "matmul")  # no attribute transposes their weights
Order = tuple[int, ...]


@dataclass(frozen=True)
class View:
    """A term without its axes of size 1, as it is to be laid beside another."""

    term: Term
    order: Order
    gain: Array  # broadcasts to the values; 1 for anything but weights

    def spread(self, values: Array | float) -> Array:
        """Something that broadcasts to the stored values, in this order."""
        return np.broadcast_to(values, self.term.constant.values.shape).squeeze().transpose(self.order)

    @property
    def values(self) -> Array:
        stored = self.term.constant.values
        return self.spread(stored if (self.gain == 1).all() else stored * self.gain)

    @property
    def step(self) -> Array:
        return self.spread(self.term.constant.step * np.abs(self.gain))

    def sample(self, places: Array) -> Array:
        stored = self.spread(self.term.constant.values)
        index = np.unravel_index(places, stored.shape) if stored.ndim else ()
        return np.asarray(stored[index] * self.spread(self.gain)[index], np.float64)

    def stored_for(self, wanted: Array) -> Array:
        """What the term's carrier has to hold for `values` to be these."""
        term, carrier = self.term, self.term.carrier
        assert carrier
        shape = term.constant.values.shape
        laid_back = wanted.reshape(self.spread(0).shape).transpose(np.argsort(self.order)).reshape(shape)
        if carrier is term.constant and (self.gain == 1).all():
            return laid_back if np.all(carrier.factor == 1) else laid_back / carrier.factor
        gain = self.gain if carrier is term.constant else term.gain
        with np.errstate(all="ignore"):
            change = np.where(gain != 0, (laid_back - term.constant.values * self.gain) / gain, 0)
        return np.asarray((carrier.values + change.reshape(carrier.values.shape)) / carrier.factor)


def _gains(term: Term) -> list[Array]:
    shape = term.constant.values.shape
    if term.constant.use is not Use.WEIGHTS:
        return [np.ones((), np.float32)]
    if term.gain.size == 1:
        return [term.gain.reshape(())]
    axes = [axis for axis, size in enumerate(shape) if size == term.gain.size]
    gains = [term.gain.reshape([-1 if each == axis else 1 for each in range(len(shape))]) for axis in axes]
    # A transposed convolution in groups holds [inputs, outputs of one group, ...].
    groups = term.gain.size // shape[1] if len(shape) > 2 and term.gain.size % shape[1] == 0 else 0
    if groups > 1 and shape[0] % groups == 0:
        by_group = term.gain.reshape(groups, -1).repeat(shape[0] // groups, 0)
        gains.append(by_group.reshape(*shape[:2], *[1] * (len(shape) - 2)))
    return gains


def _orders(first: tuple[int, ...], second: tuple[int, ...]) -> Iterator[tuple[Order, Order]]:
    """The one with more axes is reordered, and then reshaped if it still differs. Leaving it as it is comes first."""
    if len(first) < len(second):
        yield from ((ours, theirs) for theirs, ours in _orders(second, first))
        return
    orders = list(permutations(range(len(first)))) if len(first) <= _MOST_AXES else [tuple(range(len(first)))]
    fitting = [order for order in orders if tuple(first[axis] for axis in order) == second]
    yield from ((order, tuple(range(len(second)))) for order in fitting or orders)


def align(first: Term, second: Term, *, any_order: bool) -> tuple[View, View, float]:
    """Two terms of one size in the order in which a sample of them is nearest, and their distance there.

    The distance is 0 for equal values, and about 1 for unrelated ones.
    """
    size = first.constant.values.size
    places = np.arange(size) if size <= _SAMPLED else np.random.default_rng(0).integers(size, size=_SAMPLED)
    shapes = first.constant.values.squeeze().shape, second.constant.values.squeeze().shape
    orders = list(_orders(*shapes))
    is_fixed = all(term.reader.kind in _FIXED_LAYOUTS and not term.constant.is_rearranged for term in (first, second))
    if not any_order and is_fixed and shapes[0] == shapes[1] and first.reader.type == second.reader.type:
        orders = orders[:1]
    ours_stored, theirs_stored = first.constant.values, second.constant.values
    is_bare = first.gain.size == second.gain.size == 1 and first.gain == second.gain == 1
    if is_bare and size <= _SAMPLED**2 and np.array_equal(ours_stored, theirs_stored):
        return View(first, orders[0][0], _gains(first)[0]), View(second, orders[0][1], _gains(second)[0]), 0.0
    options = []
    for (ours, theirs), our_gain, their_gain in product(orders, _gains(first), _gains(second)):
        views = View(first, ours, our_gain), View(second, theirs, their_gain)
        with np.errstate(all="ignore"):
            a, b = (np.nan_to_num(view.sample(places), posinf=0, neginf=0) for view in views)
            options.append((*views, float(np.sum((a - b) ** 2) / (np.sum(a * a + b * b) or 1))))
    return min(options, key=lambda option: option[2])
