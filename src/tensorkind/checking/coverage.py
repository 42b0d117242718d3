"""How much of a model a check saw, and how far looking at it moved its outputs."""

from collections.abc import Sequence

from tensorkind.checking.inner.search import Inspection
from tensorkind.checking.results import SideSummary, Status
from tensorkind.checking.sides import Side, Values
from tensorkind.numerics.compare import compare


def summarize_side(
    side: Side, inspection: Inspection | None, untouched: Sequence[tuple[Values, Values]]
) -> SideSummary:
    graph, position = side.graph, side.position
    active = {op.index for op in graph.operators if any(n in graph.activations for n in op.outputs)}
    judged: set[int] = set()
    paired, moved = 0, None
    if inspection:
        for layer, group in zip(inspection.layers, inspection.groups, strict=True):
            judged.update(
                operator.index for operator in group.spans[position].operators if layer.status is not Status.UNJUDGED
            )
        paired = len({link.names[position] for link in inspection.links} & set(graph.inner_tensors))
        ends = [link.ends[position] for link in inspection.links if link.names[position] in graph.source.outputs]
        moved = max(
            (
                compare(
                    end.encoding.real(exposed[position][end.name]), end.encoding.real(plain[position][end.name])
                ).max_abs_error
                for end in ends
                for exposed, plain in zip(inspection.seen, untouched, strict=True)
                if exposed[position][end.name].shape == plain[position][end.name].shape
            ),
            default=None,
        )
    return SideSummary(
        graph.label, side.kernels, len(active), len(judged & active), len(graph.inner_tensors), paired, moved
    )
