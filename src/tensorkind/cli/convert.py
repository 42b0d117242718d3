import re
from typing import Annotated, Literal

import typer

from tensorkind.cli import file_options
from tensorkind.cli.output import JsonFlag, progress, show_json, write
from tensorkind.errors import InputError


def command(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="IN", help="A tensor file, a folder, a model or an image.")],
    output: Annotated[str, typer.Argument(metavar="OUT", help="Its suffix gives the format.")],
    to: Annotated[
        str | None, typer.Option(metavar="TYPE", help="A type, or a block format such as mxfp4, for floating tensors.")
    ] = None,
    axes: Annotated[
        str | None, typer.Option(metavar="ORDER", help="Transpose the tensors of this rank: 0,2,3,1 or NCHW:NHWC.")
    ] = None,
    include: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Change only these tensors, and copy the rest.")
    ] = None,
    exclude: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Copy these tensors unchanged.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Write only these tensors.")] = None,
    all_types: Annotated[bool, typer.Option("--all-types", help="Let --to cast integers and booleans too.")] = False,
    rounding: Annotated[
        Literal["nearest_even", "nearest_away", "toward_zero", "up", "down"] | None,
        typer.Option(help="How a cast rounds. Ties go to even by default."),
    ] = None,
    overflow: Annotated[
        Literal["error", "saturate", "infinity", "nan", "wrap"], typer.Option(help="What a value out of range becomes.")
    ] = "error",
    underflow: Annotated[
        Literal["error", "zero"], typer.Option(help="Whether a tensor may lose its whole signal to rounding.")
    ] = "error",
    bare: Annotated[bool, typer.Option("--bare", help="Drop metadata, scales and the comment line of text.")] = False,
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
    """Change a tensor file's format, types or axis order."""
    from tensorkind.files.convert.conversion import convert
    from tensorkind.reports.files.conversion import conversion_document, conversion_lines

    with progress("Converting") as advance:
        result = convert(
            source,
            output,
            to=to,
            axes=_parse_axes(axes),
            include=include or (),
            exclude=exclude or (),
            only=only or (),
            all_types=all_types,
            rounding=rounding,
            overflow=overflow,
            underflow=underflow,
            bare=bare,
            **file_options.description(context),
            cluster=cluster,
            progress=advance,
        )
    if as_json:
        show_json(conversion_document(result))
    else:
        write("\n".join(conversion_lines(result)) + "\n")


def _parse_axes(text: str | None) -> tuple[int, ...] | None:
    layouts = re.fullmatch(r"([A-Z]+):([A-Z]+)", (text or "").upper())
    if layouts is None:
        return file_options.parse_sizes(text, "--axes")
    before, after = layouts.groups()
    if sorted(before) != sorted(after):
        raise InputError(f"--axes is {text!r}; expected the same letters on both sides, as in NCHW:NHWC.")
    return tuple(map(before.index, after))
