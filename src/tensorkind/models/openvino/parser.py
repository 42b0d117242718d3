"""Reads and writes IR as layers that name their tensors. The file itself joins numbered ports by edges."""

import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import TopologicalSorter
from typing import Any
from xml.etree.ElementTree import Element, ParseError, SubElement, tostring

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import DType, Kind, TensorSpec, dtype, format_shape
from tensorkind.errors import DTypeError
from tensorkind.models.damage import reporting_damage
from tensorkind.models.flatbuffer import Data
from tensorkind.numerics.pack import pack, unpack

_ALIGNMENT = 64
# Ports spell types as the API before 2022 did.
_OLD_SPELLINGS = {"bool": "boolean", "fp16": "f16", "fp32": "f32", "fp64": "f64"}


@dataclass(frozen=True, eq=False)
class Layer:
    element: Element
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def type(self) -> str:
        return self.element.attrib["type"]

    @property
    def name(self) -> str:
        return self.element.get("name", "")

    @property
    def attributes(self) -> Mapping[str, str]:
        data = self.element.find("data")
        return {} if data is None else data.attrib


@dataclass(frozen=True)
class Network:
    """A model's main graph, or a body inside one of its layers."""

    label: str
    layers: Sequence[Layer]  # in execution order
    specs: Mapping[str, TensorSpec]  # where the type is one that is known here
    stored: Mapping[str, Layer]  # the constants among them
    weights: Data

    def values(self, name: str) -> NDArray[Any]:
        spec = self.specs[name]
        with decoding(self.label):
            data = stored_bytes(self.stored[name].attributes, self.weights)
            shape = spec.static_shape or ()
            if data.size < spec.dtype.nbytes(math.prod(shape)):
                raise ValueError(f"{name!r}, {spec.dtype}{format_shape(shape)}, does not fit its {data.size} bytes")
            return unpack(data[: spec.dtype.nbytes(math.prod(shape))], spec.dtype, shape)


decoding = partial(reporting_damage, "OpenVINO", (ParseError, LookupError, ValueError, ArithmeticError, RecursionError))


def stored_bytes(attributes: Mapping[str, str], weights: Data) -> NDArray[np.uint8]:
    offset, size = int(attributes["offset"]), int(attributes["size"])
    if not 0 <= offset <= offset + size <= len(weights):
        raise ValueError(f"a constant ends at byte {offset + size} of the .bin file, which has {len(weights)}")
    return np.frombuffer(weights, np.uint8, size, offset)


def constants_in(element: Element) -> Iterator[Element]:
    """The attributes of each constant, those in bodies included."""
    return (data for layer in element.iter("layer") if layer.get("type") == "Const" for data in layer.findall("data"))


def read_network(root: Element, weights: Data, label: str) -> Network:
    elements = {layer.attrib["id"]: layer for layer in root.findall("layers/layer")}
    feeders = {
        (edge.attrib["to-layer"], edge.attrib["to-port"]): (edge.attrib["from-layer"], edge.attrib["from-port"])
        for edge in root.findall("edges/edge")
    }
    reads = {
        key: [feeders[key, port.attrib["id"]] for port in layer.findall("input/port")]
        for key, layer in elements.items()
    }
    names = _tensor_names(elements, reads)
    layers, specs = [], dict[str, TensorSpec]()
    for key in _in_execution_order(reads):
        ports = {names[key, port.attrib["id"]]: port for port in elements[key].findall("output/port")}
        layers.append(layer := Layer(elements[key], tuple(names[end] for end in reads[key]), tuple(ports)))
        specs |= {name: spec for name, port in ports.items() if (spec := _spec(layer, port, name))}
    stored = {
        layer.outputs[0]: layer
        for layer in layers
        if layer.type == "Const" and (spec := specs.get(layer.outputs[0])) and spec.dtype.kind is not Kind.STRING
    }
    return Network(label, layers, specs, stored, weights)


def _in_execution_order(reads: Mapping[str, Sequence[tuple[str, str]]]) -> list[str]:
    places = {key: place for place, key in enumerate(reads)}
    if all(places[earlier] < places[key] for key, ends in reads.items() for earlier, _ in ends):
        return list(reads)
    return list(TopologicalSorter({key: [each for each, _ in ends] for key, ends in reads.items()}).static_order())


