"""Cut copies of both models. In one, whatever read a paired tensor reads a new input instead."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.pairing.structure import Structures
from tensorkind.checking.sides.protocol import CANDIDATE, REFERENCE, Sample, Sides, Values
from tensorkind.dtypes import TensorSpec
from tensorkind.models.graph import Role
from tensorkind.numerics.arrays import Array

Run = Callable[[Values], Values]


def lead_of(sides: Sides) -> int:
    """The side that supplies the tensors: the reference, unless the candidate cannot be fed them."""
    return REFERENCE if sides[CANDIDATE].cut else CANDIDATE


class Cuts:
    def __init__(self, sides: Sides, structures: Structures) -> None:
        self.sides, self.structures = sides, structures
        self.lead = lead_of(sides)
        self.follower = 1 - self.lead
        self.is_lead_fixed = sides[self.lead].cut is None
        self._sized_by_values: list[set[str]] = [set(), set()]
        for structure, tainted in zip(structures, self._sized_by_values, strict=True):
            for operator in structure.graph.operators:
                if operator.role is Role.DISCRETE or not tainted.isdisjoint(operator.inputs):
                    tainted.update(operator.outputs)

    def load(
        self, side: int, fed: Iterable[str], outputs: Sequence[str], constants: Mapping[Hashable, Array] | None = None
    ) -> AbstractContextManager[Run]:
        structure, cut = self.structures[side], self.sides[side].cut
        assert cut
        specs = {}
        for name in fed:
            declared = structure.graph.specs.get(name)
            if name in structure.graph.producers and not (declared and declared.container):
                shape = structure.example[name].shape
                is_free = name in self._sized_by_values[side]
                specs[name] = TensorSpec(structure.end(name).encoding.dtype, (None,) * len(shape) if is_free else shape)
        return cut(outputs, specs, constants or {})

    def can_feed(self, pair: Pair) -> bool:
        """Two outputs may be paired though their shapes conflict."""
        return pair.aligned(*(s.example[name] for s, name in zip(self.structures, pair.names, strict=True))) is not None

    def feeds(self, pairs: Iterable[Pair], sample: Sample, lead: Values) -> tuple[Values, Values]:
        """The lead's tensors for both cut models, as the nearest real values that both can hold."""
        feeds = dict(sample.feeds[0]), dict(sample.feeds[1])
        for pair in pairs:
            value = lead[pair.names[self.lead]]
            if self.lead == REFERENCE:
                value = value if self.is_lead_fixed else pair.shared(value)
                feeds[CANDIDATE][pair.candidate.name] = pair.to_candidate(value)
            else:
                feeds[REFERENCE][pair.reference.name] = pair.to_reference(value)
            feeds[self.lead][pair.names[self.lead]] = value
        return feeds
