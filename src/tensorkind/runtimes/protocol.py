"""What a runtime module provides. Its code runs only in a worker process."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from tensorkind.errors import InputError, suggest
from tensorkind.models.graph import Source

# An array with one element per item; or a list or dict of values, for a sequence or a map; or None, if optional.
Value: TypeAlias = Any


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


class Session(Protocol):
    """A loaded model."""

    notes: tuple[str, ...]  # what a user should know about how it runs, such as which operators a delegate took

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        """Takes checked, contiguous values for the source's inputs and returns new ones for its outputs, in order.

        Unless the options say otherwise, no state carries over from an earlier run.
        """


class RuntimeModule(Protocol):
    """Errors that are not a `tensorkind.Error` are reported as the runtime's own words about the model."""

    def load(self, source: Source, options: Options) -> Session: ...

    def describe(self) -> dict[str, str]:
        """Its "version" and "providers". Raises ModelError, with the remedy, if it is not installed."""
