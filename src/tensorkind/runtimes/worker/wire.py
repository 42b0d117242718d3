"""Messages between a program and its own worker. Large arrays cross without being copied into a pickle."""

import os
import pickle
import socket
import struct
import sys
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

_LENGTH = struct.Struct("<Q")
_LARGEST_INLINE_BUFFER = 1 << 15
_BYTES_ON_THE_WAY = 1 << 22


def channel() -> tuple[BinaryIO, BinaryIO]:
    """Its reading and its writing end. On Linux a socket moves tensors three times as fast as a pipe."""
    if sys.platform == "linux":
        ends = socket.socketpair()
        ends[1].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BYTES_ON_THE_WAY)
        reading, writing = (end.detach() for end in ends)
    else:
        reading, writing = os.pipe()
    return os.fdopen(reading, "rb"), os.fdopen(writing, "wb")


def as_column(values: Sequence[Any]) -> Any:
    """One tensor's values for several samples: a single array if they stack, which crosses far quicker."""
    are_arrays = len(values) > 1 and all(isinstance(value, np.ndarray) and value.ndim for value in values)
    return np.array(values) if are_arrays and len({value.shape for value in values}) == 1 else values


def send(stream: BinaryIO, message: object) -> None:
    buffers: list[memoryview] = []

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes > _LARGEST_INLINE_BUFFER:
            buffers.append(buffer.raw())
            return False
        return True

    body = pickle.dumps(message, protocol=5, buffer_callback=is_inline)
    sizes = np.array([len(body), *(buffer.nbytes for buffer in buffers)], "<u8")
    stream.write(_LENGTH.pack(len(sizes)) + sizes.tobytes())
    for part in (memoryview(body), *buffers):
        stream.write(part)
    stream.flush()


def receive(stream: BinaryIO) -> Any:
    """Raises EOFError if the other end has gone."""

    def read(size: int) -> Any:
        part = np.empty(size, np.uint8)
        if stream.readinto(part) != size:  # type: ignore[attr-defined]
            raise EOFError
        return part

    (count,) = _LENGTH.unpack(read(_LENGTH.size))
    body, *buffers = (read(size) for size in read(8 * count).view("<u8").tolist())
    return pickle.loads(body, buffers=buffers)
