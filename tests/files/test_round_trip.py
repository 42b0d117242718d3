import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

import tensorkind as tk
from tensorkind.dtypes import ECOSYSTEMS, SCALARS
from tensorkind.errors import FileError
from tensorkind.numerics.quantized import BLOCK_SCHEMES

MANY = ["a.npz", "a.safetensors", "a.safetensors.index.json", "a.json", "test_data_set_0"]
FILES = [*MANY, "a.npy", "a.pb", "a.csv", "a.tsv", "a.txt"]
TYPES = [*SCALARS, "uint8x3", "float32x4", "int64x1", "bfloat16x2", "float8_e4m3x2"]
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=6)


def is_text(path):
    return path.endswith(("a.json", ".csv", ".tsv", ".txt"))


@pytest.mark.parametrize("dtype", TYPES)
@in_one_folder
@given(shape=st.lists(st.integers(0, 7), max_size=3).map(tuple), seed=st.integers(0, 99), transpose=st.booleans())
def test_every_type_survives_every_format(any_values, assert_same, dtype, shape, seed, transpose):
    array = any_values(dtype, shape, seed)
    array = array.T if transpose else array
    for path in [*FILES, "a.bin"]:
        if dtype == "string" and ("safetensors" in path or path == "a.bin"):
            with pytest.raises(FileError, match=r"strings.*\.json"):
                tk.save(path, {"w": array})
            continue
        tk.save(path, {"w": array})
        file = tk.load(path, dtype=dtype, shape=array.shape) if path == "a.bin" else tk.load(path)
        assert list(file) == ["" if path == "a.bin" else "w"]
        assert file.untyped == (path == "a.bin")
        assert_same(*file.values(), array, is_text(path))


@pytest.mark.parametrize("path", FILES)
@pytest.mark.parametrize("dtype", ["float32", "int4", "float6_e2m3fn", "int48"])
def test_a_strided_tensor_of_several_pieces(any_values, assert_same, path, dtype):
    array = any_values(dtype, (301, 7, 51 if is_text(path) else 541)).transpose(2, 0, 1)[::-1]
    tk.save(path, array)
    assert_same(*tk.load(path).values(), array, is_text(path))


@pytest.mark.parametrize("path", FILES)
def test_metadata_and_scales_survive(path):
    x = np.random.default_rng(0).normal(size=(6, 70)).astype(np.float32)
    metadata = {"format": "pt", "odd": '=é,"\n'}
    for quantized in (
        tk.quantize(x, "int8", scale=0.05, zero_point=-3),
        tk.quantize(x, "uint4", axis=0),
        tk.quantize(x, "uint8", axis=0, block=4),
        *(tk.quantize(x, scheme) for scheme in BLOCK_SCHEMES),
    ):
        tk.save(path, {"w": quantized}, metadata=metadata)
        file = tk.load(path)
        assert (dict(file), file.metadata) == ({"w": quantized}, metadata)
        assert np.array_equal(tk.dequantize(file["w"]), tk.dequantize(quantized))
        assert file.specs["w"].quantization == quantized.quantization


@pytest.mark.parametrize("path", MANY)
def test_any_name_survives(folder, path):
    names = ["../up", "/root", "a/b", "a\\b", "a\0b", "__metadata__", "tensor", "é\n\x1b[2J", "w_scale", "data", "type"]
    tensors = {name: np.full(2, at) for at, name in enumerate([*names, "x" * 70_000, "a.npy", "a"])}
    tensors["w"] = tk.quantize(np.eye(3), "int8", axis=0)
    tk.save(path, tensors)
    file = tk.load(path)
    assert list(file) == list(tensors)
    assert all(np.all(file[name] == value) for name, value in tensors.items())
    if path == "a.npz":
        assert all(".." not in name and name[0] != "/" for name in zipfile.ZipFile(path).namelist())


def test_a_data_set_keeps_inputs_and_outputs_apart():
    tensors = {f"t{at}": np.full(1, at) for at in range(13)}
    tk.save("set", tensors, descriptions={"t12": "output"})
    assert [spec.description for spec in tk.load("set").specs.values()] == ["input"] * 12 + ["output"]
    assert list(tk.load("set")) == list(tensors)
    Path("set/notes.txt").write_text("mine")
    tk.save("set", tk.load("set"))
    assert Path("set/notes.txt").read_text() == "mine"


def test_numpy_reads_our_files_and_we_read_its(any_values, assert_same):
    tensors = {name: any_values(name, (3, 5)) for name in SCALARS if hasattr(np, name)}
    tk.save("ours.npz", tensors, metadata={"a": "b"})
    np.savez("plain.npz", **tensors)
    np.savez_compressed("deflated.npz", **{name: np.asfortranarray(array) for name, array in tensors.items()})
    assert list(np.load("ours.npz")) == list(tensors)
    for name, array in tensors.items():
        tk.save("a.npy", {name: array})
        np.save("swapped.npy", array.astype(array.dtype.newbyteorder(">")))
        files = (np.load("ours.npz"), tk.load("plain.npz"), tk.load("deflated.npz"))
        for found in (np.load("a.npy"), tk.load("swapped.npy")[""], *(file[name] for file in files)):
            assert_same(found, array)


