"""What tensorkind knows about TOSA's operators."""

from tensorkind.models.graph import Role, role_table

# In the order of their codes, which also number the kinds of attribute.
_NAMES = """UNKNOWN ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D TRANSPOSE_CONV2D
    CLAMP ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV LOGICAL_AND
    LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL POW SUB TABLE ABS BITWISE_NOT CEIL
    CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SIN SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL
    REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER
    SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE VARIABLE_READ
    CONST_SHAPE MATMUL_T_BLOCK_SCALED CAST_FROM_BLOCK_SCALED CAST_TO_BLOCK_SCALED DIM CONCAT_SHAPE ADD_SHAPE SUB_SHAPE
    MUL_SHAPE SLICE_SHAPE EXP2_SHAPE LOG2_CEIL_SHAPE LOG2_FLOOR_SHAPE MAX_SHAPE MIN_SHAPE MOD_SHAPE DIV_CEIL_SHAPE
    DIV_FLOOR_SHAPE ASSERT_EQUAL_SHAPE CONV2D_BLOCK_SCALED MAX_POOL2D_ADAPTIVE AVG_POOL2D_ADAPTIVE RESHAPE_BLOCK_SCALED
    ROW_GATHER_BLOCK_SCALED ROW_GATHER MATMUL_T ARGMIN"""
NAMES = tuple(_NAMES.split())

# The fields of each operator's attribute table, written as in tosa_file.py. Those not listed have none.
_ATTRIBUTES = {
    "ARGMAX ARGMIN REDUCE_MAX REDUCE_MIN": "axis:i nan_mode:I",
    "AVG_POOL2D": "kernel:ints stride:ints pad:ints acc_type:I",
    "AVG_POOL2D_ADAPTIVE": "acc_type:I",
    "CONV2D CONV3D DEPTHWISE_CONV2D": "pad:ints stride:ints dilation:ints local_bound:? acc_type:I",
    "TRANSPOSE_CONV2D": "out_pad:ints stride:ints local_bound:? acc_type:I",
    "FFT2D": "inverse:? local_bound:?",
    "RFFT2D": "local_bound:?",
    "MAX_POOL2D": "kernel:ints stride:ints pad:ints nan_mode:I",
    "MAX_POOL2D_ADAPTIVE MAXIMUM MINIMUM": "nan_mode:I",
    "CLAMP": "min_val:bytes max_val:bytes nan_mode:I",
    "ARITHMETIC_RIGHT_SHIFT": "round:?",
    "REDUCE_ALL REDUCE_ANY REDUCE_PRODUCT REDUCE_SUM CONCAT REVERSE DIM": "axis:i",
    "TRANSPOSE": "perms:ints",
    "RESIZE": "mode:I",
    "CAST": "input_unsigned:?",
    "RESCALE": "scale32:? rounding_mode:I per_channel:? input_unsigned:? output_unsigned:?",
    "CUSTOM": "operator_name:text domain_name:text implementation_attrs:bytes",
    "COND_IF": "then_graph:text else_graph:text",
    "WHILE_LOOP": "cond_graph:text body_graph:text",
    "ASSERT_EQUAL_SHAPE": "allow_broadcast:?",
    " ".join(name for name in NAMES if name.endswith("BLOCK_SCALED")): "block_size:I",
}
ATTRIBUTES = {name: fields for names, fields in _ATTRIBUTES.items() for name in names.split()}

ROLES = role_table(
    {
        Role.DOT: "CONV2D CONV3D TRANSPOSE_CONV2D MATMUL MATMUL_T MATMUL_T_BLOCK_SCALED CONV2D_BLOCK_SCALED",
        Role.DEPTHWISE: "DEPTHWISE_CONV2D",
        Role.LOOKUP: "GATHER ROW_GATHER",
        Role.ELEMENTWISE: """CLAMP ERF SIGMOID TANH ADD SUB MUL POW MAXIMUM MINIMUM TABLE ABS COS SIN EXP LOG NEGATE
            RECIPROCAL RSQRT""",
        Role.DISCRETE: "ARGMAX ARGMIN EQUAL GREATER GREATER_EQUAL CEIL FLOOR INTDIV COND_IF WHILE_LOOP",
        Role.PAD: "PAD",
        Role.LAYOUT: "RESHAPE TRANSPOSE IDENTITY",
        Role.CONVERT: "CAST RESCALE",
        Role.SHAPE: "DIM",
    }
)
