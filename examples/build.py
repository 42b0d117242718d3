"""Builds the example models from one set of seeded weights: python examples/build.py [FOLDER]

model.onnx is a small image classifier in NCHW. model.tflite is its conversion to NHWC, with batch normalisation
folded and activations fused. model_faulty.tflite has a converter's slip: one batch normalisation was folded without
its running mean.
"""

import sys
from pathlib import Path

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as tflite
from onnx import helper, numpy_helper

EPSILON = 1e-5
# Name, channels in, channels out, stride.
CONVOLUTIONS = (("stem", 3, 8, 1), ("down", 8, 16, 2), ("body", 16, 16, 1))
CLASSES = 10


def make_weights():
    random = np.random.default_rng(0)
    weights = {"head.weight": random.normal(0, 0.4, (CLASSES, 16)), "head.bias": random.normal(0, 0.1, CLASSES)}
    for name, fan_in, channels, _ in CONVOLUTIONS:
        weights[f"{name}.weight"] = random.normal(0, (2 / (9 * fan_in)) ** 0.5, (channels, fan_in, 3, 3))
        weights |= {f"{name}.{part}": random.uniform(0.5, 1.5, channels) for part in ("gain", "variance")}
        weights |= {f"{name}.{part}": random.normal(0, 0.1, channels) for part in ("shift", "mean")}
    return {name: values.astype(np.float32) for name, values in weights.items()}


def build_onnx(weights):
    nodes, tensor = [], "image"
    for name, _, _, stride in CONVOLUTIONS:
        statistics = [f"{name}.{part}" for part in ("gain", "shift", "mean", "variance")]
        nodes += [
            helper.make_node("Conv", [tensor, f"{name}.weight"], [f"{name}.conv"], pads=[1] * 4, strides=[stride] * 2),
            helper.make_node("BatchNormalization", [f"{name}.conv", *statistics], [f"{name}.norm"], epsilon=EPSILON),
            helper.make_node("Relu", [f"{name}.norm"], [tensor := f"{name}.relu"]),
        ]
    nodes += [
        helper.make_node("GlobalAveragePool", [tensor], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["features"]),
        helper.make_node("Gemm", ["features", "head.weight", "head.bias"], ["logits"], transB=1),
        helper.make_node("Softmax", ["logits"], ["scores"]),
    ]
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 32, 32])],
        [helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, [1, CLASSES])],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def build_tflite(weights, *, faulty):
    graph = tflite.SubGraphT(tensors=[], operators=[])
    model = tflite.ModelT(version=3, operatorCodes=[], subgraphs=[graph], buffers=[tflite.BufferT()])

    def tensor(name, shape, kind=tflite.TensorType.FLOAT32, buffer=0):
        graph.tensors.append(tflite.TensorT(list(shape), kind, buffer, name))
        return len(graph.tensors) - 1

    def constant(values):
        model.buffers.append(tflite.BufferT(np.frombuffer(values.tobytes(), np.uint8)))
        kind = tflite.TensorType.INT32 if values.dtype == np.int32 else tflite.TensorType.FLOAT32
        return tensor(f"const_{len(model.buffers)}", values.shape, kind, len(model.buffers) - 1)

    def operator(kind, inputs, options, name, shape):
        code = getattr(tflite.BuiltinOperator, kind)
        options_type = getattr(tflite.BuiltinOptions, type(options).__name__.removesuffix("T"))
        graph.operators.append(
            tflite.OperatorT(len(model.operatorCodes), inputs, [tensor(name, shape)], options_type, options)
        )
        model.operatorCodes.append(tflite.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        return graph.operators[-1].outputs[0]

    side = 32
    graph.inputs = [current := tensor("input_1", (1, side, side, 3))]
    for number, (name, fan_in, channels, stride) in enumerate(CONVOLUTIONS, 1):
        gain = weights[f"{name}.gain"] / np.sqrt(weights[f"{name}.variance"] + np.float32(EPSILON))
        kernel = (weights[f"{name}.weight"] * gain[:, None, None, None]).transpose(0, 2, 3, 1)
        mean = 0 if faulty and name == "down" else weights[f"{name}.mean"]
        bias = weights[f"{name}.shift"] - mean * gain
        padding = tflite.Padding.SAME
        if stride > 1:  # SAME would pad only the bottom and the right
            margins = constant(np.int32([[0, 0], [1, 1], [1, 1], [0, 0]]))
            current = operator("PAD", [current, margins], tflite.PadOptionsT(), "pad", (1, side + 2, side + 2, fan_in))
            padding = tflite.Padding.VALID
        side //= stride
        options = tflite.Conv2DOptionsT(padding, stride, stride, tflite.ActivationFunctionType.RELU)
        inputs = [current, constant(kernel), constant(bias)]
        current = operator("CONV_2D", inputs, options, f"conv2d_{number}", (1, side, side, channels))
    current = operator("MEAN", [current, constant(np.int32([1, 2]))], tflite.ReducerOptionsT(), "mean", (1, 16))
    inputs = [current, constant(weights["head.weight"]), constant(weights["head.bias"])]
    current = operator("FULLY_CONNECTED", inputs, tflite.FullyConnectedOptionsT(), "dense", (1, CLASSES))
    graph.outputs = [operator("SOFTMAX", [current], tflite.SoftmaxOptionsT(beta=1), "Identity", (1, CLASSES))]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output()


def main(folder):
    weights = make_weights()
    (folder / "model.onnx").write_bytes(build_onnx(weights))
    (folder / "model.tflite").write_bytes(build_tflite(weights, faulty=False))
    (folder / "model_faulty.tflite").write_bytes(build_tflite(weights, faulty=True))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
