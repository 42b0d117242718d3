"""A check's report for one screen: the verdict, then the faults and their neighbours, not every layer."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tensorkind.checking.judging.status import Status, Verdict
from tensorkind.checking.record import Recording
from tensorkind.checking.results import InputSummary, Layer, Result
from tensorkind.reports.check import words
from tensorkind.reports.check.labels import Labels
from tensorkind.reports.text import counted, printable, shorten, table

_COLOURS = {Verdict.IDENTICAL: "green", Verdict.AGREE: "green", Verdict.CLOSE: "yellow"}
_MARKS = {Status.FAULT: ("✗", "red"), Status.CLOSE: ("~", "yellow"), Status.UNJUDGED: ("?", "dim")}
_MOST_ROWS, _MOST_FAULTS, _MOST_CLOSE, _MOST_NOISY = 4, 3, 8, 3


def check_report(result: Result) -> list[RenderableType]:
    sides = table("", "")
    for role, side in (("reference", result.reference), ("candidate", result.candidate)):
        sides.add_row(role, f"{shorten(side.model, 46)}@{shorten(side.kernels)}")
    sides.add_row("compared", words.coverage(result.reference, result.candidate))
    verdict = Text.assemble(
        (result.verdict.upper(), f"bold {_COLOURS.get(result.verdict, 'red')}"), ": ", (words.headline(result), "bold")
    )
    return [
        verdict,
        sides,
        *(
            section("Found by the search", *map(Text, map(printable, found)))
            if (found := words.discoveries(result))
            else ()
        ),
        *_operators(result),
        *_outputs(result),
        *_inputs(result.inputs, f"Fed {counted(result.samples, 'sample')}, seed {result.seed}"),
        *(Text(printable(note), "dim") for note in words.notes(result)),
    ]


def recording_report(recording: Recording) -> list[RenderableType]:
    held = "the output" if recording.outputs_alone else "inputs and outputs"
    held += f", with {counted(recording.layers, 'inner tensor')}," if recording.layers else ""
    outputs = table("", "")
    for spec in recording.outputs:
        outputs.add_row(shorten(spec.name), str(spec))
    return [
        Text(printable(f"Wrote {held} of {recording.model} to {recording.path}"), "bold"),
        *_inputs(recording.inputs, f"Fed {counted(recording.samples, 'sample')}"),
        *section("Outputs", outputs),
    ]


def section(title: str, *body: RenderableType) -> list[RenderableType]:
    return ["", Text(title, "bold"), *(_indented(part) for part in body)]


def _indented(part: RenderableType, depth: int = 2) -> RenderableType:
    return Padding(part, (0, 0, 0, depth), expand=False)


def _more(count: int, where: str = "--json") -> list[RenderableType]:
    return [Text(f"and {count} more; {where} lists all", "dim")] if count > 0 else []


def _inputs(inputs: Sequence[InputSummary], title: str) -> list[RenderableType]:
    rows = table("", "")
    label = Labels((name for each in inputs for name in (each.reference, each.candidate) if name is not None), 28)
    for summary in inputs[:_MOST_ROWS]:
        rows.add_row(label.pair(summary.reference, summary.candidate), printable(words.fed(summary)))
    return section(title, rows, *_more(len(inputs) - _MOST_ROWS))


def _outputs(result: Result) -> list[RenderableType]:
    shown = sorted(result.outputs, key=lambda output: -output.verdict.rank)[:_MOST_ROWS]
    label = Labels.of(result, 28)
    lines: list[RenderableType] = []
    for output in shown:
        mark = ("✓ ", "green") if output.ok else ("✗ ", "red")
        figures = f"{words.decibels(output.snr_db)}, max error {words.number(output.max_abs_error)}"
        figures += f" (tolerance: {output.tolerance})"
        figures = "missing" if output.candidate is None else "identical" if output.identical else figures
        figures = f"failed (tolerance: {output.tolerance})" if figures.startswith("-,") else figures
        lines.append(
            Text.assemble(
                mark,
                label.pair(output.reference, output.candidate),
                "  ",
                figures,
            )
        )
        # Where an operator is named, its cause says more than the output's.
        causes = [
            cause.text
            for cause in output.causes[:1]
            if not result.faults or cause.kind in ("missing", "shape", "fused", "blank", "unjudged", "refused")
        ]
        remarks = [*causes, *words.output_remarks(output)]
        lines += [_indented(Text(printable("; ".join(remarks)), "dim"))] if remarks else []
    return section("Outputs", *lines, *_more(len(result.outputs) - len(shown)))


def _layer_table(layers: Sequence[Layer], label: Labels) -> Table:
    has_modules = any(layer.module for layer in layers)
    rows = table("", *["module"] * has_modules, "operator", "writes", ">own SNR", ">rounding", ">max error")
    rows.columns[2 + has_modules].overflow = "ellipsis"
    for place, layer in enumerate(layers):
        is_same = place > 0 and layers[place - 1].module == layer.module and not layer.status.is_named
        mark, style = _MARKS.get(layer.status, ("", ""))
        clipped = f" ({layer.clipped_share:.1%} clipped)" if layer.clipped_share >= 0.001 else ""
        figures = words.own_error(layer)
        rows.add_row(
            mark,
            *[shorten("" if is_same else layer.module or "", 40)] * has_modules,
            shorten(layer.op, 24),
            label(layer.candidate),
            *figures[:2],
            figures[2] + clipped,
            style=style,
        )
    return rows


def _details(faults: Sequence[Layer], label: Labels, causes: int) -> list[Text]:
    lines = []
    for fault in faults:
        said = [
            *(cause.text for cause in fault.causes[:causes]),
            words.grouping(fault) * (causes > 1),
            words.against_float64(fault),
        ]
        if any(said) or fault.source:
            subject = (
                words.origin(fault) if fault.module else " ".join(filter(None, (label(fault.candidate), fault.source)))
            )
            lines.append(Text(printable(": ".join(filter(None, (subject, "; ".join(filter(None, said))))))))
    return lines


def _operators(result: Result) -> Iterator[RenderableType]:
    faults, label = result.faults, Labels.of(result, 36)
    if ranges := words.lossy_ranges(result)[:_MOST_NOISY]:
        rows = table("operator", "writes", ">real range", ">quantised range", ">leaves")
        for found in ranges:
            ends = words.interval(found.real), words.interval(found.quantized)
            rows.add_row(shorten(found.op, 24), label(found.candidate), *ends, words.decibels(found.snr_db))
        remarks = [Text(printable(f"{label(found.candidate)}: {words.range_remark(found)}")) for found in ranges]
        yield from section("Where the signal went", rows, *remarks)
    if not faults:
        if result.noisiest and not ranges:
            rules = [
                (layer, cause) for layer in result.noisiest for cause in layer.causes if cause.kind != "accumulator"
            ][:1]
            hints = [Text(printable(f"{label(layer.candidate)}: {c.text}")) for layer, c in rules]
            yield from section(
                "Operators that add the most noise", _layer_table(result.noisiest[:_MOST_NOISY], label), *hints
            )
    elif faults[0].status is Status.CLOSE:
        worst = sorted(faults, key=lambda layer: layer.snr_db - layer.explained_snr_db)[:_MOST_CLOSE]
        shown = [layer for layer in faults if layer in worst]
        hints = _details(worst[:1], label, 1)
        yield from section(
            "Operators beyond rounding", _layer_table(shown, label), *hints, *_more(len(faults) - len(shown))
        )
    else:
        shown = list(faults[:_MOST_FAULTS])
        names = {layer.candidate for layer in shown}
        for fault in shown:
            reader = next((layer.candidate for layer in result.layers if fault.candidate in layer.reads), "")
            names |= {*fault.reads[:1], reader}
        nearby = [layer for layer in result.layers if layer.candidate in names]
        details = _details(shown, label, 2)
        lesser = len(result.with_status(Status.CLOSE))
        details += [Text(f"{counted(lesser, 'other operator')} somewhat beyond rounding", "dim")] if lesser else []
        yield from section(
            "Faults and their neighbours", _layer_table(nearby, label), *details, *_more(len(faults) - len(shown))
        )
