"""Where the command's words go: results to standard output, errors and progress to standard error."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tensorkind.jobs import Progress

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


def write(text: str) -> None:
    _put(sys.stdout, text)


def _put(stream: TextIO | None, text: str) -> None:
    """A reader that has left, as `head` does, or that never was, does not change the exit status."""
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
    except OSError as error:
        # Python flushes once more as it exits, and would then give a status of its own.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def show(*renderables: RenderableType) -> None:
    from tensorkind.reports.text import render

    write(render(*renderables, stream=sys.stdout))


def show_json(document: object) -> None:
    from tensorkind.reports.text import to_json

    write(to_json(document) + "\n")


def print_note(message: str) -> None:
    from tensorkind.reports.text import printable

    _put(sys.stderr, printable(message) + "\n")


def print_error(message: str) -> None:
    print_note(f"tensorkind: {message}")


@contextmanager
def progress(label: str) -> Iterator[Progress]:
    with stages(label) as start:
        yield start(label)


@contextmanager
def stages(first: str) -> Iterator[Callable[[str], Progress]]:
    """A bar on standard error, if that is a terminal, which vanishes when the work is done. Each stage restarts it."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda label: lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress as Bar

    with Bar(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(first, total=None)

        def start(label: str) -> Progress:
            bar.reset(task, description=label)
            return lambda done, total: bar.update(task, completed=done, total=total)

        yield start
