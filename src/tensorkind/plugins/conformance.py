"""Tests that a runtime keeps to the protocol. A check on one that does not could pass wrongly."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tensorkind.api.check import check
from tensorkind.checking.record import record
from tensorkind.checking.settings import Feeding
from tensorkind.dtypes import TensorSpec, dtype, format_shape
from tensorkind.errors import Error, InputError, ModelError
from tensorkind.files.store import load
from tensorkind.models.formats import find_format
from tensorkind.numerics.compare import compare
from tensorkind.numerics.quantized import Quantized
from tensorkind.plugins import probes
from tensorkind.runtimes.model import open as open_model
from tensorkind.runtimes.protocol import Value
from tensorkind.runtimes.registry import find_runtime
from tensorkind.runtimes.survey import Trial, status_of

Values = dict[str, Value]
_UNKNOWN_FLAG = "no-such-option"
_SAMPLES = 3


class _BrokenRuleError(Error):
    pass


def conformance(runtime: str, models: Sequence[str | os.PathLike[str]] = ()) -> list[Trial]:
    """`runtime` is what would follow the @. Without `models`, the suite's own ONNX and TFLite ones are tried."""
    record = find_runtime(runtime.partition(":")[0].lower())
    own = [] if models else [name for name in record.formats if name in probes.WRITERS]
    if not (models or own):
        raise InputError(f"The suite has no {' or '.join(record.formats)} model of its own. Name a small one to try.")
    status = status_of(record.name)
    problem = status.problem or (None if status.version else 'describe() gives no "version".')
    trials = [Trial("", "describes itself", problem)]
    if status.problem:
        return trials
    with tempfile.TemporaryDirectory() as scratch:
        for model in models:
            trials += _trials(os.fspath(model), runtime, Path(scratch))
        for name in own:
            honest, faulty = (Path(scratch, f"{stem}.{name}") for stem in ("probe", "faulty"))
            honest.write_bytes(probes.probe(name))
            faulty.write_bytes(probes.probe(name, faulty=True))
            finds = partial(_finds_the_fault, honest, f"{faulty}@{runtime}", names=record.exposes or record.cuts)
            found = [*_trials(str(honest), runtime, Path(scratch)), _tried("", "shows a planted fault", finds)]
            trials += (replace(trial, model=honest.name) for trial in found)
    return trials


def assert_conforms(runtime: str, models: Sequence[str | os.PathLike[str]] = ()) -> None:
    """`conformance` for tests: raises an AssertionError that lists the broken rules."""
    if broken := [trial for trial in conformance(runtime, models) if trial.problem]:
        raise AssertionError("\n".join(f"{trial.model} {trial.rule}: {trial.problem}".strip() for trial in broken))


def _tried(model: str, rule: str, attempt: Callable[[], object]) -> Trial:
    try:
        attempt()
    except Error as error:
        return Trial(model, rule, str(error))
    return Trial(model, rule)


def _trials(model: str, runtime: str, scratch: Path) -> Iterator[Trial]:
    with ExitStack() as stack:
        subject = _Subject(model, runtime, scratch)
        yield (first := _tried(model, "loads and runs", partial(subject.start, stack)))
        if not first.problem:
            yield from (_tried(model, rule, attempt) for rule, attempt in subject.rules())


def _finds_the_fault(honest: Path, faulty: str, *, names: bool) -> None:
    report = check(honest, faulty, samples=_SAMPLES, explore=False)
    if report.ok or (names and [fault.candidate for fault in report.faults[:1]] != [probes.FAULTY_TENSOR]):
        named = ", ".join(fault.candidate for fault in report.faults) or "no tensor"
        raise _BrokenRuleError(f"the verdict is {report.verdict}, for {named}; {probes.FAULTY_TENSOR} is at fault.")


