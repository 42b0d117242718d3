"""Element types as tables and as JSON."""

from rich.console import RenderableType

from tensorkind.dtypes import ECOSYSTEMS, SCALARS, DType, Kind
from tensorkind.reports.text import table

OVERVIEW_ECOSYSTEMS = ("onnx", "tflite", "tosa", "safetensors", "winml")


def type_facts(dtype: DType) -> dict[str, object]:
    facts: dict[str, object] = {"name": dtype.name, "kind": dtype.kind, "bits": dtype.bits, "lanes": dtype.lanes}
    if dtype.kind is not Kind.STRING:
        facts |= {"min": dtype.min, "max": dtype.max}
    if layout := dtype.float_format:
        facts |= {
            "eps": layout.eps,
            "smallest_normal": layout.smallest_normal,
            "smallest_positive": layout.smallest_positive,
            "infinity": layout.has_infinity,
            "nan": layout.has_nan,
        }
    return facts | {role: getattr(dtype, role).name for role in ("storage", "compute", "accumulator")}


def type_document(dtype: DType) -> dict[str, object]:
    spellings = {
        name: ecosystem.entries[dtype.name]._asdict()
        for name, ecosystem in ECOSYSTEMS.items()
        if dtype.name in ecosystem.entries
    }
    return type_facts(dtype) | {"ecosystems": spellings}


def overview_rows() -> list[list[str]]:
    """A header, then a row for each scalar type."""
    rows = [["type", "bits", "min", "max", *OVERVIEW_ECOSYSTEMS]]
    for dtype in SCALARS.values():
        limits = ("", "") if dtype.kind is Kind.STRING else (_brief(dtype.min), _brief(dtype.max))
        entries = (ECOSYSTEMS[name].entries.get(dtype.name) for name in OVERVIEW_ECOSYSTEMS)
        rows.append(
            [dtype.name, str(dtype.bits or ""), *limits, *(entry.spelling if entry else "-" for entry in entries)]
        )
    return rows


def overview() -> list[RenderableType]:
    header, *rows = overview_rows()
    listing = table(header[0], *(f">{title}" for title in header[1:4]), *header[4:])
    for row in rows:
        listing.add_row(*row)
    return [
        listing,
        "",
        "Add x1 to x4 for a vector, as in uint8x4. `tensorkind types NAME` shows every spelling of one.",
    ]


def details(dtype: DType) -> list[RenderableType]:
    facts = table("", "")
    for fact, value in type_facts(dtype).items():
        facts.add_row(fact.replace("_", " "), ("yes" if value else "no") if isinstance(value, bool) else str(value))
    spellings = table("ecosystem", "spelling", "code")
    for name, ecosystem in ECOSYSTEMS.items():
        if entry := ecosystem.entries.get(dtype.name):
            spellings.add_row(name, entry.spelling, "" if entry.code is None else str(entry.code))
        else:
            nearest = ecosystem.nearest_lossless(dtype)
            spellings.add_row(name, f"none; {nearest} holds it" if nearest else "none", "", style="dim")
    return [facts, "", spellings]


def _brief(limit: float) -> str:
    return f"{limit:g}" if abs(limit) < 1e6 else f"{limit:.2g}"
