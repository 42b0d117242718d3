"""What a TFLite model's metadata says about its image inputs.

The metadata is a flatbuffer of its own whose generated classes LiteRT does not ship, so fields are read by position.
"""

import struct
from typing import Any, Literal

from flatbuffers import number_types
from flatbuffers.table import Table

from tensorkind.dtypes import ImageInfo
from tensorkind.models.tflite.parser import TfliteModel, items

_SUBGRAPHS, _INPUTS, _CONTENT, _PROCESS_UNITS = 3, 2, 3, 4
_UNION_KIND, _UNION_VALUE = 0, 1
_IMAGE_PROPERTIES, _COLOR_SPACE = 2, 0
_NORMALIZATION, _MEAN, _DEVIATION = 1, 0, 1
_CHANNELS: dict[int, Literal["gray", "rgb"]] = {1: "rgb", 2: "gray"}


def image_inputs(model: TfliteModel, subgraph: int) -> dict[int, ImageInfo]:
    """By position among the subgraph's inputs."""
    found = [entry.buffer for entry in items(model.tree.metadata) if entry.name == b"TFLITE_METADATA"]
    data = model.buffer(found[0]).tobytes() if found else b""
    if data[4:8] != b"M001":
        return {}
    described = _tables(Table(data, struct.unpack_from("<I", data)[0]), _SUBGRAPHS)
    inputs = _tables(described[subgraph], _INPUTS) if subgraph < len(described) else []
    return {position: image for position, tensor in enumerate(inputs) if (image := _image(tensor))}


def _image(tensor: Any) -> ImageInfo | None:
    content = _table(tensor, _CONTENT)
    if content is None or _byte(content, _UNION_KIND) != _IMAGE_PROPERTIES:
        return None
    channels = _CHANNELS.get(_byte(_table(content, _UNION_VALUE), _COLOR_SPACE))
    for unit in _tables(tensor, _PROCESS_UNITS):
        if _byte(unit, _UNION_KIND) == _NORMALIZATION:
            means, deviations = (_floats(_table(unit, _UNION_VALUE), slot) for slot in (_MEAN, _DEVIATION))
            if means and len(means) == len(deviations) and all(deviations):
                black, white = (tuple((v - m) / d for m, d in zip(means, deviations, strict=True)) for v in (0, 255))
                return ImageInfo(channels, black, white)
    return ImageInfo(channels)


def _field(table: Any, slot: int) -> int:
    return int(table.Offset(4 + 2 * slot))


def _byte(table: Any, slot: int) -> int:
    return int(table.GetSlot(4 + 2 * slot, 0, number_types.Uint8Flags))


def _table(table: Any, slot: int) -> Any:
    field = _field(table, slot)
    return Table(table.Bytes, table.Indirect(table.Pos + field)) if field else None


def _tables(table: Any, slot: int) -> list[Any]:
    field = _field(table, slot)
    count = table.VectorLen(field) if field else 0
    return [Table(table.Bytes, table.Indirect(table.Vector(field) + 4 * index)) for index in range(count)]


def _floats(table: Any, slot: int) -> list[float]:
    field = _field(table, slot)
    return items(table.GetVectorAsNumpy(number_types.Float32Flags, field)) if field else []
