"""Runs every sample through both untouched models, here or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain

from tensorkind.checking.inputs.dataset import MOST_DEFAULT_SAMPLES, Dataset
from tensorkind.checking.inputs.planning import Plan
from tensorkind.checking.measuring.output_loss import OutputLoss, Watched, loss_of
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides.protocol import Sample, Seen, Sides, kept_outputs, on_both, take_turns
from tensorkind.jobs import Progress, executor, ordered_map

OpenSides = Callable[[ExitStack], Sides]

# Chunks depend on sizes alone, so sums are taken in the same order, and come out the same, wherever they are run.
_CHUNK_SAMPLES, _CHUNK_ELEMENTS = 256, 1 << 20
_CHUNKS_IN_FLIGHT = 3  # one is prepared and one is compared while the models run a third
_CHUNKS_PER_TURN = 32
_MOST_JOBS, _FEWEST_CHUNKS_PER_JOB = 64, 2


@dataclass
class Losses:
    outputs: list[OutputLoss]
    worst: list[tuple[float, int]]  # the lowest SNRs of any output, with their samples

    @classmethod
    def of(cls, outputs: Sequence[Watched], results: Seen, start: int, tolerance: Tolerance) -> Losses:
        losses, snrs = [], []
        for watched in outputs:
            first, second = watched.pair.names
            loss, each = loss_of(watched, [(ours[first], theirs[second]) for ours, theirs in results], start, tolerance)
            losses.append(loss)
            snrs.append(each)
        lowest = ((min(each), index) for index, each in enumerate(zip(*snrs, strict=True), start))
        return cls(losses, sorted(lowest)[:MOST_DEFAULT_SAMPLES])

    def merge(self, later: Losses) -> None:
        for ours, theirs in zip(self.outputs, later.outputs, strict=True):
            ours.merge(theirs)
        self.worst = sorted(self.worst + later.worst)[:MOST_DEFAULT_SAMPLES]


@dataclass(frozen=True)
class _Work:
    dataset: Dataset
    outputs: Sequence[Watched]
    tolerance: Tolerance
    size: int  # of a chunk

    def turn(self, sides: Sides, indices: range) -> list[Losses]:
        """One chunk, or for sides that take turns enough of them to be worth a load."""
        samples = self.dataset.samples(indices)
        if take_turns(sides):
            return self.losses(results_of(sides, samples), indices.start)
        return self.losses(list(zip(*on_both(sides, lambda side: side.outputs(samples)), strict=True)), indices.start)

    def losses(self, results: Seen, first: int) -> list[Losses]:
        starts = range(0, len(results), self.size)
        return [Losses.of(self.outputs, results[at : at + self.size], first + at, self.tolerance) for at in starts]

    def job(self, open_sides: OpenSides, chunks: Sequence[range]) -> list[Losses]:
        """With worker processes of its own, which end with it."""
        with ExitStack() as stack:
            sides = open_sides(stack)
            return [losses for indices in chunks for losses in self.turn(sides, indices)]


def results_of(sides: Sides, samples: Sequence[Sample]) -> Seen:
    return list(zip(*on_both(sides, partial(kept_outputs, samples=samples)), strict=True)) if samples else []


def chunk_size(dataset: Dataset, results: Seen) -> int:
    elements = dataset.elements + sum(value.size for value in results[0][0].values())
    return max(1, min(_CHUNK_SAMPLES, _CHUNK_ELEMENTS // max(elements, 1)))


def measure_outputs(
    sides: Sides,
    open_sides: OpenSides,
    plan: Plan,
    outputs: Sequence[Watched],
    tolerance: Tolerance,
    *,
    jobs: int,
    cluster: str | None,
    progress: Progress,
) -> Losses:
    dataset, done = plan.dataset, len(plan.first_results)
    work = _Work(dataset, outputs, tolerance, chunk_size(dataset, plan.first_results))
    size, in_flight = (work.size * _CHUNKS_PER_TURN, 1) if take_turns(sides) else (work.size, _CHUNKS_IN_FLIGHT)
    starts = range(done, dataset.count, size)

    def chunks(among: range) -> list[range]:
        return [range(start, min(start + size, dataset.count)) for start in among]

    def measured() -> Iterator[Losses]:
        if cluster is None and (jobs == 1 or len(starts) <= _FEWEST_CHUNKS_PER_JOB):
            with executor(workers=in_flight) as pool:
                try:
                    for finished in ordered_map(pool, partial(work.turn, sides), chunks(starts), in_flight + 1):
                        yield from finished
                except BaseException:
                    for side in sides:
                        side.close()  # the pool waits for its threads, and they for the models
                    raise
            return
        per_job = max(_FEWEST_CHUNKS_PER_JOB, -(-len(starts) // (_MOST_JOBS if cluster else 2 * jobs)))
        batches = (chunks(starts[first : first + per_job]) for first in range(0, len(starts), per_job))
        with executor(cluster, workers=jobs) as pool:
            for finished in ordered_map(pool, partial(work.job, open_sides), batches, _MOST_JOBS):
                yield from finished

    total, *others = work.losses(plan.first_results, 0)
    for losses in chain(others, measured()):
        total.merge(losses)
        progress(total.outputs[0].sums.samples, dataset.count)
    return total
