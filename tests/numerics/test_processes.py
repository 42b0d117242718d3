"""Threads, forks, the kernel cache, and start-up."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorkind as tk
from tensorkind.errors import InputError
from tensorkind.numerics.threads import parallel_map

CAST = "import tensorkind as tk; print(tk.cast([2.5], 'int8'))"


def python(*arguments, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_concurrent_callers():
    x = np.arange(1 << 21, dtype=np.float32)
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda shift: np.array_equal(tk.cast(x + shift, "int32"), x + shift), range(24)))


def test_a_failure_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda number: 1 / number, range(-50, 50))


def test_the_thread_limit(monkeypatch):
    monkeypatch.setenv("TENSORKIND_THREADS", "1")
    assert set(parallel_map(lambda _: threading.get_ident(), range(1000))) == {threading.get_ident()}
    monkeypatch.setenv("TENSORKIND_THREADS", "many")
    with pytest.raises(InputError, match="TENSORKIND_THREADS"):
        tk.get_threads()
    with pytest.raises(InputError, match="thread limit"):
        tk.set_threads(0)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_forked_children_work_and_follow_their_affinity():
    script = """
import multiprocessing, os, numpy as np, tensorkind as tk
def total(_):
    result = tk.stats(np.ones(1 << 21, np.float32)).mean
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return result, tk.get_threads()
tk.stats(np.ones(1 << 21, np.float32))
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(total, range(2)))
"""
    assert python("-c", script) == "[(1.0, 1), (1.0, 1)]\n"


def test_plain_bytes_need_no_slow_imports():
    script = """
import sys, numpy as np, tensorkind as tk
tk.unpack(tk.pack(tk.random("float32", 3, seed=0)), "float32", 3), tk.Quantized
print("numba" in sys.modules)
tk.compare([1.0], [1.0]), tk.dequantize(tk.quantize([1.0], "int8"))
print("ml_dtypes" in sys.modules)
"""
    assert python("-c", script).split() == ["False", "False"]


@pytest.fixture
def install(tmp_path):
    shutil.copytree(Path(tk.__file__).parent, tmp_path / "tensorkind", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def test_kernels_are_cached_until_any_of_their_source_changes(install):
    def compiles():
        return "data saved" in python("-c", CAST, PYTHONPATH=install, NUMBA_CACHE_DIR="", NUMBA_DEBUG_CACHE=1)

    assert compiles()
    assert not compiles()
    with (install / "tensorkind/numerics/kernels/rounding.py").open("a") as source:
        source.write("\n")
    assert compiles()


def test_no_writable_folder_is_needed(install):
    blocked = install / "tensorkind/numerics/kernels/__pycache__"
    blocked.touch()  # a file in a folder's place stops even root
    assert python("-c", CAST, PYTHONPATH=install, NUMBA_CACHE_DIR="", HOME=blocked, XDG_CACHE_HOME=blocked) == "[2]\n"


@pytest.mark.parametrize(
    ("suffix", "damaged"),
    [
        ("nbi", lambda data: b""),
        ("nbc", lambda data: data[:99]),
        ("nbc", lambda data: data[:200] + bytes(999) + data[1199:]),
    ],
    ids=["empty index", "truncated code", "zeroed code"],
)
def test_a_damaged_cache_is_mended(tmp_path, suffix, damaged):
    assert python("-c", CAST, NUMBA_CACHE_DIR=tmp_path) == "[2]\n"
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(damaged(file.read_bytes()))
    assert python("-c", CAST, NUMBA_CACHE_DIR=tmp_path) == "[2]\n"
    mended = file.stat().st_mtime_ns
    assert python("-c", CAST, NUMBA_CACHE_DIR=tmp_path) == "[2]\n"
    assert file.stat().st_mtime_ns == mended


def test_kernels_compile_with_numbas_jit_disabled(tmp_path):
    assert python("-c", CAST, NUMBA_DISABLE_JIT="1", NUMBA_CACHE_DIR=tmp_path) == "[2]\n"


@pytest.mark.parametrize(
    ("call", "printed"),
    [("tk.cast([2.5], 'int8')", "[2]"), ("tk.compare(*[np.array(['a'] * 2000, object)] * 2).ok", "True")],
)
def test_a_cached_kernel_can_be_the_first_that_a_process_runs(call, printed):
    code = f"import numpy as np, tensorkind as tk; print({call})"
    assert [python("-c", code).strip() for _ in range(2)] == [printed] * 2
