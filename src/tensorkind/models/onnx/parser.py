"""Reads an ONNX model and leaves its large weights on disk.

Each large initializer becomes an external data reference into the model's own file. The graph is then small, so
variants of it are quick to build and to load, and the weights are mapped only when something reads them.
"""

import mmap
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tensorkind.dtypes import dtype
from tensorkind.errors import FileError
from tensorkind.files.formats.onnx_proto import external_range, make_tensor, read_tensor, schema, set_external_range
from tensorkind.files.formats.protobuf import field_of, merge_around
from tensorkind.files.locate import inside
from tensorkind.numerics.pack import pack

# Protobuf field numbers, from the model down to a weight's bytes.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_ATTRIBUTE_FIELDS: dict[int, tuple[str, type]] = {
    schema.AttributeProto.FLOAT: ("f", np.float32),
    schema.AttributeProto.FLOATS: ("floats", np.float32),
    schema.AttributeProto.INT: ("i", np.int64),
    schema.AttributeProto.INTS: ("ints", np.int64),
    schema.AttributeProto.STRING: ("s", object),
    schema.AttributeProto.STRINGS: ("strings", object),
}


@dataclass(frozen=True)
class OnnxModel:
    label: str
    proto: schema.ModelProto
    folder: Path | None  # what the locations in `proto`, all checked as it was read, are relative to
    data_files: tuple[Path, ...]

    def values(self, tensor: schema.TensorProto) -> NDArray[Any]:
        return read_tensor(tensor, owner=self.label, find=self.folder.joinpath if self.folder else None)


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
    except DecodeError, IndexError:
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


def with_initializers(model: schema.ModelProto, weights: Mapping[str, NDArray[Any]]) -> bytes:
    """The model's bytes, with these added. Protobuf would copy each of them four times."""
    parts: list[bytes | memoryview] = [model.SerializeToString()]
    for name, values in weights.items():
        code = cast(int, dtype(values.dtype).code("onnx"))
        head = schema.TensorProto(name=name, data_type=code, dims=values.shape).SerializeToString()
        parts += field_of(_GRAPH, field_of(_INITIALIZER, [head, *field_of(_RAW_DATA, [pack(values).data])]))
    return b"".join(parts)


def float_attribute(node: schema.NodeProto, name: str, default: float) -> float:
    return next((attribute.f for attribute in node.attribute if attribute.name == name), default)


def int_attribute(node: schema.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def attribute_tensor(attribute: schema.AttributeProto) -> schema.TensorProto | None:
    """Its numbers, strings or dense tensor; None for anything else, and for a reference to a function's attribute."""
    if attribute.HasField("t"):
        return attribute.t
    if attribute.ref_attr_name or attribute.type not in _ATTRIBUTE_FIELDS:
        return None
    field, element = _ATTRIBUTE_FIELDS[attribute.type]
    value = getattr(attribute, field)
    return make_tensor(np.array(value if isinstance(value, bytes | int | float) else list(value), element))


def subgraphs_of(node: schema.NodeProto) -> Iterator[schema.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def rename_reads(node: schema.NodeProto, renamed: Mapping[str, str]) -> None:
    for position, name in enumerate(node.input):
        if name in renamed:
            node.input[position] = renamed[name]
    for body in subgraphs_of(node):
        shadowed = {item.name for item in body.input} & renamed.keys()
        visible = {old: new for old, new in renamed.items() if old not in shadowed} if shadowed else renamed
        for inner in body.node:
            rename_reads(inner, visible)


def opset_of(model: schema.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def tensors_of(model: schema.ModelProto) -> Iterator[schema.TensorProto]:
    """Every tensor stored in the model, at any depth."""
    graphs = [model.graph, *(info.algorithm for info in model.training_info)]
    attributes = [each for function in model.functions for each in function.attribute_proto]
    attributes += (each for function in model.functions for node in function.node for each in node.attribute)
    while graphs or attributes:
        if graphs:
            graph = graphs.pop()
            yield from graph.initializer
            sparse = list(graph.sparse_initializer)
            attributes += (each for node in graph.node for each in node.attribute)
        else:
            attribute = attributes.pop()
            if attribute.type in _ATTRIBUTE_FIELDS:
                continue
            graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            sparse = [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else [*attribute.sparse_tensors]
        yield from (part for each in sparse for part in (each.values, each.indices))


def _parse_without_weights(data: mmap.mmap, proto: schema.ModelProto) -> list[tuple[schema.TensorProto, int, int]]:
    """Fills `proto`, and returns each tensor whose bytes it passed over with their offset and length."""
    skipped = []
    for graph_start, graph_end in merge_around(data, 0, len(data), proto, _GRAPH):
        for start, end in merge_around(data, graph_start, graph_end, proto.graph, _INITIALIZER):
            tensor = proto.graph.initializer.add()
            skipped += [(tensor, low, high - low) for low, high in merge_around(data, start, end, tensor, _RAW_DATA)]
    return skipped
