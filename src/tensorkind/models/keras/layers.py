"""What Keras's layers and operations do."""

import math
from typing import Any

from tensorkind.dtypes import dtype
from tensorkind.models.calls import Call
from tensorkind.models.graph import Operator, Role, role_table

_ROLES = role_table(
    {
        Role.DOT: """Dense EinsumDense Conv1D Conv2D Conv3D Conv1DTranspose Conv2DTranspose Conv3DTranspose
            SeparableConv1D SeparableConv2D LSTM GRU SimpleRNN RNN Bidirectional ConvLSTM1D ConvLSTM2D ConvLSTM3D
            MultiHeadAttention GroupedQueryAttention Attention AdditiveAttention Dot Matmul Einsum Conv""",
        Role.DEPTHWISE: "DepthwiseConv1D DepthwiseConv2D",
        Role.LOOKUP: "Embedding",
        Role.SOFTMAX: "Softmax softmax",
        Role.ELEMENTWISE: """Add Subtract Multiply Divide TrueDivide Average Maximum Minimum Power Square Sqrt Rsqrt Exp
            Negative Absolute Clip ReLU Relu Relu6 LeakyReLU PReLU BatchNormalization Rescaling Normalization relu relu6
            leaky_relu hard_sigmoid hard_silu softsign exponential""",
        Role.CURVE: "ELU Sigmoid Tanh Gelu Silu Log Sin Cos sigmoid tanh gelu silu elu selu softplus mish",
        Role.DISCRETE: """Argmax Argmin Argsort Sort TopK Equal NotEqual Greater GreaterEqual Less LessEqual Floor Ceil
            Round Sign Discretization""",
        Role.PAD: "ZeroPadding1D ZeroPadding2D ZeroPadding3D Pad",
        Role.SELECT: "Concatenate Cropping1D Cropping2D Cropping3D RepeatVector GetItem Split Stack Tile Where",
        Role.LAYOUT: "Reshape Flatten Permute Transpose ExpandDims Squeeze Identity linear",
        Role.CONVERT: "Cast ConvertToTensor",
        Role.SHAPE: "ZerosLike OnesLike",
    }
)
# By the names that `Operator.kind` gives the same operators of other formats.
_KINDS = {"Multiply": "mul", "Subtract": "sub", "Divide": "div", "TrueDivide": "div", "Concatenate": "concat"}
_KINDS |= {f"{kind}Pooling{rank}D": f"{kind.lower()}pool" for kind in ("Max", "Average") for rank in (1, 2, 3)}
_KINDS |= {"hard_silu": "hardswish", "Flatten": "reshape", "Permute": "transpose"}
_BOUNDS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0)}
_LEAKS = {"leaky_relu": 0.2}
_NOISE = ("Dropout", "SpatialDropout", "Gaussian", "AlphaDropout", "Random")


def type_of(operation: Any) -> str:
    """An `Activation` layer goes by its function."""
    name = type(operation).__name__
    return getattr(operation.activation, "__name__", name) if name == "Activation" else name


def operator_of(index: int, call: Call, weights: dict[str, str]) -> Operator:
    """`weights` has the graph's name for each of the layer's own."""
    layer: Any = call.target
    kind = type_of(layer)
    role, reads = _ROLES.get(kind, Role.OTHER), call.reads
    if kind.startswith(_NOISE):
        role = Role.RANDOM if call.kwargs.get("training") else Role.LAYOUT
    if role is Role.DOT and getattr(layer, "groups", 1) > 1:
        role = Role.DEPTHWISE
    is_last_step = role in (Role.DOT, Role.DEPTHWISE) and "kernel" in weights and "recurrent_kernel" not in weights
    activation = getattr(getattr(layer, "activation", None), "__name__", "linear") if is_last_step else "linear"
    bounds = _BOUNDS.get(activation if is_last_step else kind)
    if kind == "ReLU" and not (layer.negative_slope or layer.threshold):
        bounds = 0.0, math.inf if layer.max_value is None else float(layer.max_value)
    is_quantized = bool(getattr(layer, "quantization_mode", None))
    return Operator(
        index,
        kind,
        layer.name,
        role,
        (*weights.values(), *reads) if role is Role.LOOKUP else (*reads, *weights.values()),
        call.writes,
        quantizes_at_run_time=is_quantized,
        weight_bits=(4 if layer.quantization_mode == "int4" else 8) if is_quantized else None,
        bias=weights.get("bias") if is_last_step else None,
        activation=None if activation == "linear" else activation,
        bounds=bounds,
        leak=None
        if getattr(layer, "threshold", 0)
        else getattr(layer, "negative_slope", _LEAKS.get(activation, _LEAKS.get(kind))),
        casts_to=dtype(layer.dtype) if kind == "Cast" else None,
        known_as=_KINDS.get(kind, "leakyrelu" if kind == "ReLU" and layer.negative_slope else ""),
        module=call.module,
        source=call.source,
    )
