"""A .ort file, described as the ONNX graph that it holds. It runs only as a whole."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tensorkind.errors import FileError
from tensorkind.files.formats.onnx_proto import schema, set_external_range
from tensorkind.models.flatbuffer import Data, Schema, Table, contents_of
from tensorkind.models.graph import Graph
from tensorkind.models.onnx.graph import graph_of
from tensorkind.models.onnx.parser import OnnxModel

_IDENTIFIER = b"ORTM"
_SCHEMA = Schema(
    {
        "Session": "version:text model:Model",
        "Model": "ir_version:q opsets:[Opset] producer:text producer_version:text - - - graph:Graph - metadata:[Entry]",
        "Opset": "domain:text version:q",
        "Entry": "key:text value:text",
        "Graph": "initializers:[Tensor] values:[Value] nodes:[Node] - - inputs:[text] outputs:[text] sparse:[Sparse]",
        "Tensor": "name:text - dims:longs type:i data:bytes strings:[bytes]",
        "Sparse": "values:Tensor",
        "Node": """name:text - domain:text - - type:text - - inputs:[text] outputs:[text] attributes:[Attribute] -
            implicit_inputs:[text]""",
        "Attribute": "name:text - type:i - integer:q",
        "Value": "name:text description:text type:Type",
        "Type": "denotation:text value_type:B value:TypeValue",
        "TensorType": "element:i shape:Shape",
        "SequenceType": "element:Type",
        "MapType": "key:i element:Type",
        "Shape": "dims:[Dimension]",
        "Dimension": "size:Size",
        "Size": "kind:b value:q name:text",
    },
    {"TypeValue": {1: "TensorType", 2: "SequenceType", 3: "MapType"}},
)
_TENSOR, _SEQUENCE, _MAP = 1, 2, 3
_FIXED_SIZE = 1


def read(content: Path | bytes, label: str, signature: str | None) -> Graph:
    data = contents_of(content)
    if data[4:8] != _IDENTIFIER:
        raise FileError(f"{label}: not an ORT model: its identifier is {data[4:8]!r}, expected {_IDENTIFIER!r}.")
    file = content.resolve() if isinstance(content, Path) else None
    try:
        root = _SCHEMA.decode(data, "Session")
        proto = _as_onnx(root["model"], data, file)
    except (LookupError, ValueError, RecursionError) as error:
        raise FileError(f"{label}: the ORT model is truncated or damaged ({error}).") from None
    graph = graph_of(OnnxModel(label, proto, file and file.parent, ()), content)
    facts = {**graph.facts, "format": f"ORT, version {root.get('version')}"}
    return replace(graph, source=replace(graph.source, format="ort"), facts=facts, can_rewrite=False)


def _as_onnx(model: Table, data: Data, file: Path | None) -> schema.ModelProto:
    """Enough of it to describe: operators keep only their integer attributes. Weights stay in `file`."""
    proto = schema.ModelProto(
        ir_version=model.get("ir_version"),
        opset_import=[schema.OperatorSetIdProto(**entry) for entry in model.get("opsets", ())],
        producer_name=model.get("producer"),
        producer_version=model.get("producer_version"),
        metadata_props=[schema.StringStringEntryProto(**entry) for entry in model.get("metadata", ())],
    )
    stored, graph = model["graph"], proto.graph
    values = {value["name"]: _value_info(value) for value in stored["values"] if value.get("name")}
    graph.value_info.extend(values.values())
    graph.input.extend(values[name] for name in stored.get("inputs", ()))
    graph.output.extend(values[name] for name in stored["outputs"])
    start = np.frombuffer(data, np.uint8).ctypes.data
    for tensor in stored.get("initializers", ()):
        added = graph.initializer.add(name=tensor["name"], dims=tensor.get("dims"), data_type=tensor.get("type"))
        added.string_data.extend(text.tobytes() for text in tensor.get("strings", ()))
        if "data" in tensor and file:
            set_external_range(added, file.name, tensor["data"].ctypes.data - start, tensor["data"].size)
        elif "data" in tensor:
            added.raw_data = tensor["data"].tobytes()
    for sparse in stored.get("sparse", ()):
        graph.sparse_initializer.add().values.name = sparse["values"]["name"]
    for node in stored.get("nodes", ()):
        integers = (each for each in node.get("attributes", ()) if each.get("type") == schema.AttributeProto.INT)
        graph.node.add(
            name=node.get("name"),
            domain=node.get("domain"),
            op_type=node["type"],
            input=[*node.get("inputs", ()), *node.get("implicit_inputs", ())],
            output=node.get("outputs"),
            attribute=[schema.AttributeProto(name=each["name"], i=each.get("integer")) for each in integers],
        )
    return proto


def _value_info(value: Table) -> schema.ValueInfoProto:
    info = schema.ValueInfoProto(name=value["name"], doc_string=value.get("description"))
    _fill_type(info.type, value.get("type", {}))
    return info


def _fill_type(proto: schema.TypeProto, stored: Table) -> None:
    proto.denotation = stored.get("denotation", "")
    kind, value = stored.get("value_type"), stored.get("value", {})
    if kind == _SEQUENCE:
        _fill_type(proto.sequence_type.elem_type, value["element"])
    elif kind == _MAP:
        proto.map_type.key_type = value["key"]
        _fill_type(proto.map_type.value_type, value["element"])
    elif kind == _TENSOR:
        proto.tensor_type.elem_type = value.get("element", 0)
        if "shape" in value:
            proto.tensor_type.shape.SetInParent()
        for size in (dim.get("size", {}) for dim in value.get("shape", {}).get("dims", ())):
            if size.get("kind") == _FIXED_SIZE:
                proto.tensor_type.shape.dim.add(dim_value=size.get("value", 0))
            else:
                proto.tensor_type.shape.dim.add(dim_param=size.get("name"))
