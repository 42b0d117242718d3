"""Plants one realistic conversion fault in an ONNX or TFLite model, and scrambles every name in it."""

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorkind.models.tflite.parser import items, read_tflite_model, schema

KINDS = (
    "bias dropped",
    "bias doubled",
    "kernel transposed",
    "kernel shifted",
    "channels reversed",
    "weights 5% off",
    "padding shifted",
    "activation dropped",
    "activation swapped",
    "pool swapped",
    "wrong axis",
    "wrong transpose",
    "wrong epsilon",
    "wrong zero point",
    "moved range",
    "wrong scale",
    "scales shuffled",
)
_BIAS_CHANGES = {"bias dropped": np.zeros_like, "bias doubled": lambda bias: bias + bias}
_SCALE_CHANGES = {
    "wrong scale": lambda scale: scale * scale.dtype.type(1.5),
    "scales shuffled": lambda scales: _shuffled(scales) if scales.size > 1 else None,
}
_ONNX_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "Clip", "Gelu")
_ONNX_SWAPS = {
    "activation swapped": {"Relu": "LeakyRelu", "Clip": "Relu", "Gelu": "Relu", "Sigmoid": "Tanh", "Tanh": "Sigmoid"},
    "pool swapped": {"MaxPool": "AveragePool", "AveragePool": "MaxPool", "GlobalAveragePool": "GlobalMaxPool"},
}
_TFLITE_SWAPS = {
    "activation swapped": {
        **dict.fromkeys(("RELU6", "LEAKY_RELU", "HARD_SWISH", "GELU", "LOGISTIC"), "RELU"),
        "RELU": "RELU6",
        "TANH": "RELU_N1_TO_1",
    },
    "pool swapped": {"MAX_POOL_2D": "AVERAGE_POOL_2D", "AVERAGE_POOL_2D": "MAX_POOL_2D", "MEAN": "REDUCE_MAX"},
}
# A quantised tensor's range already ends at 6, so RELU in the place of RELU6 would change nothing.
_FUSED = schema.ActivationFunctionType
_FUSED_SWAPS = {_FUSED.RELU: _FUSED.RELU6, _FUSED.RELU6: _FUSED.RELU_N1_TO_1}
_TFLITE_BIAS_POSITIONS = {"CONV_2D": 2, "DEPTHWISE_CONV_2D": 2, "FULLY_CONNECTED": 2, "TRANSPOSE_CONV": 3}


@dataclass(frozen=True)
class Mutant:
    kind: str
    operator: str
    content: bytes
    original_tensor: str  # what the changed operator writes, before and after the renaming
    tensor: str


def _aliases(names, seed):
    generator = random.Random(seed)
    return {name: f"{generator.getrandbits(48):012x}" for name in dict.fromkeys(names)} | {"": ""}


def _shuffled(values):
    return np.random.default_rng(0).permutation(values.ravel()).reshape(values.shape)


def _changed_weights(kind, weights, spatial, channel):
    """None where the fault does not apply."""
    if kind == "kernel transposed" and spatial and weights.shape[spatial[0]] == weights.shape[spatial[1]] > 1:
        return weights.swapaxes(*spatial)
    if kind == "kernel shifted" and (axes := [axis for axis in spatial or () if weights.shape[axis] > 1]):
        return np.roll(weights, 1, axes[-1])
    if kind == "channels reversed" and weights.shape[channel] > 1:
        return np.flip(weights, channel)
    if kind == "weights 5% off" and weights.dtype.kind == "f":
        return weights * weights.dtype.type(1.05)
    if kind == "weights scrambled":
        return _shuffled(weights)
    return None


