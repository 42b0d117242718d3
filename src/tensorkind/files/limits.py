"""What a tensor file may claim, and how a file that breaks the rules is reported."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tensorkind.dtypes import DType, format_shape
from tensorkind.errors import DTypeError, FileError, InputError

MAX_RANK = 32
MAX_ELEMENTS = 1 << 48
MAX_NESTING = 64
# A header, an index, or all of a JSON file but its "data" lists: whatever is parsed in one piece.
MAX_HEADER_BYTES = 100_000_000
MAX_IMAGE_PIXELS = 64_000_000


@contextmanager
def blaming(path: str | os.PathLike[str], action: str = "read") -> Iterator[None]:
    """Puts the file's name on the errors of the code that reads or writes it."""
    try:
        yield
    except (ValueError, DTypeError) as error:
        raise FileError(f"Cannot {action} {path}: {str(error).rstrip('.')}.") from error
    except RecursionError:
        raise FileError(f"Cannot {action} {path}: it is nested more than {MAX_NESTING} levels deep.") from None
    except OSError as error:
        raise FileError(f"Cannot {action} {path}: {error.strerror or error}.") from error


def subject(name: str) -> str:
    return f"tensor {name!r:.200}" if name else "the tensor"


def checked_shape(dims: object, name: str) -> tuple[int, ...]:
    """The shape that a file gives for a tensor, if it is one."""
    if not isinstance(dims, list | tuple) or not all(type(dim) is int and dim >= 0 for dim in dims):
        raise InputError(f"{subject(name)} has the shape {dims!r:.80}; expected a list of sizes, none negative")
    if len(dims) > MAX_RANK:
        raise InputError(f"{subject(name)} has {len(dims)} axes; the limit is {MAX_RANK}")
    if math.prod(filter(None, dims)) > MAX_ELEMENTS:
        raise InputError(f"{subject(name)} has the shape {format_shape(dims):.80}; the limit is 2^48 elements")
    return tuple(dims)


def refuse_lfs_pointer(data: bytes) -> None:
    if data[:23] == b"version https://git-lfs":
        raise InputError("it is a Git LFS pointer, not the tensors; run `git lfs pull`")


def check_header_size(size: int, what: str = "its header") -> None:
    if size > MAX_HEADER_BYTES:
        raise InputError(f"{what} takes {size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")


def check_bytes(name: str, dtype: DType, shape: tuple[int, ...], found: int) -> None:
    needed = dtype.nbytes(math.prod(shape))
    if needed != found:
        raise InputError(f"{subject(name)}, {dtype}{format_shape(shape)}, takes {needed:,} bytes, but has {found:,}")


def fit_shape(shape: tuple[int, ...], count: int, found: str) -> tuple[int, ...]:
    """`shape` with its -1, if it has one, set so that it holds `count` elements."""
    known = math.prod(dim for dim in shape if dim != -1)
    fitted = tuple(count // max(known, 1) if dim == -1 else dim for dim in shape)
    if math.prod(fitted) != count:
        needed = f"a multiple of {known:,}" if -1 in shape else f"{known:,}"
        raise InputError(f"it holds {found}, but the shape {format_shape(shape)} needs {needed} values")
    return fitted
