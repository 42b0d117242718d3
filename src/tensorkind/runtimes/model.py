"""A model, open in a worker process."""

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from tensorkind.dtypes import TensorSpec
from tensorkind.errors import InputError, ModelError
from tensorkind.jobs import CORES
from tensorkind.models.formats import read_graph
from tensorkind.models.graph import Graph, Source
from tensorkind.runtimes.feeds import Feeds, arrange, position_of
from tensorkind.runtimes.protocol import Loaded, Value
from tensorkind.runtimes.registry import Choice, ModelLike, choose, find_runtime
from tensorkind.runtimes.worker.process import DEFAULT_TIMEOUT, Worker
from tensorkind.runtimes.worker.wire import as_column


class Outputs(Mapping[str, Value]):
    """A run's results, by name or by index. The arrays are the caller's own."""

    def __init__(self, values: Sequence[Value], graph: Graph) -> None:
        self._values, self._specs, self._aliases = values, graph.outputs, graph.public_names

    def __getitem__(self, key: str | int) -> Value:
        try:
            return self._values[position_of(key, self._specs, self._aliases, "The model has no output")]
        except InputError as error:
            raise _UnknownOutputError(str(error)) from None

    def __iter__(self) -> Iterator[str]:
        return (self._aliases.get(spec.name, spec.name) for spec in self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def __repr__(self) -> str:
        return repr(dict(self))


class _UnknownOutputError(InputError, KeyError):
    __str__ = InputError.__str__


class Program:
    """A model or a variant of it, loaded in the model's worker. It takes values on trust, by tensor name."""

    _keys = itertools.count()

    def __init__(self, model: Model, source: Source, *, keep_state: bool = False) -> None:
        self.source, self._keep_state = source, keep_state
        self.loaded = Loaded()
        self._model, self._key = weakref.proxy(model), next(self._keys)  # a cycle would keep the worker alive
        self._loaded_in: Worker | None = None

    @property
    def is_loaded(self) -> bool:
        return self._loaded_in is not None

    def load(self) -> Worker:
        """Loads it again, in a new worker, if the last one died."""
        worker: Worker = self._model.worker()
        if worker is not self._loaded_in:
            options = self._model.choice.options
            if self.source.is_variant:
                settings = {**options.settings, **self._model.program.loaded.pinned}
                options = replace(options, settings=settings, threads=CORES)  # most run alone
            options = replace(options, keep_state=True) if self._keep_state else options
            self.loaded = worker.call(self.source.label, "load", self._key, self.source, options)
            self._loaded_in = worker
        return worker

    def unload(self) -> None:
        if self._loaded_in and self._loaded_in.is_alive:
            self._loaded_in.call(self.source.label, "unload", self._key)
        self._loaded_in = None

    def run_many(self, samples: Sequence[Mapping[str, Value]]) -> list[dict[str, Value]]:
        columns = [as_column([feeds.get(spec.name) for feeds in samples]) for spec in self.source.inputs]
        results: list[list[Value]] = []
        while (done := len(results)) < len(samples):
            rest = [column[done:] for column in columns]
            count, replies = self.load().call(self.source.label, "run", self._key, rest, len(samples) - done)
            results += ([column[row] for column in replies] for row in range(count))
        return [dict(zip(self.source.outputs, values, strict=True)) for values in results]

    def run(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        return self.run_many([feeds])[0]

    def expose(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        """The outputs and inner tensors of one run, from a runtime that exposes them."""
        inputs = [feeds.get(spec.name) for spec in self.source.inputs]
        return dict(self.load().call(self.source.label, "expose", self._key, inputs))


class Model:
    """Get one from `tensorkind.open`. Closing it, or losing the last reference to it, stops its worker."""

    def __init__(self, choice: Choice, *, signature: str | None = None, timeout: float = DEFAULT_TIMEOUT) -> None:
        if not timeout > 0:
            raise InputError(f"The timeout is {timeout}; expected a positive number of seconds.")
        self.choice, self.runtime, self._timeout = choice, find_runtime(choice.runtime), timeout
        self._worker: Worker | None = Worker(self.runtime, timeout)
        try:
            graph = read_graph(choice.content, label=choice.label, signature=signature)
            self.graph = self.runtime.view(graph) if self.runtime.view else graph
        except BaseException:
            self.close()
            raise
        self.program = Program(self, self.graph.source)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._public(self.graph.inputs)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._public(self.graph.outputs)

    @property
    def signatures(self) -> tuple[str, ...]:
        return self.graph.signatures

    def run(self, inputs: Feeds) -> Outputs:
        """Takes a mapping by name or index, a list in order, or the only input's array."""
        graph = self.graph
        values = arrange(inputs, graph.inputs, graph.public_names, graph.label)
        results = self.program.run({spec.name: value for spec, value in zip(graph.inputs, values, strict=True)})
        return Outputs([results[spec.name] for spec in graph.outputs], graph)

    @contextmanager
    def variant(self, source: Source, *, keep_state: bool = False) -> Iterator[Program]:
        """A rewritten copy of the model, on the same kernels."""
        program = Program(self, source, keep_state=keep_state)
        try:
            yield program
        finally:
            program.unload()

    def replace_graph(self, graph: Graph) -> None:
        """With one of the same inputs and outputs."""
        self.program.unload()
        self.graph, self.program = graph, Program(self, graph.source)

    def worker(self) -> Worker:
        if self._worker is None:
            raise ModelError(f"{self.choice.label}: the model is closed.")
        if not self._worker.is_alive:
            self._worker = Worker(self.runtime, self._timeout)
        return self._worker

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorkind.Model {self.choice}>"

    def _public(self, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(replace(spec, name=self.graph.public_names.get(spec.name, spec.name)) for spec in specs)


def open(
    model: ModelLike,
    runtime: str | None = None,
    *,
    signature: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    threads: int | None = None,
    keep_state: bool = False,
) -> Model:
    """Loads a model from "PATH[@RUNTIME[:OPTION,...]]", or from bytes with `runtime`, in a worker process.

    Each run starts from the model's initial state unless `keep_state` is set. `timeout` limits each load and run.
    """
    choice = choose(model, runtime)
    options = replace(choice.options, threads=threads or CORES, keep_state=keep_state)
    opened = Model(replace(choice, options=options), signature=signature, timeout=timeout)
    try:
        if signature is not None and not opened.signatures:
            raise InputError(f"{choice.label} has no signatures, so {signature!r} cannot be chosen.")
        opened.program.load()
    except BaseException:
        opened.close()
        raise
    return opened
