"""A constant as an operator computes with it: its real values, and how finely they are stored."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import Quantization, TensorSpec

Array = NDArray[Any]
_FLOAT32_EPS = 2.0**-23
_SUBNORMAL_STEPS = 4  # converters raise tiny values to about 1e-7, two steps of float16, rather than lose them


class Use(Enum):
    WEIGHTS = auto()  # of a product, or a table that is looked up
    GAIN = auto()  # multiplies the operator's input
    OFFSET = auto()  # is added to its input or, in a product, to its result
    OTHER = auto()


@dataclass(frozen=True, eq=False)
class Constant:
    """The spacing of what could have been stored, around a value v, is `step + eps * |v|`."""

    values: Array
    use: Use = Use.OTHER
    step: Array | float = 0.0
    eps: float = 0.0
    codes: Array | None = None  # the stored integers
    code_limits: tuple[float, float] = (-np.inf, np.inf)
    is_scaled: bool = True  # if not, the model does not say what its integers stand for
    slot: Hashable = None  # names the stored tensor for Graph.with_constants, if it is a plain float one
    is_rounded: bool = False  # to less than float32
    is_rearranged: bool = False  # its reader gets it in another layout
    factor: Array | float = 1.0  # `values` over that tensor's

    @classmethod
    def decode(cls, stored: Array, spec: TensorSpec, slot: Hashable = None) -> Constant | None:
        """None for shapes, indices, strings and the like."""
        from tensorkind.numerics.cast import cast
        from tensorkind.numerics.quantize import dequantize
        from tensorkind.numerics.quantized import Quantized

        element, scales = spec.dtype, spec.quantization
        if not stored.size or not (element.is_float or (element.is_integer and (scales or element.bits <= 16))):
            return None
        if scales:
            values = dequantize(Quantized(stored, scales))
        else:
            values = stored if element.is_float and element.bits >= 32 else cast(stored, "float32")
        step = _spread(scales, stored.shape) if scales else 1.0
        if form := element.float_format:
            return cls(
                values,
                step=step * form.smallest_positive * _SUBNORMAL_STEPS,
                eps=form.eps,
                slot=None if scales else slot,
                is_rounded=element.bits < 32,
            )
        # Quantisers often leave the lowest code unused.
        limits = element.min + (element.min < 0), element.max
        return cls(values, Use.OTHER, step, _FLOAT32_EPS, stored, limits, is_scaled=scales is not None, is_rounded=True)

    def stored_as(self, spec: TensorSpec) -> Constant:
        """After the graph itself has rounded it to a narrower type."""
        from tensorkind.numerics.cast import cast
        from tensorkind.numerics.quantize import quantize

        if scales := spec.quantization:
            parameters = {"scale": scales.scale, "zero_point": scales.zero_point, "axis": scales.axis}
            stored = quantize(np.nan_to_num(self.values), spec.dtype, block=scales.block, **parameters).values  # type: ignore[arg-type]
        else:
            stored = cast(self.values, spec.dtype, overflow="saturate")
        return Constant.decode(stored, spec) or self

    def used_as(self, use: Use, factor: float = 1.0) -> Constant:
        if factor == 1:
            return replace(self, use=use)
        values, step = np.asarray(self.values * np.float32(factor)), self.step * abs(factor)
        return replace(self, use=use, values=values, step=step, factor=self.factor * factor)


def _spread(scales: Quantization, shape: tuple[int, ...]) -> Array | float:
    """The scales in a shape that broadcasts to the tensor's."""
    if scales.axis is None:
        return abs(float(scales.scale))
    sizes = np.abs(np.asarray(scales.scale, np.float32))
    if scales.block:
        return sizes.repeat(scales.block, scales.axis)[tuple(map(slice, shape))]
    return sizes.reshape([-1 if axis == scales.axis % len(shape) else 1 for axis in range(len(shape))])


def as_affine(kind: str, constant: Constant, *, is_first: bool) -> list[Constant]:
    """The gains and offsets, in order, that arithmetic with a constant amounts to. `is_first` is for `c - x`."""
    if kind in ("add", "mul"):
        return [constant.used_as(Use.OFFSET if kind == "add" else Use.GAIN)]
    if kind == "sub" and is_first:
        return [Constant(np.array(-1, np.float32), Use.GAIN), constant.used_as(Use.OFFSET)]
    if kind == "sub":
        return [constant.used_as(Use.OFFSET, -1)]
    if kind == "div" and not is_first and constant.values.all():
        with np.errstate(over="ignore", invalid="ignore"):
            inverse = np.asarray(1 / constant.values)
            step = constant.step * inverse * inverse
        return [
            Constant(
                inverse, Use.GAIN, step, constant.eps, is_scaled=constant.is_scaled, is_rounded=constant.is_rounded
            )
        ]
    return [constant]


def batch_normalization(
    scale: Constant, bias: Constant, mean: Constant, variance: Constant, epsilon: float
) -> list[Constant]:
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = variance.values + np.float32(epsilon)
        factor = 1 / np.sqrt(spread)
        gain = scale.values * factor
        # A variance may have been rounded up from anywhere down to 0.
        least = np.maximum(spread - variance.step / 2, np.float32(epsilon))
        step = scale.step * factor + 2 * np.abs(scale.values) * (1 / np.sqrt(least) - factor)
    is_rounded = scale.is_rounded or variance.is_rounded
    return [
        mean.used_as(Use.OFFSET, -1),
        Constant(gain, Use.GAIN, step, scale.eps + variance.eps, slot=scale.slot, is_rounded=is_rounded, factor=factor),
        bias.used_as(Use.OFFSET),
    ]
