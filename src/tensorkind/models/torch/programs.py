"""An exported program as a list of calls, whether it comes from memory or from a file."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import torch

from tensorkind.dtypes import Dim, TensorSpec, dtype
from tensorkind.errors import InputError
from tensorkind.models.calls import Call, Ref, flattened, mapped, run_calls
from tensorkind.models.origins import source_in
from tensorkind.models.torch.control import CONTROL


@dataclass(frozen=True)
class Body:
    """A graph as a function: the program's own, or a branch or a loop in it."""

    parameters: Sequence[str]
    calls: Sequence[Call]
    results: Any  # nested Refs and plain values

    def __call__(self, *values: Any) -> Any:
        names = {item.name for item in flattened(self.results) if isinstance(item, Ref)}
        found = run_calls(self.calls, dict(zip(self.parameters, values, strict=True)), names, invoke)
        return mapped(self.results, lambda item: found[item.name] if isinstance(item, Ref) else item)


def invoke(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A frame of its own, in which a tape finds the call that is running."""
    return call.target(*args, **kwargs)


@dataclass(frozen=True)
class Program:
    body: Body
    inputs: tuple[TensorSpec, ...]  # named after the body's parameters
    fixed: Mapping[str, Any]  # the other parameters: weights, buffers, and arguments that the export froze
    paths: Mapping[str, str]  # the module's names for those
    returned: Sequence[int]  # the results that the user gets
    updates: Mapping[int, str]  # those that are new values of a parameter
    nest: Callable[[list[Any]], Any]  # puts the user's results in their tuples and dicts


def module_in(paths: Iterable[str]) -> str | None:
    """The innermost of a node's stack of modules. Dynamo writes one as L['self'].layers[0]."""
    known = [path for path in paths if not path.startswith("_empty_nn_module_stack")]
    path = re.sub(r"^L\['self'\]|_modules", "", known[-1]) if known else ""
    return ".".join(re.findall(r"[^.\[\]']+", path)) or None


def declared_inputs(inputs: Mapping[str, tuple[Any, Sequence[int | tuple[str, int]]]]) -> tuple[TensorSpec, ...]:
    """From each input's type and sizes. A free size is a formula and the example's size."""
    free = {size[0] for _, sizes in inputs.values() for size in sizes if isinstance(size, tuple)}
    # A size such as 2*s0 cannot be chosen freely, so it and its symbols stay as in the example.
    bound = {s for text in free if not re.fullmatch(r"\w+( \+ [a-z]\w*)?", text) for s in re.findall(r"[a-z]\w*", text)}

    def dim(size: int | tuple[str, int]) -> Dim:
        if isinstance(size, int):
            return size
        return size[0] if bound.isdisjoint(re.findall(r"\w+", size[0])) else size[1]

    specs = [TensorSpec(dtype(kind), tuple(map(dim, sizes)), name) for name, (kind, sizes) in inputs.items()]
    caches = (spec.shape or () for spec in specs if re.search("past|cache", spec.name))
    pasts: dict[Dim, Dim] = {s[-2]: f"past {s[-2]}" for s in caches if len(s) > 2 and isinstance(s[-2], str)}
    return tuple(replace(spec, shape=tuple(pasts.get(d, d) for d in spec.shape or ())) for spec in specs)


def program_of(exported: torch.export.ExportedProgram) -> Program:
    body, signature = _body(exported.graph_module), exported.graph_signature
    stored, examples = {**exported.state_dict, **exported.constants}, _examples(exported.graph_module)
    inputs, fixed, paths = {}, {}, {}
    for name, spec in zip(body.parameters, signature.input_specs, strict=True):
        example = examples[name]
        if spec.target:
            fixed[name], paths[name] = stored[spec.target], spec.target
        elif isinstance(example, torch.Tensor):
            sizes: Iterable[Any] = example.shape
            inputs[name] = example.dtype, [s if isinstance(s, int) else (str(s), s.node.hint) for s in sizes]
        elif isinstance(example, torch.SymInt):
            raise InputError(f"The exported program's input {name!r} is a free integer; only tensors can be fed.")
        else:
            fixed[name] = getattr(spec.arg, "value", None)
    holders, outputs = {path: name for name, path in paths.items()}, list(enumerate(signature.output_specs))
    return Program(
        body,
        declared_inputs(inputs),
        fixed,
        paths,
        [place for place, spec in outputs if spec.kind.name == "USER_OUTPUT"],
        {
            place: holders[spec.target]
            for place, spec in outputs
            if "MUTATION" in spec.kind.name and spec.target in holders
        },
        exported.call_spec.out_spec.unflatten,
    )


def _examples(module: torch.fx.GraphModule) -> dict[str, Any]:
    return {node.name: node.meta.get("val") for node in module.graph.nodes}


def _body(module: torch.fx.GraphModule) -> Body:
    values: dict[torch.fx.Node, Any] = {}
    calls, results = [], None
    for node in module.graph.nodes:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = Ref(node.name)
        elif node.op == "get_attr":
            found = operator.attrgetter(node.target)(module)
            values[node] = _body(found) if isinstance(found, torch.fx.GraphModule) else found
        elif node.op == "output":
            results = args[0]
        elif node.target is operator.getitem and not isinstance(args[0], Ref):
            values[node] = args[0][args[1]]
        else:
            values[node] = mapped(node.meta.get("val"), partial(_numbered, node.name, count()))
            stack = (entry[0] for entry in (node.meta.get("nn_module_stack") or {}).values())
            is_control = getattr(node.target, "namespace", "") == "higher_order"
            target = CONTROL.get(node.target.__name__, node.target) if is_control else node.target
            origin = module_in(stack), source_in(node.meta.get("stack_trace") or "")
            calls.append(Call(target, args, kwargs, list(flattened(values[node])), *origin))
    return Body([node.name for node in module.graph.nodes if node.op == "placeholder"], calls, results)


def _numbered(name: str, numbers: Iterator[int], _: object) -> Ref:
    return Ref(f"{name}:{next(numbers)}")
