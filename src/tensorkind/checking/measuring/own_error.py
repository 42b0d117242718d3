"""Measures the own error of many groups at once, on cut copies of both models.

Fed the same tensors, the copies differ at each output by one group's own error. Known rounding is then taken out of
it: the finer side is given the other's rounded constants, and both results are put on one grid. What is rounded on the
way cannot be known, so it is measured: a second run with slightly smaller inputs changes rounding errors, not faults.
"""

import math
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial

import numpy as np

from tensorkind.checking.encoding import Encoding
from tensorkind.checking.masks import without_masks
from tensorkind.checking.measuring.cuts import Cuts, Run, Window
from tensorkind.checking.measuring.figures import Energy, OwnError, Rounding
from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.pairing.likeness import energy_of, spread_of, variation_of
from tensorkind.checking.pairing.pairs import Names, Pair
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides.protocol import REFERENCE, Values, both, run_all
from tensorkind.checking.sketch import SKETCH_SIZE
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.compare import Comparison, compare
from tensorkind.numerics.stats import Stats

Results = tuple[Values, Values]
Replacements = tuple[Mapping[Hashable, Array], Mapping[Hashable, Array]]

# A nudge has to move every rounding on the way, and a fault's error hardly at all. For floats it is up to this share
# of a value, so that it shows in long sums too; or so many ulps if that is more, or if only one side can be nudged.
_NUDGE_SHARE, _NUDGE_ULPS = 2.0**-11, 8
_NUDGE_STEPS, _RUN_TIME_LEVELS = 2, 127
_DRAWN = 262_139  # a prime, so that the draws repeat in step with no axis


def on_common_range(pair: Pair, results: Results, spared: Sequence[bool] = ()) -> tuple[Array, Array] | None:
    """(actual, expected) without masks, limited to what both sides can hold. Clipping is no operator's error.

    The channels marked in `spared` are taken as equal.
    """
    aligned = pair.aligned(results[0][pair.names[0]], results[1][pair.names[1]])
    aligned = aligned and (pair.by_channel(aligned[0], Encoding.clipped), pair.by_channel(aligned[1], Encoding.clipped))
    for axis in range(aligned[0].ndim) if aligned and spared else ():
        assert aligned
        if aligned[0].shape[axis] == len(spared):
            aligned = (
                np.where(np.reshape(spared, (-1, *[1] * (aligned[0].ndim - 1 - axis))), aligned[1], aligned[0]),
                aligned[1],
            )
    if aligned is None or pair.reference.grid.limits == pair.candidate.grid.limits:
        return aligned and without_masks(*aligned)
    actual, expected = (np.asarray(np.clip(side, *pair.limits)) for side in aligned)
    if np.isnan(expected.min(initial=0)) or np.isnan(actual.min(initial=0)):  # integers have no way to say NaN
        actual, expected = (
            np.where(np.isnan(actual + expected), np.float32("nan"), side) for side in (actual, expected)
        )
    return without_masks(actual, expected)


