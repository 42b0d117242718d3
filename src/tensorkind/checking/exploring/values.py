"""Probes of edge values, aimed by what the graphs do with each input."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tensorkind.checking.exploring.probes import Probe
from tensorkind.checking.exploring.sizes import is_light
from tensorkind.checking.inputs.dataset import Feed
from tensorkind.checking.inputs.reach import Reach, reach_of
from tensorkind.checking.inputs.recipes import (
    Calibrated,
    Indices,
    Mask,
    OneOf,
    Picture,
    Recipe,
    Uniform,
)
from tensorkind.checking.judging.parting import Aim
from tensorkind.checking.judging.thresholds import MODERATE_MAGNITUDE
from tensorkind.checking.measuring.precision import FULL_PRECISION
from tensorkind.checking.pairing.layouts import Shape
from tensorkind.dtypes import Kind
from tensorkind.models.graph import Graph
from tensorkind.numerics.arrays import Array

Random = np.random.Generator
_HALVES = (-2.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.5)  # few enough to tie, and where the rules of rounding part
_USUAL_REACH, _LOUDER = 3.0, 8.0  # of standard normal values; and what takes inner ones past 6, where clamps are
_PAST_EXP = 128.0  # float32's exponential overflows at 88.7
_PAST_AN_EDGE = 4  # so that a good share of the values lie beyond it
_HUGE_EXPONENTS = 5, 12  # past float16, and short of where a cube overflows float32
_MASK_VALUE = 1e8  # a clamp out there only keeps a mask finite


@dataclass(frozen=True)
class Changed:
    usual: Recipe
    change: Callable[[Array, Random], Array]
    words: str

    def draw(self, random: Random, shape: Shape, sample: int) -> Array:
        return np.asarray(self.change(self.usual.draw(random, shape, sample), random))

    def __str__(self) -> str:
        return self.words


@dataclass(frozen=True)
class _Input:
    """One whose values the user has left open."""

    feed: Feed
    recipe: Recipe
    reaches: Sequence[Reach]

    def meets(self, what: Callable[[Reach], bool]) -> bool:
        return any(map(what, self.reaches))

    @property
    def is_real(self) -> bool:
        return not (self.feed.pair.coarser.is_exact or isinstance(self.recipe, Mask))

    @property
    def is_quantity(self) -> bool:
        """An integer that is computed with, rather than one that picks, counts or switches."""
        is_plain = isinstance(self.recipe, Uniform) and self.recipe.integers
        return is_plain and not self.meets(lambda reach: reach.sets_sizes)

    @property
    def is_token(self) -> bool:
        return isinstance(self.recipe, Indices) and self.meets(lambda reach: reach.looks_up_weights and reach.is_mixed)

    @property
    def limits(self) -> tuple[float, float]:
        """What both sides can be given."""
        pair = self.feed.pair
        types = [end.encoding.dtype for end in pair.ends if not end.encoding.quantization]
        return max([pair.limits[0], *(t.min for t in types)]), min([pair.limits[1], *(t.max for t in types)])

    @property
    def usual_range(self) -> tuple[float, float]:
        if isinstance(self.recipe, Picture):
            return min(self.recipe.black), max(self.recipe.white)
        return (
            (self.recipe.low, self.recipe.high)
            if isinstance(self.recipe, Uniform | Calibrated)
            else (-_USUAL_REACH, _USUAL_REACH)
        )

    def within(self, low: float, high: float) -> Uniform | None:
        low, high = max(low, self.limits[0]), min(high, self.limits[1])
        return Uniform(low, high, integers=self.feed.pair.coarser.is_exact) if low <= high else None

    def changed(self, change: Callable[[Array, Random], Array], words: str) -> Changed:
        return Changed(self.recipe, change, words)


Choice = Callable[[_Input], Recipe | None]  # None leaves an input as usual


def value_probes(graphs: Sequence[Graph], base: Probe, precision: float) -> Iterator[Probe]:
    """`base` has the sizes to use, and `precision` is that of the coarsest values in either model."""
    dataset = base.dataset
    inputs = {
        place: _Input(feed, feed.recipe, list(map(reach_of, graphs, feed.pair.names, strict=True)))
        for place, feed in enumerate(dataset.feeds)
        if feed.recipe
        and not feed.has_given_range
        and feed.specs.reference.dtype.kind not in (Kind.STRING, Kind.COMPLEX)
    }
    for aim, words, choose in _choices(list(inputs.values()), graphs, is_light(graphs, dataset), precision):
        chosen = {place: recipe for place, each in inputs.items() if (recipe := choose(each))}
        if chosen:
            feeds = tuple(
                replace(feed, recipe=chosen.get(place, feed.recipe)) for place, feed in enumerate(dataset.feeds)
            )
            ranges = [(feeds[place].pair.reference.name, r) for place, r in chosen.items() if isinstance(r, Uniform)]
            flags = [word for name, r in ranges for word in ("--range", f"{name}={r.low:g}:{r.high:g}")]
            can_repeat = len(ranges) == len(chosen)
            yield Probe(aim, words, replace(dataset, feeds=feeds), [*base.flags, *flags] * can_repeat)


def _choices(
    inputs: Sequence[_Input], graphs: Sequence[Graph], is_cheap: bool, precision: float
) -> Iterator[tuple[Aim, str, Choice]]:
    is_wide = precision >= FULL_PRECISION
    is_calibrated = any(s.quantization for g in graphs for n in g.activations if (s := g.specs.get(n)))
    yield Aim.VALUES, "zeros", lambda each: each.within(0, 0) if _may_be_zero(each) else None
    if is_cheap or any(each.meets(lambda r: r.is_bent_directly or r.is_decided_on) for each in inputs):
        yield Aim.VALUES, "ties and repeats", _with_ties
        yield Aim.VALUES, "only negative values", partial(_one_sided, -1)
        yield Aim.VALUES, "only positive values", partial(_one_sided, 1)
    yield Aim.VALUES, "negative integers", _with_negatives
    yield from _switches(inputs)
    is_text = any(each.is_token for each in inputs)
    yield Aim.EMPTY if is_text else Aim.VALUES, "a mask that is all false", _all_false
    if is_calibrated:
        return
    if is_wide:
        yield Aim.VALUES, f"values {_LOUDER:g} times the usual", _louder
    for magnitude in _magnitudes(inputs, is_wide):
        aim = Aim.VALUES if magnitude <= MODERATE_MAGNITUDE else Aim.HUGE
        yield aim, f"values up to {magnitude:g}", partial(_up_to, magnitude, is_wide)
    if is_wide:
        yield Aim.HUGE, "huge values", _huge
        yield Aim.NAN, "infinities", partial(_sprinkled, (math.inf, -math.inf), "infinities")
        yield Aim.NAN, "NaN", partial(_sprinkled, (math.nan,), "NaN")


def _may_be_zero(each: _Input) -> bool:
    return _is_scalable(each) or (not each.is_real and isinstance(each.recipe, Uniform | Indices | Picture))


def _with_ties(each: _Input) -> Recipe | None:
    low, high = each.limits
    edges = {edge for reach in each.reaches for edge in reach.direct_edges if abs(edge) <= MODERATE_MAGNITUDE}
    if each.is_real and not each.meets(lambda reach: reach.sets_sizes):
        levels = np.clip(sorted({*_HALVES, *edges}), low, high)
        return each.changed(
            lambda usual, random: random.choice(levels, usual.shape), "halves, and the models' own bounds"
        )
    if not (each.is_quantity or isinstance(each.recipe, Indices)):
        return None
    near = sorted({int(edge) + step for edge in edges for step in (-1, 0, 1) if low <= edge + step <= high})

    def repeated(usual: Array, random: Random) -> Array:
        return random.choice([*usual.flat[:2], *(near if each.is_quantity else ())] or [0], usual.shape)

    return each.changed(repeated, "a few values, repeated")


def _one_sided(sign: int, each: _Input) -> Recipe | None:
    low, high = each.usual_range
    return each.within(*sorted((0, high if sign > 0 else low))) if _is_scalable(each) and low < 0 < high else None


def _with_negatives(each: _Input) -> Recipe | None:
    """Token ids are never negative, though some formats would count them from the end."""
    if each.limits[0] >= 0:
        return None
    if isinstance(each.recipe, Indices) and not each.is_token:
        return each.within(-each.recipe.rows, -1)
    if not each.is_quantity or not isinstance(each.recipe, Uniform) or each.recipe.low < 0:
        return None
    return each.changed(lambda usual, random: usual * random.choice((-1, 1), usual.shape), "integers of either sign")


def _switches(inputs: Sequence[_Input]) -> Iterator[tuple[Aim, str, Choice]]:
    """Each other value that a lone integer is tested for, and one that it is not."""
    for switch in inputs:
        if isinstance(switch.recipe, OneOf) and len(switch.recipe.options) == 1:
            tested = {int(edge) for reach in switch.reaches for edge in reach.direct_edges}
            for value in sorted((tested | {max(tested, default=0) + 1}) - {*switch.recipe.options}):
                words = f"{switch.feed.pair.reference.name} = {value}"
                yield Aim.VALUES, words, partial(_only, switch, switch.within(value, value))


def _only(chosen: _Input, recipe: Recipe | None, each: _Input) -> Recipe | None:
    return recipe if each is chosen else None


def _all_false(each: _Input) -> Recipe | None:
    is_flags = each.feed.specs.reference.dtype.kind is Kind.BOOL and math.prod(each.feed.shape) > 1
    return each.within(0, 0) if isinstance(each.recipe, Mask) or is_flags else None


def _is_scalable(each: _Input) -> bool:
    return each.is_real and not each.meets(lambda reach: reach.sets_sizes)


def _louder(each: _Input) -> Recipe | None:
    if not _is_scalable(each):
        return None
    low, high = each.usual_range
    return each.within(low * _LOUDER, high * _LOUDER)


def _magnitudes(inputs: Sequence[_Input], is_wide: bool) -> list[float]:
    """One for each power of ten that holds an edge. Behind a product, only an edge that one side lacks is worth it."""
    found = [_PAST_EXP] if is_wide and any(_is_bent(each) for each in inputs) else []
    for each in inputs:
        ours, theirs = each.reaches
        edges = ours.direct_edges | theirs.direct_edges | (ours.edges ^ theirs.edges if is_wide else set())
        found += (_PAST_AN_EDGE * abs(edge) for edge in edges if 1 < abs(edge) < _MASK_VALUE)
    by_power = {math.floor(math.log10(magnitude)): magnitude for magnitude in sorted(found)}
    return list(by_power.values())


def _is_bent(each: _Input) -> bool:
    return each.meets(lambda reach: reach.is_bent_directly)


def _up_to(magnitude: float, is_wide: bool, each: _Input) -> Recipe | None:
    if not ((_is_scalable(each) or each.is_quantity) and (is_wide or _is_bent(each))):
        return None
    is_positive = each.is_real and each.usual_range[0] >= 0
    return each.within(0 if is_positive else -magnitude, magnitude)


def _huge(each: _Input) -> Recipe | None:
    if not (_is_scalable(each) or each.is_quantity) or not (_is_bent(each) or each.is_quantity):
        return None

    def spread(usual: Array, random: Random) -> Array:
        values = np.clip(np.sign(usual) * 10 ** random.uniform(*_HUGE_EXPONENTS, usual.shape), *each.limits)
        return values if each.is_real else values.astype(np.int64)

    return each.changed(spread, "from 1e{} to 1e{}".format(*_HUGE_EXPONENTS))


def _sprinkled(special: Sequence[float], words: str, each: _Input) -> Recipe | None:
    """A product would spread them over everything, so a model with one is asked only if it may pick them out first."""
    is_aimed = each.meets(lambda reach: reach.is_picked_directly or (reach.is_bent_directly and not reach.is_mixed))
    if not (_is_scalable(each) and is_aimed):
        return None

    def sprinkle(usual: Array, random: Random) -> Array:
        return np.where(random.random(usual.shape) < 1 / 8, random.choice(special, usual.shape), usual)

    return each.changed(sprinkle, f"{each.recipe}, with {words}")
