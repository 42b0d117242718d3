"""A model that runs, as a side."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from tensorkind.checking.encoding import refuse_impossible_scales
from tensorkind.checking.sides.protocol import Cutter, Recorded, Sample, Values
from tensorkind.dtypes import TensorSpec
from tensorkind.errors import ModelError
from tensorkind.models.graph import Graph
from tensorkind.numerics.arrays import Array
from tensorkind.runtimes.model import Model, Program
from tensorkind.runtimes.protocol import Value


class LiveSide:
    def __init__(self, position: int, model: Model) -> None:
        self.position, self.model, self.graph, self.kernels = position, model, model.graph, model.choice.kernels
        self.cut: Cutter | None = self._cut if model.runtime.cuts and self.graph.can_rewrite else None
        shows = not self.cut and model.runtime.exposes and set(self.graph.inner_tensors) - {*self.graph.source.outputs}
        self.expose: Callable[[Sample], Values] | None = self._expose if shows else None
        where = f" on {model.runtime.name}" * self.graph.can_rewrite
        self.why_closed = None if self.cut or self.expose else f"{self.graph.label} runs only as a whole{where}."
        self.recorded: Recorded | None = None

    @property
    def notes(self) -> tuple[str, ...]:
        return self.model.program.loaded.notes

    def load(self) -> None:
        self.model.program.load()
        refuse_impossible_scales(self.graph)
        self.graph = self._as_it_runs(self.graph)

    def outputs(self, samples: Sequence[Sample]) -> list[Values]:
        if not self.is_loaded:
            self.load()
        results = self.model.program.run_many([sample.feeds[self.position] for sample in samples])
        return [_as_arrays(result) for result in results]

    def in_a_row(self, samples: Sequence[Sample]) -> list[Values] | None:
        if not self.graph.has_state:
            return None
        with self.model.variant(self.model.graph.source, keep_state=True) as program:
            return [_as_arrays(result) for result in program.run_many([s.feeds[self.position] for s in samples])]

    def fix_draws(self) -> bool:
        if fixed := self.model.graph.inlined().with_fixed_draws():
            self.model.replace_graph(fixed)
            self.graph = self._as_it_runs(fixed)
        return fixed is not None

    def open_up(self, fed: Values) -> None:
        graph = self.model.graph.inlined() if self.cut else self.graph
        if any(spec.name in fed and not spec.required for spec in graph.inputs):
            inputs = tuple(replace(spec, required=spec.required or spec.name in fed) for spec in graph.inputs)
            source = replace(graph.source, inputs=inputs)
            graph = replace(graph, source=source, constants=set(graph.constants).difference(fed))
        self.graph = self._as_it_runs(graph)

    def _as_it_runs(self, graph: Graph) -> Graph:
        loaded = self.model.program.loaded
        if (element := loaded.computes_in) is None:
            return graph.multiplying_in(loaded.multiplies_in) if loaded.multiplies_in else graph
        if all(operator.computes_in for operator in graph.operators):
            return graph
        return replace(graph, operators=tuple(replace(operator, computes_in=element) for operator in graph.operators))

    @property
    def is_loaded(self) -> bool:
        return self.model.program.is_loaded

    def unload(self) -> None:
        self.model.program.unload()

    def close(self) -> None:
        self.model.close()

    @contextmanager
    def _cut(
        self, outputs: Sequence[str], cuts: Mapping[str, TensorSpec], constants: Mapping[Hashable, Array]
    ) -> Iterator[Callable[[Values], Values]]:
        graph = self.graph.with_constants(constants) if constants else self.graph
        with self.model.variant(graph.rewrite(outputs, cuts)) as program:
            yield _Variant(program, self.graph.source.outputs)

    def _expose(self, sample: Sample) -> Values:
        graph, shown = self.graph, self.model.program.expose(sample.feeds[self.position])
        if missing := [name for name in graph.source.outputs if name not in shown]:
            raise ModelError(f"{graph.label}: the tensors that {self.kernels} exposes lack the output {missing[0]!r}.")
        return {name: _joined(shown[name]) for name in graph.observable if name in shown}


@dataclass(frozen=True)
class _Variant:
    """Leaves out inner sequences and maps, which cannot be fed back as arrays."""

    program: Program
    outputs: Sequence[str]  # the model's own

    def __call__(self, feeds: Values) -> Values:
        return self.many([feeds])[0]

    def many(self, samples: Sequence[Values]) -> list[Values]:
        return [
            {name: _joined(v) for name, v in results.items() if isinstance(v, np.ndarray) or name in self.outputs}
            for results in self.program.run_many(samples)
        ]


def _as_arrays(outputs: Mapping[str, Value]) -> Values:
    """The keys of maps, such as a classifier's labels, count as an output of their own."""
    arrays = {}
    for name, value in outputs.items():
        arrays[name] = _joined(value)
        maps = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]
        if maps:
            arrays[f"{name} keys"] = np.array([str(key) for item in maps for key in sorted(item)], object)
    return arrays


def _joined(value: Value) -> Array:
    """A sequence or a map as one array: items in order, and a map's values in the order of their keys."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, dict):
        return _joined([value[key] for key in sorted(value)])
    if not isinstance(value, list):
        return (
            np.empty(0, np.float32)
            if value is None
            else np.asarray(value, np.float32 if type(value) is float else None)
        )
    items = [_joined(item) for item in value]
    if not items:
        return np.empty(0, np.float32)
    return np.stack(items) if len({item.shape for item in items}) == 1 else np.concatenate([i.ravel() for i in items])
