"""Measures and judges groups, a window of them at a time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tensorkind.checking.judging.operators import judge_constant, judge_error, judge_operator
from tensorkind.checking.judging.status import Status
from tensorkind.checking.measuring.constants import Match, compare_constants
from tensorkind.checking.measuring.cuts import Cuts, Window
from tensorkind.checking.measuring.decisions import with_decisions
from tensorkind.checking.measuring.figures import ConstantError, OwnError, Rounding
from tensorkind.checking.measuring.own_error import Meter
from tensorkind.checking.measuring.precision import with_bodies
from tensorkind.checking.measuring.rounding import overflows_inside, rounding_of
from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides.protocol import started
from tensorkind.models.constants import Use
from tensorkind.models.graph import Operator, Role
from tensorkind.numerics.arrays import Array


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
    is_excused: bool = False  # it is close, but as blameless as rounding: a tie, or the reference's own error
    is_fused: bool = False  # its error is that in the whole model; alone it has none
    is_blamed_for_later: bool = False  # its error is that of a later operator, to which it passed NaN


class Examiner:
    def __init__(self, cuts: Cuts, tolerance: Tolerance) -> None:
        self._cuts, self._tolerance = cuts, tolerance

    def examine(self, groups: Sequence[Group], pairs: Sequence[Pair], *, are_merged: bool = False) -> Iterator[Finding]:
        """`are_merged` if their parts cancel, so that their constants need not correspond."""

        def matches_of(groups: Sequence[Group]) -> list[list[Match]]:
            return [self._matches(group, are_merged=are_merged) for group in groups]

        ahead = None
        for window in self._cuts.windows(groups, pairs):
            matches = ahead.result() if ahead else matches_of(window.groups)
            ahead = started(partial(matches_of, window.upcoming)) if window.upcoming else None
            yield from self._window(window, matches)
            del matches

    def _matches(self, group: Group, *, are_merged: bool) -> list[Match]:
        matches = compare_constants(group, self._cuts.structures)
        if are_merged:
            matches = [replace(m, error=m.error and replace(m.error, is_counterpart=False)) for m in matches]
        return _with_honest_transplants(matches, self._cuts)

    def _window(self, window: Window, all_matches: Sequence[list[Match]]) -> Iterator[Finding]:
        cuts, groups, seen = self._cuts, window.groups, self._cuts.survey.seen
        replacements = _agreed([match for matches in all_matches for match in matches])
        roundings = []
        for group, matches in zip(groups, all_matches, strict=True):
            remaining = [m for m in matches if not (m.transplant and m.transplant[1] in replacements[m.transplant[0]])]
            rounding = rounding_of(group, matches, remaining, cuts.sides, cuts.structures, seen)
            roundings.append(with_decisions(rounding, group))

        def measured(places: Sequence[int], how: Callable[[Meter], list[OwnError]]) -> dict[int, OwnError]:
            meter = Meter(cuts, window, [groups[p] for p in places], [roundings[p] for p in places], self._tolerance)
            return dict(zip(places, how(meter), strict=True)) if places else {}

        # Measured noise only adds to an allowance, so what is healthy without it needs no more runs.
        screened = measured([p for p, g in enumerate(groups) if _can_be_screened(g, roundings[p])], Meter.screen)
        errors = {p: own for p, own in screened.items() if judge_error(own, roundings[p]).is_healthy}
        errors |= measured([p for p in range(len(groups)) if p not in errors], lambda m: m.measure(replacements))
        for place, group in enumerate(groups):
            errors[place].overflowed += overflows_inside(group, cuts.structures, seen)
            yield self._finding(group, all_matches[place], roundings[place], errors[place])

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


def _can_be_screened(group: Group, rounding: Rounding) -> bool:
    """Whether the lead's own result is the answer to what the follower is fed, and the two may well be equal."""
    is_alike = all(pair.reference.grid == pair.candidate.grid for pair in (group.pair, *group.reads))
    return is_alike and not (rounding.is_transplanted or rounding.relative_noise or rounding.absolute_noise)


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
