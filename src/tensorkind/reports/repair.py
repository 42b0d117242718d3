"""A repair's report: for the terminal, and as JSON."""

import json
from dataclasses import asdict, fields

from rich.console import RenderableType
from rich.text import Text

from tensorkind.checking.results import Result
from tensorkind.repairing.results import OperatorHarm, Repair, TradeOff
from tensorkind.reports.check import words
from tensorkind.reports.check.json import check_document
from tensorkind.reports.check.labels import Labels
from tensorkind.reports.check.terminal import check_report, section
from tensorkind.reports.files.words import size_text
from tensorkind.reports.text import counted, printable, shorten, table

VERSION = 1
_MOST_HARMFUL, _MOST_RANGES = 5, 3


def headline(repair: Repair) -> str:
    if not repair.ok:
        which = "only the whole reference meets" if repair.trade_offs[-1].meets_target else "no mix of the two meets"
        return f"{which} the target ({repair.target})"
    kept = len(repair.keep_float)
    done = f"keep {counted(kept, 'operator')} in float to meet" if kept else "the candidate already meets"
    return f"{done} the target ({repair.target})"


def labels(repair: Repair, width: int) -> Labels:
    return Labels([*(harm.reference for harm in repair.harms), *(r.reference for r in repair.check.ranges)], width)


def by_harm(repair: Repair) -> list[OperatorHarm]:
    return sorted(repair.harms, key=lambda harm: (not harm.is_faulty, -harm.share))


def trade_off_table(repair: Repair) -> tuple[list[str], list[tuple[TradeOff, list[str]]]]:
    """Its headers, and each row's cells."""
    is_choice = any(row.top1_agreement is not None for row in repair.trade_offs)
    headers = ["in float", "weights", "arithmetic in float", "SNR", "against variation", *["top-1", "KL"] * is_choice]
    rows = []
    for row in repair.trade_offs:
        cells = [str(row.operators), size_text(row.size_bytes), words.share(min(row.arithmetic_share, 1))]
        cells += map(words.decibels, (row.snr_db, row.variation_snr_db))
        choices = words.share(row.top1_agreement or 0), "-" if row.kl is None else f"{row.kl:.2g}"
        rows.append((row, [*cells, *choices * is_choice]))
    return headers, rows


def measured_on(repair: Repair) -> str:
    if repair.held_out_samples:
        return f"{counted(repair.held_out_samples, 'sample')} that the search did not use"
    return f"the {counted(repair.search_samples, 'sample')} of the search"


def mark(row: TradeOff) -> str:
    return "→" if row.is_chosen else "✓" if row.meets_target else "✗"


def as_list(names: list[str]) -> str:
    """As Python and JSON both read it."""
    return json.dumps(names, ensure_ascii=False)


def advice(repair: Repair) -> list[str]:
    label = labels(repair, 48)
    firsts = {each.reference: each for each in reversed(repair.recalibrate)}
    shown = [each for each in repair.recalibrate if firsts[each.reference] is each][:_MOST_RANGES]
    remarks = [f"{label(each.reference)}: {words.range_remark(each)}" for each in shown]
    return [
        "Ranges are a cause, so recalibrating, or a scale of its own for each part, is the better remedy.",
        *remarks,
    ] * bool(remarks)


def repair_report(repair: Repair) -> list[RenderableType]:
    headers, cells = trade_off_table(repair)
    rows = table("", *(f">{header}" for header in headers))
    for row, texts in cells:
        rows.add_row(mark(row), *texts, style="bold" * row.is_chosen)
    harmful, label = (
        table("", "operator", "writes", ">share of the loss", ">weights", ">activations"),
        labels(repair, 44),
    )
    for harm in (harm for harm in by_harm(repair)[:_MOST_HARMFUL] if harm.share or harm.is_faulty):
        shares = map(words.share, (harm.share, harm.weights_share, harm.share - harm.weights_share))
        where = shorten(harm.module, 44) if harm.module else label(harm.reference)
        harmful.add_row("✗" if harm.is_faulty else "→" * harm.is_kept, shorten(harm.op, 24), where, *shares)
    verdict = ("REPAIRED", "bold green") if repair.ok else ("NOT REPAIRED", "bold red")
    names = Text(printable(f"keep_float = {as_list(repair.keep_float)}"))
    return [
        Text.assemble(verdict, ": ", (headline(repair), "bold")),
        *section(f"The trade-off, on {measured_on(repair)}", rows),
        *(section("The most harm to the outputs", harmful) if harmful.row_count else ()),
        *(section("Recalibrate", *map(Text, map(printable, said))) if (said := advice(repair)) else ()),
        *([Text(), names] if repair.keep_float else []),
        *(Text(printable(note), "dim") for note in repair.notes),
    ]


def writing_report(mixed: Result) -> list[RenderableType]:
    path = printable(mixed.candidate.model)
    if mixed.ok:
        return [
            "",
            Text(f"Wrote {path}. Its check on all {counted(mixed.samples, 'sample')}: {mixed.verdict}.", "bold"),
        ]
    return [
        "",
        Text(f"{path} was not written, since the mixed model fails its check.", "bold red"),
        *check_report(mixed),
    ]


def repair_document(repair: Repair, mixed: Result | None = None) -> dict[str, object]:
    """`mixed` is the check of the mixed model."""
    plain = {field.name: getattr(repair, field.name) for field in fields(Repair)}
    listed = {name: list(map(asdict, plain[name])) for name in ("harms", "trade_offs", "recalibrate")}
    checks = {"check": check_document(repair.check), "mixed": None if mixed is None else check_document(mixed)}
    return {"version": VERSION, "summary": headline(repair), **plain, **listed, **checks}
