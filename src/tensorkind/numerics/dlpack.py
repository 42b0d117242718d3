"""Imports DLPack tensors of every element type; `numpy.from_dlpack` refuses bfloat16 and the float8 types."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import DTypeError, InputError

_HOST_DEVICES = (1, 3, 11)  # kDLCPU, and host memory pinned by CUDA or ROCm
_CPU = (1, 0)
_READ_ONLY, _PADDED = 1, 4


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_on_host(producer: Any) -> bool:
    locate = getattr(producer, "__dlpack_device__", lambda: _CPU)
    try:
        return locate()[0] in _HOST_DEVICES
    except ValueError, BufferError:  # a device that DLPack has no code for, or several
        return False


def from_dlpack(producer: Any) -> NDArray[Any]:
    """A view of host memory, or a copy of a device's."""
    remedy = "expected a dense tensor in CPU memory, or one that can be copied there"
    try:
        if hasattr(producer, "resolve_conj"):  # torch exports no gradients or lazy signs, and not from every device
            producer = producer.detach().cpu().resolve_conj().resolve_neg()
        try:
            capsule = producer.__dlpack__(max_version=(1, 1), **{} if is_on_host(producer) else {"dl_device": _CPU})
        except TypeError:  # the protocol's way to ask a producer that predates versions
            capsule = producer.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise InputError(f"The {type(producer).__name__} cannot be shared ({error}); {remedy}.") from None
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    versioned = _Versioned.from_address(address) if name == b"dltensor_versioned" else None
    tensor, flags = (versioned.tensor, versioned.flags) if versioned else (_Tensor.from_address(address), 0)
    if tensor.device[0] not in _HOST_DEVICES:
        raise InputError(f"The tensor is on DLPack device type {tensor.device[0]}; {remedy}.")

    dtype = find_dtype((tensor.code, tensor.bits, 1), "dlpack")
    if dtype.is_packed and not flags & _PADDED:
        raise DTypeError(f"The tensor holds packed {dtype}; view it as uint8 and pass that to tensorkind.unpack.")
    native = (dtype.vector(tensor.lanes) if tensor.lanes > 1 else dtype).numpy
    shape = tuple(tensor.shape[: tensor.ndim])
    if 0 in shape:
        return np.empty(shape, native)
    interface = {
        "version": 3,
        "shape": shape,
        "typestr": f"|V{native.itemsize}",
        "data": (tensor.data + tensor.byte_offset, bool(flags & _READ_ONLY)),
        "strides": tuple(step * native.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None,
    }
    # The capsule is left unconsumed, so it frees the tensor when the last view of this array goes.
    return np.asarray(SimpleNamespace(__array_interface__=interface, capsule=capsule)).view(native)
