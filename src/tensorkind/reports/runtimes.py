"""The runtimes of this machine, as a table and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict

from rich.console import RenderableType
from rich.text import Text

from tensorkind.reports.text import printable, table
from tensorkind.runtimes.survey import RuntimeStatus, Trial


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


def show_trials(trials: Sequence[Trial]) -> list[RenderableType]:
    listing = table("", "model", "rule", "")
    for trial in trials:
        mark = Text("FAILED", "red") if trial.problem else Text("ok", "green")
        listing.add_row(mark, printable(trial.model), trial.rule, printable(trial.problem or ""))
    return [listing, "", f"{sum(not trial.problem for trial in trials)} of {len(trials)} passed."]


def trials_document(trials: Sequence[Trial]) -> dict[str, object]:
    return {"ok": not any(trial.problem for trial in trials), "trials": list(map(asdict, trials))}
