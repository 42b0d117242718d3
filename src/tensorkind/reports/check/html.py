"""A check's report as one self-contained page."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from tensorkind.checking.results import Result
from tensorkind.dtypes import format_shape
from tensorkind.reports.check import charts as check_charts
from tensorkind.reports.check import words as check_words
from tensorkind.reports.check.labels import Labels
from tensorkind.reports.text import counted, printable

_MOST_PICTURED = 12


def check_html(result: Result) -> str:
    environment = Environment(
        loader=PackageLoader("tensorkind.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    faults = [
        (fault, check_charts.fault_pictures(fault.example) if fault.example and fault.example.actual.size else None)
        for fault in result.faults[:_MOST_PICTURED]
    ]
    return environment.get_template("check.html").render(
        result=result,
        faults=faults,
        chart=check_charts.network_chart(result.layers),
        frame=check_charts,
        label=Labels.of(result, 48),
        words=check_words,
        counted=counted,
        format_shape=format_shape,
    )
