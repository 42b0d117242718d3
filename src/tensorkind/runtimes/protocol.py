"""What a runtime provides: a record that describes it, and a module whose code runs only in a worker process."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tensorkind.dtypes import DType
from tensorkind.errors import InputError, suggest
from tensorkind.models.graph import Graph, Source

# An array with one element per item; or a list or dict of values, for a sequence or a map; or None, if optional.
type Value = Any


@dataclass(frozen=True)
class Runtime:
    """What an entry point in the group "tensorkind.runtimes" names. Getting it should import nothing heavy."""

    name: str
    module: str  # has `load` and `describe`, as in RuntimeModule
    formats: tuple[str, ...]
    exposes: bool = False  # its sessions have `expose`
    cuts: bool = False  # it loads whatever Graph.rewrite makes, which shows inner tensors too
    flags: tuple[str, ...] = ()  # after a setting, any other word is part of its value, as in backends=CpuAcc,GpuAcc
    reference_flags: tuple[str, ...] = ()  # each chooses kernels to check the others against; the plainest first
    operator_settings: tuple[str, ...] = ()  # supply operators, so the reference kernels need them too
    environment: Mapping[str, str] = field(default_factory=dict)  # for the worker, as to turn telemetry off
    install: str = ""  # the command that supplies what `module` imports
    view: Callable[[Graph], Graph] | None = None  # the model as it takes it, say with free sizes fixed


@dataclass(frozen=True)
class Options:
    """What follows the colon in MODEL@RUNTIME:FLAG,KEY=VALUE, and how the caller wants the model run."""

    flags: tuple[str, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)
    threads: int = 1
    keep_state: bool = False
    custom_operators: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # pickled kernels, by name

    def refuse_unknown(self, runtime: str, flags: Collection[str] = (), settings: Collection[str] = ()) -> None:
        unknown = [flag for flag in self.flags if flag.lower() not in flags]
        unknown += [key for key in self.settings if key not in settings]
        if unknown:
            known = [*flags, *(f"{key}=..." for key in settings)]
            expected = f"expected {', '.join(known)}" if known else "it takes none"
            raise InputError(f"{runtime} has no option {unknown[0]!r}; {expected}.{suggest(unknown[0], flags)}")


@dataclass(frozen=True)
class Loaded:
    """How a model runs. A session says so by attributes of these names, and may leave out any."""

    notes: tuple[str, ...] = ()  # what a user should know, such as which operators a delegate took
    computes_in: DType | None = None  # the float type that stands in for the model's wider ones
    multiplies_in: DType | None = None  # the type to whose precision the factors of float32 products are rounded
    pinned: Mapping[str, str] = field(default_factory=dict)  # settings under which its parts run as the whole does


class Session(Protocol):
    """A loaded model."""

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        """Takes checked, contiguous values for the source's inputs and returns new ones for its outputs, in order.

        Unless the options say otherwise, no state carries over from an earlier run.
        """


class ExposingSession(Session, Protocol):
    def expose(self, inputs: Sequence[Value]) -> Mapping[str, Value]:
        """Runs the whole model, and returns its outputs and as many inner tensors as it can, by the graph's names."""


class RuntimeModule(Protocol):
    """Errors that are not a `tensorkind.Error` are reported as the runtime's own words about the model."""

    def load(self, source: Source, options: Options) -> Session: ...

    def describe(self) -> dict[str, str]:
        """Its "version" and "providers". Raises ModelError, with the remedy, if it is not installed."""
