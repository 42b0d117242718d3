"""Small models for tests, written with each format's own library."""

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import helper, numpy_helper

import tensorkind as tk


def onnx_model(path, nodes, inputs, outputs, weights=None, opset=21):
    """`inputs` and `outputs` map names to (type, shape)."""

    def infos(described):
        return [
            helper.make_tensor_value_info(n, tk.dtype(t).code("onnx"), shape) for n, (t, shape) in described.items()
        ]

    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", infos(inputs), infos(outputs), stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), path)
    return path


class TfliteBuilder:
    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()])

    def tensor(self, name, dtype, shape, scale=None, zero_point=0, variable=False):
        """A size of -1 is free."""
        tensor = schema.TensorT(name=name, type=tk.dtype(dtype).code("tflite"), shape=[abs(size) for size in shape])
        tensor.shapeSignature, tensor.isVariable = (list(shape) if -1 in shape else None), variable
        if scale is not None:
            scales = np.atleast_1d(scale).tolist()
            tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=[zero_point] * len(scales))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def constant(self, name, values, **quantization):
        index = self.tensor(name, values.dtype, values.shape, **quantization)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return index

    def operator(self, kind, inputs, outputs, options=None, custom_options=None):
        """A `kind` that is not a builtin's name is a custom operator."""
        number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(builtinCode=number, deprecatedBuiltinCode=min(number, 127))
        code.customCode = kind if number == schema.BuiltinOperator.CUSTOM else None
        node = schema.OperatorT(len(self.model.operatorCodes), inputs, outputs, customOptions=custom_options)
        if options is not None:
            node.builtinOptions = options
            node.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self.model.operatorCodes.append(code)
        self.graph.operators.append(node)

    def save(self, path, inputs, outputs):
        self.graph.inputs, self.graph.outputs = inputs, outputs
        builder = flatbuffers.Builder(1024)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path
