from typing import Annotated

import typer

from tensorkind.cli.output import JsonFlag, show, show_json


def command(
    name: Annotated[str | None, typer.Argument(help="Any spelling of a type, or a code with --in.")] = None,
    ecosystem: Annotated[
        str | None, typer.Option("--in", metavar="ECOSYSTEM", help="Read NAME as this ecosystem does.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the element types, or show one in every ecosystem's spelling."""
    from tensorkind.dtypes import SCALARS, dtype
    from tensorkind.errors import InputError
    from tensorkind.reports import types

    if name is None:
        if as_json:
            show_json([types.type_document(scalar) for scalar in SCALARS.values()])
        else:
            show(*types.overview())
        return
    if name.isdecimal() and ecosystem is None:
        raise InputError(f"The code {name} means nothing without its ecosystem; add one, as in --in onnx.")
    chosen = dtype(int(name) if name.isdecimal() else name, ecosystem)
    if as_json:
        show_json(types.type_document(chosen))
    else:
        show(*types.details(chosen))
