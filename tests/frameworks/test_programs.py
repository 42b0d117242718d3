"""Exported programs, .pt2 files and scripts."""

import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch_models import BLOCK_LINE, IMAGE, Net, mlp, module_of, nn, onnx_of, scaled, torch

import tensorkind as tk
from tensorkind.checking.record import record
from tensorkind.checking.settings import Feeding
from tensorkind.errors import Error, FileError
from tensorkind.models.torch.archive import read_archive


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "net.pt2"
    free = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(Net(), (IMAGE.repeat(2, 1, 1, 1),), dynamic_shapes=free), path)
    return path


def test_a_program_and_its_file_know_modules_and_lines(saved):
    wrong = scaled(Net(), "blocks.0.conv.weight")
    for program in (saved, torch.export.export(Net(), (IMAGE,)).run_decompositions()):
        assert tk.check(Net(), program).ok
        (fault,) = tk.check(program, wrong).faults
        assert (fault.module, fault.source) == ("blocks.0.conv", BLOCK_LINE)
    assert tk.check(saved, onnx_of(Net(), IMAGE), inputs=(IMAGE,)).ok


def varied(self, x, limit, *, extra):
    self.count.add_(1)
    y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.layer(x) * self.count,))
    _, y = torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (torch.tensor(0), y))
    with torch.no_grad():
        z = y.reshape(x.shape[0] * 2, 2).to(torch.float16)
    return {"a": y.masked_fill(y > limit, float("-inf")), "b": (z.split(1, 1)[0] + extra["m"][0], y.max(1)[1], None)}


@pytest.mark.parametrize("is_functional", [False, True])
def test_branches_loops_state_and_nesting(tmp_path, is_functional):
    module = module_of(varied, layer=nn.Linear(3, 4), count=torch.zeros(1))
    args, kwargs = (torch.randn(2, 3), 2), {"extra": {"m": [torch.ones(1)]}}
    program = torch.export.export(module, args, kwargs)
    program = program.run_decompositions({}) if is_functional else program
    torch.export.save(program, tmp_path / "varied.pt2")
    for side in (program, tmp_path / "varied.pt2"):
        report = tk.check(module, side, inputs={"x": args[0], "limit": 2, **kwargs})
        assert report.verdict == "identical"
        assert [output.candidate for output in report.outputs] == ["a", "b.0", "b.1"]
    assert tk.check(program, tmp_path / "varied.pt2").verdict == "identical"
    assert module.count == 0


@pytest.mark.filterwarnings("ignore")
def test_a_statically_quantised_program(tmp_path):
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    data = torch.randn(32, 1, 3, 8, 10)
    for name, module in (("honest", Net()), ("wrong", scaled(Net(), "blocks.1.conv.weight", 1.2))):
        quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
        prepared = pt2e.prepare_pt2e(torch.export.export(module, (IMAGE,)).module(), quantizer)
        for sample in data:
            prepared(sample)
        torch.export.save(torch.export.export(pt2e.convert_pt2e(prepared), (IMAGE,)), tmp_path / f"{name}.pt2")
    report = tk.check(Net(), tmp_path / "honest.pt2", inputs=data)
    assert report.verdict == "agree"
    assert any(layer.step for layer in report.layers)
    assert tk.check(Net(), tmp_path / "wrong.pt2", inputs=data).faults[0].module == "blocks.1.conv"


