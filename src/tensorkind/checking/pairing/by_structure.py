"""Pairs the results of operators that do the same thing to paired tensors. No fault or noise can break such a pair."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product, takewhile

from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.pairing.layouts import layouts, reordered
from tensorkind.checking.pairing.likeness import likeness
from tensorkind.checking.pairing.matching import ALIKE_DB, Matching
from tensorkind.checking.pairing.pairs import Names, Pair
from tensorkind.checking.pairing.structure import INCIDENTAL, LANDMARKS, POINTWISE, share_layouts
from tensorkind.models.graph import PRODUCTS, Operator, Role

Chain = list[Operator]
_FOLLOWERS = (*POINTWISE, Role.LAYOUT, Role.RANDOM)


def _family(operator: Operator) -> Role:
    """Formats disagree on which products are depthwise, and on what is an activation."""
    return Role.DOT if operator.role in PRODUCTS else Role.ELEMENTWISE if operator.role in POINTWISE else operator.role


class StructuralPairing:
    def __init__(self, matching: Matching) -> None:
        self._matching, self._structures = matching, matching.structures
        self._same_format = self._structures[0].graph.is_written_like(self._structures[1].graph)
        self._doubted: set[Names] = set()  # proposals for which the values did not speak
        # Within one format, changes of layout pair by their type.
        self.can_isolate = not self._same_format and share_layouts(*(each.graph for each in self._structures))

    def follow(self, pairs: Iterable[Pair]) -> None:
        """Adds the pairs that follow from these, as far as the graphs match."""
        pending = deque(pairs)
        while pending:
            pair = pending.popleft()
            pending += self._step(pair, self._are_twins, incidental=True)
            pending += self._step(pair, self._are_twins, incidental=False)

    def bridge(self, group: Group) -> None:
        """Guesses a way past operators that differ in both form and values, and follows the graphs from there."""
        found = [pair for read in group.reads for pair in self._step(read, self._may_be_twins, incidental=False)]
        self.follow(found or self._before_landmarks(group))

    def isolate(self, group: Group) -> None:
        """Sets a layer apart from what comes before it in a group. In a shared layout, it reads the same tensor."""
        ours, theirs = (structure.graph for structure in self._structures)
        layers = [
            [op for op in span.having(*PRODUCTS) if graph.weight_count(op)]
            for graph, span in zip((ours, theirs), group.spans, strict=True)
        ]
        if len(layers[0]) == len(layers[1]) == 1 and self._are_twins(*(twins := (layers[0][0], layers[1][0]))):
            first, second = (s.operands(op)[0] for s, op in zip(self._structures, twins, strict=True))
            shapes = [
                s.example[n].shape for s, n in zip(self._structures, (first, second), strict=True) if n in s.observed
            ]
            if len(shapes) == 2 and shapes[0] == shapes[1]:
                self._matching.add(self._matching.between((first, second), None))

    def _are_twins(self, ours: Operator, theirs: Operator) -> bool:
        if ours.role in LANDMARKS:
            return _family(ours) is _family(theirs) and self._have_equal_weights(ours, theirs)
        return ours.type == theirs.type or (self._same_format and ours.kind == theirs.kind)

    def _may_be_twins(self, ours: Operator, theirs: Operator) -> bool:
        return _family(ours) is _family(theirs)

    def _have_equal_weights(self, ours: Operator, theirs: Operator) -> bool:
        counts = self._structures[0].graph.weight_count(ours), self._structures[1].graph.weight_count(theirs)
        return counts[0] == counts[1] or None in counts

    def _step(self, pair: Pair, are_alike: Callable[[Operator, Operator], bool], *, incidental: bool) -> list[Pair]:
        """Pairs the readers of a pair whose other operands are paired too."""
        heads: dict[frozenset[Names], tuple[Chain, Chain]] = defaultdict(lambda: ([], []))
        for side, structure in enumerate(self._structures):
            name = pair.names[side]
            readers = structure.readers(name) if incidental else self._readers_beyond(side, name)
            for operator in {reader.index: reader for reader in readers}.values():
                sources = [self._source(side, operand) for operand in structure.operands(operator)]
                is_open = operator.outputs and not all(self._matching.at(side, each) for each in operator.outputs)
                if is_open and all(sources) and incidental == (operator.role in INCIDENTAL):
                    heads[frozenset(source.names for source in sources if source)][side].append(operator)
        added: list[Pair] = []
        for ours, theirs in heads.values():
            options = [
                (a.index, b.index, found)
                for a, b in product(ours, theirs)
                if are_alike(a, b) and (found := self._proposals(a, b, pair))
            ]
            if len({a for a, _, _ in options}) < len(options) or len({b for _, b, _ in options}) < len(options):
                options = [options[place] for place in self._ranked([found[0] for _, _, found in options])]
            taken: tuple[set[int], set[int]] = (set(), set())
            for a, b, found in options:
                if a not in taken[0] and b not in taken[1]:
                    taken[0].add(a)
                    taken[1].add(b)
                    added += filter(self._matching.add, found)
                    self._matching.is_guessed |= any(each.names in self._doubted for each in found)
        return added

    def _ranked(self, pairs: Sequence[Pair]) -> list[int]:
        """Their places, the most alike first. Where values cannot tell, they stay in their order."""
        scores = [likeness(pair, self._matching.seen).variation_db for pair in pairs]
        self._doubted.update(pair.names for pair in pairs if max(scores) < ALIKE_DB)
        return sorted(range(len(pairs)), key=lambda place: -max(scores[place], 0))

    def _readers_beyond(self, side: int, name: str) -> Iterator[Operator]:
        """Its readers, looking through unpaired changes of layout."""
        pending = [name]
        for each in pending:
            for reader in self._structures[side].readers(each):
                if reader.role not in INCIDENTAL:
                    yield reader
                else:
                    pending += (n for n in reader.outputs[:1] if not self._matching.at(side, n) and n not in pending)

    def _before_layout(self, side: int, name: str) -> str:
        """The tensor that this one is a rearrangement of, or the first paired one on the way to it."""
        structure = self._structures[side]
        for _ in structure.places:  # a damaged model may hold a cycle
            writer = structure.writer(name)
            if self._matching.at(side, name) or not (
                writer and writer.role in INCIDENTAL and structure.operands(writer)
            ):
                break
            name = structure.operands(writer)[0]
        return name

    def _source(self, side: int, name: str) -> Pair | None:
        return self._matching.at(side, self._before_layout(side, name))

    def _chain(self, side: int, head: Operator) -> Chain:
        """An operator and those that follow from it alone, as a bias and an activation do."""
        structure, chain = self._structures[side], [head]
        while len(chain) < len(structure.places):
            name = chain[-1].outputs[0]
            readers = structure.readers(name)
            if self._matching.at(side, name) or structure.is_output(name) or len(readers) != 1:
                break
            if readers[0].role not in _FOLLOWERS or len(structure.operands(readers[0])) != 1 or not readers[0].outputs:
                break
            chain.append(readers[0])
        return chain

    def _proposals(self, ours: Operator, theirs: Operator, read: Pair) -> list[Pair]:
        if len(ours.outputs) > 1 and len(theirs.outputs) > 1:
            outputs = zip(ours.outputs, theirs.outputs, strict=False) if ours.kind == theirs.kind else ()
            return [pair for names in outputs if (pair := self._pair(names, read))]
        chains = self._chain(0, ours), self._chain(1, theirs)
        steps: Sequence[tuple[Operator, Operator]]
        # Within one format, a single other operator is a substitution, not another way of fusing.
        others = sum(a.kind != b.kind for a, b in zip(chains[0][1:], chains[1][1:], strict=False))
        if len(chains[0]) == len(chains[1]) and others <= self._same_format:
            steps = list(zip(*chains, strict=True))
        else:
            # A converter may have fused or split what follows, so only the ends correspond, if the same comes after.
            ends = [[op for op in chain if op.role is not Role.LAYOUT] for chain in chains]
            if not all(ends) or self._onward(0, ends[0][-1]) != self._onward(1, ends[1][-1]):
                return []
            ends = self._without_moved_scale(ends, chains, read)
            backwards = list(zip(ends[0][::-1], ends[1][::-1], strict=False))
            shared = len(list(takewhile(lambda step: step[0].kind == step[1].kind, backwards)))
            steps = backwards[: shared + 1][::-1]
        pairs = []
        for a, b in steps:
            pair = self._pair((a.outputs[0], b.outputs[0]), read)
            if pair and a.role is Role.LAYOUT and (read.axes or read.reshape or pair.axes or pair.reshape):
                continue  # the same reshape does other things to another layout
            pairs += [read := pair] if pair else []
        return pairs

    def _without_moved_scale(self, ends: list[Chain], chains: Sequence[Chain], read: Pair) -> list[Chain]:
        """A factor on one side alone, past a change of layout, belongs to what follows unless it was folded in.

        Exporters spread attention's scale over its queries and keys.
        """
        scales = [side for side in (0, 1) if len(ends[side]) > 1 and ends[side][-1].kind in ("mul", "div")]
        if len(scales) != 1 or not any(operator.role is Role.LAYOUT for operator in chains[scales[0]]):
            return ends
        pair = self._pair((ends[0][-1].outputs[0], ends[1][-1].outputs[0]), read)
        if pair and likeness(pair, self._matching.seen).variation_db >= ALIKE_DB:
            return ends
        shorter = [end[:-1] if side in scales else end for side, end in enumerate(ends)]
        pair = self._pair((shorter[0][-1].outputs[0], shorter[1][-1].outputs[0]), read)
        self._matching.is_guessed |= not pair or likeness(pair, self._matching.seen).variation_db < ALIKE_DB
        return shorter

    def _onward(self, side: int, operator: Operator) -> Counter[Role]:
        return Counter(map(_family, self._readers_beyond(side, operator.outputs[0])))

    def _pair(self, written: Names, read: Pair | None) -> Pair | None:
        ours, theirs = (structure.representative(n) for structure, n in zip(self._structures, written, strict=True))
        if ours is None or theirs is None:
            return None
        names = ours, theirs
        shapes = self._structures[0].example[ours].shape, self._structures[1].example[theirs].shape
        if read and shapes[0] == shapes[1] and not read.axes and self._same_format:
            return self._matching.between(names, None)
        inherited = read and read.axes and len(read.axes) == len(shapes[0]) and read.axes
        orders = layouts(*shapes, any_order=True)
        if inherited and reordered(shapes[0], inherited) == shapes[1]:
            orders = (inherited, *(axes for axes in orders if axes != inherited))
        options = [self._matching.between(names, axes) for axes in orders]
        if len(options) < 2 or likeness(options[0], self._matching.seen).variation_db >= ALIKE_DB:
            return next(iter(options), None)
        return options[self._ranked(options)[0]]

    def _before_landmarks(self, group: Group) -> list[Pair]:
        """Pairs the inputs of a group's first later layer that has as many weights on both sides."""
        for twins in product(*(span.having(*LANDMARKS) for span in group.spans)):
            ours, theirs = (s.operands(operator) for s, operator in zip(self._structures, twins, strict=True))
            if ours and theirs and self._are_twins(*twins):
                pair = self._pair((self._before_layout(0, ours[0]), self._before_layout(1, theirs[0])), None)
                if pair and self._matching.add(pair):
                    self._matching.is_guessed |= pair.names in self._doubted
                    return [pair]
        return []
