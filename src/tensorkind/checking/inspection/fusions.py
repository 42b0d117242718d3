"""Finds errors that exist only in the whole model, where an optimiser has fused operators or chosen another kernel."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from tensorkind.checking.encoding import Encoding
from tensorkind.checking.inspection.findings import Finding
from tensorkind.checking.judging.operators import has_moved, is_fused_fault, is_hidden_by_cutting, is_hidden_by_exposing
from tensorkind.checking.judging.status import Status
from tensorkind.checking.masks import without_masks
from tensorkind.checking.measuring.cuts import Cuts
from tensorkind.checking.measuring.figures import Energy
from tensorkind.checking.pairing.likeness import likeness
from tensorkind.checking.pairing.pairs import End, Names, Pair
from tensorkind.checking.pairing.structure import INCIDENTAL
from tensorkind.checking.sides.protocol import CANDIDATE, REFERENCE, Seen
from tensorkind.checking.sketch import Sketch
from tensorkind.models.graph import PRODUCTS, Graph, Operator
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.compare import Comparison, compare

Findings = Mapping[Names, Finding]
_MOST_VERIFIED = 3  # each takes a pass through the model, and the first shows what is wrong
_LONGEST_FUSION = 16  # operators; a whole attention block is fewer, once its layout changes are left out


def first_bad(graph: Graph, last: str, among: Sequence[str], is_bad: Callable[[str], bool]) -> str:
    """By bisection, a bad tensor behind which all are good. `last` is bad, and `among` is in execution order."""

    def behind(name: str) -> set[str]:
        return {read for operator in graph.upstream([name])[0] for read in operator.inputs}

    suspects = behind(last)
    while left := [name for name in among if name in suspects]:
        middle = left[len(left) // 2]
        if is_bad(middle):
            last, suspects = middle, suspects & behind(middle)
        else:
            suspects -= {middle, *behind(middle)}
    return last


def fused_faults(
    findings: Findings, accumulated: Mapping[Names, float], outputs: Sequence[Pair], untouched: Seen, cuts: Cuts
) -> Iterator[Finding]:
    """`untouched` holds the plain outputs for the first samples."""
    if any(finding.status is Status.FAULT for finding in findings.values()):
        return
    for pair in (pair for pair in outputs if pair.names in findings and untouched):
        if is_hidden_by_exposing(likeness(pair, untouched).snr_db, accumulated[pair.names]):
            seen = cuts.survey.seen[0]
            moves = {s: _moved(pair.ends[s], untouched[0][s][pair.names[s]], seen[s][pair.names[s]]) for s in (1, 0)}
            side = min(moves, key=lambda side: _snr_db(moves[side]))
            if cuts.sides[side].cut and (found := _by_exposing(side, pair, findings, accumulated, cuts)):
                yield found
                return
    yield from _by_cutting(findings, accumulated, cuts)


def _moved(end: End, whole: Array, apart: Array | Sketch) -> Comparison | None:
    """None if even the shapes differ."""
    aligned = Pair(end, end).aligned(apart, whole)
    return aligned and compare(*without_masks(*aligned), rtol=0, atol=0)


def _snr_db(moved: Comparison | None) -> float:
    return -math.inf if moved is None or moved.nan_mismatches or moved.inf_mismatches else moved.snr_db


def _by_exposing(
    side: int, output: Pair, findings: Findings, accumulated: Mapping[Names, float], cuts: Cuts
) -> Finding | None:
    """Exposing one tensor undoes only the fusion that it lies in, so the error shows from the end of that one on."""
    structure, survey = cuts.structures[side], cuts.survey
    graph, by_name = structure.graph, {names[side]: finding for names, finding in findings.items()}

    @cache
    def moved(name: str, also: str | None = None) -> Comparison | None:
        with cuts.load(side, (), list(dict.fromkeys(filter(None, (name, also, *graph.source.outputs))))) as run:
            whole = run(survey.samples[0].feeds[side])[name]
        return _moved(structure.end(name), whole, survey.seen[0][side][name])

    def is_bad(name: str, also: str | None = None) -> bool:
        return has_moved(_snr_db(moved(name, also)), accumulated[by_name[name].group.pair.names])

    if not is_bad(output.names[side]):
        return None
    last = first_bad(graph, output.names[side], list(by_name), is_bad)
    finding = by_name[last]
    fused = [graph.producers[last]]
    for operator in fused:
        inner = (name for name in operator.inputs if name in graph.activations and name in graph.producers)
        for name in (name for name in inner if graph.producers[name] not in fused and len(fused) < _LONGEST_FUSION):
            if name not in structure.observed or not is_bad(last, name):
                fused.append(graph.producers[name])
    read = [r.names[side] for r in finding.group.reads if r.names[side] in by_name]
    before = min((_snr_db(moved(name)) for name in read), default=math.inf)
    # A fused kernel may leave out a rounding on the way, which moves its result by up to half of that step.
    specs = (graph.specs.get(name) for operator in fused for name in operator.outputs)
    step = max((Encoding.of(spec).step for spec in specs if spec), default=0)
    if (found := moved(last)) is not None and found.error_energy < found.count * (step / 2) ** 2:
        return None
    return _as_fault(finding, side, found, before, sorted(fused, key=lambda operator: operator.index))


def _by_cutting(findings: Findings, accumulated: Mapping[Names, float], cuts: Cuts) -> Iterator[Finding]:
    """A product that adds far more error in the model than alone is run alone on what it read in the model."""

    def given_db(finding: Finding) -> float:
        reads = finding.group.reads
        inherited = (accumulated.get(r.names) or likeness(r, cuts.survey.seen).snr_db for r in reads)
        return min([finding.own.snr_db, *inherited])

    suspects = [
        finding
        for names, finding in findings.items()
        if finding.status.is_healthy and finding.group.has(*PRODUCTS)
        if is_hidden_by_cutting(accumulated[names], finding.own.snr_db)
        and is_hidden_by_cutting(accumulated[names], given_db(finding))
    ]
    for finding in suspects[:_MOST_VERIFIED]:
        for side in (side for side in (CANDIDATE, REFERENCE) if cuts.sides[side].cut):
            span, end = finding.group.spans[side], finding.group.pair.ends[side]
            ((values,),) = cuts.survey.whole(side, [{*span.reads, end.name}], 1)
            with cuts.load(side, span.reads, [end.name]) as run:
                fed = cuts.survey.samples[0].feeds[side] | {name: values[name] for name in span.reads}
                alone = run(fed)[end.name]
            if fault := _as_fault(finding, side, _moved(end, values[end.name], alone), math.inf, span.operators):
                yield fault
                break


def _as_fault(
    finding: Finding, side: int, moved: Comparison | None, before_db: float, operators: Sequence[Operator]
) -> Finding | None:
    if not is_fused_fault(_snr_db(moved), before_db, finding.own, finding.rounding):
        return None
    own = replace(finding.own, shape_conflict=True)
    if moved is not None:
        own = replace(
            finding.own,
            signal=Energy(moved.signal_energy, finding.own.signal.peak),
            error=Energy(moved.error_energy, moved.max_abs_error),
            residual=Energy(moved.error_energy, moved.max_abs_error),
            values=moved.count,
            nonfinite=moved.nan_mismatches + moved.inf_mismatches,
        )
    types = [operator.type for operator in operators if operator.role not in INCIDENTAL] or [operators[0].type]
    whose = f"the {('reference', 'candidate')[side]}'s runtime"
    text = (
        f"{whose} fuses {' + '.join(types)} wrongly: apart, they are right"
        if len(types) > 1
        else f"{whose} gets it wrong in the whole model, though it is right alone"
    )
    return replace(finding, status=Status.FAULT, own=own, remark=("fused", text), is_fused=True)
