"""What the kernels of a program and the nodes of its delegates do. The file holds arguments, but not their names."""

import math
from dataclasses import replace

from tensorkind.models.executorch.method import Method, Step
from tensorkind.models.graph import Operator, Role, role_table

_ROLES = role_table(
    {
        Role.DOT: "convolution conv2d conv_transpose2d linear addmm mm bmm scaled_dot_product_attention",
        Role.DEPTHWISE: "depthwise_conv2d",
        Role.LOOKUP: "embedding index_select gather",
        Role.SOFTMAX: "softmax _softmax",
        Role.ELEMENTWISE: """add sub rsub mul div minimum maximum pow square neg abs sqrt rsqrt reciprocal exp relu
            leaky_relu prelu clamp hardtanh hardswish _native_batch_norm_legit_no_training""",
        Role.CURVE: "sigmoid tanh erf log log1p log2 log10 expm1 sin cos elu gelu",
        Role.DISCRETE: """argmax argmin topk nonzero masked_select eq ne gt ge lt le floor ceil round trunc sign
            remainder fmod floor_divide""",
        Role.RANDOM: "rand randn native_dropout",
        Role.PAD: "pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d",
        Role.SELECT: "slice select split split_with_sizes unbind cat stack repeat expand where masked_fill index flip",
        Role.LAYOUT: "reshape view et_view permute transpose t squeeze unsqueeze alias detach clone _clone_dim_order",
        Role.CONVERT: """convert _to _to_dim_order quantize_per_tensor dequantize_per_tensor quantize_per_channel
            dequantize_per_channel quantize_per_token dequantize_per_token dequantize_per_channel_group""",
        Role.SHAPE: "sym_size sym_numel full_like",
    }
)
# By the names that `Operator.kind` gives the same operators of other formats.
_KINDS = {
    "convolution": "conv",
    "conv2d": "conv",
    "depthwise_conv2d": "depthwiseconv",
    "_native_batch_norm_legit_no_training": "batchnormalization",
    "native_layer_norm": "layernormalization",
    "native_group_norm": "groupnormalization",
    "max_pool2d": "maxpool",
    "max_pool2d_with_indices": "maxpool",
    "avg_pool2d": "averagepool",
    "clamp": "clip",
    "hardtanh": "clip",
    "cat": "concat",
    "embedding": "gather",
    "permute": "transpose",
}
_GROUPS_POSITION = 8  # among the arguments of a convolution


def operator_of(index: int, step: Step, method: Method) -> Operator:
    role = _ROLES.get(step.type, Role.OTHER)
    operator = Operator(
        index, step.type, f"#{index}", role, step.inputs, step.outputs, known_as=_KINDS.get(step.type, "")
    )
    return _as_node(operator, step, method) if step.delegate else _as_kernel(operator, step, method)


def _as_node(operator: Operator, step: Step, method: Method) -> Operator:
    assert step.delegate
    limits = step.table.get("bounds")
    bounds = (limits.get("low", 0.0), limits.get("high", 0.0)) if limits else (-math.inf, math.inf)
    is_fused = bounds != (-math.inf, math.inf) and step.type != "clamp"
    is_product = operator.role in (Role.DOT, Role.DEPTHWISE) and len(step.inputs) == 3
    return replace(
        operator,
        name=f"#{operator.index}, in XNNPACK delegate {step.delegate.number}",
        role=Role.DEPTHWISE if step.table["node"].get("groups", 1) > 1 else operator.role,
        bias=step.inputs[2] if is_product else None,
        activation="clamp" if is_fused else None,
        bounds=bounds if is_fused or step.type == "clamp" else None,
        leak=step.table["node"].get("slope", 0.0) if step.type == "leaky_relu" else None,
        quantizes_at_run_time=any(name not in method.specs for name in step.outputs),
    )


def _as_kernel(operator: Operator, step: Step, method: Method) -> Operator:
    arguments = step.table.get("args", ())
    if step.type == "convolution":
        role = Role.DEPTHWISE if method.item(arguments[_GROUPS_POSITION]) > 1 else Role.DOT
        return replace(operator, role=role, bias=step.reads.get(arguments[2]))
    if step.type == "addmm":  # the weights have to come second
        return replace(operator, inputs=(*step.inputs[1:], step.inputs[0]), bias=step.inputs[0])
    if step.type == "relu":
        return replace(operator, bounds=(0.0, math.inf))
    if step.type == "leaky_relu":
        return replace(operator, leak=method.item(arguments[1]))
    if operator.kind == "clip" and len(step.inputs) == 1:
        low, high = map(method.item, arguments[1:3])
        return replace(operator, bounds=(-math.inf if low is None else low, math.inf if high is None else high))
    if operator.role is Role.CONVERT:
        is_scaled_at_run_time = any(name not in method.stored for name in step.inputs[1:])
        return replace(operator, parameters=step.inputs[1:], quantizes_at_run_time=is_scaled_at_run_time)
    if operator.role is Role.LOOKUP and step.type != "embedding":
        return replace(operator, lookup_axis=method.item(arguments[1]))
    return operator
