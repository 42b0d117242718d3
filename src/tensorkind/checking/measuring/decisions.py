"""Whether rounding has a say in a group's decisions."""

from dataclasses import replace

from tensorkind.checking.measuring.figures import Rounding
from tensorkind.checking.measuring.precision import FULL_PRECISION
from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.pairing.structure import INCIDENTAL, Span
from tensorkind.models.graph import Operator, Role

# These decide on their operands as they are. Others, such as a suppression or a branch, first compute something.
_BARE = (
    *("argmax", "argmin", "topk", "hardmax", "sort", "stablehlosort", "unique", "nonzero", "where", "compress"),
    *("equal", "notequal", "greater", "less", "floor", "ceil", "round", "sign", "thresholdedrelu"),
)
_SORTING = ("argmax", "argmin", "topk", "hardmax", "sort", "stablehlosort", "nonmaxsuppression", "maxpool")
_EXACT = ("neg", "abs", "min", "max", "relu", "clip", "maxpool", "reducemax", "reducemin")


def with_decisions(rounding: Rounding, group: Group) -> Rounding:
    if not (rounding.jumps or group.pair.coarser.is_exact):  # a pool's ties show only in its indices
        return rounding
    operators = [operator for span in group.spans for operator in span.operators]
    sorts = any(operator.kind.startswith(_SORTING) for operator in operators)
    is_shared = rounding.inner_precision >= FULL_PRECISION and not (rounding.relative_noise or rounding.absolute_noise)
    is_shared &= not any(read.coarser.step for read in group.reads) and all(span.operators for span in group.spans)
    return replace(rounding, sorts=sorts, exact_deciders=sum(map(_decides_exactly, group.spans)) if is_shared else 0)


def _decides_exactly(span: Span) -> bool:
    """Whether it decides, and only on the very values that it is given."""
    rounded: set[str] = set()
    for operator in span.operators:
        is_fed_rounded = not rounded.isdisjoint(operator.inputs)
        if operator.role is Role.DISCRETE and (is_fed_rounded or not operator.kind.startswith(_BARE)):
            return False
        if is_fed_rounded or not _is_exact(operator):
            rounded.update(operator.outputs)
    return bool(span.having(Role.DISCRETE))


def _is_exact(operator: Operator) -> bool:
    return operator.role in (*INCIDENTAL, Role.SELECT, Role.LOOKUP, Role.DISCRETE) or operator.kind in _EXACT
