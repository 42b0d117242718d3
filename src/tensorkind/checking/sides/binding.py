"""Gives a model that runs in this process its flat inputs, and finds types and a layout that it accepts."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from tensorkind.checking.inputs.dataset import MOST_DEFAULT_SAMPLES
from tensorkind.checking.inputs.folders import samples_in
from tensorkind.checking.inputs.shapes import MAX_GENERATED_ELEMENTS, InputSpecs, attempts, resolve
from tensorkind.checking.pairing.layouts import channel_moves, reordered
from tensorkind.checking.sides.arguments import Input, Routes, fitting_shape, plain, route
from tensorkind.checking.sides.protocol import Values
from tensorkind.dtypes import SCALARS, TensorSpec, dtype
from tensorkind.errors import InputError, ModelError
from tensorkind.files.formats.table import IMAGE
from tensorkind.files.locate import locate
from tensorkind.files.store import is_tensor_file, peek
from tensorkind.models.calls import bare_graph
from tensorkind.models.graph import Graph
from tensorkind.numerics.arrays import Array, as_array
from tensorkind.runtimes.hosted.nesting import is_array, leaves_of
from tensorkind.runtimes.hosted.protocol import Hosted, Interface

Supplied = Sequence[tuple[str | None, Any]]


@dataclass(frozen=True)
class Bound:
    model: Hosted
    interface: Interface
    graph: Graph  # from a first call; without operators or outputs if none succeeded
    probe: Values | None  # what that call was fed

    @property
    def label(self) -> str:
        return self.model.label


def bind(model: Hosted, supplied: Supplied, other: Graph | None) -> tuple[Bound, Supplied]:
    """`other` is the other side, if its inputs are known. Also returns what was supplied, as flat arrays and files."""
    given = [leaf.value for _, item in supplied for leaf in leaves_of(item, "")]
    has_arrays = bool(given)
    model.example_device = next((each.device for each in given if not getattr(each, "is_cpu", True)), None)
    if model.declared:
        flat = _flat_for(model.declared.inputs, supplied, has_arrays=has_arrays)
        return _first_accepted(model, [model.declared], {n: v for n, v in flat if n and is_array(v)}), flat
    model = model.suited_to(other) if other else model
    inputs, public = (other.inputs, other.public_names) if other else ((), {})
    declared = [replace(spec, name=public.get(spec.name, spec.name)) for spec in inputs if spec.required]
    theirs = {spec.name for spec in (*inputs, *declared)} - set(Routes(model.signature).keywords)
    examples: list[tuple[str | None, Any]] = []  # arguments of the call
    rest: list[tuple[str | None, Any]] = []  # what is fed to flat inputs, once those are known
    for name, item in supplied:
        is_flat = name in theirs or (name is not None and "." in name)
        (rest if is_flat or _is_file(item, among_arrays=has_arrays) else examples).append((name, item))
    if other is None:
        declared = [] if has_arrays else list(model.usual_inputs)
        declared = declared or [spec for name, item in rest for spec in _specs_in(name, item)]
        if not (declared or has_arrays):
            raise InputError(
                f"{model.label} declares no inputs, and no other side does. "
                "Supply examples with inputs=(x, ...) or --input FILE."
            )
    args = [item for name, item in examples if name is None]
    routes = route(model, args, {name: item for name, item in examples if name}, declared)
    arrays = {each.name: as_array(each.example) for each in routes.inputs if each.example is not None}
    interfaces = _interfaces(model, routes, arrays, may_split=other is None)
    return _first_accepted(model, interfaces, arrays), [*arrays.items(), *rest]


def _is_file(item: object, *, among_arrays: bool) -> bool:
    """Among arguments, text may be a setting instead, as in reduction="mean"."""
    return isinstance(item, os.PathLike) or (isinstance(item, str) and (is_tensor_file(item) or not among_arrays))


def _flat_for(inputs: Sequence[TensorSpec], supplied: Supplied, *, has_arrays: bool) -> Supplied:
    """Nested arguments go to declared inputs by name, else in order. Settings that the export fixed are dropped."""
    names = {plain(spec.name): spec.name for spec in inputs}
    flat: list[tuple[str | None, Any]] = []
    for name, item in supplied:
        leaves = leaves_of(item, name or "")
        if not leaves and (not has_arrays or _is_file(item, among_arrays=True) or plain(name or "") in names):
            flat.append((name, item))
        for leaf in leaves:
            fallback = name if leaf.value is item else None
            flat.append((names.get(plain(leaf.name), fallback) if name else None, as_array(leaf.value)))
    return flat


def _specs_in(name: str | None, item: Any) -> Iterator[TensorSpec]:
    """The inputs that an array, a file or a folder of samples implies."""
    if is_array(item):
        yield TensorSpec(dtype(item.dtype), tuple(item.shape), name or "")
        return
    path = locate(item)
    samples = samples_in(path, lambda _: False) if path.is_dir() else []
    file = peek(samples[0] if samples else path)
    if file.untyped:
        raise InputError(f"{item} does not say its shape, and no model declares one. Convert it to a .npy file.")
    for key, spec in file.specs.items():
        if file.format is IMAGE:
            shape = spec.static_shape or ()
            spec = TensorSpec(SCALARS["float32"], (1, shape[2] if len(shape) > 2 else 1, *shape[:2]))
        elif samples:
            spec = replace(spec, shape=tuple(f"{key}:{axis}" for axis in range(len(spec.shape or ()))))
        if spec.description != "output":
            yield replace(spec, name=name or key or path.stem, description="")


def _interfaces(model: Hosted, routes: Routes, arrays: Mapping[str, Array], *, may_split: bool) -> Iterator[Interface]:
    """Likeliest first. The model may want another float type, its channels elsewhere, or one sample at a time."""
    public_names = {each.name: each.declared.name for each in routes.inputs if each.declared}
    offered = [_offered(each, arrays.get(each.name)) for each in routes.inputs]
    own = [replace(spec, dtype=model.element_type(spec.dtype)) for spec in offered]
    # A framework's own tensor is of the type that the user meant. A NumPy array is often float64 by accident.
    meant = [
        theirs if each.example is not None and not isinstance(each.example, np.ndarray) else ours
        for each, theirs, ours in zip(routes.inputs, offered, own, strict=True)
    ]
    counts = {spec.shape[0] if spec.shape and len(spec.shape) > 1 else None for spec in offered}
    # More rows than a check would generate are a data set, and fewer are one call, just as the user wrote it.
    is_data_set = may_split and len(counts) == 1 and isinstance(n := counts.pop(), int) and n > MOST_DEFAULT_SAMPLES
    changes = [_any_batch] * is_data_set + [_unchanged, _channels_first, _channels_last] + [_one_sample] * may_split
    seen = []
    for change, specs in product(changes, (meant, own, offered)):
        if (inputs := tuple(map(change, specs))) not in seen:
            seen.append(inputs)
            yield Interface(inputs, routes.arguments, public_names)


def _offered(found: Input, example: Array | None) -> TensorSpec:
    """In the other side's shape, so that its sizes are free or fixed alike."""
    if found.declared is None:
        assert example is not None
        return TensorSpec(dtype(example.dtype), example.shape, found.name)
    element, shape = SCALARS["float32"] if found.declared.quantization else found.declared.dtype, found.declared.shape
    if example is not None:
        element = element if isinstance(found.example, np.ndarray) else dtype(example.dtype)
        shape = example.shape if (fitting := fitting_shape(found.declared, example.shape)) is None else fitting
    return TensorSpec(element, shape, found.name, image=found.declared.image)


