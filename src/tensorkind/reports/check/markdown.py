"""A check's report as GitHub-flavoured Markdown, for a job summary or a pull request."""

import re
from collections.abc import Iterable, Sequence

from tensorkind.checking.results import Layer, Result
from tensorkind.reports.check import words
from tensorkind.reports.check.labels import Labels
from tensorkind.reports.text import counted, printable

_MOST_ROWS, _MOST_NOISY = 20, 5


def _text(text: str) -> str:
    """Names come from files. None may become markup, a link or a mention."""
    escaped = re.sub(r"[\\`*_\[\]|#~!$]", r"\\\g<0>", printable(text).replace("&", "&amp;"))
    escaped = escaped.replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"@|:(?=//)|(?<=www)\.", r"\g<0>&#8203;", escaped)


def _table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in rows]
    more = ["", f"And {len(lines) - _MOST_ROWS} more."] if len(lines) > _MOST_ROWS else []
    head = ["", f"### {title}", "", f"| {' | '.join(headers)} |", "|---" * len(headers) + "|"]
    return [*head, *lines[:_MOST_ROWS], *more] if lines else []


def _layers(title: str, layers: Sequence[Layer], label: Labels) -> list[str]:
    has_origins = any(map(words.origin, layers))
    rows = (
        (
            *[words.origin(layer)] * has_origins,
            layer.op,
            label(layer.candidate),
            *words.own_error(layer),
            "; ".join(filter(None, (*(cause.text for cause in layer.causes[:2]), words.against_float64(layer)))),
        )
        for layer in layers
    )
    headers = ("Operator", "Writes", "Own SNR", "Rounding explains", "Max error", "Likely cause")
    return _table(title, (*["Module"] * has_origins, *headers), rows)


def check_markdown(result: Result) -> str:
    sides = (("Reference", result.reference), ("Candidate", result.candidate))
    label = Labels.of(result, 60)
    ranges = (
        (
            found.op,
            label(found.candidate),
            words.interval(found.real),
            words.interval(found.quantized),
            words.range_remark(found),
        )
        for found in words.lossy_ranges(result)[:_MOST_NOISY]
    )
    outputs = (
        (
            "✓" if output.ok else "✗",
            label.pair(output.reference, output.candidate),
            words.decibels(output.snr_db),
            words.number(output.max_abs_error),
            output.tolerance,
            "; ".join([*(cause.text for cause in output.causes[:1]), *words.output_remarks(output)]),
        )
        for output in sorted(result.outputs, key=lambda output: output.ok)
    )
    inputs = ((label.pair(each.reference, each.candidate), words.fed(each)) for each in result.inputs)
    lines = [
        f"## tensorkind: {result.verdict}",
        "",
        f"**{result.verdict.capitalize()}**: {_text(words.headline(result))}.",
        "",
        *(f"- {role}: {_text(side.model)} on {_text(side.kernels)}; {words.coverage(side)}" for role, side in sides),
        *(line for found in words.discoveries(result) for line in ("", _text(found))),
        *(
            _layers("Faults", result.faults, label)
            or _layers("Operators that add the most noise", result.noisiest[:_MOST_NOISY], label)
        ),
        *_table("Where the signal went", ("Operator", "Writes", "Real range", "Quantised range", "Remarks"), ranges),
        *_table("Outputs", ("", "Output", "SNR", "Max error", "Tolerance", "Remarks"), outputs),
        *_table(f"Fed {counted(result.samples, 'sample')}, seed {result.seed}", ("Input", "Values"), inputs),
        *(line for note in words.notes(result) for line in ("", _text(note))),
    ]
    return "\n".join(lines) + "\n"
