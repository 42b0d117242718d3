"""What PyTorch's operators do."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tensorkind.dtypes import Quantization, dtype
from tensorkind.models.calls import Call, Ref
from tensorkind.models.graph import Operator, Role, role_table
from tensorkind.models.torch.tape import DECISIONS, operator_name

_ROLES = role_table(
    {
        Role.DOT: """linear addmm mm bmm baddbmm matmul mv addmv dot einsum tensordot bilinear conv1d conv2d conv3d
            convolution _convolution conv_transpose1d conv_transpose2d conv_transpose3d lstm gru rnn_tanh rnn_relu
            lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell mkldnn_rnn_layer scaled_dot_product_attention
            _scaled_dot_product_flash_attention_for_cpu _int_mm _scaled_mm _weight_int8pack_mm linear_dynamic
            linear_relu linear_relu_dynamic conv1d_relu conv2d_relu conv3d_relu quantized_lstm quantized_gru""",
        Role.LOOKUP: "embedding index_select gather",
        Role.SOFTMAX: "softmax _softmax _safe_softmax",
        Role.ELEMENTWISE: """add sub rsub mul div true_divide minimum maximum pow square neg abs sqrt rsqrt reciprocal
            exp relu relu6 leaky_relu prelu _prelu_kernel clamp clip clamp_min clamp_max hardtanh hardsigmoid hardswish
            batch_norm native_batch_norm _native_batch_norm_legit_no_training addcmul addcdiv lerp""",
        Role.CURVE: "sigmoid tanh erf log log1p log2 log10 expm1 sin cos elu selu celu gelu silu mish softplus",
        Role.DISCRETE: """argmax argmin argsort sort topk kthvalue nonzero unique_dim _unique2 masked_select eq ne gt ge
            lt le floor ceil round trunc sign remainder fmod floor_divide threshold bucketize searchsorted nms
            fake_quantize_per_tensor_affine fake_quantize_per_channel_affine cond while_loop""",
        Role.PAD: """pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
            replication_pad2d replication_pad3d""",
        Role.SELECT: """slice select narrow split split_with_sizes chunk unsafe_chunk unbind cat concat concatenate
            stack repeat tile repeat_interleave expand broadcast_to where masked_fill index index_put slice_scatter
            select_scatter roll flip assign copy fill""",
        Role.LAYOUT: """reshape permute transpose t numpy_T mT swapaxes movedim squeeze unsqueeze flatten unflatten
            alias detach""",
        Role.CONVERT: """_to_copy quantize_per_tensor dequantize_per_tensor quantize_per_channel dequantize_per_channel
            dequantize""",
        Role.SHAPE: "zeros_like ones_like full_like new_zeros new_ones new_full zero",
    }
)
# By the names that `Operator.kind` gives the same operators of other formats.
_KINDS = {
    name: kind
    for kind, names in {
        "conv": "conv1d conv2d conv3d convolution _convolution",
        "convtranspose": "conv_transpose1d conv_transpose2d conv_transpose3d",
        "matmul": "mm bmm",
        "batchnormalization": "batch_norm native_batch_norm _native_batch_norm_legit_no_training",
        "layernormalization": "layer_norm native_layer_norm",
        "groupnormalization": "group_norm native_group_norm",
        "instancenormalization": "instance_norm",
        "rmsnormalization": "rms_norm",
        "maxpool": "max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices",
        "averagepool": "avg_pool1d avg_pool2d avg_pool3d",
        "clip": "clamp clamp_min clamp_max hardtanh",
        "concat": "cat concatenate",
        "gather": "embedding index_select",
        "softmax": "_softmax _safe_softmax",
        "equal": "eq",
        "notequal": "ne",
        "greater": "gt",
        "greaterorequal": "ge",
        "less": "lt",
        "lessorequal": "le",
        "sub": "rsub",
        "div": "true_divide",
        "transpose": "permute t numpy_T mT swapaxes movedim",
    }.items()
    for name in names.split()
}
NUMBER = ":number"  # ends the name of such a constant
_RATES = ("p", "dropout", "dropout_p")


def arguments_of(call: Call) -> dict[str, Any]:
    """By the names in the operator's schema, with its defaults."""
    schema = getattr(getattr(call.target, "operator", call.target), "_schema", None)
    declared = schema.arguments if schema else []
    defaults = {each.name: each.default_value for each in declared}
    return defaults | {each.name: value for each, value in zip(declared, call.args, strict=False)} | dict(call.kwargs)


