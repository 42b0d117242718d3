"""A model of which only the inputs and outputs are known."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tensorkind.dtypes import TensorSpec
from tensorkind.errors import FileError
from tensorkind.models.graph import Graph, Operator, Role, Source


class BareGraph(Graph):
    """Holds no constants, and cannot be rewritten."""

    def constant(self, name: str) -> NDArray[Any]:
        raise KeyError(name)

    def _build(
        self, operators: Sequence[Operator], inputs: Sequence[TensorSpec], outputs: Sequence[str], standalone: bool
    ) -> Source:
        raise NotImplementedError  # can_rewrite is off


def opaque_graph(
    label: str, format: str, content: Path | bytes, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> Graph:
    """One operator stands for all that it does. It runs only as a whole."""
    specs = {spec.name: spec for spec in (*inputs, *outputs)}
    if not outputs or "" in specs or len(specs) < len(inputs) + len(outputs):
        raise FileError(f"{label} needs an output, and a name of its own for each input and output.")
    reads, writes = (tuple(spec.name for spec in side) for side in (inputs, outputs))
    return BareGraph(
        source=Source(label, format, content, tuple(inputs), writes),
        outputs=tuple(outputs),
        operators=(Operator(0, "opaque", "", Role.OTHER, reads, writes),),
        specs=specs,
        constants=(),
        can_rewrite=False,
    )
