"""Which of a group's operators lends the group its module and its line of source. No verdict depends on it."""

import numpy as np

from tensorkind.checking.judging.operators import judge_constant
from tensorkind.checking.measuring.constants import compare_constants
from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.pairing.structure import Span, Structures, share_layouts
from tensorkind.checking.sketch import sampled
from tensorkind.models.constants import Use
from tensorkind.models.graph import PRODUCTS, Graph, Operator

# Float rounding leaves far less of a tensor's energy than this, and a fault that is not slight leaves more.
_PROPORTIONAL = 1e-8


def origin_of(group: Group, culprit: Operator | None, structures: Structures, *, is_named: bool) -> Operator | None:
    """The reference's, which the user wrote, if that knows modules. `culprit` is the candidate's, if one is known."""
    ours, theirs = group.spans
    origins = {(operator.module, operator.source) for operator in ours.operators}
    if origins <= {(None, None)}:
        return culprit or (theirs.main if theirs.operators else None)
    if len(origins) == 1 or not (is_named and theirs.operators):
        return ours.main
    if culprit:
        return _counterpart(culprit, group, structures) or ours.main
    suspects = (find(group, structures) for find in (_odd_layer, _changed_layer, _lacking))
    return group.dropped or next(filter(None, suspects), ours.main)


def _counterpart(culprit: Operator, group: Group, structures: Structures) -> Operator | None:
    """The one that holds the same constants, or else is alone of that kind."""
    ours = group.spans[0]
    if culprit.role in PRODUCTS and len(products := ours.having(*PRODUCTS)) == 1:
        return products[0]  # also for a bias that it took over from a normalisation
    terms = (match.terms for match in compare_constants(group, structures))
    readers = [first.reader for first, second in terms if first and second and second.reader == culprit]
    alike = [operator for operator in ours.operators if operator.kind == culprit.kind]
    return next(iter(readers or alike[: len(alike) == 1]), None)


def _is_layer(operator: Operator, graph: Graph) -> bool:
    return operator.role in PRODUCTS and bool(graph.weight_count(operator))


def _odd_layer(group: Group, structures: Structures) -> Operator | None:
    """Of several layers, the first whose result the candidate does not hold times some factor, as it does another's.

    A converter that folds attention's scale into the queries and keys leaves those unpaired.
    """
    ours, theirs = structures
    layers = [op for op in group.spans[0].operators if _is_layer(op, ours.graph) and op.outputs[0] in ours.observed]
    written = [theirs.example[n] for op in group.spans[1].operators for n in op.outputs if n in theirs.observed]

    def is_held(layer: Operator) -> bool:
        own = ours.example[layer.outputs[0]]
        for other in (each for each in written if each.size == own.size and each.dtype.kind == "f"):
            first, second = (np.asarray(sampled(each), np.float64) for each in (own, other))
            with np.errstate(all="ignore"):
                if 1 - (first @ second) ** 2 / (first @ first) / (second @ second) < _PROPORTIONAL:
                    return True
        return False

    odd = [layer for layer in layers if not is_held(layer)] if len(layers) > 1 else []
    return odd[0] if 0 < len(odd) < len(layers) else None


def _changed_layer(group: Group, structures: Structures) -> Operator | None:
    """Weights that differ convict nothing where the operators around them differ too, but they are the best lead."""
    for match in compare_constants(group, structures):
        (term, _), error = match.terms, match.error
        if term and error and error.use is Use.WEIGHTS and not judge_constant(error).is_healthy:
            return term.reader
    return None


def _lacking(group: Group, structures: Structures) -> Operator | None:
    """The main one of those that have no like in the candidate, and that a converter would not fold into a layer."""
    (ours, theirs), graph = group.spans, structures[0].graph
    turns = [op for op in ours.operators if op.kind == "transpose" and share_layouts(graph, structures[1].graph)]
    present = {kind for op in theirs.operators for kind in (_kind(op), (op.activation or "").lower())}

    def is_folded(operator: Operator) -> bool:
        constants = graph.constants_of(operator)
        return bool(constants) and all(constant.use in (Use.GAIN, Use.OFFSET) for constant in constants)

    absent = (operator for operator in (*ours.working, *turns) if _kind(operator) not in present)
    lacking = [operator for operator in absent if not (_is_layer(operator, graph) or is_folded(operator))]
    return Span(lacking, ()).main if lacking else None


def _kind(operator: Operator) -> str:
    return "clip" if operator.bounds else operator.kind
