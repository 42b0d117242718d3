"""What is to be checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorkind.checking.settings import Data, Feeding, Tolerance
from tensorkind.jobs import Progress
from tensorkind.runtimes.worker.process import DEFAULT_TIMEOUT

Stages = Callable[[str], Progress]  # starts the next stage of the work, under a label
# A path, a model's bytes, a function, or a framework's model, which cannot be named without importing that.
type SideLike = Any


def unseen(label: str) -> Progress:
    return lambda done, total: None


def supplied_in(inputs: Any) -> list[tuple[str | None, Any]]:
    """A mapping holds keyword arguments, and a tuple or a list positional ones or pairs of a name and a value."""
    if isinstance(inputs, Mapping):
        return list(inputs.items())
    items = inputs if isinstance(inputs, list | tuple) else [] if inputs is None else [inputs]
    return [item if _is_named(item) else (None, item) for item in items]


def _is_named(item: object) -> bool:
    return type(item) is tuple and len(item) == 2 and isinstance(item[0], str | None)


@dataclass(frozen=True)
class Request:
    reference: SideLike
    candidate: SideLike | None = None
    feeding: Feeding = field(default_factory=Feeding)
    tolerance: Tolerance = field(default_factory=Tolerance)
    pairs: Mapping[str, str] = field(default_factory=dict)
    signature: str | None = None
    outputs_only: bool = False
    timeout: float = DEFAULT_TIMEOUT
    jobs: int | None = None
    cluster: str | None = None
    labels: Data | None = None
    explore: bool = True
    steps: int | None = None
