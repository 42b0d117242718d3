"""Takes in arrays from NumPy, Python, torch and DLPack producers without copying them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import SCALARS, DType, DTypeLike, Kind
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import DTypeError, InputError

type Array = NDArray[Any]
type ArrayLike = Any  # also torch tensors, which cannot be named without importing torch
type Shape = int | tuple[int, ...] | list[int]


def as_array(source: ArrayLike) -> Array:
    """A NumPy array that shares the memory of a tensor on the CPU, or holds the numbers of any other, or of a list."""
    if isinstance(source, np.ndarray):
        if type(source) is not np.ndarray and isinstance(source, np.ma.MaskedArray):
            raise InputError("A masked array would lose its mask; pass array.filled(value) or array.compressed().")
        return np.asarray(source)
    if hasattr(source, "__dlpack__"):
        from tensorkind.numerics.dlpack import from_dlpack

        return from_dlpack(source)
    try:
        array = np.asarray(source)
    except ValueError as error:
        raise InputError(f"The {type(source).__name__} is not a tensor: {error}") from None
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        raise InputError(f"{source!r:.80} is not a tensor; expected an array, or numbers that fit one 64-bit type.")
    return array


def as_shape(shape: Shape) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise InputError(f"The shape is {shape!r}; expected whole numbers that are not negative.")
    return tuple(map(int, sizes))


def numeric_type(source: DTypeLike, job: str) -> DType:
    dtype = find_dtype(source)
    if dtype.kind is Kind.STRING:
        raise DTypeError(f"Cannot {job} strings or objects; expected a numeric type.")
    return dtype


def part_type(dtype: DType) -> DType:
    """The type of a vector's lanes, or of a complex number's parts; any other type itself."""
    return SCALARS[f"float{dtype.bits // 2}"] if dtype.kind is Kind.COMPLEX else dtype.scalar


def as_parts(array: Array) -> Array:
    """A view of vectors or complex numbers with a last axis for their lanes or parts."""
    part = part_type(find_dtype(array.dtype)).numpy
    return array[..., np.newaxis].view(part if array.dtype.isnative else part.newbyteorder())


def index_of(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The index of a position in C order."""
    return tuple(map(int, np.unravel_index(position, shape)))


def output_array(out: ArrayLike, dtype: DType, shape: tuple[int, ...]) -> Array:
    """The caller's `out`, once it is known to be able to take the result."""
    if type(out) is not np.ndarray and not hasattr(out, "__dlpack__"):
        raise InputError(f"out is a {type(out).__name__}; expected an array.")
    array = out if type(out) is np.ndarray else _shared_with(out)
    if array.dtype != dtype.numpy or array.shape != shape:
        raise InputError(f"out is {array.dtype} of shape {array.shape}; expected {dtype} of shape {shape}.")
    if not array.flags.writeable:
        raise InputError("out is read-only; expected an array that can be written.")
    return array


def _shared_with(out: ArrayLike) -> Array:
    from tensorkind.numerics.dlpack import is_on_host

    if not is_on_host(out):
        raise InputError("out is on another device; expected an array in CPU memory.")
    return as_array(out)
