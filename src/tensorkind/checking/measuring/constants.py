"""Compares the two sides' constants themselves. It needs no inputs, so no dead channel or idle branch hides a fault."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from tensorkind.checking.masks import same_extremes
from tensorkind.checking.measuring.alignment import View, align
from tensorkind.checking.measuring.figures import ConstantError
from tensorkind.checking.measuring.terms import Term, Terms
from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.pairing.likeness import spread_of
from tensorkind.checking.pairing.structure import Span, Structure, Structures
from tensorkind.models.constants import Use
from tensorkind.models.graph import PRODUCTS, Operator, Role
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.compare import compare

ROUNDING = 1 / math.sqrt(12)  # the RMS error of rounding to a step of 1
_VALUES_AT_ONCE = 1 << 16  # with their temporaries they fit the processor's cache
_DETAILED_AT_ONCE = 1 << 20
_UNRELATED = 0.5  # half-way from equal values to unrelated ones, as `align` measures it
_MOST_OF_A_SIZE = 16  # more are taken in their order, since trying each against each would take too long


@dataclass(frozen=True)
class Match:
    """A constant of either side, or a pair of them, and what its rounding does to the operator."""

    terms: tuple[Term | None, Term | None]
    error: ConstantError | None  # None if only one side has it
    noise: float  # the RMS of its rounding: relative if it multiplies, else absolute
    is_relative: bool
    # The finer side, its slot, and what that has to hold to compute with the other's rounded values.
    transplant: tuple[int, Hashable, Array] | None = None

    @property
    def slots(self) -> Iterator[tuple[int, Hashable]]:
        for side, term in enumerate(self.terms):
            if term and term.carrier and term.carrier.slot is not None:
                yield side, term.carrier.slot


def operators_behind(structure: Structure, span: Span) -> list[Operator]:
    """A span's operators, after those that prepare their constants."""
    fixed = [name for operator in span.operators for name in operator.inputs if name not in structure.places]
    preparing, _ = structure.graph.upstream(fixed, follow=lambda name: name not in structure.places)
    return [*preparing, *span.operators]


def compare_constants(group: Group, structures: Structures) -> list[Match]:
    sides = Terms(), Terms()
    for terms, structure, span in zip(sides, structures, group.spans, strict=True):
        terms.add(structure.graph, operators_behind(structure, span))
    ours, theirs = _with_zero_offsets(*(side.terms for side in sides))
    buckets: dict[object, tuple[list[Term], list[Term]]] = defaultdict(lambda: ([], []))
    for side, found in enumerate((ours, theirs)):
        for term in found:
            kind = term.reader.kind if term.constant.use is Use.OTHER else None
            buckets[term.constant.use, term.constant.values.size, kind][side].append(term)

    # Where the operators around them differ, a converter may have moved a factor or an offset from one to another.
    unbalanced = {terms[0].constant.use for a, b in buckets.values() if len(a) != len(b) for terms in [a or b]}
    is_same_form = sides[0].rest == sides[1].rest
    weights = [Counter(id(t.reader) for t in side if t.constant.use is Use.WEIGHTS) for side in (ours, theirs)]
    is_recurrent = any(count > 1 for side in weights for count in side.values())  # a cell may face its unrolled form
    has_rounded_weights = any(term.is_rounded and term.constant.use is Use.WEIGHTS for term in (*ours, *theirs))
    is_relaid = group.has(Role.LAYOUT) or any(read.axes or read.reshape for read in (*group.reads, group.pair))
    is_relaid |= not structures[0].graph.is_written_like(structures[1].graph)
    matches = []
    for first, second in buckets.values():
        use = (first or second)[0].constant.use
        is_counterpart = use not in unbalanced and (is_same_form or (is_recurrent and use is Use.WEIGHTS))
        for views, distance in _assigned(first, second, any_order=is_relaid):
            first.remove(views[0].term)
            second.remove(views[1].term)
            match = _compared(views, distance)
            if match.error:
                may_compensate = has_rounded_weights and use is Use.OFFSET
                error = replace(
                    match.error,
                    is_counterpart=is_counterpart,
                    may_compensate=may_compensate,
                    may_be_reordered=is_recurrent or is_relaid,
                )
                match = replace(match, error=error)
            matches.append(match)
        matches += (Match((term, None), None, _own_noise(term), _is_relative(term)) for term in first)
        matches += (Match((None, term), None, _own_noise(term), _is_relative(term)) for term in second)
    return matches


