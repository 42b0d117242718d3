"""Which tensor of one file is compared with which of the other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkind.files.diff.pairs import Pair, TensorDiff, explained
from tensorkind.files.selection import select
from tensorkind.files.store import TensorFile


@dataclass(frozen=True)
class Matching:
    pairs: list[Pair]
    only_in_a: list[str]
    only_in_b: list[str]
    explain: Callable[[Pair, TensorDiff], TensorDiff] = explained
    converted: bool = False  # one file's tensors were renamed and changed as a converter does it
    notes: tuple[str, ...] = ()
    doubt: str | None = None  # why comparing the pairs cannot settle whether the files agree


def by_name(first: TensorFile, second: TensorFile, include: Sequence[str], exclude: Sequence[str]) -> Matching:
    chosen = select({*first, *second}, include, exclude) | {""}
    names_a, names_b = ([name for name in file if name in chosen] for file in (first, second))
    if len(names_a) == len(names_b) == 1 and (first.format.single or second.format.single or "" in names_a + names_b):
        pair = Pair(first.tensors[names_a[0]], second.tensors[names_b[0]])
        return Matching([pair.as_stored() if first.untyped or second.untyped else pair], [], [])
    return Matching(
        [Pair(first.tensors[name], second.tensors[name]) for name in names_a if name in second],
        [name for name in names_a if name not in second],
        [name for name in names_b if name not in first],
    )
