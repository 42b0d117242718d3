"""TOSA behind the neutral graph view."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tensorkind.dtypes import ECOSYSTEMS, SCALARS, DType, TensorSpec
from tensorkind.errors import FileError
from tensorkind.models.constants import Constant
from tensorkind.models.flatbuffer import Table
from tensorkind.models.graph import PRODUCTS, Graph, Operator, Role, Source
from tensorkind.models.tosa.operators import NAMES, ROLES
from tensorkind.models.tosa.parser import blocks_of, decode, encode, version_text
from tensorkind.numerics.pack import unpack

_SHAPE, _MXINT8 = 10, 18
# MXINT8 is a signed byte that counts sixty-fourths.
_DTYPES = {entry.code: SCALARS[name] for name, entry in ECOSYSTEMS["tosa"].entries.items()} | {_MXINT8: SCALARS["int8"]}
_LARGEST_RANK, _LARGEST_SIZE = 32, 2**56


class Port(NamedTuple):
    """An input or an output as the file has it."""

    name: str
    code: int
    spec: TensorSpec  # unsigned where the operators that use it say so

    @property
    def stored(self) -> DType:
        return _DTYPES[self.code]

    @property
    def is_mxint8(self) -> bool:
        return self.code == _MXINT8


class Binding(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]  # as the block lists them, which may be more than once
    variables: tuple[str, ...]


@dataclass(eq=False, kw_only=True)
class TosaGraph(Graph):
    root: Table
    block: Table
    places: Sequence[int]  # of each operator in the block, which also lists constants as operators
    tensors: Mapping[str, Table]

    def constant(self, name: str) -> NDArray[Any]:
        spec = self.specs[name]
        shape = spec.static_shape or ()
        return unpack(self.tensors[name].get("data", b"")[: spec.dtype.nbytes(math.prod(shape))], spec.dtype, shape)

    def constants_of(self, operator: Operator) -> list[Constant]:
        """Only weights: without scales, the other integers cannot be compared with anything."""
        if operator.role not in PRODUCTS:
            return []
        return super().constants_of(replace(operator, inputs=operator.inputs[:2]))

    def is_observable(self, name: str) -> bool:
        if name in self.source.outputs:
            return True
        if name not in self.specs or name in self._accumulators or self.tensors[name].get("block_shape"):
            return False
        # A fused activation is a CLAMP after the RESCALE; a table's index is in units of its own.
        readers = {reader.type for reader in self.consumers.get(name, [])}
        feeds_table = readers == {"TABLE"} and self.specs[name].dtype.bits > 8
        return self.producers[name].type != "RESCALE" or not (readers == {"CLAMP"} or feeds_table)

    @cached_property
    def _accumulators(self) -> set[str]:
        """The wide integers that exist only inside a quantised operator, until a RESCALE narrows them."""
        found: set[str] = set()
        for operator in self.operators:
            first = self.specs.get(operator.inputs[0]) if operator.inputs else None
            widens = operator.type not in ("CAST", "ARGMAX", "ARGMIN") and first and first.dtype.bits < 32
            is_arithmetic = operator.role not in (Role.DISCRETE, Role.LOOKUP)
            if is_arithmetic and (widens or any(name in found for name in operator.inputs)):
                types = {name: self.specs[name].dtype for name in operator.outputs if name in self.specs}
                found |= {name for name, element in types.items() if element.is_integer and element.bits >= 32}
        return found

    def _build(
        self, operators: Sequence[Operator], inputs: Sequence[TensorSpec], outputs: Sequence[str], standalone: bool
    ) -> Source:
        everything = self.block["operators"]
        kept = {self.places[operator.index] for operator in operators}
        used = {name for place in kept for side in ("inputs", "outputs") for name in everything[place].get(side, ())}
        # The reference model refuses a tensor that nothing uses, but loops and branches may use a variable.
        bodies = (body for body in blocks_of(self.root) if body is not self.block)
        in_bodies = {tensor.get("name") for body in bodies for tensor in body.get("tensors", ())}
        used |= {*outputs, *in_bodies.intersection(self.source.binding.variables)}
        # What is not in the view comes along: constants, and the declarations of variables.
        hidden = set(range(len(everything))).difference(self.places)
        kept |= {place for place in hidden if used.intersection(everything[place].get("outputs", ()))}
        written = {name for operator in operators for name in operator.outputs}
        renamed = {spec.name: f"{spec.name}__fed" for spec in inputs if spec.name in written}
        nodes = [everything[place] for place in sorted(kept)]
        tensors = [tensor for name, tensor in self.tensors.items() if name in used]
        block = self.block | {
            "operators": [node | {"inputs": [renamed.get(n, n) for n in node.get("inputs", ())]} for node in nodes],
            "tensors": tensors + [self.tensors[old] | {"name": new} for old, new in renamed.items()],
            "shapes": [shape for shape in self.block.get("shapes", ()) if shape.get("name") in used],
            "inputs": [renamed.get(spec.name, spec.name) for spec in inputs],
            "outputs": list(outputs),
        }
        regions = [
            region | {"blocks": [block if other is self.block else other for other in region.get("blocks", ())]}
            for region in self.root["regions"]
        ]

        def port(name: str, stored_name: str) -> Port:
            return Port(stored_name, self.tensors[name]["type"], self.specs[name])

        binding = Binding(
            inputs=tuple(port(spec.name, renamed.get(spec.name, spec.name)) for spec in inputs),
            outputs=tuple(port(name, name) for name in outputs),
            variables=tuple(name for name in self.source.binding.variables if name in used),
        )
        content = encode(self.root | {"regions": regions})
        return Source(self.label, "tosa", content, tuple(inputs), tuple(outputs), binding=binding)


def read(content: Path | bytes, label: str, signature: str | None) -> TosaGraph:
    root = decode(content.read_bytes() if isinstance(content, Path) else content, label)
    block = next((block for block in blocks_of(root) if block.get("name") == "main"), None)
    if block is None or not block.get("outputs"):
        raise FileError(f"{label}: the TOSA model has no block named 'main' with outputs.")
    nodes = block.setdefault("operators", [])
    tensors = {tensor.get("name", ""): tensor for tensor in block.get("tensors", ())}
    specs = {name: _spec(name, tensor, label) for name, tensor in tensors.items() if tensor.get("type") != _SHAPE}
    declared = tensors.keys() | {shape.get("name") for shape in block.get("shapes", ())}
    mentioned = [name for node in nodes for side in ("inputs", "outputs") for name in node.get(side, ())]
    interface = [*block.get("inputs", ()), *block["outputs"]]
    if missing := [n for n in mentioned if n not in declared] + [n for n in interface if n not in specs]:
        raise FileError(f"{label}: the TOSA model is damaged: it uses {missing[0]!r}, which it does not declare.")
    _mark_unsigned(nodes, specs)

    variables = tuple(name for name, tensor in tensors.items() if tensor.get("variable"))
    constants = {name for node in nodes if _type(node) == "CONST" for name in node.get("outputs", ()) if name in specs}
    for name in constants:
        _check_data(specs[name], tensors[name], label)
    places = _in_execution_order(nodes, variables, label)
    inputs, outputs = (
        tuple(Port(name, tensors[name]["type"], specs[name]) for name in block.get(side, ()))
        for side in ("inputs", "outputs")
    )
    writer = ".".join(str(root.get("writer", {}).get(part, "")) for part in ("major", "minor", "micro")).strip(".")
    binding, output_names = Binding(inputs, outputs, variables), tuple(dict.fromkeys(block["outputs"]))
    return TosaGraph(
        source=Source(label, "tosa", content, tuple(p.spec for p in inputs), output_names, binding=binding),
        outputs=tuple(specs[name] for name in output_names),
        operators=tuple(_operator(index, nodes[place], variables) for index, place in enumerate(places)),
        specs=specs,
        constants=constants,
        facts={"format": f"TOSA {version_text(root)}", "producer": writer and f"tosa-tools {writer}"},
        root=root,
        block=block,
        places=places,
        tensors=tensors,
    )


def _type(node: Table) -> str:
    code: int = node.get("op", 0)
    return NAMES[code]


def _spec(name: str, tensor: Table, label: str) -> TensorSpec:
    code, sizes = tensor.get("type", 0), tensor.get("shape", ())
    if code not in _DTYPES:
        raise FileError(f"{label}: tensor {name!r} has the type code {code}, which TOSA does not define.")
    if len(sizes) > _LARGEST_RANK or math.prod(max(size, 1) for size in sizes) >= _LARGEST_SIZE:
        raise FileError(f"{label}: the TOSA model is damaged: tensor {name!r} has an impossible shape.")
    shape = None if tensor.get("is_unranked") else tuple(size if size >= 0 else None for size in sizes)
    return TensorSpec(_DTYPES[code], shape, name, "MXINT8, in steps of 1/64" if code == _MXINT8 else "")


def _check_data(spec: TensorSpec, tensor: Table, label: str) -> None:
    found = len(tensor.get("data", ()))
    if spec.size is None or found < spec.dtype.nbytes(spec.size):
        raise FileError(f"{label}: the TOSA model is damaged: constant {spec.name!r}, {spec}, holds {found} bytes.")


def _mark_unsigned(nodes: Sequence[Table], specs: dict[str, TensorSpec]) -> None:
    """TOSA's integers have no sign of their own: the operator that reads or writes one says that it is unsigned."""
    for node in nodes:
        for side in ("input", "output"):
            if node.get("attribute", {}).get(f"{side}_unsigned"):
                for name in node.get(f"{side}s", ())[:1]:
                    if name in specs and specs[name].dtype.name in ("int8", "int16", "int32"):
                        specs[name] = replace(specs[name], dtype=SCALARS[f"u{specs[name].dtype}"])


