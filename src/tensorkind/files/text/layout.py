"""Finds, from a file's first lines, which of its lines and columns hold values.

Only what cannot be a value is passed over. What could be either is kept and noted as a `Doubt`, or refused.
"""

import re
from dataclasses import dataclass, field

from tensorkind.dtypes import DType
from tensorkind.files.text import doubts
from tensorkind.files.text.cells import (
    ENDS,
    AmbiguousTextError,
    counts_rows,
    find_decimal,
    find_separator,
    is_integer,
    numbers_columns,
    split,
)
from tensorkind.files.text.doubts import Doubt
from tensorkind.files.text.numerals import parse_cell
from tensorkind.files.text.options import TextOptions

_UNNAMED = ("", "unnamed: 0")
_INDEX_NAMES = ("index", "idx")
# What programs print in place of a value, and whatever begins like one.
_STAND_IN = re.compile(
    r"\W*\d.*|[\W_]*|#.*|[\da-f]{2}|(?:nan|inf)\W.*"
    r"|[-+]?(?:n/?a|null|none|nil|ovf|(?:over|under)flow|err(?:or)?|missing|undefined|[qs]nan)",
    re.IGNORECASE,
)
_LONGEST_TITLE = 400  # characters searched, since the search is quadratic
# A number after a colon or an equals sign, or as the last word.
_NUMBER = r"[-+]?(?:\.?\d[\d.]*(?:e[-+]?\d+)?f?|0x[\da-f]+|nan|inf)"
_LABELLED_VALUE = re.compile(rf"\D[:=][\s(\[{{]*{_NUMBER}(?![\w/:-])|[\s=(\[{{]{_NUMBER}[\s,;)\]}}]*$", re.IGNORECASE)


@dataclass
class Layout:
    separator: str | None  # None stands for spaces and tabs
    first_line: int  # the lines before it are headings
    decimal: str | None = None
    margin: int = 0  # empty cells that begin every line
    ending: int = 0  # and that end it
    columns: slice | None = None  # of the cells between those
    has_names: bool = False
    empty_rows: str | None = None  # "nan" or "skip"; None if that is not known
    hex_digits: int = 0  # of the longest cell, if all are hexadecimal
    doubts: list[Doubt] = field(default_factory=list)


def find_layout(lines: list[str], options: TextOptions, dtype: DType | None, *, is_table: bool) -> Layout:
    """`is_table` says that the file is named as pandas and spreadsheets name theirs."""
    declared = re.fullmatch(r"sep=(.)\s*", lines[0], re.IGNORECASE) if lines else None
    start = bool(declared) if options.skip_rows is None else options.skip_rows
    filled = {at: line for at, line in enumerate(lines) if at >= start and line.strip(" ")}
    mark = options.mark or (declared and declared[1])
    numeric = [line for line in filled.values() if re.match(r"\W*\d", line)] or list(filled.values())[-1:]
    separator = (None if mark == " " else mark) if mark else find_separator(numeric, options.decimal)
    rows = {at: cells for at, line in filled.items() if (cells := split(line, separator))}
    names: list[str] = []
    if options.skip_rows is None:
        names, start = _headings(rows, separator, start)
    data = [cells for at, cells in rows.items() if at >= start and any(cells)]
    layout = Layout(separator, start, options.decimal, has_names=bool(names), empty_rows=options.empty_rows)
    if not data:
        return layout

    layout.columns = options.column_slice()
    if layout.columns is None:
        layout.margin, layout.ending = _padding([names, *data] if names else data)
        width = max(map(len, data)) - layout.ending
        names, data = names[layout.margin : width], [cells[layout.margin : width] for cells in data]
        layout.columns = _without_index(names, data, layout.margin)
    kept = [cells[layout.columns or slice(None)] for cells in data]
    values = [cell for cells in kept for cell in (cells[:ENDS] + cells[ENDS:][-ENDS:]) if cell]
    layout.decimal = layout.decimal or find_decimal(values, separator)
    if values and all(cell.lower().startswith("0x") for cell in values):
        layout.hex_digits = max(map(len, values)) - 2
    # pandas writes NaN as an empty cell, and then every number of that column with a point.
    if names and not any(map(is_integer, values)):
        layout.empty_rows = layout.empty_rows or "nan"
    first_at = next(at for at, cells in rows.items() if at >= start and any(cells))
    if options.skip_rows is None and not names:
        layout.doubts += doubts.column_numbers(data, first_at + 1, is_table=is_table)
    if dtype is None or not dtype.is_integer:
        if not (mark or options.decimal) and len(names) != 2:
            layout.doubts += doubts.decimal_commas(numeric)
        if (is_table or start) and options.columns is None and not names:
            layout.doubts += doubts.unnamed_columns(data, layout.margin, layout.ending)
    return layout


