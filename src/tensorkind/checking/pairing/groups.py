"""An operator, or the several that lie between paired tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.pairing.structure import POINTWISE, Span, Structures
from tensorkind.models.graph import PRODUCTS, Operator, Role


@dataclass(frozen=True)
class Group:
    pair: Pair  # what it writes
    spans: tuple[Span, Span]  # one is empty if that side's operators are not known
    reads: tuple[Pair, ...]

    @cached_property
    def key(self) -> tuple[object, ...]:
        return tuple((pair.names, pair.axes) for pair in (self.pair, *self.reads))

    @property
    def operators(self) -> tuple[tuple[int, ...], ...]:
        """Each side's, by index."""
        return tuple(tuple(operator.index for operator in span.operators) for span in self.spans)

    @property
    def shown(self) -> int:
        """The side whose operators a report names: the candidate, unless it has none here."""
        return int(bool(self.spans[1].operators))

    @property
    def is_mirrored(self) -> bool:
        return self.spans[0].kinds == self.spans[1].kinds

    @property
    def dropped(self) -> Operator | None:
        """An activation that the reference starts or ends with, and of which the candidate has no trace."""
        ours, theirs = (span.working for span in self.spans)
        is_bare = theirs and not any(op.activation or op.bounds or op.role is Role.CURVE for op in theirs)
        # A quantised range may stand for a clamp, and a curve may be spelt out in arithmetic.
        if is_bare and ours and (ours[-1].role is Role.CURVE or (ours[-1].bounds and not self.pair.coarser.step)):
            ends_before = theirs[-1].role in PRODUCTS or self.spans[0].kinds[:-1] == self.spans[1].kinds
            is_alone = not ours[-1].activation and len(theirs) < len(ours) and ends_before
            return ours[-1] if is_alone else None
        is_lacking = ours and theirs and ours[0].role in POINTWISE and theirs[0].role not in POINTWISE
        return ours[0] if is_lacking and len(ours[0].inputs) == 1 else None

    def has(self, *roles: Role) -> bool:
        return not self._roles.isdisjoint(roles)

    @cached_property
    def _roles(self) -> set[Role]:
        return {operator.role for span in self.spans for operator in span.operators}


def groups_of(structures: Structures, pairs: Sequence[Pair]) -> list[Group]:
    """In execution order."""
    by_name = [{pair.names[side]: pair for pair in pairs} for side in (0, 1)]
    groups = []
    for pair in pairs:
        ours, theirs = (structures[side].span(pair.names[side], by_name[side]) for side in (0, 1))
        is_computed = all(name in structure.places for structure, name in zip(structures, pair.names, strict=True))
        if is_computed and (ours.operators or theirs.operators):
            reads = [*(by_name[0][name] for name in ours.reads), *(by_name[1][name] for name in theirs.reads)]
            groups.append(Group(pair, (ours, theirs), tuple({read.names: read for read in reads}.values())))
    side = int(bool(structures[1].graph.operators))
    return sorted(groups, key=lambda group: structures[side].places[group.pair.names[side]])
