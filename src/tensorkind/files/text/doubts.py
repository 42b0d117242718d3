"""Tables whose cells are all numbers, and that can still be read in two ways."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from tensorkind.files.text.cells import ENDS, counts_rows, has_decimal_comma, is_integer, numbers_columns


class Doubt(NamedTuple):
    """The other reading. The message gives the options for both."""

    message: str
    numbers: Callable[[int, int], int]  # how many it gives, from the rows and columns of the plain reading


def column_numbers(rows: list[list[str]], line: int, *, is_table: bool) -> Iterator[Doubt]:
    """pandas heads columns that have no names 0, 1, 2. `line` is the first row's, from 1."""
    if len(rows) < 2 or not numbers_columns(rows[0]):
        return
    whole = {is_integer(cell) for cells in rows[1:] for cell in cells[:ENDS]}
    # pandas would have written every number of one column with a point, or none.
    if (is_table or False in whole) and not (len(rows[0]) == 1 and len(whole) == 2):
        yield Doubt(
            f"line {line} may be values, or column numbers as pandas writes them; "
            f"give --skip-rows {line - 1} or --skip-rows {line}",
            lambda height, width: (height - 1) * width,
        )


def decimal_commas(lines: list[str]) -> Iterator[Doubt]:
    """A spreadsheet writes no separator in a table of one column."""
    fractions = [line.strip() for line in lines if not is_integer(line.strip())]
    if fractions and all(map(has_decimal_comma, fractions)):
        yield Doubt(
            f"{fractions[0]!r:.40} may be two values, or one with a decimal comma; give --separator , or --decimal ,",
            lambda height, width: height,
        )


def unnamed_columns(rows: list[list[str]], margin: int, ending: int) -> Iterator[Doubt]:
    """Without names, nothing marks pandas' index, or a column of NaN among the empty ones at the edges."""
    first, last = margin + 1, margin + len(rows[0])
    if (margin or ending) and all(_is_as_python_prints(cell) for cells in rows for cell in cells[:ENDS] if cell):
        yield Doubt(
            f"an empty column at the edge may be NaN or nothing; give --columns 1- or --columns {first}-{last}",
            lambda height, width: height * (width + margin + ending),
        )
    index, others = [cells[0] for cells in rows], [cell for cells in rows for cell in cells[1:ENDS] if cell]
    if (
        len(rows) > 1
        and others
        and not any(map(is_integer, others))
        and all(map(is_integer, index))
        and counts_rows(index)
    ):
        yield Doubt(
            f"column {first} counts the rows, so it may be an index or values; "
            f"give --columns {first}-{last} or --columns {first + 1}-{last}",
            lambda height, width: height * (width - 1),
        )


def _is_as_python_prints(cell: str) -> bool:
    with suppress(ValueError):
        return repr(float(cell)) == cell
    return False
