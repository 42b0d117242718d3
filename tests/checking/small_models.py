"""ONNX models of one line each, in the standard's own text form."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def normal(*shape, seed=0, scale=0.2):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def model(body, signature="(float[8,32] x) => (float[8,32] y)", functions="", **constants):
    """As bytes."""
    imports = '<ir_version: 10, opset_import: ["": 21, "local": 1, "com.microsoft": 1]>'
    proto = parser.parse_model(f"{imports} test {signature} {{ {body} }} {functions}".replace(";", "\n"))
    for name, values in constants.items():
        values = np.float32(values) if type(values) is float else values
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    return proto.SerializeToString()


def rounded(source, result, scale="s", zero="z"):
    parameters = f"{scale}, {zero}"
    return f"{result}_q = QuantizeLinear({source}, {parameters}); {result} = DequantizeLinear({result}_q, {parameters})"


def int8(weights, name="w"):
    """Per column, as constants."""
    scale = np.abs(weights).max(0) / 127
    return {f"{name}_q": np.round(weights / scale).astype(np.int8), f"{name}_s": scale}


def saved(path, content):
    onnx.save(onnx.load_from_string(content), path)
    return path


def causes(finding):
    return [cause.kind for cause in finding.causes]
