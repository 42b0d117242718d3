"""The initializers and constants of an ONNX model, with the quantisation that its operators give them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from tensorkind.dtypes import Kind
from tensorkind.errors import InputError
from tensorkind.files.buffers import Buffer
from tensorkind.files.formats.onnx_proto import external_range, schema, tensor_dtype
from tensorkind.files.formats.pb import as_text
from tensorkind.files.limits import check_bytes, checked_shape
from tensorkind.files.tensors import Contents, Hint, Scaling, Tensor
from tensorkind.files.values import ArrayValues
from tensorkind.models.onnx.parser import read_onnx_model, subgraphs_of

# For each operator: the inputs that are followed by their scale and zero point, and the axis of several scales.
_QUANTIZED_INPUTS = {
    "DequantizeLinear": {0: 1},
    "QLinearConv": {3: 0},
    "QLinearMatMul": {0: -2, 3: -1},
    "QLinearAdd": {0: 0, 3: 0},
    "QLinearMul": {0: 0, 3: 0},
}


def read(path: Path, hint: Hint) -> Contents:
    model = read_onnx_model(path)
    mapped = cache(Buffer.of_path)

    def tensor_of(name: str, proto: schema.TensorProto) -> Tensor:
        dtype, shape = tensor_dtype(proto, path), checked_shape(list(proto.dims), name)
        if not (proto.data_location and model.folder) or dtype.kind is Kind.STRING:
            return Tensor(name, dtype, shape, lambda: ArrayValues(dtype, model.values(proto)))
        location, offset, length = external_range(proto, path)
        if length is not None:
            check_bytes(name, dtype, shape, length)
        return Tensor.at(name, dtype, shape, mapped(model.folder / location), offset)

    tensors: dict[str, Tensor] = {}
    nodes: list[schema.NodeProto] = []
    graphs = [model.proto.graph]
    for number, graph in enumerate(graphs):
        if graph.sparse_initializer:
            raise InputError("it has sparse weights; only dense ones can be read")
        for name, proto in _constants(graph):
            name = f"{name}@{number}" if name in tensors else name
            tensors[name] = tensor_of(name, proto)
        nodes += graph.node
        graphs += (subgraph for node in graph.node for subgraph in subgraphs_of(node))
    for name, scale, zero_point, axis, block in _parameters(nodes, tensors):
        if name in tensors and scale in tensors and (not zero_point or zero_point in tensors):
            tensors[name] = _scaled(tensors[name], tensors[scale], tensors.get(zero_point), axis, block)
    metadata = {as_text(entry.key): as_text(entry.value) for entry in model.proto.metadata_props}
    return Contents(list(tensors.values()), metadata, parts=model.data_files)


def _constants(graph: schema.GraphProto) -> Iterator[tuple[str, schema.TensorProto]]:
    yield from ((as_text(proto.name), proto) for proto in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and node.output:
            yield from ((as_text(node.output[0]), value.t) for value in node.attribute if value.HasField("t"))


def _parameters(nodes: list[schema.NodeProto], tensors: dict[str, Tensor]) -> Iterator[tuple[str, str, str, int, int]]:
    # ONNX Runtime's dynamic quantiser applies a weight's scale far from the weight, but names them alike.
    for name in list(tensors):
        if (stem := name.removesuffix("_quantized")) != name and f"{stem}_zero_point" in tensors:
            yield name, f"{stem}_scale", f"{stem}_zero_point", -1 if len(tensors[name].shape) == 2 else 0, 0
    for node in nodes:
        for position, axis in _QUANTIZED_INPUTS.get(node.op_type, {}).items():
            name, scale, zero_point = [*node.input[position : position + 3], "", "", ""][:3]
            options = {attribute.name: attribute.i for attribute in node.attribute}
            yield name, scale, zero_point, options.get("axis", axis), options.get("block_size", 0)


def _scaled(tensor: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block: int) -> Tensor:
    scale, zero_point = (
        part.reinterpreted(part.dtype, ()) if part.size == 1 and not block else part
        for part in (replace(scale, scaling=None), replace(zero_point or Tensor.of("", 0), scaling=None))
    )
    along = axis % len(tensor.shape) if scale.shape and tensor.shape else None
    scaling = Scaling(scale, zero_point, along, block or None)
    try:
        scaling.check(tensor.name, tensor.shape)
    except InputError:
        return tensor  # the parameters stay readable as tensors of their own
    return replace(tensor, scaling=scaling)
