"""Outputs that are a choice among classes or tokens, and how far two of them part."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from tensorkind.checking.judging.thresholds import LEAST_PROBABILITY, ROUNDED_TO_ZERO
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.models.graph import PRODUCTS, TRANSPARENT, Graph, Operator, Role
from tensorkind.numerics.arrays import Array

_NAMES_A_CHOICE = re.compile(r"logit|log_?prob", re.IGNORECASE)
_NAMES_NO_CHOICE = re.compile(r"embed|feat|hidden|state|box|regress|vector|latent|present|past|pool", re.IGNORECASE)
_SUMS_TO_ONE = 0.01


class Form(Enum):
    PROBABILITIES = auto()
    LOGITS = auto()
    INDEX = auto()
    RANKING = auto()  # indices, the best first
    FLAGS = auto()  # truth values, of which those count that either side sets
    BINARY = auto()  # one score for two classes


@dataclass(frozen=True)
class Choice:
    form: Form
    axis: int = -1  # of the classes, counted from the end in the candidate's layout
    is_sure: bool = True  # if not, it may as well be a regression

    def picks(self, values: Array) -> Array:
        if self.form is Form.BINARY:
            return np.asarray(values > (0.5 if self.is_sure else 0)).reshape(-1)
        if self.form is Form.RANKING:
            return np.asarray(values[..., 0]).reshape(-1)
        return (values if self.form in (Form.INDEX, Form.FLAGS) else values.argmax(self.axis)).reshape(-1)

    def divergence(self, actual: Array, expected: Array) -> tuple[float, float]:
        """Summed over the rows: the KL divergence in nats, and the probability that the candidate's pick gives away."""
        ours, theirs = (
            np.moveaxis(side, self.axis, -1).reshape(-1, side.shape[self.axis]) for side in (expected, actual)
        )
        is_rounded = self.form is Form.PROBABILITIES and theirs == 0
        meant = np.where(is_rounded, np.minimum(ours, ROUNDED_TO_ZERO), theirs) if np.any(is_rounded) else theirs
        with np.errstate(all="ignore"):
            (p, log_p), (_, log_q) = self._distribution(ours), self._distribution(meant)
            terms = np.where(p > 0, p * (log_p - log_q), 0)
        given_away = p.max(1) - p[np.arange(len(p)), theirs.argmax(1)]
        return max(float(np.nansum(terms, dtype=np.float64)), 0), float(np.nansum(given_away))

    def _distribution(self, rows: Array) -> tuple[Array, Array]:
        if self.form is Form.PROBABILITIES:
            return rows, np.log(np.maximum(rows, LEAST_PROBABILITY))
        shifted = rows - rows.max(1, keepdims=True)
        weights = np.exp(shifted)
        total = weights.sum(1, keepdims=True)
        return weights / total, shifted - np.log(total)


def choice_of(pair: Pair, graphs: Sequence[Graph], expected: Array, *, is_asked: bool) -> Choice | None:
    """`expected` is one sample in the candidate's layout. `is_asked` if the user's flags say that there is a choice."""
    tails = [_tail(graph, name) for graph, name in zip(graphs, pair.names, strict=True)]
    last = [tail[-1] for tail in tails if tail]
    if pair.coarser.is_exact:
        if expected.dtype.kind == "b" and any(operator.role is Role.DISCRETE for operator in last):
            return Choice(Form.FLAGS)
        if expected.dtype.kind in "iu" and expected.ndim and any(op.kind.startswith("topk") for op in last):
            return Choice(Form.RANKING)
        is_index = any(operator.kind in ("argmax", "argmin") for operator in last)
        return Choice(Form.INDEX) if expected.dtype.kind in "iub" and (is_index or is_asked) else None
    axes = [axis - expected.ndim for axis, size in enumerate(expected.shape) if size > 1]
    if expected.dtype.kind != "f" or not expected.size:
        return None
    if not axes:
        is_probability = any(operator.role is Role.CURVE for operator in last)
        return Choice(Form.BINARY, is_sure=is_probability) if is_asked else None
    with np.errstate(all="ignore"):
        gaps = {axis: float(np.abs(expected.sum(axis) - 1).max()) for axis in reversed(axes)}
    axis = min(gaps, key=gaps.__getitem__)
    if any(operator.role is Role.SOFTMAX for operator in last) or (expected.min() >= 0 and gaps[axis] < _SUMS_TO_ONE):
        return Choice(Form.PROBABILITIES, axis)

    # Of an image, the classes are the channels, at whichever end is the shorter.
    axis = (
        axes[-3]
        if len(axes) >= 3 and expected.ndim == 4 and expected.shape[axes[-3]] < expected.shape[-1]
        else axes[-1]
    )
    names = " ".join(graph.public_names.get(name, name) for graph, name in zip(graphs, pair.names, strict=True))
    is_linear = any(tail and tail[-1].role in PRODUCTS for tail in tails) and not _NAMES_NO_CHOICE.search(names)
    is_vocabulary = is_linear and any(expected.shape[axis] in _table_sizes(graph) for graph in graphs)
    if _NAMES_A_CHOICE.search(names) or is_vocabulary or any(operator.kind == "logsoftmax" for operator in last):
        return Choice(Form.LOGITS, axis)
    if is_asked or (is_linear and len([each for each in axes if each != -expected.ndim]) <= 1):
        return Choice(Form.LOGITS, axis, is_sure=is_asked)
    return None


def _tail(graph: Graph, name: str) -> list[Operator]:
    """The last operator that does more than move values or add a bias; nothing if that is not known."""
    for _ in graph.operators:
        operator = graph.producers.get(name)
        operands = [each for each in operator.inputs if each in graph.activations] if operator else []
        if not operator or not operands:
            break
        if operator.role not in TRANSPARENT and not (operator.kind == "add" and len(operands) == 1):
            return [] if operator.activation else [operator]
        name = operands[0]
    return []


def _table_sizes(graph: Graph) -> set[int]:
    """The rows of the tables that it looks tokens up in."""
    tables = (graph.stored_behind(op.inputs[0])[0] for op in graph.operators if op.role is Role.LOOKUP and op.inputs)
    return {shape[0] for name in tables if name and len(shape := graph.specs[name].static_shape or ()) == 2}
