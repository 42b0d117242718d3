import ml_dtypes
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from builders import TfliteBuilder, onnx_model
from onnx.helper import make_node

import tensorkind as tk

ONNX_TYPES = "bool int8 uint16 int64 uint64 float16 bfloat16 float64 float8_e4m3fn float8_e5m2fnuz"
TFLITE_TYPES = "bool int4 uint4 int8 int64 uint32 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64"


@pytest.mark.parametrize("dtype", ONNX_TYPES.split())
def test_onnx_carries(tmp_path, dtype):
    path = onnx_model(
        tmp_path / "m.onnx", [make_node("Identity", ["x"], ["y"])], {"x": (dtype, [3, 5])}, {"y": (dtype, [3, 5])}
    )
    values = tk.random(dtype, (5, 3), seed=1).T
    with tk.open(path) as model:
        assert tk.compare(model.run({"x": values})["y"], values).identical


def test_onnx_int4_in_and_out(tmp_path):
    nodes = [
        make_node("DequantizeLinear", ["x", "one"], ["real"]),
        make_node("QuantizeLinear", ["real", "one", "zero"], ["y"]),
    ]
    weights = {"one": np.float32(1), "zero": np.array(1, ml_dtypes.int4)}
    path = onnx_model(
        tmp_path / "m.onnx", nodes, {"x": ("int4", [3])}, {"y": ("int4", [3]), "real": ("float32", [3])}, weights
    )
    with tk.open(path) as model:
        outputs = model.run([np.array([1, -8, 7], ml_dtypes.int4)])
    assert outputs["real"].tolist() == [1, -8, 7]
    assert (outputs[0].dtype, outputs[0].tolist()) == (ml_dtypes.int4, [2, -7, 7])


@pytest.mark.parametrize("dtype", TFLITE_TYPES.split())
def test_litert_carries(tmp_path, dtype):
    builder = TfliteBuilder()
    tensor = builder.tensor("x", dtype, [3, 5])
    values = tk.random(dtype, (5, 3), seed=1).T
    with tk.open(builder.save(tmp_path / "m.tflite", [tensor], [tensor])) as model:
        assert tk.compare(model.run(values)[0], values).identical


def test_strings(tmp_path, corpus):
    words = ["a", "", "naïve", "数", *"efghij"]
    with tk.open(corpus / "models/gather_string.tflite") as model:
        assert model.run({"input": words, "indices": [3, 1, 2]})[0].tolist() == ["数", "", "naïve"]
    path = onnx_model(
        tmp_path / "m.onnx",
        [make_node("StringConcat", ["x", "x"], ["y"])],
        {"x": ("string", [2])},
        {"y": ("string", [2])},
    )
    with tk.open(path) as model:
        assert model.run(np.array(["é", ""]))[0].tolist() == ["éé", ""]


def test_from_bytes_and_kernel_choices(examples):
    image = tk.random("float32", (1, 3, 32, 32), seed=0, low=-1, high=1)
    with tk.open((examples / "model.onnx").read_bytes(), "onnxruntime:reference") as model:
        expected = model.run(image)["scores"]
    for kernels in ("litert", "litert:builtin", "litert:reference"):
        with tk.open((examples / "model.tflite").read_bytes(), kernels) as model:
            np.testing.assert_allclose(model.run(image.transpose(0, 2, 3, 1))[0], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["model.onnx", "model.tflite"])
def test_bad_inputs_are_refused_and_outputs_are_the_callers(examples, name):
    with tk.open(examples / name) as model:
        spec = model.inputs[0]
        good = np.ones(spec.shape, np.float32)
        for inputs, message in (
            ({spec.name + "s": good}, "Did you mean"),
            ({1: good}, "no input 1"),
            ({}, "is missing"),
            ({0: good, spec.name: good}, "twice"),
            (good.astype(np.float64), "float64; expected float32"),
            (good[:, :2], "expected \\[1,"),
        ):
            with pytest.raises(tk.Error, match=message):
                model.run(inputs)
        first = model.run(good)[0]
        kept = first.copy()
        outputs = model.run(-good.astype(">f4").astype(">f4"))
        assert first.flags.writeable and np.array_equal(first, kept) and not np.array_equal(outputs[0], kept)
        assert "absent" not in outputs
        with pytest.raises(tk.Error, match="no output"):
            outputs["absent"]
    with pytest.raises(tk.Error, match="closed"):
        model.run(good)


