"""CSV and whitespace-separated text. What we write starts with a comment that gives the type and the shape."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TextIO

import numpy as np

from tensorkind.dtypes import DType, Kind
from tensorkind.errors import InputError
from tensorkind.files import notes
from tensorkind.files.atomic import atomic_file
from tensorkind.files.buffers import Spool
from tensorkind.files.limits import MAX_HEADER_BYTES, fit_shape
from tensorkind.files.tensors import Contents, Hint, Tensor
from tensorkind.files.text.layout import Layout, find_layout
from tensorkind.files.text.numerals import (
    TEXT_SPAN,
    Spelling,
    format_floats,
    format_integers,
    narrow,
    parse_cells,
    parse_plain,
    parts_of,
    with_inferred_type,
)
from tensorkind.files.values import ItemValues, spans
from tensorkind.numerics.arrays import Array

NOTES_PREFIX = "# tensorkind: "
_BLOCK = 1 << 20
_HEAD = 1 << 16
# A spreadsheet runs a cell that starts with one of these; an apostrophe before it makes it text.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


@dataclass
class _Table:
    """Counts the rows and checks their lengths as they are read."""

    any_lengths: bool
    rows: int = 0
    width: int = 0
    open_cells: int = 0  # of a line that goes on in the next block
    short_line: int = 0

    def add(self, line: int, cells: int, rows: int = 1) -> None:
        cells, self.open_cells = cells + self.open_cells, 0
        if not cells:
            return
        self.width = self.width or cells
        self.rows += rows
        # Only the last line of a wrapped list may be short.
        if not self.any_lengths and (self.short_line or cells > self.width or (cells < self.width and rows > 1)):
            raise InputError(
                f"line {self.short_line or line} does not have {self.width} values, as the first row has; "
                "give a shape if the lines are only wrapped"
            )
        self.short_line = line if cells < self.width else 0


def read(path: Path, hint: Hint) -> Contents:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            metadata = {}
            if file.read(len(NOTES_PREFIX)) == NOTES_PREFIX:
                metadata = notes.from_text(file.readline(MAX_HEADER_BYTES))
            if record := notes.records(metadata).get(""):
                hint = Hint(*notes.declared(record))
            if hint.dtype and hint.dtype.kind is Kind.STRING:
                return Contents([_read_strings(file, hint, ours=bool(record))], metadata, untyped=not record)
        parse = partial(_read_numbers, path, hint.shape)
        return Contents([parse(hint.dtype) if hint.dtype else with_inferred_type(parse)], metadata, untyped=not record)
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text; save it as UTF-8") from None


def write(path: Path, contents: Contents) -> None:
    stored = notes.encode(contents, lambda tensor: replace(tensor, name=""), single=True)
    (tensor,) = stored.tensors
    separator = {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower(), " ")
    described = {"": {"dtype": tensor.dtype.name, "shape": tensor.shape}} | notes.records(stored.metadata)
    with atomic_file(path) as file:
        if not contents.untyped:
            text = notes.to_text({**stored.metadata, **notes.entry(described)})
            file.write(f"{NOTES_PREFIX}{_JSON_STRING.sub(_without_formulas, text)}\n".encode())
        for text in _string_lines(tensor) if tensor.dtype.kind is Kind.STRING else _number_lines(tensor, separator):
            file.write(text.encode())


def _without_formulas(string: re.Match[str]) -> str:
    return re.sub(r"[,;=+@|]", lambda mark: f"\\u{ord(mark[0]):04x}", string[0])


def _number_lines(tensor: Tensor, separator: str) -> Iterator[str]:
    part, count = parts_of(tensor.dtype)
    width = count * (tensor.shape[-1] if len(tensor.shape) > 1 else 1)
    values = tensor.open()
    for start, stop in spans(tensor.size, TEXT_SPAN):
        numbers = values.flat(start, stop).view(part.numpy)
        cells = format_floats(numbers, Spelling()) if part.is_float else format_integers(numbers)
        pieces = [separator] * (2 * len(cells))
        pieces[::2] = cells
        ends = slice(2 * (-(start * count + 1) % width) + 1, None, 2 * width)
        pieces[ends] = ["\n"] * len(pieces[ends])
        yield "".join(pieces)


def _string_lines(tensor: Tensor) -> Iterator[str]:
    values = tensor.open()
    for start, stop in spans(tensor.size, TEXT_SPAN):
        texts = values.flat(start, stop).tolist()
        if not all(isinstance(text, str) for text in texts):
            raise InputError("a text file cannot hold strings of bytes; use .npy or .pb")
        lines = io.StringIO()
        rows = (["'" * text.startswith(_FORMULA_STARTS) + text] for text in texts)
        csv.writer(lines, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(rows)
        yield lines.getvalue()


def _read_strings(file: TextIO, hint: Hint, *, ours: bool) -> Tensor:
    if not ours:
        file.seek(0)
    csv.field_size_limit(MAX_HEADER_BYTES)
    try:
        texts = [cell.removeprefix("'") if ours else cell for row in csv.reader(file) for cell in row]
    except csv.Error as error:
        raise InputError(str(error)) from None
    shape = fit_shape((-1,) if hint.shape is None else hint.shape, len(texts), f"{len(texts):,} strings")
    return Tensor.of("", np.array(texts, object).reshape(shape))


def _read_numbers(path: Path, shape: tuple[int, ...] | None, dtype: DType) -> Tensor:
    part, parts = parts_of(dtype)
    table, spool, count = _Table(any_lengths=shape is not None), Spool(), 0
    with path.open(encoding="utf-8-sig") as file:
        has_notes = file.read(len(NOTES_PREFIX)) == NOTES_PREFIX
        file.readline() if has_notes else file.seek(0)
        head = "\n" * has_notes + file.read(_HEAD)
        lines = head.split("\n")
        layout = find_layout(lines[:-1] if len(head) >= _HEAD and len(lines) > 3 else lines)
        file.seek(0)
        for _ in range(layout.first_line):
            file.readline()
        line = layout.first_line + 1
        for block, ends_line in _blocks(file, layout.separator):
            wide = _parse_block(block, ends_line, line, layout, part, table)
            spool.write(narrow(wide, part))
            count, line = count + wide.size, line + block.count("\n")
    if count % parts:
        raise InputError(f"it holds {count:,} numbers, but each {dtype} takes {parts}")
    if shape is not None:
        shape = fit_shape(shape, count // parts, f"{count:,} numbers")
    elif not count:
        raise InputError("it holds no numbers")
    else:
        grid = (table.rows, (table.width - (layout.index_column is not None)) // parts)
        shape = grid if min(grid) > 1 and math.prod(grid) * parts == count else (count // parts,)
    return Tensor("", dtype, shape, partial(ItemValues, dtype, shape, spool.finish()))


def _blocks(file: TextIO, separator: str | None) -> Iterator[tuple[str, bool]]:
    """Whole lines; or, with False, part of a line that is longer than a block."""
    rest = ""
    while more := file.read(_BLOCK):
        text = rest + more
        mark = "\n" if "\n" in text else separator or " "
        block, found, rest = text.rpartition(mark)
        if found:
            yield block + "\n" * (mark == "\n"), mark == "\n"
        elif len(rest) > _BLOCK:
            raise InputError(f"it has {len(rest):,} characters without a separator; expected numbers")
    yield rest, True


def _parse_block(block: str, ends_line: bool, line: int, layout: Layout, dtype: DType, table: _Table) -> Array:
    rows_before = table.rows
    irregular = layout.margin or (table.open_cells and "\n" in block)
    wide = None if irregular else parse_plain(block.split("\n"), layout.separator, dtype)
    if wide is not None:
        widths = [wide.shape[1]] * len(wide) if layout.index_column is not None else []
        if ends_line:
            table.add(line, wide.shape[1], len(wide))
        else:
            table.open_cells += wide.size
    else:
        rows = [(number, cells) for number, text in enumerate(block.split("\n"), line) if (cells := layout.cells(text))]
        widths = [len(cells) for _, cells in rows]
        cells = [cell.replace(",", ".") if layout.separator != "," else cell for _, row in rows for cell in row]
        wide = parse_cells(cells, dtype, lambda at: f"line {rows[np.searchsorted(np.cumsum(widths), at, 'right')][0]}")
        for number, row in rows if ends_line else ():
            table.add(number, len(row))
        table.open_cells += 0 if ends_line else len(cells)
    if ends_line:
        table.add(line, 0)
    if layout.index_column is None:
        return wide.reshape(-1)
    if min(widths, default=layout.index_column + 2) < max(layout.index_column + 1, 2):
        raise InputError("a row has an index and no value, or no index")
    firsts = np.cumsum([layout.index_column, *widths])[:-1]
    if not ends_line or not np.isin(wide.flat[firsts] - np.arange(rows_before, table.rows), (0, 1)).all():
        raise InputError("its index column does not count the rows in order")
    return np.delete(wide, firsts)
