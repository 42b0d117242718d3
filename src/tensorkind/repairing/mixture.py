"""Runs a mix of both models, without building it: each stretch of units runs on the side that it is taken from."""

import math
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from tensorkind.checking.measuring.cuts import Run
from tensorkind.checking.pairing.pairs import Names, Pair
from tensorkind.checking.pairing.structure import Structures
from tensorkind.checking.sides.protocol import CANDIDATE, REFERENCE, Sample, Sides, Values, run_all
from tensorkind.checking.windows.walk import Route
from tensorkind.numerics.arrays import Array
from tensorkind.repairing.units import Unit

Live = dict[Names, tuple[int, Array]]  # the tensors that are still to be read, each with the side that wrote it
Constants = Mapping[Hashable, Array]
_KEPT_BYTES = 1 << 28  # of tensors between stretches: most mixes that are tried begin like an earlier one
_SENT_BYTES = 1 << 21  # to a worker at once: enough to pay for the call, and few enough to stay in the cache
_SPARE_PROGRAMS = 32  # loaded beside the whole blocks of both sides


@dataclass(eq=False)
class Batch:
    """Some samples, with what earlier mixes computed on them."""

    samples: Sequence[Sample]
    known: OrderedDict[tuple[bool, ...], list[Live]] = field(default_factory=OrderedDict)


@dataclass(frozen=True)
class Change:
    """To one unit in float."""

    place: int
    constants: Constants = field(default_factory=dict)
    rounded: Pair | None = None  # what it writes is stored as the candidate would store it


