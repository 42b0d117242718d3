import json
import os
import resource
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import tensorkind as tk
from tensorkind.files.formats import sharded
from tensorkind.numerics.quantized import BLOCK_SCHEMES


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.fixture
def model():
    tensors = {"dense.weight": normal(900, 1301), "norm.weight": normal(7), "steps": np.arange(5), "bias": normal()}
    safetensors.numpy.save_file(tensors, "in.safetensors", {"format": "pt"})
    return tensors


@pytest.fixture
def checkpoint(monkeypatch):
    monkeypatch.setattr(sharded, "SHARD_BYTES", 100_000)
    tensors = {f"layer{at}": normal(100, 128, seed=at) for at in range(12)}
    Path("in").mkdir()
    tk.save("in/model.safetensors.index.json", tensors, metadata={"format": "pt"})
    return tensors


def test_to_touches_floats_and_reports_the_worst_error(model, cli):
    done = cli("convert", "in.safetensors", "out.safetensors", "--to", "bf16", "--exclude", "norm*", "--json")
    found = safetensors.numpy.load_file("out.safetensors")
    rounded = model["dense.weight"].astype(ml_dtypes.bfloat16)
    assert np.array_equal(found["dense.weight"], rounded)
    assert [found[name].dtype for name in model] == [ml_dtypes.bfloat16, np.float32, np.int64, ml_dtypes.bfloat16]
    assert tk.load("out.safetensors").metadata == {"format": "pt"}
    report = json.loads(done.stdout)
    assert report["max_abs_error"] == np.abs(rounded.astype(np.float32) - model["dense.weight"]).max()
    assert report["output_bytes"] == Path("out.safetensors").stat().st_size


def test_choosing_tensors(model):
    tk.convert("in.safetensors", "out.npz", to="float16", include=["steps"], all_types=True, only=["s*", "bias"])
    assert {name: array.dtype for name, array in np.load("out.npz").items()} == {"steps": "float16", "bias": "float32"}
    for options, message in [
        ({"to": "float16", "exclude": ["nrom.weight"]}, "Did you mean 'norm.weight'"),
        ({"to": "float16", "only": ["steps"]}, "--all-types"),
        ({"include": ["steps"]}, "--only"),
        ({"axes": (0, 2, 1)}, "no chosen tensor"),
        ({"axes": (0, 0)}, "no order"),
    ]:
        with pytest.raises(tk.Error, match=message):
            tk.convert("in.safetensors", "never.npz", **options)
    with pytest.raises(tk.Error, match=r"one tensor, not 4.*--only"):
        tk.convert("in.safetensors", "never.npy")


@pytest.mark.parametrize("scheme", BLOCK_SCHEMES)
def test_block_formats_and_back(scheme):
    tensors = {"ragged": normal(900, 1301), "long": normal(2, 600_003), "cube": normal(3, 4, 64)}
    tk.save("in.npz", tensors)
    tk.convert("in.npz", "blocks.safetensors", to=scheme)
    tk.convert("blocks.safetensors", "back.npz", to="float32")
    tk.convert("blocks.safetensors", "turned.npz", axes=(1, 0))
    tk.convert("turned.npz", "turned_back.npz", to="float32")
    for name, array in tensors.items():
        whole = tk.quantize(array, scheme)
        assert tk.load("blocks.safetensors")[name] == whole
        assert np.array_equal(np.load("back.npz")[name], tk.dequantize(whole))
    assert np.array_equal(np.load("turned_back.npz")["ragged"], np.load("back.npz")["ragged"].T)
    assert tk.diff("in.npz", "blocks.safetensors").verdict == "agree"


def test_axes_carry_the_scales_along(cli):
    quantized = tk.quantize(normal(2, 3, 400, 500), "uint8", axis=1)
    tk.save("in.npy", quantized)
    assert cli("convert", "in.npy", "out.npy", "--axes", "nchw:nhwc").returncode == 0
    tk.convert("out.npy", "real.npy", to="float32")
    assert np.array_equal(np.load("real.npy"), tk.dequantize(quantized).transpose(0, 2, 3, 1))


def test_raw_files_need_and_keep_no_description(cli):
    np.arange(6, dtype="<i2").tofile("in.bin")
    assert "--dtype" in cli("convert", "in.bin", "out.npy").stderr
    assert cli("convert", "in.bin", "out.csv", "--dtype", "int16", "--shape", "-1,3", "--bare").returncode == 0
    assert Path("out.csv").read_text() == "0,1,2\n3,4,5\n"
    tk.save("q.npy", tk.quantize([1.0, 2.0], "int8", scale=0.5))
    with pytest.raises(tk.Error, match=r"scales.*\.npy"):
        tk.convert("q.npy", "q.bin")
    tk.convert("q.npy", "q.bin", bare=True)
    assert Path("q.bin").read_bytes() == b"\2\4"


@pytest.mark.parametrize(
    ("value", "to", "message"),
    [
        (1e5, "float16", r"'w' has 100000 at \[800, 5\].*--overflow saturate"),
        (465, "float8_e4m3fn", r"'w' has 465 at \[800, 5\].*--overflow saturate"),
        (np.nan, "int8", r"'w' has nan at \[800, 5\].*no NaN"),
        (np.inf, "mxfp4", "'w' has NaN or infinite values"),
    ],
)
def test_a_value_that_would_be_lost_stops_the_conversion(value, to, message):
    array = normal(900, 1301)
    array[800, 5] = value
    tk.save("in.npz", {"w": array})
    Path("out.safetensors").write_text("before")
    with pytest.raises(tk.Error, match=message):
        tk.convert("in.npz", "out.safetensors", to=to)
    assert Path("out.safetensors").read_text() == "before"


