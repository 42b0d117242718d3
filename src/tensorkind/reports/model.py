"""What `inspect` shows of a model: its interface, signatures, operators and types."""

import math
from collections import Counter
from collections.abc import Sequence

from rich.console import RenderableType
from rich.text import Text

from tensorkind.dtypes import TensorSpec
from tensorkind.models.graph import Graph
from tensorkind.reports.text import printable, shorten, table


def _operator_counts(graph: Graph) -> dict[str, int]:
    return dict(Counter(operator.type for operator in graph.operators).most_common())


def _weight_counts(graph: Graph) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for spec in (graph.specs[name] for name in graph.constants if name in graph.specs):
        counts[spec.dtype.name] += math.prod(spec.static_shape or ())
    return dict(counts.most_common())


def _tensor_counts(graph: Graph) -> dict[str, int]:
    """Of those whose type the file declares."""
    return dict(Counter(spec.dtype.name for spec in graph.specs.values()).most_common())


def _described(graph: Graph, spec: TensorSpec) -> dict[str, object]:
    scales = spec.quantization
    per_tensor = scales and scales.axis is None and {"scale": float(scales.scale), "zero_point": int(scales.zero_point)}
    return {
        "name": graph.public_names.get(spec.name, spec.name),
        "tensor": spec.name,
        "type": spec.container or spec.dtype.name,
        "shape": spec.shape,
        "description": spec.description,
        "required": spec.required,
        "quantization": scales and (per_tensor or {"axis": scales.axis, "block": scales.block}),
        "image": spec.image and vars(spec.image),
    }


def model_document(graph: Graph) -> dict[str, object]:
    return {
        "model": graph.label,
        "format": graph.source.format,
        "facts": {str(key): str(value) for key, value in graph.facts.items()},
        "metadata": {str(key): str(value) for key, value in graph.metadata.items()},
        "signatures": graph.signatures,
        "signature": graph.signature,
        "inputs": [_described(graph, spec) for spec in graph.inputs],
        "outputs": [_described(graph, spec) for spec in graph.outputs],
        "operators": _operator_counts(graph),
        "types": _tensor_counts(graph),
        "weights": _weight_counts(graph),
    }


def model_report(graph: Graph) -> list[RenderableType]:
    facts = table("", "")
    for key, value in graph.facts.items():
        if value:
            facts.add_row(key, shorten(str(value), 100))
    for row, (key, value) in enumerate(graph.metadata.items()):
        facts.add_row("" if row else "metadata", f"{shorten(str(key), 32)}: {shorten(str(value), 100)}")
    if graph.signatures:
        shown = (
            f"{key} (shown)" if key == graph.signature and len(graph.signatures) > 1 else key
            for key in graph.signatures
        )
        facts.add_row("signatures", printable(", ".join(shown)))
    contents = table("", "")
    for title, counts in (
        ("operators", _operator_counts(graph)),
        ("tensors", _tensor_counts(graph)),
        ("weights", _weight_counts(graph)),
    ):
        contents.add_row(title, printable(", ".join(f"{count:,} {name}" for name, count in counts.items())) or "none")
    return [
        Text(printable(graph.label), "bold"),
        facts,
        "",
        _interface(graph, (("input", graph.inputs), ("output", graph.outputs))),
        "",
        contents,
    ]


def _interface(graph: Graph, sides: Sequence[tuple[str, Sequence[TensorSpec]]]) -> RenderableType:
    rows = table("", "", "")
    for role, specs in sides:
        for spec in specs:
            image = f"{spec.image.channels or 'an'} image" if spec.image else None
            remarks = filter(
                None, (str(spec), None if spec.required else "optional", image, shorten(spec.description, 80))
            )
            rows.add_row(role, shorten(graph.public_names.get(spec.name, spec.name), 56), printable(", ".join(remarks)))
    return rows
