"""Reads the numbers of a text file in blocks, once its layout is known."""

import math
import re
import string
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import TextIO

import numpy as np

from tensorkind.dtypes import SCALARS, DType
from tensorkind.errors import InputError
from tensorkind.files.buffers import Spool
from tensorkind.files.limits import fit_shape
from tensorkind.files.tensors import Hint, Tensor
from tensorkind.files.text.cells import AmbiguousTextError, is_comment, split, with_point
from tensorkind.files.text.layout import Layout, find_layout
from tensorkind.files.text.numerals import (
    NotANumberError,
    narrow,
    parse_cells,
    parse_plain,
    parts_of,
    with_inferred_type,
)
from tensorkind.files.values import ItemValues
from tensorkind.numerics.arrays import Array

_BLOCK = 1 << 20
# The layout comes from this many lines, or from fewer long ones.
_HEAD_LINES, _FEWEST_HEAD_LINES, _HEAD_CHARACTERS = 100, 6, 1 << 16
_IN_A_NUMBER = string.ascii_letters + string.digits + "+-."


def read_numbers(file: TextIO, hint: Hint, *, is_table: bool) -> Tensor:
    head = _head(file, hint.text.skip_rows or 0)
    if any("\0" in line for line in head):
        raise InputError("it is not UTF-8 text; save it as UTF-8")
    layout = find_layout(head, hint.text, hint.dtype, is_table=is_table)
    if hint.provisional:
        layout.doubts.clear()
    if layout.doubts and hint.shape is None:
        raise AmbiguousTextError(layout.doubts[0].message)
    parse = partial(_read_as, file, layout, hint)
    return parse(hint.dtype) if hint.dtype else with_inferred_type(parse)


def _head(file: TextIO, skipped: int) -> list[str]:
    """The first lines, with comments as blank ones. A very long line loses its middle."""
    file.seek(0)
    lines: list[str] = []
    counted = characters = 0
    while counted < (_HEAD_LINES if characters < _HEAD_CHARACTERS else _FEWEST_HEAD_LINES) and (
        line := file.readline(_BLOCK)
    ):
        piece, tail = line, ""
        while len(piece) == _BLOCK and not piece.endswith("\n"):
            piece = file.readline(_BLOCK)
            tail = (tail + piece)[-_HEAD_CHARACTERS:]
        if tail:
            line = line.rstrip(_IN_A_NUMBER) + tail.lstrip(_IN_A_NUMBER).lstrip(", ;|\t")
        lines.append("" if is_comment(line) else line.removesuffix("\n"))
        if len(lines) > skipped + _HEAD_CHARACTERS:
            break
        if len(lines) > skipped and lines[-1]:
            counted, characters = counted + 1, characters + len(line)
    return lines


