"""For runtimes whose exceptions say only that something failed, and that print the reason."""

import os
import re
import tempfile
from collections.abc import Callable
from typing import Any

from tensorkind.errors import ModelError

_SOURCE_LOCATION = re.compile(r"^\[?\S+\.(?:cc|cpp|h)(?::\d+)?\]? ")


def with_its_words[Result](call: Callable[[], Result], failure: str) -> tuple[Result, str]:
    """Returns the result and what was printed, or raises a ModelError that says `failure` and quotes that."""
    log, cause = os.dup(2), None
    result: Any = None
    with tempfile.TemporaryFile() as heard:
        os.dup2(heard.fileno(), 2)
        try:
            result = call()
        except (RuntimeError, ValueError) as error:
            cause = error
        finally:
            os.dup2(log, 2)
            os.close(log)
        heard.seek(0)
        printed = heard.read().decode(errors="replace")
    if cause is None:
        return result, printed
    lines = list(dict.fromkeys(_SOURCE_LOCATION.sub("", line).strip(" .!") for line in printed.splitlines()))
    raise ModelError(f"{failure}: {'. '.join(filter(None, lines[:6])) or cause}.")
