"""The errors that tensorkind raises. A message gives subject, found, expected and remedy."""

from collections.abc import Iterable

LESS_MEMORY = (
    "To need less memory, use smaller inputs (--dim batch=1), check with --outputs-only, "
    "or record one model with `tensorkind run --layers` and check the other against that."
)


class Error(Exception):
    """The base of every error that tensorkind raises on purpose."""


class DTypeError(Error, TypeError):
    """An element type is unknown, ambiguous or not usable for the job."""


class InputError(Error, ValueError):
    """An argument or a value cannot be used."""


class FileError(Error):
    """A file cannot be read or written."""


class ModelError(Error):
    """A runtime is missing, refuses a model, crashes or hangs."""


class WorkerDiedError(ModelError):
    """A runtime crashed, or hung and was stopped."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, with its leading space, that offers the known names most like `name`; or nothing."""
    from difflib import get_close_matches

    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = get_close_matches(name.casefold(), by_folded, n=2)
    return f" Did you mean {' or '.join(repr(by_folded[match]) for match in matches)}?" if matches else ""
