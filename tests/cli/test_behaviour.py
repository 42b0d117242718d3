"""The command as shells and CI systems meet it."""

import json
import os
import pty
import subprocess
import sys
from importlib.metadata import version

import pytest

COMMAND = [sys.executable, "-m", "tensorkind"]


def test_version_and_help(cli):
    assert cli("--version").stdout == f"tensorkind {version('tensorkind')}\n"
    assert all(
        name in cli("--help").stdout for name in ("check", "run", "diff", "convert", "inspect", "types", "runtimes")
    )


@pytest.mark.parametrize("arguments", [["--help"], ["types"], ["check", "--help"]])
def test_quick_commands_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tensorkind", *arguments]
    assert "numpy" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_types(cli):
    assert json.loads(cli("types", "17", "--in", "onnx", "--json").stdout)["name"] == "float8_e4m3fn"
    assert "none; float32 holds it" in cli("types", "bf16").stdout
    assert cli("types", "17").returncode == 2


def test_completion(cli):
    variables = {"_TENSORKIND_COMPLETE": "complete_bash", "COMP_WORDS": "tensorkind check --outp", "COMP_CWORD": "2"}
    assert cli(env=os.environ | variables).stdout.split() == ["--outputs-only"]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_on_a_terminal(examples, no_color):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": no_color}
    subprocess.run([*COMMAND, "check", examples / "model.onnx"], stdout=theirs, env=environment, check=True)
    assert (b"32m" in os.read(ours, 1 << 16)) is not bool(no_color)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(("candidate", "status"), [("model.tflite", 0), ("model_faulty.tflite", 1)])
def test_a_closed_pipe_keeps_the_exit_status(examples, candidate, status):
    command = [*COMMAND, "check", examples / "model.onnx", examples / candidate]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", status)


def test_an_ascii_terminal(examples, cli):
    result = cli(
        "check", examples / "model.onnx", examples / "model.tflite", env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert result.returncode == 0 and result.stdout.startswith("AGREE")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--samples", "0"], "compare nothing"),
        (["--dim", "batch"], "NAME=N"),
        (["--dim", "batch=3"], "no free dimension"),
        (["--range", "5"], "LOW:HIGH"),
        (["--range", "5:1"], "LOW <= HIGH"),
        (["--atol", "-1"], "0 or more"),
        (["--pair", "scores=nothing"], "no 'nothing'"),
        (["--signature", "main"], "no signatures"),
        (["--timeout", "0"], "positive"),
        (["--input", "absent.npy"], "absent.npy does not exist"),
        (["--html", "model.onnx"], "model.onnx"),
    ],
)
def test_bad_flags(examples, cli, flags, message):
    result = cli("check", "model.onnx", "model.tflite", *flags, cwd=examples)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1) and message in result.stderr


def test_inspect_a_model(examples, cli):
    document = json.loads(cli("inspect", examples / "model.tflite", "--json").stdout)
    assert document["inputs"][0]["shape"] == [1, 32, 32, 3] and document["operators"]["CONV_2D"] == 3
    assert "3 Conv" in cli("inspect", examples / "model.onnx").stdout
    assert "head.bias" in cli("inspect", examples / "model.onnx", "head.*").stdout
    assert cli("inspect", examples / "model.onnx", "--for", "winml").returncode == 0


@pytest.mark.parametrize(
    "error",
    ["EOFError", "BrokenPipeError(32, 'gone')", "SystemExit(1)", "SystemExit('no')", "BaseException", "KeyError"],
)
@pytest.mark.parametrize("traceback", ["", "1"])
def test_no_failure_exits_as_a_difference_does(error, traceback):
    script = f"from tensorkind.cli.main import app, main\n@app.command()\ndef fail(): raise {error}\nmain()"
    environment = os.environ | {"TENSORKIND_TRACEBACK": traceback}
    result = subprocess.run([sys.executable, "-c", script, "fail"], env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr


def test_an_error_that_nobody_reads_is_still_trouble():
    with subprocess.Popen([*COMMAND, "types", "absent"], stderr=subprocess.PIPE) as process:
        process.stderr.close()
    assert process.returncode == 2
