"""CSV and whitespace-separated text. What we write starts with a comment that gives the type and the shape."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from tensorkind.dtypes import Kind
from tensorkind.errors import InputError
from tensorkind.files import notes
from tensorkind.files.atomic import atomic_file
from tensorkind.files.limits import MAX_HEADER_BYTES, fit_shape
from tensorkind.files.tensors import Contents, Hint, Tensor
from tensorkind.files.text.numerals import (
    TEXT_SPAN,
    Spelling,
    format_floats,
    format_integers,
    parts_of,
)
from tensorkind.files.text.table import read_numbers
from tensorkind.files.values import spans

NOTES_PREFIX = "# tensorkind: "
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
# A spreadsheet runs a cell that starts with one of these; an apostrophe before it makes it text.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def read(path: Path, hint: Hint) -> Contents:
    # Numbers are ASCII, so a heading in another encoding does no harm. Strings must be exact.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        has_notes = file.read(len(NOTES_PREFIX)) == NOTES_PREFIX
        metadata = notes.from_text(file.readline(MAX_HEADER_BYTES)) if has_notes else {}
        if record := notes.records(metadata).get(""):
            hint = Hint(*notes.declared(record))
        if hint.dtype and hint.dtype.kind is Kind.STRING:
            tensor = _read_strings(path, hint, ours=bool(record))
        else:
            tensor = read_numbers(file, hint, is_table=path.suffix.lower() in _SEPARATORS)
    return Contents([tensor], metadata, untyped=not record)


def write(path: Path, contents: Contents) -> None:
    stored = notes.encode(contents, lambda tensor: replace(tensor, name=""), single=True)
    (tensor,) = stored.tensors
    separator = _SEPARATORS.get(path.suffix.lower(), " ")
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


def _read_strings(path: Path, hint: Hint, *, ours: bool) -> Tensor:
    csv.field_size_limit(MAX_HEADER_BYTES)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = islice(file, hint.text.skip_rows or ours, None)
            rows = csv.reader(lines, delimiter=hint.text.mark or ("\t" if path.suffix.lower() == ".tsv" else ","))
            columns = hint.text.column_slice() or slice(None)
            texts = [cell.removeprefix("'") if ours else cell for row in rows for cell in row[columns]]
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text; save it as UTF-8") from None
    except csv.Error as error:
        raise InputError(str(error)) from None
    shape = fit_shape((-1,) if hint.shape is None else hint.shape, len(texts), f"{len(texts):,} strings")
    return Tensor.of("", np.array(texts, object).reshape(shape))
