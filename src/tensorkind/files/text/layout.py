"""Finds where the numbers are in text as people and spreadsheets save it: separator, headings, index column."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass

from tensorkind.errors import InputError
from tensorkind.files.text.numerals import parse_cell

COMMENT = ("#", "//")
_MAX_HEADINGS = 20
_INDEX_TITLES = ("", "index", "idx", "unnamed: 0")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_STARTS_AS_NUMBER = re.compile(r"[-+.]*\d")


@dataclass(frozen=True)
class Layout:
    separator: str | None = None  # None stands for any whitespace
    first_line: int = 0  # the lines before it are headings
    margin: int = 0  # empty columns at the left
    index_column: int | None = None  # one that only counts the rows

    def cells(self, line: str) -> list[str]:
        """Without the margin and the empty cells at the end. A blank line or a comment has none."""
        cells = _split(line, self.separator)
        if not any(cells[: self.margin]):
            del cells[: self.margin]
        return cells


def find_layout(lines: list[str]) -> Layout:
    """From the first lines of a file."""
    declared = re.fullmatch(r"sep=(.)\s*", lines[0], re.IGNORECASE) if lines else None
    filled = [(number, line) for number, line in enumerate(lines) if _split(line.strip(",;|\t "), None)][
        bool(declared) :
    ]
    if not filled:
        return Layout(first_line=len(lines))
    body = [line for _, line in filled if _STARTS_AS_NUMBER.match(line.lstrip('",;|\t '))] or [filled[-1][1]]
    separator = declared[1] if declared else _separator(body[-50:])
    rows = [(number, _split(line, separator)) for number, line in filled[: _MAX_HEADINGS + 50]]
    headings = next((at for at, (_, cells) in enumerate(rows[:_MAX_HEADINGS]) if not _is_heading(cells)), 0)
    data = [cells for _, cells in rows[headings:] if cells]
    margin = min((next(at for at, cell in enumerate(cells) if cell) for cells in data), default=0)
    titles = rows[headings - 1][1][margin:] if headings else []
    data = [cells[margin:] for cells in data]
    if separator != ",":
        _refuse_grouping([cell for cells in data for cell in cells])
    # pandas numbers the columns too, and leaves the corner empty.
    if len(data) > 1 and not data[0][0] and data[0][1:] == [str(column) for column in range(len(data[0]) - 1)]:
        return Layout(separator, rows[headings][0] + 1, margin, 0)
    return Layout(separator, rows[headings][0], margin, _index_column(titles, data))


def _index_column(titles: list[str], data: list[list[str]]) -> int | None:
    for column, title in enumerate(titles):
        if title.lower() in _INDEX_TITLES and len(titles) > 1:
            found = [parse_cell("".join(cells[column : column + 1]).replace(",", ".")) for cells in data]
            if any(found == list(range(first, first + len(data))) for first in (0, 1)):
                return column
    return None


def _separator(lines: list[str]) -> str | None:
    text = re.sub(r'"[^"\n]*"', "0", "\n".join(lines))
    for mark in ";|":
        if mark in text:
            return mark
    if "\t" in text and not re.search(r",\s|,$|\S +\S", text):
        return "\t"
    return "," if "," in text else None


def _split(line: str, separator: str | None) -> list[str]:
    if line.lstrip().startswith(COMMENT) and not line.lstrip().upper().startswith(
        ("#N/A", "#DIV", "#NUM", "#VALUE", "#REF")
    ):
        return []
    if separator is None:
        return line.replace('"', " ").split()
    try:
        cells = (
            next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if '"' in line
            else line.split(separator)
        )
    except csv.Error as error:
        raise InputError(f"a line has a quotation mark that is not closed ({error})") from None
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_heading(cells: list[str]) -> bool:
    """A title or a row of column names. A row of numbers with a stray word in it is neither."""
    words = [cell for cell in cells if cell]
    numbers = sum(parse_cell(word.replace(",", ".")) is not None for word in words)
    if not words or _STARTS_AS_NUMBER.match(words[0]) or words[0].upper() in ("NA", "N/A", "#N/A", "NULL", "NONE", "-"):
        return False
    return parse_cell(words[0]) is None and 2 * numbers <= len(words) and (not numbers or len(words[0]) > 3)


def _refuse_grouping(cells: list[str]) -> None:
    with_comma = [cell for cell in cells if "," in cell]
    doubtful = with_comma if all(map(_GROUPED.fullmatch, with_comma)) else [cell for cell in cells if "." in cell]
    if doubtful:
        raise InputError(
            f"in {doubtful[0]!r:.40} a mark could stand for decimals or thousands; "
            "save it with decimal points and without thousands separators"
        )
