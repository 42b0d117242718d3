"""A model as a deployment target sees it, in the terminal and as JSON."""

from collections.abc import Mapping

from rich.console import RenderableType
from rich.text import Text

from tensorkind.graphs.targets import Feature, TargetView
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
        lines.append(f"  {_listed(view.facts)}")
    listing = table("", "name", "declared", f"for {view.title}")
    for side, features in (("input", view.inputs), ("output", view.outputs)):
        for feature in features:
            seen = Text(_listed(feature.facts))
            if feature.problem:
                seen.append(f"{'; ' if feature.facts else ''}cannot be bound", "red")
            listing.add_row(side, shorten(feature.name), printable(str(feature.spec)), seen)
    return [*lines, "", listing]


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


def _listed(facts: Mapping[str, object]) -> str:
    def phrase(fact: str, value: object) -> str:
        label = _LABELS.get(fact, fact.replace("_", " "))
        if fact == "descriptor":
            return str(value)
        if isinstance(value, bool):
            return f"{label} {'yes' if value else 'no'}"
        return f"{label} {'none' if value is None else format(value, '.6g' if isinstance(value, float) else '')}"

    return printable(", ".join(phrase(fact, value) for fact, value in facts.items()))
