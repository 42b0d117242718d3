"""Times whole commands, and measures their memory with that of their children."""

import compileall
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

import tensorkind

TENSORKIND = [sys.executable, "-m", "tensorkind"]
# As pip leaves it, and the peers. An editable install may have no bytecode.
compileall.compile_dir(tensorkind.__path__[0], quiet=1)


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float  # the peak of private memory; mapped files are not counted
    output: str

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def seconds_for(command, status=0, **options):
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, check=False, **options)
    assert result.returncode == status, (command, result.stderr)
    return time.perf_counter() - start


def measure(command, *, repeats=5, status=0, prepare=lambda: None):
    """Memory is watched in a run of its own, which also warms the caches, since watching takes a core.

    Without repeats that run is timed, and watched less often.
    """
    peak, seconds = 0, []
    prepare()
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log, psutil.Popen(command, stdout=log, stderr=log) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                usage = [each.memory_info() for each in (process, *process.children(recursive=True))]
                peak = max(peak, sum(memory.rss - getattr(memory, "shared", 0) for memory in usage))
            time.sleep(0.004 if repeats else 0.025)
        watched = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    assert process.returncode == status, (command, output)
    for _ in range(repeats):
        prepare()
        seconds.append(seconds_for(command, status))
    return Measured(min(seconds, default=watched), peak / 1e6, output)
