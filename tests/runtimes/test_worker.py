"""Whatever a runtime does, the caller gets an ordinary error and no process stays."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from builders import onnx_model
from onnx import TensorProto, helper

import tensorkind as tk


def workers(parent=None):
    children = (parent or psutil.Process()).children(recursive=True)
    return [
        child
        for child in children
        if child.status() != "zombie" and "tensorkind.runtimes.worker.serve" in child.cmdline()
    ]


@pytest.fixture
def endless(tmp_path):
    def scalar(name, kind):
        return helper.make_tensor_value_info(name, kind, [])

    body = helper.make_graph(
        [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Neg", ["v"], ["w"])],
        "body",
        [scalar("i", TensorProto.INT64), scalar("go", TensorProto.BOOL), scalar("v", TensorProto.FLOAT)],
        [scalar("on", TensorProto.BOOL), scalar("w", TensorProto.FLOAT)],
    )
    loop = helper.make_node("Loop", ["", "true", "x"], ["y"], body=body)
    return onnx_model(tmp_path / "endless.onnx", [loop], {"x": ("float32", [])}, {"y": ("float32", [])}, {"true": True})


def test_a_hang_is_an_error(endless, cli, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    result = cli("check", endless, "--timeout", 3, env=os.environ | {"TMPDIR": str(scratch)})
    assert result.returncode == 2 and "endless.onnx" in result.stderr and "--timeout" in result.stderr
    assert not list(scratch.iterdir())
    before = workers()
    with pytest.raises(tk.Error, match="within 3 s"):
        tk.check(endless, timeout=3)
    assert workers() == before


def test_a_crash_is_an_error_and_the_next_run_works(examples):
    image, before = np.ones((1, 3, 32, 32), np.float32), workers()
    with tk.open(examples / "model.onnx") as model:
        expected = model.run(image)[0]
        (worker,) = set(workers()) - set(before)
        worker.send_signal(signal.SIGABRT)
        with pytest.raises(tk.Error, match=r"model\.onnx: onnxruntime crashed"):
            model.run(image)
        assert np.array_equal(model.run(image)[0], expected)


def test_dropping_a_model_stops_its_worker(examples):
    before = workers()
    model = tk.open(examples / "model.tflite")
    assert len(workers()) == len(before) + 1
    del model
    assert workers() == before


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_workers_end_with_their_parent(endless, signal_number, tmp_path):
    command = [sys.executable, "-m", "tensorkind", "check", endless]
    with psutil.Popen(command, stderr=subprocess.PIPE, env=os.environ | {"TMPDIR": str(tmp_path)}) as parent:
        while len(busy := workers(parent)) < 2 or min(worker.cpu_times().user for worker in busy) < 0.5:
            assert parent.poll() is None
            time.sleep(0.05)
        parent.send_signal(signal_number)
        assert b"Traceback" not in parent.communicate(timeout=60)[1]
    _, alive = psutil.wait_procs(busy, timeout=10)
    assert all(worker.status() == "zombie" for worker in alive)
    assert not list(tmp_path.glob("tensorkind-*"))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_each_forked_process_gets_its_own_worker(tmp_path):
    vector = ("float32", [4])
    path = onnx_model(tmp_path / "m.onnx", [helper.make_node("Neg", ["x"], ["y"])], {"x": vector}, {"y": vector})

    def work(number):
        for value in range(1000 * number, 1000 * number + 300):
            assert model.run(np.full(4, value, np.float32))[0].tolist() == [-value] * 4
        assert workers()

    with tk.open(path) as model:
        own = workers()
        context = multiprocessing.get_context("fork")
        children = [context.Process(target=work, args=(number,)) for number in (1, 2)]
        children.append(context.Process(target=model.close))
        for child in children:
            child.start()
        work(0)
        for child in children:
            child.join(100)
        assert [child.exitcode for child in children] == [0, 0, 0]
        work(3)
        assert workers() == own


def test_a_forked_child_does_not_keep_its_parents_worker_alive(examples):
    script = f"import os, sys, tensorkind as tk\nmodel = tk.open({str(examples / 'model.onnx')!r})\n"
    script += "if not os.fork(): print(flush=True)\nsys.stdin.read()"
    with psutil.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (worker,) = workers(parent)
        parent.kill()
        _, alive = psutil.wait_procs([worker], timeout=5)
        assert all(process.status() == "zombie" for process in alive)


@pytest.mark.parametrize("setting", [{}, {"ORT_DISABLE_TELEMETRY": "0"}])
def test_no_runtime_stores_an_identifier(examples, cli, tmp_path, setting):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("ORT_", "XDG_"))}
    for arguments in (["runtimes"], ["run", examples / "model.onnx", "-o", tmp_path / "outputs.npz"]):
        assert cli(*arguments, env=inherited | {"HOME": str(tmp_path / "home")} | setting).returncode == 0
    written = [path for path in (tmp_path / "home").rglob("*") if path.is_file()]
    assert [path for path in written if "tensorkind" not in path.relative_to(tmp_path).parts] == []


def test_a_script_needs_no_main_guard(examples, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"import tensorkind as tk\nprint('start', tk.check({str(examples / 'model.tflite')!r}).ok)")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("start True\n", "")