class Mixture:
    """The units lie in fixed blocks, so that a change to one unit loads no more than the pieces of its block."""

    def __init__(
        self,
        sides: Sides,
        structures: Structures,
        pairs: Sequence[Pair],
        outputs: Sequence[Pair],
        units: Sequence[Unit],
    ) -> None:
        self._sides, self._structures, self._outputs, self._units = sides, structures, outputs, units
        self._routes = [Route(structure.graph) for structure in structures]
        self._pairs = {pair.names: pair for pair in pairs}
        self._block = math.isqrt(len(units)) + 1
        self._programs: OrderedDict[tuple[int, int, int], tuple[ExitStack, Run]] = OrderedDict()
        self._written = {group.pair.names: place for place, unit in enumerate(units) for group in unit.groups}
        self._inputs = [pair for pair in pairs if pair.names not in self._written]
        by_name = [{pair.names[side]: pair.names for pair in pairs} for side in (0, 1)]
        # With the tensors of which only the shape is read.
        self._reads = [
            [
                {
                    by_name[side][n]
                    for n in s.graph.upstream([g.pair.names[side] for g in unit.groups], by_name[side])[1]
                }
                for unit in units
            ]
            for side, s in enumerate(structures)
        ]
        self._last_read = {names: place for place in range(len(units)) for side in self._reads for names in side[place]}
        self._last_read |= {pair.names: len(units) for pair in outputs}
        self.has_one_shape = True
        self.widened: Collection[Names] = ()  # the outputs that are returned in the reference's type

    def close(self) -> None:
        while self._programs:
            self._programs.popitem()[1][0].close()

    @cached_property
    def peak_bytes(self) -> int:
        """The most that one sample holds between two units."""
        changes = np.zeros(len(self._units) + 2, np.int64)
        for names, last in self._last_read.items():
            if names[0] in (example := self._structures[0].example):
                changes[[self._written.get(names, 0), last + 1]] += example[names[0]].nbytes * np.array([1, -1])
        return int(changes.cumsum().max())

    def outputs(self, in_float: Collection[int], batch: Batch, change: Change | None = None) -> list[Values]:
        """As the candidate stores them."""
        choice = tuple(place in in_float for place in range(len(self._units)))
        changed = change.place if change else len(choice)
        start = max((len(known) for known in batch.known if known == choice[: min(len(known), changed)]), default=0)
        states = batch.known[choice[:start]] if start else [self._fed(sample) for sample in batch.samples]
        if start:
            batch.known.move_to_end(choice[:start])
        for _, run in groupby(range(start, len(choice)), lambda p: (choice[p], p // self._block, p == changed)):
            first, *others = run
            end, own = first + 1 + len(others), change if first == changed else None
            side, constants = REFERENCE if choice[first] else CANDIDATE, own.constants if own else {}
            states = self._stretch(side, first, end, batch, states, constants)
            if first <= changed and not constants:
                _remember(batch, choice[:end], states)
            if pair := own and own.rounded:
                states = [live | {pair.names: (CANDIDATE, _held_by(CANDIDATE, pair, live))} for live in states]
        return [{pair.candidate.name: self._output(pair, live) for pair in self._outputs} for live in states]

    def _output(self, pair: Pair, live: Live) -> Array:
        if pair.names in self.widened:
            return pair.lay_out(_held_by(REFERENCE, pair, live))
        return _held_by(CANDIDATE, pair, live)

    def _fed(self, sample: Sample) -> Live:
        """A mixed model has the candidate's inputs."""
        fed = sample.feeds[CANDIDATE]
        return {
            pair.names: (CANDIDATE, fed[pair.candidate.name]) for pair in self._inputs if pair.candidate.name in fed
        }

    def _stretch(
        self, side: int, first: int, end: int, batch: Batch, states: list[Live], constants: Constants
    ) -> list[Live]:
        reads = [self._pairs[names] for names in set().union(*self._reads[side][first:end]) if names in states[0]]
        writes = [
            g.pair
            for unit in self._units[first:end]
            for g in unit.groups
            if self._last_read.get(g.pair.names, 0) >= end
        ]
        later = [{names: v for names, v in live.items() if self._last_read.get(names, 0) >= end} for live in states]
        if not writes:
            return later
        example = self._structures[side].example
        size = sum(example[pair.names[side]].nbytes for pair in (*reads, *writes) if pair.names[side] in example)
        at_once = _SENT_BYTES // max(size, 1) + 1
        with ExitStack() as stack:
            run = self._program(side, (first, end), reads, writes, constants, stack)
            for part in (slice(start, start + at_once) for start in range(0, len(states), at_once)):
                fed = [
                    sample.feeds[side] | {pair.names[side]: _held_by(side, pair, live) for pair in reads}
                    for sample, live in zip(batch.samples[part], states[part], strict=True)
                ]
                for live, results in zip(later[part], run_all(run, fed), strict=True):
                    live |= {pair.names: (side, results[pair.names[side]]) for pair in writes}
        return later

    def _program(
        self,
        side: int,
        span: tuple[int, int],
        reads: Sequence[Pair],
        writes: Sequence[Pair],
        constants: Constants,
        once: ExitStack,
    ) -> Run:
        key, cut = (side, *span), self._sides[side].cut
        if key in self._programs and not constants:
            self._programs.move_to_end(key)
            return self._programs[key][1]
        assert cut
        cuts = self._routes[side].cuts({p.names[side]: self._structures[side].example[p.names[side]] for p in reads})
        if not self.has_one_shape:
            cuts = {name: replace(spec, shape=(None,) * len(spec.shape or ())) for name, spec in cuts.items()}
        stack = once if constants else ExitStack()
        run = stack.enter_context(cut([pair.names[side] for pair in writes], cuts, constants))
        if not constants:
            self._programs[key] = stack, run
            if len(self._programs) > 2 * self._block + _SPARE_PROGRAMS:
                self._programs.popitem(last=False)[1][0].close()
        return run


def _remember(batch: Batch, choice: tuple[bool, ...], states: list[Live]) -> None:
    def size() -> int:
        return sum(values.nbytes for each in batch.known.values() for _, values in each[0].values()) * len(states)

    batch.known[choice] = states
    while len(batch.known) > 1 and size() > _KEPT_BYTES:
        batch.known.popitem(last=False)


def _held_by(side: int, pair: Pair, live: Live) -> Array:
    writer, values = live[pair.names]
    if writer == side:
        return values
    if side == REFERENCE:
        return pair.to_reference(values)
    stored, encoding = pair.to_candidate(values), pair.candidate.encoding
    is_narrowed = encoding.eps > pair.reference.encoding.eps > 0 and not encoding.quantization
    if is_narrowed and (beyond := np.abs(real := pair.lay_out(values)) > encoding.dtype.max).any():
        return np.where(beyond, np.copysign(np.inf, real), stored).astype(stored.dtype)  # a model's cast overflows
    return stored
