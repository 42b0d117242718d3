"""What is read from a TFLite model, and what survives rewriting it."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from builders import TfliteBuilder
from hypothesis import given
from hypothesis import strategies as st

import tensorkind as tk
from tensorkind.models.formats import read_graph
from tensorkind.models.tflite.parser import read_tflite_model

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 3), np.float32)


def scaled_model(path, weight, scales, details, zeros=None):
    builder = TfliteBuilder()
    index = builder.constant("w", weight)
    details.scales = builder.constant("scales", scales)
    details.zeroPoints = -1 if zeros is None else builder.constant("zeros", zeros)
    kind = getattr(schema.QuantizationDetails, type(details).__name__.removesuffix("T"))
    builder.graph.tensors[index].quantization = schema.QuantizationParametersT(detailsType=kind, details=details)
    builder.operator("DEQUANTIZE", [index], [y := builder.tensor("y", "float32", weight.shape)])
    return builder.save(path, [], [y])


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=4))
def test_each_block_of_any_shape_has_its_scale(tmp_path_factory, axes):
    grid, block = zip(*axes, strict=True)
    weight = RNG.integers(-99, 99, np.multiply(grid, block), np.int8)
    scales, zeros = RNG.uniform(1, 2, grid).astype(np.float16), RNG.integers(-9, 9, grid, np.int32)
    details = schema.BlockwiseQuantizationT(blockSize=32, blockShape=list(block))
    path = scaled_model(tmp_path_factory.mktemp("blocks") / "m.tflite", weight, scales, details, zeros)
    expected = (weight - np.kron(zeros, np.ones(block))) * np.kron(scales, np.ones(block))
    np.testing.assert_allclose(tk.dequantize(tk.load(path)["w"]), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("axes", "block", "grid"), [([0, 1], 0, (2, 3, 1)), ([0, 2], 0, (2, 1, 4)), ([0, 1], 2, (2, 3, 2))]
)
def test_scales_along_several_axes(tmp_path, axes, block, grid):
    weight, scales = RNG.integers(-99, 99, (2, 3, 4), np.int8), RNG.uniform(1, 2, grid).astype(np.float32)
    details = schema.MultiAxisQuantizationT(blockSize=block, quantizedDimensions=axes)
    path = scaled_model(tmp_path / "m.tflite", weight, scales.ravel(), details)
    (tmp_path / "cut.tflite").write_bytes(read_graph(path).rewrite(["y"], standalone=True).read())
    for file in (path, tmp_path / "cut.tflite"):
        np.testing.assert_allclose(tk.dequantize(tk.load(file)["w"]), weight * scales.repeat(block or 1, 2), rtol=1e-6)


def test_scales_that_are_not_understood_are_refused(tmp_path):
    weight, scales = np.ones((4, 4), np.int8), np.ones(3, np.float32)
    for details, cause in (
        (schema.BlockwiseQuantizationT(blockShape=[2, 2]), r"3 scales .* blocks of \[2,2\]"),
        (schema.CustomQuantizationT(custom=[1]), "custom quantisation"),
    ):
        with pytest.raises(tk.Error, match=cause):
            tk.load(scaled_model(tmp_path / "m.tflite", weight, scales, details))


def external_model(folder, weight, file="w.bin", packing=""):
    builder = TfliteBuilder()
    x, w, a, y = (builder.tensor(name, "float32", X.shape) for name in "xway")
    builder.operator("ADD", [x, w], [a], schema.AddOptionsT())
    builder.operator("NEG", [a], [y])
    builder.graph.tensors[w].externalBuffer = 7
    builder.model.externalBufferGroups = [schema.ExternalBufferGroupT(file)]
    builder.model.externalBuffers = [schema.ExternalBufferT(7, 0, 5, X.nbytes, packing)]
    (folder / "w.bin").write_bytes(bytes(5) + weight.tobytes())
    return builder.save(folder / "m.tflite", [x], [y])


def test_external_buffers_are_read_and_run(tmp_path):
    path = external_model(tmp_path, X)
    np.testing.assert_array_equal(tk.load(path)["w"], X)
    with tk.open(path) as model:
        np.testing.assert_array_equal(model.run(X)[0], -2 * X)
    assert tk.check(path).ok


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"file": "../w.bin"}, "outside"), ({"file": "v.bin"}, "missing"), ({"packing": "tiled"}, "tiled")],
)
def test_external_buffers_that_cannot_be_read_are_refused(tmp_path, options, cause):
    with pytest.raises(tk.Error, match=cause):
        tk.load(external_model(tmp_path, X, **options))
    with pytest.raises(tk.Error, match="shorter"):
        tk.load(external_model(tmp_path, X[:1]))


def test_custom_options_stored_by_offset_survive_rewriting(tmp_path):
    builder = TfliteBuilder()
    x, a, y = (builder.tensor(name, "float32", X.shape) for name in "xay")
    builder.operator("NEG", [x], [a])
    builder.operator("Shift", [a], [y])
    node = builder.graph.operators[1]
    node.largeCustomOptionsOffset, node.largeCustomOptionsSize = 4096, X.nbytes
    path = builder.save(tmp_path / "m.tflite", [x], [y])
    path.write_bytes(path.read_bytes().ljust(4096, b"\0") + X.tobytes())
    tk.custom_operator("Shift", lambda node, a: a + np.frombuffer(node.raw_options, np.float32).reshape(a.shape))
    try:
        with tk.open(path) as model, model.variant(model.graph.rewrite(["y"], {"a": model.inputs[0]})) as cut:
            np.testing.assert_array_equal(model.run(-X)[0], 2 * X)
            np.testing.assert_array_equal(cut.run({"a": X})["y"], 2 * X)
    finally:
        tk.custom_operator("Shift", None)


def test_signature_outputs_may_share_a_tensor(tmp_path):
    builder = TfliteBuilder()
    x, a, y = (builder.tensor(name, "float32", X.shape) for name in "xay")
    builder.operator("NEG", [x], [a])
    builder.operator("ABS", [a], [y])
    outputs = {"logits": a, "embedding": a, "size": y, "echo": x}
    maps = [[schema.TensorMapT(*item) for item in side.items()] for side in ({"image": x}, outputs)]
    builder.model.signatureDefs = [schema.SignatureDefT(*maps, "serving_default")]
    path = builder.save(tmp_path / "m.tflite", [x], list(outputs.values()))
    with tk.open(path) as model:
        results = model.run({"image": X})
    assert list(results) == list(outputs)
    np.testing.assert_array_equal(list(results.values()), [-X, -X, abs(X), X])
    report = tk.check(path)
    assert report.ok
    assert len(report.outputs) == 4


@pytest.mark.parametrize(("marks_ranks", "shape"), [(True, None), (False, ())])
def test_an_empty_shape_is_an_unknown_rank_only_where_ranks_are_marked(tmp_path, marks_ranks, shape):
    builder = TfliteBuilder()
    x, y = (builder.tensor(name, "float32", ()) for name in "xy")
    builder.operator("MUL", [x, two := builder.constant("two", np.float32(2))], [y], schema.MulOptionsT())
    builder.graph.tensors[two].hasRank = marks_ranks
    path = builder.save(tmp_path / "m.tflite", [x], [y])
    with tk.open(path) as model:
        assert model.inputs[0].shape == shape
        value = X if marks_ranks else np.float32(3)
        np.testing.assert_array_equal(model.run(value)[0], 2 * value)
    assert tk.check(path, inputs={"x": value}).ok


def test_subgraphs_are_found_at_any_depth(tmp_path):
    builder = TfliteBuilder()
    x = builder.tensor("x", "float32", ())
    builder.operator("IF", [x], [x], schema.IfOptionsT(1, 1))
    call = schema.OperatorT(builtinOptions2=schema.StablehloCustomCallOptionsT(calledComputations=[3]))
    call.builtinOptions2Type = schema.BuiltinOptions2.StablehloCustomCallOptions
    builder.model.subgraphs += [schema.SubGraphT(operators=[call]), schema.SubGraphT(), schema.SubGraphT()]
    model = read_tflite_model(builder.save(tmp_path / "m.tflite", [x], [x]))
    assert model.called_subgraphs(model.tree.subgraphs[0].operators) == {1, 3}
