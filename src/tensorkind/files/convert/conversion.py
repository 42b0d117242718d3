"""Converts a tensor file's format, types and axis order, as a stream."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from tensorkind.dtypes import DTypeLike, Kind
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import DTypeError, InputError
from tensorkind.files.buffers import Bytes
from tensorkind.files.convert.changes import ErrorTally, Retyping, Underflow, can_retype, retyped, transposed
from tensorkind.files.formats import table as formats
from tensorkind.files.limits import blaming
from tensorkind.files.outputs import check_tensor_output, refuse_overwrite
from tensorkind.files.selection import select
from tensorkind.files.store import TensorFile, load, write
from tensorkind.files.tensors import Contents, Tensor
from tensorkind.files.values import Values
from tensorkind.jobs import Progress, executor, ordered_map
from tensorkind.numerics.arrays import Array, part_type
from tensorkind.numerics.quantized import BLOCK_SCHEMES
from tensorkind.numerics.rules import Overflow, Rounding, cast_rule


@dataclass(frozen=True)
class ConvertedTensor:
    name: str
    source_type: str
    type: str  # the element type, or the block format
    dtype: str
    shape: tuple[int, ...]
    transposed: bool
    max_abs_error: float = 0.0  # infinite if a finite value overflowed
    snr_db: float = math.inf


@dataclass(frozen=True)
class Conversion:
    source: str
    output: str
    format: str
    source_bytes: int
    output_bytes: int
    tensors: tuple[ConvertedTensor, ...]

    @property
    def worst(self) -> ConvertedTensor | None:
        """The tensor with the largest error; None if no value changed."""
        return max((t for t in self.tensors if t.max_abs_error), key=lambda t: t.max_abs_error, default=None)


@dataclass(frozen=True)
class _Plan:
    written: set[str]
    to_transpose: set[str]
    to_retype: set[str]
    axes: tuple[int, ...]
    retyping: Retyping | None
    bare: bool


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    to: DTypeLike | None = None,
    axes: Sequence[int] | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    only: Sequence[str] = (),
    all_types: bool = False,
    rounding: Rounding | None = None,
    overflow: Overflow = "error",
    underflow: Underflow = "error",
    bare: bool = False,
    dtype: DTypeLike | None = None,
    shape: Sequence[int] | None = None,
    cluster: str | None = None,
    progress: Progress | None = None,
    **text: Any,
) -> Conversion:
    """Writes `source` to `output`, whose suffix gives the format. `dtype`, `shape` and `text` are as for `load`.

    `axes` transposes the tensors of that rank. `to`, a type or a block format, then applies to floating and quantised
    tensors, or with `all_types` to every numeric one. The globs in `include` and `exclude` limit both changes, and
    other tensors are copied; `only` limits what is written. `bare` drops metadata and scales.
    """
    if underflow not in get_args(Underflow):
        raise InputError(f"underflow is {underflow!r}; expected 'error' or 'zero'.")
    retyping = _retyping(to, rounding, overflow, underflow)
    if (include or exclude) and to is None and axes is None:
        raise InputError("--include and --exclude limit what --to and --axes change; to pick tensors, use --only.")
    file = load(source, dtype=dtype, shape=shape, mmap=True, **text)
    if dtype is None and (file.format is formats.RAW or any(tensor.opaque for tensor in file.tensors.values())):
        raise InputError(f"{source} does not say its element type; give it with --dtype, and a shape with --shape.")
    written = select(file.tensors, only)
    changeable = [file.tensors[name] for name in select(file.tensors, include, exclude) & written]
    order = _checked_axes(axes)
    plan = _Plan(
        written,
        {tensor.name for tensor in changeable if order and len(tensor.shape) == len(order)},
        {t.name for t in changeable if retyping and can_retype(t, retyping, all_types=all_types or file.untyped)},
        order,
        retyping,
        bare,
    )
    if order and not plan.to_transpose:
        raise InputError(f"--axes names {len(order)} axes, but no chosen tensor of {source} has that many.")
    if retyping and not plan.to_retype:
        raise InputError(f"--to found no floating tensor to change in {source}; --all-types casts integers too.")

    target = Path(output).expanduser()
    refuse_overwrite(output, file.path)
    target_format = formats.for_writing(target)
    counter = _Counter(sum(file.tensors[name].size for name in written), progress)
    if file.shards and target_format in (formats.SHARDED, formats.DATA_SET):
        target_format = check_tensor_output(output, formats.SHARDED)
        converted, outputs = _convert_shards(file, target, plan, cluster, counter)
    elif cluster is not None:
        raise InputError("--cluster shares out shards, so it needs a sharded checkpoint as both input and output.")
    else:
        _protect(file, target_format.outputs(target))
        check_tensor_output(output)
        converted, outputs = _convert_file(plan, counter.add, (file, target)), target_format.outputs(target)
    output_bytes = sum(path.stat().st_size for path in outputs)
    return Conversion(os.fspath(source), os.fspath(output), target_format.title, file.nbytes, output_bytes, converted)


def _retyping(
    to: DTypeLike | None, rounding: Rounding | None, overflow: Overflow, underflow: Underflow
) -> Retyping | None:
    scheme = BLOCK_SCHEMES.get(to.lower()) if isinstance(to, str) else None
    if to is None or scheme:
        if rounding or overflow != "error":
            raise InputError("--rounding and --overflow apply to a cast; they need --to with an element type.")
        return Retyping(scheme, underflow=underflow) if scheme else None
    try:
        target = find_dtype(to)
    except DTypeError as error:
        raise DTypeError(f"{error} The block formats are {', '.join(BLOCK_SCHEMES)}.") from None
    if target.kind is Kind.STRING or rounding == "stochastic":
        raise InputError("convert casts to numeric types, and without stochastic rounding.")
    cast_rule(part_type(target), part_type(target), rounding, overflow, None)
    return Retyping(target, rounding, overflow, underflow)


def _checked_axes(axes: Sequence[int] | None) -> tuple[int, ...]:
    order = tuple(axis + len(axes or ()) * (axis < 0) for axis in axes or ())
    if sorted(order) != list(range(len(order))):
        raise InputError(f"The axes {list(order)} are no order; expected each of 0 to {len(order) - 1} once.")
    return order


def _protect(file: TensorFile, outputs: Sequence[Path]) -> None:
    for output in outputs:
        refuse_overwrite(output, file.path, *file.parts)


def _convert_shards(
    file: TensorFile, target: Path, plan: _Plan, cluster: str | None, counter: _Counter
) -> tuple[tuple[ConvertedTensor, ...], list[Path]]:
    from tensorkind.files.formats import sharded

    shards = [shard.absolute() for shard, names in file.shards.items() if plan.written.intersection(names)]
    index, outputs = sharded.output_files(target, len(shards))
    _protect(file, sharded.outputs(target))
    converted: list[ConvertedTensor] = []
    job = partial(_convert_file, plan, None if cluster else counter.add)
    # Each job is itself spread over the cores; a second one fills the gaps that the first leaves.
    with sharded.new_checkpoint(target, len(shards), source=file.path) as staged, executor(cluster, workers=2) as pool:
        try:
            for tensors in ordered_map(pool, job, zip(shards, staged, strict=True), window=len(shards)):
                converted += tensors
                counter.add(sum(math.prod(tensor.shape) for tensor in tensors) if cluster else 0)
        finally:
            counter.stopped = True
    return tuple(converted), [index, *outputs]


def _convert_file(
    plan: _Plan, advance: Callable[[int], None] | None, job: tuple[TensorFile | Path, Path]
) -> tuple[ConvertedTensor, ...]:
    source, target = job
    file = source if isinstance(source, TensorFile) else load(source, mmap=True)
    before = [tensor for tensor in file.tensors.values() if tensor.name in plan.written]
    tallies = [ErrorTally(tensor, plan.retyping) for tensor in before]
    with blaming(file.path, "convert"):
        after = [_changed(tensor, plan, tally) for tensor, tally in zip(before, tallies, strict=True)]
    stored = [replace(t, open=partial(_Counted, t, advance)) for t in after] if advance else after
    if plan.bare:
        nameless = formats.for_writing(target).single
        stored = [replace(t, name="" if nameless else t.name, scaling=None, description="") for t in stored]
    write(target, Contents(stored, {} if plan.bare else file.metadata, untyped=plan.bare))
    return tuple(
        ConvertedTensor(
            old.name,
            old.type_name,
            new.type_name,
            new.dtype.name,
            new.shape,
            old.name in plan.to_transpose,
            *_errors(tally),
        )
        for old, new, tally in zip(before, after, tallies, strict=True)
    )


def _changed(tensor: Tensor, plan: _Plan, tally: ErrorTally) -> Tensor:
    if tensor.blocks:
        tensor = replace(tensor, blocks=None)
    if tensor.name in plan.to_transpose:
        tensor = transposed(tensor, plan.axes)
    return retyped(tensor, plan.retyping, tally) if plan.retyping and tensor.name in plan.to_retype else tensor


def _errors(tally: ErrorTally) -> tuple[float, float]:
    total = tally.total()
    if total is None:
        return 0.0, math.inf
    return (total.max_abs_error, total.snr_db) if total.ok else (math.inf, -math.inf)


class _Counter:
    """Reports progress, and ends the jobs that still run once another has failed or the user has interrupted."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self.stopped = False
        self._done, self._total, self._progress, self._lock = 0, total, progress, threading.Lock()

    def add(self, count: int) -> None:
        if self.stopped:
            raise InterruptedError
        if self._progress:
            with self._lock:
                self._done = min(self._done + count, self._total)
                self._progress(self._done, self._total)


class _Counted(Values):
    def __init__(self, tensor: Tensor, advance: Callable[[int], None]) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._source, self._advance = tensor.open(), advance

    def flat(self, start: int, stop: int) -> Array:
        self._advance(stop - start)
        return self._source.flat(start, stop)

    def packed(self, start: int, stop: int) -> Bytes:
        self._advance(stop - start)
        return self._source.packed(start, stop)
