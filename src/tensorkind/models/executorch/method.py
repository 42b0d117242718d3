"""One method of a program as steps between named tensors. The file has numbered values, whose memory is reused."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensorkind.dtypes import SCALARS, Quantization, TensorSpec, dtype
from tensorkind.models.executorch.parser import (
    INSTRUCTION_KINDS,
    VALUE_KINDS,
    XNN_NODES,
    XNN_SCALES,
    XNNPACK,
    Bytes,
    Program,
    tensor_ids,
)
from tensorkind.models.flatbuffer import Table
from tensorkind.numerics.pack import unpack

IS_INPUT, IS_OUTPUT = 1, 2  # the flags of an XNNPACK value
_XNN_TYPES = {1: "float32", 2: "float16", 3: "int8", 4: "uint8", 5: "int32", 6: "int8", 7: "int32", 8: "uint4"} | {
    10: "uint4",
    12: "int32",
    14: "bfloat16",
}  # the others are scaled or packed at run time
_UINT4_ZERO = 8


@dataclass(frozen=True, eq=False)
class Delegate:
    """One call of an XNNPACK graph."""

    number: int
    table: Table
    values: Mapping[int, Table]  # by id, as are the names
    names: Mapping[int, str]
    data: Sequence[Bytes]
    is_dynamic: bool


@dataclass(frozen=True)
class Step:
    """A kernel's call, a node of a delegate, or a view, for which nothing runs."""

    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    table: Table = field(default_factory=dict)  # the call or the node
    delegate: Delegate | None = None
    reads: Mapping[int, str] = field(default_factory=dict)  # a call's values, by number
    writes: Mapping[int, str] = field(default_factory=dict)


def inner_tensor(value: Table) -> Table:
    """Of an XNNPACK value, quantised or not."""
    table: Table = value["value"].get("tensor", value["value"])
    return table


class Method:
    def __init__(self, program: Program, table: Table) -> None:
        self.program, self.table = program, table
        self.values: Sequence[Table] = table["values"]
        self.steps: list[Step] = []
        self.specs: dict[str, TensorSpec] = {}
        self.numbers: dict[str, int] = {}  # of the tensors and scalars that exist outside delegates
        self.stored: dict[str, Bytes] = {}
        self.states: set[str] = set()
        self.is_plain = True  # it has no branches, and no delegate that cannot be read
        self._names: dict[int, str] = {}
        self._written_at: dict[tuple[int, ...], str] = {}
        self._counts: Counter[str] = Counter()
        self._public = self._public_names("outputs", "output") | self._public_names("inputs", "input")
        self._taken = set(self._public.values())
        self.inputs = [self._define(number, "input") for number in table.get("inputs", ()) if self.tensor(number)]
        for instruction in (each for chain in table["chains"] for each in chain.get("instructions", ())):
            kind, call = INSTRUCTION_KINDS[instruction["call_type"]], instruction["call"]
            if kind == "KernelCall":
                self._add_kernel(call)
            elif kind == "DelegateCall":
                self._add_delegate(call, table["delegates"][call.get("index", 0)])
            elif kind == "MoveCall":
                self._add_opaque("move", [call.get("source", 0), call.get("target", 0)])
            self.is_plain &= kind != "JumpFalseCall"
        self.outputs = {place: self._read(n) for place, n in enumerate(table.get("outputs", ())) if self.tensor(n)}

    def tensor(self, number: int) -> Table | None:
        value = self.values[number]
        return value["value"] if VALUE_KINDS[value["value_type"]] == "Tensor" else None

    def item(self, number: int) -> Any:
        """A scalar argument; None for any other."""
        value = self.values[number]
        return value["value"].get("item", 0) if VALUE_KINDS[value["value_type"]] in ("Int", "Bool", "Double") else None

    def _within(self, numbers: Sequence[int]) -> list[int]:
        """With lists opened."""
        return [n for number in numbers for n in self.values[number]["value"].get("items", [number]) if n >= 0]

    def _public_names(self, side: str, stem: str) -> dict[int, str]:
        numbers, tree = self.table.get(side, ()), self.table.get("trees", {}).get(side)
        keys = list(_leaf_keys(json.loads(tree)[1], "")) if tree else []
        keys = keys if len(keys) == len(numbers) else [""] * len(numbers)
        uses = Counter(keys)
        names = (key if key and uses[key] == 1 else f"{stem}_{place}" for place, key in enumerate(keys))
        return dict(zip(numbers, names, strict=True))

    def _fresh(self, stem: str) -> str:
        while (name := f"{stem}_{self._counts[stem]}") in self._taken:
            self._counts[stem] += 1
        self._taken.add(name)
        return name

    def _define(self, number: int, stem: str) -> str:
        name = self._public.pop(number, None)
        name = self._names[number] = name if name and name not in self.numbers else self._fresh(stem)
        self.numbers[name] = number
        if tensor := self.tensor(number):
            sizes = tuple(tensor.get("sizes", ()))
            if min(sizes, default=0) < 0:
                raise ValueError("a size is negative")
            shape = tuple(None if tensor.get("is_dynamic") and size > 1 else size for size in sizes)
            self.specs[name] = TensorSpec(dtype(tensor.get("type", 0), "executorch"), shape, name)
            if "place" in tensor:
                self._written_at[_address(tensor)] = name
        return name

    def _read(self, number: int) -> str:
        """A tensor that nothing has written is a constant, a view of whatever shares its memory, or else state."""
        if number in self._names:
            return self._names[number]
        tensor = self.tensor(number) or {}
        if "place" in tensor and (base := self._written_at.get(_address(tensor))):
            self.steps.append(Step("reshape", (base,), (self._define(number, "reshape"),)))
            return self._names[number]
        name = self._define(number, "state" if "place" in tensor else "weights")
        if "place" in tensor:
            self.states.add(name)
        elif math.prod(sizes := tensor.get("sizes", ())):
            self.stored[name] = self.program.stored(tensor, self.specs[name].dtype.nbytes(math.prod(sizes)))
        return name

    def _add_kernel(self, call: Table) -> None:
        operator = self.table["operators"][call.get("index", 0)]
        kind = operator["name"].rpartition("::")[2].removesuffix("_copy")
        *given, returned = call["args"]
        results = self._within([returned])
        # The last argument is what it returns. That is also among the others, unless it is new or changed in place.
        operands = [n for n in self._within(given) if n not in results or n in self._names or kind.endswith("_")]
        reads = {number: self._read(number) for number in operands if self.tensor(number) or number in self._names}
        writes = {n: self._define(n, kind.strip("_")) for n in results if self.tensor(n) or self.item(n) is not None}
        self.steps.append(Step(kind, tuple(reads.values()), tuple(writes.values()), call, None, reads, writes))

    def _add_opaque(self, kind: str, numbers: Sequence[int]) -> None:
        """Its results come last, but nothing says where they start."""
        self.is_plain = False
        tensors = [number for number in numbers if self.tensor(number)]
        is_read = {n: n in self._names or "data" in self.values[n]["value"] for n in tensors[:-1]}
        reads = tuple(self._read(number) for number in tensors if is_read.get(number))
        self.steps.append(Step(kind, reads, tuple(self._define(n, kind) for n in tensors if not is_read.get(n))))

    def _add_delegate(self, call: Table, table: Table) -> None:
        try:
            graph, data = self.program.xnnpack_graph(table) if table["backend"] == XNNPACK else ({}, [])
        except IndexError:  # a node from a later release
            graph = {}
        if not graph:
            self._add_opaque(table["backend"], call["args"])
            return
        values = {inner_tensor(value).get("id", 0): value for value in graph["values"]}
        tensors = {key: inner_tensor(value) for key, value in values.items()}
        outer = {key: call["args"][each.get("external", 0)] for key, each in tensors.items() if each.get("flags")}
        names = {key: self._read(number) for key, number in outer.items() if tensors[key]["flags"] & IS_INPUT}
        is_dynamic = any(self.values[number]["value"].get("is_dynamic") for number in outer.values())
        delegate = Delegate(call.get("index", 0), table, values, names, data, is_dynamic)
        for node in graph.get("nodes", ()):
            kind = XNN_NODES[node["node_type"]][0]
            reads, writes = (list(tensor_ids(node, prefix).values()) for prefix in ("in", "out"))
            for key in (key for key in reads if key not in names):
                names[key] = self._fresh("weights")
                self.stored[names[key]] = data[tensors[key]["data"]]
            names |= {key: self._define(outer[key], kind) if key in outer else self._fresh(kind) for key in writes}
            inputs, outputs = (tuple(names[key] for key in keys) for keys in (reads, writes))
            self.steps.append(Step(kind, inputs, outputs, node, delegate))
        for key, name in names.items():
            if spec := _xnnpack_spec(values[key], name, delegate):
                known = self.specs.get(name, spec)
                self.specs[name] = replace(known, quantization=known.quantization or spec.quantization)


