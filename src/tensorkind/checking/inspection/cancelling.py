"""Drops false pairs. One shows as errors in a row that cancel, as when a converter moves a scale between layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorkind.checking.inspection.findings import Examiner, Finding
from tensorkind.checking.judging.operators import do_errors_cancel
from tensorkind.checking.judging.status import Status
from tensorkind.checking.pairing.groups import Group, groups_of
from tensorkind.checking.pairing.pairs import Names, Pair
from tensorkind.checking.pairing.structure import Structures

Findings = dict[Names, Finding]


def without_false_pairs(
    findings: Findings, pairs: Sequence[Pair], given: Sequence[Pair], structures: Structures, examiner: Examiner
) -> tuple[Findings, list[Pair]]:
    """If a fault is left, the first one may have been real, and merged only because false pairs follow it."""
    found = _cancelled(findings, pairs, given, structures, examiner)
    first = next(iter(_faults(findings)), None)
    if first is None or first in found[1] or not _faults(found[0]):
        return found
    finer = _cancelled(findings, pairs, [*given, first], structures, examiner)
    return finer if 0 < len(_faults(finer[0])) <= len(_faults(found[0])) else found


def _faults(findings: Findings) -> list[Pair]:
    return [finding.group.pair for finding in findings.values() if finding.status is Status.FAULT]


def _cancelled(
    findings: Findings, pairs: Sequence[Pair], given: Sequence[Pair], structures: Structures, examiner: Examiner
) -> tuple[Findings, list[Pair]]:
    def examined(dropped: set[Names], known: Mapping[object, Finding]) -> Findings:
        left = [pair for pair in pairs if pair.names not in dropped]
        groups = groups_of(structures, left)
        fresh = examiner.examine([group for group in groups if group.key not in known], left, are_merged=True)
        by_key = dict(known) | {finding.group.key: finding for finding in fresh}
        return {group.pair.names: by_key[group.key] for group in groups}

    fixed = {pair.names for pair in given}
    for doubts in (_between_suspects, _resembling):
        doubted = doubts(findings, fixed)
        if not doubted:
            continue
        known: dict[object, Finding] = {finding.group.key: finding for finding in findings.values()}
        trial = examined(doubted, known)
        false: set[Names] = set()
        for names, merged in trial.items():
            inside = _upstream(findings[names].group, findings, doubted)
            worst_db = min((findings[each].own.snr_db for each in inside), default=0)
            last = findings[names]
            is_false = do_errors_cancel(merged.own, merged.status, last.own, last.status, worst_db)
            is_false |= merged.status.is_healthy and any(_goes_around(last.group, findings[n].group) for n in inside)
            if inside and is_false:
                false |= inside
                known[merged.group.key] = _unless_retrained(merged, [last, *map(findings.__getitem__, inside)], fixed)
            else:
                known[merged.group.key] = merged
        if false:
            findings, pairs = examined(false, known), [pair for pair in pairs if pair.names not in false]
    return findings, list(pairs)


def _goes_around(later: Group, earlier: Group) -> bool:
    """Whether one side alone reads the earlier group's input again, so that its result was only a part of the work."""
    ours, theirs = (span.reads for span in later.spans)
    is_lopsided = any((read.names[0] in ours) != (read.names[1] in theirs) for read in earlier.reads)
    return is_lopsided and bool(ours and theirs) and not earlier.is_mirrored


def _is_doubtable(finding: Finding) -> bool:
    return finding.status.is_named and not finding.chance and not finding.own.overflowed


def _between_suspects(findings: Findings, fixed: set[Names]) -> set[Names]:
    """Each suspect that another one reads, and the pairs on the way. A healthy layer with weights ends the way."""
    after: set[Names] = set()
    for names, finding in findings.items():
        passes_on = not finding.has_weights and any(read.names in after for read in finding.group.reads)
        if names not in fixed and (_is_doubtable(finding) or passes_on):
            after.add(names)
    doubted: set[Names] = set()
    for names, finding in reversed(findings.items()):
        if _is_doubtable(finding) or names in doubted:
            doubted |= {read.names for read in finding.group.reads} & after
    return doubted


def _resembling(findings: Findings, fixed: set[Names]) -> set[Names]:
    """Suspects whose operators differ in kind, as when one side applies an activation before a pool and one after."""
    return {
        names
        for names, finding in findings.items()
        if names not in fixed and _is_doubtable(finding) and not finding.group.is_mirrored
        if all(span.operators for span in finding.group.spans)
        if not any(constant.status is Status.FAULT for constant in finding.constants)
    }


def _upstream(group: Group, findings: Findings, among: set[Names]) -> set[Names]:
    found: set[Names] = set()
    pending = [group]
    while pending:
        fresh = {read.names for read in pending.pop().reads} & among - found
        found |= fresh
        pending += (findings[names].group for names in fresh)
    return found


def _unless_retrained(merged: Finding, parts: Sequence[Finding], fixed: set[Names]) -> Finding:
    """Two low-precision models whose every layer is unrelated, yet whose results agree, leave only outputs to judge."""
    is_whole = {pair.names for pair in (merged.group.pair, *merged.group.reads)} <= fixed
    is_unrelated = all(part.own.error.total > part.own.variation / 2 for part in parts if part.has_weights)
    if merged.status.is_named and merged.rounding.is_opaque and is_whole and is_unrelated:
        return replace(merged, status=Status.UNJUDGED)
    return merged