class _Subject:
    """One model on the runtime."""

    def __init__(self, path: str, runtime: str, scratch: Path) -> None:
        self._path, self._runtime, self._scratch = path, runtime, scratch

    def start(self, stack: ExitStack) -> None:
        self._model = stack.enter_context(open_model(self._path, self._runtime))
        self._graph = self._model.graph
        # Recording makes the inputs that a check would.
        made = record(f"{self._path}@{self._runtime}", self._scratch / "run.npz", Feeding(samples=_SAMPLES))
        fed = {spec.name for spec in self._graph.inputs}
        columns = {n: v.values if isinstance(v, Quantized) else v for n, v in load(made.path).items() if n in fed}
        self._feeds = [{name: column[row, ...] for name, column in columns.items()} for row in range(_SAMPLES)]
        self._results = list(map(self._model.program.run, self._feeds))

    def rules(self) -> Iterator[tuple[str, Callable[[], None]]]:
        runtime, default = self._model.runtime, find_format(self._model.choice.format).runtime
        yield "gives the declared types and shapes", partial(self._require_declared, self._results[0])
        yield "answers its inputs", self._answers
        yield "starts each run afresh", self._repeats
        yield "returns new arrays", self._owns_results
        yield "refuses an unknown option", self._refuses_option
        if runtime.exposes and set(self._graph.inner_tensors) - set(self._graph.source.outputs):
            yield "exposes the graph's tensors", self._exposes
        if runtime.cuts and self._graph.can_rewrite:
            yield "runs parts of the model", self._cuts
        if default != runtime.name or runtime.reference_flags:
            yield f"agrees with {default}", self._agrees

    def _require_declared(self, values: Values) -> None:
        for name, value in values.items():
            spec = self._graph.specs.get(name)
            if spec is None or spec.container:
                continue
            if not isinstance(value, np.ndarray):
                raise _BrokenRuleError(f"{name!r} is a {type(value).__name__}; expected a NumPy array.")
            if value.dtype != spec.dtype.numpy or not spec.accepts_shape(value.shape):
                raise _BrokenRuleError(f"{name!r} is {value.dtype}{format_shape(value.shape)}; expected {spec}.")

    def _answers(self) -> None:
        if all(_are_equal(self._results[0], other) for other in self._results[1:]):
            raise _BrokenRuleError(f"{_SAMPLES} different inputs gave the same outputs.")

    def _repeats(self) -> None:
        if not _are_equal(self._model.program.run(self._feeds[0]), self._results[0]):
            raise _BrokenRuleError("the same inputs gave other outputs after other runs.")

    def _owns_results(self) -> None:
        if not all(map(_are_equal, self._model.program.run_many(self._feeds), self._results, strict=True)):
            raise _BrokenRuleError("runs in a row gave other outputs than single ones. Copy a buffer that is reused.")

    def _refuses_option(self) -> None:
        name, _, options = self._runtime.partition(":")
        try:
            open_model(self._path, f"{name}:{_UNKNOWN_FLAG},{options}").close()
        except (InputError, ModelError) as error:
            if _UNKNOWN_FLAG in str(error):
                return
        raise _BrokenRuleError(f"no error names the option {_UNKNOWN_FLAG!r}. Call options.refuse_unknown.")

    def _exposes(self) -> None:
        shown, outputs = self._model.program.expose(self._feeds[0]), set(self._graph.source.outputs)
        if unknown := shown.keys() - self._graph.activations.keys() - self._graph.specs.keys():
            raise _BrokenRuleError(f"the graph has no tensor {min(unknown)!r}.")
        if not outputs < shown.keys():
            raise _BrokenRuleError("expose() has to give every output, and an inner tensor or more.")
        self._require_declared(shown)

    def _cuts(self) -> None:
        """Fed other values at a cut, what follows has to give the outputs that belong to those."""
        graph, outputs = self._graph, self._graph.source.outputs
        with self._model.variant(graph.rewrite(graph.observable)) as program:
            first, second = program.run_many(self._feeds[:2])
        self._require_declared(first)
        inner = {n: v for n, v in second.items() if n not in outputs and isinstance(v, np.ndarray)}
        cuts = {name: TensorSpec(dtype(value.dtype), value.shape) for name, value in inner.items()}
        with self._model.variant(graph.rewrite(outputs, cuts)) as program:
            found = program.run(self._feeds[1] | inner)
        # Cutting may change the kernels, and so the rounding.
        for name in (name for name in outputs if isinstance(found[name], np.ndarray)):
            near, far = (compare(found[name], each[name]).error_energy for each in (second, first))
            if near > far:
                raise _BrokenRuleError(f"{name!r} does not follow from the tensors that were fed.")

    def _agrees(self) -> None:
        if not (report := check(f"{self._path}@{self._runtime}", samples=_SAMPLES, explore=False)).ok:
            raise _BrokenRuleError(f"`tensorkind check MODEL@{self._runtime}` says {report.verdict}.")


def _are_equal(first: Values, second: Values) -> bool:
    return all(
        compare(value, second[name]).identical if isinstance(value, np.ndarray) else value == second[name]
        for name, value in first.items()
    )
