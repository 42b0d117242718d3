"""A TFLite model as TFLite Micro takes it."""

from dataclasses import replace
from typing import cast

from tensorkind.models.graph import Graph
from tensorkind.models.tflite.graph import TfliteGraph
from tensorkind.models.tflite.parser import items


def with_stored_shapes(graph: Graph) -> Graph:
    """It cannot resize a tensor, so a free size is whatever the file stores for it: as a rule, 1."""
    tflite = cast(TfliteGraph, graph)
    specs = {
        name: replace(spec, shape=tuple(items(tflite.subgraph.tensors[tflite.indices[name]].shape)))
        if spec.shape and spec.static_shape is None
        else spec
        for name, spec in graph.specs.items()
    }
    inputs, outputs = (tuple(specs[spec.name] for spec in side) for side in (graph.inputs, graph.outputs))
    return replace(graph, source=replace(graph.source, inputs=inputs), outputs=outputs, specs=specs)
