from typing import Annotated

import typer

from tensorkind.cli import file_options
from tensorkind.cli.output import JsonFlag, progress, show_json, write


def command(
    context: typer.Context,
    a: Annotated[str, typer.Argument(metavar="A", help="The reference: a tensor file, a folder or a model.")],
    b: Annotated[str, typer.Argument(metavar="B", help="What to compare with it, in any format.")],
    rtol: Annotated[float | None, typer.Option(help="Relative tolerance. The types give the default.")] = None,
    atol: Annotated[float | None, typer.Option(help="Absolute tolerance; --atol 0 asks for equal values.")] = None,
    ulps: Annotated[float | None, typer.Option(help="Tolerance in steps of the coarser type.")] = None,
    include: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Compare only these tensors.")] = None,
    exclude: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Leave these tensors out.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="List every tensor.")] = False,
    dtype: file_options.DTypeOption = None,
    shape: file_options.ShapeOption = None,
    separator: file_options.SeparatorOption = None,
    decimal: file_options.DecimalOption = None,
    skip_rows: file_options.SkipRowsOption = None,
    columns: file_options.ColumnsOption = None,
    empty_rows: file_options.EmptyRowsOption = None,
    cluster: file_options.ClusterOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare two tensor files. Exits with 0 if they agree, 1 if they differ, and 2 if that cannot be told."""
    from tensorkind.files.diff.file_diff import diff
    from tensorkind.reports.files.diff import diff_document, diff_lines

    with progress("Comparing") as advance:
        result = diff(
            a,
            b,
            rtol=rtol,
            atol=atol,
            ulps=ulps,
            include=include or (),
            exclude=exclude or (),
            **file_options.description(context),
            cluster=cluster,
            progress=advance,
        )
    if as_json:
        show_json(diff_document(result))
    else:
        write("\n".join(diff_lines(result, everything=everything)) + "\n")
    raise typer.Exit(0 if result.ok else 2 if result.doubt else 1)