def _read_as(file: TextIO, layout: Layout, hint: Hint, dtype: DType) -> Tensor:
    part, parts = parts_of(dtype)
    stored = _bits_of(part, layout.hex_digits) if hint.dtype and layout.hex_digits and part.is_float else part
    table, spool, count = _Table(layout, stored, hint), Spool(), 0
    file.seek(0)
    for _ in islice(file, layout.first_line):
        pass
    for block, ends_line in _blocks(file, layout.separator):
        wide = table.parse(block, ends_line)
        spool.write(narrow(wide, stored))
        count += wide.size
    table.finish()
    shape, columns = hint.shape, count // max(table.rows, 1)
    for doubt in layout.doubts:
        # A shape settles a doubt only in favour of the plain reading, so it never makes a line or a value vanish.
        if shape is None or not _fits(shape, parts, count) or _fits(shape, parts, doubt.numbers(table.rows, columns)):
            raise AmbiguousTextError(doubt.message)
    if count % parts:
        raise InputError(f"it holds {count:,} numbers, but each {dtype} takes {parts}")
    if shape is not None:
        shape = fit_shape(shape, count // parts, f"{count:,} numbers")
    elif not count:
        raise InputError("it holds no numbers")
    else:
        grid = (table.rows, columns // parts)
        is_grid = min(grid) > 1 and not table.short_line and math.prod(grid) * parts == count
        shape = grid if is_grid else (count // parts,)
    return Tensor("", dtype, shape, partial(ItemValues, dtype, shape, spool.finish()))


def _fits(shape: tuple[int, ...], parts: int, count: int) -> bool:
    size = parts * math.prod(shape)
    return count % size == 0 if size < 0 else count == size


def _bits_of(dtype: DType, digits: int) -> DType:
    """The integer type that a hexadecimal dump of floats is parsed as."""
    if 4 * digits != dtype.bits:
        raise InputError(
            f"it holds hexadecimal numbers of {4 * digits} bits, which are not the bit patterns of {dtype}; "
            "give the type that was dumped with --dtype"
        )
    return SCALARS[f"uint{dtype.bits}"]


def _blocks(file: TextIO, separator: str | None) -> Iterator[tuple[str, bool]]:
    """Whole lines; or, with False, part of a line that is longer than a block."""
    rest = ""
    while more := file.read(_BLOCK):
        text = rest + more
        mark = "\n" if "\n" in text else separator or (" " if " " in text else "\t")
        block, found, rest = text.rpartition(mark)
        if found and (mark == "\n" or len(more) == _BLOCK):
            yield block, mark == "\n"
        elif len(rest) > _BLOCK:
            raise InputError(f"it has {len(rest):,} characters without a separator; expected numbers")
        else:
            rest = text
    yield rest, True


class _Table:
    """Parses block after block, counting the rows and checking their lengths."""

    def __init__(self, layout: Layout, dtype: DType, hint: Hint) -> None:
        self._layout, self._dtype, self._hint = layout, dtype, hint
        self._may_wrap = not layout.has_names and layout.columns is None
        self._line = layout.first_line + 1
        self._width = 0
        self._open_cells = 0  # of a line that goes on in the next block
        self._in_comment = False  # that goes on in the next block
        self._empty_run: list[int] = []  # the lines of the empty rows since the last value
        self.rows = 0
        self.short_line = 0

    def parse(self, block: str, ends_line: bool) -> Array:
        lines = block.split("\n")
        wide = self._parse_plain(block, lines, ends_line)
        if wide is None:
            wide = self._parse_cells(lines, ends_line)
        self._line += len(lines) - (not ends_line)
        return wide.reshape(-1)

    def finish(self) -> None:
        # Spreadsheets leave such rows below a table.
        if len(self._empty_run) > 1 and self._hint.text.empty_rows is None:
            self._refuse_empty_row(self._empty_run[0])

    def _parse_plain(self, block: str, lines: list[str], ends_line: bool) -> Array | None:
        layout = self._layout
        is_part = self._open_cells or not ends_line
        if layout.margin or self._in_comment or not block.isascii() or (is_part and (len(lines) > 1 or layout.columns)):
            return None
        if layout.decimal == "," and "." not in block and layout.separator != ",":
            lines = block.replace(",", ".").split("\n")
        elif layout.decimal == ",":
            return None
        if layout.ending and ends_line:
            lines = [line.rstrip().removesuffix(layout.separator or "") for line in lines]
        wide = parse_plain(lines, layout.separator, self._dtype)
        if wide is None or (layout.ending and len(wide) < sum(map(bool, block.split("\n")))):
            return None
        self._empty_run.clear()
        if ends_line:
            self._count(self._line, wide.shape[1], len(wide))
        else:
            self._open_cells += wide.size
        return wide[:, layout.columns or slice(None)]

    def _parse_cells(self, lines: list[str], ends_line: bool) -> Array:
        rows = [self._cells(number, line, ends_line) for number, line in enumerate(lines, self._line)]
        cells = [cell or "nan" for row in rows for cell in row]
        if decimal := self._layout.decimal:
            cells = [with_point(cell, decimal) for cell in cells]

        def line_of(at: int) -> int:
            return self._line + int(np.searchsorted(np.cumsum(list(map(len, rows))), at, "right"))

        try:
            return parse_cells(
                cells, self._dtype, lambda at: f"line {line_of(at)}", bit_patterns=bool(self._hint.dtype)
            )
        except NotANumberError as error:
            remedy = "--columns leaves out labels, and --skip-rows headings"
            if re.search(r",|\d\s+[-\d]", cells[error.position][:80]):
                remedy = "--separator and --decimal say how the file is written"
            raise InputError(f"{error}, or nan for a missing one. {remedy}") from None

    def _cells(self, number: int, line: str, ends_line: bool) -> list[str]:
        """The values of a line, or of the part of it that this block has."""
        layout, before = self._layout, self._open_cells
        if self._in_comment or (not before and is_comment(line)):
            self._in_comment = not ends_line
            return []
        cells = split(line, layout.separator) or [""] * bool(before and layout.separator)
        is_empty = not (before or any(cells))
        if not before and not any(cells[: layout.margin]):
            del cells[: layout.margin]
        for _ in range(layout.ending if ends_line else 0):
            if cells and not cells[-1]:
                cells.pop()
        if is_empty and (not cells or layout.empty_rows == "skip" or (self._width or len(cells)) != len(cells)):
            return []
        if is_empty and layout.empty_rows is None:
            return self._refuse_empty_row(number)
        self._empty_run = [*self._empty_run[:1], number] if is_empty else []
        if ends_line:
            self._count(number, len(cells))
        else:
            self._open_cells += len(cells)
        if layout.columns is None:
            return cells
        start, stop = layout.columns.start, layout.columns.stop
        return cells[max(start - before, 0) : stop and max(stop - before, 0)]

    def _refuse_empty_row(self, line: int) -> list[str]:
        if self._hint.provisional:
            return []
        raise AmbiguousTextError(
            f"line {line} has only empty cells, which may be NaN or nothing; give --empty-rows nan or --empty-rows skip"
        )

    def _count(self, line: int, cells: int, rows: int = 1) -> None:
        cells, self._open_cells = cells + self._open_cells, 0
        if not cells:
            return
        self._width = self._width or cells
        self.rows += rows
        columns = self._layout.columns
        if columns and cells < (columns.stop or columns.start + 1):
            raise InputError(f"line {line} ends after column {cells}, before the columns of values do")
        if self._may_wrap and self._hint.shape is not None:
            return
        # Only the last line of a wrapped list may be short.
        if self.short_line or cells > self._width or (cells < self._width and (rows > 1 or not self._may_wrap)):
            remedy = "; give --shape if the lines are only wrapped" * self._may_wrap
            raise InputError(
                f"line {self.short_line or line} does not have {self._width} values, as the first row has{remedy}"
            )
        self.short_line = line if cells < self._width else 0
