"""Turns a function that emits vector code into a cached Numba function that runs without the GIL."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tensorkind.dtypes import catalog, core, float_format
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.kernels.compiler import compiled, cpu_features
from tensorkind.numerics.kernels.lanes import Lanes
from tensorkind.numerics.kernels.program import Program

_NUMBA_TYPES = {
    "array": types.pyobject,  # NumPy's own struct, which spares a view and a type check for each array in each call
    "i64": types.int64,
    "u64": types.uint64,
    "f64": types.float64,
}
_emit: Any = None  # each copy of _shell sees its own


def _shell(arguments: tuple[Any, ...]) -> Any:
    return _emit(arguments)


@cache
def _source_digest() -> bytes:
    """Numba watches only the file that holds `_shell`, so a kernel's name carries everything else it is made from."""
    paths = [
        *sorted(Path(__file__).parent.glob("*.py")),
        *(Path(str(m.__file__)) for m in (core, catalog, float_format)),
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def _array_data(builder: Any, array: Any) -> Any:
    """PyArray_DATA: the first field after the object header, which NumPy's ABI fixes."""
    byte_pointer = ir.IntType(8).as_pointer()
    field = builder.gep(builder.bitcast(array, byte_pointer), [ir.IntType(64)(object.__basicsize__)])
    return builder.load(builder.bitcast(field, byte_pointer.as_pointer()))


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
        program = Program(builder, cpu_features=cpu_features(context))
        values = [builder.extract_value(packed[0], place) for place in range(len(elements))]
        arguments = [
            program.memory(_array_data(builder, value)) if element == "array" else Lanes(builder, value, element)
            for element, value in zip(elements, values, strict=True)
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
    return compiled(shell, argument_type, is_bare=True)
