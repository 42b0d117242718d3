"""Runs Arm's TOSA programs in a scratch folder."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tensorkind.errors import ModelError
from tensorkind.runtimes.install import find_tosa_tool

_LONGEST_CAUSE = 500
_LOCATION = re.compile(r'loc\([^"\n]*("[^"]*").*?: error:')
# Source locations, states of the programs' own, and a warning that comes with every file of an earlier release.
_CLUTTER = re.compile(
    "|".join(
        (
            r"^(?:[\w()]+ )+AT \S+:\d+.*",
            r"^(?:Backtrace generation|Attaching debugger|Caught signal|Node type:|Unable to init).*",
            r"^WARNING: .* backward compatible .*",
            r"^\s+(?:Inputs|Outputs|(?:In|Out)put\[\d+\]):?.*|^.*: note: .*|Conversion failed: Could not legalize.*",
            r"\x1b\[[\d;]*m|\[(?:ERROR|INFO)\] |\w+::\w+\(\):|\S*/\S+\.(?:cc|cpp|h):\d+:? ?",
        )
    ),
    re.MULTILINE,
)


class Workshop:
    def __init__(self, threads: int) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        self._environment = os.environ | {"OMP_NUM_THREADS": str(threads), "FUNC_NO_SIG_HANDLERS": "1"}
        if os.name == "posix":
            # After a fatal error the reference model starts the first gdb on the PATH, so that one does nothing.
            (self.folder / "gdb").symlink_to("/usr/bin/false")
            self._environment["PATH"] = os.pathsep.join([str(self.folder), *os.get_exec_path()])

    def run(self, tool: str, *arguments: str, writes: Iterable[str], failure: str) -> None:
        """Raises ModelError with `failure` and the program's words, also if it claims success but writes nothing."""
        done = subprocess.run(
            [*find_tosa_tool(tool).command, *arguments],
            cwd=self.folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        if done.returncode or not all((self.folder / name).exists() for name in writes):
            printed = _LOCATION.sub(r"at \1:", done.stdout.decode(errors="replace"))
            words = " ".join(" ".join(dict.fromkeys(_CLUTTER.sub(" ", printed).splitlines())).split())
            ending = signal.strsignal(-done.returncode) if done.returncode < 0 else f"status {done.returncode}"
            raise ModelError(f"{failure}: {words[:_LONGEST_CAUSE] or f'{tool} stopped ({ending}).'}")
