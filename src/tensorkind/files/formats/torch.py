"""What torch.save writes, read by torch's restricted unpickler, which builds tensors and plain containers only."""

import re
import reprlib
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from tensorkind.dtypes import SCALARS, Quantization
from tensorkind.errors import DTypeError, InputError
from tensorkind.files.buffers import MAP_FROM
from tensorkind.files.limits import MAX_NESTING, check_header_size, checked_shape, refuse_lfs_pointer, subject
from tensorkind.files.tensors import Contents, Hint, Tensor
from tensorkind.numerics.arrays import as_array
from tensorkind.numerics.quantized import Quantized

# Before this release, a crafted file could get past weights_only.
_SAFE_FROM = "2.10"
_ENTRY_BYTES = 100  # about what one takes in a safetensors header
_PLAIN = (str, int, float, complex, type(None))


def read(path: Path, hint: Hint) -> Contents:
    with path.open("rb") as file:
        head = file.read(64)
    refuse_lfs_pointer(head)
    if not head.startswith((b"PK", b"\x80")):
        raise InputError("it is neither a zip archive nor a pickle, so torch.save did not write it")
    mappable = head.startswith(b"PK") and _is_mappable(path) and path.stat().st_size >= MAP_FROM
    torch = _import_torch()
    tensors, metadata, size = [], {}, 0
    for name, value in _entries(_load(torch, path, mappable), "", 0):
        text = str(value) if isinstance(value, (*_PLAIN, torch.dtype, torch.device)) or _is_numbers(value) else None
        # A pickle can hold one container many times over, so a small file can spell out any number of entries.
        size += len(name) + len(text or "") + _ENTRY_BYTES
        check_header_size(size, "the list of its entries")
        if isinstance(value, torch.Tensor):
            tensors.append(_tensor(torch, name, value))
        elif text is not None:
            metadata[name] = text
    return Contents(tensors, metadata, in_memory=not mappable)


def _import_torch() -> Any:
    remedy = "run: pip install 'tensorkind[torch]'"
    try:
        torch = import_module("torch")
    except ImportError:
        raise InputError(f"it is a torch checkpoint, and torch is missing; {remedy}") from None
    if torch.__version__ < _SAFE_FROM:
        raise InputError(
            f"torch {torch.__version__} cannot keep a pickle from running code, as {_SAFE_FROM} can; {remedy}"
        )
    return torch


def _is_mappable(path: Path) -> bool:
    """torch maps an archive's members without asking whether they are compressed."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    except zipfile.BadZipFile, NotImplementedError:
        raise InputError("its zip archive is damaged or truncated, so its pickle cannot be found") from None
    if "constants.pkl" in members:
        raise InputError("it is a TorchScript program, which holds code and is never loaded; save its state_dict()")
    if "data.pkl" not in members:
        raise InputError("it is a zip archive without the pickle that torch.save writes")
    check_header_size(members["data.pkl"].file_size, "its pickle")
    return all(member.compress_type == zipfile.ZIP_STORED for member in members.values())


def _load(torch: Any, path: Path, mappable: bool) -> object:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # a damaged pickle can raise anything
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"its pickle calls {needed[1]:.100}, which could run code and is never loaded. "
                "Save tensors, numbers and plain containers only, as in a state_dict()"
            ) from None
        if "not in the zipfile format" in str(error):
            raise InputError(
                f"it is a pickle from before torch 1.6, which torch {torch.__version__} cannot keep from running code. "
                "If you trust it, load it yourself and save it again"
            ) from None
        reason = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise InputError(f"torch cannot read its pickle safely: {reason or type(error).__name__:.200}") from None


def _entries(value: object, name: str, depth: int) -> Iterator[tuple[str, object]]:
    """Every value with its path, containers included."""
    if depth > MAX_NESTING:
        raise RecursionError
    yield name, value
    if isinstance(value, Mapping | list | tuple) and not _is_numbers(value):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            part = str(key) if isinstance(key, _PLAIN) else reprlib.repr(key)
            yield from _entries(item, f"{name}.{part}" if name else part, depth + 1)


def _is_numbers(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value)


def _tensor(torch: Any, name: str, value: Any) -> Tensor:
    if value.layout != torch.strided or value.is_nested or value.is_meta:
        kind = (
            "has no values, being on the meta device" if value.is_meta else "is sparse or nested; expected a dense one"
        )
        raise InputError(f"{subject(name)} {kind}")
    shape = checked_shape(tuple(value.shape), name)
    if value.dtype == torch.float4_e2m1fn_x2:  # whose shape counts pairs
        pairs = Tensor.of(name, value.view(torch.uint8))
        return pairs.reinterpreted(SCALARS["float4_e2m1fn"], (*shape[:-1], 2 * shape[-1] if shape else 2))
    try:
        if value.dtype in (torch.qint8, torch.quint8, torch.qint32):
            return Tensor.of(name, Quantized(value.int_repr().numpy(), _quantization(torch, value)))
        array = as_array(value)
        array.flags.writeable = False
        return Tensor.of(name, array)
    except InputError, DTypeError:
        raise InputError(
            f"{subject(name)} is a {type(value).__name__} of {value.dtype}, which cannot be read"
        ) from None


def _quantization(torch: Any, value: Any) -> Quantization:
    if value.qscheme() == torch.per_tensor_affine:
        return Quantization(value.q_scale(), value.q_zero_point())
    scales, zero_points = value.q_per_channel_scales(), value.q_per_channel_zero_points()
    return Quantization(scales.numpy(), zero_points.numpy(), value.q_per_channel_axis())
