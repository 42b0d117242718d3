"""Says why a group differs. A cause that rests on values is given only if every sample bears it out."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from tensorkind.checking.inspection.findings import ConstantFinding, Finding
from tensorkind.checking.inspection.float64 import distances_db
from tensorkind.checking.inspection.saturation import (
    SATURATION,
    is_gone_with_lower_codes,
    may_saturate,
    with_lower_codes,
)
from tensorkind.checking.judging.operators import is_references_error, is_wrong_gain, judge_error
from tensorkind.checking.judging.status import Status
from tensorkind.checking.masks import lone_masks
from tensorkind.checking.measuring.cuts import Cuts, Window
from tensorkind.checking.measuring.own_error import on_common_range
from tensorkind.checking.measuring.precision import with_bodies
from tensorkind.checking.pairing.pairs import Names, Pair
from tensorkind.checking.pairing.structure import INCIDENTAL, Structures
from tensorkind.checking.results import Example
from tensorkind.checking.windows.scratch import Scratch
from tensorkind.models.constants import Use
from tensorkind.models.graph import PRODUCTS, Operator
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.compare import compare
from tensorkind.numerics.explain import Cause, explain

_MOST_EXPLAINED = 16  # each takes several passes over its values, and a report shows fewer
_MANY_TIES = 0.01  # of the values; fewer show no rule
_REFERENCES = Cause("reference", "the reference is the inexact one: the candidate gives what it would in float64")


@dataclass(frozen=True)
class Explanation:
    causes: tuple[Cause, ...] = ()
    example: Example | None = None
    culprit: Operator | None = None  # if the evidence singles out one of the group's operators
    is_inner: bool = False  # the culprit lies in a body
    float64_db: tuple[float, float] | None = None  # each side's SNR against the reference's operator in float64
    is_references: bool = False  # the candidate is right, and the difference is the reference's own error


def causes_in(pair: Pair, samples: Sequence[tuple[Array, Array]]) -> list[Cause]:
    """From (actual, expected) for each sample."""
    limits = pair.limits if math.isfinite(pair.limits[0]) else None

    def of(actual: Array, expected: Array) -> tuple[Cause, ...]:
        return explain(actual, expected, step=pair.coarser.step or None, limits=limits)

    for whose, sides in (("candidate", samples), ("reference", [sample[::-1] for sample in samples])):
        if all(counts := [lone_masks(*sample) for sample in sides if sample[1].dtype.kind == "f"]) and counts:
            return [
                Cause("mask", f"only the {whose} masks {sum(counts):,} of {sum(a.size for a, _ in samples):,} values")
            ]
    if len(samples) == 1:
        return list(of(*samples[0]))
    is_joinable = len({actual.shape[1:] for actual, _ in samples}) == 1
    together = of(*(np.concatenate(np.atleast_1d(*side)) for side in zip(*samples, strict=True))) if is_joinable else ()
    # Joining the samples along the first axis spoils whatever is said about that one.
    kept = [cause for cause in together if "axis 0" not in cause.text]
    first = [] if kept else of(*samples[0])
    return kept or [cause for cause in first if all(cause in of(*sample) for sample in samples[1:])]


def explanations(findings: Sequence[Finding], pairs: Sequence[Pair], cuts: Cuts) -> dict[Names, Explanation]:
    showing = (f for f in findings if f.status.is_named and not (f.is_fused or f.is_blamed_for_later))
    named = sorted(showing, key=lambda finding: -finding.status.rank)
    chosen = {id(f) for f in [*named[:_MOST_EXPLAINED], *filter(_may_be_ties, findings)][: 2 * _MOST_EXPLAINED]}
    shown = dict(_by_values({f.group.pair.names: f for f in findings if id(f) in chosen}, pairs, cuts))
    found = {}
    for finding in findings:
        pair = finding.group.pair
        by_values = shown.get(pair.names, Explanation())
        if finding.status.is_named:
            explanation = _explanation(finding, by_values.causes, by_values.example, cuts.structures)
            causes = [_REFERENCES] if by_values.is_references else list(explanation.causes)
            found[pair.names] = replace(
                by_values, causes=tuple(causes), culprit=explanation.culprit, is_inner=explanation.is_inner
            )
        else:
            causes = [cause for cause in by_values.causes if cause.kind in ("ties", "truncation")]
            if full := sum(finding.rounding.full_channels):
                text = f"in {full} of its channels the bias all but fills the integer accumulator, which may overflow"
                causes.append(Cause("accumulator", text))
            found[pair.names] = Explanation(tuple(causes))
    return found


def _may_be_ties(finding: Finding) -> bool:
    group, own = finding.group, finding.own
    is_rounding = finding.status is Status.ROUNDING and group.pair.is_plain and bool(group.pair.coarser.step)
    return is_rounding and not group.has(*PRODUCTS) and own.unequal > _MANY_TIES * own.values


def _examples(findings: Sequence[Finding], window: Window, cuts: Cuts) -> dict[Names, list[Example]]:
    """Runs a window's groups once more, and keeps their values."""
    fed = window.fed(window.groups)
    found: dict[Names, list[Example]] = {group.pair.names: [] for group in window.groups}
    with ExitStack() as stack:
        runs = {
            side: stack.enter_context(cuts.load(side, (p.names[side] for p in fed), [names[side] for names in found]))
            for side in (0, 1)
            if cuts.sides[side].cut
        }
        for sample, lead in window.leads:
            feeds = cuts.feeds(fed, sample, lead)
            ours, theirs = (runs[side](feeds[side]) if side in runs else lead for side in (0, 1))
            for finding in findings:
                pair = finding.group.pair
                if aligned := on_common_range(pair, (ours, theirs), finding.rounding.full_channels):
                    stored = [
                        {name: feeds[side][name] for name in cuts.sides[side].graph.upstream([written], feeds[side])[1]}
                        | {written: results[written]}
                        for side, (written, results) in enumerate(zip(pair.names, (ours, theirs), strict=True))
                    ]
                    found[pair.names].append(Example(sample.name, *aligned, *stored))
    return found


