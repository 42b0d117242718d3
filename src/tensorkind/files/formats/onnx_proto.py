"""ONNX's protobuf classes, and TensorProto to and from arrays."""

import importlib.util
import math
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import DType, Kind, dtype, format_shape
from tensorkind.errors import DTypeError, FileError
from tensorkind.numerics.pack import pack, unpack


def _load_schema() -> ModuleType:
    """The generated module alone: importing the onnx package around it takes half a second.

    The file's name is private. If a release moves it, the package has the same classes.
    """
    package = importlib.util.find_spec("onnx")
    generated = Path(package.origin).with_name("onnx_ml_pb2.py") if package and package.origin else None
    if generated is None or not generated.is_file():
        return importlib.import_module("onnx")
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", generated)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as schema
else:
    schema = _load_schema()

__all__ = ["external_range", "make_tensor", "read_tensor", "schema", "set_external_range", "tensor_dtype"]

# Types that are not listed keep their bits in int32_data.
_TYPED_FIELDS = {
    "float32": ("float_data", "<f4"),
    "complex64": ("float_data", "<f4"),
    "float64": ("double_data", "<f8"),
    "complex128": ("double_data", "<f8"),
    "int64": ("int64_data", "<i8"),
    "uint32": ("uint64_data", "<u4"),
    "uint64": ("uint64_data", "<u8"),
}


def tensor_dtype(tensor: schema.TensorProto, owner: object) -> DType:
    try:
        return dtype(tensor.data_type, "onnx")
    except DTypeError as error:
        raise FileError(f"{owner}: tensor {tensor.name!r}: {error}") from None


def external_range(tensor: schema.TensorProto, owner: object) -> tuple[str, int, int | None]:
    """The file, offset and length that hold a tensor's external data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    offset, length = entries.get("offset", "0"), entries.get("length")
    if "location" not in entries or not all(str(number).isdecimal() for number in (offset, length or "0")):
        raise FileError(f"{owner}: tensor {tensor.name!r} has a damaged external data reference: {entries}.")
    return str(entries["location"]), int(offset), int(length) if length else None


def set_external_range(tensor: schema.TensorProto, location: str, offset: int, length: int | None) -> None:
    tensor.data_location = schema.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        if value is not None:
            tensor.external_data.add(key=key, value=str(value))


def read_tensor(
    tensor: schema.TensorProto, *, owner: object, find: Callable[[str], Path] | None = None
) -> NDArray[Any]:
    """A tensor's values, read-only; mapped if they are external data, whose file `find` gives. Errors name `owner`."""
    element, shape = tensor_dtype(tensor, owner), tuple(tensor.dims)
    subject = f"{owner}: tensor {tensor.name!r}, {element}{format_shape(shape)},"
    count = math.prod(shape)
    if min(shape, default=0) < 0 or len(shape) > 64 or math.prod(dim or 1 for dim in shape) >= 2**56:
        raise FileError(f"{subject} has an impossible shape.")

    def require(found: int, expected: int, unit: str) -> None:
        if found != expected:
            raise FileError(f"{subject} needs {expected} {unit} but holds {found}. The file is truncated or damaged.")

    if element.kind is Kind.STRING:
        require(len(tensor.string_data), count, "strings")
        strings = [text.decode(errors="surrogateescape") for text in tensor.string_data]
        return np.array(strings, dtype=object).reshape(shape)
    size = element.nbytes(count)
    if tensor.data_location == schema.TensorProto.EXTERNAL:
        location, offset, length = external_range(tensor, owner)
        if find is None:
            raise FileError(f"{subject} keeps its data in {location!r}. Open the model by its path, not from bytes.")
        path = find(location)
        require(min(size if length is None else length, max(path.stat().st_size - offset, 0)), size, "bytes")
        data = np.asarray(np.memmap(path, np.uint8, "r", offset, (size,))) if size else np.empty(0, np.uint8)
    elif tensor.HasField("raw_data"):
        data = np.frombuffer(tensor.raw_data, np.uint8)
    else:
        field, storage = _TYPED_FIELDS.get(element.name, ("int32_data", f"<u{element.nbytes()}"))
        data = np.array(getattr(tensor, field), storage if field.endswith(("float_data", "double_data")) else None)
        data = data.astype(storage, copy=False).view(np.uint8)
        if element.bits == 6:  # the only packed type that takes an entry for each value
            require(data.size, count, "values")
            return (data & 0x3F).view(element.numpy).reshape(shape)
    require(data.size, size, "bytes")
    return unpack(data, element, shape)


def make_tensor(array: NDArray[Any], name: str = "") -> schema.TensorProto:
    element = dtype(array.dtype)
    code = element.code("onnx")
    assert isinstance(code, int)
    tensor = schema.TensorProto(name=name, data_type=code, dims=array.shape)
    if element.kind is Kind.STRING:
        texts = array.ravel().tolist()
        tensor.string_data.extend(t if isinstance(t, bytes) else t.encode(errors="surrogateescape") for t in texts)
    else:
        tensor.raw_data = pack(array).tobytes()
    return tensor
