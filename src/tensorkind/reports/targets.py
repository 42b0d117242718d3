"""A model as a deployment target sees it, in the terminal and as JSON."""

from collections.abc import Mapping

from rich.console import RenderableType
from rich.text import Text

from tensorkind.models.targets import Feature, TargetView
from tensorkind.reports.text import printable, shorten, table

_LABELS = {
    "tensor_kind": "TensorKind",
    "tensor_type": "TensorType",
    "dtype": "DType",
    "data_type": "hipDataType",
    "c_type": "C type",
    "c_code": "C code",
    "ir_version": "IR version",
    "max_ir_version": "max IR version",
    "quantized_range": "quantised range",
    "typed_array_fallback": "without Float16Array",
}


def show(view: TargetView) -> list[RenderableType]:
    model = printable(view.model)
    verdict = (
        Text(f"{view.title} can bind every input and output of {model}", "bold green")
        if view.ok
        else Text(f"{view.title} cannot take {model}", "bold red")
    )
    lines: list[RenderableType] = [verdict, *(f"  {printable(line)}" for line in (*view.problems, *view.notes))]
    if view.facts:
        lines += ["", _listing(view.facts)]
    for side, features in (("Input", view.inputs), ("Output", view.outputs)):
        for feature in features:
            heading = Text.assemble((f"{side} {shorten(feature.name)}", "bold"), f"  {printable(str(feature.spec))}")
            lines += ["", heading + Text("  cannot be bound" if feature.problem else "", "red")]
            lines += [_listing(feature.facts)] if feature.facts else []
    return lines


def document(view: TargetView) -> dict[str, object]:
    return {
        "model": view.model,
        "target": view.target,
        "ok": view.ok,
        "problems": list(view.problems),
        "notes": list(view.notes),
        **view.facts,
        "inputs": list(map(_feature_document, view.inputs)),
        "outputs": list(map(_feature_document, view.outputs)),
    }


def _feature_document(feature: Feature) -> dict[str, object]:
    about = {"name": feature.name, "declared": str(feature.spec), "description": feature.spec.description}
    return {**about, **feature.facts, "ok": feature.problem is None, "problem": feature.problem}


def _listing(facts: Mapping[str, object]) -> RenderableType:
    listing = table("", "")
    for fact, value in facts.items():
        if value is None or isinstance(value, bool):
            value = {None: "none", True: "yes", False: "no"}[value]
        shown = f"{value:.6g}" if isinstance(value, float) else printable(str(value))
        listing.add_row(f"  {_LABELS.get(fact, fact.replace('_', ' '))}", shown)
    return listing
