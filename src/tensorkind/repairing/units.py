"""The parts of a model that can be kept in float or not, and what keeping each one costs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorkind.checking.inspection.findings import Finding
from tensorkind.checking.inspection.inspect import Inspection
from tensorkind.checking.judging.status import Status
from tensorkind.checking.measuring.constants import operators_behind
from tensorkind.checking.pairing.groups import Group, groups_of
from tensorkind.checking.pairing.pairs import Names, Pair
from tensorkind.checking.pairing.structure import Structure
from tensorkind.models.graph import PRODUCTS, TRANSPARENT, Operator


@dataclass(frozen=True)
class Unit:
    groups: Sequence[Group]  # several if one operator writes several paired tensors
    added_bytes: int  # of weights
    arithmetic: int  # the products, and other values, that it computes for one sample
    is_faulty: bool
    is_same: bool  # on both sides, so that there is nothing to gain
    is_plain: bool  # it rounds nothing but its weights and the tensors that it shares with other units
    has_weights: bool

    @property
    def reads(self) -> set[Names]:
        return {read.names for group in self.groups for read in group.reads}

    @property
    def group(self) -> Group:
        return self.groups[0]


def usable_pairs(inspection: Inspection, given: Sequence[Pair]) -> list[Pair]:
    """Those at which values can cross from one model to the other at any size."""
    is_static = all(spec.static_shape is not None for spec in inspection.structures[1].graph.inputs)
    fixed = {pair.names for pair in given}

    def is_usable(pair: Pair) -> bool:
        scales = (end.encoding.quantization for end in pair.ends)
        return (is_static or not pair.reshape) and all(each is None or each.axis is None for each in scales)

    return [pair for pair in inspection.pairs if pair.names in fixed or is_usable(pair)]


def widened(pair: Pair) -> Pair:
    """An output that the candidate returns in the reference's type."""
    return replace(pair, candidate=replace(pair.reference, name=pair.candidate.name))


def units_of(inspection: Inspection, pairs: Sequence[Pair]) -> list[Unit]:
    """In execution order."""
    structures, together = inspection.structures, defaultdict(list)
    for group in groups_of(structures, pairs):
        together[group.operators].append(group)
    faults = {names[1] for names, finding in inspection.findings.items() if finding.status is Status.FAULT}
    units = []
    for groups in together.values():
        group, finding = groups[0], inspection.findings.get(groups[0].pair.names)
        ours, theirs = (
            s.graph.weight_bytes(operators_behind(s, span)) for s, span in zip(structures, group.spans, strict=True)
        )
        finding = finding if finding and finding.group.key == group.key else None
        ends = (group.pair, *group.reads)
        units.append(
            Unit(
                groups,
                max(ours - theirs, 0),
                sum(_arithmetic(structures[0], operator, group) for operator in group.spans[0].operators),
                any(name in faults for operator in group.spans[1].operators for name in operator.outputs),
                finding is not None and finding.status is Status.EXACT and all(map(_is_alike, ends)),
                finding is not None and _is_plain(finding) and all(p.candidate.encoding.step for p in ends),
                finding is None or finding.has_weights or bool(finding.constants),
            )
        )
    return units


def _is_alike(pair: Pair) -> bool:
    """Floats may lie on a grid, to which an operator rounds and clips them without any error of its own."""
    return pair.is_plain and pair.reference.grid == pair.candidate.grid


def _is_plain(finding: Finding) -> bool:
    rounding = finding.rounding
    return finding.status.is_healthy and not (rounding.rounds_inside or rounding.is_approximated or rounding.jumps)


def _arithmetic(structure: Structure, operator: Operator, group: Group) -> int:
    def shape_of(names: Sequence[str], otherwise: str) -> tuple[int, ...]:
        return structure.example[next((name for name in names if name in structure.example), otherwise)].shape

    written = shape_of(operator.outputs, group.pair.reference.name)
    if operator.role not in PRODUCTS or not written:
        return 0 if operator.role in TRANSPARENT else math.prod(written)
    graph = structure.graph
    stored = (graph.stored_behind(name)[0] for name in operator.inputs if name not in graph.activations)
    shapes = [graph.specs[name].static_shape or () for name in stored if name]
    weights = max(shapes, key=math.prod, default=())
    if len(weights) < 2:
        return math.prod(written) * (shape_of(operator.inputs, group.pair.reference.name) or (1,))[-1]
    # A kernel has its output channels first, or last if it has but one filter for each.
    channels = written[-1] if len(weights) == 2 else weights[0] if weights[0] > 1 else weights[-1]
    return math.prod(written) * math.prod(weights) // max(channels, 1)


def costs_of(units: Sequence[Unit]) -> list[float]:
    """Weights and arithmetic count alike, each as a share of all. Of two equal sets, the smaller is the cheaper."""
    size, work = (sum(getattr(unit, field) for unit in units) or 1 for field in ("added_bytes", "arithmetic"))
    return [unit.added_bytes / size + unit.arithmetic / work + 1e-3 / len(units) for unit in units]