def _with_zero_offsets(ours: list[Term], theirs: list[Term]) -> tuple[list[Term], list[Term]]:
    """Where each side has one product, an offset that is one number, as a missing one is, applies to every channel."""
    offsets = [
        [t for t in side if t.constant.use is Use.OFFSET and t.carrier is not t.constant] for side in (ours, theirs)
    ]
    if not len(offsets[0]) == len(offsets[1]) == 1:
        return ours, theirs
    size = max(found[0].constant.values.size for found in offsets)

    def spread(term: Term) -> Term:
        if term not in (*offsets[0], *offsets[1]) or term.constant.values.size != 1 or size == 1:
            return term
        return replace(
            term, constant=replace(term.constant, values=term.constant.values.repeat(size), codes=None), carrier=None
        )

    return list(map(spread, ours)), list(map(spread, theirs))


def _assigned(
    first: Sequence[Term], second: Sequence[Term], *, any_order: bool
) -> list[tuple[tuple[View, View], float]]:
    """Terms of one use and size, paired off: the nearest first."""
    few = max(len(first), len(second)) <= _MOST_OF_A_SIZE
    options = [
        align(a, b, any_order=any_order)
        for a, b in (product(first, second) if few else zip(first, second, strict=False))
    ]
    assigned, taken = [], set[Term]()
    for ours, theirs, distance in sorted(options, key=lambda option: min(option[2], _UNRELATED)):
        if ours.term not in taken and theirs.term not in taken:
            taken |= {ours.term, theirs.term}
            assigned.append(((ours, theirs), distance))
    return assigned


def _is_relative(term: Term) -> bool:
    return term.constant.use is not Use.OFFSET and term.reader.role not in (Role.LOOKUP, Role.SELECT)


