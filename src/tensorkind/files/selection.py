"""Chooses tensors by globs on their names."""

import fnmatch
import re
from collections.abc import Collection, Sequence

from tensorkind.errors import InputError, suggest


def select(names: Collection[str], include: Sequence[str] = (), exclude: Sequence[str] = ()) -> set[str]:
    """The names that match a glob in `include`, or all if it is empty, and none in `exclude`.

    A glob that matches nothing is an error, since it is most likely mistyped.
    """
    return (_matching(names, include) if include else set(names)) - _matching(names, exclude)


def _matching(names: Collection[str], globs: Sequence[str]) -> set[str]:
    matched: set[str] = set()
    for glob in [globs] if isinstance(globs, str) else globs:
        found = [glob] if glob in names else list(filter(re.compile(fnmatch.translate(glob)).match, names))
        if not found:
            raise InputError(f"No tensor's name matches {glob!r}; * stands for any text.{suggest(glob, names)}")
        matched.update(found)
    return matched
