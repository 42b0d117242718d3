"""MaxPool3D and AveragePool3D, the custom operators that TensorFlow's converter writes and LiteRT's wheel lacks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorkind.errors import ModelError
from tensorkind.runtimes.custom_operators import CustomNode, Kernel

_TYPES = ("float32", "int8", "int16")
_SCALE_TOLERANCE = 1e-6


class _Axis(NamedTuple):
    """The windows along one axis, clipped to the input: each covers first[i] up to, but not including, end[i]."""

    number: int
    first: NDArray[np.int64]
    end: NDArray[np.int64]


def _axes(node: CustomNode, x: NDArray[Any]) -> list[_Axis]:
    options = node.options
    layout, padding = options.get("data_format", "NDHWC"), options.get("padding")
    if layout != "NDHWC" or x.ndim != 5 or x.dtype.name not in _TYPES:
        raise ModelError(f"it has {x.ndim} axes of {x.dtype} as {layout}; expected NDHWC in {', '.join(_TYPES)}.")
    if padding not in ("SAME", "VALID"):
        raise ModelError(f"its padding is {padding!r}; expected SAME or VALID.")
    for key in ("ksize", "strides"):
        sizes = options.get(key)
        is_list = isinstance(sizes, list) and len(sizes) == 5 and all(isinstance(s, int) and s > 0 for s in sizes)
        if not is_list or options[key][::4] != [1, 1]:
            raise ModelError(f"its {key} is {sizes}; expected [1, depth, height, width, 1].")
    before, after = node.inputs[0].quantization, node.outputs[0].quantization
    if (
        before
        and after
        and (before.zero_point != after.zero_point or abs(before.scale - after.scale) > _SCALE_TOLERANCE)
    ):
        raise ModelError(f"its input has {before} and its output {after}; expected the same for both.")
    axes = []
    for number in (1, 2, 3):
        size, window, stride = x.shape[number], options["ksize"][number], options["strides"][number]
        count = max(-(-(size if padding == "SAME" else size - window + 1) // stride), 0)
        # An odd padding puts its extra element at the end.
        first = np.arange(count) * stride - max((count - 1) * stride + window - size, 0) // 2
        axes.append(_Axis(number, np.maximum(first, 0), np.minimum(first + window, size)))
    return axes


def _reduce(x: NDArray[Any], axis: _Axis, combine: Callable[..., Any]) -> NDArray[Any]:
    """A box is reduced one axis at a time, which takes d + h + w passes rather than d * h * w."""
    result = x.take(axis.first, axis.number)
    lengths = (axis.end - axis.first).reshape(-1, *(1,) * (x.ndim - 1 - axis.number))
    for step in range(1, lengths.max(initial=0)):
        inside = True if step < lengths.min() else step < lengths
        combine(result, x.take(axis.first + step, axis.number, mode="clip"), out=result, where=inside)
    return result


def max_pool(node: CustomNode, x: NDArray[Any]) -> NDArray[Any]:
    for axis in _axes(node, x):
        x = _reduce(x, axis, np.maximum)
    return x


def average_pool(node: CustomNode, x: NDArray[Any]) -> NDArray[Any]:
    """Padding is left out of the average, and integers round ties away from zero."""
    axes = _axes(node, x)
    total: NDArray[Any] = x.astype(np.float64 if x.dtype.kind == "f" else np.int64)
    for axis in axes:
        total = _reduce(total, axis, np.add)
    count = np.einsum("d,h,w->dhw", *(axis.end - axis.first for axis in axes))[..., None]
    mean: NDArray[Any] = total / count if x.dtype.kind == "f" else np.sign(total) * ((abs(total) + count // 2) // count)
    return mean.astype(x.dtype)


KERNELS: dict[str, Kernel] = {"MaxPool3D": max_pool, "AveragePool3D": average_pool}
