"""What a plug-in builds on, to add a runtime or a model format."""

from tensorkind.errors import FileError, InputError, ModelError
from tensorkind.models.formats import ModelFormat, read_graph
from tensorkind.models.graph import Graph, Operator, Role, Source
from tensorkind.models.opaque import opaque_graph
from tensorkind.runtimes.protocol import Options, Runtime

__all__ = [
    "FileError",
    "Graph",
    "InputError",
    "ModelError",
    "ModelFormat",
    "Operator",
    "Options",
    "Role",
    "Runtime",
    "Source",
    "opaque_graph",
    "read_graph",
]
