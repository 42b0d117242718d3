"""Vectors of one to four lanes, laid out as HIP's are."""

from typing import Any

import numpy as np

from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import DTypeError, InputError
from tensorkind.numerics.arrays import Array, ArrayLike, as_array, as_parts
from tensorkind.numerics.tiles import contiguous


def as_vectors(x: ArrayLike) -> Array:
    """The last axis, of length 1 to 4, as the lanes x, y, z and w of vectors. A view where that axis is contiguous."""
    array = as_array(x)
    dtype = find_dtype(array.dtype)
    if dtype.is_vector:
        return array
    if not array.ndim:
        raise InputError("The array has no axis to take lanes from; expected a last axis of length 1 to 4.")
    vector = dtype.vector(array.shape[-1])
    if array.strides[-1] != array.itemsize or not array.dtype.isnative:
        array = contiguous(array)
    return array.view(vector.numpy)[..., 0]


def as_lanes(x: ArrayLike) -> Array:
    """A view of vectors with one more axis, which holds their lanes."""
    array = as_array(x)
    if not (dtype := find_dtype(array.dtype)).is_vector:
        raise DTypeError(f"The array holds {dtype}; expected a vector type such as float32x4. See as_vectors.")
    return as_parts(array)


def format_value(value: Any) -> str:
    """One element as text: a vector as (1, 2, 3, 4), 8-bit lanes as numbers, and a string in quotes."""
    if isinstance(value, np.void | np.ndarray) and value.dtype.names:
        return f"({', '.join(format_value(value[lane][()]) for lane in value.dtype.names)})"
    if isinstance(value, str | bytes):
        return repr(str(value) if isinstance(value, str) else bytes(value))
    return str(value)
