"""`check` passes honest models, and names planted faults, on each of the other runtimes."""

import json

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from builders import TfliteBuilder, onnx_model
from flatbuffers import flexbuffers
from onnx import helper, numpy_helper

import tensorkind as tk
from tensorkind.models.formats import read_graph
from tensorkind.models.tosa import parser as tosa_file


def checked(*sides):
    return json.loads(tk.check(*sides).to_json())


def faults(document):
    assert document["verdict"] == "differ"
    return [(fault["op"], fault["reference"]) for fault in document["faults"]]


@pytest.mark.parametrize("name", ["resnet8_int8", "kws_int8"])
@pytest.mark.parametrize("suffix", [".tosa", ".tflite@tosa"])
def test_tosa_differs_from_the_reference_kernels_by_one_rounding_step(tosa, corpus, name, suffix):
    stem = corpus / "models" / name
    document = checked(f"{stem}.tflite@litert:reference", f"{stem}{suffix}")
    assert (document["verdict"], document["compared"] >= 12) == ("agree", True)
    (inexact,) = [layer for layer in document["layers"] if layer["max_abs_error"]]
    assert ("FULLY_CONNECTED" in inexact["reference_operators"], inexact["status"]) == (True, "rounding")
    assert inexact["max_abs_error"] == pytest.approx(inexact["step"])


@pytest.mark.parametrize("name", ["blazeface", "keypoint", "squeezenet_fp16", "lfm2_tiny"])
def test_published_models_agree_on_the_web(web, corpus, name):
    document = checked(corpus / f"models/{name}.onnx", f"{corpus}/models/{name}.onnx@web")
    assert document["verdict"] in ("identical", "agree")
    assert document["compared"] > len(document["outputs"])


def nth(graph, kind, position):
    return [operator for operator in graph.operators if operator.type == kind][position]


def test_a_fault_is_traced_through_tosa_to_its_tflite_operator(tosa, corpus, tmp_path):
    original = corpus / "models/resnet8_int8.tflite"
    graph = read_graph(original)
    broken = nth(graph, "CONV_2D", 4)
    weights = graph.constant(broken.inputs[1])
    (tmp_path / "m.tflite").write_bytes(original.read_bytes().replace(weights.tobytes(), weights[:, ::-1].tobytes()))
    assert faults(checked(original, f"{tmp_path}/m.tflite@tosa")) == [("CONV_2D", broken.outputs[0])]


def test_a_fault_in_a_tosa_file_is_named(tosa, corpus, tmp_path):
    graph = read_graph(corpus / "models/kws_int8.tosa")
    weights = graph.tensors[nth(graph, "CONV2D", 2).inputs[1]]
    weights["data"] = weights["data"][::-1]
    (tmp_path / "m.tosa").write_bytes(tosa_file.encode(graph.root))
    reference = corpus / "models/kws_int8.tflite"
    assert faults(checked(reference, tmp_path / "m.tosa")) == [
        ("CONV2D", nth(read_graph(reference), "CONV_2D", 2).outputs[0])
    ]


def test_a_fault_is_named_on_the_web(web, corpus, tmp_path):
    original = corpus / "models/blazeface.onnx"
    model, broken = onnx.load(original), nth(read_graph(original), "Conv", 5)
    (weights,) = (tensor for tensor in model.graph.initializer if tensor.name == broken.inputs[1])
    weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights).swapaxes(2, 3).copy(), weights.name))
    onnx.save(model, tmp_path / "m.onnx")
    assert faults(checked(original, f"{tmp_path}/m.onnx@web")) == [("Conv", broken.outputs[0])]


def test_the_operator_that_a_delegate_gets_wrong_is_named(cli, delegate, tmp_path):
    builder = TfliteBuilder()
    x, total, product, bent, y = (builder.tensor(n, "float32", (1, 256)) for n in ("x", "sum", "product", "bent", "y"))
    builder.operator(
        "ADD", [x, builder.constant("bias", np.linspace(-1, 1, 256, dtype="f"))], [total], schema.AddOptionsT()
    )
    builder.operator("MUL", [total, x], [product], schema.MulOptionsT())
    builder.operator("TANH", [product], [bent])
    builder.operator("ADD", [bent, total], [y], schema.AddOptionsT())
    side = f"{builder.save(tmp_path / 'm.tflite', [x], [y])}@litert:delegate={delegate}"
    honest, wrong = cli("check", side), cli("check", f"{side},wrong=MUL", "--json")
    assert (honest.returncode, wrong.returncode) == (0, 1)
    assert "took 3 of 4 operators: 2 ADD, 1 MUL" in honest.stdout
    assert faults(json.loads(wrong.stdout)) == [("MUL", "product")]


def test_pooling_is_checked_against_onnx_and_a_wrong_kernel_is_named(tmp_path):
    builder, shape, pooled_shape = TfliteBuilder(), (1, 6, 7, 8, 3), (1, 3, 4, 4, 3)
    x, bent = builder.tensor("x", "float32", shape), builder.tensor("bent", "float32", shape)
    pooled, y = builder.tensor("pooled", "float32", pooled_shape), builder.tensor("y", "float32", pooled_shape)
    options = {"data_format": "NDHWC", "padding": "SAME", "ksize": [1, 2, 2, 2, 1], "strides": [1, 2, 2, 2, 1]}
    builder.operator("TANH", [x], [bent])
    builder.operator("MaxPool3D", [bent], [pooled], custom_options=list(flexbuffers.Dumps(options)))
    builder.operator("EXP", [pooled], [y])
    tflite = builder.save(tmp_path / "m.tflite", [x], [y])
    nodes = [
        helper.make_node("Tanh", ["x"], ["a"]),
        helper.make_node("MaxPool", ["a"], ["b"], kernel_shape=[2] * 3, strides=[2] * 3, auto_pad="SAME_UPPER"),
        helper.make_node("Exp", ["b"], ["y"]),
    ]
    twin = onnx_model(
        tmp_path / "m.onnx", nodes, {"x": ("float32", (1, 3, 6, 7, 8))}, {"y": ("float32", (1, 3, 3, 4, 4))}
    )
    assert checked(tflite)["verdict"] == "agree"
    # ONNX Runtime's pooling passes over a NaN.
    assert {found.kind for found in tk.check(twin, tflite).discoveries} <= {"nan"}
    assert tk.check(twin, tflite, explore=False).verdict == "agree"
    tk.custom_operator("MaxPool3D", lambda node, x: x[:, ::2, ::2, ::2])
    try:
        assert [op for op, _ in faults(checked(twin, tflite))] == ["MaxPool3D"]
    finally:
        tk.custom_operator("MaxPool3D", None)
