"""Runs Arm's TOSA programs in a scratch folder."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from tensorkind.errors import ModelError
from tensorkind.runtimes.install import find_tosa_tool

_LONGEST_CAUSE = 500
# Source locations, and what a program says about its own debugger.
_CLUTTER = re.compile(
    r"^(?:\w+ )+AT \S+:\d+.*|^(?:Backtrace generation|Attaching debugger|Caught signal).*"
    r"|\x1b\[[\d;]*m|\[(?:ERROR|INFO)\] |Conversion failed: Could not legalize.*|\(\"model.tflite\":0:0\)"
    r"|(?:ERROR_IF|REQUIRE)\(\) fails AT .*|\S*/\S+\.(?:cc|cpp|h):\d+:? ?|^.*: note: .*",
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

    def run(self, tool: str, *arguments: str, failure: str) -> None:
        """If the program fails, raises ModelError with `failure` and the program's own words."""
        done = subprocess.run(
            [*find_tosa_tool(tool).command, *arguments],
            cwd=self.folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        if done.returncode:
            lines = dict.fromkeys(_CLUTTER.sub("", done.stdout.decode(errors="replace")).splitlines())
            words = " ".join(" ".join(lines).split())[:_LONGEST_CAUSE]
            raise ModelError(f"{failure}: {words or f'{tool} ended with status {done.returncode}'}")
