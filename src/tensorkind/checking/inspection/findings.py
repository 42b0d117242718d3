"""Measures and judges groups, a window of them at a time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkind.checking.judging.operators import judge_constant, judge_operator
from tensorkind.checking.judging.status import Status
from tensorkind.checking.measuring.constants import Match, compare_constants
from tensorkind.checking.measuring.cuts import Cuts
from tensorkind.checking.measuring.figures import ConstantError, OwnError, Rounding
from tensorkind.checking.measuring.own_error import Leads, Meter
from tensorkind.checking.measuring.precision import with_bodies
from tensorkind.checking.measuring.rounding import overflows_inside, rounding_of
from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides.protocol import Seen
from tensorkind.models.constants import Use
from tensorkind.models.graph import Operator, Role
from tensorkind.numerics.arrays import Array

_WINDOW_BYTES = 1 << 27  # of replaced constants in one cut model, which are held in memory several times on the way


@dataclass(frozen=True)
class ConstantFinding:
    error: ConstantError
    status: Status
    reader: Operator  # the candidate's
    is_inner: bool


@dataclass(frozen=True)
class Finding:
    group: Group
    status: Status
    own: OwnError
    rounding: Rounding
    constants: Sequence[ConstantFinding]
    has_weights: bool
    chance: tuple[int, Operator] | None = None  # a side that alone draws random numbers here, and its operator
    remark: tuple[str, str] | None = None  # the kind and the text of a cause that is known without values


class Examiner:
    def __init__(self, cuts: Cuts, seen: Seen, leads: Callable[[], Leads], tolerance: Tolerance) -> None:
        self._cuts, self._seen, self._leads, self._tolerance = cuts, seen, leads, tolerance

    def examine(self, groups: Sequence[Group], *, are_merged: bool = False) -> list[Finding]:
        """`are_merged` if their parts cancel, so that their constants need not correspond."""
        findings: list[Finding] = []
        window: list[tuple[Group, list[Match]]] = []
        size = 0
        for group in groups:
            matches = compare_constants(group, self._cuts.structures)
            if are_merged:
                matches = [replace(m, error=m.error and replace(m.error, is_counterpart=False)) for m in matches]
            window.append((group, _with_honest_transplants(matches, self._cuts)))
            size += sum(match.transplant[2].nbytes for match in window[-1][1] if match.transplant)
            if size > _WINDOW_BYTES or group is groups[-1]:
                findings += self._window(window)
                window, size = [], 0
        return findings

    def _window(self, window: Sequence[tuple[Group, list[Match]]]) -> Iterator[Finding]:
        cuts, groups = self._cuts, [group for group, _ in window]
        replacements = _agreed([match for _, matches in window for match in matches])
        roundings = []
        for group, matches in window:
            remaining = [m for m in matches if not (m.transplant and m.transplant[1] in replacements[m.transplant[0]])]
            rounding = rounding_of(group, matches, remaining, cuts.sides, cuts.structures, self._seen)
            roundings.append(replace(rounding, is_transplanted=len(remaining) < len(matches)))
        errors = Meter(cuts, groups, roundings, self._tolerance).measure(self._leads(), replacements)
        for (group, matches), rounding, own in zip(window, roundings, errors, strict=True):
            own.overflowed += overflows_inside(group, cuts.structures, self._seen)
            yield self._finding(group, matches, rounding, own)

    def _finding(self, group: Group, matches: Sequence[Match], rounding: Rounding, own: OwnError) -> Finding:
        constants = [
            ConstantFinding(match.error, judge_constant(match.error), term.reader, term.is_inner)
            for match in matches
            if match.error and (term := match.terms[1])
        ]
        statuses = [each.status for each in constants] + [Status.UNJUDGED] * (len(constants) < len(matches))
        status = judge_operator(own, rounding, statuses, is_mirrored=group.is_mirrored)
        drawn = [
            [(side, op) for _, op in with_bodies(structure.graph, span.operators) if op.role is Role.RANDOM][:1]
            for side, (structure, span) in enumerate(zip(self._cuts.structures, group.spans, strict=True))
        ]
        chance = None
        if all(drawn) or (any(drawn) and not all(span.operators for span in group.spans)):
            status = max(Status.UNJUDGED, *(s for s in statuses if s.is_named), Status.UNJUDGED, key=lambda s: s.rank)
        elif any(drawn):
            status, (chance,) = Status.FAULT, drawn[0] + drawn[1]
        has_weights = any(term and term.constant.use is Use.WEIGHTS for match in matches for term in match.terms)
        return Finding(group, status, own, rounding, constants, has_weights, chance)


def _with_honest_transplants(matches: Sequence[Match], cuts: Cuts) -> list[Match]:
    """Only rounding is taken out of an operator's error, and only if no other constant is there to make up for it."""
    statuses = [judge_constant(match.error) if match.error else None for match in matches]
    is_compensated = any(
        s is Status.CLOSE and m.error and m.error.may_compensate for m, s in zip(matches, statuses, strict=True)
    )

    def is_honest(match: Match, status: Status | None) -> bool:
        is_tuned = status is Status.CLOSE and match.error is not None and match.error.use is Use.WEIGHTS
        is_possible = match.transplant is not None and cuts.sides[match.transplant[0]].cut is not None
        return is_possible and (status is Status.ROUNDING or is_tuned) and not is_compensated

    return [m if is_honest(m, s) else replace(m, transplant=None) for m, s in zip(matches, statuses, strict=True)]


def _agreed(matches: Sequence[Match]) -> tuple[dict[Hashable, Array], dict[Hashable, Array]]:
    """The transplants that all readers of a constant ask for alike."""
    wanted: dict[tuple[int, Hashable], list[Array | None]] = defaultdict(list)
    for match in matches:
        for place in match.slots:
            wanted[place].append(match.transplant[2] if match.transplant and match.transplant[:2] == place else None)
    agreed: tuple[dict[Hashable, Array], dict[Hashable, Array]] = ({}, {})
    for (side, slot), (first, *others) in wanted.items():
        if first is not None and all(other is not None and np.array_equal(first, other) for other in others):
            agreed[side][slot] = first
    return agreed
