"""A model that runs in this process, as a side."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from tensorkind.checking.sides.binding import Bound
from tensorkind.checking.sides.protocol import REFERENCE, Cutter, Recorded, Sample, Values
from tensorkind.dtypes import TensorSpec
from tensorkind.errors import ModelError
from tensorkind.models.graph import Graph
from tensorkind.numerics.arrays import Array
from tensorkind.runtimes.hosted.float32 import full_float32
from tensorkind.runtimes.hosted.protocol import LOCK, as_model_error


class HostedSide:
    is_loaded = True

    def __init__(self, position: int, bound: Bound) -> None:
        self._model, self._interface, self._fed = bound.model, bound.interface, bound.probe
        self.position, self.kernels, self.why_closed = position, bound.model.kernels, bound.model.why_closed
        self.graph = self._described(bound.graph)
        self.cut: Cutter | None = None if self.why_closed else self._cut
        self.expose: Callable[[Sample], Values] | None = None
        self._is_closed = False
        self.recorded: Recorded | None = None

    @property
    def notes(self) -> tuple[str, ...]:
        count = sum(operator.computes_in is not None for operator in self.graph.operators)
        said = (
            f"{self.graph.label} may round the factors of {count} of its products, as its framework's switches allow."
        )
        return (*self._model.notes, *[said] * bool(count))

    def outputs(self, samples: Sequence[Sample]) -> list[Values]:
        feeds = [sample.feeds[self.position] for sample in samples]
        with self._turn():
            if self._fed is None and feeds:  # only a trace shows which weights a call writes to
                self.open_up(feeds[0])
            return self._model.run(self._interface, feeds)

    def in_a_row(self, samples: Sequence[Sample]) -> list[Values] | None:
        if not self.graph.has_state:
            return None
        with self._turn():
            return self._model.run(self._interface, [s.feeds[self.position] for s in samples], keep_state=True)

    def fix_draws(self) -> bool:
        if self._fed is None or not (fixed := self._model.with_fixed_draws(self.graph)):
            return False
        self._model = fixed
        self.open_up(self._fed)
        return True

    def open_up(self, fed: Values) -> None:
        with self._turn():
            self.graph, self._fed = self._described(self._model.trace(self._interface, fed)), fed

    def load(self) -> None:
        pass

    unload = load

    def close(self) -> None:
        """Waits for a call on another thread, so that the user gets the model back as it was."""
        self._is_closed = True
        with LOCK:
            pass

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The reference defines the function, so it takes no short cut. The candidate runs as it would be shipped."""
        with LOCK, full_float32() if self.position == REFERENCE else nullcontext():
            if self._is_closed:
                raise ModelError(f"{self.graph.label}: the model is closed.")
            yield

    def _described(self, graph: Graph) -> Graph:
        with LOCK:  # the other side may have the switches
            graph = graph if self.position == REFERENCE else self._model.as_it_runs(graph)
        return replace(graph, public_names=self._interface.public_names, data_files=self._model.files)

    @contextmanager
    def _cut(
        self, outputs: Sequence[str], cuts: Mapping[str, TensorSpec], constants: Mapping[Hashable, Array]
    ) -> Iterator[Callable[[Values], Values]]:
        variant = (self.graph.with_constants(constants) if constants else self.graph).rewrite(outputs, cuts)

        def run(fed: Values) -> Values:
            with self._turn(), as_model_error(variant.label):
                return dict(variant.binding(fed))

        yield run
