"""Pairs by structure what a fault keeps from pairing by value. Own errors then bear a guess out or refute it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import product

import numpy as np

from tensorkind.checking.encoding import TRANSPARENT
from tensorkind.checking.inner.groups import Group
from tensorkind.checking.inner.matching import Order, Seen, Structures, accumulated_db, is_rearrangement, link_between
from tensorkind.checking.inner.structure import LANDMARKS, POINTWISE, PRODUCTS, Span
from tensorkind.checking.links import Link, are_comparable, layouts, reordered
from tensorkind.models.graph import Operator, Role
from tensorkind.numerics.compare import compare

# What may lie between a paired tensor and the operators to be matched: as little as will do.
_SKIPPABLE: tuple[tuple[Role, ...], ...] = (
    (Role.CONVERT,),
    (*TRANSPARENT, Role.PAD),
    (*TRANSPARENT, Role.PAD, Role.SELECT, *POINTWISE),
)
_RESEMBLANCE_DB = 3.0


class Guesser:
    def __init__(
        self, structures: Structures, seen: Seen, links: Sequence[Link], banned: Collection[tuple[str, str]]
    ) -> None:
        self._structures, self._seen, self._banned = structures, seen, banned
        self._by_name = [{link.names[side]: link for link in links} for side in (0, 1)]
        self._order = Order(structures, links)
        self._same_format = structures[0].graph.source.format == structures[1].graph.source.format

    def inside(self, group: Group) -> list[Link]:
        """Links for the first operators of a group that the two sides have in common."""
        for skippable in _SKIPPABLE:
            if found := self._twins(group, skippable, None):
                return found
        return self._before_twins(group)

    def hidden(self, group: Group) -> list[Link]:
        """Links for layers with different values inside a group that looks healthy, as behind a saturated softmax."""
        if min(len(span.having(*LANDMARKS, Role.OTHER, Role.DISCRETE)) for span in group.spans) < 2:
            return []
        twins = self._twins(group, _SKIPPABLE[1], LANDMARKS) or self._twins(group, _SKIPPABLE[2], LANDMARKS)
        return [link for link in twins if not self._is_rearranged(link)]

    def moved(self, link: Link) -> Link | None:
        """The link moved past the bias or activation that only one side goes on to apply."""
        ends = [self._chain(side, link.names[side], linked_start=True)[0][-1] for side in (0, 1)]
        is_free = all(ends[side] == link.names[side] or ends[side] not in self._by_name[side] for side in (0, 1))
        return self._link((ends[0], ends[1]), [link]) if is_free and tuple(ends) != link.names else None

    def _twins(self, group: Group, skippable: Collection[Role], roles: Collection[Role] | None) -> list[Link]:
        heads = [list(self._heads(side, group.spans[side], skippable)) for side in (0, 1)]
        options = []
        for (ours, our_reads), (theirs, their_reads) in product(*heads):
            if our_reads == their_reads and self._are_alike(ours, theirs) and (roles is None or ours.role in roles):
                for outputs in zip(ours.outputs, theirs.outputs, strict=False):
                    if (names := self._ends(outputs)) and (link := self._link(names, group.reads)):
                        options.append((self._weight_count(0, ours) != self._weight_count(1, theirs), link))
        ranked = sorted(
            options, key=lambda option: (option[0], -max(accumulated_db(option[1], self._seen), _RESEMBLANCE_DB))
        )
        return [link for _, link in ranked if self._order.add(link)]

    def _before_twins(self, group: Group) -> list[Link]:
        """Where the first operators are not alike, as an LSTM and its unrolled form, the input of a later layer."""
        layers = [[(self._weight_count(side, op), op) for op in group.spans[side].having(*PRODUCTS)] for side in (0, 1)]
        counts = [Counter(count for count, _ in side) for side in layers]
        for (count, ours), (other, theirs) in product(*layers):
            if count and count == other and counts[0][count] == counts[1][count] == 1:
                names = ours.inputs[0], theirs.inputs[0]
                is_observed = all(name in s.observed for s, name in zip(self._structures, names, strict=True))
                if is_observed and (link := self._link(names, ())) and self._order.add(link):
                    return [link]
        return []

    def _heads(
        self, side: int, span: Span, skippable: Collection[Role]
    ) -> Iterator[tuple[Operator, frozenset[tuple[str, str]]]]:
        """The operators that read nothing but paired tensors, with the links that they read."""
        structure = self._structures[side]
        origins = {name: frozenset([self._by_name[side][name].names]) for name in span.reads}
        for operator in span.operators:
            operands = structure.operands(operator)
            if all(name in origins for name in operands):
                reads = frozenset[tuple[str, str]]().union(*(origins[name] for name in operands))
                if operator.role in skippable and len(reads) == 1:
                    origins |= dict.fromkeys(operator.outputs, reads)
                else:
                    yield operator, reads

    def _are_alike(self, ours: Operator, theirs: Operator) -> bool:
        if ours.role in LANDMARKS:
            return ours.role is theirs.role or (ours.role in PRODUCTS and theirs.role in PRODUCTS)
        if ours.role in POINTWISE:
            operands = [len(s.operands(op)) for s, op in zip(self._structures, (ours, theirs), strict=True)]
            return theirs.role in POINTWISE and operands[0] == operands[1]
        return (
            ours.type == theirs.type if self._same_format else ours.role is theirs.role and ours.role is not Role.LAYOUT
        )

    def _weight_count(self, side: int, operator: Operator) -> int | None:
        structure = self._structures[side]
        weights = structure.weights(operator) if operator.role in PRODUCTS else []
        return structure.graph.specs[weights[0]].size if weights else None

    def _chain(self, side: int, name: str, *, linked_start: bool = False) -> tuple[list[str], tuple[str, ...]]:
        """The observed tensors in a chain, and its operators' types."""
        structure, linked = self._structures[side], self._by_name[side]
        steps = structure.chain(name, linked) if linked_start or name not in linked else [(name, None)]
        names = [each for each, _ in steps if each in structure.observed]
        if not linked_start:
            working = [place for place, (each, op) in enumerate(steps) if op and not self._only_moves(side, each, op)]
            # Trailing reshapes need not correspond.
            last = next((each for each, _ in steps[max(working, default=0) :] if each in structure.observed), None)
            names = names[: names.index(last) + 1] if last else names
        return names, tuple(op.type for _, op in steps if op and op.role not in TRANSPARENT)

    def _only_moves(self, side: int, name: str, operator: Operator) -> bool:
        structure = self._structures[side]
        if operator.role is Role.LAYOUT and name in structure.observed:
            return is_rearrangement(structure, self._seen[0][side], name)
        return operator.role in TRANSPARENT

    def misleading_read(self, group: Group) -> Link | None:
        """The link before a group whose candidate side only reshapes: what it lacks, the operator before it lacks."""
        ours, theirs = group.spans
        only_moves = all(self._only_moves(1, operator.outputs[0], operator) for operator in theirs.operators)
        if not only_moves or len(group.reads) != 1:
            return None
        read = group.reads[0]
        producer = self._structures[1].graph.producers.get(read.candidate.name)
        # A wrong transpose pairs under another order of axes, and shows only when its result is reshaped.
        is_absorbed = read.axes is not None and producer is not None and producer.role is Role.LAYOUT
        return read if is_absorbed or ours.having(*POINTWISE) else None

    def _ends(self, outputs: tuple[str, str]) -> tuple[str, str] | None:
        """Where two operators' results correspond: at once if the same follows both, else after whatever is fused."""
        (ours, our_types), (theirs, their_types) = (self._chain(side, outputs[side]) for side in (0, 1))
        if not (ours and theirs):
            return None
        in_step = our_types == their_types and len(ours) == len(theirs)
        names = (ours[0], theirs[0]) if in_step else (ours[-1], theirs[-1])
        return None if any(name in linked for name, linked in zip(names, self._by_name, strict=True)) else names

    def _link(self, names: tuple[str, str], neighbours: Sequence[Link]) -> Link | None:
        shapes = [side[name].shape for side, name in zip(self._seen[0], names, strict=True)]
        orders = layouts(shapes[0], shapes[1], any_order=not self._same_format)
        if names in self._banned or not orders:
            return None
        inherited = [
            link.axes
            for link in neighbours
            if link.axes and len(link.axes) == len(shapes[0]) and reordered(shapes[0], link.axes) == shapes[1]
        ]
        links = [link_between(self._structures, self._seen, names, axes) for axes in (*inherited[:1], *orders)]
        if not are_comparable(links[0].reference.encoding, links[0].candidate.encoding):
            return None
        if self._same_format and shapes[0] == shapes[1] and not inherited:
            return links[0]
        return max(links, key=lambda link: max(accumulated_db(link, self._seen), _RESEMBLANCE_DB))

    def _is_rearranged(self, link: Link) -> bool:
        """The same values in an order that no change of axes gives, as with the gates of an LSTM."""
        aligned = link.aligned(*(side[name] for side, name in zip(self._seen[0], link.names, strict=True)))
        enough_db = 15 if link.coarser.step else 40
        return aligned is None or compare(*(np.sort(side, axis=None) for side in aligned)).snr_db > enough_db
