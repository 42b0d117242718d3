"""The parent's end of a worker process. A crash or a hang in there becomes a ModelError here."""

import contextlib
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Any

from tensorkind.errors import LESS_MEMORY, Error, ModelError, WorkerDiedError
from tensorkind.runtimes.protocol import Runtime
from tensorkind.runtimes.worker.wire import channel, receive, send

DEFAULT_TIMEOUT = 120.0
_WATCH_SECONDS = 0.1
_SERVER = "tensorkind.runtimes.worker.serve"
_LONGEST_CAUSE = 600
# For every worker, since one runtime may import another. Without these, each stores an identifier and reports home.
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}
# Source locations and status codes, which say nothing to a user.
_CLUTTER = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |"
    r"\S*/\S+\.(?:cc|h|cpp):\d+ (?:[^()]{0,200}onnxruntime::.*?\)(?: const)? )?|\x1b\[[\d;]*m"
)
_OUT_OF_MEMORY = re.compile(r"bad.alloc|MemoryError|(?:failed|unable) to allocate|out of memory", re.IGNORECASE)


class _Watchdog:
    """Kills a process that is past a deadline. One thread for its whole life costs less than a timer for each call."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.deadlines: dict[int, float] = {}
        self.has_struck = False
        threading.Thread(target=self._watch, args=(process,), daemon=True).start()

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        while process.returncode is None:
            if min(self.deadlines.copy().values(), default=math.inf) < time.monotonic():
                self.has_struck = True
                _kill(process)
                return
            time.sleep(_WATCH_SECONDS)


class Worker:
    """Starts at once, so that the runtime's import overlaps the caller's own work."""

    def __init__(self, runtime: Runtime, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.runtime = runtime.name
        self._timeout = min(timeout, 1e6)  # timers cannot count to infinity
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the process
        # Whatever the runtime writes goes here, so that nothing is left behind when it is killed.
        scratch = tempfile.mkdtemp(prefix="tensorkind-")
        environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
            "TMPDIR": scratch,
            # Large tensors are mostly written once, so faulting them in page by page can cost more than the arithmetic.
            "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"),
            **_NO_TELEMETRY,
            **runtime.environment,
        }
        (its_requests, self._requests), (self._replies, its_replies) = channel(), channel()
        with its_requests, its_replies:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _SERVER, runtime.module, runtime.install, scratch],
                stdin=its_requests,
                stdout=its_replies,
                stderr=self._log,
                env=os.environ | environment,
                start_new_session=True,
            )
        self._watchdog = _Watchdog(self._process)
        self._finalizer = weakref.finalize(
            self, _stop, self._process, (self._requests, self._replies, self._log), scratch
        )
        _workers.add(self)

    @property
    def is_alive(self) -> bool:
        return self._finalizer.alive

    def close(self) -> None:
        self._finalizer()

    def disown(self) -> None:
        """In a forked child: leaves the process to the parent, so that the child's models start their own."""
        if self._finalizer.detach():
            # The worker ends when its pipe does, which a copy held here would prevent. Closing the streams could
            # wait for ever on a lock that another of the parent's threads held, so they are kept, and lead nowhere.
            _disowned.append((self._process, self._requests, self._replies))
            with open(os.devnull, "r+b") as nowhere:  # noqa: PTH123
                for pipe in (self._requests, self._replies):
                    os.dup2(nowhere.fileno(), pipe.fileno(), inheritable=False)

    def call(self, subject: str, method: str, *arguments: object) -> Any:
        """Asks the worker to load, run, expose, unload or describe. `subject` names the model in errors."""
        # One request may wait behind the one that runs, so that the worker never idles. Replies come in order.
        with self._sending, self._watched(subject, method, 2 * self._timeout):
            send(self._requests, (method, arguments, self._timeout))
            self._receiving.acquire()
        try:
            with self._watched(subject, method, self._timeout):
                result, failure = receive(self._replies)
        finally:
            self._receiving.release()
        if isinstance(failure, Error):
            raise type(failure)(f"{subject}: {failure}")
        if failure is not None:
            remedy = f" {LESS_MEMORY}" if _OUT_OF_MEMORY.search(failure) else ""
            raise ModelError(f"{subject}: {self.runtime} cannot {method} the model: {_tidy(failure)}{remedy}")
        return result

    @contextlib.contextmanager
    def _watched(self, subject: str, method: str, seconds: float) -> Iterator[None]:
        self._watchdog.deadlines[threading.get_ident()] = time.monotonic() + seconds
        try:
            yield
        except EOFError, OSError, ValueError:  # the last is that of a pipe that another thread has closed
            message = self._describe_death(method)
            self.close()
            raise WorkerDiedError(f"{subject}: {message}") from None
        except BaseException:
            self.close()  # a reply may still come, and would be taken for the next one
            raise
        finally:
            del self._watchdog.deadlines[threading.get_ident()]

    def _describe_death(self, method: str) -> str:
        if self._watchdog.has_struck:
            return (
                f"{self.runtime} did not {method} the model within {self._timeout:g} s and was stopped. "
                "If the model is just slow, raise --timeout."
            )
        _kill(self._process)  # in case only the pipe broke; one that has died keeps its status
        status = self._process.wait()
        remedy = f" The system does that when memory runs out. {LESS_MEMORY}" * (os.name == "posix" and status == -9)
        cause = (signal.strsignal(-status) or f"signal {-status}") if status < 0 else f"exit status {status}"
        last_words = ""
        with contextlib.suppress(ValueError):  # closed by another thread
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LONGEST_CAUSE))
            lines = [
                line for line in self._log.read().decode(errors="replace").splitlines() if not line.startswith("INFO")
            ]
            last_words = f" Its last words: {_tidy(lines[-1])}" if lines else ""
        return f"{self.runtime} crashed ({cause}) when asked to {method} the model.{last_words}{remedy}"


_workers = weakref.WeakSet[Worker]()
_disowned: list[object] = []


def _disown_workers() -> None:
    for worker in _workers:
        worker.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_workers)


def _tidy(message: str) -> str:
    return " ".join(_CLUTTER.sub("", message[: 10 * _LONGEST_CAUSE]).split())[:_LONGEST_CAUSE]


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With whatever it started, such as Node."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if os.name == "posix":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()


def _stop(process: subprocess.Popen[bytes], streams: Iterable[IO[bytes]], scratch: str) -> None:
    _kill(process)
    process.wait()
    for stream in streams:
        with contextlib.suppress(OSError):
            stream.close()
    shutil.rmtree(scratch, ignore_errors=True)
