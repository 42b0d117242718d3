"""One look inside both models, on a few samples."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensorkind.checking.inspection.cancelling import without_false_pairs
from tensorkind.checking.inspection.causes import Explanation, explanations
from tensorkind.checking.inspection.declared import with_declared_differences
from tensorkind.checking.inspection.findings import Examiner, Finding
from tensorkind.checking.judging.operators import is_tolerated
from tensorkind.checking.judging.outputs import is_below_a_step, is_cut_down
from tensorkind.checking.judging.status import Status
from tensorkind.checking.measuring.cuts import Cuts, lead_of
from tensorkind.checking.measuring.ranges import RangeUse, loss_without, range_uses
from tensorkind.checking.pairing.groups import groups_of
from tensorkind.checking.pairing.likeness import likeness
from tensorkind.checking.pairing.pairs import Names, Pair
from tensorkind.checking.pairing.search import pair_tensors
from tensorkind.checking.pairing.structure import Structure, Structures
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides.protocol import REFERENCE, Sample, Seen, Sides, Values, both

_KEPT_BYTES = 1 << 23  # of inner tensors; those of later samples are computed again whenever they are needed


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
    seen: Seen  # for the first samples


def inspect(
    sides: Sides,
    inputs: Sequence[Pair],
    outputs: Sequence[Pair],
    samples: Sequence[Sample],
    tolerance: Tolerance,
    *,
    is_invented: bool,
    ranged: Collection[str],
) -> Inspection:
    """The first samples are those to pair tensors on. `ranged` names the inputs whose range the user gave."""
    lead, given = lead_of(sides), [*inputs, *outputs]
    with sides[lead].observer() as observe_lead:
        seen = _first_seen(sides, observe_lead, samples)
        structures = Structure(sides[0].graph, seen[0][0]), Structure(sides[1].graph, seen[0][1])
        cuts = Cuts(sides, structures)

        def leads() -> Iterator[tuple[Sample, Values]]:
            for place, sample in enumerate(samples):
                yield sample, seen[place][lead] if place < len(seen) else observe_lead(sample)

        pairs = pair_tensors(structures, seen, given, partial(_realigned, cuts, samples, seen))
        examiner = Examiner(cuts, seen, leads, tolerance)
        found = {each.group.pair.names: each for each in examiner.examine(groups_of(structures, pairs))}
        # A dump that uses a model's own name for a tensor means that tensor.
        by_name = [pair for pair in pairs if len(set(pair.names)) == 1 and not all(s.graph.operators for s in sides)]
        found, pairs = without_false_pairs(found, pairs, [*given, *by_name], structures, examiner)
        findings = {
            each.group.pair.names: replace(each, status=Status.CLOSE)
            if each.status is Status.FAULT and not each.chance and is_tolerated(each.own, tolerance)
            else each
            for each in with_declared_differences(_blamed_once(found.values()), structures)
        }
        explained = explanations(list(findings.values()), cuts, leads)

    ranges = range_uses(inputs, [finding.group for finding in findings.values()], structures, seen)
    ruined = [
        use
        for use in ranges
        if use.side == REFERENCE
        if is_below_a_step(use.width, use.grid.step, could_grow=is_invented and use.is_bounded)
        or (use.clipped and use.name in ranged)
        # The range of a model's final scores is known without any data.
        or (use.is_bounded and structures[0].is_output(use.name) and is_cut_down(use.clipping, use.variation))
    ]
    loss_db = loss_without(ruined, [pair.reference.name for pair in outputs], cuts, samples, seen)
    accumulated = {names: likeness(finding.group.pair, seen).snr_db for names, finding in findings.items()}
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


def _first_seen(sides: Sides, observe_lead: Callable[[Sample], Values], samples: Sequence[Sample]) -> Seen:
    lead, seen = lead_of(sides), []
    # Each loaded variant may hold a copy of the weights, so none is kept longer than it is needed.
    with sides[1 - lead].observer() as observe_follower:
        observers = (observe_follower, observe_lead) if lead else (observe_lead, observe_follower)
        for sample in samples:
            seen.append(both(partial(observers[0], sample), partial(observers[1], sample)))
            if len(seen) * sum(value.nbytes for value in seen[0][0].values()) > _KEPT_BYTES:
                break
    return seen


def _realigned(cuts: Cuts, samples: Sequence[Sample], seen: Seen, pairs: Sequence[Pair]) -> Seen:
    side, realigned = cuts.follower, []
    graph = cuts.structures[side].graph
    inner = [pair for pair in pairs if pair.names[side] in graph.consumers and cuts.can_feed(pair)]
    with cuts.load(side, (pair.names[side] for pair in inner), graph.observable) as run:
        for sample, values in zip(samples, seen, strict=False):
            fresh = sample.feeds[side] | run(cuts.feeds(inner, sample, values[cuts.lead])[side])
            realigned.append((values[0], fresh) if side else (fresh, values[1]))
    return realigned
