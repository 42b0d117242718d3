"""Reads an ONNX model and leaves its large weights on disk.

Each large initializer becomes an external data reference into the model's own file. The graph is then small, so
variants of it are quick to build and to load, and the weights are mapped only when something reads them.
"""

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tensorkind.errors import FileError
from tensorkind.files.formats.onnx_proto import external_range, read_tensor, schema, set_external_range
from tensorkind.files.formats.protobuf import merge_around
from tensorkind.files.locate import inside

# Protobuf field numbers, from the model down to a weight's bytes.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9


@dataclass(frozen=True)
class OnnxModel:
    label: str
    proto: schema.ModelProto
    folder: Path | None  # what the locations in `proto` are relative to
    data_files: tuple[Path, ...]

    def values(self, tensor: schema.TensorProto) -> NDArray[Any]:
        return read_tensor(tensor, owner=self.label, folder=self.folder)


def read_onnx_model(source: Path | bytes, label: str | None = None) -> OnnxModel:
    label = label or (str(source) if isinstance(source, Path) else "the ONNX model")
    proto = schema.ModelProto()
    left_on_disk: list[tuple[schema.TensorProto, int, int]] = []
    try:
        if isinstance(source, bytes):
            proto.ParseFromString(source)
        elif source.stat().st_size:
            with source.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                left_on_disk = _parse_without_weights(data, proto)
    except (DecodeError, IndexError):
        raise FileError(f"{label}: not an ONNX model, or a truncated or damaged one.") from None
    if not proto.graph.output:
        raise FileError(f"{label}: not an ONNX model: it holds no graph with outputs.")

    external = [(tensor, *external_range(tensor, label)) for tensor in tensors_of(proto) if tensor.data_location]
    if isinstance(source, bytes):
        if external:
            raise FileError(f"{label} keeps weights in {external[0][1]!r}. Open the model by its path, not from bytes.")
        return OnnxModel(label, proto, None, ())
    files = {name: inside(source.parent, name, owner=label).resolve() for name in {entry[1] for entry in external}}
    own_file = source.resolve()
    ranges = [(tensor, files[location], offset, length) for tensor, location, offset, length in external]
    ranges += [(tensor, own_file, offset, length) for tensor, offset, length in left_on_disk]
    # Runtimes refuse links, of which a download cache is made, so locations name the files behind them.
    folder = Path(os.path.commonpath([path.parent for _, path, _, _ in ranges] or [own_file.parent]))
    for tensor, path, offset, length in ranges:
        set_external_range(tensor, path.relative_to(folder).as_posix(), offset, length)
    return OnnxModel(label, proto, folder, tuple(files.values()))


def subgraphs_of(node: schema.NodeProto) -> Iterator[schema.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def tensors_of(model: schema.ModelProto) -> Iterator[schema.TensorProto]:
    """Every tensor stored in the model, at any depth."""
    graphs = [model.graph]
    nodes = [node for function in model.functions for node in function.node]
    while graphs or nodes:
        if graphs:
            graph = graphs.pop()
            yield from graph.initializer
            yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
            nodes += graph.node
            continue
        node = nodes.pop()
        graphs += subgraphs_of(node)
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors


def _parse_without_weights(data: mmap.mmap, proto: schema.ModelProto) -> list[tuple[schema.TensorProto, int, int]]:
    """Fills `proto`, and returns each tensor whose bytes it passed over with their offset and length."""
    skipped = []
    for graph_start, graph_end in merge_around(data, 0, len(data), proto, _GRAPH):
        for start, end in merge_around(data, graph_start, graph_end, proto.graph, _INITIALIZER):
            tensor = proto.graph.initializer.add()
            skipped += [(tensor, low, high - low) for low, high in merge_around(data, start, end, tensor, _RAW_DATA)]
    return skipped
