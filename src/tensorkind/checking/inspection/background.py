"""What an inspection says about the operators behind one output."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorkind.checking.inspection.findings import Finding
from tensorkind.checking.inspection.inspect import Inspection
from tensorkind.checking.judging.outputs import Background
from tensorkind.checking.judging.status import Status
from tensorkind.checking.judging.thresholds import RANGES_SHARE
from tensorkind.checking.measuring.output_loss import error_in
from tensorkind.checking.measuring.ranges import RangeUse
from tensorkind.checking.pairing.likeness import likeness
from tensorkind.checking.pairing.pairs import Names, Pair
from tensorkind.checking.sides.protocol import Seen
from tensorkind.dtypes import Kind
from tensorkind.models.graph import PRODUCTS, Role


def ancestors(pair: Pair, inspection: Inspection) -> dict[Names, Finding]:
    found, pending = {}, [pair.names]
    while pending:
        if (names := pending.pop()) in inspection.findings and names not in found:
            found[names] = inspection.findings[names]
            pending += (read.names for read in found[names].group.reads)
    return found


def ranges_behind(pair: Pair, uses: Sequence[RangeUse], inspection: Inspection) -> list[RangeUse]:
    behind = ancestors(pair, inspection)
    names = behind.keys() | {read.names for finding in behind.values() for read in finding.group.reads}
    return [use for use in uses if use.pair.names in names]


def with_inspection(known: Background, pair: Pair, inspection: Inspection, untouched: Seen) -> Background:
    """`untouched` holds the plain outputs for the samples in `inspection.seen`."""
    behind = ancestors(pair, inspection)
    if not behind:
        return known
    uses = [use for use in ranges_behind(pair, inspection.ranges, inspection) if use.variation]
    clipping, rounding = (sum(getattr(use, loss) / use.variation for use in uses) for loss in ("clipping", "rounding"))
    noise = sum(each.own.error.total / each.own.variation for each in behind.values() if each.own.variation)
    is_requantized = any(each.group.pair.reference.grid.step for each in behind.values())
    plain, exposed = likeness(pair, untouched).snr_db, inspection.accumulated_db[pair.names]
    witnesses, is_decided = _before_last_step(pair, inspection)
    statuses = frozenset(Status.ROUNDING if each.is_excused else each.status for each in behind.values())
    witnesses = witnesses if plain < math.inf and Status.FAULT not in statuses else []  # only rounding is excused
    return replace(
        known,
        statuses=statuses,
        is_seen=all(status.is_healthy or status.is_named for status in statuses)
        and any(finding.own.is_exercised for finding in behind.values()),
        may_flip=any(finding.is_excused or _may_flip(finding, inspection) for finding in behind.values()),
        witnesses=[error_in(witness, inspection.seen) for witness in witnesses],
        is_decided=is_decided,
        is_ranged=is_requantized or clipping + rounding >= RANGES_SHARE * noise,
        is_mostly_clipped=clipping > rounding,
        loss_db=inspection.loss_db.get(pair.reference.name, math.inf),
        exposed_gain_db=exposed - plain if exposed > plain else 0.0,
    )


def _may_flip(finding: Finding, inspection: Inspection) -> bool:
    reads = (
        inspection.accumulated_db.get(read.names, math.inf if read.is_plain else 0) for read in finding.group.reads
    )
    # A branch or a loop makes no decision of its own about values: it is told one, or counts.
    decides = any(
        not structure.graph.bodies(operator)
        for structure, span in zip(inspection.structures, finding.group.spans, strict=True)
        for operator in span.having(Role.DISCRETE)
    )
    return decides and (bool(finding.own.unequal) or min(reads, default=math.inf) < math.inf)


def _before_last_step(output: Pair, inspection: Inspection) -> tuple[list[Pair], bool]:
    """The tensors that post-processing starts from, if it holds a curve or a decision; and whether it is a decision."""
    witnesses: dict[Names, Pair] = {}
    is_curved = is_decided = False
    pending, visited = [output], set()
    while pending:
        pair = pending.pop()
        finding = inspection.findings.get(pair.names)
        if finding is None or finding.has_weights or finding.group.has(*PRODUCTS):
            witnesses[pair.names] = pair
        elif pair.names not in visited:
            visited.add(pair.names)
            is_decided |= _may_flip(finding, inspection) and pair.coarser.dtype.kind is not Kind.BOOL
            if finding.group.has(Role.CURVE, Role.SOFTMAX):
                is_curved = True
                witnesses |= {read.names: read for read in finding.group.reads}
            else:
                pending += finding.group.reads
    return [
        pair for pair in witnesses.values() if not pair.coarser.is_exact
    ] if is_curved or is_decided else [], is_decided
