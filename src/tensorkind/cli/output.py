"""Where the command's words go: results to standard output, errors and progress to standard error."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rich.console import RenderableType

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
# Called with the work done so far and the total.
Advance = Callable[[int, int], None]


def write(text: str) -> None:
    """Prints to standard output. A reader that has left, as `head` does, does not change the exit status."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show(*renderables: RenderableType) -> None:
    from tensorkind.reports.text import render

    write(render(*renderables, stream=sys.stdout))


def show_json(document: object) -> None:
    from tensorkind.reports.text import to_json

    write(to_json(document) + "\n")


def print_note(message: str) -> None:
    from tensorkind.reports.text import printable

    print(printable(message), file=sys.stderr)


def print_error(message: str) -> None:
    print_note(f"tensorkind: {message}")


@contextmanager
def progress(label: str) -> Iterator[Advance]:
    """A bar on standard error, if that is a terminal, which vanishes when the work is done."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
