"""A tensor's elements, readable piece by piece and from several threads."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from tensorkind.dtypes import DType, Kind
from tensorkind.files.buffers import Buffer, Bytes, Spool, as_bytes
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.tiles import contiguous

type Box = tuple[slice, ...]

# Elements in one piece. A multiple of 8, so that a piece of any packed type starts on a byte.
SPAN = 1 << 19


def spans(size: int, step: int = SPAN) -> Iterator[tuple[int, int]]:
    return ((start, min(start + step, size)) for start in range(0, size, step))


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """The few rectangles that make up the elements from `start` to `stop` in row-major order."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        corner = [start // stride % dim for stride, dim in zip(strides, shape, strict=True)]
        count = min(shape[axis] - corner[axis], (stop - start) // strides[axis])
        extents = [1] * axis + [count, *shape[axis + 1 :]]
        yield tuple(slice(low, low + extent) for low, extent in zip(corner, extents, strict=True))
        start += count * strides[axis]


class Values(ABC):
    """Positions count elements in row-major order, and `start` is a multiple of 8."""

    def __init__(self, dtype: DType, shape: tuple[int, ...]) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size = math.prod(shape)

    @abstractmethod
    def flat(self, start: int, stop: int) -> Array: ...

    def packed(self, start: int, stop: int) -> Bytes:
        """The same elements as files hold them."""
        if not self.dtype.is_packed:
            return as_bytes(self.flat(start, stop))
        from tensorkind.numerics.pack import pack

        return pack(self.flat(start, stop), self.dtype)

    def array(self) -> Array:
        return self.flat(0, self.size).reshape(self.shape)

    def mapped(self) -> Array:
        """The whole array, kept on disk if it is large and has to be computed."""
        if self.size <= SPAN or self.dtype.kind is Kind.STRING:
            return self.array()
        spool = Spool()
        for start, stop in spans(self.size):
            spool.write(self.flat(start, stop))
        return ItemValues(self.dtype, self.shape, spool.finish()).array()


class PackedValues(Values):
    """Little-endian, row-major elements at an offset in a buffer."""

    def __init__(self, dtype: DType, shape: tuple[int, ...], buffer: Buffer, offset: int = 0) -> None:
        # Without a call to the base, which costs as much as reading a tiny tensor.
        self.dtype, self.shape, self.size = dtype, shape, math.prod(shape)
        self._buffer, self._offset = buffer, offset

    def packed(self, start: int, stop: int) -> Bytes:
        bits = self.dtype.bits * self.dtype.lanes
        return self._buffer.view(self._offset + start * bits // 8, self._offset + (stop * bits + 7) // 8)

    def flat(self, start: int, stop: int) -> Array:
        return _unpacked(self.packed(start, stop), self.dtype, stop - start)

    def array(self) -> Array:
        if self.dtype.is_packed:
            return super().array()
        if type(self._buffer.data) is bytes:  # whose pages need no counting
            return np.ndarray(self.shape, self.dtype.numpy, self._buffer.data, self._offset)
        return np.ndarray(self.shape, self.dtype.numpy, self.packed(0, self.size))

    def mapped(self) -> Array:
        return super().mapped() if self.dtype.is_packed else self.array()


class ItemValues(Values):
    """Elements in a buffer as an array holds them, one to an item."""

    def __init__(self, dtype: DType, shape: tuple[int, ...], buffer: Buffer) -> None:
        super().__init__(dtype, shape)
        self._buffer = buffer

    def flat(self, start: int, stop: int) -> Array:
        native = self.dtype.numpy
        return self._buffer.view(start * native.itemsize, stop * native.itemsize).view(native)

    def mapped(self) -> Array:
        return self.array()


class Reinterpreted(Values):
    """The bytes of other values, read as another type and shape of the same total size."""

    def __init__(self, dtype: DType, shape: tuple[int, ...], source: Values) -> None:
        super().__init__(dtype, shape)
        self._source = source

    def packed(self, start: int, stop: int) -> Bytes:
        low, high = self.dtype.nbytes(start), self.dtype.nbytes(stop)
        group = self._source.dtype.nbytes(8)
        data = self._source.packed(low // group * 8, min(-(-high // group) * 8, self._source.size))
        return data[low % group :][: high - low]

    def flat(self, start: int, stop: int) -> Array:
        return _unpacked(self.packed(start, stop), self.dtype, stop - start)


class ArrayValues(Values):
    """An array with any strides and byte order."""

    def __init__(self, dtype: DType, array: Array) -> None:
        super().__init__(dtype, array.shape)
        self._array = array

    def flat(self, start: int, stop: int) -> Array:
        if self._array.flags.c_contiguous:
            return self._native(self._array.reshape(-1)[start:stop])
        parts = [contiguous(self._array[box]).reshape(-1) for box in boxes(self.shape, start, stop)]
        return self._native(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def packed(self, start: int, stop: int) -> Bytes:
        array = self._array
        if stop - start == self.size and array.dtype is self.dtype.numpy and not self.dtype.is_packed:
            return contiguous(array).ravel().view(np.uint8)
        return super().packed(start, stop)

    def array(self) -> Array:
        return self._native(self._array)

    def mapped(self) -> Array:
        return self._array

    def _native(self, array: Array) -> Array:
        native = self.dtype.numpy
        return array.view(native) if array.dtype == native and native.metadata else array.astype(native, copy=False)


class Elementwise(Values):
    """Other values, each passed through a function."""

    def __init__(
        self, dtype: DType, source: Values, function: Callable[[Array], Array], shape: tuple[int, ...]
    ) -> None:
        super().__init__(dtype, shape)
        self._source = source
        self._function = function

    def flat(self, start: int, stop: int) -> Array:
        return self._function(self._source.flat(start, stop))


def _unpacked(data: Bytes, dtype: DType, count: int) -> Array:
    if not dtype.is_packed:
        return data.view(dtype.numpy)
    from tensorkind.numerics.pack import unpack

    return unpack(data, dtype, (count,))
