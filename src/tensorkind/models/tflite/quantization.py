"""TFLite's ways to scale a tensor: as a whole, along an axis, by blocks, and along several axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from tensorkind.dtypes import Quantization, format_shape

# Their `scales` and `zeroPoints` are the indices of other tensors.
_INDIRECT = (schema.BlockwiseQuantizationT, schema.MultiAxisQuantizationT)


def scale_details(tensor: Any) -> Any:
    """What names the tensors that hold a tensor's scales and zero points; None unless they are kept that way."""
    details = tensor.quantization and tensor.quantization.details
    return details if isinstance(details, _INDIRECT) else None


def has_unknown_scheme(tensor: Any) -> bool:
    return bool(tensor.quantization and tensor.quantization.detailsType) and not scale_details(tensor)


def read_quantization(
    tensor: Any, shape: Sequence[int], constant: Callable[[int], NDArray[Any] | None]
) -> Quantization | None:
    """`constant` gives the values of the subgraph's tensors by index. Raises ValueError if the scales do not fit."""
    stored = tensor.quantization
    if details := scale_details(tensor):
        scales = constant(details.scales)
        return None if scales is None else _by_blocks(shape, details, scales, constant(details.zeroPoints))
    if stored is None or stored.scale is None or not len(stored.scale):
        return None
    zeros = np.zeros(1, int) if stored.zeroPoint is None or not len(stored.zeroPoint) else np.array(stored.zeroPoint)
    if len(stored.scale) == 1:
        return Quantization(float(stored.scale[0]), int(zeros[0])) if stored.scale[0] else None
    # Old converters gave a bias the axis of its weights.
    axis = stored.quantizedDimension if len(shape) > 1 else 0
    return Quantization(np.array(stored.scale), zeros if zeros.size > 1 and zeros.any() else int(zeros[0]), axis)


def _block_shape(shape: Sequence[int], details: Any) -> list[int]:
    """How many elements share a scale, along each axis."""
    if isinstance(details, schema.MultiAxisQuantizationT):
        axes = [int(axis) for axis in details.quantizedDimensions]
        if axes != sorted(set(axes) & set(range(len(shape)))):
            raise ValueError(f"scales along the axes {axes} of {format_shape(shape)}")
        sizes = [1 if axis in axes else max(size, 1) for axis, size in enumerate(shape)]
        return [*sizes[:-1], details.blockSize or sizes[-1]]
    if details.blockShape is not None and len(details.blockShape):
        return [int(size) for size in details.blockShape]
    return [*(1 for _ in shape[1:]), details.blockSize]


def _by_blocks(shape: Sequence[int], details: Any, scales: NDArray[Any], zeros: NDArray[Any] | None) -> Quantization:
    block = _block_shape(shape, details)
    fits = len(block) == len(shape) and min(block) > 0
    grid = [-(-size // each) for size, each in zip(shape, block, strict=True)] if fits else []
    if not fits or scales.size != math.prod(grid) or scales.dtype.kind in "iuO":
        raise ValueError(
            f"{scales.size} scales of {scales.dtype} for blocks of {format_shape(block)} in {format_shape(shape)}"
        )
    # A Quantization has blocks along one axis, so along the others each scale is repeated.
    along = max(range(len(shape)), key=lambda axis: (block[axis], axis))

    def spread(values: NDArray[Any]) -> NDArray[Any]:
        values = values.reshape(grid)
        for axis, size in enumerate(shape):
            if axis != along and block[axis] > 1:
                values = values.take(np.arange(size) // block[axis], axis)
        return values

    zero_point = 0 if zeros is None else int(zeros.item()) if zeros.size == 1 else spread(zeros)
    return Quantization(spread(scales), zero_point, along, block[along])
