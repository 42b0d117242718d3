"""Compares two tensor files of any formats, tensor by tensor, as a stream."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tensorkind.dtypes import DTypeLike
from tensorkind.errors import FileError, InputError
from tensorkind.files import formats
from tensorkind.files.jobs import executor, ordered_map
from tensorkind.files.pair_diff import Pair, TensorDiff, Tolerance, Verdict, compare_pairs, explained
from tensorkind.files.selection import select
from tensorkind.files.store import TensorFile, load
from tensorkind.files.streaming import Progress

# Explaining takes a tenth of a second a tensor, and a file's tensors tend to differ for one reason.
MAX_EXPLAINED = 10
_MAX_EXPLAINED_AGREEING = 3


@dataclass(frozen=True)
class FileDiff:
    """`a` is the reference. Metadata does not count towards the verdict, as many formats have none."""

    a: str
    b: str
    tensors: tuple[TensorDiff, ...]
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    changed_metadata: tuple[str, ...]

    @property
    def verdict(self) -> Verdict:
        verdicts = {tensor.verdict for tensor in self.tensors}
        if self.only_in_a or self.only_in_b or "differ" in verdicts:
            return "differ"
        return "agree" if "agree" in verdicts else "identical"

    @property
    def ok(self) -> bool:
        return self.verdict != "differ"

    def __bool__(self) -> bool:
        return self.ok


def diff(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    ulps: float | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    dtype: DTypeLike | None = None,
    shape: Sequence[int] | None = None,
    cluster: str | None = None,
    progress: Progress | None = None,
) -> FileDiff:
    """Pairs tensors by name and compares each of `b` with that of `a`. Tolerances are those of `compare`.

    A raw or text file takes its type and shape from `dtype` and `shape`, or else from the other file.
    """
    tolerance = Tolerance(rtol, atol, ulps)
    if not all(limit is None or limit >= 0 for limit in tolerance):
        raise InputError("A tolerance is negative or NaN; expected zero or more.")
    files = [load(path) if not _may_be_untyped(path) else None for path in (a, b)]
    first, second = _described((a, b), files, dtype, shape, include, exclude)
    chosen = select({*first, *second}, include, exclude) | {""}
    names_a, names_b = ([name for name in file if name in chosen] for file in (first, second))
    if len(names_a) == len(names_b) == 1 and (first.format.single or second.format.single or "" in names_a + names_b):
        pairs, names_a, names_b = [Pair(first.tensors[names_a[0]], second.tensors[names_b[0]])], [], []
        if first.untyped or second.untyped:
            pairs = [pairs[0].as_stored()]
    else:
        pairs = [Pair(first.tensors[name], second.tensors[name]) for name in names_a if name in second]
    if not pairs:
        raise InputError(f"Nothing to compare: {a} has {_listed(names_a)}, and {b} has {_listed(names_b)}.")

    if cluster is None:
        results = compare_pairs(pairs, tolerance, progress)
    else:
        results = _compare_shards(first, second, [pair.name for pair in pairs], tolerance, cluster, progress)
    differing = [at for at, result in enumerate(results) if result.verdict == "differ"]
    differing.sort(key=lambda at: results[at].severity, reverse=True)
    nearly = [at for at, result in enumerate(results) if result.verdict == "agree" and result.a_type == result.b_type]
    for at in differing[:MAX_EXPLAINED] + nearly[:_MAX_EXPLAINED_AGREEING]:
        results[at] = explained(pairs[at], results[at])
    keys = dict.fromkeys([*first.metadata, *second.metadata])
    return FileDiff(
        os.fspath(a),
        os.fspath(b),
        tuple(results),
        tuple(name for name in names_a if name not in second),
        tuple(name for name in names_b if name not in first),
        tuple(key for key in keys if first.metadata.get(key) != second.metadata.get(key)),
    )


def _may_be_untyped(path: str | os.PathLike[str]) -> bool:
    """Such a file is read last, so that text is parsed once, in the right type."""
    return formats.by_suffix(path) in (formats.RAW, formats.TEXT)


def _described(
    paths: tuple[str | os.PathLike[str], ...],
    files: list[TensorFile | None],
    dtype: DTypeLike | None,
    shape: Sequence[int] | None,
    include: Sequence[str],
    exclude: Sequence[str],
) -> tuple[TensorFile, TensorFile]:
    for side in sorted((0, 1), key=lambda side: formats.by_suffix(paths[side]) is formats.RAW):
        file, other = files[side], files[1 - side]
        if file is not None and not file.untyped:
            continue
        if dtype is not None or shape is not None:
            files[side] = _load_if_fitting(paths[side], dtype, shape, strict=True)
            continue
        names = select({*other, ""}, include, exclude) & set(other) if other is not None else set()
        if other is None or len(names) != 1 or other.format is formats.RAW:
            files[side] = load(paths[side])
            continue
        model = other.tensors[names.pop()]
        is_binary = formats.by_suffix(paths[side]) is formats.RAW or bool(
            file and any(t.opaque for t in file.tensors.values())
        )
        # Rounding text to a narrow float would hide how far it is from the other side.
        rounds = model.dtype.is_float and model.dtype.bits < 32 and not is_binary
        if other.untyped and not is_binary:
            files[side] = load(paths[side])
        else:
            files[side] = _load_if_fitting(paths[side], None if rounds else model.dtype, model.shape, strict=is_binary)
    first, second = files
    assert first is not None and second is not None
    return first, second


def _load_if_fitting(
    path: str | os.PathLike[str], dtype: DTypeLike | None, shape: Sequence[int] | None, *, strict: bool
) -> TensorFile:
    """Text that the other side's type or shape does not fit is read as it stands, and then differs."""
    for hinted_dtype, hinted_shape in [] if strict else [(dtype, shape), (None, shape)]:
        try:
            return load(path, dtype=hinted_dtype, shape=hinted_shape)
        except FileError:
            continue
    return load(path, dtype=dtype, shape=shape) if strict else load(path)


def _compare_shards(
    first: TensorFile,
    second: TensorFile,
    names: list[str],
    tolerance: Tolerance,
    cluster: str,
    progress: Progress | None,
) -> list[TensorDiff]:
    shards, paired = first.shards or second.shards, set(names)
    if not shards or first.untyped or second.untyped or first.format.single or second.format.single:
        raise InputError("--cluster shares out shards, so it needs two checkpoints, at least one of them sharded.")
    jobs = [[name for name in held if name in paired] for held in shards.values()]
    job = partial(_compare_named, first.path.absolute(), second.path.absolute(), tolerance)
    results: dict[str, TensorDiff] = {}
    with executor(cluster) as pool:
        for done, found in enumerate(ordered_map(pool, job, jobs, window=len(jobs)), 1):
            results |= {result.name: result for result in found}
            if progress:
                progress(done, len(jobs))
    return [results[name] for name in names]


def _compare_named(a: Path, b: Path, tolerance: Tolerance, names: list[str]) -> list[TensorDiff]:
    first, second = load(a), load(b)
    return compare_pairs([Pair(first.tensors[name], second.tensors[name]) for name in names], tolerance, None)


def _listed(names: list[str]) -> str:
    shown = ", ".join(f"{name!r:.80}" if name else "one tensor without a name" for name in names[:3])
    return shown + f" and {len(names) - 3} more" * (len(names) > 3) if names else "no tensors"
