"""Replaces ONNX's random operators by ones that look their numbers up."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from tensorkind.files.formats.onnx_proto import make_tensor, schema
from tensorkind.models.draws import PERIOD, draws
from tensorkind.models.onnx.parser import float_attribute, int_attribute, opset_of, subgraphs_of

_REPLACED = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
_FIRST_OPSET, _CAST_LIKE_OPSET = 11, 15  # with Range; and with CastLike
_FLOAT = schema.TensorProto.FLOAT


def with_fixed_draws(model: schema.ModelProto) -> schema.ModelProto | None:
    """None if it has nothing to replace, or lacks the operators to do it with."""
    opset = opset_of(model)
    fixed, ordinals = schema.ModelProto(), count()
    fixed.CopyFrom(model)
    _replace(fixed.graph, ordinals, opset)
    return fixed if next(ordinals) and opset >= _FIRST_OPSET else None


def _replace(graph: schema.GraphProto, ordinals: Iterator[int], opset: int) -> None:
    nodes = []
    for node in graph.node:
        for body in subgraphs_of(node):
            _replace(body, ordinals, opset)
        nodes += _lookup(node, next(ordinals), opset) if node.op_type in _REPLACED else [node]
    graph.CopyFrom(_with_nodes(graph, nodes))


def _with_nodes(graph: schema.GraphProto, nodes: list[schema.NodeProto]) -> schema.GraphProto:
    other = schema.GraphProto()
    other.CopyFrom(graph)
    other.ClearField("node")
    other.node.extend(nodes)
    return other


def _lookup(node: schema.NodeProto, ordinal: int, opset: int) -> list[schema.NodeProto]:
    nodes: list[schema.NodeProto] = []

    def add(kind: str, *inputs: str, **numbers: int) -> str:
        attributes = [schema.AttributeProto(name=k, i=v, type=schema.AttributeProto.INT) for k, v in numbers.items()]
        name = f"{node.output[0]}/draws_{len(nodes)}"
        nodes.append(schema.NodeProto(op_type=kind, input=inputs, output=[name], attribute=attributes))
        return name

    def constant(values: object, element: type = np.int64) -> str:
        name = add("Constant")
        nodes[-1].attribute.add(
            name="value", t=make_tensor(np.asarray(values, element)), type=schema.AttributeProto.TENSOR
        )
        return name

    sizes = [list(attribute.ints) for attribute in node.attribute if attribute.name == "shape"]
    shape = constant(sizes[0]) if sizes else add("Shape", node.input[0])
    places = add("Range", constant(0), add("ReduceProd", shape, keepdims=0), constant(1))
    is_normal = "Normal" in node.op_type
    table = constant(draws("normal" if is_normal else "uniform", ordinal), np.float32)
    values = add("Reshape", add("Gather", table, add("Mod", places, constant(PERIOD))), shape)
    if node.op_type == "Bernoulli":
        values = add("Less", values, add("Cast", node.input[0], to=_FLOAT))
    else:
        low = float_attribute(node, "mean" if is_normal else "low", 0)
        spread = float_attribute(node, "scale", 1) if is_normal else float_attribute(node, "high", 1) - low
        values = add("Mul", values, constant(spread, np.float32)) if spread != 1 else values
        values = add("Add", values, constant(low, np.float32)) if low else values
    if node.input and opset >= _CAST_LIKE_OPSET and not int_attribute(node, "dtype", 0):
        add("CastLike", values, node.input[0])
    else:
        add("Cast", values, to=int_attribute(node, "dtype", _FLOAT))
    nodes[-1].output[0], nodes[-1].name = node.output[0], node.name
    return nodes
