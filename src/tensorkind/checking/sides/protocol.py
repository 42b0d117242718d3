"""What a check needs of a side. Every side runs; one that can also expose or be cut is examined more closely."""

import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar

from tensorkind.dtypes import TensorSpec
from tensorkind.models.graph import Graph
from tensorkind.numerics.arrays import Array

REFERENCE, CANDIDATE = 0, 1
Values = dict[str, Array]
Seen = Sequence[tuple[Values, Values]]  # both sides' tensors, for a few samples
First = TypeVar("First")
Second = TypeVar("Second")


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
    notes: tuple[str, ...]
    why_closed: str | None  # why it cannot expose inner tensors; None if it can
    cut: Cutter | None
    recorded: Recorded | None

    def outputs(self, samples: Sequence[Sample]) -> list[Values]:
        """Of the untouched model."""

    def observer(self) -> AbstractContextManager[Callable[[Sample], Values]]:
        """Gives a sample's inputs, inner tensors and outputs."""

    def open_up(self, fed: Collection[str]) -> None:
        """Makes `graph` as plain as it can be: functions expanded, and the optional inputs in `fed` ordinary ones."""

    def load(self) -> None: ...

    def unload(self) -> None:
        """Frees the untouched model until it is next run."""

    def close(self) -> None: ...


Sides = tuple[Side, Side]


def both(first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
    """Calls them at once. If the first fails the second is not waited for: it may hang until its model is closed."""
    later: Future[Second] = Future()

    def work() -> None:
        try:
            later.set_result(second())
        except BaseException as error:
            later.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return first(), later.result()
