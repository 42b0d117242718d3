"""NumPy's .npz: a zip archive of .npy files. Notes follow the data of the last one."""

import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from tensorkind.dtypes import Kind
from tensorkind.errors import InputError
from tensorkind.files import notes
from tensorkind.files.atomic import atomic_file
from tensorkind.files.buffers import Buffer, Spool
from tensorkind.files.formats import npy
from tensorkind.files.limits import blaming, check_header_size, subject
from tensorkind.files.tensors import Contents, Hint, Tensor
from tensorkind.files.values import Values, spans

_CHUNK = 1 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP64_FIELD_BYTES = 20
_ALIGNMENT_FIELD = 0xD935
_BEST_DEFLATE_RATIO = 1032
# A name that would leave the folder, or break, when the archive is unpacked.
_UNSAFE_NAME = re.compile(r"^/|^[A-Za-z]:|(^|/)\.\.(/|$)|[\\\x00-\x1f\ud800-\udfff]|^.{1000}")


def read(path: Path, hint: Hint) -> Contents:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.filename.endswith("/")]
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise InputError(f"it is truncated or not a zip archive ({error})") from None
    buffer = Buffer.of_path(path)
    tensors, metadata = [], {}
    for member in members:
        name = member.filename.removesuffix(".npy")
        start = _data_offset(buffer, member)
        header = npy.parse_header(next(_chunks(buffer, member, start, npy.HEADER_ROOM), b""), name)
        if header.end > member.file_size:
            raise InputError(f"{subject(name)} needs {header.end:,} bytes, but has only {member.file_size:,}")
        if header.end < member.file_size:
            check_header_size(member.file_size - header.end, f"the text after {subject(name)}")
            data, offset = _unzipped(buffer, member, start, verify=False)
            metadata = npy.read_trailer(data, offset + header.end, offset + member.file_size)
        opener = partial(_open, path, buffer, member, start, header)
        tensors.append(Tensor(name, header.dtype, header.shape, opener, opaque=header.opaque))
    return Contents(tensors, metadata)


def write(path: Path, contents: Contents) -> None:
    stored = notes.encode(contents, _carry)
    if stored.metadata and not stored.tensors:
        raise InputError("an .npz file without tensors has no room for metadata; use .safetensors")
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for tensor in stored.tensors:
            member = zipfile.ZipInfo(f"{tensor.name}.npy")
            member.external_attr = 0o644 << 16
            large = tensor.dtype.kind is Kind.STRING or tensor.nbytes > 1 << 30
            # Padding puts the data on a boundary, so that it can be mapped in place.
            used = file.tell() + _LOCAL_HEADER.size + len(member.filename.encode()) + large * _ZIP64_FIELD_BYTES + 6
            padding = -used % npy.ALIGNMENT
            member.extra = struct.pack("<3H", _ALIGNMENT_FIELD, 2 + padding, npy.ALIGNMENT) + bytes(padding)
            with archive.open(member, "w", force_zip64=large) as stream:
                npy.write_in_order(stream, tensor)
                if tensor is stored.tensors[-1]:
                    stream.write(npy.trailer(stored.metadata))
            member.extra = b""


def _carry(tensor: Tensor) -> Tensor:
    if not tensor.name or _UNSAFE_NAME.search(tensor.name):
        tensor = replace(tensor, name=re.sub(r"[^A-Za-z0-9]+", "_", tensor.name[:100]) or "arr_0")
    return npy.carry(tensor)


def _data_offset(buffer: Buffer, member: zipfile.ZipInfo) -> int:
    what = f"its member {member.filename!r:.200}"
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{what} is encrypted, or compressed in a way that NumPy does not write")
    ratio = _BEST_DEFLATE_RATIO if member.compress_type else 1
    if member.header_offset < 0 or member.file_size > ratio * member.compress_size:
        raise InputError(f"{what} claims {member.file_size:,} bytes, more than the archive can hold")
    buffer.require(member.header_offset + _LOCAL_HEADER.size, what)
    signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(buffer.data, member.header_offset)
    if signature != b"PK\3\4":
        raise InputError(f"{what} is not where the archive's directory says")
    start: int = member.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
    buffer.require(start + member.compress_size, what)
    return start


def _chunks(buffer: Buffer, member: zipfile.ZipInfo, start: int, size: int) -> Iterator[bytes]:
    """The member's bytes, at most `size` at a time."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS) if member.compress_type else None
    for low, high in spans(member.compress_size, 2 * size if inflater else size):
        data = buffer.view(start + low, start + high).tobytes()
        if inflater is None:
            yield data
            continue
        try:
            while chunk := inflater.decompress(data, size):
                yield chunk
                data = inflater.unconsumed_tail
        except zlib.error as error:
            raise InputError(f"its member {member.filename!r:.200} is damaged ({error})") from None


def _unzipped(buffer: Buffer, member: zipfile.ZipInfo, start: int, *, verify: bool = True) -> tuple[Buffer, int]:
    """A buffer with the member's bytes, and where they start."""
    checksum, size = 0, 0
    if member.compress_type:
        spool = Spool()
        for chunk in _chunks(buffer, member, start, _CHUNK):
            checksum, size = zlib.crc32(chunk, checksum), size + len(chunk)
            if size > member.file_size:
                break
            spool.write(chunk)
        buffer, start = spool.finish(), 0
    elif verify:
        for low, size in spans(member.file_size, _CHUNK):
            checksum = zlib.crc32(buffer.view(start + low, start + size).data, checksum)
    else:
        return buffer, start
    if (checksum, size) != (member.CRC, member.file_size):
        raise InputError(f"its member {member.filename!r:.200} is damaged: the checksum is wrong")
    return buffer, start


def _open(path: Path, buffer: Buffer, member: zipfile.ZipInfo, start: int, header: npy.Header) -> Values:
    with blaming(path):
        return header.values(*_unzipped(buffer, member, start))
