"""Replaces each composite operator by the operators that define it."""

import copy
from dataclasses import replace
from typing import Any

from tensorkind.errors import FileError
from tensorkind.models.tflite.parser import TfliteModel, items, schema, text
from tensorkind.models.tflite.quantization import scale_details

_DEEPEST = 32  # a damaged model may define a composite by itself


def _definition(node: Any) -> int | None:
    options = node.builtinOptions2
    return options.decompositionSubgraphIndex if isinstance(options, schema.StableHLOCompositeOptionsT) else None


def inline_composites(model: TfliteModel, place: int) -> TfliteModel:
    """The model with none left in one of its subgraphs, whose own tensors keep their numbers and names."""
    subgraph = model.tree.subgraphs[place]
    if all(_definition(node) is None for node in items(subgraph.operators)):
        return model
    tensors = [copy.copy(tensor) for tensor in subgraph.tensors]
    for tensor, name in zip(tensors, model.names(subgraph), strict=True):
        tensor.name = name.encode()

    def expanded(node: Any, depth: int) -> list[Any]:
        if (defined_in := _definition(node)) is None:
            return [node]
        if depth > _DEEPEST:
            raise FileError(f"{model.label}: its composite operators are nested more than {_DEEPEST} deep.")
        body = model.tree.subgraphs[defined_in]
        ends = [*items(body.inputs), *items(body.outputs)]
        if len(set(ends)) < len(ends):  # it passes a tensor through, which no operator would write
            return [node]
        numbers = dict(zip(ends, [*items(node.inputs), *items(node.outputs)], strict=True)) | {-1: -1}
        prefix, first = text(tensors[node.outputs[0]].name), len(tensors)
        for index, name in enumerate(model.names(body)):
            if index not in numbers:
                numbers[index] = len(tensors)
                tensors.append(copy.deepcopy(body.tensors[index]))
                tensors[-1].name = f"{prefix}/{name}".encode()
        for details in filter(None, map(scale_details, tensors[first:])):
            details.scales, details.zeroPoints = numbers[details.scales], numbers[details.zeroPoints]
        inner = [copy.copy(each) for each in items(body.operators)]
        for each in inner:
            for side in ("inputs", "outputs", "intermediates"):
                if getattr(each, side) is not None:
                    setattr(each, side, [numbers[index] for index in items(getattr(each, side))])
        return [deeper for each in inner for deeper in expanded(each, depth + 1)]

    tree, flat = copy.copy(model.tree), copy.copy(subgraph)
    flat.operators, flat.tensors = [each for node in subgraph.operators for each in expanded(node, 0)], tensors
    tree.subgraphs = [flat if index == place else other for index, other in enumerate(tree.subgraphs)]
    return replace(model, tree=tree)
