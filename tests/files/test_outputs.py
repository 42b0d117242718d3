"""An output replaces only an earlier output of its kind, and does so whole."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkind as tk
from tensorkind.errors import FileError

X = np.float32([[1.5, -2], [3, 4]])


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def workplace(examples):
    shutil.copytree(examples, ".", dirs_exist_ok=True)
    np.save("x.npy", X)
    tk.save("set0", {"x": X, "y": X}, descriptions={"y": "output"})
    Path("ckpt").mkdir()
    tk.save("ckpt/model.safetensors", {"w": X})
    Path("link.npy").symlink_to("model.onnx")
    Path("link.html").symlink_to("model.tflite")
    Path("config.json").write_text('{"hidden_size": 768, "layers": [1, 2]}')
    Path("requirements.txt").write_text("numpy\nonnx>=1.24\n")
    Path("main.h").write_text("int main(void);\n")
    onnx.save(onnx.load("model.onnx"), "graph.pb", format="protobuf")
    shutil.copy("model.tflite", "firmware.bin")
    Path("out/fault_1").mkdir(parents=True)
    Path("out/fault_1/operator.py").write_text("mine")


@pytest.mark.parametrize(
    ("source", "output"),
    [
        *(("x.npy", name) for name in ("x.npy", "set0", "ckpt", "link.npy", "config.json", "requirements.txt")),
        *(("x.npy", name) for name in ("main.h", "graph.pb", "firmware.bin")),
        ("ckpt/", "ckpt/"),
        ("ckpt", "set0"),
        ("ckpt", "ckpt/model.safetensors"),
        ("set0", "set0/../set0"),
    ],
)
def test_convert_keeps_inputs_and_other_kinds(workplace, source, output):
    before = snapshot()
    with pytest.raises(FileError, match="hoose another"):
        tk.convert(source, output)
    assert snapshot() == before


@pytest.mark.parametrize(
    "arguments",
    [
        "check model.onnx --html model.tflite",
        "check model.onnx --html link.html",
        "check model.onnx --html absent/report.html",
        "check model.onnx model_faulty.tflite --repro model.tflite",
        "check model.onnx model_faulty.tflite --repro out",
        "run model.onnx -o config.json",
        "run model.onnx -o link.npy",
        "run model.onnx -o ckpt",
    ],
)
def test_commands_refuse_before_they_work(workplace, cli, arguments):
    before = snapshot()
    # No model loads in so short a time, so only an early refusal can name the output.
    result = cli(*arguments.split(), "--timeout", "1e-9")
    assert result.returncode == 2 and f" {arguments.split()[-1]}:" in result.stderr
    assert snapshot() == before


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    "name", ["a.npy", "a.npz", "a.safetensors", "a.pb", "a.bin", "a.csv", "a.txt", "a.json", "a.h", "set"]
)
def test_an_earlier_output_is_synced_and_replaced(name, bare, monkeypatch):
    np.save("x.npy", X)
    np.save("y.npy", X + 1)
    tk.convert("x.npy", name, bare=bare)
    before, seen, sync = snapshot(), [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (seen.append(before.items() <= snapshot().items()), sync(file)))
    tk.convert("y.npy", name, bare=bare)
    assert seen and all(seen)  # synced while the old output was still in place
    assert snapshot().keys() == before.keys() and snapshot() != before


def test_a_hangup_leaves_no_temporary_file():
    np.save("x.npy", np.random.default_rng(0).random(20_000_000, np.float32))
    with subprocess.Popen([sys.executable, "-m", "tensorkind", "convert", "x.npy", "x.csv"]) as process:
        while process.poll() is None and not list(Path().glob(".tensorkind-*")):
            time.sleep(0.01)
        process.send_signal(signal.SIGHUP)
    assert (process.returncode, os.listdir()) == (128 + signal.SIGHUP, ["x.npy"])  # noqa: PTH208


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "a.pb", "a.bin"])
def test_loaded_arrays_are_the_callers_own(name):
    values = np.arange(1 << 20).astype(np.uint8)
    tk.save(name, values)
    file = tk.load(name)
    (changed,), (kept,) = file.values(), file.values()
    changed += 1
    Path(name).write_bytes(b"shorter")
    assert np.array_equal(kept, values)
    with pytest.raises(FileError, match="changed since it was loaded"):
        dict(file)


def test_scales_are_the_callers_own_too():
    stored = tk.quantize(np.random.default_rng(0).random((1024, 512), np.float32), "int8", axis=0)
    tk.save("a.safetensors", {"q": stored})
    file = tk.load("a.safetensors")
    loaded, spec = file["q"], file.specs["q"]
    Path("a.safetensors").write_bytes(bytes(Path("a.safetensors").stat().st_size))
    assert loaded == stored and spec.quantization == stored.quantization


def test_a_file_can_be_saved_over_itself():
    tk.save("a.npy", np.arange(1e6))
    file = tk.load("a.npy")
    tk.save("a.npy", file)
    assert file[""][-1] == tk.load("a.npy")[""][-1] == 999_999


def test_a_file_of_tiny_tensors_outlives_being_rewritten():
    tensors = {f"t{number}": np.full(64, number, np.float32) for number in range(2000)}
    tk.save("a.safetensors", tensors)
    file = tk.load("a.safetensors")
    Path("a.safetensors").write_bytes(b"shorter")
    assert all(np.array_equal(file[name], values) for name, values in tensors.items())
