"""One look inside both models, on a few samples."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorkind.checking.inspection.cancelling import without_false_pairs
from tensorkind.checking.inspection.causes import Explanation, explanations
from tensorkind.checking.inspection.declared import with_declared_differences
from tensorkind.checking.inspection.edges import with_edge_cases
from tensorkind.checking.inspection.findings import Examiner, Finding
from tensorkind.checking.inspection.fusions import fused_faults
from tensorkind.checking.judging.operators import is_tolerated
from tensorkind.checking.judging.outputs import is_below_a_step, is_cut_down
from tensorkind.checking.judging.status import Status
from tensorkind.checking.measuring.cuts import Cuts
from tensorkind.checking.measuring.ranges import RangeUse, loss_without, range_uses
from tensorkind.checking.pairing.groups import groups_of
from tensorkind.checking.pairing.likeness import likeness
from tensorkind.checking.pairing.pairs import Names, Pair
from tensorkind.checking.pairing.refitting import carried_over
from tensorkind.checking.pairing.search import pair_tensors
from tensorkind.checking.pairing.structure import Structures
from tensorkind.checking.request import Stages
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides.protocol import REFERENCE, Sample, Seen, Sides
from tensorkind.checking.sketch import Glimpses, Sketch
from tensorkind.checking.windows.survey import Survey


@dataclass(frozen=True)
class Inspection:
    structures: Structures
    pairs: Sequence[Pair]
    findings: Mapping[Names, Finding]  # in execution order
    explanations: Mapping[Names, Explanation]
    accumulated_db: Mapping[Names, float]
    ranges: Sequence[RangeUse]
    ruined: Sequence[RangeUse]  # those that lie below a step, or are clipped within a range that is known
    loss_db: Mapping[str, float]  # what is left of each of the reference's outputs if only those are lost
    seen: Glimpses  # for the first samples


def inspect(
    sides: Sides,
    inputs: Sequence[Pair],
    outputs: Sequence[Pair],
    samples: Sequence[Sample],
    untouched: Seen,
    tolerance: Tolerance,
    *,
    is_invented: bool,
    ranged: Collection[str],
    earlier: Inspection | None,
    progress: Stages,
) -> Inspection:
    """The first samples are those to pair tensors on, and `untouched` holds their plain outputs.

    `ranged` names the inputs whose range the user gave.
    """
    given = [*inputs, *outputs]
    cuts = Cuts(Survey(sides, samples, progress("Exposing tensors")))
    structures, seen, examiner = cuts.structures, cuts.survey.seen, Examiner(cuts, tolerance)
    known = earlier and carried_over(earlier.pairs, earlier.structures, structures, given)
    pairs = known or pair_tensors(structures, seen, given, cuts.realigned)
    groups, found, advance = groups_of(structures, pairs), {}, progress("Judging operators")
    for finding in examiner.examine(groups, pairs):
        found[finding.group.pair.names] = finding
        advance(len(found), len(groups))
    # A dump that uses a model's own name for a tensor means that tensor.
    by_name = [pair for pair in pairs if len(set(pair.names)) == 1 and not all(s.graph.operators for s in sides)]
    found, pairs = without_false_pairs(found, pairs, [*given, *by_name], structures, examiner)
    findings = {
        each.group.pair.names: replace(each, status=Status.CLOSE)
        if each.status is Status.FAULT and not each.chance and is_tolerated(each.own, tolerance)
        else each
        for each in with_declared_differences(_blamed_once(found.values()), structures)
    }
    accumulated = {names: _accumulated_db(finding, seen) for names, finding in findings.items()}
    findings = with_edge_cases(findings, is_invented=is_invented)
    for fault in list(fused_faults(findings, accumulated, outputs, untouched[: len(seen)], cuts)):
        findings[fault.group.pair.names] = (
            replace(fault, status=Status.CLOSE)
            if is_tolerated(fault.own, tolerance) and not tolerance.is_elementwise
            else fault
        )
    explained = explanations(list(findings.values()), pairs, cuts)
    cleared = (names for names, explanation in explained.items() if explanation.is_references)
    findings |= {names: replace(findings[names], status=Status.CLOSE, is_excused=True) for names in cleared}

    ranges = range_uses(inputs, [finding.group for finding in findings.values()], cuts)
    ruined = [
        use
        for use in ranges
        if use.side == REFERENCE
        if is_below_a_step(use.width, use.grid.step, could_grow=is_invented and use.is_bounded)
        or (use.clipped and use.name in ranged)
        # The range of a model's final scores is known without any data.
        or (use.is_bounded and structures[0].is_output(use.name) and is_cut_down(use.clipping, use.variation))
    ]
    loss_db = loss_without(ruined, [pair.reference.name for pair in outputs], cuts)
    return Inspection(structures, pairs, findings, explained, accumulated, ranges, ruined, loss_db, seen)


def _blamed_once(findings: Collection[Finding]) -> list[Finding]:
    """An operator with several results is a group for each. Only the worst of them stays named."""
    worst: dict[object, Finding] = {}
    for finding in sorted(findings, key=lambda each: (-each.status.rank, each.own.snr_db)):
        worst.setdefault(finding.group.operators, finding)
    return [
        replace(each, status=Status.UNJUDGED)
        if each.status.is_named and worst[each.group.operators] is not each
        else each
        for each in findings
    ]


def _accumulated_db(finding: Finding, seen: Glimpses) -> float:
    """Equal sketches do not make equal tensors."""
    pair = finding.group.pair
    found = likeness(pair, seen).snr_db
    is_sketched = any(isinstance(side[name], Sketch) for side, name in zip(seen[0], pair.names, strict=True))
    return finding.own.snr_db if is_sketched and found == math.inf else found
