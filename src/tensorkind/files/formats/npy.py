"""NumPy's .npy. Notes follow the data, where NumPy and other readers do not look."""

import ast
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from tensorkind.dtypes import SCALARS, DType, Kind
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import InputError
from tensorkind.files import notes
from tensorkind.files.atomic import atomic_file
from tensorkind.files.buffers import Buffer, as_bytes
from tensorkind.files.limits import check_header_size, checked_shape, subject
from tensorkind.files.streaming import write_packed
from tensorkind.files.tensors import Contents, Hint, Tensor
from tensorkind.files.values import ArrayValues, PackedValues, Values, spans
from tensorkind.numerics.arrays import Array

MAGIC = b"\x93NUMPY"
NOTES_MAGIC = b"\x93TENSORKIND"
ALIGNMENT = 64
# NumPy's own limit on the header, plus the bytes before it.
HEADER_ROOM = 10_012
_MAX_STRING_CHARACTERS = 1 << 20
_USUAL_HEADER = re.compile(r"\{'descr': '([^'\\]*)', 'fortran_order': (True|False), 'shape': \(([\dL, ]*)\), \}\s*")
# What numpy.save writes for these types of ml_dtypes, and for no other.
_TELLTALE = {"<f1": "float8_e5m2", "<V2": "bfloat16", "|V2": "bfloat16"}


@dataclass(frozen=True)
class Header:
    dtype: DType
    foreign: np.dtype[Any] | None  # set for strings and big-endian numbers
    opaque: bool
    shape: tuple[int, ...]
    fortran: bool
    size: int

    @property
    def end(self) -> int:
        itemsize = self.dtype.nbytes() if self.foreign is None else self.foreign.itemsize
        return self.size + itemsize * math.prod(self.shape)

    def values(self, buffer: Buffer, start: int) -> Values:
        """Of the file that begins at `start`."""
        if self.foreign is None and not self.fortran:
            return PackedValues(self.dtype, self.shape, buffer, start + self.size)
        stored = self.dtype.numpy if self.foreign is None else self.foreign
        array = buffer.view(start + self.size, start + self.end).view(stored)
        if stored.kind == "U" and array.view(stored.str[0] + "u4").max(initial=0) > 0x10FFFF:
            raise InputError("its strings hold characters that are not Unicode")
        return ArrayValues(self.dtype, array.reshape(self.shape, order="F" if self.fortran else "C"))


def read(path: Path, hint: Hint) -> Contents:
    buffer = Buffer.of_path(path)
    header = parse_header(buffer.data[:HEADER_ROOM], "")
    buffer.require(header.end, "its data")
    if buffer.data[header.end : header.end + len(MAGIC)] == MAGIC:
        raise InputError("it holds several arrays, saved one after another; save them as .npz")
    tensor = Tensor("", header.dtype, header.shape, partial(header.values, buffer, 0), opaque=header.opaque)
    return Contents([tensor], read_trailer(buffer, header.end, len(buffer)))


def write(path: Path, contents: Contents) -> None:
    stored = notes.encode(contents, lambda tensor: replace(carry(tensor), name=""), single=True)
    (tensor,) = stored.tensors
    with atomic_file(path) as file:
        if tensor.dtype.kind is Kind.STRING:
            write_in_order(file, tensor)
        else:
            file.write(_header(_descr(tensor), tensor.shape))
            write_packed(file, [(tensor, file.tell())])
        file.write(trailer(stored.metadata))


def carry(tensor: Tensor) -> Tensor:
    """Narrow integers widen, so that NumPy reads their values. Other types that it lacks become opaque bytes."""
    dtype = tensor.dtype
    if dtype.kind is Kind.STRING or hasattr(np, dtype.scalar.name):
        return tensor
    if dtype.is_integer:
        return notes.as_items(tensor, dtype.storage)
    if dtype.is_vector:
        return carry(notes.as_packed(tensor))
    bits = SCALARS[f"uint{max(dtype.bits, 8)}"]
    if dtype.is_packed:
        return replace(notes.as_items(replace(tensor, opaque=True), bits), opaque=True)
    return replace(tensor.reinterpreted(bits, tensor.shape), opaque=True)


