"""An operator, or the several between paired tensors, with the rounding that happens inside it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tensorkind.checking.encoding import TRANSPARENT, Array, Encoding
from tensorkind.checking.inner.matching import HUGE, Seen, Structures, accumulated_db
from tensorkind.checking.inner.structure import POINTWISE, PRODUCTS, Span, Structure
from tensorkind.checking.links import End, Link, squeezed
from tensorkind.checking.sides import Values
from tensorkind.models.graph import Operator, Role
from tensorkind.numerics.stats import stats

ROUNDING = 1 / math.sqrt(12)  # the RMS error of rounding to a step of 1
_WEIGHTS_SAMPLED = 1 << 15
_MANY_CHANNELS = 256
_MOST_GUESSED = 0.1
_COARSE_NOISE, _PRESENT = 1e-4, 1e-30


@dataclass(frozen=True)
class Profile:
    """The size of a tensor's real values."""

    low: float = 0.0
    high: float = 0.0
    rms: float = 0.0  # of those that are not zero, since zeros are stored exactly and multiply no weight

    @classmethod
    def of(cls, real: Array) -> "Profile":
        if real.dtype.kind != "f":
            return cls()
        found = stats(real)
        if max(-found.min, found.max) > HUGE and real.dtype == np.float32:
            found = stats(np.where(np.abs(real) > HUGE, np.float32(0), real))
        if found.finite == found.zeros:
            return cls()
        energy = found.mean * found.mean * found.finite + found.std * found.std * (found.finite - 1)
        return cls(found.min, found.max, math.sqrt(energy / (found.finite - found.zeros)))

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def noise(self, step: float) -> float:
        """Of rounding to `step`, relative to the values."""
        return min(step * ROUNDING / self.rms, 1.0) if self.rms else 0.0


@dataclass(frozen=True)
class Group:
    link: Link
    spans: tuple[Span, Span]
    reads: tuple[Link, ...]
    input_noise: float  # rounded weights and inner tensors, as the relative noise on the inputs that does the same
    output_noise: float  # relative, from rounded constants that are added or looked up
    is_channelwise: bool  # each channel has weights, and a scale, of its own
    quantizes_at_run_time: bool
    depth: int  # the terms in its longest sum
    channels: int  # rounded weights err alike everywhere, so their error has only this many independent parts
    same_weights: bool
    is_mirrored: bool  # both sides have the same operators on the same types
    biases: tuple[float, float]  # the RMS of each side's largest constant with a value for each channel
    is_wide: bool  # too much happens inside it for its noise to be estimated
    is_whole_model: bool  # from the inputs to an output

    def has(self, *roles: Role) -> bool:
        return any(span.having(*roles) for span in self.spans)


