"""`load` and `save`, for every format."""

import gc
import operator
import os
from collections import Counter
from collections.abc import Iterator, KeysView, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from tensorkind.dtypes import DTypeLike, TensorSpec, format_shape
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import Error, FileError, InputError, suggest
from tensorkind.files import notes
from tensorkind.files.buffers import MAP_FROM
from tensorkind.files.formats import table as formats
from tensorkind.files.limits import blaming, checked_shape, subject
from tensorkind.files.locate import locate_tensors
from tensorkind.files.outputs import check_tensor_output
from tensorkind.files.tensors import Contents, Hint, Tensor, Value
from tensorkind.files.text.options import TextOptions


class MissingTensorError(Error, KeyError):
    """A file has no tensor of that name."""

    __str__ = Exception.__str__


class TensorFile(Mapping[str, Value]):
    """A file's tensors by name, each read when it is asked for.

    A tensor without a name, as in most .npy files, has the key "". In a test_data_set folder a spec's description
    is "input" or "output". `untyped` says that the file does not give its own type and shape.
    """

    def __init__(self, path: Path, file_format: formats.Format, contents: Contents, *, mmap: bool) -> None:
        self.path = path
        self.format = file_format
        self.metadata: Mapping[str, str] = MappingProxyType(dict(contents.metadata))
        self.untyped = contents.untyped
        self.parts, self.shards = contents.parts, contents.shards
        self.tensors = {tensor.name: tensor for tensor in contents.tensors}
        if len(self.tensors) < len(contents.tensors):
            repeated, _ = Counter(tensor.name for tensor in contents.tensors).most_common(1)[0]
            raise InputError(f"it has two tensors named {repeated!r:.200}")
        self._mmap = mmap
        watched = () if mmap or contents.in_memory else {path.absolute(), *map(Path.absolute, self.parts)}
        stamps = ((file, file.stat()) for file in watched)
        # Smaller files were read whole, unless a model's parser opened them.
        self._stamps = {str(file): was for file, was in stamps if file_format.model or was.st_size >= MAP_FROM}

    @cached_property
    def specs(self) -> Mapping[str, TensorSpec]:
        self.require_unchanged()
        with blaming(self.path):
            specs = {name: tensor.spec for name, tensor in self.tensors.items()}
        if not self._mmap:
            specs |= {
                name: replace(s, quantization=deepcopy(s.quantization)) for name, s in specs.items() if s.quantization
            }
        return MappingProxyType(specs)

    @property
    def nbytes(self) -> int:
        """On disk, with its shards or other parts."""
        return sum(file.stat().st_size for file in {self.path, *self.parts} if file.is_file())

    def __getitem__(self, name: str) -> Value:
        tensor = self.tensors.get(name)
        if tensor is None:
            raise MissingTensorError(f"{self.path} has no tensor {name!r}.{suggest(str(name), self.tensors)}")
        if self._stamps:
            self.require_unchanged()
        try:
            value = tensor.value()
        except Exception:
            with blaming(self.path):  # entered only now, as it costs more than mapping a small tensor
                raise
        if not self._mmap:
            if not tensor.blocks:  # which were decoded into a new array
                value = value.copy("K") if isinstance(value, np.ndarray) else deepcopy(value)
            if self._stamps:
                self.require_unchanged()
        return value

    def require_unchanged(self) -> None:
        """Raises FileError if a file was rewritten in place. One that was replaced or removed can still be read."""
        for file, was in self._stamps.items():
            try:
                now = os.stat(file)  # noqa: PTH116 - twice for each tensor, and a Path would double the cost
            except FileNotFoundError:
                continue
            if now.st_ino == was.st_ino and (now.st_size != was.st_size or now.st_mtime_ns != was.st_mtime_ns):
                raise FileError(f"{file} has changed since it was loaded; load it again.")

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def keys(self) -> KeysView[str]:
        return self.tensors.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return f"<TensorFile {str(self.path)!r}: {len(self)} tensor{'s' * (len(self) != 1)}>"