def _rms(values: Array) -> float:
    sampled = values.reshape(-1)[:: values.size // _VALUES_AT_ONCE | 1].astype(np.float64)
    return math.sqrt(np.mean(np.square(sampled[np.isfinite(sampled)]))) if np.isfinite(sampled).any() else 0.0


def _own_noise(term: Term) -> float:
    """From its spacing alone, where its counterpart is not known."""
    constant = term.constant
    if not term.is_rounded or (not constant.is_scaled and term.reader.role not in PRODUCTS):
        return 0.0
    size = _rms(constant.values)
    noise = ROUNDING * (_rms(np.asarray(constant.step)) + (constant.eps + term.gain_eps) * size)
    return (min(noise / size, 1) if size else 0.0) if _is_relative(term) else noise


def _compared(views: tuple[View, View], distance: float) -> Match:
    terms = views[0].term, views[1].term
    noise, is_relative = math.hypot(*map(_own_noise, terms)), _is_relative(terms[1])
    if not all(term.constant.is_scaled for term in terms):
        codes = [np.sort(term.constant.codes, None) for term in terms if term.constant.codes is not None]
        return Match(terms, None, 0.0 if len(codes) == 2 and np.array_equal(codes[0], codes[1]) else noise, is_relative)
    coarse = int(terms[1].is_rounded >= terms[0].is_rounded)
    # In the coarser one's shape, in which its steps are a view of its scales.
    shape = np.atleast_1d(views[coarse].spread(0)).shape
    ours, theirs = (view.values.reshape(shape) for view in views)
    if terms[1].constant.use is not Use.WEIGHTS:
        ours, theirs = same_extremes(ours, theirs)
    found = compare(theirs, ours, rtol=0, atol=0)
    is_finite = not (found.nan_mismatches or found.inf_mismatches)
    spread = spread_of(ours) if found.mismatches else None
    peak = max(-spread.min, spread.max) if spread and spread.finite else float(not found.mismatches)
    error = ConstantError(
        terms[1].constant.use,
        is_rounded=terms[0].is_rounded or terms[1].is_rounded,
        snr_db=found.snr_db if is_finite else -math.inf,
        peak_share=found.max_abs_error / peak if peak else math.inf,
    )
    if not found.mismatches:
        return Match(terms, error, 0.0, is_relative)
    steps = [view.step.reshape(shape) for view in views if view.term.is_rounded or view.term.constant.use is Use.OFFSET]
    eps = sum(term.constant.eps + term.gain_eps for term in terms)
    floor = eps * math.sqrt(found.signal_energy / found.count)  # what cancelled in making a value is not known

    def spacing(part: slice) -> Array:
        return np.asarray(sum(step[part] for step in steps) + np.float32(eps) * np.abs(ours[part]) + np.float32(floor))

    with np.errstate(all="ignore"):
        rows = max(1, _VALUES_AT_ONCE * len(ours) // ours.size)
        parts = (slice(start, start + rows) for start in range(0, len(ours), rows) if error.is_rounded)
        most = max((_largest((theirs[part] - ours[part]) / spacing(part)) for part in parts), default=math.inf)
        error = replace(error, most_steps=most if is_finite else math.inf)
        if error.most_steps > 1 / 2 and (error.is_rounded or error.peak_share > 2**-16):
            rows = max(1, _DETAILED_AT_ONCE * len(ours) // ours.size)
            parts = (slice(start, start + rows) for start in range(0, len(ours), rows))
            # Leaving out clipped values only lowers a part's figure, so one that starts lower cannot be the worst.
            raw = [(_largest((theirs[part] - ours[part]) / spacing(part)), part) for part in parts]
            details: list[ConstantError] = []
            for most, part in sorted(raw, key=lambda each: -each[0]):
                if not details or most > max(each.most_steps for each in details):
                    details.append(_in_detail(error, ours, theirs, spacing(part), part, views[coarse], bool(coarse)))
            error = max(details, key=lambda each: each.most_steps)
            if error.rms_steps >= 1 and ours.size > 1:
                least = min(max(_largest(spacing(part)) for _, part in raw), found.max_abs_error / 4)
                error = replace(error, is_reordered=_sorted_gap(ours, theirs, least) <= least)
    fine = views[1 - coarse].term
    if not error.is_rounded or distance > _UNRELATED or not fine.carrier or fine.carrier.slot is None:
        return Match(terms, error, noise, is_relative)
    rounded = (ours, theirs)[coarse] if terms[1].constant.use is Use.WEIGHTS else views[coarse].values
    has_nan = np.isnan(rounded.min())
    wanted = views[1 - coarse].stored_for(np.where(np.isnan(rounded), 0, rounded) if has_nan else rounded)
    return Match(terms, error, noise, is_relative, (1 - coarse, fine.carrier.slot, wanted))


def _largest(steps: Array) -> float:
    return float(np.fmax.reduce(np.abs(steps), None, initial=0))


def _in_detail(
    error: ConstantError, ours: Array, theirs: Array, spacing: Array, part: slice, coarse: View, is_theirs_coarse: bool
) -> ConstantError:
    """What kind of difference it is. Values beyond their type's range are left out: quantisers clip some."""
    constant, shape, ours, theirs = coarse.term.constant, ours.shape, ours[part], theirs[part]
    free = np.isfinite(ours) & np.isfinite(theirs) & (spacing > 0)
    if constant.codes is not None:
        codes = coarse.spread(constant.codes).reshape(shape)[part].astype(np.float32)
        held, wanted = (theirs, ours) if is_theirs_coarse else (ours, theirs)
        is_beyond = (np.sign(held) * np.sign(wanted) >= 0) & (np.abs(wanted) >= np.abs(held))
        inside = free & ~(is_beyond & ((codes <= constant.code_limits[0]) | (codes >= constant.code_limits[1])))
        free = inside if 2 * inside.sum() >= inside.size else free
    expected, deviation = (np.where(free, values / spacing, 0).astype(np.float64) for values in (ours, theirs - ours))
    # A wrong scale multiplies all the values that share it.
    strides = coarse.step.reshape(shape).strides if constant.use is Use.WEIGHTS else (0,) * ours.ndim
    shared = tuple(axis for axis, stride in enumerate(strides) if not stride) or tuple(range(ours.ndim))
    off, along, size = (
        np.sum(a * b, shared, np.float64).ravel()
        for a, b in ((deviation, deviation), (deviation, expected), (expected, expected))
    )
    worst = int(off.argmax())
    slope = along[worst] / size[worst] if size[worst] else 0.0
    left = math.sqrt(max(off[worst] - slope * along[worst], 0) * len(off) / max(int(free.sum()), 1))
    return replace(
        error,
        most_steps=_largest(deviation) if error.snr_db > -math.inf or not ours.any() else math.inf,
        rms_steps=math.sqrt(off.sum() / max(int(free.sum()), 1)),
        gain=1 + float(slope),
        gain_share=float(slope * along[worst] / off[worst]) if off[worst] else 0.0,
        steps_beside_gain=left / max(abs(1 + slope), 1),
        is_per_channel=len(off) > 1,
    )


def _sorted_gap(ours: Array, theirs: Array, enough: float) -> float:
    """Sorting brings no two values farther apart than the farthest pair was in the right order."""
    first, second = spread_of(ours), spread_of(theirs)
    gap = max(abs(first.min - second.min), abs(first.max - second.max), abs(first.mean - second.mean))
    return gap if gap > enough else compare(np.sort(ours, None), np.sort(theirs, None)).max_abs_error
