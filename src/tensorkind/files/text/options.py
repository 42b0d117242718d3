"""What a user can say about a text file whose layout is ambiguous."""

import re
from dataclasses import dataclass

from tensorkind.errors import InputError

_SEPARATORS = {"space": " ", "tab": "\t", "\\t": "\t"}


@dataclass(frozen=True)
class TextOptions:
    """None leaves a matter to the file's first lines."""

    separator: str | None = None  # a space stands for any whitespace
    decimal: str | None = None  # the other of point and comma then separates thousands
    skip_rows: int | None = None  # the lines before the first value
    columns: str | None = None  # those with values, counted from 1: "2", "2-5" or "2-"
    empty_rows: str | None = None  # what a row of empty cells is: "nan" or "skip"

    def __post_init__(self) -> None:
        if self.separator is not None and not re.fullmatch(r'[^\w"\r\n.+-]', self.mark or ""):
            raise InputError(f"--separator is {self.separator!r}; expected one mark such as ';', or tab or space.")
        if self.decimal not in (None, ".", ",") or (self.decimal and self.decimal == self.mark):
            raise InputError(f"--decimal is {self.decimal!r}; expected '.' or ',', and not the separator.")
        if self.skip_rows is not None and self.skip_rows < 0:
            raise InputError(f"--skip-rows is {self.skip_rows}; expected 0 or more.")
        if self.empty_rows not in (None, "nan", "skip"):
            raise InputError(f"--empty-rows is {self.empty_rows!r}; expected nan or skip.")
        self.column_slice()

    @property
    def mark(self) -> str | None:
        return self.separator and _SEPARATORS.get(self.separator, self.separator)

    def column_slice(self) -> slice | None:
        if self.columns is None:
            return None
        if found := re.fullmatch(r"([1-9]\d*)(-)?((?<=-)[1-9]\d*)?", str(self.columns)):
            first, last = int(found[1]), int(found[3]) if found[3] else None if found[2] else int(found[1])
            if last is None or first <= last:
                return slice(first - 1, last)
        raise InputError(f"--columns is {self.columns!r}; expected columns counted from 1, as in 2, 2-5 or 2-.")
