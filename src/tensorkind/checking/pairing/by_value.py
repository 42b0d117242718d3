"""Pairs inner tensors whose values are alike. Names do not survive conversion; values do.

Each tensor is reduced to a few hundred values, so that all pairs of one size cost one matrix product.
Only a tensor's nearest few are compared in full.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorkind.checking.encoding import Encoding
from tensorkind.checking.masks import masked
from tensorkind.checking.pairing.layouts import Axes, Shape, layouts
from tensorkind.checking.pairing.likeness import likeness
from tensorkind.checking.pairing.matching import ALIKE_DB, Matching
from tensorkind.checking.pairing.pairs import End, Names, Pair
from tensorkind.checking.pairing.structure import Structures
from tensorkind.dtypes import Kind, dtype
from tensorkind.models.graph import Role
from tensorkind.numerics.arrays import Array

_SKETCH_SIZE, _ROWS_AT_ONCE, _NEAREST = 256, 256, 4
# A few numbers can be alike by chance, so those have to be all but equal; and so have counts and indices.
_FEW_VALUES, _EQUAL_DB = 16, 60.0
_FLOAT32_DB = 120.0  # beyond this, only the order of summing tells two matches apart


class _Sketches:
    """One side's unpaired tensors, by shape."""

    def __init__(self, matching: Matching, side: int, *, as_stored: bool) -> None:
        structure, self._samples = matching.structures[side], [sample[side] for sample in matching.seen]
        self._ends: dict[str, End] = {}
        self._cache: dict[tuple[Shape, Axes], Array] = {}
        self.by_shape: dict[Shape, list[str]] = defaultdict(list)
        unpaired = (name for name in structure.places if name in structure.observed and not matching.at(side, name))
        fed = {spec.name for spec in structure.graph.inputs}
        for name in (name for name in unpaired if structure.representative(name) == name and name not in fed):
            values = self._samples[0][name]
            is_steady = all(name in sample and sample[name].shape == values.shape for sample in self._samples)
            if values.size and is_steady and dtype(values.dtype).kind not in (Kind.STRING, Kind.COMPLEX):
                end = structure.end(name)
                self._ends[name] = replace(end, encoding=Encoding(end.encoding.dtype)) if as_stored else end
                self.by_shape[values.shape].append(name)

    def matrix(self, shape: Shape, axes: Axes) -> Array:
        """A row for each tensor of the shape."""
        if (shape, axes) not in self._cache:
            count = max(_SKETCH_SIZE // len(self._samples), 8)
            self._cache[shape, axes] = np.array([self._sketch(name, axes, count) for name in self.by_shape[shape]])
        return self._cache[shape, axes]

    def _sketch(self, name: str, axes: Axes, count: int) -> Array:
        """Zeros, which resemble nothing, for an order of axes that was not kept."""
        parts = (self._ends[name].sampled(sample[name], axes, count) for sample in self._samples)
        real = np.concatenate([np.zeros(count) if part is None else part for part in parts])
        where = masked(real, real)
        return np.where(np.isfinite(real) if where is None else np.isfinite(real) & ~where, real, 0).astype(np.float64)


def _keeps_no_scales(structures: Structures) -> bool:
    """Whether one side is quantised but does not say how, so that only stored values can be compared."""
    kinds = []
    for structure in structures:
        specs = (spec for name, spec in structure.graph.specs.items() if name in structure.observed)
        narrow = [spec for spec in specs if spec.dtype.is_integer and spec.dtype.bits <= 16]
        kinds.append(any(spec.quantization for spec in narrow) if narrow else None)
    return set(kinds) == {True, False}


def _nearest(matching: Matching) -> Iterator[tuple[Names, Axes]]:
    """For each of the candidate's unpaired tensors, the reference's few that correlate best."""
    structures, as_stored = matching.structures, _keeps_no_scales(matching.structures)
    ours, theirs = (_Sketches(matching, side, as_stored=as_stored) for side in (0, 1))
    any_order = not structures[0].graph.is_written_like(structures[1].graph)
    may_reorder = any_order or any(pair.axes for pair in matching.pairs)
    by_size = defaultdict(list)
    for shape in ours.by_shape:
        by_size[math.prod(shape)].append(shape)
    for shape, names in theirs.by_shape.items():
        views = [
            (other, axes)
            for other in by_size[math.prod(shape)]
            for axes in layouts(other, shape, any_order=any_order)
            if axes is None or other != shape or may_reorder
        ]
        if not views:
            continue
        columns = [(name, axes) for other, axes in views for name in ours.by_shape[other]]
        reference = np.concatenate([ours.matrix(*view) for view in views])
        # Among equals, such as the outputs of a run of no-ops, those as far through their graph come first.
        progress = structures[0].places_of(name for name, _ in columns) / len(structures[0].places)
        for start in range(0, len(names), _ROWS_AT_ONCE):
            block = theirs.matrix(shape, None)[start : start + _ROWS_AT_ONCE]
            with np.errstate(all="ignore"):
                energies = np.square(block).sum(1)[:, np.newaxis] + np.square(reference).sum(1)
                shares = np.maximum(1 - 2 * block @ reference.T / energies, 10 ** (-_FLOAT32_DB / 10))
            for name, row in zip(names[start:], shares, strict=False):
                near = np.flatnonzero(row < 0.5)  # unrelated tensors have 1
                here = structures[1].places[name] / len(structures[1].places)
                for column in near[np.lexsort((np.abs(progress[near] - here), row[near]))[:_NEAREST]]:
                    yield (columns[column][0], name), columns[column][1]


def pair_by_value(matching: Matching, least_db: float = ALIKE_DB) -> list[Pair]:
    """Adds the best matches first, as far as the order of the graphs allows, and returns them."""
    ranked = []
    for names, axes in _nearest(matching):
        pair = matching.between(names, axes)
        writers = [structure.writer(name) for structure, name in zip(matching.structures, names, strict=True)]
        moves = sum(bool(writer and writer.role is Role.LAYOUT) for writer in writers)
        is_few = matching.seen[0][0][names[0]].size * len(matching.seen) < _FEW_VALUES
        db = min(likeness(pair, matching.seen).variation_db, _FLOAT32_DB)
        # A wrong transpose would pair under another order of axes, and pass the blame to the next operator.
        if db >= (_EQUAL_DB if is_few or pair.is_counted else least_db) and not (axes and moves == len(writers)):
            # Of equals, an operator's own result comes before a reshape of it, and a later one before an earlier.
            places = (-structure.places[name] for structure, name in zip(matching.structures, names, strict=True))
            ranked.append(((-round(db), moves, *places), pair))
    return [pair for _, pair in sorted(ranked, key=lambda entry: entry[0]) if matching.add(pair)]
