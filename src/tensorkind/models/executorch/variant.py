"""Writes a program of some of a method's steps. Nodes that shared a delegate still do, so their kernels are its own."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

import numpy as np

from tensorkind.dtypes import dtype
from tensorkind.models.executorch.method import IS_INPUT, IS_OUTPUT, Delegate, Method, Step, inner_tensor
from tensorkind.models.executorch.parser import (
    ALIGNMENT,
    INSTRUCTION_KINDS,
    NO_ID,
    VALUE_KINDS,
    Bytes,
    tensor_ids,
    write_program,
    write_xnnpack,
)
from tensorkind.models.flatbuffer import Table

METHOD_NAME = "forward"
# A name, and whether it is the input that stands in for that tensor rather than what a step writes.
Key = tuple[str, bool]


def write_variant(
    method: Method, steps: Sequence[Step], inputs: Sequence[str], outputs: Sequence[str], stored: Mapping[str, Bytes]
) -> bytes:
    """`stored` holds the bytes of the constants."""
    return _Writer(method, steps, inputs, stored).write(outputs)


class _Writer:
    def __init__(
        self, method: Method, steps: Sequence[Step], inputs: Sequence[str], stored: Mapping[str, Bytes]
    ) -> None:
        self._method, self._steps, self._inputs, self._stored = method, steps, dict.fromkeys(inputs), stored
        self._values: list[Table] = []
        self._numbers: dict[Key, int] = {}
        self._constants: list[Bytes] = []
        self._blobs: list[bytes] = []
        self._delegates: list[Table] = []
        self._memory = 0
        self._inner = {
            name: (delegate, inner_tensor(delegate.values[key]))
            for delegate in {step.delegate for step in method.steps if step.delegate}
            for key, name in delegate.names.items()
        }

    def write(self, outputs: Sequence[str]) -> bytes:
        inputs = [self._number((name, True)) for name in self._inputs]
        runs = [(delegate, list(steps)) for delegate, steps in groupby(self._steps, lambda step: step.delegate)]
        readers = defaultdict(set, {name: {-1} for name in outputs})
        for place, (_, steps) in enumerate(runs):
            for name in (name for step in steps for name in step.inputs if name not in self._inputs):
                readers[name].add(place)
        calls, used = list[tuple[str, Table]](), dict[int, int]()
        for place, (delegate, steps) in enumerate(runs):
            if delegate:
                wanted = {name for step in steps for name in step.outputs if readers[name] - {place}}
                calls.append(("DelegateCall", self._delegate_call(delegate, steps, wanted)))
                continue
            for step in steps:
                if step.table:  # only the kernels that are listed have to be there
                    index = used.setdefault(step.table.get("index", 0), len(used))
                    calls.append(("KernelCall", {"index": index, "args": self._arguments(step)}))
                else:
                    self._number((step.outputs[0], False), shares=self._read(step.inputs[0]))
        results = [self._numbers[n, False] if (n, False) in self._numbers else self._read(n) for n in outputs]
        instructions = [{"call_type": INSTRUCTION_KINDS.index(kind), "call": call} for kind, call in calls]
        table = {
            "name": METHOD_NAME,
            "values": self._values,
            "inputs": inputs,
            "outputs": results,
            "chains": [{"inputs": inputs, "outputs": results, "instructions": instructions}],
            "operators": [self._method.table["operators"][index] for index in used],
            "delegates": self._delegates,
            "memory": [0, self._memory + ALIGNMENT],
        }
        return write_program(table, self._constants, self._blobs)

    def _read(self, name: str) -> int:
        return self._number((name, name in self._inputs))

    def _add(self, value: Table) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def _number(self, key: Key, shares: int | None = None) -> int:
        """Each tensor gets memory of its own, since any may be an output. Only a view `shares` another's."""
        if key in self._numbers:
            return self._numbers[key]
        name, method = key[0], self._method
        tensor = method.tensor(method.numbers[name]) if name in method.numbers else self._outside(name)
        if tensor is None:
            return self._numbers.setdefault(key, self._add(method.values[method.numbers[name]]))
        size = dtype(tensor.get("type", 0), "executorch").nbytes(math.prod(tensor.get("sizes", ())))
        has_data = name in self._stored or (name in method.states and "data" in tensor and tensor["data"])
        table = {field: value for field, value in tensor.items() if field not in ("data", "place", "extra")}
        if has_data:
            self._constants.append(self._stored[name] if name in self._stored else method.program.stored(tensor, size))
            table["data"] = len(self._constants)
        if shares is not None:
            table["place"] = self._values[shares]["value"]["place"]
        elif name not in self._stored:
            table["place"] = {"memory": 1, "low": self._memory % 2**32, "high": self._memory >> 32}
            self._memory += size + -size % ALIGNMENT + ALIGNMENT
        return self._numbers.setdefault(key, self._add({"value_type": VALUE_KINDS.index("Tensor"), "value": table}))

    def _outside(self, name: str) -> Table:
        """For a tensor that so far existed only inside a delegate."""
        delegate, tensor = self._inner[name]
        sizes = tensor.get("sizes", ())
        code = self._method.specs[name].dtype.code("executorch")
        order = np.arange(len(sizes), dtype=np.uint8)
        return {"type": code, "sizes": sizes, "order": order, "is_dynamic": int(delegate.is_dynamic)}

    def _arguments(self, step: Step) -> list[int]:
        reads = {number: self._read(name) for number, name in step.reads.items()}
        for number, name in step.writes.items():
            if number in reads:  # it is changed in place
                self._numbers[name, False] = reads[number]
        known = reads | {number: self._number((name, False)) for number, name in step.writes.items()}

        def copied(number: int) -> int:
            if number < 0 or number in known:
                return known.get(number, number)
            value = self._method.values[number]
            if "items" in value["value"]:
                value = value | {"value": {"items": list(map(copied, value["value"]["items"]))}}
            return self._add(value)

        return list(map(copied, step.table["args"]))

    def _delegate_call(self, delegate: Delegate, steps: Sequence[Step], wanted: Collection[str]) -> Table:
        ids: dict[tuple[int, bool], int] = {}
        values, nodes, data = list[Table](), [], [np.empty(0, np.uint8)]
        ends: dict[int, dict[int, Key]] = {IS_INPUT: {}, IS_OUTPUT: {}}

        def with_data(table: Table, content: Bytes) -> Table:
            data.append(content)
            return table | {"data": len(data) - 1}

        def renumbered(old: int, *, is_written: bool) -> int:
            name = delegate.names[old]
            is_fed = name in self._inputs and not is_written
            if (old, is_fed) not in ids:
                value, new = delegate.values[old], ids.setdefault((old, is_fed), len(ids))
                tensor = inner_tensor(value) | {"id": new, "external": NO_ID, "flags": 0}
                if tensor.get("data"):
                    tensor = with_data(tensor, self._stored[name])
                elif name in wanted or not is_written:
                    ends[IS_OUTPUT if is_written else IS_INPUT][new] = name, is_fed
                inner: Table = value["value"] | {"tensor": tensor} if "tensor" in value["value"] else tensor
                if inner.get("scales", {}).get("data"):
                    inner["scales"] = with_data(inner["scales"], delegate.data[inner["scales"]["data"]])
                values.append(value | {"value": inner})
            return ids[old, is_fed]

        for step in steps:
            fields = {
                field: renumbered(old, is_written=prefix == "out")
                for prefix in ("in", "out")
                for field, old in tensor_ids(step.table, prefix).items()
            }
            nodes.append(step.table | {"node": step.table["node"] | fields})
        arguments: list[int] = []
        for flag, keys in ends.items():
            for new, key in keys.items():
                inner_tensor(values[new]).update(flags=flag, external=len(arguments))
                arguments.append(self._number(key))
        graph = {"version": "0", "nodes": nodes, "values": values, "externals": len(arguments)}
        self._blobs.append(
            write_xnnpack(graph | {"inputs": list(ends[IS_INPUT]), "outputs": list(ends[IS_OUTPUT])}, data)
        )
        self._delegates.append(delegate.table | {"blob": {"is_segment": 1, "index": len(self._blobs)}})
        return {"index": len(self._delegates) - 1, "args": arguments}
