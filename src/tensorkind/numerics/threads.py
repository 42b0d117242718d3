"""Shares work among threads. The caller works too, so concurrent and nested callers never wait for a free thread."""

import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

from tensorkind.errors import InputError

_limit: int | None = None
_jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
_helpers: list[threading.Thread] = []


def core_count() -> int:
    """The CPUs that this process may run on."""
    return os.process_cpu_count() or 1


def set_threads(limit: int | None) -> None:
    """Limits the threads that one call may use. None restores the default."""
    global _limit
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise InputError(f"The thread limit is {limit!r}; expected a whole number from 1, or None for the default.")
    _limit = limit


def get_threads() -> int:
    """The threads that one call may use: one for each CPU this process may run on, unless limited.

    The limit is that of `set_threads`, or else the environment variable TENSORKIND_THREADS.
    """
    cpus = core_count()
    limit = str(_limit or os.environ.get("TENSORKIND_THREADS") or cpus)
    if not limit.isdecimal() or int(limit) < 1:
        raise InputError(f"TENSORKIND_THREADS is {limit!r}; expected a whole number from 1.")
    return min(cpus, int(limit))


def parallel_map[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """[function(item) for item in items], for a function that releases the GIL."""
    extra = min(get_threads(), len(items)) - 1 if len(items) > 1 else 0
    if not extra:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    unclaimed = list(reversed(range(len(items))))
    failures: list[BaseException] = []
    busy: list[threading.Lock] = []

    def work() -> None:
        lock = threading.Lock()
        with lock:
            busy.append(lock)
            while not failures:
                try:
                    position = unclaimed.pop()
                except IndexError:
                    return
                try:
                    results[position] = function(items[position])
                except BaseException as failure:
                    failures.append(failure)

    while len(_helpers) < extra:
        helper = threading.Thread(target=_serve, args=(_jobs,), name="tensorkind", daemon=True)
        helper.start()
        _helpers.append(helper)
    for _ in range(extra):
        _jobs.put(work)
    work()
    for lock in busy:  # a helper that has not begun by now finds nothing left
        with lock:
            pass
    if failures:
        raise failures[0]
    return results


def _serve(jobs: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        jobs.get()()


def _forget_helpers() -> None:
    global _jobs
    _jobs = SimpleQueue()
    _helpers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)
