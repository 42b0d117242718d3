"""Turns a function that emits vector code into a cached Numba function that runs without the GIL."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tensorkind.dtypes import catalog, core
from tensorkind.numerics.kernels.lanes import Lanes
from tensorkind.numerics.kernels.program import Memory, Program
from tensorkind.numerics.tiles import Kernel

_NUMBA_TYPES = {
    "array": types.pyobject,  # NumPy's own struct, which spares a view and a type check for each array in each call
    "i64": types.int64,
    "u64": types.uint64,
    "f64": types.float64,
}
_dispatchers: list[Any] = []  # they own the machine code
_emit: Any = None  # each copy of _shell sees its own


def _shell(arguments: tuple[Any, ...]) -> Any:
    return _emit(arguments)


@cache
def _source_digest() -> bytes:
    """Numba watches only the file that holds `_shell`, so a kernel's name carries everything else it is made from."""
    paths = [*sorted(Path(__file__).parent.glob("*.py")), Path(core.__file__), Path(catalog.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def _array_data(builder: Any, array: Any) -> Memory:
    """PyArray_DATA: the first field after the object header, which NumPy's ABI fixes."""
    field = cgutils.pointer_add(builder, array, object.__basicsize__, cgutils.voidptr_t.as_pointer())
    return Memory(builder, builder.load(field))


def build(
    body: Callable[..., Sequence[Lanes] | None], settings: tuple[Any, ...], takes: str, returns: str = ""
) -> Kernel:
    """Compiles `body(program, *settings, *arguments)`, or loads it from the cache.

    `settings` are fixed in the machine code. `takes` and `returns` list types, such as "i64 array f64". A kernel that
    declares no results returns the index that it refused, or -1.
    """
    elements = takes.split()
    argument_type = types.Tuple([_NUMBA_TYPES[element] for element in elements])
    result_type = types.Tuple([_NUMBA_TYPES[element] for element in returns.split()]) if returns else types.int64

    def generate(context: Any, builder: Any, _signature: Any, packed: Any) -> Any:
        program = Program(builder, cpu_features=context.codegen().magic_tuple()[2])
        arguments = [
            _array_data(builder, value) if element == "array" else Lanes(builder, value, element)
            for element, value in zip(elements, cgutils.unpack_tuple(builder, packed[0]), strict=True)
        ]
        results = body(program, *settings, *arguments)
        refused = program.finish()
        return context.make_tuple(builder, result_type, [each.value for each in results]) if results else refused.value

    emit = intrinsic(lambda _context, arguments: (result_type(arguments), generate))
    shell = FunctionType(_shell.__code__, {"__name__": __name__, "_emit": emit})
    # A name of its own also gives each kernel its own cache index, which processes would otherwise race to extend.
    shell.__qualname__ = (
        f"{body.__name__}_{hashlib.sha256(_source_digest() + repr(settings).encode()).hexdigest()[:20]}"
    )
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True)(shell)
    with suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
        dispatcher.enable_caching()
    _dispatchers.append(dispatcher)
    kernel: Kernel = dispatcher.compile((argument_type,))
    return kernel