def _by_values(
    findings: Mapping[Names, Finding], pairs: Sequence[Pair], cuts: Cuts
) -> Iterator[tuple[Names, Explanation]]:
    """What these groups' values bear out, and each one's worst sample."""
    scratch = Scratch()
    for window in cuts.windows([finding.group for finding in findings.values()], pairs):
        for names, samples in _examples([findings[g.pair.names] for g in window.groups], window, cuts).items():
            finding = findings[names]
            shows = samples and (not finding.status.is_named or judge_error(finding.own, finding.rounding).is_named)
            causes = causes_in(finding.group.pair, [(each.actual, each.expected) for each in samples]) if shows else []
            if shows and finding.status.is_named and may_saturate(finding, cuts.structures):
                halved = _examples([finding], with_lower_codes(window, finding.group, cuts), cuts)[names]
                causes = [SATURATION] if is_gone_with_lower_codes(samples, halved) else causes
            worst = max(samples, key=lambda each: compare(each.actual, each.expected).error_energy, default=None)
            found = Explanation(tuple(causes))
            if worst and finding.status.is_named:
                found = _with_float64(replace(found, example=_kept(worst, scratch)), finding, worst, samples, cuts)
            yield names, found
            del samples[:], worst


def _with_float64(
    found: Explanation, finding: Finding, worst: Example, samples: Sequence[Example], cuts: Cuts
) -> Explanation:
    """The worst sample gives the figures, but it takes every sample to clear the candidate."""
    graph, eps = cuts.structures[0].graph, finding.group.pair.candidate.grid.eps
    distances = distances_db(finding, worst, graph)
    is_open = not (finding.remark or finding.own.overflowed or any(each.status.is_named for each in finding.constants))
    each_sample = chain([distances], (distances_db(finding, each, graph) for each in samples if each is not worst))
    is_cleared = is_open and all(each and is_references_error(each, eps) for each in each_sample)
    return replace(found, float64_db=distances, is_references=is_cleared)


def _kept(example: Example, scratch: Scratch) -> Example:
    stored = example.reference_values, example.candidate_values
    distinct = {id(v): v for v in (example.actual, example.expected, *stored[0].values(), *stored[1].values())}
    kept = {key: scratch.keep(values) for key, values in distinct.items()}
    ours, theirs = ({name: kept[id(values)] for name, values in side.items()} for side in stored)
    return Example(example.sample, kept[id(example.actual)], kept[id(example.expected)], ours, theirs)


