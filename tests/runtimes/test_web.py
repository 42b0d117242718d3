"""onnxruntime-web, under Node and in a real browser."""

import json
import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from builders import onnx_model
from hypothesis import given
from hypothesis.extra import numpy as arrays
from onnx import helper

import tensorkind as tk
from tensorkind.errors import InputError, ModelError
from tensorkind.runtimes.install import find_web_package
from tensorkind.runtimes.web import session as web_runtime

pytestmark = pytest.mark.usefixtures("web")

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
NUMBERS = ["bool", *INTEGERS, *FLOATS]
STRINGS = np.array(["", 'a "b"\n', "é😀"], object)


def awkward(name):
    element = tk.dtype(name)
    if name == "float16":
        values = np.arange(2**16, dtype=np.uint16).view(np.float16)
        return np.append(values[~np.isnan(values)], np.float16("nan"))
    if element.is_float:
        return np.array([np.nan, np.inf, -np.inf, -0.0, 0.1, element.max, element.float_format.smallest_positive], name)
    return np.array([element.min, element.max, min(element.max, 2**53 + 1)], element.numpy)


@pytest.fixture(scope="module")
def echo(web, tmp_path_factory):
    """Returns a tensor of each type as it is."""
    names = [*NUMBERS, "string"]
    nodes = [helper.make_node("Identity", [name], [f"{name}_out"]) for name in names]
    inputs, outputs = ({name + suffix: (name, None) for name in names} for suffix in ("", "_out"))
    with tk.open(onnx_model(tmp_path_factory.mktemp("echo") / "m.onnx", nodes, inputs, outputs), "web") as model:
        yield model


def test_every_type_crosses_bit_for_bit(echo):
    feeds = {name: awkward(name) for name in NUMBERS}
    outputs = echo.run(feeds | {"string": STRINGS})
    for name, value in feeds.items():
        assert (outputs[f"{name}_out"].dtype, outputs[f"{name}_out"].tobytes()) == (value.dtype, value.tobytes())
    assert outputs["string_out"].tolist() == STRINGS.tolist()


@given(shape=arrays.array_shapes(min_dims=0, min_side=0))
def test_any_shape_crosses(echo, shape):
    feeds = {name: tk.random(name, shape, seed=0).T for name in NUMBERS} | {"string": np.full(shape, "a", object)}
    for name, value in echo.run(feeds).items():
        np.testing.assert_array_equal(value, feeds[name.removesuffix("_out")], strict=True)


def test_a_string_that_would_be_cut_short_is_refused(echo):
    with pytest.raises(InputError, match="NUL"):
        echo.run({name: awkward(name) for name in NUMBERS} | {"string": np.array(["a\0b"], object)})


def dequantizer(path, name):
    node = helper.make_node("DequantizeLinear", ["x", "one"], ["y"])
    return onnx_model(path, [node], {"x": (name, [3])}, {"y": ("float32", [3])}, {"one": np.float32(1)})


@pytest.mark.parametrize("name", ["int4", "uint4"])
def test_four_bit_inputs_are_packed(tmp_path, name):
    with tk.open(dequantizer(tmp_path / "m.onnx", name), "web") as model:
        assert model.run(awkward(name))[0].tolist() == awkward(name).tolist()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"])
def test_types_that_javascript_lacks_are_refused_outside_but_observed_inside(tmp_path, name):
    narrow = helper.make_node("Cast", ["x"], ["h"], to=tk.dtype(name).code("onnx"))
    widen, real = helper.make_node("Cast", ["h"], ["y"], to=1), ("float32", [2])
    with pytest.raises(ModelError, match=f"Output 'h': .*{name}"):
        tk.open(onnx_model(tmp_path / "outer.onnx", [narrow], {"x": real}, {"h": (name, [2])}, opset=23), "web")
    with tk.open(
        onnx_model(tmp_path / "inner.onnx", [narrow, widen], {"x": real}, {"y": real}, opset=23), "web"
    ) as model:
        cut = model.graph.rewrite(["h", "y"], {"h": tk.TensorSpec(tk.dtype(name), (2,))})
        with model.variant(cut) as variant:
            results = variant.run({"x": np.float32([2, -3]), "h": tk.cast([4, -1], name)})
    assert (tk.dtype(results["h"].dtype).name, results["h"].tolist(), results["y"].tolist()) == (name, [2, -3], [4, -1])


def test_a_sequence_is_refused_outside_and_passed_over_inside(tmp_path):
    nodes = [helper.make_node("SplitToSequence", ["x"], ["s"]), helper.make_node("SequenceAt", ["s", "i"], ["y"])]
    path = onnx_model(tmp_path / "m.onnx", nodes, {"x": ("float32", [2, 8])}, {"y": ("float32", [1, 8])}, {"i": 1})
    assert tk.check(path, f"{path}@web").verdict == "identical"
    model = onnx.load(path)
    model.graph.output.append(helper.make_tensor_sequence_value_info("s", 1, None))
    onnx.save(model, path)
    with pytest.raises(ModelError, match="Output 's': onnxruntime-web binds only tensors"):
        tk.open(path, "web")


