"""LiteRT. Options: "xnnpack" (the default), "builtin" or "reference" kernels; delegate=LIBRARY with its KEY=VALUE."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tensorkind.dtypes import DType, Kind, format_shape
from tensorkind.errors import InputError, ModelError
from tensorkind.models.graph import Source
from tensorkind.runtimes.litert.custom_operators import call_kernel, find_kernels
from tensorkind.runtimes.litert.delegate import delegate_nodes, load_delegate, measure_share
from tensorkind.runtimes.litert.segments import Call, Plan, Segment, divide, whole
from tensorkind.runtimes.protocol import Options, Value

_KERNELS = {
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}


def describe() -> dict[str, str]:
    from importlib.metadata import version

    return {"version": version("ai-edge-litert"), "providers": ", ".join([*_KERNELS, "delegate=LIBRARY"])}


def load(source: Source, options: Options) -> "LiteRtSession":
    return LiteRtSession(source, options)


class _UnknownOperatorError(ModelError):
    pass


class LiteRtSession:
    def __init__(self, source: Source, options: Options) -> None:
        self._delegate = options.settings.get("delegate")
        options.refuse_unknown("litert", _KERNELS, options.settings if self._delegate else ["delegate"])
        if len(options.flags) > 1:
            raise InputError(f"litert takes one choice of kernels, not {' and '.join(options.flags)}.")
        if self._delegate == "":
            raise InputError("delegate= names no library; expected a path, as in delegate=libarmnnDelegate.so.")
        # Beside a delegate, the default is the kernels that stay closer to the reference.
        self._kernels = options.flags[0].lower() if options.flags else "builtin" if self._delegate else "xnnpack"
        self._source, self._options = source, options
        python_kernels = find_kernels(source.binding.custom_operators, options.custom_operators)
        if not python_kernels:
            self._load(whole(source))
        elif not self._delegate:
            self._load(divide(source, python_kernels))
        else:
            try:  # the delegate comes first: Arm NN's, for one, has 3-D pooling of its own
                self._load(whole(source))
            except _UnknownOperatorError:
                self._load(divide(source, python_kernels))

    def _load(self, plan: Plan) -> None:
        self._plan = plan
        self._start()
        # Counted before allocating, which is when XNNPACK takes its own share.
        is_counted = self._delegate and not self._source.is_variant
        share = measure_share(plan, self._interpreter, self._new_interpreter) if is_counted else None
        self._keeps_delegate = bool(share and delegate_nodes(self._interpreter))
        if len(plan.steps) == 1 and all(spec.static_shape is not None for spec in self._source.inputs):
            self._allocate_all(tolerated=())
        elif self._source.binding.custom_operators:
            # Only allocating finds a missing kernel. The shapes are not yet the real ones, so the rest is discarded.
            self._allocate_all(tolerated=(RuntimeError,))
            self._start()
        notes = [share.describe(self._delegate or "", self._kernels)] if share else []
        if in_python := sorted({step.node.name for step in plan.steps if isinstance(step, Call)}):
            notes.append(f"Kernels written in Python ran {' and '.join(in_python)}.")
        self.notes: tuple[str, ...] = tuple(notes)

    @property
    def _native(self) -> Any:
        """The public methods reach only the first subgraph. A kept reference would outlive the delegate."""
        return self._interpreter._interpreter

    def _new_interpreter(self, content: Path | bytes) -> Any:
        with _naming_unknown_operators():
            return Interpreter(
                **({"model_content": content} if isinstance(content, bytes) else {"model_path": str(content)}),
                experimental_op_resolver_type=_KERNELS[self._kernels],
                experimental_delegates=[load_delegate(self._options.settings)] if self._delegate else None,
                num_threads=self._options.threads,
            )

    def _start(self) -> None:
        self._interpreter = self._new_interpreter(self._plan.content)
        self._allocated: set[int] = set()
        self._has_run = False

    def _allocate_all(self, tolerated: tuple[type[Exception], ...]) -> None:
        for step in self._plan.steps:
            if isinstance(step, Segment):
                with contextlib.suppress(*tolerated):
                    self._allocate(step.subgraph)

    def _allocate(self, subgraph: int) -> None:
        with _naming_unknown_operators():
            self._native.AllocateTensors(subgraph)
        self._allocated.add(subgraph)

    def shape_of(self, index: int) -> tuple[int, ...]:
        """Of any tensor of an undivided model, as the last run left it."""
        return tuple(self._native.TensorSize(index, self._source.binding.subgraph).tolist())

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        binding = self._source.binding
        if self._has_run and binding.has_state and not self._options.keep_state:
            self._start()  # resetting variables misses resources, and every subgraph but the first
        self._has_run = True
        values = {**self._plan.constants, **dict(zip(binding.inputs, inputs, strict=True))}
        for step in self._plan.steps:
            if isinstance(step, Segment):
                results = self._invoke(step, values)
            else:
                results = call_kernel(step.kernel, step.node, [values[index] for index in step.inputs])
            values.update(zip(step.outputs, results, strict=True))
        return [values[index] for index in binding.outputs]

    def _invoke(self, segment: Segment, values: Mapping[int, Value]) -> list[Value]:
        native, subgraph, types = self._native, segment.subgraph, self._plan.types
        for index in segment.inputs:
            if values[index].shape != tuple(native.TensorSize(index, subgraph).tolist()):
                native.ResizeInputTensor(index, np.array(values[index].shape, np.int32), False, subgraph)
                self._allocated.discard(subgraph)
        if subgraph not in self._allocated:
            self._allocate(subgraph)
            # A delegate that needs fixed shapes chooses its operators again for each new set of them.
            if self._keeps_delegate and not delegate_nodes(self._interpreter):
                self._allocated.clear()
                shapes = ", ".join(format_shape(values[index].shape) for index in segment.inputs)
                raise ModelError(f"the delegate takes no operator of this model for inputs of shape {shapes}.")
        for index in segment.inputs:
            native.SetTensor(index, _to_runtime(values[index], types[index]), subgraph)
        with _naming_unknown_operators():
            native.Invoke(subgraph)
        return [_from_runtime(native.GetTensor(index, subgraph), types[index]) for index in segment.outputs]


@contextlib.contextmanager
def _naming_unknown_operators() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        found = re.search(r"unresolved custom op: (.+?)\.(?:\s|$)|\((Flex\w+)\) failed", str(error))
        if found is None:
            raise
        name = found[1] or found[2]
        raise _UnknownOperatorError(
            f"LiteRT has no kernel for the custom operator {name!r}. Load a delegate that takes it, with "
            f"@litert:delegate=LIBRARY, or write one in Python with tensorkind.custom_operator({name!r})."
        ) from None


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
