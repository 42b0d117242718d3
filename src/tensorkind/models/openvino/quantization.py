"""Finds the quantisation in IR, which has no scales of its own.

Integers are dequantised by a Convert, a Subtract and a Multiply. A FakeQuantize rounds floats and leaves them floats.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import SCALARS, DType, Quantization, TensorSpec
from tensorkind.models.openvino.parser import Layer, Network

Array = NDArray[Any]
# A symmetric range leaves its lowest code unused.
_CODE_TYPES = {levels: SCALARS[f"int{bits}"] for bits in (4, 8, 16) for levels in (2**bits, 2**bits - 1)}
_OFF_GRID = 0.05  # of a step: ranges are stored rounded, but one that puts zero farther from a level has no zero point
_MOVES = ("Transpose", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Step:
    """What counts as one operator."""

    type: str
    layers: Sequence[Layer]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    converts: bool = False  # its first input, with the others as its parameters


class Steps:
    """A network's layers, with each quantisation and dequantisation as one step between tensors that have scales."""

    def __init__(self, network: Network) -> None:
        self._network, self.specs = network, dict(network.specs)
        self.hidden: set[str] = set()  # integers that no layer writes, and floats that hold mere codes
        self._writers = {name: layer for layer in network.layers for name in layer.outputs}
        self._readers: dict[str, list[Layer]] = defaultdict(list)
        for layer in network.layers:
            for name in layer.inputs:
                self._readers[name].append(layer)
        found: dict[Layer, Sequence[Step]] = {}
        for layer in network.layers:
            if layer not in found and layer.type in ("Convert", "FakeQuantize"):
                steps = list(self._dequantization(layer) if layer.type == "Convert" else self._rounding(layer))
                if steps:  # they take the place of their last layer, by which time their parameters are there
                    found |= dict.fromkeys(steps[-1].layers, ()) | {steps[-1].layers[-1]: steps}
        self.steps = [
            step
            for layer in network.layers
            if layer.type not in ("Parameter", "Result") and not any(name in network.stored for name in layer.outputs)
            for step in found.get(layer, [Step(layer.type, [layer], layer.inputs, layer.outputs)])
        ]

    def constant(self, name: str) -> Array | None:
        """Through changes of type."""
        while (writer := self._writers[name]).type == "Convert":
            name = writer.inputs[0]
        return self._network.values(name).astype(np.float64) if name in self._network.stored else None

    def ranges(self, layer: Layer) -> list[Array]:
        """The low and high ends that a FakeQuantize takes, and those that it gives; fewer if any is computed."""
        return [end for end in map(self.constant, layer.inputs[1:]) if end is not None]

    def _only_reader(self, layer: Layer, kind: str) -> Layer | None:
        readers = self._readers[layer.outputs[0]]
        is_it = len(readers) == 1 and readers[0].type == kind and readers[0].inputs[0] == layer.outputs[0]
        return readers[0] if is_it else None

    def _integers(self, name: str) -> TensorSpec | None:
        spec = self.specs.get(name)
        return spec if spec and spec.dtype.is_integer else None

    def _dequantization(self, convert: Layer) -> Iterator[Step]:
        codes, subtract = self._integers(convert.inputs[0]), self._only_reader(convert, "Subtract")
        multiply = self._only_reader(subtract or convert, "Multiply")
        if codes is None or multiply is None or self._integers(convert.outputs[0]):
            return
        # Wide integers that are computed are sizes or positions, which are scaled but not quantised.
        if codes.dtype.bits > 16 and codes.name not in self._network.stored:
            return
        scale, zero = self.constant(multiply.inputs[1]), self.constant(subtract.inputs[1]) if subtract else np.zeros(())
        scales = None if scale is None or zero is None else _quantization(scale, zero, codes)
        if scales and (codes.quantization or scales) == scales:
            self.specs[codes.name] = replace(codes, quantization=scales)
            layers = list(filter(None, (convert, subtract, multiply)))
            parameters = (layer.inputs[1] for layer in layers[1:])
            yield Step("Dequantize", layers, (codes.name, *parameters), multiply.outputs, converts=True)

    def _rounding(self, layer: Layer) -> Iterator[Step]:
        known, levels = self.ranges(layer), int(layer.attributes["levels"])
        result, element = self.specs.get(layer.outputs[0]), _CODE_TYPES.get(levels)
        if len(known) < 4 or result is None or element is None:
            return
        taken, given = known[:2], known[2:]
        convert = self._only_reader(layer, "Convert")
        codes = convert and self._integers(convert.outputs[0])
        if convert and codes and _are_codes(given, levels, codes.dtype):
            if scales := _grid(taken, levels, codes):
                self.specs[codes.name] = replace(codes, quantization=scales)
                yield Step(layer.type, [layer, convert], layer.inputs, convert.outputs, converts=True)
            return
        self._scale_fed_codes(layer, taken, given, levels)
        unseen = replace(result, dtype=element, name=f"{result.name} (quantised)")
        if scales := _grid(given, levels, unseen):
            self.specs[unseen.name] = replace(unseen, quantization=scales)
            self.hidden.add(unseen.name)
            yield Step(layer.type, [], layer.inputs, (unseen.name,), converts=True)
            yield Step("Dequantize", [layer], (unseen.name,), layer.outputs, converts=True)

    def _scale_fed_codes(self, layer: Layer, taken: Sequence[Array], given: Sequence[Array], levels: int) -> None:
        """A quantised input is converted to floats, perhaps moved about, and only then mapped to its real range."""
        passed = [layer.inputs[0]]
        while (writer := self._writers[passed[-1]]).type in _MOVES:
            passed.append(writer.inputs[0])
        codes = self._integers(writer.inputs[0]) if writer.type == "Convert" else None
        if codes and _are_codes(taken, levels, codes.dtype) and given[0].size == given[1].size == 1:
            self.specs[codes.name] = replace(codes, quantization=_grid(given, levels, codes))
            self.hidden.update(passed)


