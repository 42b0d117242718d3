"""ONNX test_data_set folders: input_0.pb, input_1.pb, output_0.pb and so on."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tensorkind.errors import InputError
from tensorkind.files import notes
from tensorkind.files.atomic import atomic_folder
from tensorkind.files.formats import pb
from tensorkind.files.limits import blaming
from tensorkind.files.tensors import Contents, Hint, Tensor

_ROLES = ("input", "output")
_MEMBER = re.compile(r"(input|output)_(\d+)\.pb")


def read(path: Path, hint: Hint) -> Contents:
    members = _members(path)
    if not members:
        nested = next(iter(sorted(path.glob("test_data_set_*"))), None)
        remedy = f"; did you mean {nested}?" if nested else ""
        raise InputError(f"the folder has no input_0.pb, output_0.pb or safetensors checkpoint{remedy}")
    tensors: list[Tensor] = []
    metadata: dict[str, str] = {}
    parts = list(members)
    for member in members:
        with blaming(member):
            contents = notes.decode(pb.read(member, Hint()))
        tensors += contents.tensors
        metadata |= contents.metadata
        parts += contents.parts
    uses = Counter(tensor.name for tensor in tensors)
    named = [
        replace(
            tensor,
            name=tensor.name if tensor.name and uses[tensor.name] == 1 else member.stem,
            description=member.stem.partition("_")[0],
        )
        for tensor, member in zip(tensors, members, strict=True)
    ]
    return Contents(named, metadata, parts=tuple(parts))


def write(path: Path, contents: Contents) -> None:
    if not contents.tensors:
        raise InputError("a test data set needs at least one tensor")
    stale = [member.name for member in outputs(path)]
    counts: Counter[str] = Counter()
    with atomic_folder(path, replaces=stale) as folder:
        for tensor in contents.tensors:
            is_output = tensor.description == "output" or re.fullmatch(r"output_\d+", tensor.name)
            role = "output" if is_output else "input"
            # The file's name says as much, and the file stays as ONNX's own tools write it.
            plain = replace(tensor, description="") if tensor.description in _ROLES else tensor
            pb.write(folder / f"{role}_{counts[role]}.pb", Contents([plain], {} if counts else contents.metadata))
            counts[role] += 1


def outputs(path: Path) -> list[Path]:
    return _members(path) if path.is_dir() else []


def _members(folder: Path) -> list[Path]:
    found = filter(None, (_MEMBER.fullmatch(entry.name) for entry in folder.iterdir() if entry.is_file()))
    return [folder / match[0] for match in sorted(found, key=lambda match: (match[1], int(match[2])))]
