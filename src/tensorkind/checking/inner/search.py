"""Pairs, measures, and pairs again where a fault or a false pair is in the way, until the findings are stable."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tensorkind.checking.inner.findings import is_suspect, layers_from, status_of
from tensorkind.checking.inner.groups import Group, Grouper
from tensorkind.checking.inner.guessing import Guesser
from tensorkind.checking.inner.matching import Order, Seen, Structures, accumulated_db, match_by_value
from tensorkind.checking.inner.measuring import Bench, Names, lead_of
from tensorkind.checking.inner.own_error import OwnError
from tensorkind.checking.inner.structure import Structure
from tensorkind.checking.links import Link
from tensorkind.checking.results import Layer, Status
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides import ModelSide, Run, Sample, Side, Values, both

_PAIRING_BYTES = 1 << 23
_MOST_REPAIRS, _FEW_SUSPECTS = 12, 6
# A smaller error than this does not upset the pairing of later tensors.
_HARMLESS_DB = 60.0
_UPSET_DB, _NOISY_DB = 10.0, 20.0
_HEALED = 0.1  # of an error's energy
_ASSUMED_NOISE = {8: 0.03, 16: 2**-11}  # by a recorded model's precision


@dataclass(frozen=True)
class Inspection:
    layers: tuple[Layer, ...]
    groups: tuple[Group, ...]  # one for each layer
    links: tuple[Link, ...]
    structures: Structures
    samples: Sequence[Sample]  # those in `seen`
    seen: Seen


def inspect(
    sides: tuple[Side, Side], given: Sequence[Link], samples: Sequence[Sample], tolerance: Tolerance
) -> Inspection:
    """`given` holds the links of the inputs and outputs. The first samples are those to pair tensors on."""
    lead = lead_of(sides)
    with sides[lead].observer() as observe_lead:
        # Each loaded variant may hold a copy of the weights, so none is kept longer than it is needed.
        with sides[1 - lead].observer() as observe_follower:
            observers = (observe_follower, observe_lead) if lead else (observe_lead, observe_follower)
            seen: list[tuple[Values, Values]] = []
            for sample in samples:
                seen.append(both(partial(observers[0], sample), partial(observers[1], sample)))
                if len(seen) * sum(value.nbytes for value in seen[0][0].values()) > _PAIRING_BYTES:
                    break
        search = _Search(sides, observe_lead, given, samples, seen, tolerance)
        search.run()
    errors = list(search.errors.values())
    accumulated = [accumulated_db(own.group.link, seen) for own in errors]
    layers = layers_from(errors, accumulated, tolerance, same_kernels=sides[0].kernels == sides[1].kernels)
    return Inspection(
        layers, tuple(own.group for own in errors), tuple(search.links), search.structures, samples[: len(seen)], seen
    )


class _Search:
    def __init__(
        self,
        sides: tuple[Side, Side],
        observe_lead: Run,
        given: Sequence[Link],
        samples: Sequence[Sample],
        seen: Seen,
        tolerance: Tolerance,
    ) -> None:
        self.structures = Structure(sides[0].graph, seen[0][0]), Structure(sides[1].graph, seen[0][1])
        self._bench = Bench(sides, self.structures, seen, tolerance)
        self._observe_lead, self._samples, self._seen = observe_lead, samples, seen
        recorded = [side.precision for side in sides if not isinstance(side, ModelSide)]
        assumed = next((noise for bits, noise in _ASSUMED_NOISE.items() if recorded and recorded[0] <= bits), 0.0)
        self._grouper = Grouper(self.structures, seen, assumed)
        self._given = {link.names for link in given}
        self._banned: set[Names] = set()
        self.links = [*given, *match_by_value(self.structures, seen, given)]
        self.errors: dict[Names, OwnError] = {}

    def run(self) -> None:
        guesser = self._guesser()
        self._adopt(
            [*self.links, *(link for group in self._grouper.groups(self.links) for link in guesser.hidden(group))]
        )
        # A few suspects are often a false pair. Many are the wake of a true fault, which has to be repaired first.
        is_quiet = len(self._suspects()) <= _FEW_SUSPECTS
        if is_quiet:
            self._drop_false_links()
        if self._repair() or not is_quiet:
            self._drop_false_links()
        self._move_links()

    def _guesser(self) -> Guesser:
        return Guesser(self.structures, self._seen, self.links, self._banned)

    def _leads(self) -> Iterator[tuple[Sample, Values]]:
        """Computed again each time rather than kept, so that memory does not grow with the samples."""
        for place, sample in enumerate(self._samples):
            yield sample, self._seen[place][self._bench.lead] if place < len(self._seen) else self._observe_lead(sample)

    def _measure(self, links: Sequence[Link]) -> dict[Names, OwnError]:
        return self._bench.measure(links, self._grouper.groups(links), self._leads())

    def _adopt(self, links: Sequence[Link], errors: dict[Names, OwnError] | None = None) -> None:
        if not self.errors or {(k.names, k.axes) for k in links} != {(k.names, k.axes) for k in self.links}:
            self.links, self.errors = list(links), errors or self._measure(links)

    def _suspects(self) -> list[OwnError]:
        return [own for own in self.errors.values() if is_suspect(own)]

    def _is_healed(self, own: OwnError, trial: dict[Names, OwnError]) -> bool:
        after = trial.get(own.group.link.names)
        if after is None or after.nonfinite or after.shape_conflict:
            return False
        is_smaller = after.error < _HEALED * own.error or bool(own.nonfinite)
        return is_smaller or (not is_suspect(after) and not after.group.is_wide)

    def _drop_false_links(self) -> None:
        """A false pair shows as two errors in a row that cancel, as when a converter moves a scale between layers."""
        suspects = {own.group.link.names: own for own in self._suspects()}
        readers = (own for own in self.errors.values() if any(read.names in suspects for read in own.group.reads))
        # An operator that does better on its own model's values than on the reference's was fed the wrong thing.
        upset = {
            own.group.link.names: own
            for own in readers
            if is_suspect(own) or own.snr_db < min(accumulated_db(own.group.link, self._seen) - _UPSET_DB, _NOISY_DB)
        }
        doubted = {read.names for own in upset.values() for read in own.group.reads} & suspects.keys() - self._given
        suspects |= upset
        if not doubted:
            return
        remaining = [link for link in self.links if link.names not in doubted]
        trial = self._measure(remaining)
        # Errors that shrink but stay plain are a true fault and its wake, which repairing sorts out.
        pending = [
            names
            for names, own in suspects.items()
            if self._is_healed(own, trial) and status_of(trial[names]) is not Status.FAULT
        ]
        false: set[Names] = set()
        while pending:
            fresh = {read.names for read in suspects[pending.pop()].group.reads} & doubted - false
            false |= fresh
            pending += fresh
        self._banned |= false
        self._adopt([link for link in self.links if link.names not in false], trial if false == doubted else None)

    def _repair(self) -> bool:
        """Cuts the follower at the first faults, so that what follows has the right values again and can be paired."""
        side = self._bench.follower
        structure, model = self.structures[side], self._bench.sides[side]
        assert isinstance(model, ModelSide)
        pinned: dict[Names, Link] = {}
        before = self.links
        for _ in range(_MOST_REPAIRS):
            open_faults = [own for own in self._suspects() if own.group.link.names not in pinned]
            harmful = [own.group for own in open_faults if own.snr_db < _HARMLESS_DB or math.isinf(own.severity)]
            places = structure.places_of(group.link.names[side] for group in harmful)
            first = [g for g, place in zip(harmful, places, strict=True) if not structure.precedes(places, place).any()]
            guesser = self._guesser()
            fresh = [link for group in first for link in guesser.inside(group) or [group.link]]
            fresh = fresh or [link for own in open_faults for link in guesser.inside(own.group)]
            if not fresh:
                break
            pinned |= {link.names: link for link in fresh}
            if all(link.names in self._given for link in fresh):
                continue
            places = structure.places_of(link.names[side] for link in fresh)
            kept = pinned | {
                link.names: link
                for link in self.links
                if link.names in self._given or not structure.precedes(places, structure.places[link.names[side]]).any()
            }
            repaired = []
            with self._bench.cut(side, pinned.values(), model.observable) as run:
                for sample, seen in zip(self._samples, self._seen, strict=False):
                    values = sample.feeds[side] | run(self._bench.feeds(pinned.values(), sample, seen[1 - side])[side])
                    repaired.append((seen[0], values) if side else (values, seen[1]))
            self._adopt([*kept.values(), *match_by_value(self.structures, repaired, list(kept.values()), self._banned)])
        return self.links is not before

    def _move_links(self) -> None:
        """Where one side lacks a bias or an activation, blames the operator that lacks it and not the next one."""
        guesser = self._guesser()
        misleading = {link.names for own in self._suspects() if (link := guesser.misleading_read(own.group))}
        self._adopt([link for link in self.links if link.names not in misleading - self._given])
        guesser = self._guesser()
        moves = [(own, link) for own in self._suspects() for read in own.group.reads if (link := guesser.moved(read))]

        def with_links(moved: Sequence[Link]) -> list[Link]:
            taken = [{link.names[side] for link in moved} for side in (0, 1)]
            return [*(k for k in self.links if k.names[0] not in taken[0] and k.names[1] not in taken[1]), *moved]

        inputs = [{names[side] for names in self._given} for side in (0, 1)]
        moves = [
            (own, link) for own, link in moves if link.names[0] not in inputs[0] and link.names[1] not in inputs[1]
        ]
        order = Order(self.structures, [])
        proposed = {link.names: link for _, link in moves if order.add(link)}
        if not proposed:
            return
        trial = self._measure(with_links(list(proposed.values())))
        healing = {link.names for own, link in moves if self._is_healed(own, trial)}
        needed = [link for names, link in proposed.items() if names in healing]
        self._adopt(with_links(needed), trial if len(needed) == len(proposed) else None)
