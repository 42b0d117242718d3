"""Runtimes and formats that arrive by entry point, and the suite that tests them."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest

import tensorkind as tk
from tensorkind.plugins.conformance import assert_conforms, conformance

# Each wraps LiteRT, so that it is right in all but one way.
WRAPPER = """
import numpy as np
from tensorkind.runtimes.litert import session as real

describe = real.describe

class Session:
    def __init__(self, source, options):
        self.inner, self.runs, self.buffer = real.load(source, {options}), 0, None

    def run(self, inputs):
        self.runs += 1
        out = self.inner.run(inputs)
        {change}
        return out

load = Session
"""
FLAWS = {
    "plain": ("pass", None),
    "wide": ("out = [out[0].astype('f8')]", "gives the declared types and shapes"),
    "deaf": ("out = self.inner.run([x * 0 for x in inputs])", "answers its inputs"),
    "stateful": ("out[0] += np.float32(1e-6 * self.runs)", "starts each run afresh"),
    "reusing": (
        "self.buffer = self.buffer or out; self.buffer[0][...] = out[0]; out = self.buffer",
        "returns new arrays",
    ),
    "lax": ("pass", "refuses an unknown option"),
    "wrong": ("out[0] *= 2", "agrees with litert"),
    "short": ("out = []", "loads and runs"),
}


def install(site, name, groups):
    """Writes what an installer would."""
    (record := site / f"{name}-1.0.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    sections = (f"[{g}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items()) for g, entries in groups.items())
    (record / "entry_points.txt").write_text("".join(sections))


@pytest.fixture(scope="module")
def site(tmp_path_factory, examples):
    site = tmp_path_factory.mktemp("site")
    shutil.copytree(examples / "plugin/tensorkind_board", site / "tensorkind_board")
    project = tomllib.loads((examples / "plugin/pyproject.toml").read_text())["project"]
    install(site, "tensorkind_board", project["entry-points"])
    records = ["from tensorkind.plugins import Runtime"]
    for name, (change, _) in FLAWS.items():
        options = "type(options)()" if name == "lax" else "options"
        (site / f"flawed_{name}.py").write_text(WRAPPER.format(change=change, options=options))
        records.append(f"{name} = Runtime({name!r}, 'flawed_{name}', ('tflite',))")
    records.append("absent = Runtime('absent', 'no_such_sdk.session', ('tflite',), install='pip install sdk')")
    (site / "flawed.py").write_text("\n".join(records))
    entries = {name: f"flawed:{name}" for name in (*FLAWS, "absent")}
    install(site, "flawed", {"tensorkind.runtimes": entries | {"broken": "flawed:missing", "misnamed": "flawed:plain"}})
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield site


def test_the_example_conforms(site):
    assert_conforms("board")


def test_a_runtime_that_exposes_names_the_operator_at_fault(site, examples):
    report = tk.check(examples / "model.onnx", f"{examples}/model_faulty.tflite@board", samples=1, explore=False)
    assert [(fault.op, fault.candidate) for fault in report.faults] == [("CONV_2D", "conv2d_2")]
    assert "A simulator stood in for the board." in report.notes


def test_a_runtime_that_only_runs_is_judged_by_its_outputs(site, examples):
    honest, faulty = (
        tk.check(examples / "model.onnx", f"{examples / name}@plain")
        for name in ("model.tflite", "model_faulty.tflite")
    )
    assert (honest.verdict, faulty.verdict, faulty.layers) == ("agree", "differ", ())
    assert any("runs only as a whole on plain" in note for note in honest.notes)


def test_two_sides_that_only_expose_are_judged_by_their_outputs(site, examples, tmp_path, cli):
    side, environment = f"{examples}/model.tflite@board", os.environ | {"PYTHONPATH": str(site)}
    assert cli("run", side, "--layers", "-o", tmp_path / "run.npz", env=environment).returncode == 0
    assert "conv2d_2" in tk.load(tmp_path / "run.npz")
    report = tk.check(tmp_path / "run.npz", side, explore=False)
    assert (report.verdict, report.layers) == ("identical", ())


def test_a_format_without_a_graph(site, examples, tmp_path):
    shutil.copy(examples / "model_faulty.tflite", tmp_path / "m.image")
    with pytest.raises(tk.Error, match=r"m\.json should list its inputs"):
        tk.open(tmp_path / "m.image")
    ends = {"inputs": ("x", [1, 32, 32, 3]), "outputs": ("y", [1, 10])}
    listing = {role: [{"name": name, "type": "float32", "shape": shape}] for role, (name, shape) in ends.items()}
    (tmp_path / "m.json").write_text(json.dumps(listing))
    verdicts = [
        tk.check(examples / name, tmp_path / "m.image", samples=1, explore=False).verdict
        for name in ("model_faulty.tflite", "model.onnx")
    ]
    assert verdicts[0].passes and verdicts[1] == "differ"


def test_the_words_of_a_failed_command_are_shown(site, examples):
    command = shlex.join([sys.executable, "-c", "exit('no board on the port')"])
    with pytest.raises(tk.Error, match="status 1: no board on the port"):
        tk.check(f"{examples}/model.tflite@board:command={command}")


@pytest.mark.parametrize("name", [name for name, (_, rule) in FLAWS.items() if rule])
def test_the_suite_finds_a_broken_rule(site, examples, name):
    broken = [trial.rule for trial in conformance(name, [examples / "model.tflite"]) if trial.problem]
    assert broken[:1] == [FLAWS[name][1]]


@pytest.mark.parametrize("runtime", ["onnxruntime", "litert"])
def test_our_own_runtimes_conform(cli, runtime):
    done = cli("runtimes", "test", runtime, "--json")
    assert (done.returncode, json.loads(done.stdout)["ok"]) == (0, True)
    assert "runs parts of the model" in done.stdout


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("absent", "no_such_sdk is not installed. Run: pip install sdk"),
        ("broken", "'broken' .* cannot be loaded: AttributeError"),
        ("misnamed", "should be a tensorkind.plugins.Runtime named 'misnamed'"),
        ("baord", "Did you mean 'board'"),
    ],
)
def test_a_plug_in_that_cannot_run_says_why(site, examples, name, words):
    with pytest.raises(tk.Error, match=words):
        tk.open(examples / "model.tflite", name)


def test_built_in_runtimes_read_no_entry_points(examples):
    script = (
        "import sys, importlib.metadata, tensorkind.runtimes.registry as registry;"
        "importlib.metadata.entry_points = None;"
        "import tensorkind as tk; [tk.open(side).close() for side in sys.argv[1:]];"
        "registry.choose(sys.argv[1]).against_reference_kernels()"
    )
    sides = [examples / "model.onnx", f"{examples}/model.tflite@litert:builtin"]
    subprocess.run([sys.executable, "-c", script, *sides], check=True)
