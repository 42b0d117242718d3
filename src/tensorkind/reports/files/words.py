"""Wording that the reports on tensor files share."""

from tensorkind.reports.text import shorten

DOCUMENT_VERSION = 1


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def name_text(name: str, width: int = 64) -> str:
    return shorten(name, width) if name else "(no name)"
