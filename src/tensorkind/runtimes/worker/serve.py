"""The worker process: it loads and runs models for its parent, which survives whatever a runtime does."""

import contextlib
import faulthandler
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import fields
from importlib import import_module
from queue import SimpleQueue
from typing import Any, cast

from tensorkind.errors import Error, ModelError
from tensorkind.models.graph import Source
from tensorkind.runtimes.protocol import ExposingSession, Loaded, Options, RuntimeModule, Session, Value
from tensorkind.runtimes.worker.wire import as_column, receive, send

_GRACE_SECONDS = 5
_REPLY_SECONDS = 0.25


class Requests:
    """What the parent may ask for."""

    def __init__(self, module: str, install: str) -> None:
        self._module, self._install = module, install
        self._sessions: dict[int, Session] = {}
        self._output_counts: dict[int, int] = {}
        with contextlib.suppress(Exception):  # raised again by the first request, which can report it
            import_module(module)

    @property
    def _runtime(self) -> RuntimeModule:
        try:
            return cast(RuntimeModule, import_module(self._module))
        except ModuleNotFoundError as error:
            remedy = f" Run: {self._install}" * bool(self._install)
            raise ModelError(f"{(error.name or '').partition('.')[0]} is not installed.{remedy}") from None

    def describe(self) -> dict[str, str]:
        return self._runtime.describe()

    def load(self, key: int, source: Source, options: Options) -> Loaded:
        session = self._sessions[key] = self._runtime.load(source, options)
        self._output_counts[key] = len(source.outputs)
        return Loaded(**{f.name: getattr(session, f.name) for f in fields(Loaded) if hasattr(session, f.name)})

    def run(self, key: int, columns: Sequence[Sequence[Value]], count: int) -> tuple[int, list[Value]]:
        """Stops early if they are slow, so that the timeout is one for a sample rather than for them all."""
        results, deadline = [], time.monotonic() + _REPLY_SECONDS
        for row in range(count):
            results.append(self._sessions[key].run([column[row] for column in columns]))
            if len(results[-1]) != self._output_counts[key]:
                raise ModelError(f"its runtime gave {len(results[-1])} outputs; expected {self._output_counts[key]}.")
            if time.monotonic() > deadline:
                break
        return len(results), [as_column(values) for values in zip(*results, strict=True)]

    def expose(self, key: int, inputs: Sequence[Value]) -> dict[str, Value]:
        return dict(cast(ExposingSession, self._sessions[key]).expose(inputs))

    def unload(self, key: int) -> None:
        del self._sessions[key], self._output_counts[key]


def _listen(inbox: SimpleQueue[Any], scratch: str) -> None:
    """Reads the next request while the last one runs. The pipe's end means that the parent has gone."""
    try:
        while True:
            inbox.put(receive(sys.stdin.buffer))
    except EOFError:
        shutil.rmtree(scratch, ignore_errors=True)
        if os.name == "posix":
            os.killpg(0, signal.SIGKILL)
    except BaseException as error:
        print(repr(error), file=sys.stderr, flush=True)
    os._exit(1)


def main() -> None:
    module, install, scratch = sys.argv[1:]
    # Runtimes print. Replies get the real standard output, and everything else goes to the log.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests, inbox = Requests(module, install), SimpleQueue[Any]()
    threading.Thread(target=_listen, args=(inbox, scratch), daemon=True).start()
    while True:
        method, arguments, timeout = inbox.get()
        # This ends a hang that holds the interpreter lock, should the parent no longer be there to end it.
        faulthandler.dump_traceback_later(timeout + _GRACE_SECONDS, exit=True)
        reply: tuple[object, Error | str | None]
        try:
            reply = (getattr(requests, method)(*arguments), None)
        except SystemExit as leaving:
            # Unwinding would close the pipe first, and the parent would end this process before it had said why.
            if isinstance(leaving.code, str):
                print(leaving.code, file=sys.stderr, flush=True)
            os._exit(leaving.code if isinstance(leaving.code, int) else 1)
        except Exception as error:
            reply = (None, error if isinstance(error, Error) else str(error) or type(error).__name__)
        faulthandler.cancel_dump_traceback_later()
        send(replies, reply)
        del reply, arguments


if __name__ == "__main__":
    main()
