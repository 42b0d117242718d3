import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tensorkind.runtimes.install import find_tosa_tool, is_installed


def _require(runtime):
    if not is_installed(runtime):
        pytest.skip(f"needs `tensorkind runtimes install {runtime}`")


@pytest.fixture(scope="session")
def tosa():
    _require("tosa")


@pytest.fixture(scope="session")
def web():
    _require("web")


class TosaBuilder:
    """Writes TOSA files with Arm's own schema and flatc, so that nothing of ours takes part."""

    def __init__(self, programs):
        self._programs = programs
        self.block = {"name": "main", "operators": [], "tensors": [], "shapes": []}

    def tensor(self, name, dtype, shape, data=b"", **fields):
        described = {"name": name, "type": dtype, "shape": list(shape), "data": list(data), "variable_name": ""}
        self.block["tensors"].append(described | fields)
        return name

    def constant(self, name, dtype, values):
        self.operator("CONST", [], [self.tensor(name, dtype, values.shape, values.tobytes())])
        return name

    def shape(self, name, sizes):
        data = b"".join(size.to_bytes(8, "little") for size in sizes)
        self.block["shapes"].append({"name": name, "rank": len(sizes), "data": list(data)})
        self.operator("CONST_SHAPE", [], [name])
        return name

    def operator(self, op, inputs, outputs, table=None, **attribute):
        table = (table or op.title().replace("_", "")) + "Attribute"
        node = {"op": op, "attribute_type": table, "attribute": attribute, "inputs": inputs, "outputs": outputs}
        self.block["operators"].append(node)

    def save(self, path, inputs, outputs, version=(1, 1, 0), bodies=()):
        blocks = [self.block | {"inputs": inputs, "outputs": outputs}, *bodies]
        graph = {
            "version": dict(zip(("_major", "_minor", "_patch"), version, strict=True)),
            "regions": [{"name": block["name"], "blocks": [block]} for block in blocks],
        }
        path.with_suffix(".json").write_text(json.dumps(graph))
        self._flatc("--binary", "-o", path.parent, self._programs / "tosa.fbs", path.with_suffix(".json"))
        return path

    def dump(self, path, folder):
        self._flatc("--json", "--strict-json", "--defaults-json", "-o", folder, self._programs / "tosa.fbs", "--", path)
        return json.loads((folder / f"{path.stem}.json").read_text())

    @property
    def schema(self):
        return (self._programs / "tosa.fbs").read_text()

    def _flatc(self, *arguments):
        subprocess.run([self._programs / "flatc", *arguments], check=True)


@pytest.fixture(scope="session")
def new_tosa(tosa):
    """Makes TosaBuilders."""
    programs = Path(find_tosa_tool("tosa_reference_model").command[0]).parent
    if not (programs / "tosa.fbs").exists():
        pytest.skip("the TOSA tools on the PATH come without their schema")
    return lambda: TosaBuilder(programs)


@pytest.fixture(scope="session")
def delegate(tmp_path_factory):
    """The library that delegate.cc compiles to."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    library = tmp_path_factory.mktemp("delegate") / "libtest_delegate.so"
    source = Path(__file__).with_name("delegate.cc")
    subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", "-o", library, source], check=True)
    return library