def _in_execution_order(nodes: Sequence[Table], variables: Sequence[str], label: str) -> list[int]:
    """The places of the operators that compute something. The format lets a block list them in any order."""
    places = [place for place, node in enumerate(nodes) if _type(node) not in ("CONST", "CONST_SHAPE", "VARIABLE")]
    writer = {name: place for place in places for name in nodes[place].get("outputs", ()) if name not in variables}
    needs = {place: [writer[name] for name in nodes[place].get("inputs", ()) if name in writer] for place in places}
    if all(earlier < place for place, needed in needs.items() for earlier in needed):
        return places
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError:
        raise FileError(f"{label}: the TOSA model is damaged: its operators form a cycle.") from None


def _operator(index: int, node: Table, variables: Sequence[str]) -> Operator:
    kind = _type(node)
    # An MLIR location, such as loc("conv1"("model.tflite":0:0)), names the operator that this one came from.
    origin = re.search(r'[([]"([^"]+)"[()]', node.get("location", {}).get("text", ""))
    inputs, outputs = (tuple(n for n in node.get(side, ()) if n not in variables) for side in ("inputs", "outputs"))
    role = ROLES.get(kind, Role.OTHER)
    name = origin[1] if origin else f"#{index}"
    bias = inputs[2] if "CONV" in kind and len(inputs) > 2 else None
    return Operator(index, kind, name, role, inputs, outputs, lookup_axis=int(role is Role.LOOKUP), bias=bias)
