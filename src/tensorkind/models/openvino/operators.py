"""What OpenVINO's operators do."""

from tensorkind.models.graph import Role, role_table

# Where the file spells a type otherwise than OpenVINO's API and manual do.
TYPES = {"ReLU": "Relu", "PReLU": "PRelu", "SoftMax": "Softmax"}
ROLES = role_table(
    {
        Role.DOT: """Convolution ConvolutionBackpropData DeformableConvolution MatMul Einsum LSTMCell LSTMSequence
            GRUCell GRUSequence RNNCell RNNSequence ScaledDotProductAttention""",
        Role.DEPTHWISE: "GroupConvolution GroupConvolutionBackpropData",
        Role.LOOKUP: "Gather GatherElements",
        Role.SOFTMAX: "Softmax",
        Role.ELEMENTWISE: """Add Subtract Multiply Divide Minimum Maximum Power Negative Abs Sqrt Exp SquaredDifference
            Relu PRelu Clamp HardSigmoid HSigmoid HSwish SoftSign BatchNormInference FakeQuantize FakeConvert""",
        Role.CURVE: "Sigmoid Tanh Erf Log Sin Cos Elu Selu Gelu Swish Mish SoftPlus",
        Role.DISCRETE: """TopK NonMaxSuppression MulticlassNms MatrixNms DetectionOutput NonZero Unique Bucketize Equal
            NotEqual Greater GreaterEqual Less LessEqual Floor Ceiling Round Sign Mod FloorMod If Loop""",
        Role.RANDOM: "RandomUniform Multinomial",
        Role.PAD: "Pad",
        Role.SELECT: "Slice StridedSlice Split VariadicSplit Concat Tile Broadcast Select",
        Role.LAYOUT: "Reshape Transpose Squeeze Unsqueeze Identity",
        Role.CONVERT: "Convert ConvertLike",
        Role.SHAPE: "ShapeOf",
    }
)
KINDS = {
    "Convolution": "conv",
    "GroupConvolution": "depthwiseconv",
    "MatMul": "gemm",  # since an attribute may transpose its weights
    "Multiply": "mul",
    "Subtract": "sub",
    "Divide": "div",
    "Power": "pow",
    "Negative": "neg",
    "Clamp": "clip",
    "AvgPool": "averagepool",
    "HSwish": "hardswish",
    "HSigmoid": "hardsigmoid",
    "BatchNormInference": "batchnormalization",
}
