"""What ONNX operators do."""

from tensorkind.models.graph import Role, role_table

ROLES = role_table(
    {
        Role.DOT: """Conv ConvTranspose ConvInteger QLinearConv FusedConv NhwcConv DeformConv Gemm QGemm FusedGemm
            MatMul MatMulInteger QLinearMatMul FusedMatMul MatMulIntegerToFloat DynamicQuantizeMatMul MatMulNBits
            MatMulBnb4 Einsum LSTM GRU RNN DynamicQuantizeLSTM Attention QAttention MultiHeadAttention
            GroupQueryAttention""",
        Role.LOOKUP: "Gather GatherElements GatherBlockQuantized",
        Role.SOFTMAX: "Softmax QLinearSoftmax",
        Role.ELEMENTWISE: """Add Sub Mul Div Sum Min Max Pow Neg Abs Sqrt Reciprocal Exp Relu LeakyRelu PRelu Clip
            HardSigmoid HardSwish Softsign BatchNormalization QLinearAdd QLinearMul QLinearLeakyRelu""",
        Role.CURVE: """Sigmoid QLinearSigmoid Tanh Erf Log Sin Cos Elu Selu Celu Gelu FastGelu BiasGelu QuickGelu Swish
            Mish Softplus""",
        Role.DISCRETE: """ArgMax ArgMin TopK NonMaxSuppression NonZero Unique Compress Hardmax Equal Greater
            GreaterOrEqual Less LessOrEqual Floor Ceil Round Sign Mod ThresholdedRelu If Loop TreeEnsemble
            TreeEnsembleClassifier TreeEnsembleRegressor LinearClassifier SVMClassifier""",
        Role.RANDOM: "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Multinomial Bernoulli",
        Role.PAD: "Pad",
        Role.SELECT: "Slice Split Concat Tile Expand Where",
        Role.LAYOUT: "Reshape Transpose Squeeze Unsqueeze Flatten Identity Dropout",
        Role.CONVERT: "Cast CastLike QuantizeLinear DequantizeLinear DynamicQuantizeLinear",
        Role.SHAPE: "Shape Size",
    }
)

BIAS_POSITIONS = dict.fromkeys(
    ("Conv", "ConvTranspose", "FusedConv", "NhwcConv", "Gemm", "FusedGemm", "Attention", "QAttention"), 2
) | {"DynamicQuantizeMatMul": 4, "MatMulNBits": 5, "MatMulIntegerToFloat": 6, "QGemm": 6, "QLinearConv": 8}
QUANTIZE_AT_RUN_TIME = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
# Their outputs mean nothing without a scale that is known only at run time.
RAW_INTEGER_OUTPUTS = {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}
# Stored values pass through these unchanged, so their quantisation does too.
KEEP_QUANTIZATION = {name for name, role in ROLES.items() if role is Role.LAYOUT} | {"MaxPool", "Gather", "Slice"}
