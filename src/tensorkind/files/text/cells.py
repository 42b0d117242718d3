"""Splits lines into cells, tells kinds of cell apart, and finds a file's separator and decimal mark."""

import csv
import re

from tensorkind.errors import InputError
from tensorkind.files.text.numerals import parse_cell

# A spreadsheet's error, such as #NAME? or #DIV/0!, stands in for a value and is no comment.
_COMMENT = re.compile(r'[\s"]*(?://|#(?![^\sa-z,;|]*[A-Z\d][^\sa-z,;|]*(?:[\s,;|]|$)))')
_SIGN = "[-+\N{MINUS SIGN}]?"
# By the decimal mark: a number with the other mark between its thousands.
_GROUPED = {
    ".": re.compile(_SIGN + r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"),
    ",": re.compile(_SIGN + r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?"),
}
_DECIMAL_COMMA = re.compile(_SIGN + r"\d+,\d+(?:[eE][-+]?\d+)?")
# Of a row, the cells at each end that its layout is judged by.
ENDS = 16


class AmbiguousTextError(InputError):
    """Text can be read in two ways. The message gives the option for each."""


def is_comment(line: str) -> bool:
    return _COMMENT.match(line, 0, 200) is not None


def is_integer(cell: str) -> bool:
    return cell.lstrip("+-").isdecimal()


def has_decimal_comma(cell: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(cell) or ("," in cell and _GROUPED[","].fullmatch(cell)))


def counts_rows(column: list[str]) -> bool:
    found = [parse_cell(cell.replace(",", ".")) for cell in column]
    return any(found == list(range(first, first + len(column))) for first in (0, 1))


def numbers_columns(row: list[str]) -> bool:
    return bool(row) and all(cell == str(column) for column, cell in enumerate(row))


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


def find_decimal(cells: list[str], separator: str | None) -> str | None:
    """None where no cell has a comma, and so no number needs rewriting."""
    with_comma = [cell for cell in cells if "," in cell and re.fullmatch(r"[\W\deE]+", cell)]
    with_points = [cell for cell in cells if "." in cell]
    for mark, grouped in _GROUPED.items():
        if any("." in cell and grouped.fullmatch(cell) for cell in with_comma):
            return mark
    if with_comma:
        doubtful = with_comma if all(map(_GROUPED["."].fullmatch, with_comma)) else with_points
    else:
        # Neither %g nor %.3f would print 4 beside 1.200.
        is_mixed = separator != "," and any(map(is_integer, cells))
        doubtful = [cell for cell in with_points if is_mixed and (separator == ";" or cell.endswith("0"))]
        doubtful *= all(map(_GROUPED[","].fullmatch, with_points))
    if doubtful:
        raise AmbiguousTextError(
            f"in {doubtful[0]!r:.40} a mark could stand for decimals or thousands; give --decimal . or --decimal ,"
        )
    return "," if with_comma else None


def with_point(cell: str, decimal: str) -> str:
    """A number with that decimal mark as Python spells it."""
    if _GROUPED[decimal].fullmatch(cell):
        cell = cell.replace("," if decimal == "." else ".", "")
    return cell.replace(decimal, ".") if cell.count(decimal) == 1 else cell