def edited(source, target, changes):
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(target, "w") as copy:
        for name in original.namelist():
            change = next((change for end, change in changes.items() if name.endswith(end)), lambda data: data)
            copy.writestr(name, change(original.read(name)))
    return target


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_file_runs_no_code(saved, tmp_path):
    mark, path = tmp_path / "ran", tmp_path / "bad.pt2"
    code, payload = f"open({str(mark)!r}, 'w')", pickle.dumps(Touch(mark))

    def with_code(data):
        model = json.loads(data.replace(b"Symbol(", f"{code} and Symbol(".encode()))
        return json.dumps(model | {"guards_code": [code]})

    assert tk.check(Net(), edited(saved, path, {"model.pt": lambda _: payload, "model.json": with_code})).ok
    pickled = {
        "weights_config.json": lambda d: d.replace(b'pickle": false', b'pickle": true'),
        "weight_0": lambda _: payload,
    }
    with pytest.raises(FileError, match=r"bad\.pt2 holds 'stem\.weight' as a pickle"):
        tk.check(Net(), edited(saved, path, pickled))
    for target in (
        "torch.load",
        "torch.os.system",
        "_operator.call",
        "torch.ops.aten.save.default",
        "torch.ops.aten.from_file.default",
    ):
        change = {"model.json": lambda data, t=target: data.replace(b"torch.ops.aten.conv2d.default", t.encode())}
        with pytest.raises(FileError, match="is no tensor operator"):
            tk.check(Net(), edited(saved, path, change))
    assert not mark.exists()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_a_damaged_file_is_read_or_refused(saved, tmp_path, data):
    def damage(content):
        node = tree = json.loads(content)
        while True:
            key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
            if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5))):
                node[key] = data.draw(st.sampled_from([None, -1, 1 << 70, 1e999, "x", [], {}]))
                return json.dumps(tree)
            node = node[key]

    path = edited(
        saved, tmp_path / "bad.pt2", {data.draw(st.sampled_from(["model.json", "weights_config.json"])): damage}
    )
    try:
        read_archive(path, "bad.pt2")
    except FileError as error:
        assert str(error).startswith("bad.pt2")


@pytest.fixture
def script(tmp_path):
    (tmp_path / "my_sizes.py").write_text("WIDTH = 32\n")
    (tmp_path / "nets.py").write_text(
        "import torch\nfrom my_sizes import WIDTH\nfrom torch_models import mlp\nprint('loading')\n"
        "net = mlp()\n"
        "def with_example():\n    return mlp(), (torch.randn(4, WIDTH),)\n"
        "def double(x):\n    return 2 * x\n"
        "def broken():\n    raise SystemExit('no weights')\n"
        "if __name__ == '__main__':\n    raise AssertionError\n"
    )
    return tmp_path / "nets.py"


def test_scripts(script, capsys):
    exported = onnx_of(mlp(), torch.ones(4, 32))
    assert tk.check(f"{script}:net", exported).ok
    assert tk.check(f"{script}:with_example", f"{script}:net").verdict == "identical"
    assert tk.check(f"{script}:double", exported).verdict == "differ"
    assert not capsys.readouterr().out
    for name, words in (
        ("", "name the model"),
        (":nett", "Did you mean 'net'"),
        (":broken", r"nets\.py:11: no weights"),
    ):
        with pytest.raises(Error, match=words):
            tk.check(f"{script}{name}", exported)


def test_two_scripts_do_not_share_neighbours_of_one_name(tmp_path):
    for checkout, factor in (("old", 2), ("new", 3)):
        (tmp_path / checkout).mkdir()
        (tmp_path / checkout / "my_parts.py").write_text(f"def scale(x):\n    return {factor} * x\n")
        (tmp_path / checkout / "net.py").write_text("from my_parts import scale\n")
    report = tk.check(f"{tmp_path}/old/net.py:scale", f"{tmp_path}/new/net.py:scale", inputs=np.arange(8.0))
    assert report.verdict == "differ"


def test_a_recording_of_a_module_stands_in_for_it(script, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((4, 32), np.float32))
    record(f"{script}:net", tmp_path / "run.safetensors", Feeding([(None, tmp_path / "x.npy")]), layers=True)
    assert tk.check(tmp_path / "run.safetensors", onnx_of(mlp(), torch.ones(4, 32))).ok
    assert tk.check(tmp_path / "run.safetensors", scaled(mlp(), "3.weight")).faults[0].module == "3"


def test_a_fault_between_modules_is_written_as_programs(tmp_path):
    assert not tk.check(Net(), scaled(Net(), "stem.weight"), inputs=(IMAGE,), repro=tmp_path / "out").ok
    folder = tmp_path / "out" / "fault_1"
    assert tk.check(folder / "expected.npz", folder / "reference.pt2").ok
    command = (folder / "reproduce.sh").read_text().partition("tensorkind ")[2].split()
    ran = subprocess.run([sys.executable, "-m", "tensorkind", *command], cwd=folder, capture_output=True, check=False)
    assert ran.returncode == 1, ran.stderr
