"""What tensorkind adds to a file so that nothing is lost: one metadata entry, and tensors of scales.

A format holds named tensors of some types, and text metadata. Everything else is recorded here, the same way for all.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkind.dtypes import SCALARS, DType, Kind, format_shape
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import InputError
from tensorkind.files.limits import check_bytes, checked_shape, subject
from tensorkind.files.tensors import Contents, Scaling, Tensor
from tensorkind.files.values import Elementwise
from tensorkind.numerics.arrays import part_type

KEY = "tensorkind"
VERSION = 1
# How many scales a file of one tensor keeps in its notes, having no room for a second tensor.
MAX_INLINE_SCALES = 1 << 16

Record = dict[str, Any]


def encode(contents: Contents, carry: Callable[[Tensor], Tensor], *, single: bool = False) -> Contents:
    """Plain tensors and metadata. `carry` gives a tensor a name and a type that the format holds."""
    records: dict[str, Record] = {}
    stored: list[Tensor] = []
    taken = {tensor.name for tensor in contents.tensors}

    def add(tensor: Tensor) -> str:
        carried = carry(tensor)
        if carried is tensor and not (tensor.description or tensor.scaling):
            stored.append(tensor)
            return tensor.name
        record: Record = {}
        if carried.name != tensor.name:
            carried = carried if single else replace(carried, name=unused(carried.name, taken))
            record["name"] = tensor.name
        stored.append(carried)
        if tensor.description:
            record["description"] = tensor.description
        if tensor.scaling:
            record["quantization"] = parameters(tensor, tensor.scaling)
        if record or carried.dtype != tensor.dtype:
            records[carried.name] = {"dtype": tensor.dtype.name, "shape": list(tensor.shape), **record}
        return carried.name

    def parameters(tensor: Tensor, scaling: Scaling) -> Record:
        scaling.check(tensor.name, tensor.shape)
        record: Record = {key: getattr(scaling, key) for key in ("axis", "block", "scheme", "global_scale")}
        for key, part in (("scale", scaling.scale), ("zero_point", scaling.zero_point)):
            if part.shape and not single:
                record[key] = add(replace(part, name=unused(f"{tensor.name}_{key}".lstrip("_"), taken)))
            elif part.size > MAX_INLINE_SCALES:
                raise InputError(
                    f"{subject(tensor.name)} has {part.size:,} scales, and a file of one tensor holds at most "
                    f"{MAX_INLINE_SCALES:,}; use .safetensors or .npz"
                )
            else:
                data = part.open().array().astype(np.float64 if part.dtype.is_float else np.int64)
                record[key] = {"dtype": part.dtype.name, "shape": list(part.shape), "data": data.ravel().tolist()}
        return {key: value for key, value in record.items() if value is not None}

    for tensor in contents.tensors:
        add(tensor)
    return Contents(stored, {**contents.metadata, **entry(records)} if records else contents.metadata)


def entry(records: Mapping[str, Record]) -> dict[str, str]:
    return {KEY: json.dumps({"version": VERSION, "tensors": records}, separators=(",", ":"))}


def records(metadata: Mapping[str, str]) -> dict[str, Record]:
    if KEY not in metadata:
        return {}
    try:
        document = json.loads(metadata[KEY])
    except ValueError:
        raise _damaged() from None
    check_version(_field(document, "version", int))
    found: dict[str, Record] = _field(document, "tensors", dict)
    return found


def to_text(metadata: Mapping[str, str]) -> str:
    """Metadata and notes as one line of JSON, for a format that has no place of its own for metadata."""
    own = {key: value for key, value in metadata.items() if key != KEY}
    parts = {"version": VERSION, "tensors": records(metadata), "metadata": own}
    return json.dumps({key: part for key, part in parts.items() if part})


def from_text(text: str | bytes) -> dict[str, str]:
    try:
        document = json.loads(text)
    except ValueError:
        raise _damaged() from None
    check_version(_field(document, "version", int))
    return checked_metadata(_field(document, "metadata", dict, {})) | entry(_field(document, "tensors", dict, {}))


def checked_metadata(metadata: object) -> dict[str, str]:
    if not isinstance(metadata, Mapping) or not all(
        isinstance(part, str) for pair in metadata.items() for part in pair
    ):
        raise InputError(f"its metadata is {metadata!r:.80}; expected text keys with text values")
    return dict(metadata)


def check_version(version: int) -> None:
    if version != VERSION:
        raise InputError(f"its tensorkind notes have version {version}, and this release reads {VERSION}; upgrade")


def declared(record: Record) -> tuple[DType, tuple[int, ...]]:
    return find_dtype(_field(record, "dtype", str)), checked_shape(_field(record, "shape", list), "")


def decode(contents: Contents) -> Contents:
    """The inverse of `encode`. Notes on tensors that another tool has removed are ignored."""
    if KEY not in contents.metadata:
        return contents
    found = records(contents.metadata)
    tensors = {t.name: _restore(t, found[t.name]) if t.name in found else t for t in contents.tensors}
    companions = set()

    def part(owner: str, source: object) -> Tensor:
        if not isinstance(source, str):
            return _inline(source)
        if source not in tensors or "quantization" in found.get(source, ()):
            raise InputError(f"the scales or zero points of {subject(owner)} should be in {source!r}, which is missing")
        companions.add(source)
        return tensors[source]

    for key, tensor in tensors.items():
        if record := _field(found.get(key, {}), "quantization", dict, {}):
            scaling = Scaling(
                part(tensor.name, record.get("scale")),
                part(tensor.name, record.get("zero_point")),
                record.get("axis"),
                record.get("block"),
                _field(record, "scheme", str, "") or None,
                _field(record, "global_scale", float) if "global_scale" in record else None,
            )
            scaling.check(tensor.name, tensor.shape)
            tensors[key] = replace(tensor, scaling=scaling)
    metadata = {key: value for key, value in contents.metadata.items() if key != KEY}
    return replace(contents, tensors=[t for key, t in tensors.items() if key not in companions], metadata=metadata)


def as_packed(tensor: Tensor) -> Tensor:
    """The same bytes in a common type: vectors and complex numbers gain an axis, all else is a row of uint8."""
    dtype = tensor.dtype
    if (part := part_type(dtype)) != dtype:
        return tensor.reinterpreted(part, (*tensor.shape, dtype.nbytes() // part.nbytes()))
    return tensor.reinterpreted(SCALARS["uint8"], (tensor.nbytes,))


def as_items(tensor: Tensor, dtype: DType) -> Tensor:
    """Element for element in a type of the same size in memory: the bits if either is opaque, else the values."""
    if dtype.numpy.itemsize != tensor.dtype.numpy.itemsize:
        raise InputError(f"{subject(tensor.name)} has elements of {tensor.dtype.bits} bits, which cannot be {dtype}")
    bits = tensor.opaque

    def convert(array: Any) -> Any:
        return array.view(dtype.numpy) if bits else array.astype(dtype.numpy)

    return replace(
        tensor, dtype=dtype, open=lambda: Elementwise(dtype, tensor.open(), convert, tensor.shape), opaque=False
    )


def _restore(stored: Tensor, record: Record) -> Tensor:
    dtype, shape = declared(record)
    name = _field(record, "name", str, stored.name)
    tensor = replace(stored, name=name, description=_field(record, "description", str, ""))
    if (dtype, shape) == (stored.dtype, stored.shape):
        return tensor
    if shape == stored.shape and (stored.opaque or (dtype.is_integer and dtype.storage == stored.dtype)):
        return as_items(tensor, dtype)
    if Kind.STRING in (dtype.kind, stored.dtype.kind) or dtype == stored.dtype:
        raise InputError(
            f"{subject(name)} is {stored.dtype}{format_shape(stored.shape)}, but the file's tensorkind notes "
            f"describe {dtype}{format_shape(shape)}"
        )
    check_bytes(name, dtype, shape, stored.nbytes)
    return tensor.reinterpreted(dtype, shape)


def _inline(record: Any) -> Tensor:
    dtype, shape = declared(record)
    data = _field(record, "data", list)
    numbers = all(type(item) is float or (type(item) is int and abs(item) < 2**63) for item in data)
    if len(data) != math.prod(shape) or not numbers or dtype.is_vector:
        raise _damaged()
    return Tensor.of("", np.array(data).astype(dtype.numpy).reshape(shape))


def _field(record: object, key: str, kind: type, default: object = None) -> Any:
    value = record.get(key, default) if isinstance(record, dict) else None
    if not isinstance(value, kind):
        raise _damaged()
    return value


def _damaged() -> InputError:
    return InputError("the notes that tensorkind added to it are damaged")


def unused(name: str, taken: set[str]) -> str:
    free, number = name, len(taken)
    while free in taken:
        free, number = f"{name}_{number}", number + 1
    taken.add(free)
    return free
