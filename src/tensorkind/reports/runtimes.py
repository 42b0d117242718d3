"""The runtimes of this machine, as a table and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict

from rich.console import RenderableType
from rich.text import Text

from tensorkind.reports.text import printable, table
from tensorkind.runtimes.survey import RuntimeStatus


def show(statuses: Sequence[RuntimeStatus]) -> list[RenderableType]:
    listing = table("runtime", "models", "version", "kernels and providers")
    for status in statuses:
        formats = " ".join(f".{name}" for name in status.formats)
        if status.problem:
            listing.add_row(status.name, formats, Text("missing", "yellow"), printable(status.problem))
        else:
            listing.add_row(status.name, formats, status.version, ", ".join(status.providers))
    places = [f"{status.name} is in {printable(status.location)}" for status in statuses if status.location]
    return [listing, *([""] if places else []), *(Text(place, "dim") for place in places)]


def document(statuses: Sequence[RuntimeStatus]) -> dict[str, object]:
    return {"runtimes": [asdict(status) | {"available": status.available} for status in statuses]}
