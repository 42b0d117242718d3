"""ExecuTorch behind the neutral graph view. The nodes of XNNPACK delegates are operators like any other."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import Quantization, TensorSpec, format_shape
from tensorkind.errors import FileError, InputError, suggest
from tensorkind.models.constants import Constant, Use, batch_normalization
from tensorkind.models.executorch.method import Method, Step
from tensorkind.models.executorch.operators import operator_of
from tensorkind.models.executorch.parser import Program, decoding
from tensorkind.models.executorch.variant import METHOD_NAME, write_variant
from tensorkind.models.flatbuffer import contents_of
from tensorkind.models.graph import Graph, Operator, Source
from tensorkind.numerics.pack import pack, unpack


class Binding(NamedTuple):
    method: str
    # For each of its arguments: a tensor's order of axes in memory, or the scalar that it was exported with.
    arguments: tuple[tuple[int, ...] | float | None, ...]
    outputs: tuple[int, ...]  # places among its results
    has_state: bool


@dataclass(eq=False, kw_only=True)
class PteGraph(Graph):
    method: Method  # with a step for each operator
    replaced: Mapping[Any, NDArray[Any]] = field(default_factory=dict)

    def constant(self, name: str) -> NDArray[Any]:
        with decoding(self.label):
            return _values(self.method, name)

    def constants_of(self, operator: Operator) -> list[Constant]:
        plain, arguments = super().constants_of(operator), self.method.steps[operator.index].table.get("args")
        if operator.kind == "batchnormalization" and arguments and len(plain) == 4:
            return batch_normalization(plain[0], plain[1], plain[2], plain[3], self.method.item(arguments[6]))
        if operator.type == "addmm" and arguments:
            factors = {Use.OFFSET: self.method.item(arguments[3]), Use.WEIGHTS: self.method.item(arguments[4])}
            return [constant.used_as(constant.use, factors.get(constant.use, 1)) for constant in plain]
        is_scaled = operator.type in ("add", "sub") and arguments and self.method.item(arguments[2]) != 1
        return [] if is_scaled else plain

    def slot(self, name: str) -> Hashable:
        return name if _order(self.method, name) == tuple(range(len(self.specs[name].shape or ()))) else None

    def with_constants(self, values: Mapping[Hashable, NDArray[Any]]) -> Graph:
        return replace(self, replaced=values)

    def has_effects(self, operator: Operator) -> bool:
        step = self.method.steps[operator.index]
        return not step.outputs or any(step.reads.get(number) in self.method.states for number in step.writes)

    def is_observable(self, name: str) -> bool:
        if name in self.source.outputs:
            return True
        writer, readers = self.producers[name], self.consumers.get(name, [])
        steps = [self.method.steps[reader.index] for reader in readers]
        is_overwritten = any(step.reads.get(number) == name for step in steps for number in step.writes)
        # Nothing reads a pool's indices or a normalisation's statistics, and a scale means nothing to the other side.
        is_used = any(name not in reader.parameters for reader in readers)
        is_unscaled = writer.quantizes_at_run_time and name in self.specs and not self.specs[name].dtype.is_float
        return name in self.specs and is_used and not (is_overwritten or is_unscaled)

    def _build(
        self, operators: Sequence[Operator], inputs: Sequence[TensorSpec], outputs: Sequence[str], standalone: bool
    ) -> Source:
        from tensorkind.numerics.cast import cast

        method, fed = self.method, [spec.name for spec in inputs]
        stored = method.stored | {
            name: pack(cast(values, self.specs[name].dtype, overflow="saturate"))
            for name, values in self.replaced.items()
        }
        with decoding(self.label):
            content = write_variant(method, [method.steps[each.index] for each in operators], fed, outputs, stored)
        orders = tuple(_order(method, name) for name in fed)
        binding = Binding(METHOD_NAME, orders, tuple(range(len(outputs))), self.has_state)
        return Source(self.label, "pte", content, tuple(inputs), tuple(outputs), binding=binding)


def read(content: Path | bytes, label: str, signature: str | None) -> PteGraph:
    with decoding(label):
        program = Program.read(contents_of(content), label)
        # Those without inputs only state facts, such as the longest sequence.
        tables = {each["name"]: each for each in program.root["methods"] if each.get("inputs")}
        names = tuple(sorted(tables, key=lambda name: name != METHOD_NAME))
        if signature is not None and signature not in tables:
            raise InputError(f"{label} has no method {signature!r}; it has {list(names)}.{suggest(signature, names)}")
        if not names or not (method := Method(program, tables[chosen := signature or names[0]])).outputs:
            raise FileError(f"{label}: the ExecuTorch model has no method that takes inputs and returns a tensor.")
        for step in method.steps:
            _add_scales(step, method)
        operators = tuple(operator_of(index, step, method) for index, step in enumerate(method.steps))
        _narrow_free_sizes(method)
        arguments = tuple(
            tuple(tensor.get("order", np.empty(0)).tolist())
            if (tensor := method.tensor(number))
            else method.item(number)
            for number in method.table["inputs"]
        )
    places = {name: place for place, name in method.outputs.items()}
    binding = Binding(chosen, arguments, tuple(places.values()), bool(method.states))
    backends = sorted({delegate["backend"] for delegate in method.table.get("delegates", ())})
    return PteGraph(
        source=Source(
            label, "pte", content, tuple(method.specs[n] for n in method.inputs), tuple(places), binding=binding
        ),
        outputs=tuple(method.specs[name] for name in places),
        operators=operators,
        specs=method.specs,
        constants={name for name in method.stored if name in method.specs},
        facts={"format": "ExecuTorch", "delegates": ", ".join(backends)},
        signatures=names,
        signature=chosen,
        can_rewrite=method.is_plain,
        has_state=bool(method.states),
        method=method,
    )


def _order(method: Method, name: str) -> tuple[int, ...]:
    """Of a tensor's axes in memory."""
    tensor = method.tensor(method.numbers[name]) if name in method.numbers else None
    return tuple(
        tensor["order"].tolist() if tensor and "order" in tensor else range(len(method.specs[name].shape or ()))
    )


