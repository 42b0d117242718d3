"""One ONNX TensorProto. Notes are among its metadata_props."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from google.protobuf.message import DecodeError

from tensorkind.dtypes import ECOSYSTEMS, Kind
from tensorkind.errors import InputError
from tensorkind.files import notes
from tensorkind.files.atomic import atomic_file
from tensorkind.files.buffers import Buffer
from tensorkind.files.formats.onnx_proto import external_range, make_tensor, read_tensor, schema, tensor_dtype
from tensorkind.files.formats.protobuf import merge_around
from tensorkind.files.limits import check_bytes, checked_shape, subject
from tensorkind.files.locate import inside
from tensorkind.files.streaming import write_packed
from tensorkind.files.tensors import Contents, Hint, Tensor

_RAW_DATA = schema.TensorProto.RAW_DATA_FIELD_NUMBER
# Dims, then the type STRING. Each string is a field of its own, and protobuf passes over those far faster.
_STRINGS = re.compile(rb"(?:\x08[\x80-\xff]*[\x00-\x7f])*\x10\x08")
_LARGEST_MESSAGE = 2**31 - 1


def read(path: Path, hint: Hint) -> Contents:
    buffer, proto = Buffer.of_path(path), schema.TensorProto()
    left_on_disk = []
    try:
        if _STRINGS.match(buffer.data):
            proto.ParseFromString(buffer.data[:])
        else:
            left_on_disk = list(merge_around(buffer.data, 0, len(buffer), proto, _RAW_DATA))
    except DecodeError, IndexError:
        raise InputError("it is truncated, damaged or not an ONNX TensorProto") from None
    if not proto.data_type:
        raise InputError("it has no element type, so it is not an ONNX TensorProto")
    name = as_text(proto.name)
    dtype, shape = tensor_dtype(proto, path), checked_shape(list(proto.dims), name)
    if left_on_disk and dtype.kind is not Kind.STRING:
        start, stop = left_on_disk[-1]
        check_bytes(name, dtype, shape, stop - start)
        tensor = Tensor.at(name, dtype, shape, buffer, start)
    else:
        tensor = Tensor.of(name, read_tensor(proto, owner=path, find=partial(inside, path.parent, owner=path)))
    external = proto.data_location == schema.TensorProto.EXTERNAL
    return Contents(
        [replace(tensor, description=as_text(proto.doc_string))],
        {as_text(entry.key): as_text(entry.value) for entry in proto.metadata_props},
        parts=(inside(path.parent, external_range(proto, path)[0], owner=path),) if external else (),
    )


def write(path: Path, contents: Contents) -> None:
    stored = notes.encode(contents, _carry, single=True)
    (tensor,) = stored.tensors
    is_text = tensor.dtype.kind is Kind.STRING
    if is_text:
        proto = make_tensor(tensor.open().array())
    else:
        proto = schema.TensorProto(data_type=tensor.dtype.code("onnx"), dims=tensor.shape)  # type: ignore[arg-type]
    if tensor.name:
        proto.name = tensor.name
    for key, value in stored.metadata.items():
        proto.metadata_props.add(key=key, value=value)
    if not is_text and tensor.nbytes + proto.ByteSize() + 6 > _LARGEST_MESSAGE:
        raise InputError(f"{subject(tensor.name)} is over protobuf's limit of 2 GiB; use .npy or .safetensors")
    with atomic_file(path) as file:
        file.write(proto.SerializeToString())
        if not is_text:
            file.write(_varint(_RAW_DATA << 3 | 2) + _varint(tensor.nbytes))
            write_packed(file, [(tensor, file.tell())])


def as_text(field: str | bytes) -> str:
    """Protobuf hands out a string that is not UTF-8 as bytes."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def _carry(tensor: Tensor) -> Tensor:
    while tensor.dtype.name not in ECOSYSTEMS["onnx"].entries:
        tensor = notes.as_packed(tensor)
    return tensor


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
