"""Reads and writes a protobuf message without copying its large fields."""

import mmap
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.message import DecodeError

_SMALLEST_WEIGHT_LEFT_ON_DISK = 1 << 16
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def merge_around(data: mmap.mmap, start: int, end: int, message: Any, number: int) -> Iterator[tuple[int, int]]:
    """Merges a message's fields into it, but yields the span of each large field of the given number instead."""
    merged_up_to = position = start
    while position < end:
        field_start = position
        key, position = _varint(data, position)
        if key & 7 == _VARINT:
            _, position = _varint(data, position)
        elif key & 7 == _LENGTH_DELIMITED:
            length, body = _varint(data, position)
            position = body + length
            if key >> 3 == number and length >= _SMALLEST_WEIGHT_LEFT_ON_DISK and position <= end:
                message.MergeFromString(data[merged_up_to:field_start])
                merged_up_to = position
                yield body, position
        elif key & 7 in _FIXED_SIZES and key >> 3:
            position += _FIXED_SIZES[key & 7]
        else:
            raise DecodeError
        if position > end or key < 8:
            raise DecodeError
    message.MergeFromString(data[merged_up_to:end])


def field_of(number: int, parts: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
    """A field that holds these bytes. Joined to a message, it is merged into that."""
    head = bytearray()
    for value in (number << 3 | _LENGTH_DELIMITED, sum(map(len, parts))):
        while value >= 0x80:
            head.append(value & 0x7F | 0x80)
            value >>= 7
        head.append(value)
    return [bytes(head), *parts]


def _varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise DecodeError
