"""Matches the parameters of a model that declares no inputs with the user's arguments and the other side's inputs."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

import numpy as np

from tensorkind.checking.pairing.layouts import Shape, channel_moves, reordered
from tensorkind.dtypes import TensorSpec
from tensorkind.errors import InputError
from tensorkind.runtimes.hosted.nesting import PASTS, filled, leaves_of
from tensorkind.runtimes.hosted.protocol import Arguments, Hosted

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Input:
    name: str
    example: Any = None  # the user's
    declared: TensorSpec | None = None  # the other side's, under its public name


@dataclass
class Routes:
    """How flat inputs become a call."""

    signature: inspect.Signature
    inputs: list[Input] = field(default_factory=list)
    fillers: dict[str, Callable[[Mapping[str, Any]], Any]] = field(default_factory=dict)  # by parameter

    def positions(self, count: int) -> list[str]:
        """The parameters that so many arguments go to. Those of `*args` are called args.0, args.1 and so on."""
        parameters = self.signature.parameters.values()
        named = [each.name for each in parameters if each.kind in _POSITIONAL]
        rest = (f"{each.name}.{at}" for each in parameters if each.kind is each.VAR_POSITIONAL for at in range(count))
        return [*named, *rest][:count]

    @property
    def keywords(self) -> list[str]:
        kinds = (*_POSITIONAL, Parameter.KEYWORD_ONLY)
        return [name for name, each in self.signature.parameters.items() if each.kind in kinds]

    def arguments(self, values: Mapping[str, Any]) -> Arguments:
        kwargs, args = {parameter: fill(values) for parameter, fill in self.fillers.items()}, []
        for parameter in self.positions(len(kwargs)):
            if parameter not in kwargs:
                break
            args.append(kwargs.pop(parameter))
        return args, kwargs


def plain(name: str) -> str:
    """Exporters join the parts of a nested argument with dots or with underscores."""
    name = re.sub(r"[\W_]+", ".", re.sub(r"^serving_default_|:0$", "", name)).strip(".").lower()
    return re.sub(r"(key|value)\.cache\.(\d+)$", r"\2.\1", re.sub(r"^past\.key\.values\b", "cache", name))


def route(model: Hosted, args: Sequence[Any], kwargs: Mapping[str, Any], declared: Sequence[TensorSpec]) -> Routes:
    """The user's arguments keep their places and their nesting. Other inputs go by name, else in order."""
    routes = Routes(model.signature)
    positions = routes.positions(len(args))
    if len(positions) < len(args):
        raise InputError(f"{model.label} takes {len(positions)} positional arguments, but {len(args)} are supplied.")
    if twice := [name for name in positions if name in kwargs]:
        raise InputError(f"Input {twice[0]!r} is supplied twice.")
    order = {name: place for place, name in enumerate(routes.keywords)}
    given = dict(zip(positions, args, strict=True)) | dict(sorted(kwargs.items(), key=lambda e: order.get(e[0], 1e9)))
    for parameter, value in given.items():
        routes.fillers[parameter] = lambda values, value=value, name=parameter: filled(value, name, values)  # type: ignore[misc]
    free = [name for name in routes.keywords if name not in given]
    left = _match_examples(routes, given, _in_order(declared), free)
    left = _route_by_name(model, routes, left, free)
    _route_in_order(model, routes, left)
    return routes


def _in_order(declared: Sequence[TensorSpec]) -> list[TensorSpec]:
    """A signature lists its inputs by name, and so args_10 before args_2."""
    numbered = [re.fullmatch(r"(\D*)(\d+)", spec.name) for spec in declared]
    if not all(numbered) or len({found[1] for found in numbered if found}) > 1:
        return list(declared)
    return sorted(declared, key=lambda spec: (len(spec.name), spec.name))


def fitting_shape(spec: TensorSpec, shape: Shape) -> tuple[Any, ...] | None:
    """The declared shape, with its channels where an example has them. The example may have an axis of samples."""
    if spec.shape is None:
        return (None,) * len(shape)
    for axes in (None, *channel_moves(len(spec.shape))):
        moved = TensorSpec(spec.dtype, reordered(spec.shape, axes))  # type: ignore[arg-type]
        if any(map(moved.accepts_shape, (shape, shape[1:], (1, *shape[1:])) if shape else (shape,))):
            return moved.shape
    return None


