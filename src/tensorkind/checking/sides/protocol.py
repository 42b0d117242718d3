"""What a check needs of a side. Every side runs; one whose inner tensors can be had is examined more closely."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Protocol, runtime_checkable

from tensorkind.checking.windows.scratch import Scratch
from tensorkind.dtypes import TensorSpec
from tensorkind.models.graph import Graph
from tensorkind.numerics.arrays import Array

REFERENCE, CANDIDATE = 0, 1
Values = dict[str, Array]
Seen = Sequence[tuple[Values, Values]]  # both sides' tensors, for a few samples
_FETCHED_BYTES = 1 << 23
_SHARED_WEIGHT_BYTES = 1 << 27  # about what a worker takes before it loads anything


@dataclass(frozen=True)
class Sample:
    index: int
    total: int
    name: str
    feeds: tuple[Values, Values]  # stored values for the reference and for the candidate


class Cutter(Protocol):
    def __call__(
        self, outputs: Sequence[str], cuts: Mapping[str, TensorSpec], constants: Mapping[Hashable, Array]
    ) -> AbstractContextManager[Callable[[Values], Values]]:
        """Loads a variant that returns `outputs`, is fed the tensors in `cuts`, and holds other `constants`."""


@runtime_checkable
class Batching(Protocol):
    """A variant that runs several samples quicker together than one by one."""

    def many(self, samples: Sequence[Values]) -> list[Values]: ...


def run_all(run: Callable[[Values], Values], samples: Sequence[Values]) -> list[Values]:
    return run.many(samples) if isinstance(run, Batching) else list(map(run, samples))


class Recorded(Protocol):
    """What a side that was run beforehand can tell about that run."""

    sample_count: int | None  # None if it does not hold its inputs
    is_invented: bool  # whether those were generated
    is_labelled: bool  # whether it says which of its tensors are outputs
    precision: float  # the significant bits of the coarsest values in the model that it came from

    def value(self, name: str, index: int, total: int) -> Array: ...


class Side(Protocol):
    position: int  # REFERENCE or CANDIDATE
    graph: Graph  # without operators, if they are not known
    kernels: str
    why_closed: str | None  # why it cannot expose inner tensors; None if it can
    cut: Cutter | None
    # For a side that cannot be cut: the inner tensors that it shows, and the outputs as they were in that run.
    expose: Callable[[Sample], Values] | None
    recorded: Recorded | None

    @property
    def notes(self) -> tuple[str, ...]: ...

    @property
    def is_loaded(self) -> bool: ...

    def outputs(self, samples: Sequence[Sample]) -> list[Values]:
        """Of the untouched model."""

    def in_a_row(self, samples: Sequence[Sample]) -> list[Values] | None:
        """The outputs of calls with no reset between them, as a program makes them; None if it keeps no state."""

    def fix_draws(self) -> bool:
        """From now on, it draws the numbers of `models.draws` in place of random ones. Returns whether it can."""

    def open_up(self, fed: Values) -> None:
        """Makes `graph` as plain as it can be for such inputs: functions expanded, and optional inputs ordinary.

        It is called again if other inputs are to be examined.
        """

    def load(self) -> None: ...

    def unload(self) -> None:
        """Frees the untouched model until it is next run."""

    def close(self) -> None: ...


Sides = tuple[Side, Side]


def take_turns(sides: Sides) -> bool:
    """Whether their weights are too large to be loaded side by side."""
    return min(side.graph.total_weight_bytes for side in sides) > _SHARED_WEIGHT_BYTES


def on_both[First](sides: Sides, work: Callable[[Side], First]) -> tuple[First, First]:
    """Has both untouched models work: at once, or else in turn, starting with the one that is loaded."""
    if not take_turns(sides):
        return both(partial(work, sides[0]), partial(work, sides[1]))
    done = {}
    for side in sorted(sides, key=lambda side: not side.is_loaded):
        sides[1 - side.position].unload()
        done[side.position] = work(side)
    return done[REFERENCE], done[CANDIDATE]


def kept_outputs(side: Side, samples: Sequence[Sample]) -> list[Values]:
    """Large outputs are fetched one by one, and wait on disk."""
    scratch, kept, count = Scratch(), list[Values](), 1
    while len(kept) < len(samples):
        kept += map(scratch.keep_all, side.outputs(samples[len(kept) : len(kept) + count]))
        count = _FETCHED_BYTES // max(sum(value.nbytes for value in kept[0].values()), 1) + 1
    return kept


def both[First, Second](first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
    """Calls them at once. If the first fails the second is not waited for: it may hang until its model is closed."""
    later = started(second)
    return first(), later.result()


def started[Second](call: Callable[[], Second]) -> Future[Second]:
    """On a thread that nothing has to wait for."""
    later: Future[Second] = Future()

    def work() -> None:
        try:
            later.set_result(call())
        except BaseException as error:
            later.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return later
