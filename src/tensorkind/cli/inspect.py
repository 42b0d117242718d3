from typing import Annotated

import typer

from tensorkind.cli import file_options, options
from tensorkind.cli.output import JsonFlag, progress, show, show_json


def command(
    context: typer.Context,
    file: Annotated[str, typer.Argument(help="A model, or a tensor file or folder.")],
    names: Annotated[
        list[str] | None, typer.Argument(help="Globs for the tensors, or a model's weights, to show.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="TARGET",
            help="As winml, web, tosa, litert or hip sees it; exits with 1 if it cannot bind it.",
        ),
    ] = None,
    signature: options.Signature = None,
    values: Annotated[
        bool | None,
        typer.Option(
            "--stats/--no-stats", help="Read values for statistics.  [default: small files and named tensors]"
        ),
    ] = None,
    dtype: file_options.DTypeOption = None,
    shape: file_options.ShapeOption = None,
    separator: file_options.SeparatorOption = None,
    decimal: file_options.DecimalOption = None,
    skip_rows: file_options.SkipRowsOption = None,
    columns: file_options.ColumnsOption = None,
    empty_rows: file_options.EmptyRowsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a model's inputs, outputs and operators, or a tensor file's contents."""
    from tensorkind.errors import InputError
    from tensorkind.files.store import is_tensor_file, load

    if target and is_tensor_file(file):
        raise InputError(f"{file} is a tensor file; --for shows how a target binds a model.")
    if target or not (is_tensor_file(file) or names or values):
        _inspect_model(file, target, signature, as_json)
        return
    from tensorkind.reports.files.contents import listing, listing_document

    opened = load(file, mmap=True, **file_options.description(context))
    with progress("Reading") as advance:
        describe = listing_document if as_json else listing
        described = describe(opened, names=names or (), values=values, progress=advance)
    if isinstance(described, dict):
        show_json(described)
    else:
        show(*described)


def _inspect_model(file: str, target: str | None, signature: str | None, as_json: bool) -> None:
    from tensorkind.models.formats import read_graph
    from tensorkind.models.targets import view_for
    from tensorkind.reports import model, targets
    from tensorkind.runtimes.registry import choose

    choice = choose(file)
    graph = read_graph(choice.content, label=choice.label, signature=signature)
    view = view_for(graph, target) if target else None
    if as_json:
        show_json(targets.document(view) if view else model.model_document(graph))
    else:
        show(*(targets.show(view) if view else model.model_report(graph)))
    raise typer.Exit(1 if view and not view.ok else 0)
