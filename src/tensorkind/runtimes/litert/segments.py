"""Divides a TFLite model between LiteRT and Python, since the wheel has no way to add a kernel to it.

The operators between two Python ones become a subgraph. All stay in one model, so they still share its variables.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from tensorkind.dtypes import DType, TensorSpec
from tensorkind.errors import ModelError
from tensorkind.models.graph import Source
from tensorkind.models.tflite.parser import items, operator_type, read_tflite_model, schema
from tensorkind.models.tflite.quantization import scale_details
from tensorkind.runtimes.custom_operators import CustomNode, Kernel
from tensorkind.runtimes.protocol import Value


class Segment(NamedTuple):
    """A subgraph for LiteRT. Tensors are indices, which are the same in every step."""

    subgraph: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Call(NamedTuple):
    kernel: Kernel
    node: CustomNode
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Schedule:
    """The steps of one run, and the model that holds the subgraphs among them."""

    content: Path | bytes
    steps: tuple[Segment | Call, ...]
    types: Mapping[int, DType]  # of the tensors that enter or leave a step
    constants: Mapping[int, Value]  # those of them that no step writes


def whole(source: Source) -> Schedule:
    binding = source.binding
    types = dict(zip(binding.inputs, (spec.dtype for spec in source.inputs), strict=True))
    types |= zip(binding.outputs, binding.output_types, strict=True)
    content = source.content
    if binding.has_external_buffers:  # the interpreter does not read them
        model = read_tflite_model(content, source.label)
        content = model.serialize(model.tree)
    return Schedule(content, (Segment(binding.subgraph, binding.inputs, binding.outputs),), types, {})


def divide(source: Source, kernels: Mapping[str, Kernel]) -> Schedule:
    model, binding = read_tflite_model(source.content, source.label), source.binding
    main = model.tree.subgraphs[binding.subgraph]
    kinds = [operator_type(code) for code in items(model.tree.operatorCodes)]
    called = model.called_subgraphs(items(main.operators))
    for node in (node for place in called for node in items(model.tree.subgraphs[place].operators)):
        if kinds[node.opcodeIndex] in kernels:
            raise ModelError(
                f"the custom operator {kinds[node.opcodeIndex]!r} is inside a loop or a branch, "
                "where an operator written in Python cannot run."
            )
    names = model.names(main)

    def describe(index: int) -> TensorSpec:
        if spec := model.spec(main, index, names[index]):
            return spec
        raise ModelError(f"{names[index]!r} is not a plain tensor, so it cannot pass a custom operator.")

    # LiteRT prepares every subgraph for a delegate, so those that this run never enters are emptied.
    subgraphs = [each if place in called else _empty() for place, each in enumerate(model.tree.subgraphs)]
    nodes = items(main.operators)
    # A variable's handle cannot leave the interpreter, so each segment that needs it makes it again.
    handles = {node.outputs[0]: node for node in nodes if kinds[node.opcodeIndex] == "VAR_HANDLE"}
    nodes = [node for node in nodes if kinds[node.opcodeIndex] != "VAR_HANDLE"]
    last_read = {index: place for place, node in enumerate(nodes) for index in items(node.inputs)}
    last_read |= dict.fromkeys(binding.outputs, len(nodes))
    steps: list[Segment | Call] = []
    available, done = set(binding.inputs), 0
    for is_python, grouped in groupby(nodes, lambda node: kinds[node.opcodeIndex] in kernels):
        group = list(grouped)
        done += len(group)
        if is_python:
            for node in group:
                kind, inputs, outputs = kinds[node.opcodeIndex], _tensors([node], "inputs"), _tensors([node], "outputs")
                options = bytes(items(node.customOptions))
                described = CustomNode(kind, options, tuple(map(describe, inputs)), tuple(map(describe, outputs)))
                steps.append(Call(kernels[kind], described, inputs, outputs))
        else:
            read = dict.fromkeys(_tensors(group, "inputs"))
            inputs = tuple(index for index in read if index in available)
            outputs = tuple(index for index in _tensors(group, "outputs") if last_read.get(index, -1) >= done)
            operators = [handles[index] for index in read if index in handles] + group
            steps.append(Segment(len(subgraphs), inputs, outputs))
            subgraphs.append(_subgraph(main, operators, inputs, outputs))
        available.update(_tensors(group, "outputs"))

    crossing = {index for step in steps for index in (*step.inputs, *step.outputs)}.union(binding.outputs)
    tree = copy.copy(model.tree)
    tree.subgraphs, tree.signatureDefs, tree.metadata, tree.metadataBuffer = subgraphs, None, None, None
    return Schedule(
        model.serialize(tree),
        tuple(steps),
        {index: describe(index).dtype for index in crossing},
        {index: model.values(main.tensors[index]) for index in crossing - available},
    )


def _tensors(nodes: Sequence[Any], side: str) -> tuple[int, ...]:
    return tuple(index for node in nodes for index in items(getattr(node, side)) if index >= 0)


def _empty() -> Any:
    return schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])


def _subgraph(main: Any, operators: Sequence[Any], inputs: Sequence[int], outputs: Sequence[int]) -> Any:
    used = {index for side in ("inputs", "outputs", "intermediates") for index in _tensors(operators, side)}
    for details in filter(None, [scale_details(main.tensors[index]) for index in used]):
        used |= {details.scales, details.zeroPoints}
    unused = schema.TensorT()
    tensors = [
        tensor if index in used else unused for index, tensor in enumerate(main.tensors[: max(used, default=0) + 1])
    ]
    return schema.SubGraphT(tensors=tensors, inputs=list(inputs), outputs=list(outputs), operators=list(operators))
