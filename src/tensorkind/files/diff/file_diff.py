"""Compares two tensor files of any formats, tensor by tensor, as a stream."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tensorkind.dtypes import DTypeLike
from tensorkind.errors import FileError, InputError
from tensorkind.files.atomic import PathLike
from tensorkind.files.diff.matching import Matching, by_name
from tensorkind.files.diff.pairs import Pair, TensorDiff, Tolerance, Verdict, compare_pairs
from tensorkind.files.formats import table as formats
from tensorkind.files.limits import blaming
from tensorkind.files.locate import locate
from tensorkind.files.selection import select
from tensorkind.files.store import TensorFile, load
from tensorkind.files.tensors import Tensor
from tensorkind.jobs import Progress, executor, ordered_map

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
    weights_only: bool = False  # a file is a model, whose operators were not looked at
    notes: tuple[str, ...] = ()
    doubt: str | None = None  # why the verdict is inconclusive

    @property
    def verdict(self) -> Verdict:
        if self.doubt:
            return "inconclusive"
        verdicts = {tensor.verdict for tensor in self.tensors}
        if self.only_in_a or self.only_in_b or "differ" in verdicts:
            return "differ"
        return "agree" if "agree" in verdicts else "identical"

    @property
    def ok(self) -> bool:
        return self.verdict in ("identical", "agree")

    def __bool__(self) -> bool:
        return self.ok


def diff(
    a: PathLike,
    b: PathLike,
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
    **text: Any,
) -> FileDiff:
    """Pairs tensors by name and compares each of `b` with that of `a`. Tolerances are those of `compare`.

    A raw or text file takes its type and shape from `dtype` and `shape`, or else from the other file. `text` is
    as for `load`. Against a GGUF file, a checkpoint's tensors are renamed and changed as llama.cpp's converter does it.
    """
    tolerance = Tolerance(rtol, atol, ulps)
    if not all(limit is None or limit >= 0 for limit in tolerance):
        raise InputError("A tolerance is negative or NaN; expected zero or more.")
    first, second = _load_both((a, b), dtype, shape, text, lambda names: select({*names, ""}, include, exclude))
    matching = _matching(first, second, include, exclude)
    pairs, names_a, names_b = matching.pairs, matching.only_in_a, matching.only_in_b
    if not pairs:
        remedy = " diff compares weights by name; `tensorkind check` compares what two models compute."
        found = f"{a} has {_listed(names_a)}, and {b} has {_listed(names_b)}."
        raise InputError(f"Nothing to compare: {found}{remedy if first.format.model and second.format.model else ''}")

    if cluster is None:
        results = compare_pairs(pairs, tolerance, progress)
    elif matching.converted:
        raise InputError("--cluster shares out shards by their tensors' names, which a GGUF file does not keep.")
    else:
        results = _compare_shards(first, second, [pair.name for pair in pairs], tolerance, cluster, progress)
    differing = [at for at, result in enumerate(results) if result.verdict == "differ"]
    differing.sort(key=lambda at: results[at].severity, reverse=True)
    nearly = [at for at, result in enumerate(results) if result.verdict == "agree" and result.a_type == result.b_type]
    for at in differing[:MAX_EXPLAINED] + nearly[:_MAX_EXPLAINED_AGREEING]:
        results[at] = matching.explain(pairs[at], results[at])
    if matching.converted:
        results = [replace(result, b_name=pair.b.name) for pair, result in zip(pairs, results, strict=True)]
    keys = {} if matching.converted else dict.fromkeys([*first.metadata, *second.metadata])
    return FileDiff(
        os.fspath(a),
        os.fspath(b),
        tuple(results),
        tuple(names_a),
        tuple(names_b),
        tuple(key for key in keys if first.metadata.get(key) != second.metadata.get(key)),
        first.format.model or second.format.model,
        matching.notes,
        matching.doubt,
    )


def _matching(first: TensorFile, second: TensorFile, include: Sequence[str], exclude: Sequence[str]) -> Matching:
    if (flipped := first.format is formats.GGUF) != (second.format is formats.GGUF):
        from tensorkind.files.diff.gguf_matching import match

        checkpoint, gguf = (second, first) if flipped else (first, second)
        if found := match(checkpoint, gguf, include, exclude, flipped=flipped):
            return found
    return by_name(first, second, include, exclude)


def _load_both(
    paths: tuple[PathLike, PathLike],
    dtype: DTypeLike | None,
    shape: Sequence[int] | None,
    text: dict[str, Any],
    choose: Callable[[TensorFile], set[str]],
) -> tuple[TensorFile, TensorFile]:
    """The file that says more about itself is read first, so that it can describe the other."""
    flat = (formats.TEXT, formats.RAW)
    kinds = {path: _format_of(path) for path in paths}
    has_text = formats.TEXT in kinds.values()

    def load_described(path: PathLike, other: TensorFile | None) -> TensorFile:
        kind = kinds[path]
        # Where neither file is text, `load` refuses the options.
        read = partial(load, path, mmap=True, **(text if kind is formats.TEXT or not has_text else {}))
        file = None if kind in flat else read()
        if file is not None and not file.untyped:
            return file
        if dtype is not None or shape is not None:
            return read(dtype=dtype, shape=shape)
        models = [] if other is None else [other.tensors[name] for name in choose(other) if name in other]
        if other is None or len(models) != 1:
            return read()
        if kind is formats.RAW or any(t.opaque for t in (file.tensors.values() if file else ())):
            return read(dtype=models[0].dtype, shape=models[0].shape)
        return _load_text_like(read, models[0], with_type=not other.untyped)

    ranks = [(None, formats.TEXT, formats.RAW).index(kind if kind in flat else None) for kind in map(kinds.get, paths)]
    order = -1 if ranks[0] > ranks[1] else 1
    leader = load_described(paths[::order][0], None)
    follower = load_described(paths[::order][1], leader)
    if leader.untyped and not follower.untyped:
        leader = load_described(paths[::order][0], follower)
    return (leader, follower) if order > 0 else (follower, leader)


def _format_of(path: PathLike) -> formats.Format | None:
    """A checkpoint may be named as a raw file is."""
    found = formats.by_suffix(path)
    with blaming(path):
        return formats.for_reading(locate(path)) if found is formats.RAW else found


def _load_text_like(read: Callable[..., TensorFile], model: Tensor, *, with_type: bool) -> TensorFile:
    """Text that the other side's type or shape does not fit is read as it stands, and then differs."""
    # Rounding text to a narrow float would hide how far it is from the other side.
    rounds = model.dtype.is_float and model.dtype.bits < 32
    for dtype in [model.dtype, None] if with_type and not rounds else [None]:
        with suppress(FileError):
            return read(dtype=dtype, shape=model.shape)
    return read()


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
    first, second = load(a, mmap=True), load(b, mmap=True)
    return compare_pairs([Pair(first.tensors[name], second.tensors[name]) for name in names], tolerance, None)


def _listed(names: list[str]) -> str:
    shown = ", ".join(f"{name!r:.80}" if name else "one tensor without a name" for name in names[:3])
    return shown + f" and {len(names) - 3} more" * (len(names) > 3) if names else "no tensors"
