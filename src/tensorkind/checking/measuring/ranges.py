"""Where quantisation loses signal: each tensor's real range against the one that the candidate holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np

from tensorkind.checking.encoding import Encoding
from tensorkind.checking.masks import without_masks
from tensorkind.checking.measuring.cuts import Cuts
from tensorkind.checking.measuring.output_loss import error_in
from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.pairing.likeness import energy_of, spread_of, variation_of
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.pairing.structure import Span, Structure
from tensorkind.checking.sides.protocol import CANDIDATE, REFERENCE, Values
from tensorkind.checking.windows.scratch import Scratch
from tensorkind.checking.windows.walk import in_windows
from tensorkind.models.graph import TRANSPARENT, Graph, Operator, Role
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.compare import compare
from tensorkind.numerics.measures import decibels
from tensorkind.numerics.stats import Stats

_VALUES_AT_ONCE = 1 << 18


@dataclass(frozen=True, eq=False)
class RangeUse:
    """A tensor of one side, as a rule the reference, and the grid that the other side puts it on."""

    side: int
    name: str
    pair: Pair  # its own, or that of the tensor that it becomes a part of
    group: Group | None  # None for an input
    parts_db: float  # what is left of an input part by part, since its features may be of very different sizes
    is_bounded: bool  # a curve or a softmax wrote it, so other inputs would take it anywhere from 0 to 1
    spread: Stats = field(default_factory=Stats)
    clipped: int = 0
    clipping: float = 0.0  # the energy that clipping alone takes from it
    rounding: float = 0.0

    @property
    def grid(self) -> Encoding:
        return self.pair.ends[1 - self.side].grid

    @property
    def variation(self) -> float:
        return variation_of(self.spread) or energy_of(self.spread)

    @property
    def width(self) -> float:
        return self.spread.max - self.spread.min if self.spread.finite else 0.0


def range_uses(inputs: Sequence[Pair], groups: Sequence[Group], cuts: Cuts) -> list[RangeUse]:
    """Of the tensors that only one side quantises so, in execution order. Joined parts are also taken alone."""
    blanks = []
    for pair, group in (*((pair, None) for pair in inputs), *((group.pair, group) for group in groups)):
        side = REFERENCE if pair.candidate.grid.step else CANDIDATE
        structure, grid = cuts.structures[side], pair.ends[1 - side].grid
        if not grid.step or grid == pair.ends[side].grid or not np.isfinite(grid.limits[0]):
            continue
        for name in (pair.names[side], *(_parts(structure, group.spans[side]) if group else ())):
            parts_db = np.inf if group else error_in(pair, cuts.survey.seen).survival.parts_db
            writers = _last_working(structure.graph, name)
            is_bounded = bool(writers) and all(map(_writes_scores, writers))
            blanks.append(RangeUse(side, name, pair, group, parts_db, is_bounded))
    filled = {}
    for side in (REFERENCE, CANDIDATE):
        for blank, stored in _whole_values([use for use in blanks if use.side == side], side, cuts):
            filled[blank] = reduce(partial(_with_sample, cuts.structures[side].end(blank.name).encoding), stored, blank)
    return [filled[blank] for blank in blanks]


def _whole_values(uses: Sequence[RangeUse], side: int, cuts: Cuts) -> Iterator[tuple[RangeUse, list[Array]]]:
    """A sketch would miss the few large values that a range is there for."""
    survey, count = cuts.survey, len(cuts.survey.seen)
    windows = list(in_windows(uses, lambda use: count * survey.size(side, use.name)))
    supply = survey.whole(side, [{use.name for use in window} for window in windows], count)
    for window, samples in zip(windows, supply, strict=True):
        yield from ((use, [values[use.name] for values in samples]) for use in window)


def _with_sample(encoding: Encoding, use: RangeUse, stored: Array) -> RangeUse:
    real, grid = encoding.real(stored).astype(np.float32, copy=False), use.grid
    real = _numbers(without_masks(real, real)[1])
    for part in (real[start : start + _VALUES_AT_ONCE] for start in range(0, real.size, _VALUES_AT_ONCE)):
        held = np.clip(part, *grid.limits)
        lost = compare(held, part, rtol=0, atol=grid.step)
        use = replace(
            use,
            spread=use.spread.merge(spread_of(part)),
            clipped=use.clipped + lost.mismatches,
            clipping=use.clipping + lost.error_energy,
            rounding=use.rounding + compare(grid.rounded(held), held).error_energy,
        )
    return use


def _numbers(real: Array) -> Array:
    found = spread_of(real)
    return real.reshape(-1) if found.finite == found.count else real[np.isfinite(real)]


def _last_working(graph: Graph, name: str) -> list[Operator]:
    """The operators that gave a tensor its values, before they were moved or joined."""
    found, pending = [], [name]
    for each in pending:
        if (writer := graph.producers.get(each)) and writer.role in (*TRANSPARENT, Role.SELECT):
            pending += (n for n in writer.inputs if n in graph.activations and n not in pending)
        elif writer:
            found.append(writer)
    return found


def _writes_scores(operator: Operator) -> bool:
    return operator.role is Role.SOFTMAX or operator.kind in ("sigmoid", "tanh")


def holds_scores(graph: Graph, name: str) -> bool:
    """Whether some of a tensor's values come straight from a softmax or a saturating curve."""
    return any(map(_writes_scores, _last_working(graph, name)))


def _parts(structure: Structure, span: Span) -> Iterator[str]:
    """The tensors that a span ends by joining."""
    working = span.working
    if working and working[-1].role is Role.SELECT and len(operands := structure.operands(working[-1])) > 1:
        found = map(structure.representative, operands)
        yield from (name for name in found if name and not structure.end(name).encoding.is_exact)


def loss_without(ruined: Sequence[RangeUse], outputs: Sequence[str], cuts: Cuts) -> dict[str, float]:
    """What is left of the reference's outputs, in the places that change, if it quantises just these tensors."""
    reference = cuts.structures[REFERENCE]
    if not ruined or not cuts.sides[REFERENCE].cut:
        return {}
    changes: dict[str, list[tuple[Array, Array]]] = {name: [] for name in outputs}
    scratch, feeds = Scratch(), [(Values(), Values()) for _ in cuts.survey.seen]
    for use, stored in _whole_values(ruined, REFERENCE, cuts):
        encoding = reference.end(use.name).encoding
        for (plain, lost), values in zip(feeds, stored, strict=True):
            plain[use.name] = scratch.keep(values)
            lost[use.name] = scratch.keep(encoding.store(use.grid.rounded(encoding.real(values))))
    with cuts.load(REFERENCE, (use.name for use in ruined), outputs) as run:
        for sample, (plain, lost) in zip(cuts.survey.samples, feeds, strict=False):
            before, after = (run(sample.feeds[REFERENCE] | fed) | fed for fed in (plain, lost))
            for name in (name for name in outputs if before[name].shape == after[name].shape):
                actual, expected = without_masks(*(reference.end(name).encoding.real(s[name]) for s in (after, before)))
                changes[name].append((actual[moved := actual != expected], expected[moved]))
    left = {}
    for name, parts in changes.items():
        if parts and not reference.end(name).encoding.is_exact:
            actual, expected = (np.concatenate(side) for side in zip(*parts, strict=True))
            spread = spread_of(expected)
            left[name] = decibels(variation_of(spread) or energy_of(spread), compare(actual, expected).error_energy)
    return left
