"""Reads and writes the two flatbuffers of a .pte file: the program, and the graph of each XNNPACK delegate."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkind.errors import DTypeError, Error, FileError
from tensorkind.models.flatbuffer import Data, Schema, Table

Bytes = NDArray[np.uint8]
IDENTIFIER = b"ET12"
XNNPACK = "XnnpackBackend"
ALIGNMENT = 64
NO_ID = 2**32 - 1
VALUE_KINDS = (
    *("", "Null", "Int", "Bool", "Double", "Tensor", "Text"),
    *("IntList", "DoubleList", "BoolList", "TensorList", "OptionalTensorList"),
)
INSTRUCTION_KINDS = ("", "KernelCall", "DelegateCall", "MoveCall", "JumpFalseCall", "FreeCall")
_PROGRAM = Schema(
    {
        "Program": """version:I methods:[Method] inline_constants:[Inline] inline_delegates:[Inline] segments:[Segment]
            constants:Offsets initial_states:[Offsets] named:[Named]""",
        "Method": """name:text trees:Trees values:[Value] inputs:ints outputs:ints chains:[Chain] operators:[Operator]
            delegates:[Delegate] memory:longs""",
        "Trees": "inputs:text outputs:text",
        "Value": "value_type:B value:AnyValue",
        "Null": "",
        "Int": "item:q",
        "Bool": "item:?",
        "Double": "item:d",
        "Text": "item:text",
        "Tensor": "type:b offset:i sizes:ints order:bytes - data:I place:Place layout:b is_dynamic:b extra:Extra",
        "Place": "memory:I low:I high:I",
        "Extra": "states:Q name:text is_external:b",
        "IntList": "items:longs",
        "DoubleList": "numbers:doubles",
        "BoolList": "numbers:bytes",
        "TensorList": "items:ints",
        "OptionalTensorList": "items:ints",
        "Chain": "inputs:ints outputs:ints instructions:[Instruction]",
        "Instruction": "call_type:B call:AnyCall",
        "KernelCall": "index:i args:ints",
        "DelegateCall": "index:i args:ints",
        "MoveCall": "source:i target:i",
        "JumpFalseCall": "condition:i target:i",
        "FreeCall": "index:i",
        "Operator": "name:text overload:text",
        "Delegate": "backend:text blob:Reference settings:[Setting]",
        "Reference": "is_segment:b index:I",
        "Setting": "key:text value:bytes",
        "Inline": "data:bytes",
        "Segment": "offset:Q size:Q",
        "Offsets": "segment:I offsets:longs",
        "Named": "key:text segment:I",
    },
    {"AnyValue": VALUE_KINDS, "AnyCall": INSTRUCTION_KINDS},
)

_PADDING = "top:I right:I bottom:I left:I"
_ONE_TO_ONE = "in1:I out1:I flags:I"
# XNNPACK's nodes in the order of their codes, each with its table. Where PyTorch has the operator, that is its name.
_NODES = """: add:Binary linear:Linear softmax:Unary sigmoid:Unary permute:Shaped clamp:Unary conv2d:Conv div:Binary
    upsample_bilinear2d:Resize pad:Pad avg_pool2d:Pool minimum:Binary depthwise_conv2d:Conv max_pool2d:Pool mul:Binary
    sub:Binary floor:Unary convert:Unary mean:Unary reshape:Shaped max_pool2d_with_indices:ArgMaxPool sqrt:Unary
    ceil:Unary hardswish:Unary leaky_relu:Sloped maximum:Binary neg:Unary square:Unary elu:Sloped abs:Unary
    prelu:Binary cat:Cat cat:Cat cat:Cat slice:Slice scaled_dot_product_attention:Attention bmm:Binary cat:Cat
    conv_transpose2d:Conv rsqrt:Unary log:Unary gelu:Unary tanh:Unary exp:Unary sin:Unary clone:Unary cos:Unary"""
XNN_NODES = [each.split(":") for each in _NODES.split()]
XNN_SCALES = ("", "PerChannel", "PerTensor", "PerToken", "PerGroup")
_XNNPACK = Schema(
    {
        "Graph": "version:text nodes:[Node] values:[Value] externals:I inputs:uints outputs:uints - - data:[Data]",
        "Node": "node_type:B node:AnyNode handle:I bounds:Bounds",
        "Bounds": "low:f high:f",
        "Value": "value_type:B value:AnyValue",
        "Tensor": "type:h rank:I sizes:uints data:I external:I flags:I id:I",
        "Quantized": "tensor:Tensor scales_type:B scales:AnyScales",
        "PerChannel": "scales:floats axis:i data:I count:I",
        "PerTensor": "scale:f zero_point:i",
        "PerToken": "axes:i",
        "PerGroup": "scales:floats axis:i block:i - data:I count:I",
        "Data": "offset:Q size:Q key:text",
        "Unary": _ONE_TO_ONE,
        "Binary": "in1:I in2:I out1:I flags:I",
        "Linear": "in1:I in2:I in3:I out1:I flags:I",
        "Shaped": f"rank:I numbers:uints {_ONE_TO_ONE}",
        "Resize": f"height:I width:I {_ONE_TO_ONE}",
        "Pad": f"before:uints after:uints fill:f {_ONE_TO_ONE}",
        "Sloped": f"slope:f {_ONE_TO_ONE}",
        "Slice": f"rank:I starts:uints sizes:uints {_ONE_TO_ONE}",
        "Cat": "axis:I in1:I in2:I in3:I in4:I out1:I flags:I in5:I",
        "Attention": "in1:I in2:I in3:I in4:I in5:I out1:I flags:I",
        "Pool": f"{_PADDING} height:I width:I stride_y:I stride_x:I dilation_y:I dilation_x:I {_ONE_TO_ONE}",
        "ArgMaxPool": f"{_PADDING} height:I width:I in1:I out1:I out2:I flags:I",
        "Conv": f"""{_PADDING} height:I width:I stride_y:I stride_x:I dilation_y:I dilation_x:I group_inputs:I
            group_outputs:I groups:I extra_y:I extra_x:I in1:I in2:I in3:I out1:I flags:I""",
    },
    {"AnyNode": [table for _, table in XNN_NODES], "AnyValue": ["-", "Tensor", "Quantized"], "AnyScales": XNN_SCALES},
)
_PROGRAM_HEADER = struct.Struct("<4sIQQQ")  # its mark and size, and those of the flatbuffer and of the segments
_XNNPACK_HEADER = struct.Struct("<4x4sHIIIQ")  # its mark and size, and where the flatbuffer and the constants are


@contextmanager
def decoding(label: str) -> Iterator[None]:
    try:
        yield
    except (DTypeError, struct.error, LookupError, ValueError, OverflowError, RecursionError) as error:
        if isinstance(error, Error) and not isinstance(error, DTypeError):
            raise
        raise FileError(f"{label}: the ExecuTorch model is truncated or damaged ({error}).") from None


def part_of(data: Bytes, offset: int, size: int) -> Bytes:
    if not 0 <= offset <= offset + size <= data.size:
        raise ValueError("a part of it lies past the end")
    return data[offset : offset + size]


@dataclass(frozen=True)
class Program:
    label: str
    root: Table
    segments: Sequence[Bytes]

    @classmethod
    def read(cls, data: Data, label: str) -> Program:
        if data[4:8] != IDENTIFIER:
            raise FileError(
                f"{label}: not an ExecuTorch model: its identifier is {data[4:8]!r}, expected {IDENTIFIER!r}."
            )
        root, whole = _PROGRAM.decode(data, "Program"), np.frombuffer(data, np.uint8)
        start = struct.unpack_from("<Q", data, 24)[0] if data[8:10] == b"eh" else 0
        segments = [part_of(whole, start + s.get("offset", 0), s.get("size", 0)) for s in root.get("segments", ())]
        return cls(label, root, segments)

    def stored(self, tensor: Table, size: int) -> Bytes:
        """The bytes of a constant, or the first ones of a buffer that the model changes."""
        extra = tensor.get("extra", {})
        if extra.get("is_external"):
            return self.named(extra["name"])[:size]
        if "place" not in tensor and self.root.get("inline_constants"):
            return part_of(self.root["inline_constants"][tensor["data"]]["data"], 0, size)
        listed = self.root["initial_states"][extra.get("states", 0)] if "place" in tensor else self.root["constants"]
        return part_of(self.segments[listed.get("segment", 0)], listed["offsets"][tensor["data"]], size)

    def named(self, key: str) -> Bytes:
        for entry in self.root.get("named", ()):
            if entry["key"] == key:
                return self.segments[int(entry.get("segment", 0))]
        raise FileError(f"{self.label} keeps its weights in a .ptd file, which is not read. Export it in one file.")

    def xnnpack_graph(self, delegate: Table) -> tuple[Table, list[Bytes]]:
        """With the data that its values refer to by number."""
        index = delegate["blob"].get("index", 0)
        blob = (
            self.segments[index] if delegate["blob"].get("is_segment") else self.root["inline_delegates"][index]["data"]
        )
        _, _, start, size, data_start, _ = _XNNPACK_HEADER.unpack_from(blob.data)
        graph = _XNNPACK.decode(part_of(blob, start, size).tobytes(), "Graph")
        return graph, [
            self.named(each["key"])
            if each.get("key")
            else part_of(blob, data_start + each.get("offset", 0), each.get("size", 0))
            for each in graph.get("data", ())
        ]


def tensor_ids(node: Table, prefix: str) -> dict[str, int]:
    """The fields of an XNNPACK node that name its inputs ("in") or outputs ("out"), in order."""
    fields = sorted(field for field, _ in _XNNPACK.fields[XNN_NODES[node["node_type"]][1]] if field[:-1] == prefix)
    return {field: number for field in fields if (number := node["node"].get(field, 0)) != NO_ID}


def _joined(parts: Sequence[Bytes | bytes]) -> tuple[bytes, list[int]]:
    """With the offset of each. Kernels read a little past the end of what they are given, so there is room for that."""
    whole, offsets = bytearray(), []
    for part in parts:
        offsets.append(len(whole))
        whole += memoryview(part)
        whole += bytes(-len(whole) % ALIGNMENT + ALIGNMENT)
    return bytes(whole), offsets


def write_xnnpack(graph: Table, data: Sequence[Bytes]) -> bytes:
    constants, offsets = _joined(data)
    listed = [{"offset": offset, "size": part.size} for offset, part in zip(offsets, data, strict=True)]
    flat = _XNNPACK.encode(graph | {"data": listed}, "Graph", b"XN01")
    body, (_, start, data_start) = _joined([bytes(_XNNPACK_HEADER.size), flat, constants])
    header = _XNNPACK_HEADER.pack(b"XH00", _XNNPACK_HEADER.size, start, len(flat), data_start, len(constants))
    return header + body[len(header) :]


def write_program(method: Table, constants: Sequence[Bytes], blobs: Sequence[bytes]) -> bytes:
    """Tensors number `constants` from 1, whether they change or not, and delegates number `blobs` from 1."""
    stored, offsets = _joined(constants)
    segments, starts = _joined([stored, *blobs])
    listed: dict[str, Any] = {"segment": 0, "offsets": [0, *offsets]}
    root = {
        "methods": [method],
        "segments": [
            {"offset": start, "size": len(part)} for start, part in zip(starts, [stored, *blobs], strict=True)
        ],
        "constants": listed,
        "initial_states": [listed],
    }
    flat = _PROGRAM.encode(root, "Program", IDENTIFIER)
    # The header goes between the identifier and the tables, which moves the root.
    size = len(flat) + _PROGRAM_HEADER.size
    start = size + -size % ALIGNMENT
    header = _PROGRAM_HEADER.pack(b"eh00", _PROGRAM_HEADER.size, size, start, len(segments))
    moved = struct.pack("<I", struct.unpack_from("<I", flat)[0] + len(header))
    return b"".join([moved, IDENTIFIER, header, flat[8:], bytes(start - size), segments])
