"""Pairs two models' inputs and outputs despite renaming, reordering, layout and quantisation."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import islice, product

from tensorkind.checking.encoding import Encoding
from tensorkind.checking.inputs.shapes import InputSpecs, fit
from tensorkind.checking.pairing.layouts import Axes, channel_moves, interface_layouts, squeezed
from tensorkind.checking.pairing.likeness import likeness
from tensorkind.checking.pairing.pairs import End, Pair, are_comparable
from tensorkind.checking.pairing.structure import share_layouts
from tensorkind.checking.sides.protocol import Values
from tensorkind.dtypes import TensorSpec, format_shape
from tensorkind.errors import InputError, suggest
from tensorkind.models.graph import Graph

_MOST_INPUT_PAIRINGS = 48
# Converters number these afresh, so the same one need not be the same output.
_GENERATED_NAME = re.compile(r"identity|partitionedcall|detection_?postprocess|^$", re.IGNORECASE)
# An item of a returned tuple. An export's output1 may be the first or the second.
_POSITION = re.compile(r"output(\.\d+)+")
# Another axis order is believed only if it gives a real match, and a clearly better one.
_CLEAR_DB = 6.0
_AXES_WORDS: dict[str, Axes] = {"same": None, "nchw-nhwc": (0, 2, 3, 1), "nhwc-nchw": (0, 3, 1, 2)}


class Overrides:
    """REFERENCE=CANDIDATE[@AXES] from the user. An empty CANDIDATE leaves an output out."""

    def __init__(self, requested: Mapping[str, str], reference: Graph, candidate: Graph) -> None:
        self.partners: dict[str, str] = {}
        self.axes: dict[str, Axes] = {}
        for written, target in requested.items():
            name = _find(written, reference, (*reference.inputs, *reference.outputs))
            found = re.fullmatch(rf"(.*)@(\d+(?:,\d+)+|{'|'.join(_AXES_WORDS)})", target, re.IGNORECASE)
            if found:
                target, order = found[1], found[2].lower()
                self.axes[name] = _AXES_WORDS[order] if order in _AXES_WORDS else tuple(map(int, order.split(",")))
                _check_axes(self.axes[name], reference.specs[name])
            is_input = any(spec.name == name for spec in reference.inputs)
            among = candidate.inputs if is_input else candidate.outputs
            self.partners[name] = _find(target, candidate, among) if target or is_input else ""


def _check_axes(axes: Axes, spec: TensorSpec) -> None:
    if axes is not None and sorted(axes) != list(range(len(axes if spec.shape is None else spec.shape))):
        raise InputError(f"--pair: {axes} is not an order of the axes of {spec.name!r}, {spec}.")


def _find(name: str, graph: Graph, among: Sequence[TensorSpec]) -> str:
    known = {graph.public_names.get(s.name, s.name): s.name for s in among} | {s.name: s.name for s in among}
    if name not in known:
        raise InputError(f"--pair: {graph.label} has no {name!r} to pair; it has {list(known)}.{suggest(name, known)}")
    return known[name]


def _plain_names(graph: Graph, name: str) -> set[str]:
    """Without the decoration that converters add."""
    names = {name, graph.public_names.get(name, name)}
    return {re.sub(r"^serving_default_|:0$|[\W_]", "", each).lower() for each in names}


def _by_name(
    graphs: tuple[Graph, Graph],
    ours: Sequence[str],
    theirs: Sequence[str],
    forced: Mapping[str, str],
    trusts: Callable[[str, str], bool],
) -> dict[str, str]:
    paired = {name: forced[name] for name in ours if name in forced}
    spellings: tuple[Callable[[Graph, str], set[str]], ...] = (
        lambda graph, name: {graph.public_names.get(name, name)},
        _plain_names,
    )
    for spell in spellings:
        index: dict[str, list[str]] = {}
        for other in set(theirs) - set(paired.values()):
            for spelling in spell(graphs[1], other):
                index.setdefault(spelling, []).append(other)
        for name in ours:
            matches = {other for spelling in spell(graphs[0], name) for other in index.get(spelling, ())}
            if (
                name not in paired
                and len(matches) == 1
                and (other := matches.pop()) not in paired.values()
                and trusts(name, other)
            ):
                paired[name] = other
    return paired


def _input_axes(reference: TensorSpec, candidate: TensorSpec) -> list[Axes]:
    """The axis orders under which two declared shapes agree, likeliest first."""
    if not are_comparable(Encoding.of(reference), Encoding.of(candidate)):
        return []
    ours, theirs = reference.shape, candidate.shape
    if ours is None or theirs is None:
        return [None]
    if reference.static_shape is not None and candidate.static_shape is not None:
        found = interface_layouts(reference.static_shape, candidate.static_shape)
        if found and (
            len(ours) != len(theirs)
            or sorted(squeezed(reference.static_shape)) == sorted(squeezed(candidate.static_shape))
        ):
            return list(found)
    if len(ours) != len(theirs):
        fixed, free = (reference, candidate) if reference.static_shape is not None else (candidate, reference)
        smallest = tuple(dim if isinstance(dim, int) else 1 for dim in fixed.shape or ())
        return [None] if fit(free, smallest) else []
    agreement: dict[Axes, int] = {}
    for axes in (None, *channel_moves(len(ours))):
        dims = [(ours[axis], dim) for axis, dim in zip(axes or range(len(ours)), theirs, strict=True)]
        fixed_dims = [(a, b) for a, b in dims if isinstance(a, int) and isinstance(b, int)]
        if all(a == b for a, b in fixed_dims):
            agreement[axes] = len(fixed_dims)
    return [axes for axes, count in agreement.items() if count == max(agreement.values())]


def input_pairings(
    reference: Graph, candidate: Graph, overrides: Overrides, supplied: set[str]
) -> Iterator[list[InputSpecs]]:
    """Every plausible way to pair the inputs, likeliest first. An input in `supplied` may belong to one side alone."""
    graphs = (reference, candidate)
    wanted = supplied | overrides.partners.keys() | set(overrides.partners.values())
    wanted |= {spec.name for graph in graphs for spec in graph.inputs if spec.required}  # optional on the other side
    ours, theirs = ({s.name: s for s in graph.inputs if s.required or s.name in wanted} for graph in graphs)
    # Names outrank values: swapped operands are a fault, not a renaming.
    named = _by_name(
        graphs, list(ours), list(theirs), overrides.partners, lambda a, b: bool(_input_axes(ours[a], theirs[b]))
    )
    rest = [name for name in ours if name not in named]

    def dissimilarity(name: str, other: str) -> tuple[bool, float]:
        similarity = SequenceMatcher(None, name.lower(), other.lower()).ratio()
        return ours[name].dtype != theirs[other].dtype, -similarity if similarity > 0.7 else 0

    options = {
        name: sorted(
            (o for o in theirs if o not in named.values() and _input_axes(ours[name], theirs[o])),
            key=lambda o: dissimilarity(name, o),
        )
        for name in rest
    }

    def assignments(chosen: dict[str, str], remaining: Sequence[str]) -> Iterator[dict[str, str]]:
        if not remaining:
            yield chosen
            return
        free = [other for other in options[remaining[0]] if other not in chosen.values()]
        for other in free:
            yield from assignments(chosen | {remaining[0]: other}, remaining[1:])
        if not free:
            yield from assignments(chosen, remaining[1:])

    def orders(spec: TensorSpec, other: TensorSpec) -> list[Axes]:
        if spec.name in overrides.axes:
            return [overrides.axes[spec.name]]
        found = _input_axes(spec, other) or [None]
        # Within one format, a transposed input of the same shape is a fault, not another framework's layout.
        return [None] if found[0] is None and share_layouts(reference, candidate) else found

    def pairings() -> Iterator[list[InputSpecs]]:
        for chosen in islice(assignments(named, rest), _MOST_INPUT_PAIRINGS):
            alone = [(s, 0) for n, s in ours.items() if n not in chosen]
            alone += [(s, 1) for n, s in theirs.items() if n not in chosen.values()]
            for spec, position in alone:
                if spec.name not in supplied:
                    others = ", ".join(f"{s.name!r} {s}" for s in graphs[1 - position].inputs) or "none"
                    raise InputError(
                        f"Input {spec.name!r} of {graphs[position].label}, {spec}, has no counterpart in "
                        f"{graphs[1 - position].label}, whose inputs are {others}. "
                        f"Pair it with --pair REFERENCE=CANDIDATE, or supply it with --input {spec.name}=FILE."
                    )
            paired = [(spec, theirs[chosen[name]]) for name, spec in ours.items() if name in chosen]
            for axes in product(*(orders(a, b) for a, b in paired)):
                shared = [InputSpecs(a, b, order) for (a, b), order in zip(paired, axes, strict=True)]
                yield shared + [InputSpecs(spec, spec, only=position) for spec, position in alone]

    return islice(pairings(), _MOST_INPUT_PAIRINGS)


def pair_outputs(
    reference: Graph, candidate: Graph, results: Sequence[tuple[Values, Values]], overrides: Overrides
) -> dict[str, tuple[Pair, float]]:
    """For each of the reference's outputs that has a counterpart, the pair and how well the values agree."""
    ours, theirs = results[0]

    def best(name: str, other: str) -> tuple[Pair, float] | None:
        ends = End.of(reference, name, ours[name]), End.of(candidate, other, theirs[other])
        if not are_comparable(ends[0].encoding, ends[1].encoding):
            return None
        shapes = ours[name].shape, theirs[other].shape
        orders = (overrides.axes[name],) if name in overrides.axes else interface_layouts(*shapes)
        if shapes[0] == shapes[1] and share_layouts(reference, candidate):
            orders = orders[:1]  # a transpose here is a fault, not another framework's layout
        if not orders or (orders[0] is not None and len(orders[0]) != len(shapes[0])):
            return Pair.between(*ends), -math.inf
        scored = [(pair := Pair.between(*ends, axes, shapes), likeness(pair, results).snr_db) for axes in orders]
        leader = max(scored, key=lambda entry: entry[1])
        return leader if leader[1] >= max(scored[0][1], 0) + _CLEAR_DB else scored[0]

    def is_meaningful(name: str, other: str) -> bool:
        if any(map(_POSITION.fullmatch, (name, other))):
            return name == other
        return not _GENERATED_NAME.search(reference.public_names.get(name, name))

    named = _by_name((reference, candidate), list(ours), list(theirs), overrides.partners, is_meaningful)
    is_tuple = any(all(map(_POSITION.fullmatch, side)) for side in (ours, theirs))
    if is_tuple and len(ours) == len(theirs) and share_layouts(reference, candidate):
        # An exporter keeps a tuple's order, and only by that can a caller tell results of one shape apart.
        in_order = {a: b for a, b in zip(ours, theirs, strict=True) if ours[a].shape == theirs[b].shape}
        named |= {a: b for a, b in in_order.items() if a not in named and b not in named.values()}
    paired = {name: found for name, other in named.items() if other and (found := best(name, other))}
    # A dump may hold a model's inner tensors under their own names.
    inner = {name for graph in (reference, candidate) for name in graph.producers if name not in graph.source.outputs}
    inner = set() if reference.operators and candidate.operators else inner
    free = [(a, b) for a in ours if a not in named for b in theirs if b not in named.values() and not {a, b} & inner]
    scored = [found for a, b in free if ours[a].size == theirs[b].size and (found := best(a, b))]
    taken = set()
    # Where values cannot tell, the stable sort leaves outputs in their order.
    for pair, score in sorted(scored, key=lambda entry: -max(entry[1], _CLEAR_DB / 2)):
        if pair.reference.name not in paired and pair.candidate.name not in taken:
            paired[pair.reference.name] = pair, score
            taken.add(pair.candidate.name)
    for name, other in free:
        is_evident = name == other or len(ours) == len(theirs) == 1
        if is_evident and name not in paired and other not in taken and (found := best(name, other)):
            paired[name] = found
    if not paired:
        listed = [", ".join(f"{n!r} {format_shape(v.shape)}" for n, v in side.items()) for side in (ours, theirs)]
        raise InputError(
            f"Nothing could be compared: {reference.label} gives {listed[0]}, and {candidate.label} gives {listed[1]}. "
            "Pair outputs with --pair REFERENCE=CANDIDATE."
        )
    return {name: paired[name] for name in ours if name in paired}
