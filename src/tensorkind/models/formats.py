"""Chooses the reader for a model."""

from importlib import import_module
from pathlib import Path

from tensorkind.errors import FileError
from tensorkind.models.graph import Graph

# Each is also the name of a folder here, whose graph.py has a function `read`, and the format's file extension.
FORMATS = ("onnx", "ort", "tflite", "tosa")
_FLATBUFFER_IDENTIFIERS = {b"ORTM": "ort", b"TFL3": "tflite", b"TOSA": "tosa"}


def model_format(content: Path | bytes) -> str:
    """By extension, else by the first bytes."""
    if isinstance(content, bytes):
        return _FLATBUFFER_IDENTIFIERS.get(content[4:8], "onnx")
    if (extension := content.suffix.lower().removeprefix(".")) in FORMATS:
        return extension
    if content.is_file():
        with content.open("rb") as file:
            start = file.read(8)
        if start[4:] in _FLATBUFFER_IDENTIFIERS or start.startswith(b"\x08"):  # ONNX opens with its IR version
            return model_format(start)
    raise FileError(f"{content}: not a model; expected a file ending in {', '.join('.' + name for name in FORMATS)}.")


def read_graph(content: Path | bytes, *, label: str | None = None, signature: str | None = None) -> Graph:
    """`signature` chooses among a model's entry points, where it has any."""
    name = model_format(content)
    label = label or (str(content) if isinstance(content, Path) else f"the {name} model given as bytes")
    graph: Graph = import_module(f"tensorkind.models.{name}.graph").read(content, label, signature)
    return graph
