"""What a check needs of a model that runs in this process."""

import inspect
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorkind.dtypes import DType, TensorSpec
from tensorkind.errors import Error, ModelError
from tensorkind.models.graph import Graph
from tensorkind.models.origins import is_users, source_line
from tensorkind.numerics.arrays import Array

Values = dict[str, Array]
Arguments = tuple[Sequence[Any], Mapping[str, Any]]
# Users' code need not be safe for threads, and two sides may share modules, a random generator and other switches.
LOCK = threading.RLock()


def _by_keyword(values: Mapping[str, Any]) -> Arguments:
    return (), values


@dataclass(frozen=True)
class Interface:
    """A model's inputs as flat, named tensors."""

    inputs: tuple[TensorSpec, ...]
    arguments: Callable[[Mapping[str, Any]], Arguments] = _by_keyword  # puts them in their places in a call
    public_names: Mapping[str, str] = field(default_factory=dict)  # what the other side calls them


class Hosted(ABC):
    label: str
    kernels: str
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()  # those that it was read from
    why_closed: str | None = None  # why its inner tensors cannot be seen
    declared: Interface | None = None  # if it has none, it takes its inputs from the user or from the other side
    signature = inspect.Signature()  # of such a model
    usual_inputs: tuple[TensorSpec, ...] = ()  # for when neither gives any
    example: Any = None  # arguments that came with it, in any form that `inputs` takes
    example_device: Any = None  # where the torch tensors that it was given lie, if not on the CPU

    @abstractmethod
    def run(self, interface: Interface, samples: Sequence[Values], *, keep_state: bool = False) -> list[Values]:
        """Raises ModelError if the model does. It is left as it was, and so it is between samples unless told."""

    @abstractmethod
    def trace(self, interface: Interface, fed: Values) -> Graph:
        """The operators that it runs on these inputs, as far as they can be known."""

    def suited_to(self, other: Graph) -> Hosted:
        """The part of it that an export with these inputs and outputs was made from."""
        return self

    def element_type(self, offered: DType) -> DType:
        """The type in which it is likely to want such values."""
        return offered

    def grouped(self, parameter: str, parts: Mapping[str, Any]) -> Any:
        """The argument that an export spreads over several inputs. `parts` has what follows its name in theirs."""
        return tuple(parts.values()) if all(key.isdigit() for key in parts) else dict(parts)

    def limited_to(self, threads: int) -> AbstractContextManager[None]:
        """While another model runs beside it."""
        return nullcontext()

    def as_it_runs(self, graph: Graph) -> Graph:
        """With the narrower arithmetic that its framework's switches allow its device."""
        return graph

    def with_fixed_draws(self, graph: Graph) -> Hosted | None:
        """The same model with the numbers of `models.draws` in place of random ones; None if that cannot be done."""
        return None


def missing(extra: str, *packages: str) -> str | None:
    absent = [package for package in packages if not find_spec(package)]
    return f"{absent[0]} is missing; run: pip install 'tensorkind[{extra}]'" if absent else None


def require(label: str, extra: str, *packages: str) -> None:
    if problem := missing(extra, *packages):
        raise ModelError(f"{label}: {problem}")


@contextmanager
def as_model_error(label: str) -> Iterator[None]:
    """Turns whatever the user's code raises into a ModelError that says where."""
    try:
        yield
    except Error, MemoryError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
        place = f" at {source_line(frames[-1].filename, frames[-1].lineno)}" if frames else ""
        said = " ".join(str(error).split()).rstrip(".")
        raise ModelError(f"{label} raised {type(error).__name__}{place}: {said}.") from error