def _values(method: Method, name: str) -> NDArray[Any]:
    spec, order = method.specs[name], _order(method, name)
    shape = tuple((spec.static_shape or ())[axis] for axis in order)
    values = unpack(method.stored[name][: spec.dtype.nbytes(spec.size or 0)], spec.dtype, shape)
    return values.transpose(np.argsort(order))


def _add_scales(step: Step, method: Method) -> None:
    """Outside a delegate they are the arguments of the kernels that quantise and dequantise."""
    action, _, scope = step.type.partition("quantize_per_")
    if step.delegate or not scope or action not in ("", "de") or any(n not in method.stored for n in step.inputs[1:]):
        return
    name, arguments = step.inputs[0] if action else step.outputs[0], step.table["args"]
    scale, zero = (
        _values(method, step.reads[number]) if number in step.reads else np.array(method.item(number) or 0)
        for number in arguments[1:3]
    )
    scale, zeros = scale.astype(np.float32), zero.astype(np.int64) if zero.any() else 0
    if scope == "tensor":
        scales = Quantization(scale.item(), int(zero.item()))
    elif scope == "channel":
        scales = Quantization(scale, zeros, method.item(arguments[3]))
    elif scope == "channel_group":
        scales = Quantization(scale, zeros, 1, method.item(arguments[6]))
    else:
        return
    method.specs[name] = replace(method.specs[name], quantization=scales)


def _narrow_free_sizes(method: Method) -> None:
    """The file gives only an input's largest shape. The sizes that the program asks for are the free ones."""
    asked = {(step.inputs[0], method.item(step.table["args"][1])) for step in method.steps if step.type == "sym_size"}
    for name in (name for name in method.inputs if method.specs[name].static_shape is None):
        largest = (method.tensor(method.numbers[name]) or {})["sizes"]
        spec = replace(method.specs[name], description=f"at most {format_shape(largest)}", largest=tuple(largest))
        if any(each == name for each, _ in asked):
            spec = replace(spec, shape=tuple(None if (name, axis) in asked else n for axis, n in enumerate(largest)))
        method.specs[name] = spec
