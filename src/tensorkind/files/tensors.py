"""What every format reads into and writes from: described tensors whose values are opened on demand."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorkind.dtypes import DType, Kind, Quantization, TensorSpec, format_shape
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import InputError
from tensorkind.files.buffers import Buffer
from tensorkind.files.limits import MAX_RANK, checked_shape, subject
from tensorkind.files.text.options import TextOptions
from tensorkind.files.values import ArrayValues, PackedValues, Reinterpreted, Values
from tensorkind.numerics.arrays import Array, as_array
from tensorkind.numerics.quantized import BLOCK_SCHEMES, Quantized

type Value = Array | Quantized


@dataclass(frozen=True)
class Scaling:
    """A `Quantized`'s parameters, with scales and zero points that are still unread."""

    scale: Tensor
    zero_point: Tensor
    axis: int | None = None
    block: int | None = None
    scheme: str | None = None
    global_scale: float | None = None

    @classmethod
    def of(cls, parameters: Quantization, scheme: str | None = None, global_scale: float | None = None) -> Scaling:
        axis = -1 if parameters.block and parameters.axis is None else parameters.axis
        parts = (as_array(parameters.scale), as_array(parameters.zero_point))
        scale, zero_point = (Tensor.of("", p.reshape(()) if axis is None and p.size == 1 else p) for p in parts)
        return cls(
            scale,
            zero_point,
            axis,
            parameters.block,
            scheme,
            None if global_scale is None else float(global_scale),
        )

    def quantization(self) -> Quantization:
        scale, zero_point = self.scale.open().array(), self.zero_point.open().array()
        return Quantization(
            scale if scale.ndim else float(scale),
            zero_point if zero_point.ndim else int(zero_point),
            self.axis,
            self.block,
        )

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Raises unless there is one scale, or one for each channel or block of a tensor of this shape."""
        axis, block = self.axis, self.block
        if self.scheme is not None and self.scheme not in BLOCK_SCHEMES:
            raise InputError(f"{subject(name)} has the unknown block format {self.scheme!r:.40}")
        if axis is not None and not (type(axis) is int and -len(shape) <= axis < len(shape)):
            raise InputError(f"{subject(name)} has {len(shape)} axes, but scales along axis {axis!r:.20}")
        if block is not None and not (type(block) is int and block > 0 and axis is not None):
            raise InputError(f"{subject(name)} has the block size {block!r:.20}; expected a positive one and an axis")
        expected: tuple[int, ...] = ()
        if axis is not None:
            axis %= len(shape)
            expected = (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :]) if block else (shape[axis],)
        for part in (self.scale, self.zero_point):
            if part.shape not in (expected, ()) or part.dtype.is_vector or part.dtype.kind is Kind.STRING:
                raise InputError(
                    f"{subject(name)} has scales or zero points of {part.dtype}{format_shape(part.shape)}; "
                    f"expected numbers of the shape {format_shape(expected)}"
                )


@dataclass(frozen=True)
class Blocks:
    """How a file holds a tensor that opens as float32: in blocks of bytes, each with its own scales."""

    format: str  # ggml's name for it
    length: int  # the values in a block
    stored: Tensor  # a row of uint8 for each block
    is_readable: bool  # whether the format can be dequantised


# Never changed in place, but not frozen: that would triple the cost of making one, and a file may hold a million.
@dataclass(slots=True)
class Tensor:
    """`open` may inflate or parse, so hold on to its result while reading, and no longer."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    open: Callable[[], Values]
    description: str = ""
    scaling: Scaling | None = None
    opaque: bool = False  # the file gives the size of an element but no type; dtype is an unsigned integer
    blocks: Blocks | None = None

    @classmethod
    def of(cls, name: str, value: Any) -> Tensor:
        """From an array, anything that NumPy makes one of, or a `Quantized`."""
        if isinstance(value, Quantized):
            scaling = Scaling.of(value.quantization, value.scheme, value.global_scale)
            return replace(cls.of(name, value.values), scaling=scaling)
        array = value if type(value) is np.ndarray else as_array(value)
        if array.dtype.hasobject and not all(issubclass(kind, str | bytes) for kind in set(map(type, array.flat))):
            raise InputError(f"{subject(name)} holds Python objects; expected numbers or strings")
        dtype = find_dtype(array.dtype)
        shape = array.shape if array.ndim <= MAX_RANK else checked_shape(array.shape, name)
        return cls(name, dtype, shape, partial(ArrayValues, dtype, array))

    @classmethod
    def at(cls, name: str, dtype: DType, shape: tuple[int, ...], buffer: Buffer, offset: int = 0) -> Tensor:
        buffer.require(offset + dtype.nbytes(math.prod(shape)), subject(name))
        return cls(name, dtype, shape, partial(PackedValues, dtype, shape, buffer, offset))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """When packed, without scales; 0 for strings, which have no fixed size."""
        return self.dtype.nbytes(math.prod(self.shape)) if self.dtype.bits else 0

    @property
    def stored_bytes(self) -> int:
        return (self.blocks.stored if self.blocks else self).nbytes

    @property
    def type_name(self) -> str:
        if self.scaling is None:
            return self.blocks.format if self.blocks else self.dtype.name
        return self.scaling.scheme or f"quantised {self.dtype}"

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(
            self.dtype, self.shape, self.name, self.description, self.scaling.quantization() if self.scaling else None
        )

    def value(self) -> Value:
        array = self.open().array()
        if self.scaling is None:
            return array
        return Quantized(array, self.scaling.quantization(), self.scaling.scheme, self.scaling.global_scale)

    def reinterpreted(self, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        return replace(
            self, dtype=dtype, shape=shape, open=lambda: Reinterpreted(dtype, shape, self.open()), opaque=False
        )


@dataclass(frozen=True)
class Contents:
    tensors: Sequence[Tensor]
    metadata: Mapping[str, str] = field(default_factory=dict)
    untyped: bool = False
    parts: tuple[Path, ...] = ()  # other files that were read: shards, external data, a folder's files
    shards: Mapping[Path, Sequence[str]] = field(default_factory=dict)  # with the names of their tensors
    in_memory: bool = False  # nothing is read from the file any more


@dataclass(frozen=True)
class Hint:
    """What the caller knows about a file that does not describe itself. The shape may hold one -1."""

    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    text: TextOptions = TextOptions()  # noqa: RUF009 - it is frozen
    provisional: bool = False  # the values will not be used, so ambiguous text is no error
