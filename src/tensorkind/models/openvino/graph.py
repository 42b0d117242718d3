"""OpenVINO's IR behind the neutral graph view."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import fromstring

from numpy.typing import NDArray

from tensorkind.dtypes import TensorSpec
from tensorkind.dtypes.spec import Dim
from tensorkind.errors import FileError
from tensorkind.files.locate import inside
from tensorkind.models.constants import Constant, batch_normalization
from tensorkind.models.flatbuffer import contents_of
from tensorkind.models.graph import PRODUCTS, Graph, Operator, Role, Source
from tensorkind.models.openvino import operators as catalog
from tensorkind.models.openvino.parser import (
    Layer,
    Network,
    constants_in,
    decoding,
    new_layer,
    read_network,
    spelling_of,
    stored_bytes,
    write_network,
)
from tensorkind.models.openvino.quantization import Step, Steps

_OLDEST_VERSION = 10
_TORCH_MODULE = re.compile(r"__module\.([^/]+)/")  # how the converter starts the name of a layer from PyTorch


class Binding(NamedTuple):
    """The names of Parameter and Result layers."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(eq=False, kw_only=True)
class IrGraph(Graph):
    network: Network
    found: Steps  # with a step for each operator
    replaced: Mapping[Hashable, NDArray[Any]] = field(default_factory=dict)

    def constant(self, name: str) -> NDArray[Any]:
        return self.network.values(name)

    def constants_of(self, operator: Operator) -> list[Constant]:
        plain = super().constants_of(operator)
        if operator.type != "BatchNormInference" or len(plain) != 4:
            return plain
        epsilon = float(self.found.steps[operator.index].layers[0].attributes["epsilon"])
        return batch_normalization(plain[0], plain[1], plain[2], plain[3], epsilon)

    def bodies(self, operator: Operator) -> Sequence[Graph]:
        elements = (layer.element for layer in self.found.steps[operator.index].layers)
        roots = [root for element in elements for root in element.iter() if root.find("layers") is not None]
        with decoding(self.label):
            networks = (read_network(root, self.network.weights, self.label) for root in roots)
            return [replace(self, **_contents(network)) for network in networks]

    def slot(self, name: str) -> Hashable:
        return next(constants_in(self.network.stored[name].element))

    def with_constants(self, values: Mapping[Hashable, NDArray[Any]]) -> Graph:
        return replace(self, replaced=values)

    def has_effects(self, operator: Operator) -> bool:
        return operator.type == "Assign"

    def is_observable(self, name: str) -> bool:
        if name in self.source.outputs:
            return True
        readers = self.consumers.get(name, [])
        if name in self.found.hidden or name not in self.specs or self.has_effects(self.producers[name]):
            return False
        # A product, its bias, a clamp and a quantiser are one kernel, in which the tensors between do not exist.
        writer, is_alone = self.producers[name], len(readers) == 1
        if is_alone and writer.role in PRODUCTS and readers[0].kind == "add" and self.weight_count(readers[0]):
            # Other formats keep a matrix product apart from its bias too, so that one may have a counterpart.
            return writer.type == "MatMul" and self.is_observable(readers[0].outputs[0])
        if is_alone and readers[0].bounds:
            readers = self.consumers.get(readers[0].outputs[0], [])
        return not readers or not all(each.type == "FakeQuantize" and each.role is Role.CONVERT for each in readers)

    def _build(
        self, operators: Sequence[Operator], inputs: Sequence[TensorSpec], outputs: Sequence[str], standalone: bool
    ) -> Source:
        computing = [layer for operator in operators for layer in self.found.steps[operator.index].layers]
        written = {name for layer in computing for name in layer.outputs}
        fed = {spec.name: f"{spec.name}__fed" if spec.name in written else spec.name for spec in inputs}
        entry, public, values = list[Layer](), {name: name for name in outputs}, dict(self.replaced)
        for place, spec in enumerate(inputs):
            entry += (added := self._entry(spec, f"input_{place}", fed[spec.name], values))
            public[added[0].outputs[0]] = fed[spec.name]
        layers = [
            *entry,
            *(replace(layer, inputs=tuple(fed.get(name, name) for name in layer.inputs)) for layer in computing),
            *(new_layer("Result", f"output_{place}", [name], None) for place, name in enumerate(outputs)),
        ]
        stored = self.network.stored
        needed = dict.fromkeys(name for layer in layers for name in layer.inputs if name in stored)
        with decoding(self.label):
            xml, weights = write_network(
                [*map(stored.__getitem__, needed), *layers], self.network.weights, values, public
            )
        binding = Binding(
            *(tuple(each.name for each in layers if each.type == kind) for kind in ("Parameter", "Result"))
        )
        return Source(
            self.label, "xml", xml, tuple(inputs), tuple(outputs), binding=binding, companions={"bin": weights}
        )

    def _entry(self, spec: TensorSpec, name: str, tensor: str, values: dict[Hashable, NDArray[Any]]) -> list[Layer]:
        """A rounded tensor passes a quantiser again, since that is what makes the next kernel an integer one.

        The ends of its range are added to `values`.
        """
        element, rounding = spelling_of(spec.dtype), self._rounding_behind(spec.name)
        first = f"{tensor}__unrounded" if rounding else tensor
        layers = [new_layer("Parameter", name, [], first, shape=_shape_text(spec.shape), element_type=element)]
        if rounding is None:
            return layers
        for place, end in enumerate(rounding[1]):
            stored = {
                "element_type": element,
                "shape": _shape_text(end.shape),
                "size": str(spec.dtype.nbytes(end.size)),
            }
            layers.append(new_layer("Const", f"{name}_end_{place}", [], f"{first}_{place}", **stored))
            values[next(constants_in(layers[-1].element))] = end
        ends = [layer.outputs[0] for layer in layers[1:]]
        return [
            *layers,
            new_layer("FakeQuantize", f"{name}_rounded", [first, *ends, *ends], tensor, levels=rounding[0]),
        ]

    def _rounding_behind(self, name: str) -> tuple[str, list[NDArray[Any]]] | None:
        """The levels and the range of the FakeQuantize that wrote these values."""
        writer = own = self.producers.get(name)
        while writer and writer.role is Role.LAYOUT:
            writer = self.producers.get(writer.inputs[0])
        layer = self.found.steps[writer.index].layers[-1] if writer and writer.type == "Dequantize" else None
        if layer is None or layer.type != "FakeQuantize":
            return None
        ends = [end.squeeze() if end.size == 1 else end for end in self.found.ranges(layer)[2:]]
        return (layer.attributes["levels"], ends) if writer is own or not any(end.ndim for end in ends) else None


