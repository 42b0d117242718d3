"""Splits lines into cells, and finds the marks that a file separates cells and decimals with."""

from __future__ import annotations

import csv
import re

from tensorkind.errors import InputError

# A spreadsheet's error, such as #NAME? or #DIV/0!, stands in for a value and is no comment.
_COMMENT = re.compile(r'[\s"]*(?://|#(?![^\sa-z,;|]*[A-Z\d][^\sa-z,;|]*(?:[\s,;|]|$)))')
_SIGN = "[-+\N{MINUS SIGN}]?"
# By the decimal mark: a number with the other mark between its thousands.
_GROUPED = {
    ".": re.compile(_SIGN + r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"),
    ",": re.compile(_SIGN + r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?"),
}
DECIMAL_COMMA = re.compile(_SIGN + r"\d+,\d+(?:[eE][-+]?\d+)?")


class AmbiguousTextError(InputError):
    """Text can be read in two ways. The message gives the option for each."""


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def split(line: str, separator: str | None) -> list[str]:
    """None separates at spaces and tabs. A blank line has no cells."""
    if '"' in line:
        text = line if separator else line.replace("\t", " ").strip()
        try:
            cells = next(csv.reader([text], delimiter=separator or " ", skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"a line cannot be split into cells ({error})") from None
    elif separator is None or separator not in line:
        # A no-break space stays, since it separates thousands.
        return list(filter(None, [line.strip()] if separator else line.strip().replace("\t", " ").split(" ")))
    else:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def find_separator(lines: list[str], decimal: str | None) -> str | None:
    """From lines of values. Semicolons and tabs go before commas, which may be decimal ones."""
    text = re.sub(r'"[^"\n]*"', "0", "\n".join(lines))
    for mark in ";|":
        if mark in text:
            return mark
    if "\t" in text and not re.search(r",\s|,$|\S +\S", text):
        return "\t"
    return "," if "," in text and decimal != "," else None


def find_decimal(cells: list[str]) -> str | None:
    """None where no cell has a comma, and so no number needs rewriting."""
    with_comma = [cell for cell in cells if "," in cell and re.fullmatch(r"[\W\d]*\d[\W\deE]*", cell)]
    if not with_comma:
        return None
    for mark, grouped in _GROUPED.items():
        if any("." in cell and grouped.fullmatch(cell) for cell in with_comma):
            return mark
    doubtful = with_comma if all(map(_GROUPED["."].fullmatch, with_comma)) else [c for c in cells if "." in c]
    if doubtful:
        raise AmbiguousTextError(
            f"in {doubtful[0]!r:.40} a mark could stand for decimals or thousands; give --decimal . or --decimal ,"
        )
    return ","


def with_point(cell: str, decimal: str) -> str:
    """A number with that decimal mark as Python spells it."""
    if _GROUPED[decimal].fullmatch(cell):
        cell = cell.replace("," if decimal == "." else ".", "")
    return cell.replace(decimal, ".") if cell.count(decimal) == 1 else cell
