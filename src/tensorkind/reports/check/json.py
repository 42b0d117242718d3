"""A check's report as a JSON document. Its fields are documented, so removing or changing one raises the version."""

from dataclasses import asdict, fields

from tensorkind.checking.results import Layer, Result
from tensorkind.reports.check.words import headline

VERSION = 1


def check_document(result: Result) -> dict[str, object]:
    return {
        "version": VERSION,
        "verdict": result.verdict,
        "summary": headline(result),
        "compared": result.compared,
        "samples": result.samples,
        "seed": result.seed,
        "is_invented": result.is_invented,
        "reference": asdict(result.reference),
        "candidate": asdict(result.candidate),
        "inputs": list(map(asdict, result.inputs)),
        "outputs": [{"ok": output.ok, **asdict(output)} for output in result.outputs],
        "faults": list(map(_layer, result.faults)),
        "noisiest": [layer.candidate for layer in result.noisiest],
        "layers": list(map(_layer, result.layers)),
        "ranges": list(map(asdict, result.ranges)),
        "tried": result.tried,
        "discoveries": list(map(asdict, result.discoveries)),
        "notes": result.notes,
    }


def _layer(layer: Layer) -> dict[str, object]:
    plain = {field.name: getattr(layer, field.name) for field in fields(layer) if field.name != "example"}
    return plain | {"causes": list(map(asdict, layer.causes))}