def is_tensor_file(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a folder or is named like a file of tensors. A model is not."""
    found = formats.by_suffix(path)
    return (found.reads and not found.model) if found else Path(path).expanduser().is_dir()


def load(
    path: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    shape: Sequence[int] | None = None,
    mmap: bool = False,
    **text: Any,
) -> TensorFile:
    """Opens a tensor file, a folder, a model's weights or an image.

    `dtype` and `shape`, which may hold one -1, describe a raw or text file. Without them raw bytes are uint8, and
    text is int64 or float64 in the shape of its rows. `separator`, `decimal`, `skip_rows`, `columns` and `empty_rows`
    settle how ambiguous text is laid out.

    Arrays are the caller's own. With `mmap` they are read-only views of the file where it allows that, and the file
    must then not be rewritten while they are in use.
    """
    hint = Hint(
        None if dtype is None else find_dtype(dtype),
        None if shape is None else _hinted_shape(shape),
        TextOptions(**text),
    )
    return read(path, hint, mmap=mmap)


def peek(path: str | os.PathLike[str]) -> TensorFile:
    """Maps a file that, if it proves `untyped`, will be loaded again with a type. Doubts about text wait until then."""
    return read(path, Hint(provisional=True))


def read(path: str | os.PathLike[str], hint: Hint, *, mmap: bool = True) -> TensorFile:
    with blaming(path), _collector_paused():
        located = locate_tensors(path)
        file_format = formats.for_reading(located)
        if file_format is not formats.TEXT and hint.text != TextOptions():
            raise InputError("it is not a text file, so the options for text do not apply")
        contents = notes.decode(file_format.read(located, hint))
        return TensorFile(located, file_format, _described(contents, hint), mmap=mmap)


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any] | Any,
    *,
    metadata: Mapping[str, str] | None = None,
    descriptions: Mapping[str, str] | None = None,
) -> None:
    """Writes a mapping of arrays or `Quantized`, a `TensorFile` or one array, in the format that the suffix names.

    A path without a suffix becomes a test_data_set folder, where tensors described as "output" are the outputs.
    """
    with _collector_paused():
        write(path, _contents_of(path, tensors, metadata, descriptions))


def _contents_of(
    path: str | os.PathLike[str],
    tensors: Any,
    metadata: Mapping[str, str] | None,
    descriptions: Mapping[str, str] | None,
) -> Contents:
    with blaming(path, "write"):
        if isinstance(tensors, TensorFile):
            tensors.require_unchanged()
            listed = list(tensors.tensors.values())
            metadata = tensors.metadata if metadata is None else metadata
        else:
            named = tensors if isinstance(tensors, Mapping) else {"": tensors}
            if not all(isinstance(name, str) for name in named):
                raise InputError("tensor names must be text")
            listed = [Tensor.of(name, value) for name, value in named.items()]
        if descriptions:
            listed = [
                replace(tensor, description=descriptions.get(tensor.name, tensor.description)) for tensor in listed
            ]
        metadata = notes.checked_metadata(metadata or {})
        if notes.KEY in metadata:
            raise InputError(f"the metadata key {notes.KEY!r} is reserved")
    return Contents(listed, metadata)


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    file_format = check_tensor_output(path)
    with blaming(path, "write"):
        if file_format.single and len(contents.tensors) != 1:
            raise InputError(
                f"a {file_format.title} file holds one tensor, not {len(contents.tensors)}; "
                "choose one with --only, or use .safetensors or .npz"
            )
        file_format.write(Path(path).expanduser(), contents)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A long header makes many objects and no garbage, and searching them for some takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _hinted_shape(shape: Sequence[int]) -> tuple[int, ...]:
    dims = tuple(map(operator.index, shape))
    if dims.count(-1) > 1 or min(dims, default=0) < -1:
        raise InputError(f"The shape {format_shape(dims)} cannot be used; expected sizes, of which one may be -1.")
    checked_shape([abs(dim) for dim in dims], "")
    return dims


def _described(contents: Contents, hint: Hint) -> Contents:
    """Gives opaque elements the hinted type, and refuses a hint that the file contradicts."""
    if any(tensor.opaque for tensor in contents.tensors):
        tensors = [notes.as_items(t, hint.dtype) if t.opaque and hint.dtype else t for t in contents.tensors]
        return replace(contents, tensors=tensors, untyped=True)
    if contents.untyped or (hint.dtype is None and hint.shape is None):
        return contents
    for tensor in contents.tensors:
        wanted = TensorSpec(tensor.dtype, hint.shape and tuple(None if dim == -1 else dim for dim in hint.shape))
        if hint.dtype not in (None, tensor.dtype) or not wanted.accepts_shape(tensor.shape):
            raise InputError(
                f"it says itself that {subject(tensor.name)} is {tensor.dtype}{format_shape(tensor.shape)}. "
                "A type and a shape only describe raw and text files; `convert --to` changes a type"
            )
    return contents
