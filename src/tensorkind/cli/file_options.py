"""Options that the commands for tensor files share."""

import re
from typing import Annotated, Any, Literal

import typer

from tensorkind.errors import InputError

DTypeOption = Annotated[str | None, typer.Option("--dtype", metavar="TYPE", help="The type of a raw or text file.")]
ShapeOption = Annotated[
    str | None, typer.Option("--shape", metavar="N,N", help="The shape of a raw or text file; one size may be -1.")
]
SeparatorOption = Annotated[
    str | None, typer.Option("--separator", metavar="MARK", help="Between a text file's values: a mark, tab or space.")
]
DecimalOption = Annotated[
    str | None, typer.Option("--decimal", metavar="MARK", help="A text file's decimal mark: . or ,")
]
SkipRowsOption = Annotated[
    int | None, typer.Option("--skip-rows", metavar="N", help="The lines of a text file before its first value.")
]
ColumnsOption = Annotated[
    str | None, typer.Option("--columns", metavar="N-N", help="A text file's columns of values, from 1: 2, 2-5 or 2-.")
]
EmptyRowsOption = Annotated[
    Literal["nan", "skip"] | None, typer.Option("--empty-rows", help="What a text file's row of empty cells is.")
]
ClusterOption = Annotated[
    str | None, typer.Option("--cluster", metavar="ADDRESS", help="Share a checkpoint's shards out on a Dask cluster.")
]


def description(context: typer.Context) -> dict[str, Any]:
    """What the command's options say about a raw or text file, as `load` takes it."""
    names = ("dtype", "separator", "decimal", "skip_rows", "columns", "empty_rows")
    return {name: context.params[name] for name in names} | {"shape": parse_sizes(context.params["shape"])}


def parse_sizes(text: str | None, option: str = "--shape") -> tuple[int, ...] | None:
    """Reads 1,3,224, [1, 3, 224] or 1x3x224."""
    if text is None:
        return None
    try:
        return tuple(int(size) for size in re.split(r"[\s,xX]+", text.strip("[]() ")) if size)
    except ValueError:
        raise InputError(f"{option} is {text!r}; expected whole numbers with commas between them.") from None