def test_dynamic_shapes(corpus):
    with tk.open(corpus / "models/keypoint.tflite") as model:
        assert [model.run(np.ones((rows, 42), np.float32))[0].shape for rows in (3, 1, 5)] == [(3, 3), (1, 3), (5, 3)]


def test_signatures(corpus):
    a, b = np.full((10, 10), 5, np.float32), np.full((10, 10), 2, np.float32)
    for signature, expected in (("add", 7), ("sub", 3), ("mul", 10)):
        with tk.open(corpus / "models/multi_signature.tflite", signature=signature) as model:
            assert [spec.name for spec in model.inputs] == ["a", "b"]
            assert model.run([a, b])["output"][0, 0] == model.run({"b": b, "a": a})[0][0, 0] == expected
    with pytest.raises(tk.Error, match="no signature 'div'"):
        tk.open(corpus / "models/multi_signature.tflite", signature="div")


def test_state_is_reset_unless_it_is_kept(tmp_path):
    builder = TfliteBuilder()
    one = np.ones((1, 1), np.float32)
    operands = [builder.tensor("x", "float32", [1, 1]), builder.constant("w", one), builder.constant("r", one)]
    operands += [
        builder.constant("b", np.zeros(1, np.float32)),
        builder.tensor("state", "float32", [1, 1], variable=True),
    ]
    result = builder.tensor("y", "float32", [1, 1])
    builder.operator("RNN", operands, [result], schema.RNNOptionsT())
    path = builder.save(tmp_path / "sum.tflite", operands[:1], [result])
    for keep_state, expected in ((False, [1, 1, 1]), (True, [1, 2, 3])):
        with tk.open(path, keep_state=keep_state) as model:
            assert [model.run(one)[0].item() for _ in range(3)] == expected


def test_sequence_of_maps(corpus):
    with tk.open(corpus / "models/forest_zipmap.onnx") as model:
        assert model.outputs[1].container == "sequence<map<int64,float32>>"
        label, probabilities = model.run(np.ones((1, 4), np.float32)).values()
    assert max(probabilities[0], key=probabilities[0].get) == label[0]


def test_external_data_stays_in_the_models_folder(tmp_path, examples):
    folder = tmp_path / "model"
    folder.mkdir()
    onnx.save(
        onnx.load(examples / "model.onnx"),
        folder / "m.onnx",
        save_as_external_data=True,
        location="w.data",
        size_threshold=64,
    )
    assert tk.check(folder / "m.onnx", examples / "model.onnx").verdict == "identical"
    with pytest.raises(tk.Error, match="by its path"):
        tk.open((folder / "m.onnx").read_bytes())
    model = onnx.load(folder / "m.onnx", load_external_data=False)
    (folder / "w.data").rename(tmp_path / "w.data")
    with pytest.raises(tk.Error, match=r"w\.data.*missing"):
        tk.open(folder / "m.onnx")
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = "../w.data" if entry.key == "location" else entry.value
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tk.Error, match="outside its folder"):
        tk.open(folder / "m.onnx")


@pytest.mark.parametrize(
    ("side", "message"),
    [
        ("model.onnx@onnxruntime:cuda", "no execution provider 'cuda'"),
        ("model.onnx@onnxruntime:azure", "takes no operator"),
        ("model.onnx@litert", "does not run onnx"),
        ("model.onnx@onxruntime", "Did you mean 'onnxruntime'"),
        ("model.tflite@litert:refrence", "Did you mean 'reference'"),
        ("modle.onnx", "does not exist"),
    ],
)
def test_absent_kernels_are_errors(examples, side, message):
    with pytest.raises(tk.Error, match=message):
        tk.open(f"{examples}/{side}")
