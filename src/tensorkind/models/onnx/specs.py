"""What an ONNX graph declares about its tensors: types, shapes, images and scales."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from tensorkind.dtypes import DType, ImageInfo, Quantization, TensorSpec, dtype
from tensorkind.errors import DTypeError, FileError
from tensorkind.files.formats.onnx_proto import schema, tensor_dtype
from tensorkind.models.onnx import operators as catalog
from tensorkind.models.onnx.parser import (
    OnnxModel,
    attribute_tensor,
    int_attribute,
)
from tensorkind.models.onnx.quantization import (
    Scaled,
    scaled_by_name,
    scaled_inputs,
    scaled_later,
    scaled_output,
)

_CHANNELS: dict[str, Literal["gray", "rgb", "bgr"]] = {"gray8": "gray", "rgb8": "rgb", "bgr8": "bgr"}
_PIXEL_RANGES = {
    "nominalrange_16_235": (16.0, 235.0),
    "normalized_0_1": (0.0, 1.0),
    "normalized_1_1": (-1.0, 1.0),
}


def declared_tensors(
    model: OnnxModel,
    graph: schema.GraphProto,
    nodes: Sequence[schema.NodeProto],
    outer: Mapping[str, schema.TensorProto],
    metadata: Mapping[str, str],
) -> tuple[dict[str, schema.TensorProto], dict[str, TensorSpec]]:
    """The constants that a graph can read, and all that is declared about its tensors."""
    stored = {**outer, **{tensor.name: tensor for tensor in graph.initializer}}
    stored |= {node.output[0]: tensor for node in nodes if (tensor := _constant_of(node)) is not None}
    specs = {name: TensorSpec(tensor_dtype(each, model.label), tuple(each.dims), name) for name, each in stored.items()}
    for info in (*graph.value_info, *graph.output, *graph.input):
        if spec := _spec(info, metadata, model.label):
            specs[info.name] = spec
    _add_quantization(specs, nodes, stored, model)
    return stored, specs


def _constant_of(node: schema.NodeProto) -> schema.TensorProto | None:
    if node.op_type != "Constant" or len(node.attribute) != 1 or not node.output:
        return None
    return attribute_tensor(node.attribute[0])


def _spec(info: schema.ValueInfoProto, metadata: Mapping[str, str], label: str) -> TensorSpec | None:
    declared, required = info.type, True
    if declared.HasField("optional_type"):
        declared, required = declared.optional_type.elem_type, False
    try:
        element, container = _element_type(declared)
    except DTypeError as error:
        raise FileError(f"{label}: {info.name!r}: {error}") from None
    if element is None:
        return None
    shape = None
    if not container and declared.tensor_type.HasField("shape"):
        dims = declared.tensor_type.shape.dim
        shape = tuple(
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in dims
        )
    image = None
    if declared.denotation == "IMAGE":
        folded = {str(key).lower(): str(value).lower() for key, value in metadata.items()}
        channels = _CHANNELS.get(folded.get("image.bitmappixelformat", ""))
        black, white = _PIXEL_RANGES.get(folded.get("image.nominalpixelrange", ""), (0.0, 255.0))
        image = ImageInfo(channels, (black,), (white,))
    return TensorSpec(element, shape, info.name, str(info.doc_string), None, required, image, container)


def _element_type(declared: schema.TypeProto) -> tuple[DType | None, str | None]:
    """The innermost element type, and the container's description if there is one."""
    kind = declared.WhichOneof("value")
    if kind == "tensor_type" and declared.tensor_type.elem_type:
        return dtype(declared.tensor_type.elem_type, "onnx"), None
    if kind == "sequence_type":
        element, inner = _element_type(declared.sequence_type.elem_type)
        return element, f"sequence<{inner or element}>"
    if kind == "map_type":
        element, inner = _element_type(declared.map_type.value_type)
        return element, f"map<{dtype(declared.map_type.key_type, 'onnx')},{inner or element}>"
    return None, None


def value_info(name: str, spec: TensorSpec) -> schema.ValueInfoProto:
    info = schema.ValueInfoProto(name=name)
    code = spec.dtype.code("onnx")
    assert isinstance(code, int)
    info.type.tensor_type.elem_type = code
    if spec.shape is not None:
        info.type.tensor_type.shape.SetInParent()
        for size in spec.shape:
            info.type.tensor_type.shape.dim.add(dim_value=size if isinstance(size, int) else None)
    return info


def _add_quantization(
    specs: dict[str, TensorSpec],
    nodes: Sequence[schema.NodeProto],
    stored: Mapping[str, schema.TensorProto],
    model: OnnxModel,
) -> None:
    """A tensor means what its readers take it to, else what its writer meant."""

    def record(use: Scaled, output_type: int = 0) -> None:
        if use.scale not in stored or (use.zero_point and use.zero_point not in stored):
            return
        scale = model.values(stored[use.scale])
        zero = model.values(stored[use.zero_point]) if use.zero_point else np.zeros((), np.uint8)
        layout = use.layout(tuple(stored[use.tensor].dims) if use.tensor in stored else None, scale.shape)
        if layout is None or zero.size not in (1, scale.size):
            return
        known = specs.get(use.tensor) or TensorSpec(
            dtype(output_type, "onnx") if output_type else dtype(zero.dtype), name=use.tensor
        )
        if layout.axis is None:
            quantization = Quantization(float(scale.item()), int(zero.item()))
        else:
            zeros = int(zero.item()) if zero.size == 1 else zero.reshape(layout.shape) if known.dtype.is_integer else 0
            quantization = Quantization(scale.reshape(layout.shape), zeros, layout.axis, layout.block)
        specs[use.tensor] = replace(known, quantization=quantization)

    def spread_back(name: str) -> None:
        """A quantised table is looked up first and dequantised after."""
        found = specs.get(name)
        while found and found.quantization and found.quantization.axis is None and name in passed_from:
            name = passed_from[name]
            specs[name] = replace(specs.get(name, TensorSpec(found.dtype, name=name)), quantization=found.quantization)

    passed_from: dict[str, str] = {}
    for use in (*scaled_by_name(nodes, stored), *scaled_later(nodes, stored)):
        record(use)
    for node in nodes:
        if not (node.input and node.output):
            continue
        for use in scaled_inputs(node):
            record(use)
            spread_back(use.tensor)
        origin = specs.get(node.input[0])
        if result_use := scaled_output(node):
            record(result_use, int_attribute(node, "output_dtype", 0))
        elif node.op_type in catalog.KEEP_QUANTIZATION:
            if origin and origin.quantization and origin.quantization.axis is None:
                result = specs.get(node.output[0], TensorSpec(origin.dtype, name=node.output[0]))
                specs[node.output[0]] = replace(result, quantization=origin.quantization)
            else:
                passed_from[node.output[0]] = node.input[0]
