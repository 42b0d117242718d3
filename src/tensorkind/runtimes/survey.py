"""Which runtimes can run on this machine."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from tensorkind.errors import Error
from tensorkind.runtimes.registry import RUNTIMES, Runtime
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
    with ThreadPoolExecutor(len(RUNTIMES)) as pool:
        return list(pool.map(_status, RUNTIMES.values()))


def _status(runtime: Runtime) -> RuntimeStatus:
    with closing(Worker(runtime.name)) as worker:
        try:
            facts = worker.call(runtime.name, "describe")
        except Error as error:
            return RuntimeStatus(runtime.name, runtime.formats, problem=str(error).removeprefix(f"{runtime.name}: "))
    providers = tuple(facts["providers"].split(", "))
    return RuntimeStatus(runtime.name, runtime.formats, facts["version"], providers, facts.get("location"))
