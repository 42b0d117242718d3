"""Raw files: one tensor's packed little-endian bytes, and nothing else."""

import math
from pathlib import Path

from tensorkind.dtypes import SCALARS, Kind
from tensorkind.errors import InputError
from tensorkind.files.atomic import atomic_file
from tensorkind.files.buffers import Buffer
from tensorkind.files.limits import check_bytes, fit_shape, subject
from tensorkind.files.streaming import write_packed
from tensorkind.files.tensors import Contents, Hint, Tensor


def read(path: Path, hint: Hint) -> Contents:
    buffer = Buffer.of_path(path)
    dtype = hint.dtype or SCALARS["uint8"]
    if dtype.kind is Kind.STRING:
        raise InputError("a raw file cannot hold strings")
    shape = (-1,) if hint.shape is None else hint.shape
    if -1 in shape:
        count = 8 * len(buffer) // (dtype.bits * dtype.lanes)
        # The last byte of a packed type may end in padding.
        whole = count - count % max(-math.prod(shape), 1)
        count = whole if dtype.nbytes(whole) == len(buffer) else count
        if dtype.nbytes(count) != len(buffer):
            raise InputError(f"its {len(buffer):,} bytes are not a whole number of {dtype} values")
        shape = fit_shape(shape, count, f"{count:,} {dtype} values")
    check_bytes("", dtype, shape, len(buffer))
    return Contents([Tensor.at("", dtype, shape, buffer)], untyped=True)


def write(path: Path, contents: Contents) -> None:
    (tensor,) = contents.tensors
    if tensor.dtype.kind is Kind.STRING:
        raise InputError(f"{subject(tensor.name)} holds strings, which a raw file cannot; use .npy, .json or .pb")
    if tensor.scaling or contents.metadata:
        lost = "scales and zero points" if tensor.scaling else "metadata"
        raise InputError(f"a raw file cannot hold {lost}; use .npy or .safetensors, or `convert --bare` to drop them")
    with atomic_file(path) as file:
        write_packed(file, [(tensor, 0)])
