"""Statistics and histograms of a file's tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkind.dtypes import Kind
from tensorkind.files.narrow_floats import native_piece
from tensorkind.files.quantized import dequantized
from tensorkind.files.streaming import map_pieces
from tensorkind.files.tensors import Tensor
from tensorkind.files.values import Values
from tensorkind.jobs import Progress
from tensorkind.numerics.arrays import Array, as_parts, part_type
from tensorkind.numerics.stats import Stats, stats

BINS = 12
_HISTOGRAM_SAMPLE = 1 << 16
_SHOWN = 8


@dataclass(frozen=True)
class Summary:
    """Of the real values, for a quantised tensor."""

    first: tuple[object, ...] = ()
    stats: Stats | None = None  # None for strings
    histogram: tuple[int, ...] = ()  # equal bins from the minimum to the maximum; of a sample, in a large tensor


def summarize(tensors: Sequence[Tensor], progress: Progress | None = None) -> dict[str, Summary]:
    def measure(subject: tuple[str, Values], start: int, stop: int) -> tuple[str, int, bool, Stats | None, Array]:
        name, values = subject
        piece, is_last = native_piece(values, start, stop), stop == values.size
        if values.dtype.kind is Kind.STRING:
            return name, stop - start, is_last, None, piece[:_SHOWN]
        numbers = piece if part_type(values.dtype) == values.dtype else as_parts(piece).reshape(-1)
        if values.size > _HISTOGRAM_SAMPLE:
            count = max(len(numbers) * _HISTOGRAM_SAMPLE // values.size, 1)
            picks = np.random.default_rng(start).integers(len(numbers), size=count)
            numbers = numbers[np.concatenate([np.arange(_SHOWN * (start == 0)), picks])]
        return name, stop - start, is_last, stats(piece), numbers

    summaries = {tensor.name: Summary() for tensor in tensors}
    total, done = sum(tensor.size for tensor in tensors), 0
    merged, samples = None, []
    subjects = (((tensor.name, dequantized(tensor).open()), tensor.size) for tensor in tensors)
    for name, count, is_last, piece, sample in map_pieces(measure, subjects):
        merged = merged.merge(piece) if merged and piece else piece
        samples.append(sample)
        if is_last:
            histogram = _histogram(np.concatenate(samples), merged) if merged else ()
            summaries[name] = Summary(tuple(samples[0][:_SHOWN].tolist()), merged, histogram)
            merged, samples = None, []
        done += count
        if progress:
            progress(done, total)
    return summaries


def _histogram(sample: Array, whole: Stats) -> tuple[int, ...]:
    if not whole.finite or float(whole.min) == float(whole.max):
        return ()
    with np.errstate(all="ignore"):
        numbers = sample.astype(np.float64)
        shares = (numbers / 2 - whole.min / 2) / (whole.max / 2 - whole.min / 2)  # halves cannot overflow
    bins = (shares[np.isfinite(shares)] * BINS).astype(np.intp).clip(0, BINS - 1)
    return tuple(np.bincount(bins, minlength=BINS).tolist())
