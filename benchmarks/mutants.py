"""Plants one realistic conversion fault in an ONNX or TFLite model, and scrambles every name in it."""

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorkind.models.tflite.parser import items, read_tflite_model, schema

KINDS = (
    "bias dropped",
    "kernel transposed",
    "channels reversed",
    "weights 5% off",
    "padding shifted",
    "activation dropped",
    "wrong axis",
    "wrong epsilon",
    "wrong zero point",
    "wrong scale",
)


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


def _changed_weights(kind, weights, spatial, channel):
    """None where the fault does not apply."""
    if kind == "kernel transposed" and spatial and weights.shape[spatial[0]] == weights.shape[spatial[1]] > 1:
        return weights.swapaxes(*spatial)
    if kind == "channels reversed" and weights.shape[channel] > 1:
        return np.flip(weights, channel)
    if kind == "weights 5% off" and weights.dtype.kind == "f":
        return weights * weights.dtype.type(1.05)
    if kind == "weights scrambled":
        return np.random.default_rng(0).permutation(weights.ravel()).reshape(weights.shape)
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

    def _source(self, name):
        """The initializer behind an input."""
        while name in self.producers and self.producers[name].op_type in ("DequantizeLinear", "Cast", "Reshape"):
            name = self.producers[name].input[0]
        return self.stored.get(name)

    def _edit(self, name, change):
        tensor = self._source(name)
        values = None if tensor is None else change(numpy_helper.to_array(tensor))
        if values is not None:
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(values, order="C"), tensor.name))
        return values is not None

    def _edit_own(self, node, position, change):
        """Changes one operator's copy of a constant that others may share."""
        if len(node.input) <= position or node.input[position] not in self.stored:
            return False
        values = numpy_helper.to_array(self.stored[node.input[position]])
        node.input[position] += "'"
        self.graph.initializer.append(
            numpy_helper.from_array(np.asarray(change(values), values.dtype), node.input[position])
        )
        return True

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
        if kind == "bias dropped" and operator in ("Conv", "Gemm", "BatchNormalization", "Add"):
            return any(
                self._edit(name, np.zeros_like)
                for name in node.input[0 if operator == "Add" else 2 :][: 2 if operator == "Add" else 1]
            )
        if operator in ("Conv", "Gemm", "MatMul", "MatMulInteger"):
            spatial = (2, 3) if operator == "Conv" else None
            if self._edit(node.input[1], lambda w: _changed_weights(kind, w, spatial if w.ndim == 4 else None, 0)):
                return True
        if kind == "padding shifted" and operator in ("Conv", "MaxPool"):
            pads, mode = self._attribute(node, "pads", [0] * 4), self._attribute(node, "auto_pad")
            if mode == b"SAME_UPPER":
                return self._set(node, auto_pad="SAME_LOWER")
            moved = [pads[0] + pads[2], pads[1] + pads[3], 0, 0]
            return moved != pads and self._set(node, pads=moved)
        if kind == "activation dropped" and operator in ("Relu", "Sigmoid", "Tanh", "Clip"):
            node.op_type = "Identity"
            del node.input[1:], node.attribute[:]
            return True
        if kind == "wrong axis" and operator == "Softmax":
            return self._set(node, axis=1 if self._attribute(node, "axis", 1) > 1 else 0)
        if kind == "wrong axis" and operator == "Transpose" and len(order := self._attribute(node, "perm", [])) == 4:
            return self._set(node, perm=[order[0], order[2], order[1], order[3]])
        if kind == "wrong epsilon" and operator in ("BatchNormalization", "LayerNormalization"):
            return self._set(node, epsilon=self._attribute(node, "epsilon", 1e-5) * 100)
        if operator == "QuantizeLinear" and node.input[0] not in self.stored:
            if kind == "wrong scale":
                return self._edit_own(node, 1, lambda scale: scale * 1.5)
            if kind == "wrong zero point":
                return self._edit_own(node, 2, lambda zero: zero + 10 if zero < 100 else zero - 10)
        if kind == "wrong scale" and operator in ("Conv", "Gemm") and node.input[1] in self.producers:
            return self._edit_own(self.producers[node.input[1]], 1, lambda scale: scale * 1.5)
        return False

    def _scramble(self, seed):
        graph = self.graph
        described = [*graph.input, *graph.output, *graph.initializer, *graph.value_info]
        aliases = _aliases([*(each.name for each in described), *(n for node in graph.node for n in node.output)], seed)
        for each in described:
            each.name = aliases[each.name]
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

    def _plant(self, kind, operator, node):
        options, result = node.builtinOptions, self.graph.tensors[node.outputs[0]].quantization
        if operator in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
            if kind == "bias dropped":
                return self._edit(node, 2, np.zeros_like)
            scales = [self.graph.tensors[index].quantization for index in node.inputs[1:] if index >= 0]
            if kind == "wrong scale" and scales[0] is not None and scales[0].scale is not None:
                for each in scales:
                    if each is not None and each.scale is not None:
                        each.scale = each.scale * np.float32(1.5)
                return True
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
        if kind == "wrong zero point" and result is not None and result.scale is not None and operator != "SOFTMAX":
            if operator in ("RESHAPE", "AVERAGE_POOL_2D", "CONCATENATION"):
                return False  # these must keep their input's
            result.zeroPoint = result.zeroPoint + (100 if result.zeroPoint[0] < 20 else -100)
            return True
        return False


def mutator(path):
    return OnnxMutator(path) if path.suffix == ".onnx" else TfliteMutator(path)
