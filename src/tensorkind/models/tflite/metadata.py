"""What a TFLite model's metadata, a flatbuffer of its own, says about its image inputs."""

from collections import defaultdict
from typing import Literal

from tensorkind.dtypes import ImageInfo
from tensorkind.models.flatbuffer import Schema, Table
from tensorkind.models.tflite.parser import TfliteModel, items

_IMAGE, _NORMALIZATION = 2, 1
_SCHEMA = Schema(
    {
        "Model": "- - - subgraphs:[Subgraph]",
        "Subgraph": "- - inputs:[Tensor]",
        "Tensor": "- - - content:Content process_units:[ProcessUnit]",
        "Content": "properties_type:B properties:Properties",
        "Image": "color_space:B",
        "ProcessUnit": "options_type:B options:Options",
        "Normalization": "means:floats deviations:floats",
        "Other": "",
    },
    {
        "Properties": defaultdict(lambda: "Other", {_IMAGE: "Image"}),
        "Options": defaultdict(lambda: "Other", {_NORMALIZATION: "Normalization"}),
    },
)
_CHANNELS: dict[int, Literal["gray", "rgb"]] = {1: "rgb", 2: "gray"}


def image_inputs(model: TfliteModel, subgraph: int) -> dict[int, ImageInfo]:
    """By position among the subgraph's inputs."""
    found = [entry.buffer for entry in items(model.tree.metadata) if entry.name == b"TFLITE_METADATA"]
    data = model.buffer(found[0]).tobytes() if found else b""
    if data[4:8] != b"M001":
        return {}
    described = _SCHEMA.decode(data, "Model").get("subgraphs", [])
    inputs = described[subgraph].get("inputs", []) if subgraph < len(described) else []
    return {position: image for position, tensor in enumerate(inputs) if (image := _image(tensor))}


def _image(tensor: Table) -> ImageInfo | None:
    content = tensor.get("content", {})
    if content.get("properties_type") != _IMAGE:
        return None
    channels = _CHANNELS.get(content.get("properties", {}).get("color_space", 0))
    for options in (unit.get("options", {}) for unit in tensor.get("process_units", ())):
        means, deviations = options.get("means", ()), options.get("deviations", ())
        if means and len(means) == len(deviations) and all(deviations):
            black, white = (tuple((v - m) / d for m, d in zip(means, deviations, strict=True)) for v in (0, 255))
            return ImageInfo(channels, black, white)
    return ImageInfo(channels)
