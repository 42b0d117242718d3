"""Compiles with Numba and guards its cache. Every use of an interface that Numba does not document is here."""

import os
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from numba.core.compiler_lock import global_compiler_lock

from tensorkind.errors import Error
from tensorkind.numerics.kernels import Kernel

_dispatchers: list[Any] = []  # they own the machine code
_configuring = threading.Lock()


def cpu_features(context: Any) -> str:
    """Those that Numba compiles for, as in "+avx2,-avx512f"."""
    return str(context.codegen().magic_tuple()[2])


def compiled(function: Callable[..., Any], argument_type: Any, *, nogil: bool = True, is_bare: bool = False) -> Kernel:
    """Machine code for a function of one argument, from the cache if that is intact.

    One that `is_bare` uses none of Numba's arrays, and so does not need its runtime.
    """
    try:
        # Where no folder is writable or the disk is full, each process compiles for itself.
        with suppress(RuntimeError, OSError), global_compiler_lock:  # LLVM takes one thread at a time
            return _through_cache(_dispatcher(function, cache=True, nogil=nogil), argument_type, is_bare=is_bare)
        return _entry_point(_dispatcher(function, cache=False, nogil=nogil), argument_type)
    except (AttributeError, LookupError, TypeError, numba.errors.NumbaError) as error:
        raise Error(
            f"Numba {numba.__version__} could not compile a kernel: {error!r:.300}. "
            "tensorkind is tested with Numba 0.68; run: pip install 'numba==0.68.*'"
        ) from error


def _dispatcher(function: Callable[..., Any], *, cache: bool, nogil: bool) -> Any:
    # A kernel emits machine code and has no Python form, so NUMBA_DISABLE_JIT cannot apply to it.
    with _configuring:
        disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
        try:
            _dispatchers.append(numba.njit(nogil=nogil, no_cfunc_wrapper=True, cache=cache)(function))
        finally:
            numba.config.DISABLE_JIT = disabled
        return _dispatchers[-1]


def _entry_point(dispatcher: Any, argument_type: Any) -> Kernel:
    """Calling it spares the dispatcher's search for a signature."""
    kernel: Kernel = dispatcher.compile((argument_type,))
    return kernel


def _through_cache(dispatcher: Any, argument_type: Any, *, is_bare: bool) -> Kernel:
    """Numba loads machine code unchecked, and damaged code ends the process. So a checksum lies beside it."""
    folder, name = Path(dispatcher.stats.cache_path), dispatcher.py_func.__qualname__
    record = folder / f"{name}.crc"
    if not record.exists() or record.read_bytes() != _checksum(folder, name):
        dispatcher.recompile()  # which empties this kernel's cache
    # The public way first imports all that Numba could compile, SciPy included, which takes longer than most jobs.
    elif is_bare and (cached := dispatcher._cache._load_overload((argument_type,), dispatcher.targetctx)):
        _dispatchers.append(cached)
        return cast(Kernel, cached.entry_point)
    kernel = _entry_point(dispatcher, argument_type)
    if dispatcher.stats.cache_misses:
        record.write_bytes(_checksum(folder, name))
    return kernel


def _checksum(folder: Path, name: str) -> bytes:
    files = sorted(file for file in os.listdir(folder) if name in file and file.endswith((".nbi", ".nbc")))  # noqa: PTH208
    return b"%08x" % zlib.crc32(b"".join((folder / file).read_bytes() for file in files))
