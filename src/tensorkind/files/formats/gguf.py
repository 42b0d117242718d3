"""GGUF files, whole or split as llama-gguf-split does it."""

import re
from itertools import pairwise
from pathlib import Path

from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import InputError
from tensorkind.files.buffers import Buffer
from tensorkind.files.gguf.blocks import block_tensor
from tensorkind.files.gguf.header import Placed, parse, whole_number
from tensorkind.files.gguf.package import package
from tensorkind.files.limits import blaming, refuse_lfs_pointer, subject
from tensorkind.files.locate import inside
from tensorkind.files.tensors import Contents, Hint, Tensor


def read(path: Path, hint: Hint) -> Contents:
    """Any part of a split file stands for the whole."""
    named = _read_one(path)
    count = whole_number(named.metadata, "split.count", 0)
    if count < 2:
        return named
    stem = re.fullmatch(rf"(.*)-\d{{5}}-of-{count:05}(\.gguf)", path.name, re.IGNORECASE)
    if not stem:
        raise InputError(f"it is one of {count} parts, so its name should end as in -00001-of-{count:05}.gguf")
    paths, parts = [], []
    for number in range(count):
        paths.append(inside(path.parent, f"{stem[1]}-{number + 1:05}-of-{count:05}{stem[2]}", owner=path))
        with blaming(paths[-1]):
            parts.append(named if paths[-1] == path else _read_one(paths[-1]))
            if (found := whole_number(parts[-1].metadata, "split.no", 0)) != number:
                raise InputError(f"it says that it is part {found + 1}")
    tensors = [tensor for part in parts for tensor in part.tensors]
    if (expected := whole_number(parts[0].metadata, "split.tensors.count", len(tensors))) != len(tensors):
        raise InputError(f"its {count} parts hold {len(tensors):,} tensors, but should hold {expected:,}")
    metadata = {key: value for key, value in parts[0].metadata.items() if not key.startswith("split.")}
    return Contents(tensors, metadata, parts=tuple(paths))


def _read_one(path: Path) -> Contents:
    buffer = Buffer.of_path(path)
    refuse_lfs_pointer(buffer.data)
    metadata, placed = parse(buffer)
    tensors = [_tensor(entry, buffer) for entry in placed]
    extents = sorted((at.offset, t.stored_bytes, t.name) for at, t in zip(placed, tensors, strict=True) if t.size)
    for (offset, size, _), (following, _, name) in pairwise(extents):
        if offset + size > following:
            raise InputError(f"{subject(name)} overlaps another")
    return Contents(tensors, metadata)


def _tensor(entry: Placed, buffer: Buffer) -> Tensor:
    gguf = package()
    if entry.type_code not in gguf.GGML_QUANT_SIZES:
        raise InputError(
            f"{subject(entry.name)} has the type {entry.type_code}, which the installed gguf package does not know"
        )
    kind = gguf.GGMLQuantizationType(entry.type_code)
    if gguf.GGML_QUANT_SIZES[kind][0] > 1:
        return block_tensor(entry.name, kind, entry.shape, buffer, entry.offset)
    return Tensor.at(entry.name, find_dtype(entry.type_code, "gguf"), entry.shape, buffer, entry.offset)