@pytest.mark.parametrize("is_external", [False, True])
def test_large_weights_reach_the_model_and_its_variants(tmp_path, is_external):
    weights, x = tk.random("float32", (200, 200), seed=0), np.eye(200, dtype=np.float32)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Neg", ["h"], ["y"])]
    square = ("float32", [200, 200])
    path = onnx_model(tmp_path / "m.onnx", nodes, {"x": square}, {"y": square}, {"w": weights})
    if is_external:
        (tmp_path / "my data").mkdir()
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="my data/w.bin")
    with tk.open(path, "web") as model, model.variant(model.graph.rewrite(["h"])) as variant:
        np.testing.assert_array_equal(model.run(x)[0], -weights)
        np.testing.assert_array_equal(variant.run({"x": x})["h"], weights)


def test_external_data_may_lie_past_4_gib(tmp_path):
    weights, offset = np.float32([1, 2, 3]), 2**32 + 64
    vector = ("float32", [3])
    nodes = [helper.make_node("Add", ["x", "w"], ["y"])]
    model = onnx.load(path := onnx_model(tmp_path / "m.onnx", nodes, {"x": vector}, {"y": vector}, {"w": weights}))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "w.bin", offset)
    model.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    with (tmp_path / "w.bin").open("wb") as sparse:
        sparse.seek(offset)
        sparse.write(weights.tobytes())
    with tk.open(path, "web") as opened:
        assert opened.run(weights)[0].tolist() == [2, 4, 6]


def test_node_dying_is_an_error_and_closing_leaves_none(tmp_path):
    def new_nodes():
        return [
            p for p in psutil.Process().children(recursive=True) if p not in before and "web.mjs" in str(p.cmdline())
        ]

    before, x = psutil.Process().children(recursive=True), awkward("int8")
    with tk.open(dequantizer(tmp_path / "m.onnx", "int8"), "web") as model:
        (node,) = new_nodes()
        node.kill()
        with pytest.raises(ModelError, match=r"web crashed \(exit status 1\).*Node was stopped"):
            model.run(x)
        assert model.run(x)[0].tolist() == x.tolist()
        (node,) = new_nodes()
    psutil.wait_procs([node], timeout=2)
    assert not node.is_running() or node.status() == psutil.STATUS_ZOMBIE


# Builds each tensor from our JSON with the manual's lines, and from our bytes with the runtime's own module.
CONVERSIONS = """
function convert(ort, saved, encoded, binary) {
  SNIPPET
  const describe = (tensor) => {
    const [header, bytes] = binary.fromTensor(tensor);
    return { ...header, real: tensor instanceof ort.Tensor, array: tensor.data.constructor.name, bytes: [...bytes] };
  };
  return Object.entries(encoded).map(([name, [header, bytes]]) =>
    [toTensor(saved[name]), binary.toTensor(ort.Tensor, header, Uint8Array.from(bytes))].map(describe));
}
"""


def in_node(folder, call):
    package = json.dumps(str(find_web_package() / "package.json"))
    (folder / "main.mjs").write_text(
        'import { createRequire } from "node:module"; import * as binary from "./web_tensors.mjs";'
        f'delete globalThis.Float16Array; const ort = createRequire({package})("onnxruntime-web");'
        f"{call}; console.log(JSON.stringify(result));"
    )
    return subprocess.run(["node", folder / "main.mjs"], capture_output=True, text=True, check=True).stdout


def in_chromium(folder, call):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium")
    shutil.copy(find_web_package() / "dist/ort.wasm.min.mjs", folder / "ort.mjs")
    (folder / "index.html").write_text(
        '<meta charset="utf-8"><pre></pre><script type="module">'
        f'import * as ort from "./ort.mjs"; import * as binary from "./web_tensors.mjs"; {call};'
        'document.querySelector("pre").textContent = JSON.stringify(result);</script>'
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={folder}/profile"]
        command = [browser, *flags, "--dump-dom", f"http://127.0.0.1:{server.server_port}/"]
        page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
        server.shutdown()
    return re.search(r"<pre>(.*?)</pre>", page, re.DOTALL)[1]


@pytest.mark.parametrize(("engine", "halves"), [(in_node, "Uint16Array"), (in_chromium, "Float16Array")])
def test_our_json_and_our_bytes_become_equal_tensors(tmp_path, engine, halves):
    tensors = {name: awkward(name) for name in (*NUMBERS, "int4", "uint4")} | {"string": STRINGS}
    tensors |= {"scalar": np.array(-0.0, np.float32), "empty": np.zeros((2, 0), np.int64)}
    tk.save(tmp_path / "tensors.json", tensors)
    encoded = {
        name: (header, data.tolist())
        for name, value in tensors.items()
        for header, data in [web_runtime.encode_tensor(value)]
    }
    manual = (Path(__file__).parents[2] / "docs/runtimes.md").read_text()
    shutil.copy(Path(web_runtime.__file__).with_name("web_tensors.mjs"), tmp_path)
    saved = json.dumps((tmp_path / "tensors.json").read_text())
    call = CONVERSIONS.replace("SNIPPET", re.search(r"```js\n(.*?)```", manual, re.DOTALL)[1])
    call += f"const result = convert(ort, JSON.parse({saved}), {json.dumps(encoded)}, binary)"

    for (name, expected), routes in zip(tensors.items(), json.loads(engine(tmp_path, call)), strict=True):
        for found in routes:
            actual = web_runtime.decode_tensor(found, np.uint8(found["bytes"]))
            assert (found["real"], actual.dtype, actual.shape) == (True, expected.dtype, expected.shape), name
            assert (
                actual.tolist() == expected.tolist() if name == "string" else actual.tobytes() == expected.tobytes()
            ), name
            assert name != "float16" or found["array"] == halves
