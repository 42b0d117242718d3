"""Arrays that are kept for later, in a temporary file once they add up."""

import math
import mmap
from collections.abc import Iterable, Mapping
from tempfile import TemporaryFile, gettempdir
from typing import IO

import numpy as np

from tensorkind.errors import FileError
from tensorkind.files.buffers import as_bytes
from tensorkind.numerics.arrays import Array

_IN_MEMORY_BYTES = 1 << 25
_FILE_BYTES = 1 << 28  # many arrays share a file, since a process may hold only so many open
_ALIGNMENT, _ZEROS = 64, 1 << 20


class Scratch:
    """The files have no names, and go when their last array does."""

    def __init__(self) -> None:
        self._held = 0
        self._file: IO[bytes] | None = None
        self._map = np.empty(0, np.uint8)

    def _close_file(self) -> None:
        """Its arrays stay valid: their mapping holds it open."""
        if self._file:
            self._file.close()

    __del__ = _close_file

    def keep(self, values: Array) -> Array:
        if self._fits(values.nbytes, values.dtype):
            return values
        return self._written([as_bytes(values)], values.shape, values.dtype)

    def keep_all(self, values: Mapping[str, Array]) -> dict[str, Array]:
        return {name: self.keep(value) for name, value in values.items()}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if self._fits(size, dtype):
            return np.empty(shape, dtype)
        # Writing claims the space now: through a mapping, a full disk would kill the process.
        zeros = np.zeros(_ZEROS, np.uint8)
        return self._written((zeros[: size - start] for start in range(0, size, _ZEROS)), shape, dtype)

    def _fits(self, size: int, dtype: np.dtype[np.generic]) -> bool:
        self._held += size
        return self._held <= _IN_MEMORY_BYTES or dtype.kind in "OT" or size < mmap.PAGESIZE

    def _written(self, parts: Iterable[Array], shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        try:
            if self._file is None or self._file.seek(-self._file.tell() % _ALIGNMENT, 1) + size > len(self._map):
                self._close_file()
                self._file = TemporaryFile()  # noqa: SIM115 - closed with this object
                self._file.truncate(max(size, _FILE_BYTES))
                self._map = np.frombuffer(mmap.mmap(self._file.fileno(), 0), np.uint8)
            start = self._file.tell()
            self._file.writelines(part.data for part in parts)
            self._file.flush()
        except OSError as error:
            raise FileError(f"Cannot keep tensors in {gettempdir()}: {error.strerror}. TMPDIR moves them.") from None
        return self._map[start : start + size].view(dtype).reshape(shape)