def number_in(call: Call) -> float | None:
    """A second operand that is one of Python's numbers. Other formats hold it as a constant."""
    other = arguments_of(call).get("other")
    return other if isinstance(other, int | float) and call.writes else None


def quantization_in(call: Call, stored: Mapping[str, torch.Tensor]) -> tuple[str, Quantization] | None:
    """The integer tensor that it writes or reads, with its scales if those are constants."""
    if (
        getattr(call.target, "namespace", "") != "quantized_decomposed"
        or _ROLES.get(name := operator_name(call.target)) is None
    ):
        return None
    given = [stored.get(each.name) if isinstance(each, Ref) else each for each in call.args[1:3]]
    if given[0] is None:
        return None
    scale, zero = (np.asarray(0 if each is None else each) for each in given)
    found = (
        Quantization(scale.astype(np.float32), zero, call.args[3])
        if name.endswith("channel")
        else Quantization(float(np.float32(scale.item())), int(zero.item()))
    )
    return call.reads[0] if name.startswith("de") else call.writes[0], found


def operator_of(index: int, call: Call) -> Operator:
    name, arguments = operator_name(call.target), arguments_of(call)
    role, inputs = _ROLES.get(name, Role.OTHER), call.reads
    inputs += () if number_in(call) is None else (call.writes[0] + NUMBER,)
    inputs = inputs[::-1] if name == "rsub" else inputs
    is_packed = getattr(call.target, "namespace", "") == "quantized" or name.startswith("quantized_")
    bias = arguments.get("self" if name in ("addmm", "addmv") else "bias") if role is Role.DOT else None
    if isinstance(bias, Ref):
        inputs = (*(each for each in inputs if each != bias.name), bias.name)  # so that the weights come second
    if role is Role.DOT and (arguments.get("groups") or 1) > 1:
        role = Role.DEPTHWISE
    if arguments.get("training") and role is Role.ELEMENTWISE:
        role = Role.OTHER  # a batch normalisation by the batch's own statistics
    if name in DECISIONS or arguments.get("rounding_mode") or (name in ("max", "min") and len(call.results) > 1):
        role = Role.DISCRETE
    if _draws(call, arguments):
        role = Role.RANDOM
    scales = (arguments.get(key) for key in ("scale", "scales", "zero_point", "zero_points") if role is Role.CONVERT)
    operator = Operator(
        index,
        name,
        "",
        role,
        inputs,
        call.writes,
        quantizes_at_run_time=is_packed or name.startswith(("fake_quantize", "choose_qparams")),
        weight_bits=8 if is_packed and role is Role.DOT else None,
        lookup_axis=arguments.get("dim", 0) if role is Role.LOOKUP else 0,
        bias=bias.name if isinstance(bias, Ref) else None,
        parameters=tuple(each.name for each in scales if isinstance(each, Ref)),
        bounds=_bounds(name, arguments),
        leak=arguments.get("negative_slope") if name == "leaky_relu" else None,
        known_as=_KINDS.get(name, ""),
        module=call.module,
        source=call.source,
    )
    return replace(operator, casts_to=dtype(arguments["dtype"])) if name == "_to_copy" else operator


def _draws(call: Call, arguments: dict[str, Any]) -> bool:
    tags = getattr(getattr(call.target, "operator", call.target), "tags", ())
    is_idle = any(arguments.get(key) == 0 for key in (*_RATES, "train", "training") if key in arguments)
    return torch.Tag.nondeterministic_seeded in tags and not is_idle


def _bounds(name: str, arguments: dict[str, Any]) -> tuple[float, float] | None:
    if name in ("relu", "relu6"):
        return 0.0, 6.0 if name == "relu6" else math.inf
    if name != "clip" and _KINDS.get(name) != "clip":
        return None
    low, high = (arguments.get(end, arguments.get(f"{end}_val")) for end in ("min", "max"))
    if isinstance(low, Ref) or isinstance(high, Ref):
        return None
    return -math.inf if low is None else float(low), math.inf if high is None else float(high)
