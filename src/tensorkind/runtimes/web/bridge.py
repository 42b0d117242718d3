"""Lets `check` see the inner tensors whose types onnxruntime-web computes with but cannot hand to JavaScript."""

from tensorkind.dtypes import ECOSYSTEMS, DType, dtype
from tensorkind.files.formats.onnx_proto import schema

CARRIER = dtype("float32")  # holds every value of bfloat16, the narrow floats and the narrow integers


def bridge(proto: schema.ModelProto) -> dict[str, DType]:
    """Casts such inputs and outputs from and to CARRIER, under `outer_name`. Returns the types that they had."""
    from onnx import helper, shape_inference

    graph = proto.graph
    inferred = shape_inference.infer_shapes(proto).graph
    codes = {
        info.name: info.type.tensor_type.elem_type
        for info in (*inferred.output, *inferred.value_info)
        if info.type.tensor_type.elem_type
    }
    codes |= {info.name: info.type.tensor_type.elem_type for info in graph.input}
    bridged, before, after = {}, [], []
    for is_output, infos in ((False, graph.input), (True, graph.output)):
        for info in infos:
            element = dtype(codes[info.name], "onnx") if codes.get(info.name) else CARRIER
            if element.name in ECOSYSTEMS["web"].entries and not element.is_packed:
                continue
            bridged[info.name] = element
            inner, info.name = info.name, outer_name(info.name)
            info.type.tensor_type.elem_type = schema.TensorProto.FLOAT
            if is_output:
                after.append(helper.make_node("Cast", [inner], [info.name], to=schema.TensorProto.FLOAT))
            else:
                saturate = 0 if element.name == "float8_e5m2" else None  # which would lose its infinities
                before.append(helper.make_node("Cast", [info.name], [inner], to=codes[inner], saturate=saturate))
    nodes = [*before, *graph.node, *after]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return bridged


def outer_name(name: str) -> str:
    return f"{name}__{CARRIER}"
