"""Questions about the shape of one graph."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tensorkind.checking.pairing.pairs import End
from tensorkind.checking.sketch import Glimpse
from tensorkind.models.graph import PRODUCTS, TRANSPARENT, Graph, Operator, Role

# Operators that every converter keeps, whatever it fuses or splits around them.
LANDMARKS = (*PRODUCTS, Role.LOOKUP, Role.SOFTMAX)
POINTWISE = (Role.ELEMENTWISE, Role.CURVE)
# Converters add and remove these freely, to suit another layout or another rule for padding.
INCIDENTAL = (*TRANSPARENT, Role.PAD)
_BLAME_ORDER = (
    (Role.RANDOM,),
    PRODUCTS,
    LANDMARKS,
    (Role.OTHER, Role.DISCRETE),
    POINTWISE,
    (Role.SELECT, Role.PAD),
    (Role.LAYOUT,),
)


def share_layouts(first: Graph, second: Graph) -> bool:
    return first.lays_out_like(second) or second.lays_out_like(first)


@dataclass(frozen=True)
class Span:
    """The operators that compute a tensor from paired ones, and the paired ones that they read."""

    operators: Sequence[Operator]
    reads: Sequence[str]

    def having(self, *roles: Role) -> list[Operator]:
        return [operator for operator in self.operators if operator.role in roles]

    @cached_property
    def working(self) -> list[Operator]:
        """Without those that only pass values on."""
        return [operator for operator in self.operators if operator.role not in INCIDENTAL]

    @property
    def kinds(self) -> list[str]:
        return ["product" if operator.role in PRODUCTS else operator.kind for operator in self.working]

    @property
    def main(self) -> Operator:
        """The one that does the most."""
        return next((found[0] for roles in _BLAME_ORDER if (found := self.having(*roles))), self.operators[-1])


class Structure:
    """A graph, with one run's tensors as an example of their shapes and types.

    Changes of type come and go with quantisation, so tensors that differ only in type count as one: their `origin`.
    """

    def __init__(self, graph: Graph, example: Glimpse) -> None:
        self.graph, self.example = graph, example
        self.places = dict(graph.activations)
        for name in () if graph.operators else example:
            self.places.setdefault(name, len(self.places))
        self.observed = {name for name in example if name in self.places}
        self._ends: dict[str, End] = {}
        self._origins: dict[str, str] = {}
        self._copies: dict[str, list[str]] = defaultdict(list)
        self._readers: dict[str, list[Operator]] = defaultdict(list)
        for operator in graph.operators:
            if operator.role is Role.CONVERT and operator.inputs and operator.inputs[0] in self.places:
                self._origins |= dict.fromkeys(operator.outputs, self.origin(operator.inputs[0]))
                self._copies[self.origin(operator.inputs[0])] += operator.outputs[:1]
            elif operator.role is not Role.SHAPE:
                for name in self.operands(operator):
                    self._readers[name].append(operator)

    def end(self, name: str) -> End:
        if name not in self._ends:
            self._ends[name] = End.of(self.graph, name, self.example[name])
        return self._ends[name]

    def origin(self, name: str) -> str:
        return self._origins.get(name, name)

    def operands(self, operator: Operator) -> list[str]:
        """The origins of the activations that it reads."""
        return list(dict.fromkeys(self.origin(name) for name in operator.inputs if name in self.places))

    def readers(self, name: str) -> Sequence[Operator]:
        """The operators that compute with a tensor's values, in whichever type."""
        return self._readers.get(self.origin(name), ())

    def writer(self, name: str) -> Operator | None:
        return self.graph.producers.get(self.origin(name))

    def representative(self, name: str) -> str | None:
        """The observed tensor at which to pair these values: the last one that all their readers get them from."""
        name = origin = self.origin(name)
        found = name if name in self.observed else None
        for copy in self._copies.get(origin, ()):
            consumers = [op for op in self.graph.consumers.get(name, []) if op.role is not Role.SHAPE]
            if len(consumers) == 1 and copy in consumers[0].outputs and name not in self.graph.source.outputs:
                name = copy
            if copy in self.observed and (name == copy or found is None):
                found = copy
        return found

    def is_output(self, name: str) -> bool:
        return self.origin(name) in self._output_origins

    def span(self, name: str, boundary: Collection[str]) -> Span:
        return Span(*self.graph.upstream([name], boundary, self.places.__contains__))

    def precedes(self, earlier: NDArray[np.intp] | int, later: NDArray[np.intp] | np.intp | int) -> NDArray[np.bool_]:
        """By place; either may be an array."""
        return np.asarray((self._ancestors[later, earlier >> 3] >> (earlier & 7)) & 1, np.bool_)

    def places_of(self, names: Iterable[str]) -> NDArray[np.intp]:
        return np.array([self.places[name] for name in names], np.intp)

    @cached_property
    def _output_origins(self) -> set[str]:
        return set(map(self.origin, self.graph.source.outputs))

    @cached_property
    def _ancestors(self) -> NDArray[np.uint8]:
        """A row of bits for each activation."""
        rows = np.zeros((len(self.places), len(self.places) // 8 + 1), np.uint8)
        for operator in self.graph.operators:
            for written in (self.places[name] for name in operator.outputs if name in self.places):
                for read in (self.places[name] for name in operator.inputs if name in self.places):
                    rows[written] |= rows[read]
                    rows[written, read >> 3] |= 1 << (read & 7)
        return rows


Structures = tuple[Structure, Structure]
