"""ONNX Runtime's own format, options and awkward types."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from builders import onnx_model
from onnx import TensorProto, helper

import tensorkind as tk
from tensorkind.runtimes.registry import choose

SQUARE = ("float32", [2, 2])


def as_ort(path, folder):
    script = "import sys, onnxruntime as ort; options = ort.SessionOptions()\n"
    script += "options.optimized_model_filepath = sys.argv[2]; ort.InferenceSession(sys.argv[1], options)"
    subprocess.run([sys.executable, "-c", script, path, result := folder / f"{path.stem}.ort"], check=True)
    return result


@pytest.fixture(scope="module")
def example_ort(examples, tmp_path_factory):
    return as_ort(examples / "model.onnx", tmp_path_factory.mktemp("ort"))


def test_an_ort_file_runs_like_its_source(examples, example_ort, cli, tmp_path):
    with tk.open(examples / "model.onnx") as source, tk.open(example_ort.read_bytes()) as model:
        assert (model.inputs, model.outputs) == (source.inputs, source.outputs)
        image = tk.random("float32", (1, 3, 32, 32), seed=0)
        np.testing.assert_allclose(model.run(image)[0], source.run(image)[0], rtol=1e-5)
    assert "Conv" in cli("inspect", example_ort).stdout
    assert cli("run", example_ort, "-o", tmp_path / "o.npz").returncode == 0
    assert "only as a whole" in cli("run", example_ort, "--layers", "-o", tmp_path / "o.npz").stderr
    assert tk.check(example_ort).ok


def test_an_ort_file_runs_on_the_web(web, tmp_path):
    path = onnx_model(tmp_path / "m.onnx", [helper.make_node("Neg", ["x"], ["y"])], {"x": SQUARE}, {"y": SQUARE})
    with tk.open(as_ort(path, tmp_path), "web") as model:
        assert model.run([[[1, 2], [3, 4]]])[0].tolist() == [[-1, -2], [-3, -4]]


def test_an_ort_file_is_judged_by_its_outputs(tmp_path):
    def model(scale):
        weights = {"w": np.int8([[1, 2], [3, 4]]), "scale": np.float32(scale)}
        nodes = [
            helper.make_node("DequantizeLinear", ["w", "scale"], ["v"]),
            helper.make_node("MatMul", ["x", "v"], ["y"]),
        ]
        rows = ("float32", ["rows", 2])
        return onnx_model(tmp_path / f"m{scale}.onnx", nodes, {"x": rows}, {"y": rows}, weights)

    converted = as_ort(model(1), tmp_path)
    report = tk.check(model(1), converted)
    assert report.ok and any("only as a whole" in note for note in report.notes)
    assert not tk.check(model(2), converted).ok


def test_a_damaged_ort_file_is_an_error(example_ort, tmp_path):
    data = example_ort.read_bytes()
    for size in (0, 8, 100, len(data) // 2, len(data) - 50):
        (tmp_path / "m.ort").write_bytes(data[:size])
        with pytest.raises(tk.Error, match=r"m\.ort"):
            tk.open(tmp_path / "m.ort")


def test_a_providers_setting_may_hold_commas(examples):
    options = choose(examples / "model.onnx", "onnxruntime:openvino,device_type=HETERO:GPU,CPU,reference,a=1").options
    assert (options.flags, options.settings) == (("openvino", "reference"), {"device_type": "HETERO:GPU,CPU", "a": "1"})


def test_a_library_of_custom_operators(tmp_path):
    if not (library := next(Path(sys.prefix).glob("onnxruntime-extensions/*/_extensions_pydll*.so"), None)):
        pytest.skip("needs onnxruntime-extensions, which .ci/run unpacks")
    nodes = [
        helper.make_node("NegPos", ["x"], ["low", "high"], domain="ai.onnx.contrib"),
        helper.make_node("Sub", ["high", "low"], ["y"]),
    ]
    model = onnx.load(path := onnx_model(tmp_path / "m.onnx", nodes, {"x": SQUARE}, {"y": SQUARE}))
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    onnx.save(model, path)
    with pytest.raises(tk.Error, match=r"ai\.onnx\.contrib:NegPos.*custom_ops=LIBRARY"):
        tk.open(path)
    with pytest.raises(tk.Error, match=r"absent\.so"):
        tk.open(path, "onnxruntime:custom_ops=absent.so")
    with tk.open(path, f"onnxruntime:custom_ops={library}") as opened:
        assert opened.run([[[1, -2], [-3, 4]]])[0].tolist() == [[1, 2], [3, 4]]
    assert tk.check(f"{path}@onnxruntime:custom_ops={library}").ok


def test_a_string_input_with_a_bfloat16_output(tmp_path):
    nodes = [
        helper.make_node("Cast", ["text"], ["number"], to=TensorProto.FLOAT),
        helper.make_node("Cast", ["number"], ["y"], to=TensorProto.BFLOAT16),
        helper.make_node("Identity", ["text"], ["same"]),
    ]
    outputs = {"y": ("bfloat16", [2]), "same": ("string", [2])}
    with tk.open(onnx_model(tmp_path / "m.onnx", nodes, {"text": ("string", [2])}, outputs)) as model:
        for texts in (["1.5", "-3"], ["0.25" + "0" * 99, "256"]):
            y, same = model.run({"text": texts}).values()
            assert (y.dtype.name, y.tolist(), same.tolist()) == ("bfloat16", list(map(float, texts)), texts)
