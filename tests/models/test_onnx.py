"""What is read from an ONNX model, against ONNX Runtime's own arithmetic."""

import json

import numpy as np
import onnx
import pytest
from builders import onnx_model
from onnx import TensorProto, helper, numpy_helper

import tensorkind as tk
from tensorkind.models.formats import read_graph

N = 6  # the weights are square, so that a wrong axis still fits
RNG = np.random.default_rng(0)
WEIGHT = RNG.integers(-60, 60, (N, N), dtype=np.int8)
SCALES = np.linspace(0.01, 0.06, N, dtype=np.float32)
FLOAT = ("float32", [N, N])


def edited(path, edit):
    model = onnx.load(path)
    edit(model)
    onnx.save(model, path)
    return path


def contrib(kind, inputs, **attributes):
    return helper.make_node(kind, inputs, ["y"], domain="com.microsoft", **attributes)


def quantized_model(path, nodes, weight=WEIGHT, scales=SCALES, name="w"):
    """`q` is the float input as integers with a scale of 1."""
    weights = {name: weight, "w_scale": scales, "w_zero_point": np.zeros(scales.shape, np.int8)}
    weights |= {"one": np.float32(1), "zero": np.uint8(0)}
    nodes = [helper.make_node("QuantizeLinear", ["x", "one", "zero"], ["q"]), *nodes]
    onnx_model(path, nodes, {"x": FLOAT}, {"y": ("float32", None)}, weights)
    return edited(path, lambda model: model.opset_import.append(helper.make_opsetid("com.microsoft", 1)))


W = ["w", "w_scale", "w_zero_point"]
PRODUCTS = {
    "QGemm": ([contrib("QGemm", ["q", "one", "zero", *W])], False),
    "QGemm, transposed": ([contrib("QGemm", ["q", "one", "zero", *W], transB=1)], True),
    "DynamicQuantizeMatMul": ([contrib("DynamicQuantizeMatMul", ["x", *W])], False),
    "MatMulIntegerToFloat": ([contrib("MatMulIntegerToFloat", ["q", "w", "one", "w_scale", "zero", W[2]])], False),
    "DequantizeLinear": ([helper.make_node("DequantizeLinear", W, ["y"], axis=0)], False),
}


@pytest.mark.parametrize("kind", PRODUCTS)
def test_weights_mean_what_the_runtime_takes_them_to(tmp_path, kind):
    nodes, is_transposed = PRODUCTS[kind]
    path = quantized_model(tmp_path / "m.onnx", nodes)
    with tk.open(path) as model:
        used = model.run(np.eye(N, dtype=np.float32))[0]
    graph = read_graph(path)
    for found in (tk.load(path)["w"], tk.Quantized(graph.constant("w"), graph.specs["w"].quantization)):
        np.testing.assert_allclose(tk.dequantize(found), used.T if is_transposed else used, rtol=1e-5)


def test_each_matrix_of_a_batch_has_its_own_scales(tmp_path):
    weight, scales = np.stack([WEIGHT, -WEIGHT]), np.stack([SCALES, SCALES[::-1]])[:, None]
    path = quantized_model(tmp_path / "m.onnx", PRODUCTS["MatMulIntegerToFloat"][0], weight, scales)
    with tk.open(path) as model:
        used = model.run(np.eye(N, dtype=np.float32))[0]
    np.testing.assert_allclose(tk.dequantize(tk.load(path)["w"]), used, rtol=1e-5)