def _is_numbers(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, list) and bool(value) and all(map(_is_numbers, value)))


def _match_examples(
    routes: Routes, given: Mapping[str, Any], declared: list[TensorSpec], free: Sequence[str]
) -> list[TensorSpec]:
    """Returns the declared inputs that no example stands for. Python's numbers stay such unless one is declared."""
    arrays = {leaf.name: leaf.value for name, value in given.items() for leaf in leaves_of(value, name)}
    examples = arrays | {name: np.array(value) for name, value in given.items() if _is_numbers(value)}
    tests: tuple[Callable[[str, TensorSpec], bool], ...] = (
        lambda name, spec: plain(name) == plain(spec.name),
        # TorchScript's exporter adds a number to a name that is taken.
        lambda name, spec: plain(name) == plain(re.sub(r"\.\d+$", "", spec.name)) and "." not in name,
        lambda name, spec: not _parameter_for(spec, free) and _is_like(examples[name], spec, is_array=name in arrays),
        lambda name, spec: not _parameter_for(spec, free) and name in arrays,
    )
    matched: dict[str, TensorSpec] = {}
    for test in tests:
        for name in (name for name in examples if name not in matched):
            if spec := next((spec for spec in declared if test(name, spec)), None):
                matched[name] = spec
                declared.remove(spec)
    routes.inputs += (Input(n, value, matched.get(n)) for n, value in examples.items() if n in arrays or n in matched)
    return declared


def _is_like(example: Any, spec: TensorSpec, *, is_array: bool) -> bool:
    shape = tuple(example.shape)
    is_float = "float" in str(example.dtype)
    if not is_array:
        return spec.accepts_shape(shape) and is_float == spec.dtype.is_float
    return fitting_shape(spec, shape) is not None and (is_float == spec.dtype.is_float or bool(spec.quantization))


def _parameter_for(spec: TensorSpec, parameters: Sequence[str]) -> tuple[str, str] | None:
    """The parameter whose name an input's starts with, and the rest of that."""
    name = re.sub(r"^kwargs\.", "", plain(spec.name))
    for parameter in sorted(parameters, key=len, reverse=True):
        if f"{name}.".startswith(f"{plain(parameter)}."):
            return parameter, name.removeprefix(plain(parameter)).lstrip(".")
    is_past = re.match(r"past|pkv", name) and len(spec.shape or ()) >= 3
    return next(((parameter, name) for parameter in PASTS if parameter in parameters and is_past), None)


def _route_by_name(model: Hosted, routes: Routes, declared: list[TensorSpec], free: Sequence[str]) -> list[TensorSpec]:
    groups: dict[str, dict[str, TensorSpec]] = {}
    for spec in declared:
        if found := _parameter_for(spec, free):
            groups.setdefault(found[0], {})[found[1]] = spec
    for parameter, group in groups.items():
        if "" in group or len(group) == 1:  # such as x.1, or mask_input for mask
            groups[parameter] = group = {"": group.get("") or next(iter(group.values()))}
        _add(model, routes, parameter, group)
    return [spec for spec in declared if all(spec not in group.values() for group in groups.values())]


def _route_in_order(model: Hosted, routes: Routes, declared: Sequence[TensorSpec]) -> None:
    """Inputs beyond the last parameter are parts of it, as the two states of an LSTM are."""
    if not declared:
        return
    free = [name for name in routes.positions(len(routes.fillers) + len(declared)) if name not in routes.fillers]
    if not free and any(each.kind is each.VAR_KEYWORD for each in routes.signature.parameters.values()):
        free = [spec.name for spec in declared]
    free = free[: len(declared)]
    for place, parameter in enumerate(free):
        specs = declared[place:] if parameter == free[-1] else declared[place : place + 1]
        _add(model, routes, parameter, {str(at) * (len(specs) > 1): spec for at, spec in enumerate(specs)})


def _add(model: Hosted, routes: Routes, parameter: str, group: Mapping[str, TensorSpec]) -> None:
    names = {rest: spec.name if rest else parameter for rest, spec in group.items()}
    routes.inputs += (Input(names[rest], None, spec) for rest, spec in group.items())

    def fill(values: Mapping[str, Any]) -> Any:
        parts = {rest: values[name] for rest, name in names.items()}
        return parts[""] if "" in parts else model.grouped(parameter, parts)

    routes.fillers[parameter] = fill
