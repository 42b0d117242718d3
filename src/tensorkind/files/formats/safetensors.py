"""safetensors: a length, a JSON header, and the tensors' bytes without gaps."""

import json
import math
import operator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tensorkind.dtypes import ECOSYSTEMS, SCALARS, DType, Kind
from tensorkind.errors import InputError
from tensorkind.files import notes
from tensorkind.files.atomic import atomic_file
from tensorkind.files.buffers import Buffer
from tensorkind.files.limits import check_bytes, check_header_size, checked_shape, refuse_lfs_pointer, subject
from tensorkind.files.streaming import write_packed
from tensorkind.files.tensors import Contents, Hint, Tensor
from tensorkind.files.text.strict_json import parse_json
from tensorkind.files.values import PackedValues

METADATA = "__metadata__"
# Copying a tiny tensor costs less than asking whether its file has changed, which a mapped file needs at each access.
_TINY_TENSOR_BYTES, _COPIED_FILE_BYTES = 4096, 16 << 20
_SPELLINGS = {name: entry.spelling for name, entry in ECOSYSTEMS["safetensors"].entries.items()}
_TYPES = {spelling: SCALARS[name] for name, spelling in _SPELLINGS.items()}


def read(path: Path, hint: Hint) -> Contents:
    buffer = Buffer.of_path(path)
    refuse_lfs_pointer(buffer.data)
    if buffer.data[8:9] != b"{":
        raise InputError("it does not begin as a safetensors file does, with a length and a JSON header")
    start = 8 + int.from_bytes(buffer.data[:8], "little")
    check_header_size(start - 8)
    buffer.require(start, "its header")
    header = _parse_header(buffer.data[8:start].decode())
    metadata = notes.checked_metadata(header.pop(METADATA, None) or {})
    in_memory = len(buffer) <= min(len(header) * _TINY_TENSOR_BYTES, _COPIED_FILE_BYTES)
    if in_memory:
        buffer = Buffer(bytes(buffer.data))
    tensors, extents = [], []
    layouts: dict[tuple[object, ...], tuple[DType, tuple[int, ...], int]] = {}  # few, however many tensors there are
    for name, entry in header.items():
        try:
            key, (low, high) = (entry["dtype"], *entry["shape"]), entry["data_offsets"]
            dtype, shape, size = layouts.get(key) or layouts.setdefault(key, _layout(name, entry))
            low, high = operator.index(low), operator.index(high)
        except KeyError, TypeError:
            raise InputError(f"{subject(name)} lacks a dtype, a shape or two data_offsets") from None
        if high - low != size:
            check_bytes(name, dtype, shape, high - low)
        tensors.append(Tensor(name, dtype, shape, partial(PackedValues, dtype, shape, buffer, start + low)))
        extents.append((low, high, name))
    end = 0
    for low, high, name in sorted(extents):
        if low != end:
            raise InputError(f"{subject(name)} {'overlaps another' if low < end else 'follows unclaimed bytes'}")
        end = high
    buffer.require(start + end, "its data")
    if start + end != len(buffer):
        raise InputError(f"it has {len(buffer) - start - end:,} bytes more than its header accounts for")
    return Contents(tensors, metadata, in_memory=in_memory)


def write(path: Path, contents: Contents) -> None:
    stored = notes.encode(contents, _carry)
    offsets, end = {}, 0
    # With the widest elements first, every tensor is aligned without padding, which the format forbids.
    for tensor in sorted(stored.tensors, key=lambda tensor: -tensor.dtype.bits):
        offsets[tensor.name] = (end, end := end + tensor.nbytes)
    header: dict[str, object] = {METADATA: dict(stored.metadata)} if stored.metadata else {}
    for tensor in stored.tensors:
        spelling = _SPELLINGS[tensor.dtype.name]
        header[tensor.name] = {"dtype": spelling, "shape": tensor.shape, "data_offsets": offsets[tensor.name]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False, check_circular=False).encode()
    text += b" " * (-len(text) % 8)
    check_header_size(len(text))
    with atomic_file(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        write_packed(file, [(tensor, 8 + len(text) + offsets[tensor.name][0]) for tensor in stored.tensors])


def _parse_header(text: str) -> Any:
    """Looking for repeated keys doubles the time. If the result has a key for every colon, none was repeated."""
    with suppress(ValueError):
        header = json.loads(text)
        if {*map(type, header.values())} == {dict} and text.count(":") == len(header) + sum(map(len, header.values())):
            return header
    return parse_json(text, "its header")


def _layout(name: str, entry: dict[str, Any]) -> tuple[DType, tuple[int, ...], int]:
    if entry["dtype"] not in _TYPES:
        raise InputError(f"{subject(name)} has the unknown type {entry['dtype']!r:.40}")
    dtype, shape = _TYPES[entry["dtype"]], checked_shape(entry["shape"], name)
    return dtype, shape, dtype.nbytes(math.prod(shape))


def _carry(tensor: Tensor) -> Tensor:
    while tensor.dtype.name not in _SPELLINGS or (tensor.dtype.is_packed and tensor.size * tensor.dtype.bits % 8):
        if tensor.dtype.kind is Kind.STRING:
            raise InputError(f"{subject(tensor.name)} holds strings, which safetensors cannot; use .npz, .json or .pb")
        tensor = notes.as_packed(tensor)
    return replace(tensor, name="tensor") if tensor.name in ("", METADATA) else tensor
