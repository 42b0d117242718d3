"""Runs every sample through both untouched models, here or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from tensorkind.checking.inputs.dataset import Dataset
from tensorkind.checking.links import Link
from tensorkind.checking.planning import Plan
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides import Side, Values, both
from tensorkind.checking.tally import Tally
from tensorkind.jobs import executor, ordered_map

Progress = Callable[[int, int], None]
OpenSides = Callable[[ExitStack], tuple[Side, Side]]

# Chunks depend on sizes alone, so sums are taken in the same order, and come out the same, wherever they are run.
_CHUNK_SAMPLES, _CHUNK_ELEMENTS = 256, 1 << 20
_CHUNKS_IN_FLIGHT = 3  # one is prepared and one is compared while the models run a third
_MOST_JOBS, _FEWEST_CHUNKS_PER_JOB = 64, 2


@dataclass(frozen=True)
class _Work:
    dataset: Dataset
    links: tuple[Link, ...]
    tolerance: Tolerance

    def chunk(self, sides: tuple[Side, Side], indices: range) -> Tally:
        samples = self.dataset.samples(indices)
        results = both(partial(sides[0].outputs, samples), partial(sides[1].outputs, samples))
        return Tally.of(self.links, list(zip(*results, strict=True)), indices.start, self.tolerance)

    def job(self, open_sides: OpenSides, chunks: Sequence[range]) -> list[Tally]:
        """With worker processes of its own, which end with it."""
        with ExitStack() as stack:
            sides = open_sides(stack)
            return [self.chunk(sides, indices) for indices in chunks]


def chunk_size(dataset: Dataset, results: Sequence[tuple[Values, Values]]) -> int:
    elements = dataset.elements + sum(value.size for value in results[0][0].values())
    return max(1, min(_CHUNK_SAMPLES, _CHUNK_ELEMENTS // max(elements, 1)))


def tally_outputs(
    sides: tuple[Side, Side],
    open_sides: OpenSides,
    plan: Plan,
    tolerance: Tolerance,
    *,
    jobs: int,
    cluster: str | None,
    progress: Progress,
) -> Tally:
    dataset, done = plan.dataset, len(plan.first_results)
    work = _Work(dataset, plan.outputs, tolerance)
    size = chunk_size(dataset, plan.first_results)
    starts = range(done, dataset.count, size)

    def chunks(among: range) -> list[range]:
        return [range(start, min(start + size, dataset.count)) for start in among]

    def tallies() -> Iterator[Tally]:
        if cluster is None and (jobs == 1 or len(starts) <= _FEWEST_CHUNKS_PER_JOB):
            with executor(workers=_CHUNKS_IN_FLIGHT) as pool:
                try:
                    yield from ordered_map(pool, partial(work.chunk, sides), chunks(starts), _CHUNKS_IN_FLIGHT + 1)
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

    total = Tally.of(plan.outputs, plan.first_results, 0, tolerance)
    for tally in tallies():
        total.merge(tally)
        progress(total.outputs[0].samples, dataset.count)
    return total
