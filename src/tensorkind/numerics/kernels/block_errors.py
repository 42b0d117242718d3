"""The kernel that measures each block of a quantised tensor against the values that it was made from."""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from tensorkind.numerics.kernels import Kernel
from tensorkind.numerics.kernels.compiler import compiled

# The fewest neighbours that share a scale in any block format.
GROUP = 16
_CHUNK = 2048  # values that stay in the first cache while each is set against its neighbours


@cache
def block_errors_kernel() -> Kernel:
    """Takes (actual, expected, sums, disordered): float32 twice, and a row of float64 and a flag for each block.

    The sums are the largest expected magnitude, the largest error, and the sums of expected squared, of the error
    squared and of their product. A block is disordered if the sides rank two values of one group in opposite ways.
    """
    values = types.Array(types.float32, 1, "C", readonly=True)
    return compiled(_block_errors, types.Tuple([values, values, types.float64[:, ::1], types.boolean[::1]]))


def _block_errors(arguments: tuple[Any, ...]) -> None:
    actual, expected, sums, disordered = arguments
    length = len(actual) // len(sums)
    for block in range(len(sums)):
        found, wanted = actual[block * length :], expected[block * length :]
        peak = worst = signal = error = product = 0.0
        for at in range(length):
            value = np.float64(wanted[at])
            difference = found[at] - value
            peak, worst = max(peak, abs(value)), max(worst, abs(difference))
            signal += value * value
            error += difference * difference
            product += difference * value
        sums[block] = peak, worst, signal, error, product

    # Each distance is a pass of its own over a chunk, since loops that long vectorise.
    places = (np.arange(_CHUNK) % GROUP).astype(np.int32)
    flags = np.empty(_CHUNK, np.int32)
    for start in range(0, len(actual), _CHUNK):
        found, wanted = actual[start : start + _CHUNK], expected[start : start + _CHUNK]
        flags[:] = 0
        for distance in range(1, GROUP):
            found_next, wanted_next, room = found[distance:], wanted[distance:], np.int32(GROUP - distance)
            for at in range(len(found_next)):
                opposed = (found[at] - found_next[at]) * (wanted[at] - wanted_next[at]) < np.float32(0)
                flags[at] |= opposed & (places[at] < room)
        if flags.sum():
            for at in range(len(found)):
                if flags[at]:
                    disordered[(start + at) // length] = True
