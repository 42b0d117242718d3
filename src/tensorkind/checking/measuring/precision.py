"""How finely each operator works, and so each tensor that follows from it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tensorkind.checking.encoding import Encoding
from tensorkind.models.graph import PRODUCTS, Graph, Operator, Role

FULL_PRECISION = 24  # float32's significant bits


def with_bodies(graph: Graph, operators: Iterable[Operator]) -> Iterator[tuple[Graph, Operator]]:
    """The operators, each followed by those inside it, with the graph that holds each."""
    for operator in operators:
        yield graph, operator
        yield from ((body, inner) for body in graph.bodies(operator) for inner in body.operators)


def precision_of(graph: Graph, operator: Operator) -> float:
    """The significant bits of the coarsest values that it reads or writes, without its bodies."""
    bits = [8 if operator.quantizes_at_run_time else math.inf, operator.weight_bits or math.inf]
    bits += [Encoding(element).precision for element in (operator.casts_to, operator.computes_in) if element]
    for name in (*operator.inputs, *operator.outputs):
        if (spec := graph.specs.get(name)) and name not in operator.parameters:
            is_code = spec.dtype.is_integer and spec.dtype.bits <= 16 and spec.size != 1
            is_unscaled = is_code and operator.role in (*PRODUCTS, Role.CONVERT) and graph.stored_behind(name)[0]
            bits.append(spec.dtype.bits if is_unscaled else Encoding.of(spec).precision)
    return min(bits)


@dataclass(frozen=True)
class Lineage:
    """What lies behind a tensor."""

    precision: float = math.inf
    chance: Operator | None = None  # the first operator that draws random numbers

    def __or__(self, other: Lineage) -> Lineage:
        if other.precision >= self.precision and (self.chance or not other.chance):
            return self
        return Lineage(min(self.precision, other.precision), self.chance or other.chance)


def lineages(graph: Graph) -> dict[str, Lineage]:
    """Of every tensor that an operator writes."""
    found: dict[str, Lineage] = {}
    for operator in graph.operators:
        lineage = Lineage()
        if operator.role is not Role.SHAPE:
            for name in operator.inputs:
                lineage |= found.get(name, lineage)
            for owner, each in with_bodies(graph, [operator]):
                lineage |= Lineage(precision_of(owner, each), each if each.role is Role.RANDOM else None)
        found |= dict.fromkeys(operator.outputs, lineage)
    return found


def lowest_precision(graph: Graph) -> float:
    """Of all that it computes with."""
    working = [operator for operator in graph.operators if operator.role is not Role.SHAPE]
    return min((precision_of(*each) for each in with_bodies(graph, working)), default=math.inf)
