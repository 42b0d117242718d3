"""Chooses the reader for a model."""

from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

from tensorkind.errors import FileError
from tensorkind.models import entry_points
from tensorkind.models.graph import Graph
from tensorkind.models.tflite.c_array import C_SUFFIXES, read_c_array

_GROUP = "tensorkind.formats"


@dataclass(frozen=True)
class ModelFormat:
    """What an entry point in the group "tensorkind.formats" names."""

    name: str  # also its files' extension
    module: str  # has `read(content: Path | bytes, label: str, signature: str | None) -> Graph`
    runtime: str  # the default


_BUILT_IN = {
    each.name: each
    for each in (
        ModelFormat("onnx", "tensorkind.models.onnx.graph", "onnxruntime"),
        ModelFormat("ort", "tensorkind.models.ort.graph", "onnxruntime"),
        ModelFormat("tflite", "tensorkind.models.tflite.graph", "litert"),
        ModelFormat("tosa", "tensorkind.models.tosa.graph", "tosa"),
        ModelFormat("xml", "tensorkind.models.openvino.graph", "openvino"),
        ModelFormat("pte", "tensorkind.models.executorch.graph", "executorch"),
    )
}
_FLATBUFFER_IDENTIFIERS = {b"ET12": "pte", b"ORTM": "ort", b"TFL3": "tflite", b"TOSA": "tosa"}


def _format_named(name: str) -> ModelFormat | None:
    return _BUILT_IN.get(name) or entry_points.load(_GROUP, name, ModelFormat)


def find_format(name: str) -> ModelFormat:
    """`name` is one that `model_format` gave."""
    found = _format_named(name)
    assert found
    return found


def model_format(content: Path | bytes) -> str:
    """By extension, else by the first bytes."""
    if isinstance(content, bytes):
        return _FLATBUFFER_IDENTIFIERS.get(content[4:8], "onnx")
    if content.suffix.lower() in C_SUFFIXES:
        return "tflite"
    if found := _format_named(content.suffix.lower().removeprefix(".")):
        return found.name
    if content.is_file():
        with content.open("rb") as file:
            start = file.read(8)
        if start[4:] in _FLATBUFFER_IDENTIFIERS or start.startswith(b"\x08"):  # ONNX opens with its IR version
            return model_format(start)
    listed = ", ".join(f".{name}" for name in (*_BUILT_IN, *entry_points.names_in(_GROUP)))
    raise FileError(f"{content}: not a model; expected a file ending in {listed}, or a C array.")


def read_graph(content: Path | bytes, *, label: str | None = None, signature: str | None = None) -> Graph:
    """`signature` chooses among a model's entry points, where it has any."""
    name = model_format(content)
    label = label or (str(content) if isinstance(content, Path) else f"the {name} model given as bytes")
    if isinstance(content, Path) and content.suffix.lower() in C_SUFFIXES:
        return replace(
            read_graph(read_c_array(content, label), label=label, signature=signature), data_files=(content,)
        )
    graph: Graph = import_module(find_format(name).module).read(content, label, signature)
    return graph
