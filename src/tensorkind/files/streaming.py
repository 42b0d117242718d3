"""Works through tensors piece by piece, on every core, in bounded memory."""

import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import BinaryIO

import numpy as np

from tensorkind.files.tensors import Tensor
from tensorkind.files.values import SPAN, Values, spans
from tensorkind.jobs import executor, ordered_map
from tensorkind.numerics.threads import get_threads

_BATCH_ELEMENTS = 4 * SPAN
# Threads only contend for the interpreter lock on pieces smaller than this.
_THREADED_FROM = 1 << 15
# Memory bandwidth is used up long before a large machine's cores are, and each thread holds a few pieces.
_MAX_THREADS = 6
_HEAP_KEPT_BYTES = 12 << 20


def map_pieces[Subject, Result](
    function: Callable[[Subject, int, int], Result], subjects: Iterable[tuple[Subject, int]]
) -> Iterator[Result]:
    """Yields `function(subject, start, stop)` in order, for every span of each subject of the given size."""

    def run(batch: list[tuple[Subject, int, int]]) -> list[Result]:
        with small_work if _is_small(batch) else threading.Lock():
            return [function(*piece) for piece in batch]

    small_work = threading.Lock()
    batches = _batches(subjects)
    first = list(islice(batches, 2))
    if len(first) < 2:
        yield from chain.from_iterable(map(run, first))
        return
    # Once glibc has freed a block this large it keeps smaller ones, and pieces no longer fault their pages in anew.
    np.empty(_HEAP_KEPT_BYTES, np.uint8)
    threads = min(get_threads(), _MAX_THREADS)
    with executor(workers=threads) as pool:
        yield from chain.from_iterable(ordered_map(pool, run, chain(_drain(first), batches), threads + 2))


def write_packed(file: BinaryIO, placed: Iterable[tuple[Tensor, int]]) -> None:
    """Writes each tensor's packed bytes at its offset, and leaves the file positioned at its end."""
    lock, at = threading.Lock(), -1

    def write(subject: tuple[Values, int], start: int, stop: int) -> None:
        nonlocal at
        values, offset = subject
        data = values.packed(start, stop)
        position = offset + values.dtype.nbytes(start) if start else offset
        with lock:
            if at != position:
                file.seek(position)
            at = position + file.write(data.data)

    for _ in map_pieces(write, (((tensor.open(), offset), tensor.size) for tensor, offset in placed)):
        pass
    file.seek(0, 2)


def _batches[Subject](subjects: Iterable[tuple[Subject, int]]) -> Iterator[list[tuple[Subject, int, int]]]:
    batch, elements = [], 0
    for subject, size in subjects:
        for start, stop in [(0, size)] if 0 < size <= SPAN else spans(size):
            batch.append((subject, start, stop))
            elements += stop - start
            if elements >= _BATCH_ELEMENTS:
                yield batch
                batch, elements = [], 0
    if batch:
        yield batch


def _is_small[Subject](batch: list[tuple[Subject, int, int]]) -> bool:
    return len(batch) * _THREADED_FROM > _BATCH_ELEMENTS


def _drain[Result](items: list[Result]) -> Iterator[Result]:
    """Yields the items without keeping them alive."""
    while items:
        yield items.pop(0)
