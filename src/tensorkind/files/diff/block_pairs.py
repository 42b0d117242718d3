"""Compares a tensor in one of ggml's block formats with one that it may have been made from."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from tensorkind.errors import InputError
from tensorkind.files.gguf.rounding import ROUNDINGS, Findings, Rounding, judge
from tensorkind.files.limits import subject
from tensorkind.files.narrow_floats import native_piece
from tensorkind.files.quantized import dequantized
from tensorkind.files.streaming import map_pieces
from tensorkind.files.tensors import Tensor
from tensorkind.files.values import SPAN, Values
from tensorkind.numerics.arrays import index_of
from tensorkind.numerics.compare import LEAST_SIGNAL_DB, Comparison, compare
from tensorkind.numerics.explain import Cause


class _Job(NamedTuple):
    key: int
    a: Values
    b: Values
    a_is_coarser: bool
    rounding: Rounding
    block: int
    row: int  # the tensor's, or an even part of one that is too long for a piece


def is_rounded(a: Tensor, b: Tensor) -> bool:
    """Whether a block format's rounding lies between the two. Like other narrow types, one format must be equal."""
    is_real = all(side.dtype.is_float and not side.dtype.is_vector for side in map(dequantized, (a, b)))
    return bool(a.blocks or b.blocks) and a.type_name != b.type_name and is_real


def compare_rounded(
    pairs: Mapping[int, tuple[Tensor, Tensor]], advance: Callable[[int], None]
) -> Iterator[tuple[int, Comparison, tuple[Cause, ...]]]:
    """The mismatches are the values of the blocks and rows that rounding cannot have made."""
    so_far: tuple[Comparison, Findings] | None = None
    for job, count, is_last, piece in map_pieces(_measure, ((_job(at, *p), p[0].size) for at, p in pairs.items())):
        advance(count)
        if piece:
            so_far = (so_far[0].merge(piece[0]), so_far[1].merge(piece[1])) if so_far else piece
        if is_last and so_far:
            yield job.key, *_concluded(job, *so_far)
            so_far = None


def _job(key: int, a: Tensor, b: Tensor) -> _Job:
    roundings = [_rounding(side) for side in (a, b)]
    rounding = reduce(Rounding.after, filter(None, roundings))
    if a.scaling or b.scaling:  # whose scales may change from one value to the next
        rounding = rounding._replace(ordered=False, bound=math.inf)
    steps = [each.step if each else 0 for each in roundings]
    block = max(side.blocks.length for side in (a, b) if side.blocks)
    row = a.shape[-1] if a.shape[-1] <= SPAN else math.gcd(a.shape[-1], SPAN)
    return _Job(key, dequantized(a).open(), dequantized(b).open(), steps[0] > steps[1], rounding, block, row)


def _rounding(tensor: Tensor) -> Rounding | None:
    if tensor.blocks and tensor.blocks.format not in ROUNDINGS:
        tensor.open()  # which says so if it cannot even be dequantised
        raise InputError(f"How {tensor.type_name} rounds is not known, so {subject(tensor.name)} needs --atol.")
    return ROUNDINGS[tensor.blocks.format] if tensor.blocks else None


def _measure(job: _Job, start: int, stop: int) -> tuple[_Job, int, bool, tuple[Comparison, Findings] | None]:
    """Takes the rows that begin in the span."""
    low, high = start + -start % job.row, stop + -stop % job.row
    piece = None
    if low < high:
        a, b = native_piece(job.a, low, high), native_piece(job.b, low, high)
        coarse, fine = (a, b) if job.a_is_coarser else (b, a)
        piece = compare(b, a, atol=math.inf), judge(coarse, fine, job.rounding, job.block, job.row, low)
    return job, stop - start, stop == job.a.size, piece


def _concluded(job: _Job, whole: Comparison, found: Findings) -> tuple[Comparison, tuple[Cause, ...]]:
    wrong, first, size = found.wrong, found.first, job.a.size
    is_scattered = not found.too_far and 2 * found.wrong < found.row_count * job.row
    is_local = 0 < found.row_count <= max(1, size // job.row // 4) and not is_scattered
    is_scaled = found.has_wrong_gain(job.rounding) and (found.is_only_scaled or not is_local)
    # A scale so coarse that nothing of the values is left excuses nothing.
    if is_scaled or (not wrong and whole.snr_db < LEAST_SIGNAL_DB):
        wrong, first = size, 0
    causes = []
    if is_scaled and found.is_only_scaled:
        factor = 1 / found.gain if job.a_is_coarser else found.gain
        causes = [Cause("factor", f"the values are about {factor:.3g} times the expected ones")]
    elif is_local and job.row == job.a.shape[-1] < size:
        places = [",".join(map(str, index_of(row, job.a.shape[:-1]))) for row in found.rows]
        more = f" and {found.row_count - len(places):,} more" * (found.row_count > len(places))
        causes = [Cause("rows", f"the errors are confined to row{'s' * (len(places) > 1)} {'; '.join(places)}{more}")]
    elif found.wrong and not found.too_far:
        text = "the values are near, but were rounded from other weights: those of another fine-tune, with or without "
        causes = [Cause("other-weights", text + "an adapter, or ones that the quantiser adjusted")]
    return replace(whole, mismatches=wrong, first_mismatch=None if first is None else (first,)), tuple(causes)
