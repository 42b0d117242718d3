"""Parses a GGUF header. The gguf package's reader trusts its counts, and takes seconds over a tokenizer's strings."""

import json
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np

from tensorkind.errors import InputError
from tensorkind.files.buffers import Buffer
from tensorkind.files.limits import MAX_HEADER_BYTES, MAX_NESTING, check_header_size, checked_shape, subject

# By the code of a metadata value's type. 8 is a string, and 9 an array.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_DEFAULT_ALIGNMENT = 32
# Room for a value for each layer. Longer arrays are a tokenizer's, and are given as their length and a checksum.
_MAX_LISTED = 256
_LEAST_ENTRY_BYTES, _LEAST_TENSOR_BYTES, _LEAST_ARRAY_BYTES = 13, 24, 12


class Placed(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of ggml's
    type_code: int
    offset: int  # from the start of the file


def parse(buffer: Buffer) -> tuple[dict[str, str], list[Placed]]:
    """The metadata, with all but strings as JSON, and where each tensor is."""
    if buffer.data[:4] != b"GGUF":
        raise InputError("it does not begin with 'GGUF', as a GGUF file does")
    cursor = _Cursor(buffer, 4)
    (version,) = cursor.numbers("I")
    if version not in (2, 3):
        found = "it is big-endian" if version and not version & 0xFFFF else f"it has version {version}"
        raise InputError(f"{found}; expected a little-endian GGUF file of version 2 or 3")
    tensor_count, entry_count = cursor.numbers("QQ")
    cursor.expect(tensor_count * _LEAST_TENSOR_BYTES + entry_count * _LEAST_ENTRY_BYTES)
    metadata: dict[str, str] = {}
    for _ in range(entry_count):
        key = cursor.text()
        if key in metadata:
            raise InputError(f"it has the metadata key {key!r:.80} twice")
        value = cursor.value(*cursor.numbers("I"))
        metadata[key] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    alignment = whole_number(metadata, "general.alignment", _DEFAULT_ALIGNMENT)
    if alignment.bit_count() != 1:
        raise InputError(f"its alignment is {alignment}; expected a power of two")
    placed: dict[str, Placed] = {}
    for _ in range(tensor_count):
        name, (rank,) = cursor.text(), cursor.numbers("I")
        if name in placed or rank > 4:
            raise InputError(f"{subject(name)} " + (f"has {rank:,} axes; ggml has 4" if rank > 4 else "is in it twice"))
        *sizes, type_code, offset = cursor.numbers(f"{rank}QIQ")
        if offset % alignment:
            raise InputError(f"{subject(name)} is at offset {offset:,}, which is no multiple of {alignment}")
        placed[name] = Placed(name, checked_shape(sizes[::-1], name), type_code, offset)
    start = cursor.at + -cursor.at % alignment
    return metadata, [tensor._replace(offset=start + tensor.offset) for tensor in placed.values()]


def whole_number(metadata: Any, key: str, default: int) -> int:
    text = metadata.get(key, str(default))
    if not text.isdecimal():
        raise InputError(f"its {key} is {text!r:.40}; expected a whole number")
    return int(text)


class _Cursor:
    def __init__(self, buffer: Buffer, at: int) -> None:
        self._buffer, self._data, self.at = buffer, buffer.data, at
        self._limit = min(len(buffer), MAX_HEADER_BYTES)

    def expect(self, size: int) -> None:
        if self.at + size > self._limit:
            self._buffer.require(self.at + size, "its header")
            check_header_size(self.at + size)

    def take(self, size: int) -> bytes:
        self.expect(size)
        self.at += size
        return bytes(self._data[self.at - size : self.at])

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def text(self) -> str:
        return self.take(*self.numbers("Q")).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> object:
        if kind == _STRING:
            return self.text()
        if kind == _ARRAY:
            return self._array(depth + 1)
        (number,) = self.numbers(_number_layout(kind))
        return float(str(np.float32(number))) if _NUMBERS[kind] == "f" else number  # 1e-05, not 9.99999974e-06

    def _array(self, depth: int) -> object:
        if depth > MAX_NESTING:
            raise RecursionError
        kind, count = self.numbers("IQ")
        least = {_STRING: _LENGTH.size, _ARRAY: _LEAST_ARRAY_BYTES}.get(kind) or struct.calcsize(_number_layout(kind))
        self.expect(count * least)
        if count <= _MAX_LISTED:
            return [self.value(kind, depth) for _ in range(count)]
        start = self.at
        if kind == _STRING:
            self._skip_strings(count)
        elif kind == _ARRAY:
            for _ in range(count):
                self._array(depth + 1)
        else:
            self.at += count * least
        return f"[{count:,} values, CRC-32 {zlib.crc32(self._buffer.view(start, self.at).data):08x}]"

    def _skip_strings(self, count: int) -> None:
        at, data, length, last = self.at, self._data, _LENGTH.unpack_from, self._limit - _LENGTH.size
        for _ in range(count):
            if at > last:
                at += _LENGTH.size
                break
            at += length(data, at)[0] + 8
        self.expect(at - self.at)
        self.at = at


def _number_layout(kind: int) -> str:
    if kind not in _NUMBERS:
        raise InputError(f"its metadata has a value of the unknown type {kind}")
    return _NUMBERS[kind]
