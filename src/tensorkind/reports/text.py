"""What all reports share: names made safe to print, plain tables, and strict JSON."""

from __future__ import annotations

import json
import math
import shutil
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table

_UNBOUNDED_WIDTH = 160


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a file cannot drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shorten(name: str, width: int = 48) -> str:
    """A printable name with its middle left out if it is long; both ends tell tensors apart."""
    name = printable(name)
    return name if len(name) <= width else f"{name[: width // 2 - 1]}…{name[-(width - width // 2) :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def table(*headers: str) -> Table:
    """A borderless table that folds its cells on a narrow terminal. A header that starts with > aligns right."""
    from rich.table import Table

    result = Table(box=None, pad_edge=False, header_style="bold", show_header=any(h.strip(">") for h in headers))
    for header in headers:
        result.add_column(
            header.removeprefix(">"), justify="right" if header.startswith(">") else "left", overflow="fold"
        )
    return result


def render(*renderables: RenderableType, stream: TextIO | None = None) -> str:
    """The text for `stream`, coloured if that is a terminal. Strings are never read as markup."""
    import io

    from rich.console import Console

    terminal = stream is not None and stream.isatty()
    buffer = io.StringIO()
    width = shutil.get_terminal_size((_UNBOUNDED_WIDTH, 24)).columns
    console = Console(
        file=buffer,
        force_terminal=terminal,
        force_jupyter=False,
        width=width,
        markup=False,
        emoji=False,
        highlight=False,
    )
    for renderable in renderables:
        console.print(renderable)
    return "".join(line.rstrip() + "\n" for line in buffer.getvalue().splitlines())


def to_json(document: object) -> str:
    """Strict JSON: NaN and the infinities, which it lacks, become null."""
    return json.dumps(_finite(document), indent=2, allow_nan=False)


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
