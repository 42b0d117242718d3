"""Packs arrays into the bytes that files and runtimes hold: little-endian, first element in the lowest bits."""

import math
from typing import Any

import numpy as np

from tensorkind.dtypes import DTypeLike
from tensorkind.errors import InputError
from tensorkind.numerics.arrays import Array, ArrayLike, Shape, as_array, as_shape, numeric_type
from tensorkind.numerics.cast import cast, refuse
from tensorkind.numerics.tiles import contiguous, run_tiles

_GROUP = 8  # elements that fill whole bytes in every type


def pack(array: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """The elements in C order as a flat uint8 array, which is a view of them where the type needs no packing.

    With `dtype` they are first rounded to that type, and a value out of its range is an error.
    """
    values = as_array(array)
    own = numeric_type(values.dtype, "pack")
    target = own if dtype is None else numeric_type(dtype, "pack")
    if target.numpy != own.numpy:
        values = cast(values, target, overflow="error")
    if not target.is_packed:
        return contiguous(values).reshape(-1).view(np.uint8)
    from tensorkind.numerics.kernels.pack import pack_kernel

    packed = np.empty(target.nbytes(values.size), np.uint8)
    for refused in run_tiles(pack_kernel(target.bits), (values,), packed, unit=_GROUP):
        if refused >= 0:
            refuse(values, refused, target)
    return packed


def unpack(data: Any, dtype: DTypeLike, shape: Shape) -> Array:
    """The array that `data`, bytes or an array of them, holds. It is a view of them where the type needs no packing."""
    target, sizes = numeric_type(dtype, "unpack"), as_shape(shape)
    if isinstance(data, list) or hasattr(data, "__dlpack__"):
        packed = pack(data, "uint8" if isinstance(data, list) else None)
    else:
        try:
            packed = np.frombuffer(data, np.uint8)
        except TypeError, ValueError, BufferError:
            raise InputError(f"The data is a {type(data).__name__}; expected contiguous bytes or an array.") from None
    needed = target.nbytes(math.prod(sizes))
    if packed.size != needed:
        raise InputError(f"The data has {packed.size} bytes; expected {needed} for {target} of shape {sizes}.")
    if not target.is_packed:
        return packed.view(target.numpy).reshape(sizes)
    from tensorkind.numerics.kernels.pack import unpack_kernel

    values = np.empty(sizes, target.numpy)
    run_tiles(unpack_kernel(target.bits), (values,), packed, unit=_GROUP)
    return values
