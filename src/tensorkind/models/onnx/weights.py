"""Every constant of an ONNX model, with the quantisation that its operators give it."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tensorkind.dtypes import Kind, format_shape
from tensorkind.errors import InputError
from tensorkind.files.buffers import Buffer
from tensorkind.files.formats.onnx_proto import external_range, schema, tensor_dtype
from tensorkind.files.formats.pb import as_text
from tensorkind.files.limits import check_bytes, checked_shape
from tensorkind.files.tensors import Contents, Hint, Scaling, Tensor
from tensorkind.files.values import ArrayValues
from tensorkind.models.onnx.parser import attribute_tensor, read_onnx_model, subgraphs_of
from tensorkind.models.onnx.quantization import Scaled, scaled_by_name, scaled_inputs

_WEIGHT_ATTRIBUTES = {
    getattr(schema.AttributeProto, kind) for kind in ("FLOATS", "TENSOR", "TENSORS", "SPARSE_TENSOR", "SPARSE_TENSORS")
}
_SPARSE = "it has sparse weights; only dense ones can be read"


class _Scope(NamedTuple):
    """A graph or a local function."""

    body: schema.GraphProto | schema.FunctionProto
    prefix: str
    visible: ChainMap[str, str]  # from a constant's name here to the one that it is listed under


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
    uses: dict[str, dict[Scaled, None]] = defaultdict(dict)
    functions = {(function.domain, function.name) for function in model.proto.functions}
    scopes = [_Scope(model.proto.graph, "", ChainMap())]
    scopes += (_Scope(each, f"{as_text(each.name)}/", ChainMap()) for each in model.proto.functions)
    scopes += (_Scope(info.algorithm, "training/", ChainMap()) for info in model.proto.training_info)
    numbers = Counter[str]()
    for body, prefix, visible in scopes:
        for name, proto in _constants(body, functions):
            listed = prefix + as_text(name)
            while listed in tensors:
                listed += f"@{numbers[prefix]}"
            tensors[listed], visible[name] = tensor_of(listed, proto), listed
        for use in (*scaled_by_name(body.node, visible), *(use for node in body.node for use in scaled_inputs(node))):
            if all(name in visible for name in filter(None, use[:3])) and use.scale:
                tensor, scale, zero_point = (visible[name] if name else "" for name in use[:3])
                uses[tensor][Scaled(tensor, scale, zero_point, use.axis, use.block)] = None
        numbers[prefix] += 1
        scopes += (_Scope(inner, prefix, visible.new_child()) for node in body.node for inner in subgraphs_of(node))
    scalings = {name: _scaling(list(found), tensors) for name, found in uses.items()}
    listing = [replace(t, scaling=scalings[name]) if name in scalings else t for name, t in tensors.items()]
    metadata = {as_text(entry.key): as_text(entry.value) for entry in model.proto.metadata_props}
    return Contents(listing, metadata, parts=model.data_files)


def _constants(
    body: schema.GraphProto | schema.FunctionProto, functions: Collection[tuple[str, str]]
) -> Iterator[tuple[str, schema.TensorProto]]:
    if isinstance(body, schema.FunctionProto):
        for default in body.attribute_proto:
            yield from _attribute_constants(default.name, default)
    elif body.sparse_initializer:
        raise InputError(_SPARSE)
    else:
        yield from ((proto.name, proto) for proto in body.initializer)
    for node in body.node:
        output = next(filter(None, node.output), node.name)
        # A local function may make a weight of any attribute, and the classical operators keep all theirs there.
        holds_weights = node.domain == "ai.onnx.ml" or (node.domain, node.op_type) in functions
        for attribute in node.attribute:
            if node.op_type == "Constant":
                yield from _attribute_constants(output, attribute)
            elif holds_weights or attribute.type in _WEIGHT_ATTRIBUTES:
                yield from _attribute_constants(f"{as_text(output)}.{as_text(attribute.name)}", attribute)


def _attribute_constants(name: str, attribute: schema.AttributeProto) -> Iterator[tuple[str, schema.TensorProto]]:
    if attribute.HasField("sparse_tensor") or attribute.sparse_tensors:
        raise InputError(_SPARSE)
    if (proto := attribute_tensor(attribute)) is not None:
        yield name, proto
    yield from ((f"{name}.{index}", proto) for index, proto in enumerate(attribute.tensors))


def _scaling(uses: Sequence[Scaled], tensors: dict[str, Tensor]) -> Scaling | None:
    """None where no operator gives the scales an axis, or two disagree: the tensor is then just its integers."""
    found = [_scaling_for(use, tensors) for use in uses if use.axis is not None or tensors[use.scale].size == 1]
    return found[0] if found and all(other.quantization() == found[0].quantization() for other in found[1:]) else None


def _scaling_for(use: Scaled, tensors: dict[str, Tensor]) -> Scaling:
    tensor, scale = tensors[use.tensor], tensors[use.scale]
    zero_point = tensors[use.zero_point] if use.zero_point else Tensor.of("", 0)
    layout = use.layout(tensor.shape, scale.shape)
    if layout is None or zero_point.size not in (1, scale.size):
        raise InputError(
            f"tensor {tensor.name!r}, {format_shape(tensor.shape)}, has scales of {format_shape(scale.shape)} and "
            f"zero points of {format_shape(zero_point.shape)}, which fit neither its channels nor its blocks"
        )
    zero_shape = layout.shape if zero_point.size == scale.size else ()
    scale, zero_point = (
        part if part.shape == shape else part.reinterpreted(part.dtype, shape)
        for part, shape in ((scale, layout.shape), (zero_point, zero_shape))
    )
    scaling = Scaling(scale, zero_point, layout.axis, layout.block)
    scaling.check(tensor.name, tensor.shape)
    return scaling