def _unchanged(spec: TensorSpec) -> TensorSpec:
    return spec


def _moved(spec: TensorSpec, move: int) -> TensorSpec:
    moves = channel_moves(len(spec.shape or ())) if spec.dtype.is_float else []
    return replace(spec, shape=reordered(spec.shape, moves[move])) if moves else spec  # type: ignore[arg-type]


def _channels_first(spec: TensorSpec) -> TensorSpec:
    return _moved(spec, -1)


def _channels_last(spec: TensorSpec) -> TensorSpec:
    return _moved(spec, 0)


def _any_batch(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=("batch", *(spec.shape or ())[1:]))


def _one_sample(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=spec.shape[1:]) if spec.shape and len(spec.shape) > 2 else spec


def _first_accepted(model: Hosted, interfaces: Iterable[Interface], examples: Mapping[str, Array]) -> Bound:
    """If it accepts none, the first stands: the check's own first run then says what it refused."""
    options = list(interfaces)
    for interface in options:
        for fed in _probes(interface.inputs, examples):
            with suppress(ModelError):
                return Bound(model, interface, model.trace(interface, fed), fed)
    return Bound(model, options[0], bare_graph(model.label, options[0].inputs), None)


def _probes(inputs: Sequence[TensorSpec], examples: Mapping[str, Array]) -> Iterator[Values]:
    """The user's first sample where that fits, and else ones, which any table, mask or division takes."""
    fitting = {}
    for place, spec in enumerate(inputs):
        if (example := examples.get(spec.name)) is not None:
            parts = (example[:1], example, example[0]) if example.ndim and len(example) else (example,)
            if accepted := [part for part in parts if spec.accepts_shape(part.shape)]:
                fitting[place] = np.asarray(accepted[0])
    described, seen = [InputSpecs(spec, spec) for spec in inputs], []
    for sizes in attempts((1, 2), is_supplied=False):
        shapes, _ = resolve(described, {place: part.shape for place, part in fitting.items()}, {}, sizes)
        if shapes not in seen and sum(map(math.prod, shapes)) <= MAX_GENERATED_ELEMENTS:
            seen.append(shapes)
            yield {
                spec.name: _stored(fitting[place] if place in fitting else np.ones(shape, np.int8), spec)
                for place, (spec, shape) in enumerate(zip(inputs, shapes, strict=True))
            }


def _stored(values: Array, spec: TensorSpec) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(values.astype(spec.dtype.numpy), order="C")
