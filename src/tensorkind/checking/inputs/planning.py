"""Finds inputs that both sides accept, and the pairing under which they agree best."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from tensorkind.checking.inputs.dataset import Dataset, Supplier, build_dataset, slots_for, suppliers_for
from tensorkind.checking.inputs.recipes import Mood
from tensorkind.checking.inputs.shapes import InputSpecs, attempts
from tensorkind.checking.inputs.supplied import Given, Slot
from tensorkind.checking.pairing.interface import Overrides, input_pairings, pair_outputs
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.settings import Feeding
from tensorkind.checking.sides.protocol import Recorded, Seen, Side, Sides, Values, kept_outputs, on_both, take_turns
from tensorkind.dtypes import dtype, format_shape
from tensorkind.errors import LESS_MEMORY, InputError, ModelError, WorkerDiedError
from tensorkind.numerics.stats import Stats, stats

# No other pairing is tried once one agrees to a thousandth, and a less likely one has to halve the error.
_CONVINCING_DB, _CLEARLY_BETTER_DB = 60.0, 6.0
_PROBE_ELEMENTS = 1 << 12
_FLAGS = "Set sizes with --dim NAME=N, values with --range NAME=LOW:HIGH, or supply an input with --input NAME=FILE."


class _RefusedError(ModelError):
    """The reference takes none of the inputs tried."""


class CandidateRefusedError(ModelError):
    """It does not load, or does not run what the reference does."""

    dataset: Dataset | None = None  # what it was fed, if it loads


@dataclass(frozen=True)
class Plan:
    dataset: Dataset
    outputs: tuple[Pair, ...]
    missing: tuple[str, ...]  # the reference's outputs that the candidate lacks
    extra: tuple[str, ...]  # and the other way round
    first_results: Seen
    agreement_db: float
    notes: tuple[str, ...]
    slots: Sequence[Slot]


@dataclass(frozen=True)
class _RecordedInput:
    side: Side
    recorded: Recorded
    slot: Slot

    @property
    def label(self) -> str:
        return self.side.graph.label

    def __len__(self) -> int:
        return self.recorded.sample_count or 1

    def read(self, indices: range) -> list[Given]:
        end = self.slot.pair.ends[self.side.position]
        values = np.stack([self.recorded.value(end.name, index, len(self)) for index in indices])
        return [Given(values, end.encoding, self.side.position, label=self.label)]

    def sample_name(self, index: int) -> str:
        return f"sample {index}"


def make_plan(sides: Sides, feeding: Feeding, pairs: Mapping[str, str]) -> Plan:
    graphs = sides[0].graph, sides[1].graph
    overrides = Overrides(pairs, *graphs)
    best, failures = None, []
    for pairing in input_pairings(*graphs, overrides, {name for name, _ in feeding.data if name}):
        try:
            plan = _plan_for(sides, pairing, feeding, overrides)
        except WorkerDiedError:
            raise
        except ModelError as error:
            failures.append(error)
            continue
        if best is None or plan.agreement_db > max(best.agreement_db, 0) + _CLEARLY_BETTER_DB:
            best = plan
        if best.agreement_db >= _CONVINCING_DB:
            break
    if best is None:
        raise failures[0]
    return best


def _plan_for(sides: Sides, pairing: Sequence[InputSpecs], feeding: Feeding, overrides: Overrides) -> Plan:
    graphs = sides[0].graph, sides[1].graph
    slots = slots_for(graphs, pairing, feeding)
    side = next((side for side in sides if side.recorded), None)
    recording = side and side.recorded
    suppliers: Mapping[int, Supplier]
    if side and recording and recording.sample_count:
        if feeding.data:
            raise InputError(f"{side.graph.label} holds the inputs that it was recorded with; leave out --input.")
        suppliers = {place: _RecordedInput(side, recording, slot) for place, slot in enumerate(slots)}
    else:
        suppliers = suppliers_for(slots, feeding, splits_batches=side is None)
    if side and len(suppliers) < len(slots):
        raise InputError(
            f"{side.graph.label} holds outputs but not the inputs that gave them. Supply those with --input."
        )

    dataset, results, notes = first_that_runs(sides, slots, suppliers, feeding)
    if recording and recording.sample_count:
        count = min(dataset.count, recording.sample_count)
        dataset = replace(dataset, count=count, is_replayed_noise=recording.is_invented)
    paired = pair_outputs(*graphs, results, overrides)
    missing = tuple(name for name in results[0][0] if name not in paired and overrides.partners.get(name) != "")
    taken = {pair.candidate.name for pair, _ in paired.values()}
    extra = tuple(name for name in results[0][1] if name not in taken)
    score = float(np.mean([min(max(agreement, 0), _CONVINCING_DB) for _, agreement in paired.values()]))
    return Plan(dataset, tuple(pair for pair, _ in paired.values()), missing, extra, results, score, notes, slots)


def _datasets(
    sides: Sequence[Side], slots: Sequence[Slot], suppliers: Mapping[int, Supplier], feeding: Feeding, mood: Mood
) -> Iterator[Dataset]:
    seen = set()
    # A model alone is being recorded, and a batch of one suits whatever the recording is compared with later.
    for sizes in attempts((2, 1) if len(sides) > 1 else (1, 2), is_supplied=bool(suppliers)):
        dataset = build_dataset((sides[0].graph, sides[-1].graph), slots, suppliers, feeding, sizes, mood=mood)
        if (shapes := tuple(feed.shape for feed in dataset.feeds)) not in seen:
            seen.add(shapes)
            yield dataset


def first_that_runs(
    sides: Sequence[Side],
    slots: Sequence[Slot],
    suppliers: Mapping[int, Supplier],
    feeding: Feeding,
    *,
    mood: Mood = Mood.USUAL,
) -> tuple[Dataset, list[tuple[Values, Values]], tuple[str, ...]]:
    """The first choice of sizes that the reference takes, with both sides' results on its first samples.

    The candidate gets no second chance: failing on what the reference accepts is a fault to report.
    """
    failure = None
    for dataset in _datasets(sides, slots, suppliers, feeding, mood):
        # Sides that take turns would have to be loaded again for the rest.
        is_costly = len(sides) > 1 and take_turns((sides[0], sides[1]))
        probed = dataset.count if is_costly else max(1, _PROBE_ELEMENTS // max(dataset.elements, 1))
        count = min(dataset.count, dataset.usual_count, probed)
        samples = dataset.samples(range(count))

        def outcome(side: Side) -> list[Values] | ModelError:
            try:
                return kept_outputs(side, samples)  # noqa: B023 - called within the iteration
            except WorkerDiedError:
                raise
            except ModelError as error:
                return error

        ours, theirs = on_both((sides[0], sides[1]), outcome) if len(sides) > 1 else (outcome(sides[0]), [])
        fed = ", ".join(f"{feed.pair.reference.name}{format_shape(feed.shape)}" for feed in dataset.feeds)
        remedy = f" It was fed {fed}. {_FLAGS}" if dataset.is_generated else ""
        if isinstance(ours, ModelError):
            failure = failure or _RefusedError(f"{ours}{remedy}")
            continue
        if isinstance(theirs, ModelError):
            refusal = CandidateRefusedError(f"{theirs} The reference runs on the same inputs.{remedy}")
            refusal.dataset = dataset if sides[-1].is_loaded and LESS_MEMORY not in str(theirs) else None
            raise refusal
        for other in list(Mood)[1:] if dataset.is_generated and mood is Mood.USUAL and _blanks(ours) else ():
            with suppress(_RefusedError):
                retried = first_that_runs(sides, slots, suppliers, feeding, mood=other)
                if _blanks([reference for reference, _ in retried[1]]) < _blanks(ours):
                    return retried
        notes = (f"The reference refused the first sizes tried, so it was fed {fed}.",) if failure else ()
        return dataset, list(zip(ours, theirs or ours, strict=True)), notes
    assert failure
    raise failure


def _blanks(results: Sequence[Values]) -> int:
    """Counts the float outputs that hold NaN, or one value throughout. Such an output would compare little."""
    floats = (name for name, value in results[0].items() if dtype(value.dtype).is_float)
    spreads = (reduce(Stats.merge, (stats(result[name]) for result in results)) for name in floats)
    return sum(bool(spread.nans or (spread.count > 1 and not spread.min < spread.max)) for spread in spreads)
