"""Writes an ONNX model that takes some operators from another."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from tensorkind.dtypes import SCALARS, DType, TensorSpec
from tensorkind.errors import FileError
from tensorkind.files.formats.onnx_proto import make_tensor, schema
from tensorkind.models.graph import Graph, Seam
from tensorkind.models.onnx.parser import OnnxModel, rename_reads, tensors_of
from tensorkind.models.splice import GUEST, HOST, Placed, crossing, splice_of

_PREFIX = "float/"
_MOST_BYTES = (1 << 31) - 1  # of one protobuf message
_FLOAT = SCALARS["float32"]


def in_opset(model: OnnxModel, opset: int) -> schema.ModelProto:
    """Quantisers raise a model's opset, and operators are written differently from one to the next."""
    from onnx import load_from_string, version_converter

    try:
        converted = version_converter.convert_version(load_from_string(model.proto.SerializeToString()), opset)
    except Exception as error:  # its errors share no base class
        raise FileError(f"{model.label} cannot be brought to opset {opset}, the candidate's: {error}") from None
    return schema.ModelProto.FromString(converted.SerializeToString())


def spliced(
    graphs: tuple[Graph, Graph],
    models: tuple[OnnxModel, OnnxModel],
    nodes: tuple[Sequence[schema.NodeProto], Sequence[schema.NodeProto]],
    seams: Sequence[Seam],
) -> bytes:
    """Each pair holds the guest's, then the host's."""
    splice, guest = splice_of(*graphs, seams), graphs[GUEST]
    renamed = {name: _PREFIX + name for name in (*guest.producers, *guest.specs)} | splice.shared
    mixed = schema.ModelProto()
    mixed.CopyFrom(models[HOST].proto)
    graph, reads = mixed.graph, [set[str](), set(graphs[HOST].source.outputs) | {s.name for s in graphs[HOST].inputs}]
    for field in ("node", "initializer", "sparse_initializer", "value_info"):
        graph.ClearField(field)
    domain = next((node.domain for node in nodes[HOST] if node.op_type == "QuantizeLinear"), "")
    for step in splice.steps:
        if not isinstance(step, Placed):
            _add_crossing(graph, step, renamed, domain)
            continue
        reads[step.side].update(step.operator.inputs)
        node = _held(
            schema.ModelProto(graph=schema.GraphProto(node=[nodes[step.side][step.operator.index]])), models[step.side]
        ).node[0]
        if step.side == GUEST:
            rename_reads(node, renamed)
            node.output[:] = [renamed.get(name, name) for name in node.output]
            node.name = node.name and _PREFIX + node.name
        graph.node.append(node)
    size = sum(
        each.weight_bytes(s.operator for s in splice.steps if isinstance(s, Placed) and s.side == side)
        for side, each in enumerate(graphs)
    )
    if size > _MOST_BYTES:
        raise FileError(
            f"The mixed model would take {size:,} bytes; the limit is {_MOST_BYTES:,}. Quantise again with keep_float."
        )
    for side, model in enumerate(models):
        kept = schema.GraphProto(
            initializer=[tensor for tensor in model.proto.graph.initializer if tensor.name in reads[side]],
            sparse_initializer=[
                each for each in model.proto.graph.sparse_initializer if each.values.name in reads[side]
            ],
        )
        kept = _held(schema.ModelProto(graph=kept), model)
        for tensor in (*kept.initializer, *(each.values for each in kept.sparse_initializer)) if side == GUEST else ():
            tensor.name = _PREFIX + tensor.name
        graph.MergeFrom(kept)
    types = {seam.specs[HOST].name: seam.specs[HOST].dtype for seam in seams if seam.writer == GUEST}
    for info in (info for info in graph.output if info.name in types and info.type.HasField("tensor_type")):
        info.type.tensor_type.elem_type = cast(int, types[info.name].code("onnx"))
    written = {name for node in graph.node for name in node.output}
    graph.value_info.extend(info for info in models[HOST].proto.graph.value_info if info.name in written - types.keys())
    if mixed.ir_version < 4:  # every initializer had to be an input then
        mixed.ir_version, inputs = (
            4,
            [info for info in graph.input if info.name in {s.name for s in graphs[HOST].inputs}],
        )
        graph.ClearField("input")
        graph.input.extend(inputs)
    domains = {entry.domain for entry in mixed.opset_import} | {"", "ai.onnx"}
    mixed.opset_import.extend(entry for entry in models[GUEST].proto.opset_import if entry.domain not in domains)
    return mixed.SerializeToString()


def _held(part: schema.ModelProto, model: OnnxModel) -> schema.GraphProto:
    """Its graph, with the weights that lay in files."""
    for tensor in tensors_of(part):
        if tensor.data_location:
            tensor.CopyFrom(make_tensor(model.values(tensor), tensor.name))
    return part.graph


def _add_crossing(graph: schema.GraphProto, seam: Seam, renamed: dict[str, str], domain: str) -> None:
    read, written = crossing(seam)
    names = renamed[seam.specs[GUEST].name], seam.specs[HOST].name
    tensor, target = names[seam.writer], names[1 - seam.writer]

    def constant(values: object, element: DType) -> str:
        graph.initializer.append(make_tensor(np.asarray(values, element.numpy), f"{target}/{len(graph.initializer)}"))
        return graph.initializer[-1].name

    def add(kind: str, *operands: str) -> schema.NodeProto:
        nonlocal tensor
        name = f"{target}/{kind}_{len(graph.node)}"
        node = graph.node.add(op_type=kind, name=name, input=[tensor, *operands], output=[name])
        node.domain, tensor = domain * kind.endswith("Linear"), name
        return node

    def scales(spec: TensorSpec) -> tuple[str, str]:
        assert spec.quantization
        return constant(spec.quantization.scale, _FLOAT), constant(spec.quantization.zero_point, spec.dtype)

    is_recoded = (read.dtype, read.quantization) != (written.dtype, written.quantization)
    if is_recoded and read.quantization:
        add("DequantizeLinear", *scales(read))
    for change, operand in seam.layout_changes:
        if change == "reshape":
            add("Reshape", constant(operand, SCALARS["int64"]))
        else:
            add("Transpose").attribute.add(name="perm", ints=operand, type=schema.AttributeProto.INTS)
    held, wanted = (_FLOAT if spec.quantization else spec.dtype for spec in (read, written))
    if held != wanted:
        add("Cast").attribute.add(name="to", i=wanted.code("onnx"), type=schema.AttributeProto.INT)
    if is_recoded and written.quantization:
        if seam.writer == GUEST:
            add("Sum")  # of one: ONNX Runtime quantises the weights of a layer that feeds a quantiser directly
        add("QuantizeLinear", *scales(written))
    graph.node[-1].output[0] = target
