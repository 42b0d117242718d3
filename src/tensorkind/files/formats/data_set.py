"""ONNX test_data_set folders: input_0.pb, input_1.pb, output_0.pb and so on."""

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
    counts: Counter[str] = Counter()
    members = {}
    for tensor in contents.tensors:
        role = "output" if tensor.description == "output" or re.fullmatch(r"output_\d+", tensor.name) else "input"
        # The file's name says as much, and the file stays as ONNX's own tools write it.
        members[f"{role}_{counts[role]}.pb"] = (
            replace(tensor, description="") if tensor.description in _ROLES else tensor
        )
        counts[role] += 1
    if others := [member.name for member in outputs(path) if member.name not in members]:
        raise InputError(
            f"it holds {others[0]}, which the new tensors would not replace. Choose another folder, or remove it"
        )
    with atomic_folder(path) as folder:
        for position, (name, tensor) in enumerate(members.items()):
            pb.write(folder / name, Contents([tensor], {} if position else contents.metadata))


def outputs(path: Path) -> list[Path]:
    return _members(path) if path.is_dir() else []


def _members(folder: Path) -> list[Path]:
    found = filter(None, (_MEMBER.fullmatch(entry.name) for entry in folder.iterdir() if entry.is_file()))
    return [folder / match[0] for match in sorted(found, key=lambda match: (match[1], int(match[2])))]
