"""Writes a TFLite model that takes some operators from another."""

import copy
import io
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkind.dtypes import SCALARS, TensorSpec
from tensorkind.models.graph import Graph, Seam
from tensorkind.models.splice import GUEST, HOST, Placed, crossing, splice_of
from tensorkind.models.tflite.editing import Editor
from tensorkind.models.tflite.parser import TfliteModel, items, schema, text
from tensorkind.models.tflite.quantization import scale_details

_PREFIX = "float/"
_FLOAT = SCALARS["float32"]


def spliced(
    graphs: tuple[Graph, Graph],
    models: tuple[TfliteModel, TfliteModel],
    indices: tuple[Mapping[str, int], Mapping[str, int]],
    seams: Sequence[Seam],
) -> bytes:
    """Each pair holds the guest's, then the host's."""
    splice = splice_of(*graphs, seams)
    own = [model.tree.subgraphs[graph.source.binding.subgraph] for graph, model in zip(graphs, models, strict=True)]
    editor = Editor(models[HOST], graphs[HOST].source.binding.subgraph)
    tree, subgraph = editor.tree, editor.subgraph
    subgraph.tensors, subgraph.operators = [], []
    shared = {indices[GUEST][name]: indices[HOST][other] for name, other in splice.shared.items()}
    numbers: dict[tuple[int, int], int] = {}

    def of_guest(tensor: Any) -> Any:
        tensor = copy.deepcopy(tensor)
        tensor.name, stored = (_PREFIX + text(tensor.name)).encode(), models[GUEST].buffer(tensor.buffer)
        tensor.buffer = editor.buffer(stored) if stored.size else 0
        return tensor

    def keep(side: int, index: int) -> int:
        if side == GUEST and index in shared:
            return keep(HOST, shared[index])
        if index >= 0 and (side, index) not in numbers:
            tensor = (of_guest if side == GUEST else copy.deepcopy)(own[side].tensors[index])
            numbers[side, index] = len(subgraph.tensors)
            subgraph.tensors.append(tensor)
            if details := scale_details(tensor):
                details.scales, details.zeroPoints = keep(side, details.scales), keep(side, details.zeroPoints)
        return numbers.get((side, index), index)

    def guest_node(node: Any) -> Any:
        """With the subgraphs that it calls."""
        node = copy.deepcopy(node)
        tree.operatorCodes.append(models[GUEST].tree.operatorCodes[node.opcodeIndex])
        node.opcodeIndex = len(tree.operatorCodes) - 1
        for options in filter(None, (node.builtinOptions, node.builtinOptions2)):
            for field in (field for field in vars(options) if "subgraph" in field.lower()):
                body = copy.copy(models[GUEST].tree.subgraphs[getattr(options, field)])
                body.tensors, body.operators = (
                    list(map(of_guest, body.tensors)),
                    list(map(guest_node, items(body.operators))),
                )
                setattr(options, field, len(tree.subgraphs))
                tree.subgraphs.append(body)
        return node

    subgraph.inputs, subgraph.outputs = (
        [keep(HOST, i) for i in items(ends)] for ends in (own[HOST].inputs, own[HOST].outputs)
    )
    for spec in (
        seam.specs[HOST] for seam in seams if seam.specs[HOST].dtype != graphs[HOST].specs[seam.specs[HOST].name].dtype
    ):
        widened = subgraph.tensors[keep(HOST, indices[HOST][spec.name])]
        widened.type, widened.quantization = spec.dtype.code("tflite"), None
    for step in splice.steps:
        if isinstance(step, Placed):
            node = (guest_node if step.side == GUEST else copy.copy)(own[step.side].operators[step.operator.index])
            for field in (
                field for field in ("inputs", "outputs", "intermediates") if getattr(node, field) is not None
            ):
                setattr(node, field, [keep(step.side, index) for index in items(getattr(node, field))])
            subgraph.operators.append(node)
        else:
            ends = [keep(side, indices[side][step.specs[side].name]) for side in (step.writer, 1 - step.writer)]
            _add_crossing(editor, step, *ends)
    tree.signatureDefs = copy.deepcopy(tree.signatureDefs)
    for entry in (entry for entry in items(tree.signatureDefs) if tree.subgraphs[entry.subgraphIndex] is subgraph):
        for end in (*items(entry.inputs), *items(entry.outputs)):
            end.tensorIndex = keep(HOST, end.tensorIndex)
    used = {tensor.buffer for each in tree.subgraphs for tensor in items(each.tensors)}
    used |= {entry.buffer for entry in items(tree.metadata)} | {*items(tree.metadataBuffer)}
    tree.buffers = [stored if index in used else schema.BufferT() for index, stored in enumerate(tree.buffers)]
    return _with_packed_files(models[HOST].serialize(tree), graphs[HOST].source.read())


def _add_crossing(editor: Editor, seam: Seam, tensor: int, target: int) -> None:
    read, written = crossing(seam)
    source, name = editor.subgraph.tensors[tensor], text(editor.subgraph.tensors[target].name)
    is_recoded = (read.dtype, read.quantization) != (written.dtype, written.quantization)
    held, shape = read, items(source.shape)

    def add(kind: str, result: TensorSpec, *operands: int) -> None:
        nonlocal tensor, held
        output = editor.tensor(f"{name}/{kind.lower()}", result.dtype, shape)
        editor.subgraph.tensors[output].quantization = source.quantization if result.quantization else None
        tensor, held = editor.operator(kind, [tensor, *operands], output), result

    if is_recoded and read.quantization:
        add("DEQUANTIZE", TensorSpec(_FLOAT))
    for change, operand in seam.layout_changes:
        shape = list(operand) if change == "reshape" else [shape[axis] for axis in operand]
        add(change.upper(), held, editor.constant(f"{name}/{change}_by", np.array(operand, np.int32)))
    if held.dtype != (wanted := _FLOAT if is_recoded and written.quantization else written.dtype):
        add("CAST", TensorSpec(wanted))
    if is_recoded and written.quantization:
        add("QUANTIZE", written)
    editor.subgraph.tensors.pop()
    editor.subgraph.operators[-1].outputs = [target]


def _with_packed_files(content: bytes, original: bytes) -> bytes:
    """Label lists and vocabularies follow a model as a zip archive."""
    if not zipfile.is_zipfile(io.BytesIO(original)):
        return content
    packed = io.BytesIO(content)
    with zipfile.ZipFile(io.BytesIO(original)) as files, zipfile.ZipFile(packed, "a") as archive:
        for entry in files.infolist():
            archive.writestr(entry, files.read(entry))
    return packed.getvalue()
