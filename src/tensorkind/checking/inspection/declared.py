"""Differences that the two graphs declare, and that no input may happen to show."""

import math
from collections.abc import Iterable
from dataclasses import replace

from tensorkind.checking.inspection.findings import Finding
from tensorkind.checking.judging.status import Status
from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.pairing.structure import Span, Structure, Structures
from tensorkind.models.graph import PRODUCTS

_KEEP_UNBOUNDED = ("add", "sub", "batchnormalization")
_FARTHEST_PRODUCT = 8  # operators; a normalisation and a residual sum are all that usually lies between


def with_declared_differences(findings: Iterable[Finding], structures: Structures) -> list[Finding]:
    findings = list(findings)
    quantized = [f.group.pair for f in findings if all(end.grid.step for end in f.group.pair.ends)]
    odd = {pair.names for pair in quantized if not _holds(pair.candidate.grid.limits, pair) or not _is_as_fine(pair)}
    # Two calibrations differ everywhere. Two copies of one differ nowhere.
    odd = odd if 3 * len(odd) <= len(quantized) else set()
    return [_with_remark(finding, finding.group.pair.names in odd, structures) for finding in findings]


def _with_remark(finding: Finding, is_odd: bool, structures: Structures) -> Finding:
    pair = finding.group.pair
    if clamps := _different_clamps(finding.group, structures):
        return replace(finding, status=Status.FAULT, remark=("clipping", clamps))
    if not is_odd:
        return finding
    is_cut_off = finding.status is Status.FAULT or not _holds(pair.candidate.grid.limits, pair)
    text = f"it is quantised as {pair.candidate.grid}, against {pair.reference.grid}"
    return replace(finding, status=Status.FAULT if is_cut_off else Status.CLOSE, remark=("quantization", text))


def _holds(limits: tuple[float, float], pair: Pair) -> bool:
    (low, high), step = pair.reference.grid.limits, pair.coarser.step
    return limits[0] <= low + step and limits[1] >= high - step


def _is_as_fine(pair: Pair) -> bool:
    """To within a step across the whole range."""
    ours, theirs = pair.reference.grid, pair.candidate.grid
    return (theirs.step - ours.step) * (1 << ours.dtype.bits) <= ours.step


def _clamp(span: Span, structure: Structure) -> tuple[float, float] | None:
    """What a span clamps its result to, if that could otherwise be any number, as a sum of products can."""
    if not span.working or (span.working[-1].activation and not span.working[-1].bounds):
        return None
    pending = [last := span.working[-1]]
    for operator in pending:
        is_open = operator is last or not (operator.bounds or operator.activation)
        if is_open and operator.role in PRODUCTS:
            return last.bounds or (-math.inf, math.inf)
        if is_open and (operator.bounds or operator.kind in _KEEP_UNBOUNDED) and len(pending) < _FARTHEST_PRODUCT:
            pending += filter(None, map(structure.writer, structure.operands(operator)))
    return None


def _different_clamps(group: Group, structures: Structures) -> str | None:
    """Within the range that both sides hold: a quantiser drops an activation that its range makes needless."""
    ours, theirs = map(_clamp, group.spans, structures)
    if ours is None or theirs is None:
        return None
    (low, high), step = group.pair.limits, group.pair.coarser.step
    ends = [[min(max(bound, low), high) for bound in bounds] for bounds in (ours, theirs)]
    if all(math.isclose(a, b, rel_tol=group.pair.coarser.eps, abs_tol=step) for a, b in zip(*ends, strict=True)):
        return None
    said = [
        "not clamped" if bounds == (-math.inf, math.inf) else f"clamped to {bounds[0]:g} to {bounds[1]:g}"
        for bounds in (ours, theirs)
    ]
    return f"its result is {said[1]}, and the reference's is {said[0]}"
