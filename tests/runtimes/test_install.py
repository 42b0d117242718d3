"""`tensorkind runtimes`, and where runtimes are looked for."""

import json
import os
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnxruntime
import pytest

from tensorkind.runtimes.install import TOSA_TOOLS, find_tosa_tool, find_web_package

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def bare(tmp_path):
    """The environment of a machine that has Node and nothing else."""
    (tmp_path / "bin").mkdir()
    for program in filter(None, map(shutil.which, ("node", "npm"))):
        (tmp_path / "bin" / Path(program).name).symlink_to(program)
    return os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PATH": str(tmp_path / "bin"), "NODE_PATH": ""}


def listing(cli, environment):
    done = cli("runtimes", "--json", env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    return {entry["name"]: entry for entry in json.loads(done.stdout)["runtimes"]}


def test_listing_gives_versions_and_remedies(cli, bare):
    found = listing(cli, bare)
    assert found["onnxruntime"]["version"] == onnxruntime.__version__
    assert "CPUExecutionProvider" in found["onnxruntime"]["providers"]
    assert [entry["available"] for entry in found.values()][:4] == [True, True, False, False]
    assert "tensorkind runtimes install tosa" in cli("runtimes", env=bare).stdout


@pytest.mark.parametrize(("model", "runtime"), [("model.tflite", "tosa"), ("model.onnx", "web")])
def test_a_missing_runtime_gives_the_command_and_installs_nothing(cli, bare, model, runtime):
    done = cli("check", f"{EXAMPLES / model}@{runtime}", env=bare)
    assert done.returncode == 2
    assert f"tensorkind runtimes install {runtime}" in done.stderr
    assert not Path(bare["XDG_CACHE_HOME"], "tensorkind", "runtimes").exists()


def test_without_node_the_remedy_is_to_get_it(cli, bare, tmp_path):
    done = cli("runtimes", "install", "web", env=bare | {"PATH": str(tmp_path)})
    assert (done.returncode, "Install Node.js" in done.stderr) == (2, True)


def test_an_unknown_name_is_refused(cli):
    done = cli("runtimes", "install", "tossa")
    assert (done.returncode, "Did you mean 'tosa'?" in done.stderr) == (2, True)


def test_a_failed_install_leaves_nothing(cli, bare):
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull}
    done = cli("runtimes", "install", "tosa", env=bare | offline)
    assert (done.returncode, "No matching distribution" in done.stderr) == (2, True)
    assert not [path for path in Path(bare["XDG_CACHE_HOME"], "tensorkind", "runtimes").iterdir() if path.is_dir()]


def test_tools_on_the_path_are_used_and_not_installed_again(tosa, cli, bare):
    for name in TOSA_TOOLS:
        launcher = Path(bare["PATH"], name)
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join(find_tosa_tool(name).command)} "$@"\n')
        launcher.chmod(0o755)
    assert cli("runtimes", "install", "tosa", env=bare).stdout == "tosa is already installed.\n"
    assert cli("check", f"{EXAMPLES}/model.tflite@tosa", "--outputs-only", env=bare).returncode == 0
    assert not Path(bare["XDG_CACHE_HOME"], "tensorkind", "runtimes").exists()


def test_a_package_on_node_path_is_used(web, cli, bare):
    found = listing(cli, bare | {"NODE_PATH": str(find_web_package().parent)})["web"]
    assert (found["available"], found["location"]) == (True, str(find_web_package()))


def test_the_converter_asks_for_a_python_that_can_run_it(tosa, cli, bare):
    folder = Path(bare["PATH"])
    for name in TOSA_TOOLS[:-1]:
        (folder / name).symlink_to(find_tosa_tool(name).command[0])
    (folder / "python3.13").write_text("#!/bin/sh\nexit 127\n")  # as pyenv's does, for a version that is not chosen
    (folder / "python3.13").chmod(0o755)
    done = cli("runtimes", "install", "tosa", env=bare)
    assert (done.returncode, "python3.13, python3.12, python3.11 on the PATH" in done.stderr) == (2, True)


@pytest.mark.slow
def test_the_converter_is_installed_again_once_its_python_is_gone(cli, tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    assert cli("runtimes", "install", "tosa", env=environment).returncode == 0
    (noted,) = tmp_path.glob("*/*/*/interpreter.txt")
    noted.write_text(str(tmp_path / "gone"))
    assert "runtimes install tosa" in cli("check", f"{EXAMPLES}/model.tflite@tosa", env=environment).stderr
    assert cli("runtimes", "install", "tosa", env=environment).returncode == 0
    assert cli("check", f"{EXAMPLES}/model.tflite@tosa", env=environment).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("model", "runtime"), [("model.tflite", "tosa"), ("model.onnx", "web")])
def test_installing_twice_at_once_gives_one_working_copy(cli, tmp_path, model, runtime):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: cli("runtimes", "install", runtime, "--json", env=environment), range(2)))
    assert sorted(json.loads(done.stdout)["already_installed"] for done in runs) == [False, True]
    assert cli("check", f"{EXAMPLES / model}@{runtime}", env=environment).returncode == 0