class Meter:
    def __init__(
        self, cuts: Cuts, window: Window, groups: Sequence[Group], roundings: Sequence[Rounding], tolerance: Tolerance
    ) -> None:
        self._cuts, self._groups, self._roundings, self._tolerance = cuts, groups, roundings, tolerance
        self._leads, self._fed = window.leads, window.fed(groups)
        self._reads = list({read.names: read for group in groups for read in group.reads}.values())
        self._inner_precision: dict[Names, float] = {}
        for group, rounding in zip(groups, roundings, strict=True):
            for read in group.reads:
                known = self._inner_precision.get(read.names, math.inf)
                self._inner_precision[read.names] = min(known, rounding.inner_precision)
        sorting = (group for group, rounding in zip(groups, roundings, strict=True) if rounding.sorts)
        self._sorted = {read.names for group in sorting for read in group.reads}
        self._errors = [OwnError() for _ in groups]
        self._spreads: dict[Names, Stats] = {}
        self._written = [Stats() for _ in groups]

    def screen(self) -> list[OwnError]:
        """A quick look: the follower against the lead's own tensors, with nothing taken out and no noise measured."""
        cuts, side = self._cuts, self._cuts.follower
        with cuts.load(side, (p.names[side] for p in self._fed), [g.pair.names[side] for g in self._groups]) as run:
            together = len(self._leads) if self._are_few_and_plain() else 1
            for part in (self._leads[at : at + together] for at in range(0, len(self._leads), together)):
                fed = [cuts.feeds(self._fed, sample, lead) for sample, lead in part]
                followed = zip(run_all(run, [feeds[side] for feeds in fed]), part, strict=True)
                self._add_samples(fed, [(lead, own) if side else (own, lead) for own, (_, lead) in followed])
        return self._finished()

    def _are_few_and_plain(self) -> bool:
        """Whether the samples can be laid end to end, and each call would cost more than a tensor's few values do."""
        lead, (_, example) = self._cuts.lead, self._leads[0]
        return not (self._cuts.is_lead_fixed or any(each.full_channels for each in self._roundings)) and all(
            not (pair.axes or pair.reshape or pair.reference.channels or pair.candidate.channels)
            and example[pair.names[lead]].ndim
            and example[pair.names[lead]].size <= SKETCH_SIZE
            for pair in (*self._reads, *(group.pair for group in self._groups))
        )

    def _add_samples(self, fed: Sequence[Results], results: Sequence[Results]) -> None:
        """As one, if each tensor has one shape in all of them and on both sides."""
        reads, writes = self._reads, [group.pair for group in self._groups]
        if len(fed) == 1 or not (_have_one_shape(reads, fed) and _have_one_shape(writes, results)):
            for feeds, found in zip(fed, results, strict=True):
                self._add_sample(feeds, found, found, {})
            return
        self._add_sample(_joined(reads, fed), found := _joined(writes, results), found, {})
        for pair, own in zip(writes, self._errors, strict=True):
            own.shape = results[0][1][pair.candidate.name].shape

    def measure(self, replacements: Replacements) -> list[OwnError]:
        cuts = self._cuts
        # Cutting changes how a runtime optimises, so both sides are cut if both can be.
        live = [side for side in (0, 1) if cuts.sides[side].cut]
        is_regridded = any(read.reference.grid != read.candidate.grid for read in self._reads)
        with ExitStack() as stack:

            def loaded(side: int, constants: Mapping[Hashable, Array]) -> Run:
                fed, outputs = (p.names[side] for p in self._fed), [g.pair.names[side] for g in self._groups]
                return stack.enter_context(cuts.load(side, fed, outputs, constants))

            runs = {side: loaded(side, replacements[side]) for side in live}
            # A report gives the error with the rounding of the constants in it. The lead's own tensors are that answer,
            # unless they had to be rounded for the other side's sake.
            plain = {s: loaded(s, {}) for s in live if replacements[s] and (is_regridded or s != cuts.lead)}
            for sample, lead in self._leads:
                feeds = cuts.feeds(self._fed, sample, lead)
                matched = self._run(runs, feeds, (lead, lead))
                others = tuple(lead if replacements[side] else matched[side] for side in (0, 1))
                self._add_sample(feeds, self._run(plain, feeds, (others[0], others[1])), matched, runs)
        return self._finished()

    def _finished(self) -> list[OwnError]:
        for group, own, written in zip(self._groups, self._errors, self._written, strict=True):
            reads = [self._spreads[read.names] for read in group.reads]
            own.is_exercised = bool(own.values) and any(map(_varies, (written, *reads)))
            ends = [end for each in reads if each.finite for end in (each.min, each.max)]
            ends += [end for read in group.reads for end in read.limits if math.isfinite(end)]
            own.read_peak = max(map(abs, ends), default=0)
            own.variation = variation_of(written)
            own.reads_nan, own.writes_nan = any(each.nans for each in reads), bool(written.nans)
        return self._errors

    def _run(self, runs: Mapping[int, Run], feeds: Results, otherwise: Results) -> Results:
        ours, theirs = (partial(runs[side], feeds[side]) if side in runs else otherwise[side].copy for side in (0, 1))
        return both(ours, theirs) if len(runs) == 2 else (ours(), theirs())

    def _add_sample(self, feeds: Results, plain: Results, matched: Results, runs: Mapping[int, Run]) -> None:
        lead = self._cuts.lead
        spreads = {r.names: _spread(r.ends[lead].encoding.real(feeds[lead][r.names[lead]])) for r in self._reads}
        for names, spread in spreads.items():
            self._spreads[names] = self._spreads.get(names, Stats()).merge(spread)
        unexplained = []
        for place, (group, rounding) in enumerate(zip(self._groups, self._roundings, strict=True)):
            if self._is_fair(group, spreads) and self._add_errors(place, plain, matched):
                is_settled = rounding.step and not (rounding.rounds_inside or rounding.relative_noise)
                unexplained += [place] if self._cuts.is_lead_fixed or not is_settled else []
        if not (unexplained and runs):
            return
        nudged, sizes = self._nudged(feeds, spreads)
        moved = self._run(runs, nudged, matched)
        for place in unexplained:
            shares = [size for read in self._groups[place].reads if (size := sizes.get(read.names))]
            self._add_noise(place, matched, moved, min(shares, default=0))

    def _is_fair(self, group: Group, spreads: Mapping[Names, Stats]) -> bool:
        """A recording cannot be recomputed from clipped inputs, so nothing can be said where the model clips them."""
        return not self._cuts.is_lead_fixed or not any(
            spreads[read.names].min < read.limits[0] - step or spreads[read.names].max > read.limits[1] + step
            for read in group.reads
            if (step := read.coarser.step)
        )

    def _add_errors(self, place: int, plain: Results, matched: Results) -> bool:
        """Returns whether any error is left once known rounding is taken out."""
        pair, own = self._groups[place].pair, self._errors[place]
        spared = self._roundings[place].full_channels
        aligned = on_common_range(pair, plain, spared)
        if aligned is None:
            own.shape_conflict = True
            return False
        actual, expected = aligned
        found, spread = _compare(actual, expected), spread_of(expected)
        self._written[place] = self._written[place].merge(spread)
        own.shape = actual.shape
        own.values += spread.finite if actual.dtype.kind in "fc" else spread.count
        own.signal.add(energy_of(spread), max(-spread.min, spread.max) if spread.finite else 0)
        _add(own.error, found)
        own.unequal += found.mismatches
        own.nonfinite += found.nan_mismatches + found.inf_mismatches
        narrow = pair.coarser
        if narrow.eps and not narrow.quantization and spread.finite and own.signal.peak > narrow.dtype.max:
            own.overflowed += int(np.count_nonzero(np.isfinite(expected) & (np.abs(expected) > narrow.dtype.max)))
        if self._tolerance.is_elementwise:
            limits = {"rtol": self._tolerance.rtol or 0, "atol": self._tolerance.atol or 0}
            own.beyond_tolerance += compare(actual, expected, **limits).mismatches
        is_same = all(plain[side][name] is matched[side][name] for side, name in enumerate(pair.names))
        if not is_same or (pair.coarser.step and not pair.is_plain):
            aligned = _on_grid(pair, aligned if is_same else on_common_range(pair, matched, spared) or aligned)
            found = _compare(*aligned)
        if found.mismatches and (side := self._roundings[place].lone_rectifier) is not None:
            own.leaked += int(np.count_nonzero(aligned[side] < 0))  # the candidate's come first
        _add(own.residual, found)
        return bool(found.mismatches)

    def _add_noise(self, place: int, before: Results, after: Results, share: float) -> None:
        pair, own = self._groups[place].pair, self._errors[place]
        first, second = on_common_range(pair, before), on_common_range(pair, after)
        if first is None or second is None or first[0].shape != second[0].shape or first[0].dtype.kind in "OUST":
            return
        # Of (actual, expected), the reference's is the finer, if that was run again.
        watched = int(self._cuts.sides[REFERENCE].cut is not None)
        response = _compare(second[watched], first[watched])
        if share:
            own.sensitivity.add(response.error_energy / share**2, response.max_abs_error / share)
        if self._cuts.is_lead_fixed:
            _add(own.noise, response)
            return
        with np.errstate(all="ignore"):
            errors = (
                np.subtract(*_on_grid(pair, each), dtype=np.result_type(each[0], "f4")) for each in (first, second)
            )
            change = _compare(*errors)
        if self._roundings[place].sorts:
            own.untied = own.untied or Energy()
            _add(own.untied, _compare(*second))
        own.noise.add(change.error_energy / 2, change.max_abs_error)  # two independent errors make up that change

    def _nudged(self, feeds: Results, spreads: Mapping[Names, Stats]) -> tuple[Results, dict[Names, float]]:
        """The feeds, each value moved towards zero so that it stays in its domain, and each tensor's relative move."""
        cuts, nudged, sizes = self._cuts, (dict(feeds[0]), dict(feeds[1])), {}
        side = cuts.follower if cuts.is_lead_fixed else REFERENCE
        for read in self._reads:
            end, spread = read.ends[side], spreads[read.names]
            if read.coarser.is_exact or not (energy_of(spread) or (read.names in self._sorted and spread.finite)):
                continue
            real, bits = end.encoding.real(feeds[side][end.name]), self._inner_precision[read.names]
            eps = max(*(each.grid.eps for each in read.ends), 2.0 ** (1 - bits) if bits > 8 else 0)
            share = max(_NUDGE_ULPS * eps, 0 if cuts.is_lead_fixed else _NUDGE_SHARE)
            step = max(read.coarser.step, max(-spread.min, spread.max) / _RUN_TIME_LEVELS if bits <= 8 else 0)
            reach = _draw(real.shape, end.name).astype(real.dtype, copy=False)
            with np.errstate(invalid="ignore"):
                reach *= np.clip(real, -_NUDGE_STEPS * step, _NUDGE_STEPS * step) if step else real
                reach *= -1 if step else -share
                moved = np.add(reach, real, out=reach)
                moved = np.where(np.isinf(real), real, moved) if spread.infinities else moved
            if read.names in self._sorted and not step:  # zeros tie too
                lifted = _draw(real.shape, end.name) * share * (math.sqrt(energy_of(spread) / spread.finite) or 1)
                moved = np.where(real == 0, lifted.astype(real.dtype), moved)
            stored = end.encoding.store(moved)
            if not cuts.is_lead_fixed:
                stored = read.shared(stored)
                nudged[1][read.candidate.name] = read.to_candidate(stored)
            nudged[side][end.name] = stored
            sizes[read.names] = math.sqrt(
                _compare(end.encoding.real(stored), real).error_energy / (energy_of(spread) or math.inf)
            )
        return nudged, sizes


