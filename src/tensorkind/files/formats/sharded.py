"""Sharded checkpoints: an index that maps each tensor to a shard beside it. Only safetensors are written."""

import glob
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorkind.errors import FileError, InputError
from tensorkind.files import notes
from tensorkind.files.atomic import atomic_file, atomic_folder
from tensorkind.files.formats import safetensors
from tensorkind.files.formats import table as formats
from tensorkind.files.limits import blaming, check_header_size, subject
from tensorkind.files.locate import inside
from tensorkind.files.tensors import Contents, Hint, Tensor
from tensorkind.files.text.strict_json import parse_json

INDEX_SUFFIX = ".safetensors.index.json"
SHARD_BYTES = 5_000_000_000


def read(path: Path, hint: Hint) -> Contents:
    is_torch = formats.for_reading(path) is formats.TORCH_SHARDED
    index = _find_index(path)
    weight_map = _read_index(index)[0] if index else {}
    if index:
        shards = {name: inside(index.parent, name, owner=index) for name in sorted(set(weight_map.values()))}
    else:
        files = sorted(path.glob("pytorch_model*.bin" if is_torch else "*.safetensors"))
        shards = {file.name: inside(path, file.name, owner=path) for file in files}
    tensors: list[Tensor] = []
    metadata: dict[str, str] = {}
    stored_names: set[str] = set()
    held = {}
    for shard in shards.values():
        with blaming(shard):
            stored = (formats.TORCH.read if is_torch else safetensors.read)(shard, hint)
            contents = notes.decode(stored)
        stored_names.update(tensor.name for tensor in stored.tensors)
        held[shard] = [tensor.name for tensor in contents.tensors]
        tensors += contents.tensors
        metadata |= contents.metadata
    for name, home in weight_map.items():
        if name not in stored_names:
            raise InputError(f"its index puts {subject(name)} in {home!r}, which does not hold it")
    return Contents(tensors, metadata, parts=(*filter(None, [index]), *held), shards=held)


def write(path: Path, contents: Contents) -> None:
    groups: list[list[Tensor]] = [[]]
    filled = 0
    for tensor in contents.tensors:
        if groups[-1] and filled + tensor.nbytes > SHARD_BYTES:
            groups, filled = [*groups, []], 0
        groups[-1].append(tensor)
        filled += tensor.nbytes
    with new_checkpoint(path, len(groups)) as shards:
        for shard, group in zip(shards, groups, strict=True):
            safetensors.write(shard, Contents(group, contents.metadata))


def outputs(path: Path) -> list[Path]:
    index, _ = output_files(path, 0)
    stem = glob.escape(index.name[: -len(INDEX_SUFFIX)])
    return [index, *index.parent.glob(f"{stem}-?????-of-?????.safetensors")]


def output_files(path: Path, count: int) -> tuple[Path, list[Path]]:
    """The index and the shards of a checkpoint that is written to `path`, which is its index or its folder."""
    index = path if path.name.lower().endswith(INDEX_SUFFIX) else path / f"model{INDEX_SUFFIX}"
    stem = index.name[: -len(INDEX_SUFFIX)]
    return index, [index.with_name(f"{stem}-{n:05}-of-{count:05}.safetensors") for n in range(1, count + 1)]


@contextmanager
def new_checkpoint(path: Path, count: int, *, source: Path | None = None) -> Iterator[list[Path]]:
    """Paths to write the shards to. They and their index appear together when the block ends without an error.

    The index takes over the metadata of the `source` checkpoint's.
    """
    source_index = source and _find_index(source)
    inherited = _read_index(source_index)[1] if source_index else {}
    index, shards = output_files(path, count)
    # Shards of an earlier checkpoint of this name go with its index.
    stale = [glob.escape(file.name) for file in outputs(path)] if index.exists() else []
    with atomic_folder(index.parent, replaces=stale) as folder:
        staged = [folder / shard.name for shard in shards]
        yield staged
        weight_map: dict[str, str] = {}
        total = 0
        for shard in staged:
            for tensor in safetensors.read(shard, Hint()).tensors:
                if weight_map.setdefault(tensor.name, shard.name) != shard.name:
                    raise FileError(f"Cannot write {path}: two shards would hold {subject(tensor.name)}.")
                total += tensor.nbytes
        with atomic_file(folder / index.name) as file:
            file.write(
                json.dumps({"metadata": inherited | {"total_size": total}, "weight_map": weight_map}, indent=2).encode()
            )


def _find_index(path: Path) -> Path | None:
    indexes = sorted(path.glob(f"*{formats.for_reading(path).suffixes[0]}")) if path.is_dir() else [path]
    if len(indexes) > 1:
        raise InputError(f"the folder has several checkpoints; name one, such as {indexes[0]}")
    return next(iter(indexes), None)


def _read_index(index: Path) -> tuple[dict[str, str], dict[str, object]]:
    """The weight map and the metadata."""
    check_header_size(index.stat().st_size, "its index")
    match parse_json(index.read_text(encoding="utf-8-sig"), "its index"):
        case {"weight_map": dict(found), **rest} if all(isinstance(shard, str) for shard in found.values()):
            metadata = rest.get("metadata")
            return found, metadata if isinstance(metadata, dict) else {}
    raise InputError('its index has no "weight_map" from tensor names to file names')
