import ast
import re

import numpy as np
import onnx
import pytest
import safetensors
from ai_edge_litert.interpreter import Interpreter
from onnx import numpy_helper
from PIL import Image

import tensorkind as tk


def test_every_tensor_file_loads_as_its_manifest_says(corpus):
    rows = [line.split("\t") for line in (corpus / "MANIFEST.tsv").read_text().splitlines()]
    facts = {corpus / row[0]: row[-1] for row in rows if row[0].startswith("tensors/")}
    assert set(facts) == set((corpus / "tensors").iterdir())
    for path, fact in facts.items():
        file = tk.load(path)
        first, *_ = arrays = list(file.values())
        if listed := re.search(r"first values.*?(\[.*\])", fact):
            if first.dtype == object:
                assert first.tolist() == ast.literal_eval(listed[1])
                continue
            wanted = [float({"True": 1, "False": 0}.get(word, word)) for word in re.findall(r"[-+.\w]+", listed[1])]
            np.testing.assert_allclose(first.ravel()[: len(wanted)].astype(float), wanted, rtol=1e-6)
        elif path.suffix == ".safetensors":
            theirs = dict(safetensors.deserialize(path.read_bytes()))
            assert {name: bytes(entry["data"]) for name, entry in theirs.items()} == {
                n: file[n].tobytes() for n in file
            }
        elif path.suffix == ".npz":
            assert all(np.array_equal(file[name], array) for name, array in np.load(path).items())
        elif path.suffix in (".csv", ".txt"):
            indexed = "Index,Value" in fact
            wanted = np.loadtxt(path, delimiter=",", skiprows=int(indexed))
            assert np.array_equal(first, wanted[:, 1] if indexed else wanted)
        elif path.suffix == ".jsonc":
            assert fact.startswith(f"{len(arrays)} tensors, types ['{first.dtype}']")
        elif path.suffix == ".bin":
            assert first.tobytes() == path.read_bytes()
        else:
            assert np.array_equal(first, np.asarray(Image.open(path)))


def test_an_image_equals_its_text_form(corpus):
    assert tk.diff(corpus / "tensors/mnist_28.png", corpus / "tensors/mnist_28.csv").verdict == "identical"


@pytest.mark.parametrize("name", ["mnist_external.onnx", "resnet8_qdq.onnx", "squeezenet_fp16.onnx"])
def test_onnx_weights(corpus, name):
    path = corpus / "models" / name
    file, graph = tk.load(path), onnx.load(path).graph
    stored = {proto.name: numpy_helper.to_array(proto) for proto in graph.initializer}
    for key, array in stored.items():
        assert np.array_equal(getattr(file[key], "values", file[key]), array)
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in stored:
            assert np.array_equal(np.ravel(file[node.input[0]].quantization.scale), stored[node.input[1]].ravel())


def test_tflite_weights(corpus):
    path = corpus / "models/resnet8_int8.tflite"
    file, interpreter = tk.load(path), Interpreter(str(path))
    details = [detail for detail in interpreter.get_tensor_details() if detail["name"] in file]
    assert len(details) == len(file) > 10
    for detail in details:
        value, scales = file[detail["name"]], detail["quantization_parameters"]["scales"]
        assert np.array_equal(getattr(value, "values", value), interpreter.get_tensor(detail["index"]))
        assert not len(scales) or np.array_equal(np.ravel(value.quantization.scale), scales)


def test_the_weights_of_every_model_survive_conversion(corpus):
    for path in sorted((corpus / "models").iterdir()):
        if path.suffix in (".onnx", ".tflite") and len(tk.load(path)):
            tk.convert(path, "weights.npz")
            assert tk.diff(path, "weights.npz").verdict == "identical", path
