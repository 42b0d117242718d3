import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from builders import onnx_model
from markdown_it import MarkdownIt
from onnx.helper import make_node

import tensorkind as tk

HOSTILE = '</code><script>document.title="run"</script>|[a](b) `x` [red]\x1b[2J\n../é'


@pytest.fixture(scope="module")
def faulty(examples):
    return tk.check(examples / "model.onnx", examples / "model_faulty.tflite")


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("names"), ("float32", [4, 8])
    nodes = [make_node("Mul", ["x", "c"], [HOSTILE])]
    return [
        onnx_model(folder / f"{c}.onnx", nodes, {"x": shape}, {HOSTILE: shape}, {"c": np.float32(c)}) for c in (2, 3)
    ]


def rendered(page, tmp_path, script=""):
    """The page's DOM after Chromium has run it."""
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("no Chromium")
    (tmp_path / "page.html").write_text(page.replace("</body>", f"<script>{script}</script></body>"), encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "page.html").as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def test_the_page_draws_and_sorts(faulty, tmp_path):
    page = faulty.to_html()
    assert not re.search(r'(src|href)="(?!data:)', page)
    script = """addEventListener("load", () => {
        document.querySelectorAll("#operators th button")[4].click();
        const first = document.querySelector("#operators tbody tr").cells[2].textContent;
        const counts = ["#network circle", ".histogram rect"].map(s => document.querySelectorAll(s).length);
        document.title = [first, ...counts, document.querySelector("img.map").naturalWidth].join(" ")})"""
    assert f"<title>conv2d_2 {len(faulty.layers)} 41 16</title>" in rendered(page, tmp_path, script)


def test_names_stay_text(hostile, tmp_path, cli):
    report = tk.check(*hostile)
    assert "<title>tensorkind: differ</title>" in rendered(report.to_html(), tmp_path)
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(MarkdownIt("commonmark").enable("table").render(report.to_markdown()))
    assert "table" in tags and not {"script", "a", "code"} & set(tags)
    result = cli("check", *hostile, "--repro", tmp_path / "repro")
    assert "\x1b" not in result.stdout + result.stderr and "\\x1b" in result.stdout
    assert [path.name for path in (tmp_path / "repro").iterdir()] == ["fault_1"]


def test_json(examples, cli):
    result = cli("check", examples / "model.onnx", examples / "model_faulty.tflite", "--json")
    document = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.returncode, result.stderr, document["version"], document["verdict"], document["compared"]) == (
        1,
        "",
        1,
        "differ",
        6,
    )
    assert {"reference", "candidate", "max_abs_error", "snr_db", "op"} <= document["faults"][0].keys()
    manual = (examples.parent / "docs/reports.md").read_text()
    parts = [document, document["reference"], document["inputs"][0], document["outputs"][0], document["faults"][0]]
    assert [key for part in parts for key in part if f"`{key}`" not in manual] == []


def test_the_terminal_report_fits(examples, cli):
    for columns in (40, 80):
        result = cli(
            "check", "model.onnx", "model_faulty.tflite", cwd=examples, env=os.environ | {"COLUMNS": str(columns)}
        )
        lines = result.stdout.splitlines()
        assert lines[0].startswith("DIFFER") and max(map(len, lines)) <= columns and result.stderr == ""
    assert len(lines) <= 24


def test_assert_models_agree(examples):
    assert tk.assert_models_agree(examples / "model.onnx", examples / "model.tflite").verdict == "agree"
    with pytest.raises(AssertionError, match="DIFFER: CONV_2D at conv2d_2 is at fault"):
        tk.assert_models_agree(examples / "model.onnx", examples / "model_faulty.tflite")


def test_a_notebook_shows_the_page(examples, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cell = nbformat.v4.new_code_cell(f"import tensorkind as tk\ntk.check({str(examples / 'model.tflite')!r})")
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), cwd=tmp_path)
    (output,) = cell.outputs
    assert output.data["text/html"].startswith("<iframe") and output.data["text/plain"].startswith("AGREE")


@pytest.mark.parametrize("order", [1, -1])
def test_repro_shows_the_difference_alone(examples, tmp_path, order):
    sides = [examples / "model.onnx", examples / "model_faulty.tflite"][::order]
    tk.check(*sides, repro=tmp_path / "repro")
    folder = tmp_path / "repro/fault_1"
    (extracted,) = folder.glob("*.onnx")
    onnx.checker.check_model(extracted, full_check=True)
    assert [node.op_type for node in onnx.load(extracted).graph.node] == ["Conv", "BatchNormalization", "Relu"]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    result = subprocess.run(
        [folder / "reproduce.sh"], capture_output=True, text=True, env=os.environ | {"PATH": path}, check=False
    )
    assert result.returncode == 1 and result.stdout.startswith("DIFFER")
    assert tk.check(folder / "expected.npz", next(folder.glob("reference.*"))).ok
