"""Timing shared by the benchmarks."""

import math
import os
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil


def best_seconds(
    calls: Mapping[str, Callable[[], object]], *, budget: float = 0.15, rounds: int = 3
) -> dict[str, float]:
    """The best time of each call. Contenders take turns, so that a busy moment hurts none of them alone."""
    best = dict.fromkeys(calls, math.inf)
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            if 3 * min(best.values()) < best[name] < math.inf and best[name] > budget:
                continue  # slow and far behind
            deadline = time.perf_counter() + budget / rounds
            while True:
                start = time.perf_counter()
                call()
                end = time.perf_counter()
                best[name] = min(best[name], end - start)
                if end > deadline:
                    break
    return best


def format_seconds(seconds: float) -> str:
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f} {unit}"


def foreign_cpu_seconds() -> float:
    """The CPU time that other processes have used. Peers whose threads spin suffer badly from any."""
    times = psutil.cpu_times()
    return times.user + times.system + getattr(times, "nice", 0) - time.process_time()


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    vectors = " with AVX-512" if any("avx512f" in line for line in lines) else ""
    return f"{cpu}{vectors}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}"


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
