"""Pairs inner tensors by value and graph order. Names do not survive conversion; values do.

Each tensor is reduced to a sketch of a few hundred values, so that all pairs of one size cost one matrix product.
Only a tensor's nearest few are compared in full.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tensorkind.checking.encoding import Array
from tensorkind.checking.inner.structure import LANDMARKS, Structure
from tensorkind.checking.links import Axes, End, Link, Shape, layouts, reordered
from tensorkind.checking.sides import Values
from tensorkind.checking.tally import decibels
from tensorkind.dtypes import Kind, dtype
from tensorkind.models.graph import Role
from tensorkind.numerics.compare import Comparison, compare

Seen = Sequence[tuple[Values, Values]]  # both sides' tensors, for a few samples
Structures = tuple[Structure, Structure]

_SKETCH_SIZE, _ROWS_AT_ONCE, _NEAREST = 256, 256, 4
_EXACT_DB, _SURE_DB, _PLAUSIBLE_DB, _FAINT_DB = 150.0, 60.0, 15.0, 3.0
_SPAN_BUDGET = 16
_NEAR_BEST_DB, _VANISHING_DB = 6.0, 12.0
_ALIAS_PENALTY_DB, _STEP_PENALTY_DB = 3.0, 0.5
# Attention masks add the type's lowest value, which would drown everything else in a tensor.
HUGE = 1e25


def compare_tame(actual: Array, expected: Array) -> Comparison:
    """Compares values, taking those near the limit of float32 as the infinities that they stand for."""
    found = compare(actual, expected, rtol=0, atol=0)
    if found.signal_energy < HUGE**2 or expected.dtype != np.float32:
        return found
    tamed = (np.where(np.abs(side) > HUGE, np.copysign(np.inf, side), side) for side in (actual, expected))
    without = compare(*tamed, rtol=0, atol=0)
    return without if without.signal_energy or not found.error_energy else found


@dataclass(frozen=True)
class Match:
    link: Link
    db: float  # the reference's variation against the difference


def link_between(structures: Structures, seen: Seen, names: tuple[str, str], axes: Axes) -> Link:
    ours, theirs = (side[name] for side, name in zip(seen[0], names, strict=True))
    ends = structures[0].end(names[0]), structures[1].end(names[1])
    return Link.between(*ends, axes, (ours.shape, theirs.shape))


def accumulated_db(link: Link, seen: Seen) -> float:
    signal = error = 0.0
    for reference, candidate in seen:
        aligned = link.aligned(reference[link.reference.name], candidate[link.candidate.name])
        if aligned is None:
            return -math.inf
        found = compare_tame(*aligned)
        signal += found.signal_energy
        error += found.error_energy + (found.nan_mismatches + found.inf_mismatches) * found.signal_energy / max(
            found.count, 1
        )
    return decibels(signal, error)


@lru_cache(maxsize=1024)
def _positions(shape: Shape, axes: Axes, count: int) -> NDArray[np.intp]:
    """Where the same sampled elements lie in a tensor that is still to be reordered by `axes`."""
    size = math.prod(shape)
    flat = np.arange(size) if size <= count else np.sort(np.random.default_rng(size).integers(size, size=count))
    if axes is None:
        return flat
    coordinates = np.unravel_index(flat, reordered(shape, axes))
    return np.asarray(np.ravel_multi_index(tuple(coordinates[place] for place in np.argsort(axes)), shape))


class _Sketches:
    """One side's unpaired tensors, by shape."""

    def __init__(
        self, structure: Structure, samples: Sequence[Values], taken: Collection[str], as_stored: bool
    ) -> None:
        self._samples = samples
        self._ends: dict[str, End] = {}
        self._cache: dict[tuple[Shape, Axes], Array] = {}
        self.by_shape: dict[Shape, list[str]] = defaultdict(list)
        for name in structure.places:
            values = samples[0].get(name)
            if (
                values is None
                or name not in structure.observed
                or name in taken
                or not values.size
                or name not in structure.graph.producers
            ):
                continue
            is_steady = all(name in sample and sample[name].shape == values.shape for sample in samples)
            if is_steady and dtype(values.dtype).kind not in (Kind.STRING, Kind.COMPLEX):
                end = structure.end(name)
                self._ends[name] = replace(end, encoding=replace(end.encoding, quantization=None)) if as_stored else end
                self.by_shape[values.shape].append(name)

    def matrix(self, shape: Shape, axes: Axes) -> Array:
        """A row for each tensor of the shape."""
        if (shape, axes) not in self._cache:
            positions = _positions(shape, axes, max(_SKETCH_SIZE // len(self._samples), 8))
            rows = np.array([self._sketch(name, positions) for name in self.by_shape[shape]], np.float64)
            self._cache[shape, axes] = np.where(np.abs(rows) < HUGE, rows, 0)
        return self._cache[shape, axes]

    def _sketch(self, name: str, positions: NDArray[np.intp]) -> Array:
        encoding = self._ends[name].encoding
        if encoding.quantization and encoding.quantization.axis is not None:
            return np.concatenate([encoding.real(sample[name]).take(positions) for sample in self._samples])
        return encoding.real(np.concatenate([sample[name].take(positions) for sample in self._samples]))


def _keeps_no_scales(structures: Structures) -> bool:
    """Whether one side is quantised but does not say how, so that only stored values can be compared."""
    kinds = []
    for structure in structures:
        narrow = [
            s
            for n, s in structure.graph.specs.items()
            if n in structure.observed and s.dtype.is_integer and s.dtype.bits <= 16
        ]
        kinds.append(any(spec.quantization for spec in narrow) if narrow else None)
    return set(kinds) == {True, False}


def _nearest(
    structures: Structures, seen: Seen, known: Sequence[Link]
) -> Iterator[tuple[tuple[str, str], Axes, float]]:
    """For each of the candidate's tensors, the reference's likeliest few, with the share of each that is variation."""
    as_stored = _keeps_no_scales(structures)
    ours, theirs = (
        _Sketches(structures[side], [sample[side] for sample in seen], {link.names[side] for link in known}, as_stored)
        for side in (0, 1)
    )
    any_order = structures[0].graph.source.format != structures[1].graph.source.format
    may_reorder = any_order or any(link.axes for link in known)
    by_size = defaultdict(list)
    for shape in ours.by_shape:
        by_size[math.prod(shape)].append(shape)
    for shape, names in theirs.by_shape.items():
        views = [
            (other, axes)
            for other in by_size[math.prod(shape)]
            for axes in layouts(other, shape, any_order=any_order)
            if axes is None or other != shape or may_reorder
        ]
        if not views:
            continue
        columns = [(name, axes) for other, axes in views for name in ours.by_shape[other]]
        reference = np.concatenate([ours.matrix(*view) for view in views])
        energy, variation = np.einsum("ij,ij->i", reference, reference), reference.var(1) * reference.shape[1]
        # Among equals, such as the outputs of a run of no-ops, the one as far through its graph wins.
        progress = structures[0].places_of(name for name, _ in columns) / len(structures[0].places)
        for start in range(0, len(names), _ROWS_AT_ONCE):
            block = theirs.matrix(shape, None)[start : start + _ROWS_AT_ONCE]
            distance = np.einsum("ij,ij->i", block, block)[:, np.newaxis] + energy - 2 * block @ reference.T
            likeness = variation / np.maximum(distance, energy * 1e-12 + 1e-300)
            for name, row in zip(names[start:], likeness, strict=False):
                floor = max(row.max() * 10 ** (-_NEAR_BEST_DB / 10), 1.0)
                near = np.flatnonzero(row >= floor)
                if len(near) < _NEAREST:  # the best may be taken by another tensor
                    near = np.flatnonzero(row > 1)
                    near = near[np.argsort(-row[near], kind="stable")]
                else:
                    here = structures[1].places[name] / len(structures[1].places)
                    near = near[np.argsort(np.abs(progress[near] - here), kind="stable")]
                for column in near[: 2 * _NEAREST if row[near[:1]].sum() < 100 else _NEAREST]:
                    # Stored values have their zero point in them, which is no measure of the real ones' mean.
                    share = 1.0 if as_stored else variation[column] / energy[column]
                    yield (columns[column][0], name), columns[column][1], share


def match_by_value(
    structures: Structures, seen: Seen, known: Sequence[Link], banned: Collection[tuple[str, str]] = ()
) -> list[Link]:
    """Links for tensors that `known` leaves unpaired: the best matches first, as far as graph order allows."""
    nearest = defaultdict(list)
    for names, axes, share in _nearest(structures, seen, known):
        if names not in banned:
            nearest[names[1]].append((names, axes, share))

    def measured(names: tuple[str, str], axes: Axes, share: float) -> Match | None:
        link = link_between(structures, seen, names, axes)
        db = min(accumulated_db(link, seen) + 10 * math.log10(share), _EXACT_DB)
        values = seen[0][0][names[0]].size * len(seen)
        # A few numbers resemble each other by chance, and counts and indices do not resemble at all.
        is_count = any(end.encoding.is_exact and end.encoding.dtype.bits > 16 for end in link.ends)
        needed = _SURE_DB if values < 8 or is_count else _PLAUSIBLE_DB if values < 64 else _FAINT_DB
        return (
            Match(link, db)
            if db >= needed and link.reference.encoding.is_exact == link.candidate.encoding.is_exact
            else None
        )

    def rank(match: Match) -> tuple[float, int, int]:
        names = match.link.names
        aliases = sum(is_rearrangement(structures[side], seen[0][side], names[side]) for side in (0, 1))
        # Noise cannot tell a tensor from the same with a tiny bias, nor can anything from an activation that changed
        # nothing on these samples. Then the one with as much still to come wins, and else the later.
        is_out_of_step = structures[0].pending_steps[names[0]] != structures[1].pending_steps[names[1]]
        return (
            round(aliases * _ALIAS_PENALTY_DB + is_out_of_step * _STEP_PENALTY_DB - match.db, 3),
            -structures[1].places[names[1]],
            -structures[0].places[names[0]],
        )

    matches = [match for options in nearest.values() for option in options if (match := measured(*option))]
    order = Order(structures, known)
    accepted = [match for match in sorted(matches, key=rank) if order.add(match.link)]
    return _without_strangers(structures, known, accepted)


def is_rearrangement(structure: Structure, values: Values, name: str) -> bool:
    """A reshape or a transpose; not a no-op, which may stand where an activation was."""
    producer = structure.graph.producers[name]
    if producer.role is not Role.LAYOUT:
        return False
    before = values.get(producer.inputs[0])
    if len(structure.graph.consumers[producer.inputs[0]]) > 1:
        return True
    return before is None or before.shape != values[name].shape or not np.array_equal(before, values[name])


class Order:
    """Links that are one to one, and of which no two come in opposite orders in the two graphs."""

    def __init__(self, structures: Structures, links: Sequence[Link]) -> None:
        self._structures = structures
        self._taken = [{link.names[side] for link in links} for side in (0, 1)]
        self._places = np.empty((2, len(links) + len(structures[1].places)), np.intp)
        placed = [link for link in links if all(n in s.places for s, n in zip(structures, link.names, strict=True))]
        self._count = len(placed)
        for side, structure in enumerate(structures):
            self._places[side, : self._count] = structure.places_of(link.names[side] for link in placed)

    def add(self, link: Link) -> bool:
        if any(name in taken for name, taken in zip(link.names, self._taken, strict=True)):
            return False
        ours, theirs = self._structures
        here = ours.places[link.reference.name], theirs.places[link.candidate.name]
        others = self._places[:, : self._count]
        crossing = others[:, (others[0] < here[0]) != (others[1] < here[1])]
        if crossing.size and (
            (ours.precedes(crossing[0], here[0]) & theirs.precedes(here[1], crossing[1])).any()
            or (ours.precedes(here[0], crossing[0]) & theirs.precedes(crossing[1], here[1])).any()
        ):
            return False
        self._places[:, self._count] = here
        self._count += 1
        for name, taken in zip(link.names, self._taken, strict=True):
            taken.add(name)
        return True


def _without_strangers(structures: Structures, known: Sequence[Link], matches: Sequence[Match]) -> list[Link]:
    """Drops imperfect matches between tensors that merely resemble each other, such as the steps of two GELUs."""
    links = [*known, *(match.link for match in matches)]
    boundaries = [{link.names[side]: link.names for link in links} for side in (0, 1)]
    later_db = defaultdict(list)
    for match in matches:
        for name in structures[1].span(match.link.candidate.name, boundaries[1]).reads:
            later_db[name].append(match.db)
    kept = []
    # In the wake of a fault, stray matches each reach back to it. Past a budget they wait for its repair instead.
    budget = _SPAN_BUDGET * len(structures[1].graph.operators)
    for match in sorted(matches, key=lambda match: structures[1].places[match.link.candidate.name]):
        names = match.link.names
        if match.db < _SURE_DB:
            if budget < 0:
                continue
            ours, theirs = (structures[side].span(names[side], boundaries[side]) for side in (0, 1))
            budget -= len(theirs.operators)
            are_twins = ours.types == theirs.types or 0 < len(ours.having(*LANDMARKS)) == len(theirs.having(*LANDMARKS))
            error_vanishes = max(later_db[names[1]], default=-math.inf) > match.db + _VANISHING_DB
            read_alike = {boundaries[0][name] for name in ours.reads} == {boundaries[1][name] for name in theirs.reads}
            if (error_vanishes and not are_twins) or (match.db < _PLAUSIBLE_DB and not (are_twins and read_alike)):
                for boundary, name in zip(boundaries, names, strict=True):
                    del boundary[name]
                continue
        kept.append(match.link)
    return kept
