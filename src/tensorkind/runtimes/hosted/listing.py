"""The frameworks whose models run in this process, and which of them are installed. None is imported to find out."""

from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from tensorkind.runtimes.hosted.protocol import missing

KERAS_BACK_ENDS = ("tensorflow", "jax", "torch")


def frameworks() -> Iterator[dict[str, Any]]:
    """The fields of a `RuntimeStatus` for each."""
    for name, extension, companions in (("torch", "pt2", ("transformers",)), ("keras", "keras", KERAS_BACK_ENDS)):
        problem = missing(name, name)
        found = {} if problem else {"version": version(name), "providers": tuple(filter(find_spec, companions))}
        yield {"name": name, "formats": (extension,), "problem": problem, **found}
