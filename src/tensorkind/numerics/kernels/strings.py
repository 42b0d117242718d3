"""The kernel that compares two arrays of Python strings, and sees in the same pass that they hold nothing else."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numba import types

from tensorkind.numerics.arrays import Array
from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.kernels.compiler import compiled

# From Python's stable interface. The first raises TypeError unless both objects are strings.
_compare = types.ExternalFunction("PyUnicode_Compare", types.intc(types.uintp, types.uintp))
_raised = types.ExternalFunction("PyErr_Occurred", types.uintp())
_clear = types.ExternalFunction("PyErr_Clear", types.void())


def equal_strings(actual: Array, expected: Array) -> Array | None:
    """For two flat object arrays of one length. None unless every element is a str."""
    sides = [np.ascontiguousarray(side) for side in (actual, expected)]
    addresses = (np.asarray((ctypes.c_size_t * len(s)).from_address(s.ctypes.data)) for s in sides)
    equal = np.empty(len(actual), bool)
    return equal if _kernel()((*addresses, equal)) else None


@cache
def _kernel() -> Kernel:
    addresses = types.uintp[::1]
    return compiled(_equal_strings, types.Tuple([addresses, addresses, types.boolean[::1]]), nogil=False)


def _equal_strings(arguments: tuple[Any, ...]) -> bool:
    actual, expected, equal = arguments
    for at in range(len(equal)):
        if not (actual[at] and expected[at]):
            return False
        equal[at] = _compare(actual[at], expected[at]) == 0
        if not equal[at] and _raised():
            _clear()
            return False
    return True
