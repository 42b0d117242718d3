"""Short names for a report's tensors, no two alike."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from tensorkind.checking.results import Result
from tensorkind.reports.text import printable, shorten

_PART = re.compile(r"[/;_]*(?:[^/;_]|_(?=\d))+|[/;_]+")


class Labels:
    """A long name loses first the parts that most of the model's names share, since those tell least."""

    def __init__(self, names: Iterable[str], width: int) -> None:
        parts = {name: _PART.findall(printable(name)) for name in names}
        uses = Counter(part for each in parts.values() for part in set(each))
        shortened = {name: _shortened(each, uses, width) for name, each in parts.items()}
        counts, numbered = Counter(shortened.values()), Counter[str]()
        self._labels = {}
        for name, label in shortened.items():
            numbered[label] += 1
            mark = f" #{numbered[label]}"
            self._labels[name] = label if counts[label] == 1 else shorten(label, width - len(mark)) + mark

    @classmethod
    def of(cls, result: Result, width: int) -> Labels:
        names = [name for layer in result.layers for name in (layer.candidate, layer.inner)]
        names += [found.candidate for found in result.ranges]
        names += [name for each in result.inputs for name in (each.reference, each.candidate)]
        names += [name for each in result.outputs for name in (each.reference, each.candidate)]
        return cls((name for name in names if name is not None), width)

    def __call__(self, name: str | None) -> str:
        return "(none)" if name is None else self._labels.get(name) or printable(name)

    def pair(self, reference: str | None, candidate: str | None) -> str:
        return self(reference) if reference == candidate else f"{self(reference)} → {self(candidate)}"


def _shortened(parts: list[str], uses: Counter[str], width: int) -> str:
    def joined(kept: set[int]) -> str:
        runs = groupby(range(len(parts)), kept.__contains__)
        return "".join("".join(parts[place] for place in run) if is_kept else "…" for is_kept, run in runs)

    kept = set(range(len(parts)))
    if len(joined(kept)) > width:
        # TFLite's converter joins the paths of all that it fused with semicolons. The first one tells most.
        kept = set(range(next((place for place, part in enumerate(parts) if place and ";" in part), len(parts))))
    for place in sorted(kept, key=lambda place: -uses[parts[place]])[:-1]:
        if len(joined(kept)) <= width:
            break
        kept.remove(place)
    return shorten(joined(kept), width)
