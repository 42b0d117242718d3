"""The conformance suite's own models: two dense layers with a ReLU between, which every runtime can run."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Layers = Sequence[tuple[NDArray[Any], NDArray[Any]]]  # weights as [outputs, inputs], and a bias
_WIDTHS = {"x": 24, "hidden": 32, "y": 16}
FAULTY_TENSOR = "hidden"


def probe(format: str, *, faulty: bool = False) -> bytes:
    """A `faulty` one lacks the ReLU, which no comparison of constants can show."""
    random, widths = np.random.default_rng(0), list(_WIDTHS.values())
    layers = [
        (random.standard_normal((rows, columns), np.float32) / 4, random.standard_normal(rows, np.float32))
        for columns, rows in pairwise(widths)
    ]
    return WRITERS[format](layers, faulty)


def _onnx(layers: Layers, faulty: bool) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    nodes = [
        helper.make_node("Gemm", ["x", "w0", "b0"], ["sum"], transB=1),
        helper.make_node("Neg" if faulty else "Relu", ["sum"], ["hidden"]),
        helper.make_node("Gemm", ["hidden", "w1", "b1"], ["y"], transB=1),
    ]
    stored = [
        numpy_helper.from_array(values, f"{letter}{place}")
        for place, layer in enumerate(layers)
        for letter, values in zip("wb", layer, strict=True)
    ]
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, _WIDTHS[name]])] for name in "xy")
    graph = helper.make_graph(nodes, "probe", next(ends), next(ends), stored)
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7).SerializeToString()
    )


def _tflite(layers: Layers, faulty: bool) -> bytes:
    from tensorkind.models.tflite.parser import TfliteModel, schema

    tensors = [schema.TensorT(name=name, shape=[1, width]) for name, width in _WIDTHS.items()]
    buffers, operators = [schema.BufferT()], []
    for place, layer in enumerate(layers):
        for letter, values in zip("wb", layer, strict=True):
            tensors.append(schema.TensorT(name=f"{letter}{place}", shape=list(values.shape), buffer=len(buffers)))
            buffers.append(schema.BufferT(data=values.reshape(-1).view(np.uint8)))
        node = schema.OperatorT(0, [place, len(tensors) - 2, len(tensors) - 1], [place + 1])
        node.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
        node.builtinOptions = schema.FullyConnectedOptionsT()
        operators.append(node)
    if not faulty:
        operators[0].builtinOptions.fusedActivationFunction = schema.ActivationFunctionType.RELU
    number = schema.BuiltinOperator.FULLY_CONNECTED
    tree = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=number, builtinCode=number)],
        subgraphs=[schema.SubGraphT(tensors=tensors, inputs=[0], outputs=[len(layers)], operators=operators)],
        buffers=buffers,
    )
    return TfliteModel("the probe", tree).serialize(tree)


WRITERS: dict[str, Callable[[Layers, bool], bytes]] = {"onnx": _onnx, "tflite": _tflite}
