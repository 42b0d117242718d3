"""The manual's examples run, and what it shows is what the code gives."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(tmp_path, examples):
    shutil.copytree(examples, tmp_path / "examples")
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, folder):
    code = "\n".join(blocks(page, "python"))
    if "import torch" in code:
        pytest.importorskip("torch")
    (folder / "page.py").write_text(code, encoding="utf-8")
    subprocess.run([sys.executable, "page.py"], cwd=folder, check=True)


def test_the_readmes_first_lines(tmp_path):
    pytest.importorskip("onnxscript")
    pytest.importorskip("torch")
    yours = "import torch\nmodel, x = torch.nn.Linear(4, 2).eval(), torch.ones(1, 4)\n"
    command = [sys.executable, "-X", "utf8", "-c", yours + blocks(ROOT / "README.md", "py")[0]]
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, encoding="utf-8").stdout
    assert re.search("^(AGREE|IDENTICAL)", printed, re.MULTILINE)


@pytest.mark.parametrize("name", ["checking.md", "reports.md", "types.md"])
def test_command_examples(name, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = "".join(blocks(ROOT / "docs" / name, "sh"))
    subprocess.run(["sh", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_types_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/build_types.py"))
    assert script["page"]() == script["PAGE"].read_text(encoding="utf-8")


def test_the_readme_shows_the_real_report(cli):
    def without_figures(text):
        """Rounding errors vary with the processor."""
        return re.sub(r"[-\d.e]*\d|\s", "", text.partition("Outputs")[0])

    command, _, shown = blocks(ROOT / "README.md", "console")[0].partition("\n")
    assert without_figures(
        cli(*command.split()[2:], cwd=ROOT, env=os.environ | {"COLUMNS": "100"}).stdout
    ) == without_figures(shown)
