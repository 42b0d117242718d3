"""Bytes that cost no private memory: mapped files, and scratch space that moves to disk as it grows."""

import mmap
import os
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tensorkind.errors import InputError

type Bytes = NDArray[np.uint8]

# A mapping keeps its file open, and a folder may hold more small files than a process may have open.
MAP_FROM = 1 << 18
_RESIDENT_BYTES = 32 << 20
_SPOOL_BYTES = 16 << 20


class Buffer:
    """Read-only bytes. The pages of a mapped file are handed back as reading moves on."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self._bytes = np.frombuffer(data, np.uint8)
        self._touched = 0

    @classmethod
    def of_path(cls, path: Path) -> Buffer:
        with path.open("rb") as file:
            return cls.of_file(file)

    @classmethod
    def of_file(cls, file: IO[bytes]) -> Buffer:
        small = file.seek(0, os.SEEK_END) < MAP_FROM
        file.seek(0)
        return cls(file.read() if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def __len__(self) -> int:
        return len(self._bytes)

    def require(self, end: int, what: str) -> None:
        if end > len(self):
            raise InputError(f"it is truncated: {what} should end at byte {end:,}, but there are only {len(self):,}")

    def view(self, start: int, stop: int) -> Bytes:
        self._touched += stop - start
        if self._touched > _RESIDENT_BYTES and isinstance(self.data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self._touched = 0
            self.data.madvise(mmap.MADV_DONTNEED)  # earlier views stay valid; their pages come back from the cache
        return self._bytes[start:stop]


class Spool:
    """Collects bytes in memory and then, past 16 MB, in a temporary file that has no name."""

    def __init__(self) -> None:
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    def write(self, data: bytes | NDArray[Any]) -> None:
        view = memoryview(data) if isinstance(data, bytes) else as_bytes(data).data
        if self._file is None and len(self._memory) + len(view) > _SPOOL_BYTES:
            from tempfile import TemporaryFile

            self._file = TemporaryFile()  # noqa: SIM115
            self._file.write(self._memory)
            self._memory.clear()
        if self._file is None:
            self._memory += view
        else:
            self._file.write(view)

    def finish(self) -> Buffer:
        if self._file is None:
            return Buffer(self._memory)
        with self._file:
            return Buffer.of_file(self._file)


def as_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