def test_overflow_when_allowed_and_infinity_when_held():
    tk.save("in.npy", np.array([1000, -np.inf, np.nan], np.float32))
    assert tk.convert("in.npy", "out.npy", to="e4m3fn", overflow="saturate").worst is not None
    assert tk.load("out.npy")[""][0] == 448
    assert tk.convert("in.npy", "out.npy", to="float16").worst is None


def test_the_input_is_never_overwritten(model, checkpoint):
    Path("link.safetensors").symlink_to("in.safetensors")
    os.link("in.safetensors", "hard.safetensors")
    tk.save("set", {"x": normal(2)})
    shard = "in/model-00001-of-00012.safetensors"
    pairs = [("in.safetensors", name) for name in ("./in.safetensors", "link.safetensors", "hard.safetensors")]
    pairs += [("in", "in"), ("in", shard), (shard, "in/model.safetensors.index.json"), ("set/input_0.pb", "set")]
    for source, output in pairs:
        with pytest.raises(tk.Error, match="never overwritten"):
            tk.convert(source, output, to="float16")


@pytest.mark.parametrize("output", ["out.safetensors", "out.npz", "out.json", "out", "out.safetensors.index.json"])
def test_a_full_disk_leaves_the_output_as_it_was(model, cli, folder, output):
    tk.save(output, {"old": normal(2)})
    before = sorted(folder.rglob("*"))
    done = cli(
        "convert",
        "in.safetensors",
        output,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2),
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "File too large" in done.stderr and ".tmp" not in done.stderr
    assert (list(tk.load(output)), sorted(folder.rglob("*"))) == (["old"], before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_the_output_as_it_was(folder, number):
    tk.save("in.npy", np.broadcast_to(np.float32(0.1), 1 << 25))
    Path("out.csv").write_text("1")
    with subprocess.Popen(
        [sys.executable, "-m", "tensorkind", "convert", "in.npy", "out.csv"], stderr=subprocess.PIPE
    ) as process:
        while process.poll() is None and not any(file.stat().st_size for file in folder.glob(".tensorkind-*")):
            threading.Event().wait(0.01)
        process.send_signal(number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + number
    assert Path("out.csv").read_text() == "1"


@pytest.mark.parametrize("options", [{"to": "bfloat16"}, {"to": "nvfp4"}, {"axes": (1, 0)}])
def test_memory_does_not_grow_with_a_tensor(options):
    tk.save("small.npy", normal(4, 32))
    tk.convert("small.npy", "out.safetensors", **options)
    tk.save("in.npy", np.broadcast_to(normal(4096), (1 << 14, 4096)))
    tracemalloc.start()
    tk.convert("in.npy", "out.safetensors", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("in.npy").stat().st_size / 3


def test_shards_stay_shards(checkpoint):
    source = Path("in/model.safetensors.index.json")
    source.write_text(source.read_text().replace('"total_size"', '"total_parameters": 7, "total_size"'))
    steps = []
    tk.convert("in", "out", to="mxfp4", progress=lambda done, total: steps.append(done / total))
    assert steps == sorted(steps) and steps[-1] == 1
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_parameters": 7, "total_size": 12 * 100 * (64 + 4)}
    assert len(set(index["weight_map"].values())) == 12
    for name, shard in index["weight_map"].items():
        assert name in dict(safetensors.deserialize(Path("out", shard).read_bytes()))
    assert dict(tk.load("out")) == {name: tk.quantize(array, "mxfp4") for name, array in checkpoint.items()}
    tk.convert("in/model.safetensors.index.json", "one.safetensors")
    assert tk.diff("in", "one.safetensors").verdict == "identical"


def test_a_failing_shard_leaves_the_old_checkpoint(checkpoint):
    tk.convert("in", "out")
    tk.save("in/model-00007-of-00012.safetensors", {"layer6": np.full(3, 1e9, np.float32)})
    with pytest.raises(tk.Error, match="layer6"):
        tk.convert("in", "out", to="float16")
    assert all(np.array_equal(tk.load("out")[name], array) for name, array in checkpoint.items())


def test_a_cluster_gives_the_serial_result_even_if_a_worker_dies(checkpoint, folder):
    distributed = pytest.importorskip("distributed")
    serial = tk.convert("in", "serial", to="float8_e5m2")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options, local_directory=folder, silence_logs=50) as cluster:
        victims = [cluster.workers[0].pid]

        def kill_once(done, total):
            while victims:
                os.kill(victims.pop(), signal.SIGKILL)

        shared = tk.convert("in", "shared", to="float8_e5m2", cluster=cluster.scheduler_address, progress=kill_once)
        assert tk.diff("in", "shared", cluster=cluster.scheduler_address) == tk.diff("in", "shared")
    assert not victims
    assert shared.tensors == serial.tensors
    assert {f.name: f.read_bytes() for f in Path("shared").iterdir()} == {
        f.name: f.read_bytes() for f in Path("serial").iterdir()
    }
