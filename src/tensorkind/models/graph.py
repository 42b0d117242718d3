"""A model as operators and tensors, whatever its format."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tensorkind.dtypes import DType, TensorSpec
from tensorkind.errors import InputError


class Role(Enum):
    """What an operator does to values, as far as pairing tensors and judging errors need to know."""

    DOT = auto()  # sums products across channels: convolutions, matrix products, recurrent cells
    DEPTHWISE = auto()  # sums products within each channel
    LOOKUP = auto()  # picks rows of its first input by its second
    SOFTMAX = auto()
    ELEMENTWISE = auto()  # activations and arithmetic
    CURVE = auto()  # elementwise too, but approximated to a few ulps of 1 however small the result
    DISCRETE = auto()  # may jump when an input moves a little: sorting, comparing, rounding, branching
    RANDOM = auto()
    PAD = auto()
    SELECT = auto()  # takes, joins or repeats parts of its inputs
    LAYOUT = auto()  # the same values in another shape or order
    CONVERT = auto()  # the same values in another type
    SHAPE = auto()  # reads only its input's shape
    OTHER = auto()


def role_table(types_by_role: Mapping[Role, str]) -> dict[str, Role]:
    return {name: role for role, names in types_by_role.items() for name in names.split()}


@dataclass(frozen=True)
class Operator:
    index: int  # in execution order
    type: str
    name: str
    role: Role
    inputs: tuple[str, ...]  # with what a control-flow operator's bodies read
    outputs: tuple[str, ...]
    quantizes_at_run_time: bool = False  # rounds a float input to 8 bits, with a scale taken from its values
    weight_bits: int | None = None  # where weights are packed into the bytes of a wider type
    lookup_axis: int = 0
    body_types: frozenset[DType] = frozenset()  # of the tensors inside a control-flow or composite operator


@dataclass(frozen=True)
class Source:
    """What a runtime loads. It takes values for `inputs`, and returns those of `outputs`, in their order."""

    label: str  # names the model in messages
    format: str
    content: Path | bytes
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[str, ...]
    folder: Path | None = None  # holds the external data of a model given as bytes
    binding: Any = None  # how the format addresses those inputs and outputs
    is_variant: bool = False  # made by Graph.rewrite, and so perhaps only a part of the model

    def read(self) -> bytes:
        return self.content.read_bytes() if isinstance(self.content, Path) else self.content


@dataclass(eq=False)
class Graph(ABC):
    source: Source
    outputs: tuple[TensorSpec, ...]
    operators: tuple[Operator, ...]
    specs: Mapping[str, TensorSpec]  # of the tensors whose type the file declares
    constants: Collection[str]
    facts: Mapping[str, str] = field(default_factory=dict)  # versions and producer
    metadata: Mapping[str, str] = field(default_factory=dict)  # whatever the model's author wrote
    public_names: Mapping[str, str] = field(default_factory=dict)  # a signature's names for inputs and outputs
    signatures: tuple[str, ...] = ()
    signature: str | None = None
    data_files: tuple[Path, ...] = ()  # external data
    can_rewrite: bool = True  # if not, it runs only as a whole

    @abstractmethod
    def constant(self, name: str) -> NDArray[Any]:
        """The stored values of one of `constants`."""

    @abstractmethod
    def _build(
        self, operators: Sequence[Operator], inputs: Sequence[TensorSpec], outputs: Sequence[str], standalone: bool
    ) -> Source:
        """A model of these operators, which read each of `inputs` from a graph input even if one of them writes it."""

    def is_observable(self, name: str) -> bool:
        """Whether making the tensor an output leaves the arithmetic, fused quantised operators above all, as it is."""
        return True

    def has_effects(self, operator: Operator) -> bool:
        """Whether an operator must run though nothing reads its outputs."""
        return not operator.outputs

    def tested_values(self, name: str) -> list[int]:
        """The constants that an integer input is compared with to choose a branch."""
        return []

    @property
    def label(self) -> str:
        return self.source.label

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.source.inputs

    @cached_property
    def producers(self) -> dict[str, Operator]:
        return {name: operator for operator in self.operators for name in operator.outputs}

    @cached_property
    def consumers(self) -> dict[str, list[Operator]]:
        consumers = defaultdict(list)
        for operator in self.operators:
            for name in dict.fromkeys(operator.inputs):
                consumers[name].append(operator)
        return dict(consumers)

    @cached_property
    def activations(self) -> dict[str, int]:
        """The tensors that depend on the inputs' values, each with its place in execution order."""
        places = {spec.name: place for place, spec in enumerate(self.inputs) if spec.required}
        for operator in self.operators:
            if operator.role is not Role.SHAPE and any(name in places for name in operator.inputs):
                for name in operator.outputs:
                    places.setdefault(name, len(places))
        return places

    @cached_property
    def inner_tensors(self) -> tuple[str, ...]:
        """The activations worth observing, in execution order."""
        return tuple(name for name in self.activations if name in self.producers and self.is_observable(name))

    def upstream(
        self, names: Iterable[str], boundary: Collection[str] = (), follow: Callable[[str], bool] | None = None
    ) -> tuple[list[Operator], list[str]]:
        """The operators that compute `names` from `boundary`, in order, and the boundary tensors that they read."""
        found: dict[int, Operator] = {}
        reached: dict[str, None] = {}
        pending = list(names)
        while pending:
            operator = self.producers.get(pending.pop())
            if operator is None or operator.index in found:
                continue
            found[operator.index] = operator
            for name in operator.inputs:
                if name in boundary:
                    reached[name] = None
                elif follow is None or follow(name):
                    pending.append(name)
        return [found[index] for index in sorted(found)], list(reached)

    def rewrite(
        self, outputs: Sequence[str], cuts: Mapping[str, TensorSpec] | None = None, *, standalone: bool = False
    ) -> Source:
        """A variant that returns `outputs`, and in which whatever reads a tensor in `cuts` reads a new input.

        The variant's inputs carry the names of the tensors that they stand for. A `standalone` one holds its weights.
        """
        if not self.can_rewrite:
            raise InputError(f"{self.label} runs only as a whole, so its inner tensors cannot be seen.")
        cuts = cuts or {}
        effects = [] if standalone else [operator for operator in self.operators if self.has_effects(operator)]
        effect_operands = [name for operator in effects for name in operator.inputs if name not in cuts]
        needed, _ = self.upstream([*outputs, *effect_operands], cuts)
        operators = sorted({op.index: op for op in (*needed, *effects)}.values(), key=lambda op: op.index)
        read = {name for operator in operators for name in operator.inputs}
        read |= {name for name in outputs if name not in self.producers}
        available = {spec.name: spec for spec in self.inputs} | {n: replace(s, name=n) for n, s in cuts.items()}
        inputs = [spec for name, spec in available.items() if name in read]
        return replace(self._build(operators, inputs, outputs, standalone), is_variant=True)
