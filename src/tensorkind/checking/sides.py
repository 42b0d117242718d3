"""The two things that a check compares: running models, or recordings of them."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from tensorkind.checking.encoding import Array, Encoding, refuse_impossible_scales
from tensorkind.dtypes import TensorSpec
from tensorkind.models.graph import Graph, Role
from tensorkind.runtimes.model import Model, Program
from tensorkind.runtimes.protocol import Value

REFERENCE, CANDIDATE = 0, 1
Values = dict[str, Array]
First = TypeVar("First")
Second = TypeVar("Second")


@dataclass(frozen=True)
class Sample:
    index: int
    total: int
    name: str
    feeds: tuple[Values, Values]  # stored values for the reference and for the candidate


Run = Callable[[Sample], Values]


class Side(ABC):
    """`position` is REFERENCE or CANDIDATE."""

    position: int
    graph: Graph
    kernels: str
    precision: float  # the significant bits of the coarsest values in it
    notes: tuple[str, ...] = ()

    @abstractmethod
    def outputs(self, samples: Sequence[Sample]) -> list[Values]:
        """Of the untouched model."""

    @abstractmethod
    def observer(self) -> AbstractContextManager[Run]:
        """Gives inputs, inner tensors and outputs."""

    def load(self) -> None:  # noqa: B027 - a recording has nothing to load
        pass

    def unload(self) -> None:  # noqa: B027
        pass

    def close(self) -> None:  # noqa: B027
        pass


class ModelSide(Side):
    def __init__(self, position: int, model: Model) -> None:
        self.position, self.model, self.graph = position, model, model.graph
        self.kernels, self.precision = model.choice.kernels, precision_of(model.graph)

    def load(self) -> None:
        self.model.program.load()
        self.notes = self.model.program.notes
        refuse_impossible_scales(self.graph)

    def outputs(self, samples: Sequence[Sample]) -> list[Values]:
        results = self.model.program.run_many([sample.feeds[self.position] for sample in samples])
        return [_as_arrays(result) for result in results]

    @contextmanager
    def observer(self) -> Iterator[Run]:
        with self.cut(self.observable, {}) as run:
            yield lambda sample: sample.feeds[self.position] | run(sample.feeds[self.position])

    @property
    def observable(self) -> list[str]:
        return list(dict.fromkeys([*self.graph.inner_tensors, *self.graph.source.outputs]))

    @contextmanager
    def cut(self, outputs: Sequence[str], cuts: Mapping[str, TensorSpec]) -> Iterator[Callable[[Values], Values]]:
        with self.model.variant(self.graph.rewrite(outputs, cuts)) as program:
            yield partial(self._run, program)

    def unload(self) -> None:
        self.model.program.unload()

    def close(self) -> None:
        self.model.close()

    def _run(self, program: Program, feeds: Values) -> Values:
        """Leaves out inner sequences and maps, which cannot be fed back as arrays."""
        results, outputs = program.run(feeds), self.graph.source.outputs
        return {name: as_array(v) for name, v in results.items() if isinstance(v, np.ndarray) or name in outputs}


def _as_arrays(outputs: Mapping[str, Value]) -> Values:
    """The keys of maps, such as a classifier's labels, count as an output of their own."""
    arrays = {}
    for name, value in outputs.items():
        arrays[name] = as_array(value)
        maps = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]
        if maps:
            arrays[f"{name} keys"] = np.array([str(key) for item in maps for key in sorted(item)], object)
    return arrays


def as_array(value: Value) -> Array:
    """A sequence or a map as one array: items in order, and a map's values in the order of their keys."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, dict):
        return as_array([value[key] for key in sorted(value)])
    if not isinstance(value, list):
        return (
            np.empty(0, np.float32)
            if value is None
            else np.asarray(value, np.float32 if type(value) is float else None)
        )
    items = [as_array(item) for item in value]
    if not items:
        return np.empty(0, np.float32)
    return np.stack(items) if len({item.shape for item in items}) == 1 else np.concatenate([i.ravel() for i in items])


def precision_of(graph: Graph) -> float:
    bits = [Encoding.of(spec).precision for name, spec in graph.specs.items() if name in graph.activations]
    for operator in graph.operators:
        bits += [8] if operator.quantizes_at_run_time else []
        bits += [operator.weight_bits] if operator.weight_bits else []
        types = set(operator.body_types)
        if operator.role in (Role.DOT, Role.DEPTHWISE, Role.CONVERT):
            types |= {graph.specs[name].dtype for name in operator.inputs if name in graph.constants}
        bits += [
            Encoding(t).precision if t.float_format else t.bits
            for t in types
            if t.float_format or (t.is_integer and t.bits <= 16)
        ]
    return min(bits, default=float("inf"))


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