def _is_number(cell: str) -> bool:
    return bool(cell) and parse_cell(cell.replace(",", ".")) is not None


def _headings(rows: dict[int, list[str]], separator: str | None, start: int) -> tuple[list[str], int]:
    """The names of the columns, if there are any, and the first line after them and the titles."""
    listed = [(at, cells) for at, cells in rows.items() if any(cells)]
    width = len(listed[-1][1]) if listed else 0

    def has_number(cells: list[str]) -> bool:
        # The words of a title such as "Layer 3 outputs" are not cells.
        return any(map(_is_number, cells if separator or len(cells) == width else cells[:1]))

    count = next((place for place, (_, cells) in enumerate(listed) if has_number(cells)), 0)
    headings, body = listed[:count], [cells for _, cells in listed[count:]]
    if len(body) > 1 and numbers_columns(body[0][1:]) and not body[0][0] and all(cells[0] for cells in body[1:]):
        return body[0], listed[count][0] + 1  # pandas' numbered columns, beside its index
    if not headings:
        return [], start
    last = headings[-1][1]
    # A separator at the end of every row, but not of the names, adds no column.
    is_names = len(last) == len(body[0]) or (len(last) == len(body[0]) - 1 and not any(row[-1] for row in body))
    is_names = is_names and (len(last) == 1 or 2 * sum(map(bool, last)) > min(len(last), 2) or not last[0])
    for at, cells in headings[-1:] if is_names and len(last) > 1 else headings:
        words = [cell for cell in cells if cell]
        is_rule = re.fullmatch(r"[-=_]{3,}", "".join(words))
        label_then_value = not (is_names and len(words) > 1) and _LABELLED_VALUE.search(
            " ".join(words)[-_LONGEST_TITLE:]
        )
        if not is_rule and (label_then_value or all(map(_STAND_IN.fullmatch, words))):
            raise AmbiguousTextError(
                f"line {at + 1} has {' '.join(words)!r:.60}, which may be a heading or hold a value; "
                f"give --skip-rows {headings[-1][0] + 1} if it is a heading"
            )
    # Empty rows may be NaN below names, but below a title they only set it apart.
    return (last, headings[-1][0] + 1) if is_names else ([], listed[count][0])


def _padding(rows: list[list[str]]) -> tuple[int, int]:
    """How many columns at the left and at the right are empty throughout. The last line need not end as others do."""
    margin = min(next(at for at, cell in enumerate(cells) if cell) for cells in rows)
    endings = [next(at for at, cell in enumerate(reversed(cells)) if cell) for cells in rows]
    widest = max(map(len, rows))
    # A shorter line that ends in a value, such as the last of a C initialiser, has left the separator out.
    return margin, min(ending for ending, cells in zip(endings, rows, strict=True) if ending or len(cells) == widest)


def _without_index(names: list[str], data: list[list[str]], margin: int) -> slice | None:
    """The columns beside those that are headed as an index is."""
    if len(names) < 2:
        return None
    # pandas gives each level of its index a column without a name.
    first = next((at for at, name in enumerate(names) if name.lower() not in _UNNAMED), 0)
    index, last = list(range(first)), len(names)
    if not first and names[0].lower() in _INDEX_NAMES:
        index, first = [0], 1
    elif not first and names[-1].lower() in _INDEX_NAMES:
        index, last = [last - 1], last - 1
    for column in index:
        cells = ["".join(row[column : column + 1]) for row in data]
        are_labels = all(cell and (is_integer(cell) or not _is_number(cell)) for cell in cells)
        if not (counts_rows(cells) or (are_labels and names[column].lower() in _UNNAMED)):
            raise AmbiguousTextError(
                f"column {margin + column + 1} may be an index or values; "
                f"give --columns {margin + 1}-{margin + len(names)} or --columns {margin + first + 1}-{margin + last}"
            )
    return slice(first, last) if index else None
