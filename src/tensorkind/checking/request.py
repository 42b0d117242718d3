"""What is to be checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tensorkind.checking.settings import Data, Feeding, Tolerance
from tensorkind.jobs import Progress
from tensorkind.runtimes.registry import ModelLike
from tensorkind.runtimes.worker.process import DEFAULT_TIMEOUT

Stages = Callable[[str], Progress]  # starts the next stage of the work, under a label


@dataclass(frozen=True)
class Request:
    reference: ModelLike
    candidate: ModelLike | None = None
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