def _tensor_names(
    elements: Mapping[str, Element], reads: Mapping[str, Sequence[tuple[str, str]]]
) -> dict[tuple[str, str], str]:
    """A unique one for each port: an output's own, else one from the original model, else its layer's."""
    listed = {reads[key][0]: layer.get("output_names") for key, layer in elements.items() if _is_result(layer)}
    given, is_own = {}, {}
    for key, layer in elements.items():
        ports = layer.findall("output/port")
        for place, port in enumerate(ports):
            own = layer.get("name", "") + (f":{place}" if len(ports) > 1 else "")
            end = key, port.attrib["id"]
            names = [n.replace("\\,", ",") for n in re.split(r"(?<!\\),", listed.get(end) or port.get("names") or "")]
            # PyTorch's front end adds the number of each value in the trace to its name.
            given[end] = own if own in names else min(names, key=str.isdigit) or own
            is_own[end] = any(names)
    # A layer that the converter added is often named after a tensor, which then keeps the plain name.
    keepers = {given[end]: end for end in sorted(given, key=is_own.__getitem__)}
    return {end: name if name and keepers[name] == end else f"{name}#{'.'.join(end)}" for end, name in given.items()}


def _is_result(layer: Element) -> bool:
    return layer.get("type") == "Result"


def _spec(layer: Layer, port: Element, name: str) -> TensorSpec | None:
    spelling = port.get("precision", "").lower()
    sizes: list[str] | None = [dim.text or "" for dim in port.findall("dim")]
    if layer.type in ("Parameter", "Const"):
        spelling, shape = layer.attributes["element_type"], layer.attributes["shape"].strip("[] ")
        sizes = None if shape == "..." else [size for size in shape.split(",") if size.strip()]
    elif not sizes:
        sizes = None  # a scalar and a tensor of unknown rank are written alike
    try:
        element = dtype(_OLD_SPELLINGS.get(spelling, spelling), "openvino")
    except DTypeError:
        return None
    shaped = None if sizes is None else tuple(int(size) if size.strip().isdigit() else None for size in sizes)
    return TensorSpec(element, shaped, name)


def spelling_of(element: DType) -> str:
    return str(element.spelling("openvino")).rpartition(":")[2].rpartition(".")[2]


def new_layer(kind: str, name: str, inputs: Sequence[str], output: str | None, **attributes: str) -> Layer:
    """Its ports have no true types or shapes, which OpenVINO works out again anyway."""
    element = Element("layer", name=name, type=kind, version="opset1")
    if attributes:
        SubElement(element, "data", attributes)
    for tag, numbers in (("input", range(len(inputs))), ("output", [len(inputs)] if output else [])):
        if numbers:
            SubElement(element, tag).extend([Element("port", id=str(number), precision="FP32") for number in numbers])
    return Layer(element, tuple(inputs), (output,) if output else ())


def _packed(real: NDArray[Any], constant: Element) -> NDArray[np.uint8]:
    from tensorkind.numerics.cast import cast

    return pack(cast(real, dtype(constant.attrib["element_type"], "openvino"), overflow="saturate"))


def write_network(
    layers: Sequence[Layer], weights: Data, replaced: Mapping[Any, NDArray[Any]], public: Mapping[str, str]
) -> tuple[bytes, bytes]:
    """The XML and the weights that it uses. Constants are `replaced` by layer, and `public` tensors have a name."""
    root = Element("net", name="variant", version="11")
    listed, edges = SubElement(root, "layers"), SubElement(root, "edges")
    writers: dict[str, tuple[str, str]] = {}
    blob = bytearray()
    for number, layer in enumerate(layers):
        listed.append(element := copy.deepcopy(layer.element))
        element.set("id", key := str(number))
        for data, original in zip(constants_in(element), constants_in(layer.element), strict=True):
            content = _packed(replaced[original], data) if original in replaced else stored_bytes(data.attrib, weights)
            blob += bytes(-len(blob) % _ALIGNMENT)
            data.set("offset", str(len(blob)))
            blob += content.data
        for name, port in zip(layer.inputs, element.findall("input/port"), strict=True):
            ends = zip(
                ("from-layer", "from-port", "to-layer", "to-port"),
                (*writers[name], key, port.attrib["id"]),
                strict=True,
            )
            SubElement(edges, "edge", dict(ends))
        for name, port in zip(layer.outputs, element.findall("output/port"), strict=True):
            writers[name] = key, port.attrib["id"]
            port.attrib.pop("names", None)
            if name in public:
                port.set("names", public[name].replace(",", "\\,"))
    return tostring(root), bytes(blob)
