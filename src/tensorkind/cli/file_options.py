"""Options that the commands for tensor files share."""

import re
from typing import Annotated

import typer

from tensorkind.errors import InputError

DTypeOption = Annotated[str | None, typer.Option("--dtype", metavar="TYPE", help="The type of a raw or text file.")]
ShapeOption = Annotated[
    str | None, typer.Option("--shape", metavar="N,N", help="The shape of a raw or text file; one size may be -1.")
]
ClusterOption = Annotated[
    str | None, typer.Option("--cluster", metavar="ADDRESS", help="Share a checkpoint's shards out on a Dask cluster.")
]


def parse_sizes(text: str | None, option: str = "--shape") -> tuple[int, ...] | None:
    """Reads 1,3,224, [1, 3, 224] or 1x3x224."""
    if text is None:
        return None
    try:
        return tuple(int(size) for size in re.split(r"[\s,xX]+", text.strip("[]() ")) if size)
    except ValueError:
        raise InputError(f"{option} is {text!r}; expected whole numbers with commas between them.") from None