def test_a_dynamically_quantised_weight_is_found_by_name(tmp_path):
    nodes = [
        helper.make_node("MatMulInteger", ["q", "w_quantized", "zero", "w_zero_point"], ["sum"]),
        helper.make_node("Cast", ["sum"], ["cast"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["cast", "w_scale"], ["y"]),
    ]
    path = quantized_model(tmp_path / "m.onnx", nodes, name="w_quantized")
    np.testing.assert_allclose(tk.dequantize(tk.load(path)["w_quantized"]), WEIGHT * SCALES, rtol=1e-6)


def test_scales_that_do_not_fit_are_refused(tmp_path):
    path = quantized_model(tmp_path / "m.onnx", PRODUCTS["QGemm"][0], scales=SCALES[:4])
    with pytest.raises(tk.Error, match=r"m\.onnx.*'w'.*scales of \[4\]"):
        tk.load(path)


def with_function(path, values, place):
    """`values` are added to the input inside a local function."""
    tensor = numpy_helper.from_array(values)
    constant, call = helper.make_node("Constant", [], ["c"]), helper.make_node("Shift", ["x"], ["y"], domain="local")
    function = helper.make_function("local", "Shift", ["a"], ["b"], [], [helper.make_opsetid("", 21)])
    if place in ("call", "default"):
        constant.attribute.add(name="value", ref_attr_name="by", type=onnx.AttributeProto.TENSOR)
        (call.attribute if place == "call" else function.attribute_proto).append(helper.make_attribute("by", tensor))
    else:
        constant.attribute.append(helper.make_attribute(place, tensor if place == "value" else values.tolist()))
    function.node.extend([constant, helper.make_node("Add", ["a", "c"], ["b"])])
    onnx_model(path, [call], {"x": FLOAT}, {"y": FLOAT})
    return edited(path, lambda model: model.functions.append(function))


@pytest.mark.parametrize("place", ["value", "value_floats", "call", "default"])
def test_constants_of_local_functions_are_listed(tmp_path, place):
    (found,) = tk.load(with_function(tmp_path / "m.onnx", SCALES, place)).values()
    np.testing.assert_array_equal(found, SCALES)


@pytest.mark.parametrize(
    ("attribute", "value"),
    [("value_float", 0.5), ("value_floats", [0.5]), ("value_int", 2**40), ("value_ints", [1]), ("value_string", "a")],
)
def test_every_kind_of_constant_is_listed(tmp_path, attribute, value):
    node = helper.make_node("Constant", [], ["y"], **{attribute: value})
    assert tk.load(onnx_model(tmp_path / "m.onnx", [node], {}, {"y": FLOAT}))["y"].tolist() == value


def test_a_sparse_constant_is_refused(tmp_path):
    sparse = helper.make_sparse_tensor(*map(numpy_helper.from_array, (SCALES[:1], np.array([2]))), [4])
    node = helper.make_node("Constant", [], ["y"], sparse_value=sparse)
    with pytest.raises(tk.Error, match="sparse"):
        tk.load(onnx_model(tmp_path / "m.onnx", [node], {}, {"y": FLOAT}))


def test_a_fed_initializer_reaches_the_cut_models(tmp_path, cli):
    def model(kind):
        nodes = [helper.make_node("Tanh", ["x"], ["a"]), helper.make_node(kind, ["a", "g"], ["b"])]
        nodes.append(helper.make_node("Tanh", ["b"], ["y"]))
        default = {"g": np.zeros((N, N), np.float32)}
        return onnx_model(tmp_path / f"{kind}.onnx", nodes, {"x": FLOAT, "g": FLOAT}, {"y": FLOAT}, default)

    graph, fed = read_graph(model("Sub")), np.ones((N, N), np.float32)
    with tk.open(model("Sub")) as opened, opened.variant(graph.rewrite(["b"], {"a": graph.specs["x"]})) as cut:
        assert (cut.run({"a": fed, "g": fed})["b"] == 0).all()
        assert (cut.run({"a": fed})["b"] == 1).all()
    np.save(tmp_path / "g.npy", RNG.standard_normal((N, N), np.float32))
    report = tk.check(model("Add"), model("Sub"), inputs={"g": tmp_path / "g.npy"})
    assert [fault.candidate for fault in report.faults] == ["b"]
    assert cli("run", model("Add"), "-i", f"g={tmp_path}/g.npy", "-o", recording := tmp_path / "r.npz").returncode == 0
    assert [tk.check(recording, model(kind)).ok for kind in ("Add", "Sub")] == [True, False]


@pytest.mark.parametrize("opset", [16, 21])
def test_an_optional_input_may_be_given_or_left_out(tmp_path, opset):
    nodes = [
        helper.make_node("Identity", ["o"], ["same"]),
        helper.make_node("OptionalHasElement", ["same"], ["has"]),
        helper.make_node("Cast", ["has"], ["f"], to=TensorProto.FLOAT),
        helper.make_node("Optional", ["x"], ["wrapped"]),
        helper.make_node("OptionalGetElement", ["wrapped"], ["a"]),
        helper.make_node("Add", ["a", "f"], ["y"]),
    ]
    path = onnx_model(tmp_path / "m.onnx", nodes, {"x": FLOAT}, {"y": FLOAT}, opset=opset)
    optional = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, [N, N]))
    edited(path, lambda model: model.graph.input.append(helper.make_value_info("o", optional)))
    zeros = np.zeros((N, N), np.float32)
    with tk.open(path) as model:
        assert [model.run(feeds)[0].max() for feeds in ([zeros], [zeros, zeros])] == [0, 1]
    assert tk.check(path, path).ok
    assert tk.check(path, path, inputs={"o": zeros}).ok


def test_metadata_is_kept_apart_from_facts(tmp_path, cli):
    path = onnx_model(tmp_path / "m.onnx", [helper.make_node("Tanh", ["x"], ["y"])], {"x": FLOAT}, {"y": FLOAT})
    edited(path, lambda model: helper.set_model_props(model, {"format": "pt", "opsets": "none"}))
    document = json.loads(cli("inspect", path, "--json").stdout)
    assert (document["facts"]["format"], document["metadata"]["format"]) == ("ONNX, IR 10", "pt")
    assert cli("inspect", path, "--for", "web").returncode == 0
