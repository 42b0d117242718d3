"""The sentences and figures that every form of a check's report shares."""

import math
import shlex
from collections.abc import Sequence

from tensorkind.checking.judging.status import Status, Verdict
from tensorkind.checking.results import InputSummary, Layer, OutputResult, Result, SideSummary, TensorRange
from tensorkind.dtypes import format_shape
from tensorkind.numerics.explain import Cause
from tensorkind.reports.check.labels import Labels
from tensorkind.reports.text import counted, shorten


def decibels(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return "exact" if value == math.inf else "no signal" if value == -math.inf else f"{value:.1f} dB"


def number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3g}"


def share(value: float) -> str:
    if 0 < value < 0.001:
        return "<0.1%"
    return f"{value:.1%}".replace(".0%", "%") if value < 0.999 or value == 1 else f"{math.floor(value * 1e4) / 100}%"


def interval(ends: tuple[float, float]) -> str:
    return f"{ends[0] + 0.0:.3g} to {ends[1] + 0.0:.3g}"


def place(layer: Layer, label: Labels) -> str:
    within = f" (inside {label(layer.candidate)})" if layer.inner else ""
    if layer.module:
        return f"{shorten(layer.op)} in {shorten(layer.module, 60)}" + (
            f" ({shorten(layer.source)})" if layer.source else ""
        )
    return f"{shorten(layer.op)} at {label(layer.inner or layer.candidate)}{within}"


def origin(layer: Layer) -> str:
    """Its module and line, as far as they are known."""
    return ", ".join(filter(None, (layer.module, layer.source)))


def against_float64(layer: Layer) -> str:
    if layer.reference_float64_db is None:
        return ""
    ours, theirs = decibels(layer.reference_float64_db), decibels(layer.candidate_float64_db)
    return f"against float64, reference {ours} and candidate {theirs}"


def own_error(layer: Layer) -> tuple[str, str, str]:
    """Its SNR, the SNR that rounding explains, and its largest error. Another shape, or NaN, is at no distance."""
    if not layer.snr_db > -math.inf and not layer.max_abs_error > 0:
        return "-", "", "-"
    explained = f"≥ {decibels(layer.explained_snr_db)}" if layer.status is not Status.EXACT else ""
    return decibels(layer.snr_db), explained, number(layer.max_abs_error)


def headline(result: Result) -> str:
    found = [each for each in result.discoveries if each.verdict is result.verdict]
    if found and result.verdict is Verdict.DIFFER:
        return f"{_finding(result) if found[0].kind != 'state' else 'the state is wrong'}, with {found[0].inputs}"
    if found and not any(layer.snr_db < layer.explained_snr_db for layer in result.faults):
        return f"the models part only with {' and with '.join(each.inputs for each in found)}"
    return _finding(result)


def _finding(result: Result) -> str:
    label, faults = Labels.of(result, 48), result.faults
    failed = [output for output in result.outputs if output.verdict is result.verdict]
    some = f"{len(failed)} of {counted(len(result.outputs), 'output')}"
    if result.verdict is Verdict.IDENTICAL:
        return f"every bit of {counted(result.compared, 'tensor pair')} is equal"
    if result.verdict is Verdict.AGREE:
        return _agreement(result)
    if result.verdict is Verdict.CLOSE:
        return f"{counted(len(faults), 'operator')} beyond rounding; {_outputs_hold(result)}"
    if result.verdict is Verdict.INCONCLUSIVE:
        return f"{some} could not be judged"
    if result.verdict is Verdict.LOSSY:
        return f"{some} did not survive" + (", though no operator is at fault" if result.layers else " low precision")
    if faults and faults[0].status is Status.FAULT:
        first = place(faults[0], label)
        return f"{first} is at fault" if len(faults) == 1 else f"{len(faults)} operators are at fault, first {first}"
    if any(cause.kind == "refused" for output in failed for cause in output.causes):
        return "the candidate does not run"
    failed = failed or [output for output in result.outputs if not output.ok]
    if lost := [label(output.reference) for output in failed if output.candidate is None]:
        return f"the candidate lacks {', '.join(lost[:3])}{' and more' * (len(lost) > 3)}"
    return f"{len(failed)} of {counted(len(result.outputs), 'output')} beyond tolerance"


def _outputs_hold(result: Result) -> str:
    is_untested = any(cause.kind == "untested" for output in result.outputs for cause in output.causes)
    return "these inputs do not test the outputs" if is_untested else "the outputs are within tolerance"


