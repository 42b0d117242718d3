"""Puts the blame for ties and NaN where a user would look for it."""

from collections.abc import Mapping
from dataclasses import replace

from tensorkind.checking.inspection.findings import Finding
from tensorkind.checking.judging.operators import is_order_of_ties
from tensorkind.checking.judging.status import Status
from tensorkind.checking.pairing.pairs import Names

Findings = dict[Names, Finding]


def with_edge_cases(findings: Mapping[Names, Finding], *, is_invented: bool) -> Findings:
    found = dict(findings)
    for names, finding in findings.items():
        if not finding.status.is_named or finding.remark or any(each.status.is_named for each in finding.constants):
            continue
        if is_order_of_ties(finding.own, finding.rounding):
            remark = ("tie-order", "the two sides differ only in how they break a tie between equal values")
            found[names] = replace(
                finding, status=Status.CLOSE if is_invented else Status.FAULT, remark=remark, is_excused=is_invented
            )
        elif finding.own.nonfinite and (origin := _origin_of_nan(finding, findings)):
            guards = [(side, span) for side, span in enumerate(finding.group.spans) if "isnan" in span.kinds]
            whose = f"the {('reference', 'candidate')[guards[0][0]]}" if len(guards) == 1 else "one side"
            remark = ("nan", f"it gives NaN, which only {whose} goes on to replace")
            found[origin.group.pair.names] = replace(
                origin, status=Status.FAULT, own=finding.own, remark=remark, is_blamed_for_later=True
            )
            found[names] = replace(finding, status=Status.UNJUDGED)
    return found


def _origin_of_nan(finding: Finding, findings: Mapping[Names, Finding]) -> Finding | None:
    """The operator that made NaN, which this one reads, out of numbers. None if it came with the inputs."""
    while writers := [w for read in finding.group.reads if (w := findings.get(read.names)) and w.own.writes_nan]:
        finding = writers[0]
        if not finding.own.reads_nan:
            return finding if not finding.status.is_named else None
    return None
