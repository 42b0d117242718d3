"""The ONNX operators whose constants are not plain operands: packed, scaled by attributes, or normalising."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tensorkind.dtypes import SCALARS, Quantization, TensorSpec
from tensorkind.files.formats.onnx_proto import schema
from tensorkind.models.constants import Array, Constant, Use, batch_normalization
from tensorkind.models.graph import Graph
from tensorkind.models.onnx.parser import float_attribute, int_attribute

Plain = list[Constant]  # as for any other operator


def _stored(graph: Graph, node: schema.NodeProto, position: int) -> Array | None:
    name = node.input[position] if position < len(node.input) else ""
    return graph.constant(name) if name in graph.constants else None


def _gemm(graph: Graph, node: schema.NodeProto, plain: Plain) -> list[Constant]:
    factors = {Use.WEIGHTS: float_attribute(node, "alpha", 1), Use.OFFSET: float_attribute(node, "beta", 1)}
    return [constant.used_as(constant.use, factors.get(constant.use, 1)) for constant in plain]


def _normalization(graph: Graph, node: schema.NodeProto, plain: Plain) -> list[Constant]:
    if len(plain) != 4 or int_attribute(node, "training_mode", 0) or len({each.values.shape for each in plain}) > 1:
        return plain
    return batch_normalization(plain[0], plain[1], plain[2], plain[3], float_attribute(node, "epsilon", 1e-5))


def _integer_bias(position: int) -> Callable[[Graph, schema.NodeProto, Plain], list[Constant]]:
    """Its scale is that of the input times that of the weights."""

    def with_bias(graph: Graph, node: schema.NodeProto, plain: Plain) -> list[Constant]:
        bias, first, second = (_stored(graph, node, place) for place in (position, 1, 4))
        if bias is not None and first is not None and second is not None and second.size in (1, bias.size):
            scale = np.broadcast_to(first.item() * second.reshape(-1), bias.size)
            spec = TensorSpec(SCALARS["int32"], quantization=Quantization(scale, 0, 0))
            plain = [*plain, *(c.used_as(Use.OFFSET) for c in [Constant.decode(bias.reshape(-1), spec)] if c)]
        return [constant.used_as(constant.use, float_attribute(node, "alpha", 1)) for constant in plain]

    return with_bias


def _packed_blocks(graph: Graph, node: schema.NodeProto, plain: Plain) -> list[Constant]:
    """MatMulNBits: a row of blocks for each output channel, with a scale and a zero point for each block."""
    from tensorkind.numerics.pack import unpack

    bias = [constant for constant in plain if constant.use is Use.OFFSET]
    packed, scales, zeros, order = (_stored(graph, node, position) for position in range(1, 5))
    bits = int_attribute(node, "bits", 4)
    rows, columns, block = (int_attribute(node, name, 0) for name in ("N", "K", "block_size"))
    if packed is None or scales is None or order is not None or bits not in (2, 4, 8) or not rows * block:
        return bias

    def unpacked(data: Array, count: int) -> Array:
        shape = (rows, data.size * 8 // bits // rows)
        return unpack(data.reshape(-1), f"uint{bits}", shape).view(np.uint8)[:, :count]

    steps = scales.astype(np.float32).reshape(rows, -1)
    if zeros is None:
        zeros = np.full(steps.shape, 1 << bits - 1, np.float32)
    elif zeros.dtype == np.uint8:
        zeros = unpacked(zeros, steps.shape[1])
    codes = unpacked(packed, columns)
    step, zero = (each.astype(np.float32).reshape(steps.shape).repeat(block, 1)[:, :columns] for each in (steps, zeros))
    weights = Constant((codes - zero) * step, Use.WEIGHTS, np.abs(step), float(np.finfo(scales.dtype).eps))
    return [replace(weights, codes=codes, is_rounded=True, code_limits=(0, (1 << bits) - 1)), *bias]


def _unread(graph: Graph, node: schema.NodeProto, plain: Plain) -> list[Constant]:
    return []


SPECIAL: dict[str, Callable[[Graph, schema.NodeProto, Plain], list[Constant]]] = {
    "Gemm": _gemm,
    "FusedGemm": _gemm,
    "FusedMatMul": _gemm,
    "BatchNormalization": _normalization,
    "QLinearConv": _integer_bias(8),
    "QGemm": _integer_bias(6),
    "MatMulNBits": _packed_blocks,
    "MatMulBnb4": _unread,
    "GatherBlockQuantized": _unread,
}
