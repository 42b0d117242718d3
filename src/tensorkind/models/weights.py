"""The constants of a model, as its graph lists them, with their quantisation."""

from functools import partial
from pathlib import Path

from tensorkind.files.limits import checked_shape
from tensorkind.files.tensors import Contents, Hint, Scaling, Tensor
from tensorkind.files.values import ArrayValues
from tensorkind.models.formats import read_graph
from tensorkind.models.graph import Graph


def read(path: Path, hint: Hint) -> Contents:
    whole, tensors = read_graph(path), dict[str, Tensor]()
    graphs = [whole, *(read_graph(path, signature=key) for key in whole.signatures[1:])]
    for number, graph in enumerate([*graphs, *(body for g in graphs for op in g.operators for body in g.bodies(op))]):
        for name in graph.constants:
            spec, listed = graph.specs[name], f"{name}@{number}" if name in tensors else name
            shape, scaling = checked_shape(spec.static_shape or (), name), None
            if spec.quantization:
                (scaling := Scaling.of(spec.quantization)).check(name, shape)
            tensors[listed] = Tensor(listed, spec.dtype, shape, partial(_open, graph, name), "", scaling)
    return Contents(list(tensors.values()), parts=whole.data_files)


def _open(graph: Graph, name: str) -> ArrayValues:
    return ArrayValues(graph.specs[name].dtype, graph.constant(name))