def test_numpy_reads_the_types_that_it_lacks():
    for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn):
        array = np.array([1, -2, 3], dtype)
        tk.save("ours.npy", array)
        assert np.load("ours.npy").view(dtype).tolist() == [1, -2, 3]
        np.save("theirs.npy", array)
        assert tk.load("theirs.npy").untyped == (dtype is ml_dtypes.float4_e2m1fn)
        assert tk.load("theirs.npy", dtype=dtype)[""].tolist() == [1, -2, 3]
    tk.save("ours.npy", np.array([1, -2, 3], ml_dtypes.int4))
    assert np.load("ours.npy").tolist() == [1, -2, 3]
    tk.save("ours.csv", np.eye(3, dtype=np.float32) / 10)
    assert np.array_equal(np.loadtxt("ours.csv", delimiter=","), np.eye(3) / 10)


def test_safetensors_reads_our_files_and_we_read_its(any_values, assert_same):
    tensors = {name: any_values(name, (3, 4)).T for name in SCALARS if name != "string"}
    tk.save("ours.safetensors", tensors, metadata={"format": "pt"})
    for name, entry in safetensors.deserialize(Path("ours.safetensors").read_bytes()):
        assert bytes(entry["data"]) == tk.pack(tensors[name]).tobytes()
        if known := ECOSYSTEMS["safetensors"].entries.get(name):
            assert (entry["dtype"], entry["shape"]) == (known.spelling, [4, 3])
    common = {name: tensors[name].copy() for name in ("float32", "int64", "bool", "float16", "bfloat16")}
    safetensors.numpy.save_file(common, "theirs.safetensors", {"k": "v"})
    assert tk.load("theirs.safetensors").metadata == {"k": "v"}
    for name, array in tk.load("theirs.safetensors").items():
        assert_same(array, common[name])


@pytest.mark.parametrize("dtype", ECOSYSTEMS["onnx"].entries)
def test_onnx_reads_our_files_and_we_read_its(any_values, assert_same, dtype):
    for shape in [(3, 5), (300, 1001)]:
        array = any_values(dtype, shape)
        tk.save("ours.pb", {"x": array})
        assert_same(numpy_helper.to_array(onnx.load_tensor("ours.pb")), array)
        onnx.save_tensor(numpy_helper.from_array(array, "y"), "theirs.pb")
        assert_same(tk.load("theirs.pb")["y"], array)


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_javascript_reads_the_same_values(any_values):
    tensors = {
        "BigInt64Array": np.array([2**53 + 1, -(2**63), 5]),
        "Float32Array": np.array([np.nan, np.inf, -np.inf, -0.0, 0.1, 7.038531e-26], np.float32),
    }
    noise = any_values("float32", (50_000,))
    tensors["Float32Array"] = np.concatenate([tensors["Float32Array"], noise[np.isfinite(noise)]])
    tk.save("a.json", tensors)
    script = """
        for (const [kind, {type, data}] of Object.entries(JSON.parse(require('fs').readFileSync('a.json'))))
        {
            const array = globalThis[kind].from(data, type == 'int64' ? BigInt : Number)
            console.log(Buffer.from(array.buffer).toString('hex'))
        }
    """
    printed = subprocess.run(["node", "-e", script], capture_output=True, text=True, check=True).stdout
    assert printed.split() == [array.tobytes().hex() for array in tensors.values()]


def test_json_as_other_programs_write_it():
    Path("a.jsonc").write_text(
        """\ufeff{ // a comment with "data": [1]
          "x": {"type": "float32", "dims": [2], "data": [-0, 1e2, /* last */ ], },
          "url": {"type": "string", "dims": [1], "data": ["http://a/*b*/,]"]},
          "typed": {"cpuData": {"0": 1, "1": 2}, "dataLocation": "cpu", "type": "uint8", "dims": [2], "size": 2},
          "plain": [[1, 2], [3, 4]] }"""
    )
    assert {name: repr(array.tolist()) for name, array in tk.load("a.jsonc").items()} == {
        "x": "[-0.0, 100.0]",
        "url": "['http://a/*b*/,]']",
        "typed": "[1, 2]",
        "plain": "[[1, 2], [3, 4]]",
    }
    Path("b.json").write_text(json.dumps([[1, 2.5], [3, 4]]))
    assert tk.load("b.json", dtype="float16", shape=(-1,))[""].tolist() == [1, 2.5, 3, 4]


def test_loading_maps_the_file():
    tk.save("a.safetensors", {"w": np.ones(1 << 20, np.float32)})
    file = tk.load("a.safetensors", mmap=True)
    assert np.shares_memory(file["w"], file["w"])
    tk.save("a.safetensors", {"v": file["w"]})
    assert file["w"].sum() == tk.load("a.safetensors")["v"].sum() == 1 << 20
    assert file.get("x") is None
    with pytest.raises(tk.Error, match="no tensor 'ww'"):
        file["ww"]


def test_an_image_is_turned_as_its_exif_says():
    from PIL import Image

    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save("A.PNG", exif=exif)
    assert np.array_equal(tk.load("A.PNG")[""], np.rot90(pixels, -1))
