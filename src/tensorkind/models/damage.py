"""Formats that are read without a verifier show damage as ordinary errors, such as an index out of range."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorkind.errors import Error, FileError


@contextmanager
def reporting_damage(format_name: str, signs: tuple[type[Exception], ...], label: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except signs as error:
        raise FileError(f"{label}: the {format_name} model is truncated or damaged ({error}).") from None
