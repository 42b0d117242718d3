"""Reads and writes flatbuffers that have no generated classes. A table is a dict of the fields that it holds."""

import mmap
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Table = dict[str, Any]
Data = bytes | mmap.mmap

_NUMBER_VECTORS = {"ints": "i", "uints": "I", "longs": "q", "floats": "f", "doubles": "d"}
_DATA_ALIGNMENT = 8


def contents_of(source: Path | bytes) -> Data:
    if isinstance(source, bytes):
        return source
    with source.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if source.stat().st_size else b""


class Schema:
    """Each table lists its fields as NAME:KIND in slot order, with - for one that is not read.

    A kind is a struct letter, text, bytes, a vector of numbers such as ints, a table, [a table or text], or a union. A
    union gives the table for each value of the field NAME_type.
    """

    def __init__(self, tables: Mapping[str, str], unions: Mapping[str, Sequence[str] | Mapping[int, str]]) -> None:
        self.fields = {name: [field.partition(":")[::2] for field in text.split()] for name, text in tables.items()}
        self._unions = unions

    def kind_in(self, table: Table, field: str, kind: str) -> str:
        return self._unions[kind][table.get(f"{field}_type", 0)] if kind in self._unions else kind

    def decode(self, data: Data, root: str) -> Table:
        """Damage shows as an IndexError, a ValueError or a RecursionError. Vectors of bytes are views of `data`."""
        table: Table = _Decoder(self, data).follow(0, root)
        return table

    def encode(self, table: Table, root: str, identifier: bytes) -> bytes:
        import flatbuffers

        builder = flatbuffers.Builder(1 << 16)
        builder.Finish(self._write(builder, table, root), identifier)
        return bytes(builder.Output())

    def _write(self, builder: Any, value: Any, kind: str) -> Any:
        if kind == "text":
            return builder.CreateSharedString(value)
        if kind == "bytes":
            builder.Prep(_DATA_ALIGNMENT, value.size)
            return builder.CreateByteVector(value.tobytes())
        if kind in _NUMBER_VECTORS:
            return builder.CreateNumpyVector(np.array(value, f"<{_NUMBER_VECTORS[kind]}"))
        if isinstance(value, Mapping):
            return self._write_table(builder, dict(value), kind)
        offsets = [self._write(builder, item, kind[1:-1]) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def _write_table(self, builder: Any, table: Table, name: str) -> Any:
        fields = self.fields[name]
        present = [(slot, field, kind) for slot, (field, kind) in enumerate(fields) if field in table]
        stored = [
            table[field] if len(kind) == 1 else self._write(builder, table[field], self.kind_in(table, field, kind))
            for _, field, kind in present
        ]
        builder.StartObject(len(fields))
        for (slot, _, kind), value in zip(present, stored, strict=True):
            method = np.dtype(kind).name.capitalize() if len(kind) == 1 else "UOffsetTRelative"
            getattr(builder, f"Prepend{method}")(value)
            builder.Slot(slot)
        return builder.EndObject()


class _Decoder:
    def __init__(self, schema: Schema, data: Data) -> None:
        self._schema, self._data = schema, data
        # Offsets may point at one object many times, so a small file could otherwise decode to any size.
        self._allowance = 16 * len(data)

    def follow(self, reference: int, kind: str) -> Any:
        position = reference + self._number("I", reference)
        if kind in self._schema.fields:
            return self._table(position, kind)
        count, start = self._number("I", position), position + 4
        end = start + count * (1 if kind in ("text", "bytes") else struct.calcsize(_NUMBER_VECTORS.get(kind, "I")))
        if end > len(self._data):
            raise IndexError("a vector runs past the end of the file")
        if kind == "bytes":
            return np.frombuffer(self._data, np.uint8, count, start)
        self._spend(end - position)
        if kind == "text":
            return self._data[start:end].decode()
        if kind in _NUMBER_VECTORS:
            return struct.unpack_from(f"<{count}{_NUMBER_VECTORS[kind]}", self._data, start)
        return [self.follow(item, kind[1:-1]) for item in range(start, end, 4)]

    def _number(self, letter: str, position: int) -> Any:
        if not 0 <= position <= len(self._data) - struct.calcsize(letter):
            raise IndexError("an offset leads outside the file")
        return struct.unpack_from(f"<{letter}", self._data, position)[0]

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise ValueError("it refers to more data than it holds")

    def _table(self, position: int, name: str) -> Table:
        self._spend(32)
        slots = position - self._number("i", position)
        count = self._number("H", slots) // 2 - 2
        table: Table = {}
        for slot, (field, kind) in enumerate(self._schema.fields[name][: max(count, 0)]):
            if kind and (offset := self._number("H", slots + 4 + 2 * slot)):
                if len(kind) == 1:
                    table[field] = self._number(kind, position + offset)
                else:
                    table[field] = self.follow(position + offset, self._schema.kind_in(table, field, kind))
        return table
