"""safetensors: a length, a JSON header, and the tensors' bytes without gaps."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from tensorkind.dtypes import ECOSYSTEMS, SCALARS, Kind
from tensorkind.errors import InputError
from tensorkind.files import notes
from tensorkind.files.atomic import atomic_file
from tensorkind.files.buffers import Buffer
from tensorkind.files.limits import check_bytes, check_header_size, checked_shape, subject
from tensorkind.files.streaming import write_packed
from tensorkind.files.strict_json import parse_json
from tensorkind.files.tensors import Contents, Hint, Tensor

METADATA = "__metadata__"
_SPELLINGS = {name: entry.spelling for name, entry in ECOSYSTEMS["safetensors"].entries.items()}
_TYPES = {spelling: SCALARS[name] for name, spelling in _SPELLINGS.items()}


def read(path: Path, hint: Hint) -> Contents:
    buffer = Buffer.of_path(path)
    if buffer.data[:23] == b"version https://git-lfs":
        raise InputError("it is a Git LFS pointer, not the tensors; run `git lfs pull`")
    if buffer.data[8:9] != b"{":
        raise InputError("it does not begin as a safetensors file does, with a length and a JSON header")
    start = 8 + int.from_bytes(buffer.data[:8], "little")
    check_header_size(start - 8)
    buffer.require(start, "its header")
    header = parse_json(buffer.data[8:start].decode(), "its header")
    metadata = notes.checked_metadata(header.pop(METADATA, None) or {})
    tensors, extents = [], []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(spelling), "shape": dims, "data_offsets": [int(low), int(high)]} if low >= 0:
                if spelling not in _TYPES:
                    raise InputError(f"{subject(name)} has the unknown type {spelling!r:.40}")
            case _:
                raise InputError(f"{subject(name)} lacks a dtype, a shape or two data_offsets")
        shape = checked_shape(dims, name)
        check_bytes(name, _TYPES[spelling], shape, high - low)
        tensors.append(Tensor.at(name, _TYPES[spelling], shape, buffer, start + low))
        extents.append((low, high, name))
    end = 0
    for low, high, name in sorted(extents):
        if low != end:
            raise InputError(f"{subject(name)} {'overlaps another' if low < end else 'follows unclaimed bytes'}")
        end = high
    if start + end != len(buffer):
        raise InputError(f"it has {len(buffer) - start - end:,} bytes more than its header accounts for")
    return Contents(tensors, metadata)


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
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    check_header_size(len(text))
    with atomic_file(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        write_packed(file, [(tensor, 8 + len(text) + offsets[tensor.name][0]) for tensor in stored.tensors])


def _carry(tensor: Tensor) -> Tensor:
    if tensor.dtype.kind is Kind.STRING:
        raise InputError(f"{subject(tensor.name)} holds strings, which safetensors cannot; use .npz, .json or .pb")
    if tensor.name in ("", METADATA):
        tensor = replace(tensor, name="tensor")
    while tensor.dtype.name not in _SPELLINGS or tensor.size * tensor.dtype.bits % 8:
        tensor = notes.as_packed(tensor)
    return tensor
