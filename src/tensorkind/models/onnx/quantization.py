"""Which scale and zero point belong to which tensor. ONNX keeps them on the operators that read and write it."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorkind.files.formats.onnx_proto import schema
from tensorkind.models.onnx.parser import int_attribute

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """Scales as a `Quantization` holds them."""

    shape: Shape
    axis: int | None = None
    block: int | None = None


class Scaled(NamedTuple):
    """The names of a tensor and of its parameters. The zero point's is empty if it has none."""

    tensor: str
    scale: str
    zero_point: str
    axis: int | None = 1  # of a vector of scales, or of blocks; None if the model does not say
    block: int = 0

    def layout(self, shape: Shape | None, scales: Shape) -> Layout | None:
        """None if scales of this shape do not fit the tensor. A `shape` that is not known is taken to fit."""
        if math.prod(scales) == 1 and not self.block:
            return Layout(())
        if self.axis is None:
            return None
        if shape is None:
            return Layout(scales, self.axis, self.block or None) if self.block or len(scales) == 1 else None
        if not (len(shape) == 1 or -len(shape) <= self.axis < len(shape)):
            return None
        axis = self.axis % len(shape)  # quantisers leave the default of 1 on a bias
        if self.block:
            blocks = (*shape[:axis], -(-shape[axis] // self.block), *shape[axis + 1 :])
            return Layout(scales, axis, self.block) if scales == blocks else None
        if len(scales) == 1 or math.prod(scales) == shape[axis] == scales[max(axis - len(shape), -len(scales))]:
            return Layout((shape[axis],), axis) if math.prod(scales) == shape[axis] else None
        # Each matrix of a batch has a vector of its own, which makes a block of the axis that is summed over.
        summed = len(shape) - (1 if axis == len(shape) - 2 and len(scales) == len(shape) else 2)
        blocks = (*shape[:summed], 1, *shape[summed + 1 :])
        fits = scales in (blocks, blocks[:summed] + blocks[summed + 1 :])
        return Layout(blocks, summed, shape[summed]) if fits else None


_FIRST = (0, 1, 2, 1)
# For each quantised operand: the positions of it, of its scale and of its zero point, and the axis of several scales.
_OPERANDS: dict[str, tuple[tuple[int, int, int, int], ...]] = {
    "DequantizeLinear": (_FIRST,),
    "QLinearSigmoid": (_FIRST,),
    "QLinearLeakyRelu": (_FIRST,),
    "QLinearSoftmax": (_FIRST,),
    "QLinearAveragePool": (_FIRST,),
    "QLinearGlobalAveragePool": (_FIRST,),
    "QLinearAdd": (_FIRST, (3, 4, 5, 1)),
    "QLinearMul": (_FIRST, (3, 4, 5, 1)),
    "QLinearConv": (_FIRST, (3, 4, 5, 0)),
    "QLinearConvTranspose": (_FIRST, (3, 4, 5, 1)),
    "QLinearMatMul": ((0, 1, 2, -2), (3, 4, 5, -1)),
    "QGemm": (_FIRST, (3, 4, 5, 1)),
    "QLinearWhere": ((1, 2, 3, 1), (4, 5, 6, 1)),
    "MatMulIntegerToFloat": ((1, 3, 5, -1),),
    "DynamicQuantizeMatMul": ((1, 2, 3, -1),),
    "DynamicQuantizeLSTM": ((1, 8, 9, 0), (2, 10, 11, 0)),
    "QAttention": ((1, 4, 7, -1),),
    "QEmbedLayerNormalization": tuple((position, position + 6, position + 11, 0) for position in range(2, 7)),
}
# The position of the output's scale. Its zero point comes next.
_OUTPUT_SCALE = {"QuantizeLinear": 1, "QLinearConcat": 0, "QGemm": 7} | {
    kind: operands[-1][2] + 1 for kind, operands in _OPERANDS.items() if kind.startswith("QLinear")
}
# These take no scales. The axis is that of their weights' output channels.
_UNSCALED_READERS = {"MatMulInteger": -1, "ConvInteger": 0}


def scaled_inputs(node: schema.NodeProto) -> Iterator[Scaled]:
    operands = _OPERANDS.get(node.op_type, ())
    if node.op_type == "QLinearConcat":
        operands = tuple((first, first + 1, first + 2, 1) for first in range(2, len(node.input), 3))
    for tensor, scale, zero_point, axis in operands:
        found = Scaled(_input(node, tensor), _input(node, scale), _input(node, zero_point), axis)
        if node.op_type == "DequantizeLinear":
            found = _with_attributes(found, node)
        elif node.op_type == "QGemm" and int_attribute(node, "transB", 0):
            found = found._replace(axis=0)
        if found.tensor:
            yield found


def scaled_output(node: schema.NodeProto) -> Scaled | None:
    position = _OUTPUT_SCALE.get(node.op_type)
    if position is None or not node.output:
        return None
    found = Scaled(node.output[0], _input(node, position), _input(node, position + 1))
    return _with_attributes(found, node) if node.op_type == "QuantizeLinear" else found


def parameters_of(node: schema.NodeProto) -> tuple[str, ...]:
    """Its inputs that are scales and zero points."""
    if node.op_type in _UNSCALED_READERS:
        return tuple(node.input[2:])
    if node.op_type not in _OPERANDS and node.op_type not in _OUTPUT_SCALE:
        return ()
    uses = filter(None, (*scaled_inputs(node), scaled_output(node)))
    return tuple(name for use in uses for name in (use.scale, use.zero_point))


def rescalings(nodes: Sequence[schema.NodeProto]) -> Iterator[tuple[schema.NodeProto, ...]]:
    """Each integer product whose result is cast and then multiplied by two scales, with those two multiplications."""
    if not any(node.op_type in _UNSCALED_READERS for node in nodes):
        return
    writers = {name: node for node in nodes for name in node.output}
    for node in nodes:
        operands = {writer.op_type: writer for name in node.input if (writer := writers.get(name))}
        if node.op_type == "Mul" and operands.keys() == {"Cast", "Mul"}:
            product = writers.get(_input(operands["Cast"], 0))
            if product and product.op_type in _UNSCALED_READERS:
                yield product, operands["Mul"], node


def scaled_later(nodes: Sequence[schema.NodeProto], stored: Container[str]) -> Iterator[Scaled]:
    """The weights of dynamically quantised products, whose scale is applied to the result."""
    for product, scales, _ in rescalings(nodes):
        if len(fixed := [name for name in scales.input if name in stored]) == 1:
            yield Scaled(_input(product, 1), fixed[0], _input(product, 3), _UNSCALED_READERS[product.op_type])


def scaled_by_name(nodes: Iterable[schema.NodeProto], stored: Container[str]) -> Iterator[Scaled]:
    """ONNX Runtime's quantiser may apply a weight's scale far from the weight, but it names them alike."""
    for node in nodes:
        if node.op_type in _OPERANDS:
            continue
        for name in node.input:
            stem = name.removesuffix("_quantized") if isinstance(name, str) else name
            if stem != name and all(part in stored for part in (name, f"{stem}_scale", f"{stem}_zero_point")):
                yield Scaled(name, f"{stem}_scale", f"{stem}_zero_point", _UNSCALED_READERS.get(node.op_type))


def _input(node: schema.NodeProto, position: int) -> str:
    return node.input[position] if position < len(node.input) else ""


def _with_attributes(found: Scaled, node: schema.NodeProto) -> Scaled:
    return found._replace(axis=int_attribute(node, "axis", 1), block=int_attribute(node, "block_size", 0))
