"""An inspection as the report's rows."""

from collections.abc import Iterator

from tensorkind.checking.inspection.inspect import Inspection
from tensorkind.checking.inspection.origins import origin_of
from tensorkind.checking.judging.operators import explained_db
from tensorkind.checking.judging.status import Status
from tensorkind.checking.measuring.ranges import RangeUse
from tensorkind.checking.pairing.pairs import End, Pair
from tensorkind.checking.results import Layer, SideSummary, TensorRange
from tensorkind.checking.sides.protocol import Seen, Side
from tensorkind.checking.sketch import Sketch
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.compare import compare
from tensorkind.numerics.measures import decibels


def layers_of(inspection: Inspection) -> Iterator[Layer]:
    clipped = {
        u.pair.names: u.clipped / max(u.spread.count, 1) for u in inspection.ranges if u.name == u.pair.names[u.side]
    }
    for names, finding in inspection.findings.items():
        group, own, explanation = finding.group, finding.own, inspection.explanations[names]
        main = explanation.culprit or group.spans[group.shown].main
        origin = origin_of(group, explanation.culprit, inspection.structures, is_named=finding.status.is_named)
        yield Layer(
            op=main.type,
            reference=names[0],
            candidate=names[1],
            status=finding.status,
            max_abs_error=own.error.peak,
            snr_db=own.snr_db,
            explained_snr_db=explained_db(own, finding.rounding),
            accumulated_snr_db=inspection.accumulated_db[names],
            node=main.name,
            inner=main.outputs[0] if explanation.is_inner and main.outputs else None,
            operators=tuple(operator.type for operator in group.spans[1].operators),
            reference_operators=tuple(operator.type for operator in group.spans[0].operators),
            reads=tuple(read.candidate.name for read in group.reads),
            shape=own.shape,
            step=group.pair.coarser.step or None,
            clipped_share=clipped.get(names, 0.0),
            reference_float64_db=explanation.float64_db and explanation.float64_db[0],
            candidate_float64_db=explanation.float64_db and explanation.float64_db[1],
            module=origin.module if origin else None,
            source=origin.source if origin else None,
            causes=explanation.causes,
            example=explanation.example,
        )


def tensor_range(use: RangeUse, inspection: Inspection) -> TensorRange:
    return TensorRange(
        op=use.group.spans[use.group.shown].main.type if use.group else "input",
        reference=use.pair.reference.name if use.side else use.name,
        candidate=use.pair.candidate.name,
        is_part=use.name != use.pair.names[use.side],
        real=(float(use.spread.min), float(use.spread.max)),
        quantized=use.grid.limits,
        step=use.grid.step,
        clipped_share=use.clipped / max(use.spread.count, 1),
        snr_db=min(decibels(use.variation, use.clipping + use.rounding), use.parts_db),
        is_clipped=bool(use.clipped) and use.clipping > use.rounding,
        is_lost=use in inspection.ruined,
    )


def _moved(end: End, exposed: Array | Sketch, plain: Array) -> float:
    aligned = Pair(end, end).aligned(plain, exposed)
    return compare(*aligned).max_abs_error if aligned else 0.0


def side_summary(side: Side, inspection: Inspection | None, untouched: Seen) -> SideSummary:
    """How much of a model was seen, and how far looking at it moved its outputs."""
    graph, position = side.graph, side.position
    active = {op.index for op in graph.operators if any(name in graph.activations for name in op.outputs)}
    judged: set[int] = set()
    inner, paired, moved = set(graph.inner_tensors), 0, None
    if inspection:
        for finding in (each for each in inspection.findings.values() if each.status is not Status.UNJUDGED):
            judged.update(operator.index for operator in finding.group.spans[position].operators)
        inner = inner if graph.operators else set(graph.source.outputs)
        paired = len({pair.names[position] for pair in inspection.pairs} & inner)
        ends = [pair.ends[position] for pair in inspection.pairs if pair.names[position] in graph.source.outputs]
        moves = (
            _moved(end, runs[0][position][end.name], runs[1][position][end.name])
            for end in ends
            for runs in zip(inspection.seen, untouched, strict=False)
            if runs[0][position][end.name].shape == runs[1][position][end.name].shape
        )
        moved = max(moves, default=None)
    return SideSummary(graph.label, side.kernels, len(active), len(judged & active), len(inner), paired, moved)
