"""Between torch's tensors and NumPy's arrays, in every element type."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorkind.dtypes import DType, TensorSpec, dtype
from tensorkind.errors import DTypeError
from tensorkind.numerics.arrays import as_array


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is just numbers in memory: not sparse, nested, quantised, or a wrapper around other tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or is_wrapper)


def torch_type(element: DType) -> torch.dtype:
    found = getattr(torch, element.numpy.name, None)
    if not isinstance(found, torch.dtype):
        raise DTypeError(f"PyTorch has no {element} tensors.")
    return found


def spec_of(tensor: torch.Tensor) -> TensorSpec | None:
    """None if NumPy cannot hold it."""
    try:
        element = dtype(tensor.dtype)
    except DTypeError:
        return None
    return TensorSpec(element, tuple(tensor.shape)) if is_plain(tensor) and not element.is_packed else None


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    """It may share the tensor's memory."""
    if not is_plain(tensor):
        if tensor.is_nested:
            tensor = torch.nested.to_padded_tensor(tensor, 0)
        tensor = tensor.dequantize() if tensor.layout is torch.strided and not is_plain(tensor) else tensor.to_dense()
    return as_array(tensor.detach().cpu().contiguous())


def to_tensor(array: NDArray[Any], device: torch.device | None = None) -> torch.Tensor:
    """It may share the array's memory."""
    wanted, array = torch_type(dtype(array.dtype)), np.require(array, requirements=["C", "A", "W"])
    # torch takes NumPy's own types only, so the others pass as integers of their size.
    bits = array if array.dtype.isbuiltin == 1 else array.view(f"i{array.itemsize}")
    return torch.from_numpy(bits).view(wanted).to(device)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch.equal(*(each.detach().contiguous().view(-1).view(torch.uint8) for each in (first, second))))
