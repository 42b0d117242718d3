"""A graph whose operators are Python calls on a framework's own tensors, and which runs in this process."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from tensorkind.dtypes import TensorSpec
from tensorkind.models.graph import Graph, Operator, Source
from tensorkind.models.opaque import BareGraph

Arrays = Mapping[str, NDArray[Any]]


@dataclass(eq=False)
class Ref:
    """Stands for a tensor among a call's arguments."""

    name: str


@dataclass(frozen=True)
class Call:
    target: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    results: Sequence[Ref | None]  # one for each item of what it returns, flattened
    module: str | None = None
    source: str | None = None

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(item.name for item in flattened((self.args, self.kwargs)) if isinstance(item, Ref))

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(result.name for result in self.results if result)


def flattened(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from flattened(item)
    else:
        yield tree


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """The same lists, tuples and dicts, with their items changed."""
    if isinstance(tree, dict):
        return {key: mapped(item, change) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return (tuple if isinstance(tree, tuple) else list)(mapped(item, change) for item in tree)
    return change(tree)


def run_calls(
    calls: Sequence[Call],
    given: Mapping[str, Any],
    outputs: Collection[str],
    invoke: Callable[[Call, Sequence[Any], Mapping[str, Any]], Any] | None = None,
) -> dict[str, Any]:
    """Calls read a `given` value even where one of them writes that name. Each result is freed after its last use."""
    last_reader = {name: call for call in calls for name in call.reads if name not in outputs}
    written: dict[str, Any] = {}

    def value(item: Any) -> Any:
        return (given if item.name in given else written)[item.name] if isinstance(item, Ref) else item

    for call in calls:
        args, kwargs = mapped((call.args, call.kwargs), value)
        returned = invoke(call, args, kwargs) if invoke else call.target(*args, **kwargs)
        written |= {ref.name: item for ref, item in zip(call.results, flattened(returned), strict=False) if ref}
        for name in call.reads:
            if last_reader.get(name) is call:
                written.pop(name, None)
    return {name: (written if name in written else given)[name] for name in outputs}


class Names:
    """Hands out names, with a number added to one that is taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(taken, 0)

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 0
        return name


class CallLog:
    """Calls as they are written down, and the tensors between them."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.specs: dict[Ref, TensorSpec | None] = {}
        self.names = Names()

    def add(self, name: str, spec: TensorSpec | None) -> Ref:
        self.specs[ref := Ref(self.names.new(name))] = spec
        return ref

    def name_results(self, results: Mapping[str, Ref], identity: Callable[..., Any]) -> None:
        """One that is also an input, a weight or another result gets a copy."""
        free = {ref for call in self.calls for ref in call.results}
        for name in results:
            self.names.new(name)
        for ref in (each for each in self.specs if each.name in results):
            ref.name = self.names.new(ref.name)
        for name, ref in results.items():
            if ref not in free:
                self.calls.append(Call(identity, (ref,), {}, (ref := self.add("copy", self.specs[ref]),)))
            free.discard(ref)
            ref.name = name

    def described(self) -> dict[str, TensorSpec]:
        return {ref.name: replace(spec, name=ref.name) for ref, spec in self.specs.items() if spec}


@dataclass(eq=False, kw_only=True)
class CallGraph(Graph):
    """A variant's `binding` is a function from fed arrays to its outputs."""

    calls: Sequence[Call]  # one for each operator
    replaced: Mapping[Hashable, NDArray[Any]] = field(default_factory=dict)

    @abstractmethod
    def compute(self, operators: Sequence[Operator], outputs: Sequence[str], fed: Arrays) -> dict[str, NDArray[Any]]:
        """Runs these operators, with the `replaced` constants."""

    @abstractmethod
    def saved(self, operators: Sequence[Operator], inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> bytes:
        """These operators as a file of the framework's."""

    def slot(self, name: str) -> Hashable:
        return name

    def with_constants(self, values: Mapping[Hashable, NDArray[Any]]) -> Graph:
        return replace(self, replaced=values)

    def is_observable(self, name: str) -> bool:
        return name in self.specs

    def has_effects(self, operator: Operator) -> bool:
        return False

    def _build(
        self, operators: Sequence[Operator], inputs: Sequence[TensorSpec], outputs: Sequence[str], standalone: bool
    ) -> Source:
        def run(fed: Arrays) -> dict[str, NDArray[Any]]:
            return compute({spec.name: fed[spec.name] for spec in inputs})

        compute = partial(self.compute, operators, outputs)
        content = self.saved(operators, inputs, outputs) if standalone else b""
        return Source(self.label, self.source.format, content, tuple(inputs), tuple(outputs), binding=run)


def bare_graph(label: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec] = ()) -> Graph:
    source = Source(label, "python", b"", tuple(inputs), tuple(spec.name for spec in outputs))
    specs = {spec.name: spec for spec in (*outputs, *inputs)}
    return BareGraph(source, tuple(outputs), (), specs, (), can_rewrite=False)
