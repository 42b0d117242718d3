"""LiteRT. Options: "xnnpack" (the default), "builtin" or "reference" kernels; delegate=LIBRARY with its KEY=VALUE."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tensorkind.dtypes import DType, Kind, format_shape
from tensorkind.errors import InputError, ModelError
from tensorkind.models.graph import Source
from tensorkind.runtimes.custom_operators import call_kernel, unpack_kernels
from tensorkind.runtimes.litert import pool3d
from tensorkind.runtimes.litert.delegate import load_delegate, measure_share
from tensorkind.runtimes.litert.interpreter import KERNELS, Interpreter, UnknownOperatorError, litert_version
from tensorkind.runtimes.litert.segments import Call, Schedule, Segment, divide, whole
from tensorkind.runtimes.protocol import Options, Value

# It keeps its cache inside the interpreter, though no tensor of the model says so.
_STATEFUL_OPERATOR = "odml.update_kv_cache"


def describe() -> dict[str, str]:
    return {"version": litert_version(), "providers": ", ".join([*KERNELS, "delegate=LIBRARY"])}


def load(source: Source, options: Options) -> LiteRtSession:
    return LiteRtSession(source, options)


class LiteRtSession:
    def __init__(self, source: Source, options: Options) -> None:
        self._delegate = options.settings.get("delegate")
        options.refuse_unknown("litert", KERNELS, options.settings if self._delegate else ["delegate"])
        if len(options.flags) > 1:
            raise InputError(f"litert takes one choice of kernels, not {' and '.join(options.flags)}.")
        if self._delegate == "":
            raise InputError("delegate= names no library; expected a path, as in delegate=libarmnnDelegate.so.")
        # Beside a delegate, the default is the kernels that stay closer to the reference.
        self._kernels = options.flags[0].lower() if options.flags else "builtin" if self._delegate else "xnnpack"
        self._source, self._options = source, options
        names = source.binding.custom_operators
        self._has_state = source.binding.has_state or _STATEFUL_OPERATOR in names
        python_kernels = {name: pool3d.KERNELS[name] for name in names if name in pool3d.KERNELS}
        python_kernels |= unpack_kernels(names, options.custom_operators)
        if not python_kernels:
            self._load(whole(source))
        elif not self._delegate:
            self._load(divide(source, python_kernels))
        else:
            try:  # the delegate comes first: Arm NN's, for one, has 3-D pooling of its own
                self._load(whole(source))
            except UnknownOperatorError:
                self._load(divide(source, python_kernels))

    def _load(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._start()
        # Counted before allocating, which is when XNNPACK takes its own share.
        is_counted = self._delegate and not self._source.is_variant
        share = measure_share(schedule, self._interpreter, self._new_interpreter) if is_counted else None
        self._keeps_delegate = bool(share and self._interpreter.delegate_nodes())
        if len(schedule.steps) == 1 and all(spec.static_shape is not None for spec in self._source.inputs):
            self._allocate_all(tolerated=())
        elif self._source.binding.custom_operators:
            # Only allocating finds a missing kernel. The shapes are not yet the real ones, so the rest is discarded.
            self._allocate_all(tolerated=(RuntimeError,))
            self._start()
        notes = [share.describe(self._delegate or "", self._kernels)] if share else []
        if self._options.flags and self._kernels == "xnnpack" and not (self._delegate or self._source.is_variant):
            notes.append(self._describe_xnnpack())
        if in_python := sorted({step.node.name for step in schedule.steps if isinstance(step, Call)}):
            notes.append(f"Kernels written in Python ran {' and '.join(in_python)}.")
        self.notes: tuple[str, ...] = tuple(notes)

    def _describe_xnnpack(self) -> str:
        """Raises ModelError if it takes nothing, since the user asked for it by name."""

        def start(content: Path | bytes) -> Interpreter:
            interpreter = self._new_interpreter(content)
            with contextlib.suppress(RuntimeError):  # free sizes are not yet the real ones
                interpreter.allocate(0)
            return interpreter

        first = self._interpreter if self._is_allocated else start(self._schedule.content)
        return measure_share(self._schedule, first, start).describe("XNNPACK", "builtin")

    def _new_interpreter(self, content: Path | bytes) -> Interpreter:
        delegate = load_delegate(self._options.settings) if self._delegate else None
        custom_operators = self._source.binding.custom_operators
        return Interpreter(content, self._kernels, self._options.threads, delegate, custom_operators)

    def _start(self) -> None:
        self._interpreter = self._new_interpreter(self._schedule.content)
        self._input_shapes: dict[int, dict[int, tuple[int, ...]]] = {}  # that each subgraph is allocated for
        self._is_allocated = self._has_run = False

    def _allocate_all(self, tolerated: tuple[type[Exception], ...]) -> None:
        for step in self._schedule.steps:
            if isinstance(step, Segment):
                with contextlib.suppress(*tolerated):
                    self._interpreter.allocate(step.subgraph)
        self._is_allocated = True

    def shapes(self) -> dict[int, tuple[int, ...]]:
        """Of the tensors of an undivided model, by index, as the last run left them."""
        return self._interpreter.shapes(self._source.binding.subgraph)

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        binding = self._source.binding
        if self._has_run and self._has_state and not self._options.keep_state:
            self._start()  # resetting variables misses resources, and every subgraph but the first
        self._has_run = True
        values = {**self._schedule.constants, **dict(zip(binding.inputs, inputs, strict=True))}
        for step in self._schedule.steps:
            if isinstance(step, Segment):
                results = self._invoke(step, values)
            else:
                results = call_kernel(step.kernel, step.node, [values[index] for index in step.inputs])
            values.update(zip(step.outputs, results, strict=True))
        return [values[index] for index in binding.outputs]

    def _invoke(self, segment: Segment, values: Mapping[int, Value]) -> list[Value]:
        subgraph, types = segment.subgraph, self._schedule.types
        shapes = {index: values[index].shape for index in segment.inputs}
        if shapes != self._input_shapes.get(subgraph):
            self._input_shapes.pop(subgraph, None)
            self._interpreter.allocate(subgraph, shapes)
            # A delegate that needs fixed shapes chooses its operators again for each new set of them.
            if self._keeps_delegate and not self._interpreter.delegate_nodes():
                listed = ", ".join(map(format_shape, shapes.values()))
                raise ModelError(f"the delegate takes no operator of this model for inputs of shape {listed}.")
            self._input_shapes[subgraph] = shapes
        feeds = {index: _to_runtime(values[index], types[index]) for index in segment.inputs}
        results = self._interpreter.run(subgraph, feeds, segment.outputs)
        return [_from_runtime(value, types[index]) for index, value in zip(segment.outputs, results, strict=True)]


def _to_runtime(value: Value, element: DType) -> Value:
    """The interpreter takes narrow integers widened to a byte, and float8 as its bits."""
    if element.kind is Kind.STRING:
        texts = [text.encode(errors="surrogateescape") for text in value.flat]
        return np.array(texts, dtype=object).reshape(value.shape)
    if element.is_packed:
        return value.astype(element.storage.numpy)
    return value.view(np.uint8) if element.is_float and element.bits == 8 else value


def _from_runtime(value: Value, element: DType) -> Value:
    if element.kind is Kind.STRING:
        encoded = np.asarray(value, object)
        return np.array([text.decode(errors="surrogateescape") for text in encoded.flat], object).reshape(encoded.shape)
    # A scalar comes back as a NumPy scalar, not as an array.
    return np.asarray(value).astype(element.numpy) if element.is_packed else np.asarray(value).view(element.numpy)
