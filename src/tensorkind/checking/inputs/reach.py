"""What a graph says about where its behaviour changes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorkind.checking.measuring.precision import with_bodies
from tensorkind.checking.pairing.structure import INCIDENTAL
from tensorkind.models.graph import PRODUCTS, Graph, Operator, Role

_COMPARING = ("equal", "notequal", "min", "max", "clip")
_COUNTING = ("add", "sub", "mod", "floormod", "div", "floordiv")  # as in "position - window"
_SLICING = ("slice", "stridedslice", "trilu", "topk", "topkv2")
# The operands from this position on set the size of the result, or how long it takes.
_SIZING = dict.fromkeys(("range", "constantofshape", "fill", "loop", "while"), 0) | dict.fromkeys(
    ("expand", "broadcastto", "tile", "pad", "padv2", "resize", "reshape", "onehot"), 1
)
_LINEAR = frozenset(["add", "sub", "mul", "neg", "sum", "addn", "batchnormalization"])
_MOST_NUMBERS = 8  # a slice has a bound for each axis
_EXP_OVERFLOWS = 88.7  # in float32
_OPEN_END = 1 << 20  # slices say "to the end" with the largest integer


def _compares(operator: Operator) -> bool:
    return operator.kind in _COMPARING or operator.kind.startswith(("greater", "less"))


def _numbers(graph: Graph, operator: Operator) -> Iterator[int | float]:
    """The few plain constants that it reads."""
    for name in operator.inputs:
        stored, _ = graph.stored_behind(name)
        spec = graph.specs.get(stored) if stored else None
        if stored and spec and not spec.quantization and 0 < (spec.size or 0) <= _MOST_NUMBERS:
            is_number = spec.dtype.is_float or spec.dtype.is_integer
            values = graph.constant(stored).reshape(-1).tolist() if is_number else ()
            yield from (value for value in values if math.isfinite(value))


def size_edges(graph: Graph) -> tuple[set[int], set[int]]:
    """The constants that it may compare a size with, and those that it slices at."""
    compared, sliced = set[int](), set[int]()
    for owner, operator in with_bodies(graph, graph.operators):
        if _compares(operator) or operator.kind in _COUNTING or operator.kind in _SLICING:
            is_of_sizes = owner is graph and not any(name in graph.activations for name in operator.outputs)
            numbers = (n for n in _numbers(owner, operator) if isinstance(n, int) or (is_of_sizes and n == int(n)))
            found = sliced if operator.kind in _SLICING else compared
            found.update(abs(int(number)) for number in numbers if 1 < abs(number) < _OPEN_END)
    return compared, sliced


@dataclass
class Reach:
    """What an input's values meet. They meet an operator directly if no product has mixed them on the way."""

    edges: set[float] = field(default_factory=set)  # the constants that they are clamped to or compared with
    direct_edges: set[float] = field(default_factory=set)
    is_bent_directly: bool = False  # by anything that is not linear
    is_picked_directly: bool = False  # by a comparison, a clamp or a test for NaN
    is_decided_on: bool = False
    is_mixed: bool = False
    sets_sizes: bool = False  # or how long a loop runs
    looks_up_weights: bool = False


def reach_of(graph: Graph, name: str) -> Reach:
    reach, is_direct = Reach(is_decided_on=not graph.operators), {name: True}
    for operator in graph.operators:
        read = [is_direct[each] for each in operator.inputs if each in is_direct]
        if not read or operator.role is Role.SHAPE:
            continue
        sizes = operator.inputs[_SIZING[operator.kind] :] if operator.kind in _SIZING else ()
        is_loop = bool(graph.bodies(operator))  # of which only a single number can be a count
        reach.sets_sizes |= any(n in is_direct and not (is_loop and _is_several(graph, n)) for n in sizes)
        reach.sets_sizes |= operator.kind in ("loop", "while") and not _is_counted(graph, operator)
        # A lone number that an operator of no known role reads may be a window's length or the like.
        is_unknown = is_loop or (operator.role is Role.OTHER and not operator.kind.startswith("reduce"))
        reach.sets_sizes |= is_unknown and any(read) and not _is_several(graph, name)
        inside = list(with_bodies(graph, [operator]))
        has_product = any(each.role in PRODUCTS for _, each in inside)
        for owner, each in inside:
            _add(reach, owner, each, is_direct=any(read) and not has_product)
        is_mixing = has_product or (operator.role is Role.LOOKUP and operator.inputs[0] not in is_direct)
        is_direct |= dict.fromkeys(operator.outputs, any(read) and not is_mixing)
    return reach


def _is_counted(graph: Graph, loop: Operator) -> bool:
    """Whether it compares only counters. One that waits for its values to get somewhere may never end on others."""
    return all(
        each.role in (*INCIDENTAL, Role.SHAPE, Role.SELECT, Role.LOOKUP) or each.kind in _COUNTING or _compares(each)
        for body in graph.bodies(loop)
        for test in body.operators
        if test.role is Role.DISCRETE
        for each in body.upstream(test.inputs)[0]
    )


def _is_several(graph: Graph, name: str) -> bool:
    spec = graph.specs.get(name)
    return spec is None or spec.size != 1


def _add(reach: Reach, graph: Graph, operator: Operator, *, is_direct: bool) -> None:
    edges = {bound for bound in operator.bounds or () if math.isfinite(bound)}
    edges |= set(_numbers(graph, operator)) if _compares(operator) else set()
    edges |= {_EXP_OVERFLOWS} if operator.kind == "exp" else set()
    is_plain = operator.role in (*INCIDENTAL, Role.SELECT, Role.LOOKUP) or operator.kind in _LINEAR
    written = graph.specs.get(operator.outputs[0]) if operator.kind == "cast" else None
    is_truncated = bool((target := operator.casts_to or (written and written.dtype)) and not target.is_float)
    reach.edges |= edges
    reach.direct_edges |= edges if is_direct else set()
    reach.is_bent_directly |= is_direct and (is_truncated or not is_plain)
    is_picking = operator.role is Role.DISCRETE or bool(operator.bounds) or _compares(operator)
    reach.is_picked_directly |= is_direct and (is_picking or operator.kind in ("isnan", "isinf"))
    reach.is_decided_on |= operator.role is Role.DISCRETE
    reach.is_mixed |= operator.role in PRODUCTS
    is_table = operator.role is Role.LOOKUP and bool(operator.inputs) and operator.inputs[0] not in graph.activations
    reach.looks_up_weights |= is_direct and is_table
