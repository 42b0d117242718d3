"""The sentences and figures that every form of a check's report shares."""

import math
from collections.abc import Sequence

from tensorkind.checking.results import InputSummary, Layer, OutputResult, Result, SideSummary, Status, Verdict
from tensorkind.dtypes import format_shape
from tensorkind.reports.text import counted, printable, shorten


def decibels(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return "exact" if value == math.inf else "no signal" if value == -math.inf else f"{value:.1f} dB"


def number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3g}"


def headline(result: Result) -> str:
    faults, failed = result.faults, [output for output in result.outputs if not output.ok]
    if result.verdict is Verdict.IDENTICAL:
        return f"every bit of {counted(result.compared, 'tensor pair')} is equal"
    if result.verdict is Verdict.AGREE:
        is_judged = result.layers and not result.with_status(Status.UNJUDGED)
        return (
            f"rounding explains every difference in {counted(result.compared, 'tensor pair')}"
            if is_judged
            else "the outputs are within tolerance"
        )
    if result.verdict is Verdict.CLOSE:
        return f"{counted(len(faults), 'operator')} beyond rounding; the outputs are within tolerance"
    if faults and faults[0].status is Status.FAULT:
        first = f"{shorten(faults[0].op)} at {tensor_label(faults[0].candidate)}"
        return f"{first} is at fault" if len(faults) == 1 else f"{len(faults)} operators are at fault, first {first}"
    return f"{len(failed)} of {counted(len(result.outputs), 'output')} beyond tolerance"


def coverage(*sides: SideSummary) -> str:
    if any(side.observer_effect is None for side in sides):
        return "outputs only"
    paired = " and ".join(f"{side.tensors_paired}/{side.tensors}" for side in sides)
    judged = " and ".join(f"{side.operators_judged}/{side.operators}" for side in sides)
    return f"{paired} tensors paired, {judged} operators judged"


def tensor_label(name: str, width: int = 48) -> str:
    """TFLite's converter joins the paths of all that it fused with semicolons. The first one's layer tells most."""
    if len(name) <= width or ";" not in name:
        return shorten(name, width)
    layer_and_operator = "/".join(name.partition(";")[0].split("/")[-2:])
    return f"…{printable(layer_and_operator)[: width - 2]}…"


def pair_names(reference: str | None, candidate: str | None, width: int = 28) -> str:
    names = [tensor_label(name, width) if name is not None else "(none)" for name in (reference, candidate)]
    return names[0] if reference == candidate else " → ".join(names)


def fed(summary: InputSummary) -> str:
    return "; ".join(filter(None, (f"{summary.dtype}{format_shape(summary.shape)} {summary.values}", summary.mapping)))


def output_remarks(output: OutputResult) -> list[str]:
    remarks = [output.mapping]
    if output.top1_agreement is not None:
        remarks.append(f"top-1 agreement {output.top1_agreement:.2%}".replace(".00%", "%"))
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


def notes(result: Result) -> list[str]:
    sides = (("reference", result.reference), ("candidate", result.candidate))
    moved = [f"the {role}'s by {side.observer_effect:.2g}" for role, side in sides if side.observer_effect]
    observed = [f"Outputs were judged untouched; exposing inner tensors moved {' and '.join(moved)}."] if moved else []
    return [*result.notes, *observed]