def _shape_text(shape: Sequence[Dim] | None) -> str:
    return "..." if shape is None else ",".join(str(size) if isinstance(size, int) else "?" for size in shape)


def read(content: Path | bytes, label: str, signature: str | None) -> IrGraph:
    assert isinstance(content, Path)  # bytes are never taken for IR, whose weights are elsewhere
    with decoding(label):
        root = fromstring(content.read_bytes())
        if root.tag != "net" or int(root.attrib["version"]) < _OLDEST_VERSION:
            raise FileError(f"{label}: not an OpenVINO model; expected <net> of IR version {_OLDEST_VERSION} or later.")
        constants = list(constants_in(root))
        files = (inside(content.parent, content.with_suffix(".bin").name, owner=label),) if constants else ()
        weights = contents_of(files[0]) if files else b""
        for data in constants:
            stored_bytes(data.attrib, weights)
        network = read_network(root, weights, label)
        contents = _contents(network)
        parameters, results = (
            [each for each in network.layers if each.type == kind] for kind in ("Parameter", "Result")
        )
        results = list({layer.inputs[0]: layer for layer in results}.values())
        ends = [layer.outputs[0] for layer in parameters], [layer.inputs[0] for layer in results]
    specs = contents["specs"]
    if not results or any(name not in specs for names in ends for name in names):
        raise FileError(f"{label}: the OpenVINO model has no outputs, or an input or output of an unknown type.")
    inputs, outputs = (tuple(specs[name] for name in names) for names in ends)
    binding = Binding(*(tuple(layer.name for layer in layers) for layers in (parameters, results)))
    notes = {entry.tag: entry.get("value", "") for entry in root.findall("rt_info/*")}
    return IrGraph(
        source=Source(label, "xml", content, inputs, tuple(ends[1]), binding=binding),
        outputs=outputs,
        facts={"format": f"OpenVINO IR {root.get('version')}", "producer": notes.get("Runtime_version", "")},
        data_files=files,
        has_state=any(layer.type == "Assign" for layer in network.layers),
        **contents,
    )


def _contents(network: Network) -> dict[str, Any]:
    found = Steps(network)
    operators = tuple(_operator(index, step, found) for index, step in enumerate(found.steps))
    return {
        "network": network,
        "found": found,
        "operators": operators,
        "specs": found.specs,
        "constants": network.stored.keys(),
    }


def _operator(index: int, step: Step, found: Steps) -> Operator:
    kind = catalog.TYPES.get(step.type, step.type)
    role = Role.CONVERT if step.converts else catalog.ROLES.get(kind, Role.OTHER)
    layer = step.layers[-1] if step.layers else None
    attributes = layer.attributes if layer else {}
    bounds = (float(attributes["min"]), float(attributes["max"])) if kind == "Clamp" else None
    axis = found.constant(step.inputs[2]) if kind == "Gather" else None
    slope = found.constant(step.inputs[1]) if kind == "PRelu" else None
    is_rounding = kind in ("FakeQuantize", "FakeConvert")
    return Operator(
        index,
        kind,
        layer.name if layer else "",
        role,
        step.inputs,
        step.outputs,
        quantizes_at_run_time=is_rounding and not step.converts,  # on a grid that no scale and zero point describe
        lookup_axis=int(attributes.get("axis", 0)) if axis is None else int(axis.item()),
        parameters=step.inputs[1:] if step.converts or is_rounding else (),
        bounds=(0.0, math.inf) if kind == "Relu" else bounds,
        known_as="leakyrelu" if slope is not None and slope.size == 1 else catalog.KINDS.get(kind, ""),
        module=origin[1] if (origin := _TORCH_MODULE.match(layer.name if layer else "")) else None,
    )