class Grouper:
    """`assumed_noise` stands for the rounded weights of a recorded model, which cannot be read."""

    def __init__(self, structures: Structures, seen: Seen, assumed_noise: float) -> None:
        self._structures, self._seen, self._example, self._assumed_noise = structures, seen, seen[0], assumed_noise
        self._made: dict[object, Group] = {}
        self._weight_noise = cache(self._measure_weight_noise)
        self._fingerprint = cache(self._take_fingerprint)

    def groups(self, links: Sequence[Link]) -> list[Group]:
        """In execution order."""
        by_name = [{link.names[side]: link for link in links} for side in (0, 1)]
        groups = []
        for link in links:
            ours, theirs = (self._structures[side].span(link.names[side], by_name[side]) for side in (0, 1))
            if theirs.operators and all(name in s.places for s, name in zip(self._structures, link.names, strict=True)):
                reads = [*(by_name[0][name] for name in ours.reads), *(by_name[1][name] for name in theirs.reads)]
                key = (link.names, link.axes, *((read.names, read.axes) for read in reads))
                if key not in self._made:
                    self._made[key] = self._group(
                        link, (ours, theirs), tuple({read.names: read for read in reads}.values())
                    )
                groups.append(self._made[key])
        return sorted(groups, key=lambda group: self._structures[1].places[group.link.candidate.name])

    def _group(self, link: Link, spans: tuple[Span, Span], reads: tuple[Link, ...]) -> Group:
        weights = [
            [(operator, name) for operator in span.operators for name in _rounded_weights(structure, operator)]
            for structure, span in zip(self._structures, spans, strict=True)
        ]
        noises = [[self._weight_noise(side, name, op.weight_bits) for op, name in weights[side]] for side in (0, 1)]
        same_weights = (any(noises[0]) or any(noises[1])) and self._are_same(weights, noises)
        through = direct = 0.0
        is_channelwise = True
        for side, structure in enumerate(self._structures):
            for (operator, name), noise in zip(weights[side], noises[side], strict=True):
                if same_weights or not noise:
                    continue
                if operator.role in PRODUCTS:
                    through += noise**2
                    direct += noise**2 * structure.graph.specs[name].dtype.is_float  # its bias is as narrow
                    scales = structure.graph.specs[name].quantization
                    is_channelwise &= operator.role is Role.DEPTHWISE and (scales is None or scales.axis is not None)
                else:
                    # The rows that are used may be far smaller than the rest of their table.
                    step = Encoding.of(structure.graph.specs[name]).step
                    direct += max(noise, self._noise_of(side, link.ends[side], step) if step else 0) ** 2
        # These are sums of rough guesses, which over many operators would come to excuse anything.
        inner = min(
            sum(self._inner_noise(side, link, span, reads) for side, span in enumerate(spans)), _MOST_GUESSED**2
        )
        direct = min(direct, max([_MOST_GUESSED, *noises[0], *noises[1]]) ** 2)
        # What only one side reads, the other computes for itself, with whatever error that has gathered.
        one_sided = (read for read in reads if (read.names[0] in spans[0].reads) != (read.names[1] in spans[1].reads))
        inner += sum(10 ** (-max(accumulated_db(read, self._seen), 0) / 10) for read in one_sided)
        operators = [operator for span in spans for operator in span.operators]
        if any(operator.role in (*PRODUCTS, Role.LOOKUP) for operator in operators):
            through += self._assumed_noise**2
            direct += self._assumed_noise**2 * any(operator.role is Role.LOOKUP for operator in operators)
        # Rounded weights err alike at every position, so pooling does not average that away as it does noise.
        if any(operator.role is Role.OTHER for operator in operators):
            direct += through
        is_coarse = bool(through or direct or link.coarser.step) or inner > _COARSE_NOISE**2
        layers = [sum(op.role in PRODUCTS for op, _ in side_weights) for side_weights in weights]
        has_coarse_body = any(t.bits <= 16 and (t.is_float or t.is_integer) for op in operators for t in op.body_types)
        graph = self._structures[1].graph
        return Group(
            link,
            spans,
            reads,
            input_noise=math.sqrt(through + inner),
            output_noise=math.sqrt(direct + inner),
            is_channelwise=is_channelwise and bool(through) and not inner,
            quantizes_at_run_time=any(operator.quantizes_at_run_time for operator in operators),
            depth=max(self._depth(side, link, spans[side], weights[side]) for side in (0, 1)),
            channels=min(self._channels(side, link, weights[side]) for side in (0, 1)),
            same_weights=same_weights,
            is_mirrored=self._outline(0, spans[0]) == self._outline(1, spans[1])
            and all(k.is_plain and k.axes is None for k in (link, *reads)),
            biases=(self._bias(0, link, spans[0]), self._bias(1, link, spans[1]))
            if (is_coarse or same_weights) and all(weights)
            else (0, 0),
            is_wide=(is_coarse and max(layers) > 1) or has_coarse_body,
            is_whole_model=link.names[1] in graph.source.outputs
            and not any(name in graph.producers for name in spans[1].reads),
        )

    def _inner_noise(self, side: int, link: Link, span: Span, reads: Sequence[Link]) -> float:
        """The squared relative noise of the unpaired tensors that are rounded on the way."""
        values = self._example[side]
        edges = [each.ends[side].grid for each in (link, *reads)]
        total = 0.0
        for operator in span.operators:
            for name in operator.outputs:
                if name in values and name != link.names[side]:
                    end = self._structures[side].end(name)
                    encoding = end.encoding
                    if operator.role in TRANSPARENT and encoding in edges:
                        continue
                    if encoding.step and encoding not in edges:
                        total += self._noise_of(side, end, encoding.step) ** 2
                    elif encoding.eps > 1e-6:
                        total += (encoding.eps * ROUNDING) ** 2
        return total

    def _outline(self, side: int, span: Span) -> list[object]:
        structure = self._structures[side]
        return [
            (op.type, [structure.graph.specs[name].dtype for name in structure.weights(op)]) for op in span.operators
        ]

    def _bias(self, side: int, link: Link, span: Span) -> float:
        structure, sizes = self._structures[side], [0.0]
        graph, result = structure.graph, self._example[side].get(link.names[side])
        channels = () if result is None else [size for size in result.shape if size > 1]
        for operator in span.having(*PRODUCTS, *POINTWISE):
            is_product = operator.role in PRODUCTS
            for name in structure.weights(operator)[is_product:]:
                if name in graph.constants and graph.specs[name].size in channels and graph.constant(name).any():
                    # Among an integer operator's many operands, or out of sight, a vector may as well be a scale.
                    is_surely_bias = (
                        len(operator.inputs) == 3 if is_product else operator.outputs[0] in structure.observed
                    )
                    real = Encoding.of(graph.specs[name]).real(graph.constant(name))
                    sizes.append(max(Profile.of(real).rms * is_surely_bias, _PRESENT))
        return max(sizes)

    def _noise_of(self, side: int, end: End, step: float) -> float:
        values = np.concatenate([end.encoding.real(sample[side][end.name]).ravel() for sample in self._seen])
        return Profile.of(values).noise(step)

    def _channels(self, side: int, link: Link, weights: Sequence[tuple[Operator, str]]) -> int:
        """Of the last product's result: the end of its weights' shape that the result has too."""
        result = self._example[side].get(link.names[side])
        shapes = [self._structures[side].graph.specs[name].static_shape for op, name in weights if op.role in PRODUCTS]
        if result is None or not shapes or not shapes[-1]:
            return _MANY_CHANNELS
        ends = [size for size in (shapes[-1][0], shapes[-1][-1]) if size and size in result.shape]
        return max(ends, default=_MANY_CHANNELS)

    def _depth(self, side: int, link: Link, span: Span, weights: Sequence[tuple[Operator, str]]) -> int:
        values: Values = self._example[side]
        if link.names[side] not in values:
            return 1
        result = values[link.names[side]]
        depths = [values[name].size // max(result.size, 1) for name in span.reads if name in values]
        specs = self._structures[side].graph.specs
        depths += [
            (specs[name].size or 0) // self._channels(side, link, [(op, name)])
            for op, name in weights
            if op.role in PRODUCTS
        ]
        operands = [values[name] for name in span.reads if name in values and values[name].size > 1]
        if span.having(Role.SOFTMAX, Role.DOT) and not weights:
            depths += [operand.shape[-1] for operand in operands]
        if span.having(Role.OTHER):  # a normalisation may sum over all but one axis
            depths += [operand.size // min(squeezed(operand.shape)) for operand in operands]
        return max(depths, default=1)

    def _measure_weight_noise(self, side: int, name: str, packed_bits: int | None) -> float:
        """Rounding error relative to the weights' size. Scales cancel out of it, so they need not be known."""
        graph = self._structures[side].graph
        spec = graph.specs[name]
        if packed_bits:
            return ROUNDING * 6 / (1 << packed_bits)  # a block's range spans about six deviations
        if spec.dtype.is_float:
            return spec.dtype.eps * ROUNDING if spec.dtype.bits < 32 else 0.0
        if not spec.dtype.is_integer or spec.dtype.bits > 16:
            return 0.0
        if name not in graph.constants:
            return ROUNDING * 8 / (1 << spec.dtype.bits)
        stored = graph.constant(name).reshape(-1)
        sampled = stored[:: stored.size // _WEIGHTS_SAMPLED | 1].astype(np.float32)
        if not sampled.size or sampled.min() == sampled.max():  # one value can be stored exactly
            return 0.0
        scales = spec.quantization
        zero = np.mean(scales.zero_point) if scales else sampled.mean() if sampled.size > 1 else 0
        return ROUNDING / max(float(np.sqrt(np.mean(np.square(sampled - zero)))), 1.0)

    def _are_same(self, weights: Sequence[Sequence[tuple[Operator, str]]], noises: Sequence[Sequence[float]]) -> bool:
        """Whether every rounded weight is on both sides, in whatever order, so that its rounding explains nothing."""
        for side in (0, 1):
            graph, other = self._structures[side].graph, self._structures[1 - side].graph
            for (_, name), noise in zip(weights[side], noises[side], strict=True):
                spec = graph.specs[name]
                twins = [
                    twin
                    for _, twin in weights[1 - side]
                    if twin in other.constants
                    and other.specs[twin].size == spec.size
                    and other.specs[twin].dtype.is_float == spec.dtype.is_float
                ]
                if noise and not (
                    name in graph.constants
                    and any(
                        np.allclose(self._fingerprint(side, name), self._fingerprint(1 - side, twin), 1e-11, 0)
                        for twin in twins
                    )
                ):
                    return False
        return True

    def _take_fingerprint(self, side: int, name: str) -> tuple[float, float]:
        graph = self._structures[side].graph
        found = stats(Encoding(graph.specs[name].dtype).real(graph.constant(name)))
        return found.std, found.max - found.min


def _rounded_weights(structure: Structure, operator: Operator) -> list[str]:
    """The constants whose rounding shows in an operator's result, without shapes, scales and zero points."""
    weights, specs = structure.weights(operator), structure.graph.specs
    if operator.role in PRODUCTS:
        return [
            name
            for place, name in enumerate(weights)
            if not place or (len(specs[name].shape or ()) > 1 and not operator.weight_bits)
        ]
    if operator.role is Role.LOOKUP:
        return weights
    if operator.role in (*POINTWISE, Role.OTHER):
        return [name for name in weights if specs[name].quantization or specs[name].dtype.is_float]
    return []