def _have_one_shape(pairs: Iterable[Pair], samples: Sequence[Results]) -> bool:
    return all(len({each[s][pair.names[s]].shape for each in samples for s in (0, 1)}) == 1 for pair in pairs)


def _joined(pairs: Sequence[Pair], samples: Sequence[Results]) -> Results:
    ours, theirs = (
        {pair.names[side]: np.concatenate([each[side][pair.names[side]] for each in samples]) for pair in pairs}
        for side in (0, 1)
    )
    return ours, theirs


@cache
def _uniform() -> Array:
    return np.tile(np.random.default_rng(0).random(_DRAWN, np.float32), 2)


def _draw(shape: tuple[int, ...], name: str) -> Array:
    """Seeded values from 0 to 1, other ones for each tensor so that a difference of two does not cancel them."""
    start = zlib.crc32(name.encode(errors="replace")) % _DRAWN
    return np.resize(_uniform()[start : start + min(math.prod(shape), _DRAWN)], shape)


_compare: Callable[[Array, Array], Comparison] = partial(compare, rtol=0, atol=0)


def _spread(real: Array) -> Stats:
    return spread_of(without_masks(real, real)[1])


def _varies(spread: Stats) -> bool:
    return spread.min != spread.max if spread.finite else bool(spread.count)  # as strings have no range


def _add(energy: Energy, found: Comparison) -> None:
    energy.add(found.error_energy, found.max_abs_error)


def _on_grid(pair: Pair, aligned: tuple[Array, Array]) -> tuple[Array, Array]:
    grid = pair.coarser
    if not grid.step or (grid.quantization and grid.quantization.axis is not None):
        return aligned
    rounded = [
        values if end.encoding == grid else grid.rounded(values)
        for values, end in zip(aligned, pair.ends[::-1], strict=True)
    ]
    if not math.isfinite(aligned[1].min(initial=0)):  # masks and NaN stay out of comparisons
        rounded = [np.where(np.isfinite(aligned[1]), values, aligned[1]) for values in rounded]
    return rounded[0], rounded[1]
