"""Reports as self-contained pages."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from tensorkind.checking.results import Result
from tensorkind.dtypes import format_shape
from tensorkind.repairing.results import Repair
from tensorkind.reports import repair as repair_words
from tensorkind.reports.check import charts, words
from tensorkind.reports.check.labels import Labels
from tensorkind.reports.text import counted, printable

_MOST_PICTURED = 12


def check_html(result: Result) -> str:
    faults = [
        (fault, charts.fault_pictures(fault.example) if fault.example and fault.example.actual.size else None)
        for fault in result.faults[:_MOST_PICTURED]
    ]
    return _page("check.html", result, faults=faults, chart=charts.network_chart(result.layers))


def repair_html(repair: Repair) -> str:
    return _page("repair.html", repair.check, repair=repair, said=repair_words)


def _page(template: str, result: Result, **fields: object) -> str:
    environment = Environment(
        loader=PackageLoader("tensorkind.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    shared = {"frame": charts, "words": words, "counted": counted, "format_shape": format_shape}
    return environment.get_template(template).render(result=result, label=Labels.of(result, 48), **shared, **fields)
