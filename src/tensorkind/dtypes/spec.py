"""Tensor descriptors: what a model or a file says about a tensor, without its values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from tensorkind.dtypes.core import DType

if TYPE_CHECKING:
    from numpy.typing import NDArray

# A size, the name of a free dimension, or None for a free dimension without a name.
Dim = int | str | None


def format_shape(shape: Sequence[Dim] | None) -> str:
    return "[...]" if shape is None else f"[{','.join('?' if dim is None else str(dim) for dim in shape)}]"


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = (stored - zero_point) * scale.

    Per tensor, both are numbers. Per axis, they are vectors along `axis`. Per block, they have the tensor's shape with
    `axis` divided by `block`, rounded up. A zero point may always be one number.
    """

    scale: float | NDArray[Any]
    zero_point: int | NDArray[Any] = 0
    axis: int | None = None
    block: int | None = None

    def __eq__(self, other: object) -> bool:
        import numpy as np

        return (
            isinstance(other, Quantization)
            and (self.axis, self.block) == (other.axis, other.block)
            and np.array_equal(self.scale, other.scale)
            and bool(np.all(np.asarray(self.zero_point) == np.asarray(other.zero_point)))
        )

    def __hash__(self) -> int:
        return hash((self.axis, self.block))

    def __str__(self) -> str:
        if self.axis is None:
            return f"scale {float(self.scale):.6g}, zero point {int(self.zero_point)}"
        return f"scales along axis {self.axis}" + (f" in blocks of {self.block}" if self.block else "")


@dataclass(frozen=True)
class ImageInfo:
    """What a model's metadata says about an image input; None where it is silent."""

    channels: Literal["gray", "rgb", "bgr"] | None = None
    black: tuple[float, ...] | None = None  # the real value of a pixel at 0: one number, or one for each channel
    white: tuple[float, ...] | None = None  # and at 255


@dataclass(frozen=True)
class TensorSpec:
    """A tensor descriptor. One without a name is anonymous; one without a shape has an unknown rank."""

    dtype: DType
    shape: tuple[Dim, ...] | None = None
    name: str = ""
    description: str = ""
    quantization: Quantization | None = None
    required: bool = True
    image: ImageInfo | None = None
    container: str | None = None  # such as "sequence<map<int64,float32>>"; dtype is then the innermost type
    largest: tuple[int, ...] | None = None  # the most that each size may be, if free ones are bounded

    @property
    def is_anonymous(self) -> bool:
        return not self.name

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape, if no dimension is free."""
        sizes = tuple(dim for dim in self.shape or () if isinstance(dim, int))
        return sizes if sizes == self.shape else None

    @property
    def size(self) -> int | None:
        return None if self.static_shape is None else math.prod(self.static_shape)

    def accepts_shape(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(size == dim for size, dim in zip(shape, self.shape, strict=True) if isinstance(dim, int))
        )

    def __str__(self) -> str:
        text = self.container or f"{self.dtype}{format_shape(self.shape)}"
        return f"{text} ({self.quantization})" if self.quantization else text
