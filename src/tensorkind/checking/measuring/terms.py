"""The constants of some operators in a form that survives conversion: gains and offsets folded into their product."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensorkind.checking.pairing.structure import INCIDENTAL
from tensorkind.models.constants import Constant, Use
from tensorkind.models.graph import PRODUCTS, TRANSPARENT, Graph, Operator, Role
from tensorkind.numerics.arrays import Array

_ONE = np.ones((), np.float32)


@dataclass(frozen=True, eq=False)
class Term:
    """A constant with what follows it folded in.

    Weights are left as they are, since the axis to which `gain` applies is found only by comparing them. An offset is
    the sum of several, and a change to it has to be made in `carrier`, where it is `gain` times as effective.
    """

    constant: Constant
    reader: Operator
    is_inner: bool  # inside a body
    carrier: Constant | None
    gain: Array = field(default_factory=lambda: _ONE)
    gain_eps: float = 0.0  # the relative spacing of `gain`
    is_rounded: bool = False  # to less than float32


@dataclass
class Terms:
    terms: list[Term] = field(default_factory=list)
    rest: Counter[str] = field(default_factory=Counter)  # the kinds of the operators that were not folded away

    def add(self, graph: Graph, operators: Sequence[Operator], *, is_inner: bool = False) -> None:
        constants = {operator.index: graph.constants_of(operator) for operator in operators}
        for operator in operators:
            own = constants.pop(operator.index, None)
            if own is None:  # folded into an earlier one
                continue
            uses = Counter(constant.use for constant in own)
            if operator.role in PRODUCTS and uses[Use.WEIGHTS] == 1 and len(own) == 1 + uses[Use.OFFSET]:
                self.terms += _folded(graph, operator, own, constants, is_inner)
            else:
                self.terms += (_term(constant, operator, is_inner) for constant in own)
            is_computed = any(name in graph.activations for name in operator.outputs) or is_inner
            if is_computed and operator.role not in (*PRODUCTS, *INCIDENTAL) and not _only_clamps(operator):
                self.rest[operator.kind] += 1
            for body in () if is_inner else graph.bodies(operator):
                self.add(body, body.operators, is_inner=True)


def _only_clamps(operator: Operator) -> bool:
    return operator.bounds is not None and operator.activation is None


def _term(constant: Constant, reader: Operator, is_inner: bool) -> Term:
    return Term(constant, reader, is_inner, constant, is_rounded=constant.is_rounded)


def _spacing(constant: Constant) -> Array:
    return np.asarray(constant.step + constant.eps * np.abs(constant.values)).reshape(-1)


def _follower(graph: Graph, operator: Operator, among: dict[int, list[Constant]]) -> Operator | None:
    """The one operator that reads its result, through changes of type and layout."""
    for _ in among:
        readers = [each for each in graph.consumers.get(operator.outputs[0], []) if each.role is not Role.SHAPE]
        if operator.activation or len(readers) != 1 or readers[0].index not in among or not readers[0].outputs:
            break
        operator = readers[0]
        if operator.role not in TRANSPARENT:
            return operator
    return None


def _folded(
    graph: Graph, product: Operator, own: list[Constant], pending: dict[int, list[Constant]], is_inner: bool
) -> list[Term]:
    """Its weights and its offset, which is zero if it has none. The operators folded in are taken from `pending`."""
    weights = _term(next(constant for constant in own if constant.use is Use.WEIGHTS), product, is_inner)
    steps = [(constant, product) for constant in own if constant.use is Use.OFFSET]
    operator: Operator | None = product if product.outputs else None
    while operator and (operator := _follower(graph, operator, pending)):
        following = [*(constant for constant, _ in steps), *pending[operator.index]]
        shapes = {constant.values.squeeze().shape for constant in following} - {()}
        is_affine = all(constant.use in (Use.GAIN, Use.OFFSET) for constant in following)
        is_per_channel = len(shapes) < 2 and shapes <= {(size,) for size in weights.constant.values.shape}
        if not (pending[operator.index] and operator.role is Role.ELEMENTWISE and is_affine and is_per_channel):
            break
        steps += ((constant, operator) for constant in pending.pop(operator.index))

    zero, is_known = np.zeros(1, np.float32), len(own) > 1 or not product.bias
    offset = Term(Constant(zero, Use.OFFSET, is_scaled=is_known), product, is_inner, None)
    for constant, reader in steps:
        values, total = constant.values.reshape(-1), offset.constant
        is_rounded = constant.is_rounded
        with np.errstate(all="ignore"):
            if constant.use is Use.OFFSET:
                total = replace(total, values=total.values + values, step=total.step + _spacing(constant))
                if constant.codes is not None and constant.codes.size == total.values.size:
                    total = replace(total, codes=constant.codes.reshape(-1), code_limits=constant.code_limits)
                offset = replace(offset, reader=reader, carrier=constant, gain=_ONE)
            else:
                step = total.step * np.abs(values) + np.abs(total.values) * _spacing(constant)
                total = replace(total, values=total.values * values, step=step)
                offset = replace(offset, gain=offset.gain * values)
                gain_eps = weights.gain_eps + float(np.median(_spacing(constant) / np.maximum(np.abs(values), 1e-30)))
                is_rounded_now = weights.is_rounded or is_rounded
                weights = replace(weights, gain=weights.gain * values, gain_eps=gain_eps, is_rounded=is_rounded_now)
        codes = total.codes if total.codes is not None and total.codes.size == total.values.size else None
        total = replace(total, codes=codes, is_scaled=total.is_scaled and constant.is_scaled)
        offset = replace(offset, constant=total, is_rounded=offset.is_rounded or is_rounded)
    return [weights, offset]