class OnnxMutator:
    def __init__(self, path):
        self.original = onnx.load(path)
        self.sites = len(self.original.graph.node)

    def mutant(self, kind, site):
        model = onnx.ModelProto()
        model.CopyFrom(self.original)
        self.graph, node = model.graph, model.graph.node[site]
        self.stored = {tensor.name: tensor for tensor in self.graph.initializer}
        self.producers = {name: each for each in self.graph.node for name in each.output}
        operator, tensor = node.op_type, node.output[0]
        if not self._plant(kind, node):
            return None
        aliases = self._scramble(site)
        return Mutant(kind, operator, model.SerializeToString(), tensor, aliases[tensor])

    def _edit(self, node, position, change):
        """Changes the constant behind an input, for this operator alone. `change` may decline with None."""
        name = node.input[position] if position < len(node.input) else ""
        is_shared = sum(name in each.input for each in self.graph.node) > 1
        if name in self.producers and self.producers[name].op_type in ("DequantizeLinear", "Cast", "Reshape"):
            return not is_shared and self._edit(self.producers[name], 0, change)
        values = change(numpy_helper.to_array(self.stored[name])) if name in self.stored else None
        if values is None:
            return False
        if is_shared:
            node.input[position] += "'"
        tensor = self.graph.initializer.add() if is_shared else self.stored[name]
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(values, order="C"), node.input[position]))
        return True

    def _edit_either(self, node, change):
        return self._edit(node, 0, change) or self._edit(node, 1, change)

    def _writer(self, name):
        return self.producers[name].op_type if name in self.producers else None

    @staticmethod
    def _attribute(node, name, default=None):
        return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)

    @staticmethod
    def _set(node, **attributes):
        kept = [each for each in node.attribute if each.name not in attributes]
        del node.attribute[:]
        node.attribute.extend([*kept, *(helper.make_attribute(name, value) for name, value in attributes.items())])
        return True

    def _plant(self, kind, node):
        operator = node.op_type
        if change := _BIAS_CHANGES.get(kind):
            if operator == "Add":
                return self._edit_either(node, lambda bias: change(bias) if bias.size > 1 else None)
            has_bias = operator in ("Conv", "Gemm", "BatchNormalization", "LayerNormalization")
            return has_bias and self._edit(node, 2, change)
        if change := _SCALE_CHANGES.get(kind):
            return self._change_scale(node, change, is_per_channel=kind == "scales shuffled")
        if operator in ("Conv", "Gemm", "MatMul", "MatMulInteger"):
            spatial = (2, 3) if operator == "Conv" else None
            if self._edit(node, 1, lambda w: _changed_weights(kind, w, spatial if w.ndim == 4 else None, 0)):
                return True
        if kind == "padding shifted" and operator in ("Conv", "MaxPool"):
            pads, mode = self._attribute(node, "pads", [0] * 4), self._attribute(node, "auto_pad")
            if mode == b"SAME_UPPER":
                return self._set(node, auto_pad="SAME_LOWER")
            moved = [pads[0] + pads[2], pads[1] + pads[3], 0, 0]
            return moved != pads and self._set(node, pads=moved)
        if kind == "activation dropped" and operator in _ONNX_ACTIVATIONS:
            return self._replace(node, "Identity")
        if operator in _ONNX_SWAPS.get(kind, ()):
            return self._replace(node, _ONNX_SWAPS[kind][operator])
        if kind == "wrong axis" and operator == "Softmax":
            axis = self._attribute(node, "axis", 1)
            return self._set(node, axis=axis - 1 if axis < 0 else 1 if axis > 1 else 0)
        if (
            kind == "wrong transpose"
            and operator == "Transpose"
            and len(order := self._attribute(node, "perm", [])) > 2
        ):
            del self.graph.value_info[:]  # its shape may change
            return self._set(node, perm=[order[0], order[2], order[1], *order[3:]])
        if kind == "wrong epsilon" and operator in ("BatchNormalization", "LayerNormalization"):
            # BERT's 1e-12 becomes ONNX's default.
            return self._set(node, epsilon=max(self._attribute(node, "epsilon", 1e-5) * 100, 1e-5))
        if kind == "wrong epsilon" and operator == "Add" and self._writer(node.input[0]) == "ReduceMean":
            return self._edit(node, 1, lambda epsilon: epsilon * 100 if epsilon.size == 1 else None)
        if kind == "wrong zero point" and operator == "QuantizeLinear" and node.input[0] not in self.stored:
            return self._edit(node, 2, lambda zero: zero + 10 if zero < 100 else zero - 10)
        return False

    @staticmethod
    def _replace(node, operator):
        window = ("kernel_shape", "strides", "pads", "auto_pad", "ceil_mode")
        kept = [each for each in node.attribute if each.name in window]
        node.op_type = operator
        del node.input[1:], node.attribute[:]
        node.attribute.extend(kept)
        return True

    def _change_scale(self, node, change, is_per_channel):
        """Of an activation, of quantised weights, or a float factor such as that of attention."""
        if node.op_type == "QuantizeLinear":
            return node.input[0] not in self.stored and self._edit(node, 1, change)
        if node.op_type in ("Conv", "Gemm", "MatMul") and self._writer(node.input[1]) == "DequantizeLinear":
            weights = self.producers[node.input[1]]
            return weights.input[0] in self.stored and self._edit(weights, 1, change)
        if node.op_type == "Mul" and (not is_per_channel or "DynamicQuantizeLinear" in map(self._writer, node.input)):
            return self._edit_either(node, lambda factor: change(factor) if factor.dtype.kind == "f" else None)
        return False

    def _scramble(self, seed):
        graph = self.graph
        described = [*graph.input, *graph.output, *graph.initializer, *graph.value_info]
        aliases = _aliases([*(each.name for each in described), *(n for node in graph.node for n in node.output)], seed)
        for each in described:
            each.name = aliases[each.name]
        for each in (graph, *described, *graph.node):
            del each.metadata_props[:]  # exporters keep the source's names there
        for node in graph.node:
            node.name = aliases[node.output[0]] + "n"
            node.input[:], node.output[:] = [aliases[n] for n in node.input], [aliases[n] for n in node.output]
        return aliases