def _explanation(
    finding: Finding, by_values: Sequence[Cause], example: Example | None, structures: Structures
) -> Explanation:
    own, pair = finding.own, finding.group.pair
    if finding.chance:
        side, operator = finding.chance
        text = f"only the {('reference', 'candidate')[side]} draws random numbers, in {operator.type}"
        return Explanation(
            (Cause("random", f"{text}, as after an export in training mode"),), None, operator if side else None
        )
    causes = [Cause("shape", "its shape does not correspond to the reference's")] if own.shape_conflict else []
    if own.overflowed:
        absorbed = ", but only on their way into a curve that saturates" * finding.rounding.absorbs_overflow
        narrow = pair.coarser.dtype if pair.coarser.dtype.bits < 32 else "a narrow float"
        causes.append(Cause("float16-overflow", f"{own.overflowed:,} values overflow {narrow}{absorbed}"))
    constants = sorted((each for each in finding.constants if each.status.is_named), key=lambda each: -each.status.rank)
    causes += [Cause(*finding.remark)] if finding.remark else []
    causes += map(_constant_cause, constants[:2])
    if finding.remark and finding.remark[0] == "tie-order":
        return Explanation(tuple(causes), example)
    if finding.is_fused and may_saturate(finding, structures):
        causes.append(SATURATION)
    if own.leaked and not (causes or by_values):
        clamping, other = ("reference", "candidate")[:: -1 if finding.rounding.lone_rectifier else 1]
        causes.append(
            Cause("clipping", f"the {clamping} clamps it at 0, and {own.leaked:,} of the {other}'s values lie below")
        )
    causes += [cause for cause in by_values if all(cause.kind != known.kind for known in causes)]
    if not causes and own.residual.peak > math.sqrt(own.residual.total / max(own.values, 1)) * 16:
        causes.append(Cause("outliers", f"a few values are far off, by up to {own.error.peak:.3g}"))
    operators = [
        [
            (graph is not structure.graph, op)
            for graph, op in with_bodies(structure.graph, span.operators)
            if op.role not in INCIDENTAL
        ]
        for structure, span in zip(structures, finding.group.spans, strict=True)
    ]
    if dropped := finding.group.dropped:
        causes.append(Cause("operators", f"only the reference applies {dropped.type}"))
    else:
        causes += _operator_causes(*([op for _, op in side] for side in operators))
    if constants and constants[0].status is finding.status:
        return Explanation(tuple(causes), example, constants[0].reader, constants[0].is_inner)
    swapped = [theirs for (_, ours), theirs in zip(*operators, strict=False) if ours.kind != theirs[1].kind]
    if (
        len(swapped) == 1
        and len(operators[0]) == len(operators[1])
        and structures[0].graph.is_written_like(structures[1].graph)
    ):
        return Explanation(tuple(causes), example, swapped[0][1], swapped[0][0])
    return Explanation(tuple(causes), example)


def _operator_causes(ours: Sequence[Operator], theirs: Sequence[Operator]) -> Iterator[Cause]:
    """An operator that one side lacks, if the two are otherwise the same. A quantised range may stand for a clamp."""
    kinds = [
        Counter(op.kind for op in side if op.role not in PRODUCTS and not (op.bounds and not op.activation))
        for side in (ours, theirs)
    ]
    extra = kinds[0] - kinds[1], kinds[1] - kinds[0]
    is_same_product = [op.type for op in ours if op.role in PRODUCTS] == [
        op.type for op in theirs if op.role in PRODUCTS
    ]
    if ours and theirs and is_same_product and max(extra[0].total(), extra[1].total()) == 1:
        for role, operators, lacking in zip(("reference", "candidate"), (ours, theirs), extra, strict=True):
            names = {op.type for op in operators if op.kind in lacking}
            yield from (Cause("operators", f"only the {role} applies {name}") for name in names)


def _constant_cause(finding: ConstantFinding) -> Cause:
    error = finding.error
    subject = {
        Use.WEIGHTS: "its weights are",
        Use.OFFSET: "its bias is" if finding.reader.role in PRODUCTS else "what it adds is",
    }.get(error.use, "a constant of it is")
    kind = "offset" if error.use is Use.OFFSET else "constant"
    if is_wrong_gain(error):
        if abs(error.gain) < 1e-6:
            return Cause(kind, f"{subject} zero, unlike the reference's")
        where = " in the worst channel, as from wrong scales" if error.is_per_channel else ""
        return Cause(
            kind if error.use is Use.OFFSET else "factor", f"{subject} {error.gain:.4g} times the reference's{where}"
        )
    if error.is_reordered:
        return Cause(kind, f"{subject} the reference's in another order")
    if error.is_rounded and math.isfinite(error.most_steps):
        return Cause(
            kind, f"{subject} up to {error.most_steps:.3g} steps from the reference's; rounding leaves half a step"
        )
    return Cause(kind, f"{subject} not the reference's ({error.snr_db:.1f} dB)")
