"""The hot loops. Nothing else imports Numba."""

from collections.abc import Callable
from typing import Any

# Takes one tuple of arguments. Nothing is checked: arrays must be contiguous, native and large enough.
Kernel = Callable[[tuple[Any, ...]], Any]
