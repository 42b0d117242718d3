"""The layers are import-linter's to check. Within them, no module reaches itself through its imports."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import tensorkind


def test_there_is_no_circle_of_imports():
    root = Path(tensorkind.__file__).parents[1]
    files = {
        ".".join(p.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): p
        for p in root.glob("tensorkind/**/*.py")
    }

    def imported(path):
        """Inside functions and for type checking too."""
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in files else node.module for name in inner)

    graph = {name: set(imported(path)) & files.keys() for name, path in files.items()}
    assert "tensorkind.errors" in graph["tensorkind.dtypes.core"]
    TopologicalSorter(graph).prepare()  # a CycleError names the circle
