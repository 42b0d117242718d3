"""Differences that the two graphs declare, and that no input may happen to show."""

import math
from collections.abc import Iterable
from dataclasses import replace

from tensorkind.checking.inspection.findings import Finding
from tensorkind.checking.judging.status import Status
from tensorkind.checking.judging.thresholds import SLIGHT_PEAK_SHARE
from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.pairing.pairs import End, Pair
from tensorkind.checking.pairing.structure import Span, Structure, Structures
from tensorkind.models.graph import PRODUCTS, Operator

_LET_NEGATIVES_THROUGH = ("leakyrelu", "prelu", "elu", "selu", "gelu", "hardswish", "mish", "tanh")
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
    if swap := _curve_for_clamp(finding.group) or _different_leaks(finding.group, structures):
        return replace(finding, status=Status.FAULT, remark=("operators", swap))
    if not is_odd:
        return finding
    is_cut_off = finding.status is Status.FAULT or not _holds(pair.candidate.grid.limits, pair)
    text = f"it is quantised as {pair.candidate.grid}, against {pair.reference.grid}"
    return replace(finding, status=Status.FAULT if is_cut_off else Status.CLOSE, remark=("quantization", text))


def _curve_for_clamp(group: Group) -> str | None:
    """Where all else is the same. The two agree wherever the curve saturates, so values may not tell them apart."""
    ours, theirs = (span.working for span in group.spans)
    others = [(a, b) for a, b in zip(ours, theirs, strict=False) if a.kind != b.kind]
    if len(ours) != len(theirs) or len(others) != 1:
        return None
    ((curve, clamp),) = others
    is_swap = curve.kind in ("sigmoid", "tanh") and clamp.bounds and not (clamp.activation or clamp.role in PRODUCTS)
    return f"the candidate applies {clamp.type} where the reference applies {curve.type}" if is_swap else None


def _different_leaks(group: Group, structures: Structures) -> str | None:
    """Between two rectifiers. What leaks through one may stay below a step, where no values show it."""
    found = [[op for op in span.operators if op.bounds or op.activation or _bends(op)] for span in group.spans]
    if any(not each or each != span.working[-1:] for each, span in zip(found, group.spans, strict=True)):
        return None
    rectifiers = [each for (each,) in found]
    readers = [
        sum(len(s.readers(name)) for name in s.operands(op)) for s, op in zip(structures, rectifiers, strict=True)
    ]
    if readers[0] != readers[1]:  # the leak may take a way of its own, as in relu(x) - a * relu(-x)
        return None
    ours, theirs = leaks = list(map(_leak, rectifiers, structures, strict=True))
    if ours is None or theirs is None or math.isclose(ours, theirs, rel_tol=SLIGHT_PEAK_SHARE):
        return None
    # A range that starts at zero clamps as well.
    passed = [leak and end.grid.limits[0] < 0 for leak, end in zip(leaks, group.pair.ends, strict=True)]
    if not any(passed) or (ours and theirs and math.inf in leaks):
        return None
    said = [
        (op.activation or op.type) + (f" with a slope of {leak:.3g}" if 0 < abs(leak) < math.inf else "")
        for op, leak in zip(rectifiers, (ours, theirs), strict=True)
    ]
    return f"the candidate applies {said[1]} where the reference applies {said[0]}"


def _bends(operator: Operator) -> bool:
    return operator.leak is not None or operator.kind in _LET_NEGATIVES_THROUGH


def _leak(operator: Operator, structure: Structure) -> float | None:
    """Its steepest slope below zero; infinite for a curve, which has no one slope."""
    if operator.leak is not None:
        return operator.leak
    if operator.bounds or operator.activation:
        return 0.0 if operator.bounds and operator.bounds[0] == 0 else None
    if not operator.kind.endswith("relu"):
        return math.inf
    slopes = [constant.values.ravel() for constant in structure.graph.constants_of(operator)]
    return float(slopes[0][abs(slopes[0]).argmax()]) if slopes else None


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
    """A quantiser drops a clamp that its own range makes needless. It never adds one."""
    ours, theirs = map(_clamp, group.spans, structures, strict=True)
    pair = group.pair
    if pair.candidate.grid.limits[0] == 0 and (last := group.spans[0].working[-1:]) and not ours:
        is_lost = bool(theirs) and len(group.spans[1].working) == 1 and len(group.spans[0].having(*PRODUCTS)) == 1
        is_lost |= bool(group.spans[1].operators) and not group.spans[1].working
        if is_lost and last[0].kind in _LET_NEGATIVES_THROUGH:
            return f"its range starts at 0, as after a ReLU, and the reference applies {last[0].type}"
    if ours is None or theirs is None:
        return None

    def is_kept(bounds: tuple[float, float], other: tuple[float, float], end: End) -> bool:
        slack = [
            max(pair.coarser.step, pair.coarser.eps * abs(bound)) if math.isfinite(bound) else 0 for bound in bounds
        ]
        low, high = max(other[0], end.grid.limits[0]), min(other[1], end.grid.limits[1])
        return low >= bounds[0] - slack[0] and high <= bounds[1] + slack[1]

    if is_kept(ours, theirs, pair.candidate) and is_kept(theirs, ours, pair.reference):
        return None
    said = [
        "not clamped" if bounds == (-math.inf, math.inf) else f"clamped to {bounds[0]:g} to {bounds[1]:g}"
        for bounds in (ours, theirs)
    ]
    return f"its result is {said[1]}, and the reference's is {said[0]}"
