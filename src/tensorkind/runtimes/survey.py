"""Which runtimes can run on this machine."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from tensorkind.errors import Error
from tensorkind.runtimes.hosted.listing import frameworks
from tensorkind.runtimes.registry import find_runtime, runtime_names
from tensorkind.runtimes.worker.process import Worker


@dataclass(frozen=True)
class RuntimeStatus:
    name: str
    formats: tuple[str, ...]
    version: str | None = None
    providers: tuple[str, ...] = ()
    location: str | None = None  # of one that is not a dependency
    problem: str | None = None  # why it cannot run, with the remedy

    @property
    def available(self) -> bool:
        return self.problem is None


def survey() -> list[RuntimeStatus]:
    """Each is asked in a worker of its own, since merely importing a runtime can crash."""
    names = runtime_names()
    with ThreadPoolExecutor(len(names)) as pool:
        return [*pool.map(status_of, names), *(RuntimeStatus(**facts) for facts in frameworks())]


def status_of(name: str) -> RuntimeStatus:
    formats: tuple[str, ...] = ()
    try:
        runtime = find_runtime(name)
        formats = runtime.formats
        with closing(Worker(runtime)) as worker:
            facts = worker.call(name, "describe")
    except Error as error:
        return RuntimeStatus(name, formats, problem=str(error).removeprefix(f"{name}: "))
    providers = tuple(filter(None, facts.get("providers", "").split(", ")))
    return RuntimeStatus(name, formats, facts.get("version"), providers, facts.get("location"))


@dataclass(frozen=True)
class Trial:
    """One rule of the protocol, tried on one model."""

    model: str
    rule: str
    problem: str | None = None