def write_in_order(file: IO[bytes], tensor: Tensor) -> None:
    """Writes the header and the data without seeking."""
    values = tensor.open()
    if tensor.dtype.kind is not Kind.STRING:
        file.write(_header(_descr(tensor), tensor.shape))
        for start, stop in spans(tensor.size):
            file.write(values.packed(start, stop).data)
        return
    stored = _string_dtype(tensor.name, values)
    file.write(_header(repr(stored.str), tensor.shape))
    for start, stop in spans(tensor.size, max((1 << 24) // stored.itemsize, 1)):
        file.write(as_bytes(values.flat(start, stop).astype(stored)).data)


def trailer(metadata: Mapping[str, str]) -> bytes:
    return NOTES_MAGIC + notes.to_text(metadata).encode() if metadata else b""


def read_trailer(buffer: Buffer, start: int, stop: int) -> dict[str, str]:
    if start == stop:
        return {}
    if buffer.data[start : start + len(NOTES_MAGIC)] != NOTES_MAGIC:
        raise InputError(f"it has {stop - start:,} bytes more than its type and shape account for")
    check_header_size(stop - start, "the text after its data")
    return notes.from_text(bytes(buffer.data[start + len(NOTES_MAGIC) : stop]))


def parse_header(data: bytes, name: str) -> Header:
    if not data.startswith(MAGIC) or len(data) < 12 or data[6] not in (1, 2, 3):
        raise InputError(f"{subject(name) if name else 'it'} does not begin as .npy data of version 1, 2 or 3 does")
    start = 10 if data[6] == 1 else 12
    size = start + int.from_bytes(data[8:start], "little")
    if size > len(data):
        raise InputError(f"its header of {size:,} bytes is truncated or over the limit of {HEADER_ROOM:,}")
    return _parse_fields(data[start:size].decode("latin-1"), size)


@lru_cache(maxsize=256)
def _parse_fields(text: str, size: int) -> Header:
    try:
        if usual := _USUAL_HEADER.fullmatch(text):
            descr, fortran, dims = usual[1], usual[2] == "True", [int(dim) for dim in re.findall(r"\d+", usual[3])]
        else:
            with warnings.catch_warnings(action="ignore"):
                fields = ast.literal_eval(text.strip())
            descr, fortran, dims = fields["descr"], bool(fields["fortran_order"]), fields["shape"]
        with warnings.catch_warnings(action="ignore"):
            stored = None if str(descr) in _TELLTALE else np.dtype(descr)
    except SyntaxError, ValueError, TypeError, KeyError, MemoryError, OverflowError:
        raise InputError(f"its header is damaged: {text.strip()!r:.120}") from None
    shape = checked_shape(dims, "")
    if stored is None:
        return Header(SCALARS[_TELLTALE[descr]], None, False, shape, fortran, size)
    if stored.hasobject:
        raise InputError("it holds pickled objects, which can run code and are never loaded; save numbers or strings")
    if stored.kind == "V" and not stored.names and not stored.shape and stored.itemsize in (1, 2, 4, 8):
        return Header(SCALARS[f"uint{8 * stored.itemsize}"], None, True, shape, fortran, size)
    if not 0 < stored.itemsize <= 4 * _MAX_STRING_CHARACTERS:
        raise InputError(f"its elements take {stored.itemsize:,} bytes; expected 1 to {4 * _MAX_STRING_CHARACTERS:,}")
    dtype = find_dtype(stored)
    return Header(dtype, None if stored == dtype.numpy else stored, False, shape, fortran, size)


def _descr(tensor: Tensor) -> str:
    if tensor.opaque:
        # The telltale spelling is kept for bfloat16, the only opaque type of two bytes.
        return f"'|V{tensor.dtype.nbytes()}'"
    native = tensor.dtype.numpy
    return repr(native.descr if native.names else native.str)


def _header(descr: str, shape: tuple[int, ...]) -> bytes:
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (-(len(text) + 11) % ALIGNMENT) + "\n"
    return MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text.encode()


def _string_dtype(name: str, values: Values) -> np.dtype[Any]:
    longest, kinds = 1, set()
    for start, stop in spans(values.size):
        items: Array = values.flat(start, stop)
        texts = items.tolist()
        longest = max(longest, *map(len, texts))
        kinds |= {issubclass(kind, bytes) for kind in set(map(type, texts))}
        nul: Any = b"\0" if True in kinds else "\0"
        if len(kinds) > 1 or (nul in nul[:0].join(texts) and any(text.endswith(nul) for text in texts)):
            raise InputError(
                f"{subject(name)} has strings that end in NUL or mix text with bytes, which NumPy cannot hold; use .pb"
            )
    if longest > _MAX_STRING_CHARACTERS:
        raise InputError(f"{subject(name)} has a string of {longest:,} characters, too long for NumPy; use .pb")
    return np.dtype(f"S{longest}" if True in kinds else f"<U{longest}")