class TfliteMutator:
    def __init__(self, path):
        self.content = path.read_bytes()
        self.sites = len(read_tflite_model(self.content).tree.subgraphs[0].operators)
        self.names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}

    def mutant(self, kind, site):
        self.model = read_tflite_model(self.content)
        tree = self.model.tree
        self.graph = tree.subgraphs[0]
        node = self.graph.operators[site]
        code = tree.operatorCodes[node.opcodeIndex]
        operator = self.names[max(code.builtinCode, code.deprecatedBuiltinCode)]
        names = self.model.names(self.graph)
        if not self._plant(kind, operator, node):
            return None
        aliases = _aliases(range(len(self.graph.tensors)), site)
        for index, tensor in enumerate(self.graph.tensors):
            tensor.name = aliases[index]
        tree.signatureDefs = None
        written = int(node.outputs[0])
        return Mutant(kind, operator, self.model.serialize(tree), names[written], aliases[written])

    def _edit(self, node, position, change):
        index = items(node.inputs)[position] if position < len(node.inputs) else -1
        # float16 weights come through a DEQUANTIZE.
        index = next(
            (op.inputs[0] for op in self.graph.operators if index in items(op.outputs) and len(op.inputs) == 1), index
        )
        tensor = self.graph.tensors[index]
        values = change(self.model.values(tensor)) if index >= 0 and self.model.is_constant(tensor) else None
        if values is None:
            return False
        buffers = self.model.tree.buffers
        buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        own = tensor
        if index == node.inputs[position]:  # other operators may share the tensor
            own = schema.TensorT(**vars(tensor))
            node.inputs = [*node.inputs[:position], len(self.graph.tensors), *node.inputs[position + 1 :]]
            self.graph.tensors.append(own)
        own.buffer = len(buffers) - 1
        return True

    def _change_scales(self, node, positions, change):
        """Of the weights and the bias alike: the runtime insists that they match."""
        indexes = [index for position, index in enumerate(items(node.inputs)) if position in positions and index >= 0]
        stored = [self.graph.tensors[index].quantization for index in indexes]
        stored = [each for each in stored if each is not None and each.scale is not None]
        scales = [change(each.scale) for each in stored]
        if not scales or any(scale is None for scale in scales):
            return False
        for each, scale in zip(stored, scales, strict=True):
            each.scale = scale
        return True

    def _plant(self, kind, operator, node):
        options, result = node.builtinOptions, self.graph.tensors[node.outputs[0]].quantization
        if bias := _TFLITE_BIAS_POSITIONS.get(operator):
            if kind in _BIAS_CHANGES:
                return self._edit(node, bias, _BIAS_CHANGES[kind])
            if kind in _SCALE_CHANGES:
                return self._change_scales(node, (1, bias), _SCALE_CHANGES[kind])
            spatial = None if operator == "FULLY_CONNECTED" else (1, 2)
            channel = 3 if operator == "DEPTHWISE_CONV_2D" else 0
            if self._edit(node, 1, lambda weights: _changed_weights(kind, weights, spatial, channel)):
                return True
        if kind == "padding shifted" and operator == "PAD":
            return self._edit(
                node,
                1,
                lambda pads: (
                    pads[:, ::-1]
                    if (pads[:, 0] != pads[:, 1]).any()
                    else np.stack([pads.sum(1), 0 * pads[:, 0]], 1).astype(pads.dtype)
                ),
            )
        if kind == "activation dropped" and getattr(options, "fusedActivationFunction", 0):
            options.fusedActivationFunction = 0
            return True
        if kind == "activation swapped" and getattr(options, "fusedActivationFunction", 0) in _FUSED_SWAPS:
            options.fusedActivationFunction = _FUSED_SWAPS[options.fusedActivationFunction]
            return True
        if operator in _TFLITE_SWAPS.get(kind, ()):
            code, codes = getattr(schema.BuiltinOperator, _TFLITE_SWAPS[kind][operator]), self.model.tree.operatorCodes
            node.opcodeIndex = len(codes)
            codes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
            if kind == "activation swapped":
                node.builtinOptionsType, node.builtinOptions = schema.BuiltinOptions.NONE, None
            return True
        if kind == "moved range" and result is not None and result.scale is not None and operator != "SOFTMAX":
            if operator in ("RESHAPE", "AVERAGE_POOL_2D", "CONCATENATION"):
                return False  # these must keep their input's
            result.zeroPoint = result.zeroPoint + (100 if result.zeroPoint[0] < 20 else -100)
            return True
        return False


def mutator(path):
    return OnnxMutator(path) if path.suffix == ".onnx" else TfliteMutator(path)
