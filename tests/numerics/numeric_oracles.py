"""Answers worked out without tensorkind's kernels: exact fractions, ml_dtypes, and real runtimes."""

import ctypes
import math
from fractions import Fraction

import numpy as np

import tensorkind as tk
from tensorkind.dtypes import SCALARS

FLOATS = [name for name, dtype in SCALARS.items() if dtype.is_float]
NARROW_FLOATS = [name for name in FLOATS if SCALARS[name].bits <= 16]
INTEGERS = [name for name, dtype in SCALARS.items() if dtype.is_integer]
MODES = ["nearest_even", "nearest_away", "toward_zero", "up", "down"]


def doubles(array):
    with np.errstate(invalid="ignore"):
        return np.asarray(array).astype(np.float64)


def every_code(name):
    dtype = SCALARS[name]
    return np.arange(1 << dtype.bits, dtype=f"u{dtype.numpy.itemsize}").view(dtype.numpy)


def ties_and_neighbours(name, source):
    """Every finite value of a type, every tie (also that with the first value too large), and what lies beside them."""
    values = doubles(every_code(name))
    values = np.unique(np.abs(values[np.isfinite(values)]))
    values = np.append(values, values[-1] + math.ldexp(SCALARS[name].eps, math.frexp(values[-1])[1] - 1))
    with np.errstate(over="ignore"):
        points = np.concatenate([values, (values[:-1] + values[1:]) / 2, [1e30, 1e-30]]).astype(source)
        points = np.concatenate([points, np.nextafter(points, source(0)), np.nextafter(points, source(np.inf))])
    return np.concatenate([points, -points]) if SCALARS[name].min < 0 else points[points > 0]


def assert_same(found, expected, inputs=None):
    """Equal values and signs of zero; any NaN equals any other."""
    found, expected = doubles(found), doubles(expected)
    assert found.shape == expected.shape
    wrong = (found.view(np.uint64) != expected.view(np.uint64)) & ~(np.isnan(found) & np.isnan(expected))
    assert not wrong.any(), (None if inputs is None else inputs[wrong][:5], found[wrong][:5], expected[wrong][:5])


def round_fraction(value, mode):
    if mode == "nearest_away":
        return math.floor(abs(value) + Fraction(1, 2)) * (1 if value > 0 else -1)
    return {"nearest_even": round, "toward_zero": math.trunc, "up": math.ceil, "down": math.floor}[mode](value)


def exact_cast(number, name, mode):
    """A finite Python number, rounded to a type with a zero and saturated."""
    dtype, value, step = SCALARS[name], Fraction(number), 1
    if dtype.is_float and value:
        exponent = value.numerator.bit_length() - value.denominator.bit_length()
        step = Fraction(2) ** max(exponent, dtype.float_format.min_exponent) * Fraction(dtype.eps)
    return min(max(round_fraction(value / step, mode) * step, dtype.min), dtype.max)


def as_numbers(array):
    dtype = tk.dtype(array.dtype)
    return (doubles(array) if dtype.is_float else array.astype(dtype.storage.numpy)).tolist()


def run_onnx(operator, inputs, result_type, shape, output=0, outputs=1, **attributes):
    """One operator in ONNX Runtime. Inputs go in as onnx itself serialises them, and it reads the result too."""
    import onnx
    import onnxruntime

    names = [f"input{index}" for index in range(len(inputs))]
    results = [f"output{index}" for index in range(outputs)]
    code = SCALARS[result_type].code("onnx")
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(operator, names, results, **attributes)],
        operator,
        [],
        [onnx.helper.make_tensor_value_info(results[output], code, shape)],
        list(map(onnx.numpy_helper.from_array, map(np.asarray, inputs), names, strict=True)),
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 25)], ir_version=13)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (value,) = session.run_with_ort_values([results[output]], {})
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return onnx.numpy_helper.to_array(onnx.TensorProto(data_type=code, dims=shape, raw_data=data))


def run_litert(operator, tensors):
    """One operator in LiteRT's reference kernels.

    A tensor is (array, scales, zero points, axis). The first is the input and the last a stand-in for the output.
    """
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    def record(kind, **fields):
        made = getattr(schema, f"{kind}T")()
        vars(made).update(fields)
        return made

    last = len(tensors) - 1
    graph = record("SubGraph", tensors=[], inputs=[0], outputs=[last])
    graph.operators = [record("Operator", inputs=list(range(last)), outputs=[last])]
    if operator == "FULLY_CONNECTED":
        graph.operators[0].builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
        graph.operators[0].builtinOptions = record("FullyConnectedOptions")
    code = getattr(schema.BuiltinOperator, operator)
    model = record("Model", version=3, subgraphs=[graph], buffers=[record("Buffer")])
    model.operatorCodes = [record("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code)]
    for index, (array, scales, zeros, axis) in enumerate(tensors):
        tensor = record("Tensor", shape=list(array.shape), type=tk.dtype(array.dtype).code("tflite"), name=f"t{index}")
        if scales is not None:
            tensor.quantization = record("QuantizationParameters", quantizedDimension=axis or 0)
            tensor.quantization.scale = np.ravel(scales).tolist()
            tensor.quantization.zeroPoint = np.ravel(zeros).tolist()
        if 0 < index < last:
            tensor.buffer = len(model.buffers)
            model.buffers.append(record("Buffer", data=np.frombuffer(array.tobytes(), np.uint8)))
        graph.tensors.append(tensor)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = Interpreter(
        model_content=bytes(builder.Output()), experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, tensors[0][0])
    interpreter.invoke()
    return interpreter.get_tensor(last)