def _address(tensor: Table) -> tuple[int, ...]:
    place = tensor["place"]
    size = math.prod(tensor.get("sizes", ()))
    return *(place.get(part, 0) for part in ("memory", "low", "high")), tensor.get("type", 0), size


def _leaf_keys(tree: Table, key: str) -> Iterator[str]:
    """For each leaf of a serialised pytree, the key of the dictionary that holds it; empty if none does."""
    if tree["type"] is None:
        yield key
        return
    children, context = tree["children_spec"], tree["context"]
    keys = json.loads(context) if isinstance(context, str) and context.startswith("[") else None
    is_keyed = keys and len(keys) == len(children) and all(isinstance(each, str) for each in keys)
    for place, child in enumerate(children):
        yield from _leaf_keys(child, keys[place] if keys and is_keyed else key and f"{key}.{place}")


def _xnnpack_spec(value: Table, name: str, delegate: Delegate) -> TensorSpec | None:
    tensor, scales = inner_tensor(value), value["value"].get("scales", {})
    if tensor.get("type") not in _XNN_TYPES:
        return None
    element, sizes = SCALARS[_XNN_TYPES[tensor["type"]]], tuple(tensor.get("sizes", ()))
    is_free = delegate.is_dynamic and not tensor.get("data")
    spec = TensorSpec(element, tuple(None if is_free and size != 1 else size for size in sizes), name)
    kind = XNN_SCALES[value["value"].get("scales_type", 0)]
    if kind == "PerTensor":
        return replace(spec, quantization=Quantization(scales.get("scale", 0.0), scales.get("zero_point", 0)))
    if kind not in ("PerChannel", "PerGroup"):
        return spec
    factors = np.array(scales.get("scales", ()), np.float32)
    if scales.get("data"):
        stored = SCALARS["bfloat16" if kind == "PerGroup" else "float32"]
        data = delegate.data[scales["data"]][: stored.nbytes(scales["count"])]
        factors = unpack(data, stored, (scales["count"],)).astype(np.float32)
    zero = _UINT4_ZERO * (element.bits == 4)
    if kind == "PerGroup":
        return replace(spec, quantization=Quantization(factors.reshape(sizes[0], -1), zero, 1, scales["block"]))
    return replace(
        spec, quantization=Quantization(factors.reshape(sizes[scales.get("axis", 0)]), zero, scales.get("axis", 0))
    )