def _are_codes(ends: Sequence[Array], levels: int, element: DType) -> bool:
    return bool(np.allclose(ends[1], element.max) and np.allclose(ends[0], element.max - levels + 1))


def _grid(ends: Sequence[Array], levels: int, codes: TensorSpec) -> Quantization | None:
    """The scales under which the highest `levels` codes span a range."""
    scale = (ends[1] - ends[0]) / (levels - 1)
    with np.errstate(all="ignore"):
        return _quantization(scale, codes.dtype.max - ends[1] / scale, codes) if (scale > 0).all() else None


def _quantization(scale: Array, zero: Array, codes: TensorSpec) -> Quantization | None:
    """From a scale and a zero point that broadcast to the tensor; None if a Quantization cannot say that."""
    whole = np.rint(zero)
    if not ((abs(zero - whole) <= _OFF_GRID) & (codes.dtype.min <= whole) & (whole <= codes.dtype.max)).all():
        return None
    scale, whole = np.broadcast_arrays(scale.astype(np.float32), whole.astype(np.int64))
    if scale.size == 1:
        return Quantization(scale.item(), whole.item()) if scale.item() > 0 else None
    if codes.shape is None or scale.ndim > len(codes.shape):
        return None
    sizes = (1,) * (len(codes.shape) - scale.ndim) + scale.shape
    varying = [axis for axis, size in enumerate(sizes) if size > 1]
    if any(codes.shape[axis] != sizes[axis] for axis in varying):
        return None
    if len(varying) == 1:
        return Quantization(scale.reshape(-1), whole.reshape(-1), varying[0])
    if (shape := codes.static_shape) is None:
        return None
    # Blocks lie along one axis, so along the others each scale is repeated.
    along = max(range(len(shape)), key=lambda axis: 0 if axis in varying else shape[axis])
    blocks = (*shape[:along], sizes[along], *shape[along + 1 :])
    scale, whole = (np.broadcast_to(each.reshape(sizes), blocks) for each in (scale, whole))
    return Quantization(scale, whole, along, math.prod(shape) // math.prod(blocks))
