"""Measures every operator's own error at once, on a cut copy of each model.

In a cut model whatever read a paired tensor reads a new input instead. Fed the same tensors, the two cut models then
differ at each output by one operator's own error. Two more runs with nudged inputs show what rounding could do: one
by an ulp, and one by the noise that rounded weights and run-time quantisation add.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from tensorkind.checking.encoding import Array
from tensorkind.checking.inner.groups import Group, Profile
from tensorkind.checking.inner.matching import Seen, Structures, compare_tame
from tensorkind.checking.inner.own_error import OwnError, Response
from tensorkind.checking.links import End, Link
from tensorkind.checking.results import Evidence
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides import CANDIDATE, REFERENCE, ModelSide, Sample, Side, Values, both
from tensorkind.dtypes import TensorSpec
from tensorkind.models.graph import Role

Names = tuple[str, str]
_INT8_LEVELS = 127
_CHANNELWISE_NUDGE = 1 / 8


def lead_of(sides: tuple[Side, Side]) -> int:
    """The side that supplies the tensors: the reference, unless the candidate is a recording and cannot be fed."""
    return REFERENCE if isinstance(sides[CANDIDATE], ModelSide) else CANDIDATE


class Bench:
    def __init__(self, sides: tuple[Side, Side], structures: Structures, seen: Seen, tolerance: Tolerance) -> None:
        self.sides, self.seen, self._tolerance = sides, seen, tolerance
        self.lead = lead_of(sides)
        self.follower = 1 - self.lead
        self._varying = [structure.follows([Role.DISCRETE]) for structure in structures]
        largest = max((value.size for side in seen[0] for value in side.values()), default=0)
        self._signs = np.random.default_rng(0).integers(2, size=2 * largest + 64, dtype=np.int8) * np.int8(2) - np.int8(
            1
        )

    @contextmanager
    def cut(self, position: int, links: Iterable[Link], outputs: Sequence[str]) -> Iterator[Callable[[Values], Values]]:
        side = self.sides[position]
        assert isinstance(side, ModelSide)
        cuts = {}
        for end in (link.ends[position] for link in links):
            declared = side.graph.specs.get(end.name)
            if end.name in side.graph.producers and not (declared and declared.container):
                shape = self.seen[0][position][end.name].shape
                cuts[end.name] = TensorSpec(
                    end.encoding.dtype, (None,) * len(shape) if end.name in self._varying[position] else shape
                )
        with side.cut(outputs, cuts) as run:
            yield run

    def feeds(self, links: Iterable[Link], sample: Sample, lead: Values) -> tuple[Values, Values]:
        """The same real values for both cut models."""
        feeds = dict(sample.feeds[0]), dict(sample.feeds[1])
        can_share = isinstance(self.sides[self.lead], ModelSide)
        for link in links:
            value = lead[link.names[self.lead]]
            if self.lead == REFERENCE:
                value = link.shared(value) if can_share else value
                feeds[CANDIDATE][link.candidate.name] = link.to_candidate(value)
            else:
                feeds[REFERENCE][link.reference.name] = link.to_reference(value)
            feeds[self.lead][link.names[self.lead]] = value
        return feeds

    def measure(
        self, links: Sequence[Link], groups: Sequence[Group], leads: Iterable[tuple[Sample, Values]]
    ) -> dict[Names, OwnError]:
        errors = {group.link.names: OwnError(group) for group in groups}
        if not groups:
            return errors
        # Unless a tensor has to be rounded for the other side's sake, the lead's values are already its answer. But
        # cutting changes how a runtime optimises, and equal models must stay equal: both are cut, or neither.
        are_equal = all(_are_equal(link, sample) for sample in self.seen for link in links)
        needs_rounding = any(link.reference.grid != link.candidate.grid and not link.coarser.is_exact for link in links)
        may_be_equal = are_equal or self.sides[0].kernels == self.sides[1].kernels
        cuts_lead = isinstance(self.sides[self.lead], ModelSide) and (needs_rounding or may_be_equal)
        cut_at = () if are_equal and not cuts_lead else links
        with ExitStack() as stack:
            runs = {}
            for position in (self.follower, self.lead)[: 1 + cuts_lead]:
                outputs = [group.link.names[position] for group in groups]
                runs[position] = stack.enter_context(self.cut(position, cut_at, outputs))
            for sample, lead in leads:
                feeds = self.feeds(links, sample, lead)
                nudges = _Nudges(self, links, groups, feeds)
                run_lead = partial(runs[self.lead], feeds[self.lead]) if cuts_lead else lead.copy
                followed, led = both(partial(runs[self.follower], feeds[self.follower]), run_lead)
                results = (led, followed) if self.lead == REFERENCE else (followed, led)
                # Nudged runs are only worth their time if some values differ.
                if any(not _are_equal(group.link, results) for group in groups):
                    fine, coarse = nudges.responses(runs[self.follower], followed)
                else:
                    fine = coarse = {}
                for names, own in errors.items():
                    if nudges.is_fair(own.group):
                        self._add(
                            own, sample, feeds, results, fine.get(names, Response()), coarse.get(names, Response())
                        )
        return errors

    def _add(
        self,
        own: OwnError,
        sample: Sample,
        feeds: tuple[Values, Values],
        results: tuple[Values, Values],
        fine: Response,
        coarse: Response,
    ) -> None:
        link = own.group.link
        aligned = link.aligned(results[0][link.reference.name], results[1][link.candidate.name])
        if aligned is None:
            own.shape_conflict = True
            return
        severity = own.add(*aligned, Profile.of(aligned[1]), fine, coarse, self._tolerance)
        if severity > max(own.worst_severity, 1):
            stored = [
                {
                    name: feeds[side][name]
                    for name in self.sides[side].graph.upstream([link.names[side]], feeds[side])[1]
                }
                | {link.names[side]: results[side][link.names[side]]}
                for side in (0, 1)
            ]
            own.worst_severity, own.evidence = severity, Evidence(sample.name, *aligned, *stored)

    def signs(self, shape: tuple[int, ...], salt: int) -> Array:
        """Seeded plus and minus ones, other ones for each tensor so that a difference of two does not cancel them."""
        count = math.prod(shape)
        if 2 * count > self._signs.size:
            return np.resize(self._signs, shape)
        start = salt * 7919 % (self._signs.size - count)
        return self._signs[start : start + count].reshape(shape)


def _are_equal(link: Link, results: tuple[Values, Values]) -> bool:
    ours, theirs = results[0][link.reference.name], results[1][link.candidate.name]
    return link.is_plain and link.axes is None and np.array_equal(link.lay_out(ours), theirs)


class _Nudges:
    """For one sample: the follower's inputs, moved by as much as rounding could move them."""

    def __init__(
        self, bench: Bench, links: Sequence[Link], groups: Sequence[Group], feeds: tuple[Values, Values]
    ) -> None:
        self._bench, self._groups, self._feeds = bench, groups, feeds
        self._links = [link for link in links if not link.coarser.is_exact]
        self._position = bench.follower
        self._lead_is_fixed = not isinstance(bench.sides[bench.lead], ModelSide)
        self._profiles: dict[Names, Profile] = {}

    def profile(self, link: Link) -> Profile:
        if link.names not in self._profiles:
            end = link.ends[self._bench.lead]
            self._profiles[link.names] = Profile.of(end.encoding.real(self._feeds[self._bench.lead][end.name]))
        return self._profiles[link.names]

    def is_fair(self, group: Group) -> bool:
        """A recording cannot be recomputed from clipped inputs, so nothing can be said where the model clips them."""
        return not self._lead_is_fixed or all(
            read.limits[0] - read.coarser.step <= self.profile(read).low
            and self.profile(read).high <= read.limits[1] + read.coarser.step
            for read in group.reads
            if read.coarser.step
        )

    def responses(
        self, run: Callable[[Values], Values], base: Values
    ) -> tuple[dict[Names, Response], dict[Names, Response]]:
        noises = {group.link.names: noise for group in self._groups if (noise := self._noise(group))}
        floats = [link for link in self._links if link.ends[self._position].encoding.eps]
        fine_feeds = {link.names[self._position]: self._by_an_ulp(link, salt) for salt, link in enumerate(floats)}
        pending_fine = partial(run, self._feeds[self._position] | fine_feeds) if floats else base.copy
        moved, prepared = both(pending_fine, lambda: self._coarse_feeds(noises))
        coarse_feeds, sizes = prepared
        pending_coarse = partial(run, self._feeds[self._position] | coarse_feeds) if sizes else base.copy
        moved_far, fine = both(
            pending_coarse, lambda: {g.link.names: self._response(g, base, moved) for g in self._groups if floats}
        )
        coarse = {}
        for group in self._groups:
            nudged_by = [sizes[read.names] for read in group.reads if read.names in sizes]
            if nudged_by and (names := group.link.names) in noises:
                coarse[names] = self._response(group, base, moved_far).scaled(noises[names] / min(nudged_by))
        return fine, coarse

    def _noise(self, group: Group) -> float:
        """Relative to the group's inputs."""
        squares = group.input_noise**2
        for read in group.reads:
            grids = [end.grid for end in read.ends]
            if group.quantizes_at_run_time and not read.coarser.is_exact:
                squares += self.profile(read).noise(self.profile(read).peak / _INT8_LEVELS) ** 2
            if read.coarser.step and (group.has(Role.DISCRETE) or (self._lead_is_fixed and grids[0] != grids[1])):
                squares += self.profile(read).noise(read.coarser.step) ** 2
            elif grids[0] != grids[1] and (finer := min(grid.step for grid in grids)):
                squares += self.profile(read).noise(finer) ** 2  # one grid cannot hold the other's values
        return math.sqrt(squares)

    def _by_an_ulp(self, link: Link, salt: int) -> Array:
        end, real = self._real(link)
        eps = max(grid.eps for grid in (link.reference.grid, link.candidate.grid))
        with np.errstate(over="ignore", invalid="ignore"):
            return end.encoding.store(
                np.asarray(real + real * real.dtype.type(eps) * self._bench.signs(real.shape, salt))
            )

    def _coarse_feeds(self, noises: Mapping[Names, float]) -> tuple[Values, dict[Names, float]]:
        """The nudged tensors, and the relative size of each one's nudge."""
        readers: dict[Names, list[Group]] = {}
        for group in self._groups:
            for read in group.reads if group.link.names in noises else ():
                readers.setdefault(read.names, []).append(group)
        feeds, sizes = {}, {}
        for salt, link in enumerate(self._links):
            if link.names not in readers or not (rms := self.profile(link).rms):
                continue
            end, real = self._real(link)
            size = max(*(noises[group.link.names] for group in readers[link.names]), 2 * end.grid.eps)
            signs = self._bench.signs(real.shape, salt)
            if all(group.is_channelwise and not group.quantizes_at_run_time for group in readers[link.names]):
                size = max(size, _CHANNELWISE_NUDGE) if end.grid.step else size
                change = real * np.float32(size) * signs
            else:
                # A nudge of less than a step would be rounded away, so a whole one is taken and the response scaled.
                size = math.ceil(size * rms / end.grid.step) * end.grid.step / rms if end.grid.step else size
                # Every value gets its share, and large ones more: it is near them that activations let errors through.
                change = np.maximum(np.abs(real), np.float32(rms)) * np.float32(size) * (signs * (real != 0))
            with np.errstate(over="ignore", invalid="ignore"):
                feeds[end.name], sizes[link.names] = end.encoding.store(np.asarray(real + change)), size
        return feeds, sizes

    def _real(self, link: Link) -> tuple[End, Array]:
        end = link.ends[self._position]
        return end, end.encoding.real(self._feeds[self._position][end.name])

    def _response(self, group: Group, base: Values, moved: Values) -> Response:
        end = group.link.ends[self._position]
        if moved[end.name].shape != base[end.name].shape:
            return Response(math.inf, math.inf)
        found = compare_tame(end.encoding.real(moved[end.name]), end.encoding.real(base[end.name]))
        return Response(found.error_energy, found.max_abs_error)
