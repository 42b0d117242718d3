"""Questions about one graph's shape that pairing and judging ask."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tensorkind.checking.encoding import TRANSPARENT
from tensorkind.checking.links import End
from tensorkind.checking.sides import Values
from tensorkind.models.graph import Graph, Operator, Role

PRODUCTS = (Role.DOT, Role.DEPTHWISE)
# Operators that every converter keeps, whatever it fuses or splits around them.
LANDMARKS = (*PRODUCTS, Role.LOOKUP, Role.SOFTMAX)
POINTWISE = (Role.ELEMENTWISE, Role.CURVE)
_KEEPS_VALUES = (*TRANSPARENT, Role.LOOKUP, Role.SELECT)
_BLAME_ORDER = (PRODUCTS, LANDMARKS, (Role.OTHER, Role.DISCRETE), POINTWISE, (Role.SELECT, Role.PAD), (Role.LAYOUT,))


@dataclass(frozen=True)
class Span:
    """The operators that compute a tensor from paired ones."""

    operators: Sequence[Operator]
    reads: Sequence[str]

    def having(self, *roles: Role) -> list[Operator]:
        return [operator for operator in self.operators if operator.role in roles]

    @property
    def types(self) -> tuple[str, ...]:
        """Without the changes of type, which come and go with quantisation."""
        return tuple(operator.type for operator in self.operators if operator.role is not Role.CONVERT)

    @property
    def main(self) -> Operator:
        """The one that does the most."""
        return next((found[0] for roles in _BLAME_ORDER if (found := self.having(*roles))), self.operators[-1])


class Structure:
    def __init__(self, graph: Graph, example: Values) -> None:
        self.graph = graph
        self.places = graph.activations
        self.observed = {name for name in example if name in self.places}
        self._example = example
        self._ends: dict[str, End] = {}
        self._weights: dict[int, list[str]] = {}

    def end(self, name: str) -> End:
        if name not in self._ends:
            self._ends[name] = End.of(self.graph, name, self._example[name])
        return self._ends[name]

    def operands(self, operator: Operator) -> list[str]:
        return [name for name in dict.fromkeys(operator.inputs) if name in self.places]

    def span(self, name: str, boundary: Collection[str]) -> Span:
        return Span(*self.graph.upstream([name], boundary, self.places.__contains__))

    def weights(self, operator: Operator) -> list[str]:
        """The constants that it computes with, followed back through dequantisation and transposes; largest first."""
        if operator.index not in self._weights:
            self._weights[operator.index] = self._find_weights(operator)
        return self._weights[operator.index]

    def _find_weights(self, operator: Operator) -> list[str]:
        found = []
        for name in operator.inputs[:1] if operator.role is Role.LOOKUP else operator.inputs:
            while name not in self.graph.constants and name not in self.places:
                producer = self.graph.producers.get(name)
                if producer is None or producer.role not in _KEEPS_VALUES or not producer.inputs:
                    break
                # A weight that the graph itself quantises is as coarse as a stored one.
                if producer.role is Role.CONVERT and (spec := self.graph.specs.get(name)) and spec.quantization:
                    break
                name = producer.inputs[0]
            if name in self.graph.specs and name not in self.places:
                found.append(name)
        return sorted(found, key=lambda name: -(self.graph.specs[name].size or 0))

    def chain(self, name: str, stops: Collection[str]) -> list[tuple[str, Operator | None]]:
        """The tensor and those that follow from it alone, as a bias and an activation do, up to one in `stops`."""
        steps: list[tuple[str, Operator | None]] = [(name, None)]
        while (len(steps) == 1 or name not in stops) and (step := self._next_in_chain(name)):
            name = step.outputs[0]
            steps.append((name, step))
            if len(steps) > len(self.places):  # a damaged model may hold a cycle
                break
        return steps

    @cached_property
    def pending_steps(self) -> dict[str, int]:
        """For each tensor, how many operators its chain has still to apply."""
        steps: dict[str, int] = {}
        for name in reversed(self.places):
            step = self._next_in_chain(name)
            steps[name] = 0 if step is None else steps.get(step.outputs[0], 0) + (step.role in POINTWISE)
        return steps

    def _next_in_chain(self, name: str) -> Operator | None:
        readers = [op for op in self.graph.consumers.get(name, []) if op.role is not Role.SHAPE]
        if len(readers) != 1 or readers[0].role not in (*POINTWISE, *TRANSPARENT) or len(readers[0].outputs) != 1:
            return None
        reads_another = any(other != name and other in self.observed for other in readers[0].inputs)
        return None if reads_another or name in self.graph.source.outputs else readers[0]

    def follows(self, roles: Collection[Role]) -> set[str]:
        """The tensors that an operator of one of these roles has a part in."""
        tainted: set[str] = set()
        for operator in self.graph.operators:
            if operator.role in roles or not tainted.isdisjoint(operator.inputs):
                tainted.update(operator.outputs)
        return tainted

    def precedes(self, earlier: NDArray[np.intp] | int, later: NDArray[np.intp] | np.intp | int) -> NDArray[np.bool_]:
        """By place; either may be an array."""
        return np.asarray((self._ancestors[later, earlier >> 3] >> (earlier & 7)) & 1, np.bool_)

    def places_of(self, names: Iterable[str]) -> NDArray[np.intp]:
        return np.array([self.places[name] for name in names], np.intp)

    @cached_property
    def _ancestors(self) -> NDArray[np.uint8]:
        """A row of bits for each activation."""
        rows = np.zeros((len(self.places), len(self.places) // 8 + 1), np.uint8)
        for operator in self.graph.operators:
            for written in (self.places[name] for name in operator.outputs if name in self.places):
                for read in (self.places[name] for name in self.operands(operator)):
                    rows[written] |= rows[read]
                    rows[written, read >> 3] |= 1 << (read & 7)
        return rows