def _agreement(result: Result) -> str:
    if not result.layers:
        return _outputs_hold(result)
    if unjudged := result.candidate.operators - result.candidate.operators_judged or len(
        result.with_status(Status.UNJUDGED)
    ):
        return f"{_outputs_hold(result)}; {counted(unjudged, 'operator')} could not be judged"
    is_clipped = any(each.clipped_share for each in result.ranges) or overflowing(result)
    causes = "rounding and clipping explain" if is_clipped else "rounding explains"
    return f"{causes} every difference in {counted(result.compared, 'tensor pair')}"


def overflowing(result: Result) -> list[tuple[Layer, Cause]]:
    return [(layer, cause) for layer in result.layers for cause in layer.causes if cause.kind == "accumulator"]


def lossy_ranges(result: Result) -> tuple[TensorRange, ...]:
    """Where the signal went, if it did, unless rounded weights take far more of it than any range does."""
    if not any(output.verdict is Verdict.LOSSY for output in result.outputs):
        return ()
    noisiest = min((layer.snr_db for layer in result.noisiest), default=math.inf)
    return tuple(found for found in result.worst_ranges if found.is_lost or found.snr_db < noisiest + 20)


def range_remark(found: TensorRange) -> str:
    whose = "the part that it takes from " + shorten(found.reference) if found.is_part else "it"
    if found.is_clipped:
        return f"{share(found.clipped_share)} of its values are clipped: they span {interval(found.real)}"
    levels = (found.real[1] - found.real[0]) / found.step
    spans = "lies wholly below one step" if found.is_lost else f"spans {levels:.3g} steps"
    uneven = ", but some of its features span far fewer" if found.snr_db < 20 * math.log10(levels or 1) - 20 else ""
    return f"{whose} {spans} of {found.step:.3g}{uneven}"


def coverage(*sides: SideSummary) -> str:
    if all(side.observer_effect is None and not side.tensors_paired for side in sides):
        return "outputs only"
    paired = " and ".join(f"{side.tensors_paired}/{side.tensors}" for side in sides)
    judged = " and ".join(f"{side.operators_judged}/{side.operators}" for side in sides)
    return f"{paired} tensors paired, {judged} operators judged"


def fed(summary: InputSummary) -> str:
    return "; ".join(filter(None, (f"{summary.dtype}{format_shape(summary.shape)} {summary.values}", summary.mapping)))


def output_remarks(output: OutputResult) -> list[str]:
    remarks = [output.mapping]
    if output.is_low_precision and not output.identical and not math.isnan(output.variation_snr_db):
        remarks.append(f"{decibels(output.variation_snr_db)} against its variation")
    if output.reference_accuracy is not None and output.candidate_accuracy is not None:
        remarks.append(f"accuracy {share(output.reference_accuracy)} → {share(output.candidate_accuracy)}")
    if output.top1_agreement is not None:
        remarks.append(f"top-1 agreement {share(output.top1_agreement)}")
    if output.is_low_precision and not output.identical:
        remarks.append("" if output.kl is None else f"KL {output.kl:.2g}")
        remarks.append("" if output.cosine is None else f"cosine {math.floor(output.cosine * 1e4) / 1e4:.4f}")
    if output.worst_sample:
        remarks.append(f"worst: {shorten(output.worst_sample)} ({decibels(output.worst_snr_db)})")
    return list(filter(None, remarks))


def grouping(layer: Layer) -> str:
    """Which operators were judged together, if that is more than one a side."""
    if max(len(layer.operators), len(layer.reference_operators)) < 2:
        return ""
    return f"judged as {_listed(layer.operators)}, against {_listed(layer.reference_operators)}"


def _listed(types: Sequence[str]) -> str:
    if not types:
        return "nothing"
    return " + ".join(types) if len(types) <= 6 else f"{' + '.join(types[:5])} + {len(types) - 5} more"


def discoveries(result: Result) -> list[str]:
    """A sentence for each, and one for the flags that repeat it."""
    said = []
    for each in result.discoveries:
        is_shown = each.verdict is Verdict.DIFFER and each.kind != "state"  # by the rest of the report
        first = (
            f"The usual inputs hide it; it shows with {each.inputs}."
            if is_shown
            else f"With {each.inputs}, {each.text}."
        )
        said.append(first + (f" Repeat it with: {shlex.join(each.flags)}" if each.flags else ""))
    return said


def notes(result: Result) -> list[str]:
    sides = (("reference", result.reference), ("candidate", result.candidate))
    moved = [f"the {role}'s by {side.observer_effect:.2g}" for role, side in sides if side.observer_effect]
    observed = [f"Outputs were judged untouched; exposing inner tensors moved {' and '.join(moved)}."] if moved else []
    full = [f"{place(layer, Labels.of(result, 48))}: {cause.text}." for layer, cause in overflowing(result)[:1]]
    tried = [f"Also tried: {', '.join(result.tried)}."] if result.tried else []
    return [*tried, *result.notes, *full, *observed]
