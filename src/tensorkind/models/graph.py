"""A model as operators and tensors, whatever its format."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray

from tensorkind.dtypes import DType, TensorSpec
from tensorkind.errors import InputError
from tensorkind.models.constants import Constant, Use, as_affine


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


PRODUCTS = (Role.DOT, Role.DEPTHWISE)
TRANSPARENT = (Role.LAYOUT, Role.CONVERT)  # these pass values on
_SYNONYMS = {"logistic": "sigmoid", "concatenation": "concat", "maximum": "max", "minimum": "min", "relu6": "clip"}


@cache
def _kind(type_name: str) -> str:
    plain = re.sub(r"^qlinear|_\dd$|_", "", type_name.lower())
    return _SYNONYMS.get(plain, plain)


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
    bias: str | None = None  # the input that a product adds to its result
    parameters: tuple[str, ...] = ()  # the inputs that are scales and zero points
    activation: str | None = None  # one that is fused into it
    bounds: tuple[float, float] | None = None  # what it, or that activation, clamps its result to
    leak: float | None = None  # its slope below zero, if it is a leaky ReLU that holds that as a setting
    casts_to: DType | None = None
    computes_in: DType | None = None  # where the runtime works in a narrower float than its tensors declare
    known_as: str = ""  # its kind, where its type's spelling does not give that
    module: str | None = None  # the path of the module or layer that it came from, such as "layer2.1.conv1"
    source: str | None = None  # and the line, such as "nets.py:52"

    @property
    def kind(self) -> str:
        """The type, in a spelling that formats and quantised forms mostly share: "add", "maxpool", "argmax"."""
        return self.known_as or _kind(self.type)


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
    companions: Mapping[str, bytes] = field(default_factory=dict)  # files that belong beside `content`, by extension

    def read(self) -> bytes:
        return self.content.read_bytes() if isinstance(self.content, Path) else self.content


@dataclass(frozen=True)
class Seam:
    """A tensor that two models both have, of which a mix of them computes one and converts it for the other."""

    specs: tuple[TensorSpec, TensorSpec]  # the guest's and the host's
    writer: int
    axes: tuple[int, ...] | None  # the order in which the host holds the guest's axes
    is_reshaped: bool  # after that

    @property
    def layout_changes(self) -> list[tuple[str, tuple[int, ...]]]:
        """Each "transpose" with its order, and each "reshape" with its shape, on the way from the writer."""
        guest, host = (spec.static_shape or () for spec in self.specs)
        axes = self.axes or tuple(range(len(guest)))
        if self.writer:
            back = tuple(map(axes.index, range(len(axes))))
            changes = [("reshape", tuple(guest[axis] for axis in axes)), ("transpose", back)]
        else:
            changes = [("transpose", axes), ("reshape", host)]
        return [change for change in changes if (self.is_reshaped if change[0] == "reshape" else self.axes)]


@dataclass(eq=False)
class Graph(ABC):
    can_splice: ClassVar[bool] = False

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
    has_fixed_draws: bool = False
    has_state: bool = False  # values that outlive a run
    dispensable_outputs: Mapping[str, str] = field(default_factory=dict)  # by the field that may be left out whole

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

    def bodies(self, operator: Operator) -> Sequence[Graph]:
        """The branches and loops inside an operator, at any depth. They can be read, but not rewritten or run."""
        return ()

    def inlined(self) -> Graph:
        """The same model, with each call of a function or a composite replaced by the operators in it."""
        return self

    def slot(self, name: str) -> Hashable:
        """What `with_constants` calls one of `constants`, here or in a body; None if it cannot be replaced."""
        return None

    def with_constants(self, values: Mapping[Hashable, NDArray[Any]]) -> Graph:
        """A graph whose variants hold other values, rounded to the stored type, in these slots."""
        return self

    def multiplying_in(self, element: DType, is_affected: Callable[[Operator], bool] = lambda _: True) -> Graph:
        """As it runs where the factors of float32 products are first rounded to the precision of a narrower float."""

        def rounds(graph: Graph, operator: Operator) -> bool:
            types = (graph.specs[name].dtype.name for name in operator.outputs[:1] if name in graph.specs)
            return operator.role in PRODUCTS and next(types, "float32") == "float32" and is_affected(operator)

        def marked(operator: Operator) -> Operator:
            inner = (rounds(body, each) for body in self.bodies(operator) for each in body.operators)
            return replace(operator, computes_in=element) if rounds(self, operator) or any(inner) else operator

        operators = tuple(map(marked, self.operators))
        return self if operators == self.operators else replace(self, operators=operators)

    def with_fixed_draws(self) -> Graph | None:
        """The same model with the numbers of `models.draws` in place of random ones; None if that cannot be done."""
        return None

    def spliced(self, guest: Graph, seams: Sequence[Seam]) -> bytes:
        """The file of this model with some operators from another of its format, if it `can_splice`."""
        raise NotImplementedError

    def quantizer_name(self, operator: Operator, counterparts: Sequence[Operator]) -> str:
        """What a quantiser has to be told to leave an operator alone. `counterparts` is what one made of it."""
        return operator.module or operator.name or operator.outputs[0]

    def in_float64(self, output: str, fed: Mapping[str, NDArray[Any]]) -> NDArray[Any] | None:
        """A tensor computed from the `fed` ones with all floats widened to float64; None if that cannot be done."""
        return None

    def constants_of(self, operator: Operator) -> list[Constant]:
        """The numbers that an operator computes with, without its bodies'. Gains and offsets come as they apply."""
        if operator.role in (*TRANSPARENT, Role.SHAPE):
            return []
        names = [name for name in operator.inputs if name not in operator.parameters]
        operands = [(name, found) for name in names if (found := self._constant_operand(name))]
        if operator.role is Role.ELEMENTWISE and len(operands) == 1 and len(names) == 2:
            return as_affine(operator.kind, operands[0][1], is_first=operands[0][0] == names[0])

        def use(name: str, constant: Constant) -> Use:
            if operator.role is Role.LOOKUP and name == names[0]:
                return Use.WEIGHTS
            if operator.role not in PRODUCTS:
                return Use.OTHER
            if name == operator.bias:
                return Use.OFFSET
            # A recurrent cell also has biases and initial states.
            return Use.WEIGHTS if name in names[:2] or constant.values.squeeze().ndim > 1 else Use.OTHER

        return [constant.used_as(use(name, constant)) for name, constant in operands]

    def weight_count(self, operator: Operator) -> int | None:
        """The size of its largest constant: 0 if it has none, and None if that is not known."""
        if operator.weight_bits or not self.constants:
            return None
        sizes = [0]
        for name in operator.inputs:
            if name not in self.activations and name != operator.bias and name not in operator.parameters:
                stored, _ = self.stored_behind(name)
                if stored is None:
                    return None
                sizes.append(self.specs[stored].size or 0)
        return max(sizes)

    def weight_bytes(self, operators: Iterable[Operator]) -> int:
        """The size of the constants that these operators read themselves."""
        specs = (self.specs.get(name) for name in {n for op in operators for n in op.inputs if n in self.constants})
        return sum(spec.dtype.nbytes(spec.size) for spec in specs if spec and spec.size and spec.dtype.bits)

    def stored_behind(self, name: str) -> tuple[str | None, list[Operator]]:
        """The constant that a tensor is another type or layout of, and the operators on the way back to it."""
        passed: list[Operator] = []
        while name not in self.constants:
            producer = self.producers.get(name)
            if not (producer and producer.role in TRANSPARENT and producer.inputs) or producer in passed:
                return None, passed
            passed.append(producer)
            name = producer.inputs[0]
        return name, passed

    def _constant_operand(self, operand: str) -> Constant | None:
        """It keeps the layout in which it is stored."""
        name, passed = self.stored_behind(operand)
        if name is None:
            return None
        constant = Constant.decode(self.constant(name), self.specs[name], self.slot(name))
        for producer in reversed(passed):
            spec = self.specs.get(producer.outputs[0]) or TensorSpec(producer.casts_to or self.specs[name].dtype)
            is_narrower = spec.quantization or (spec.dtype.is_float and spec.dtype.bits < self.specs[name].dtype.bits)
            if constant and constant.codes is None and producer.role is Role.CONVERT and is_narrower:
                is_moved = any(earlier.role is Role.LAYOUT for earlier in passed[passed.index(producer) :])
                if is_moved and spec.quantization and spec.quantization.axis is not None:
                    return None
                constant = constant.stored_as(spec)
        return constant and replace(constant, is_rearranged=any(each.role is Role.LAYOUT for each in passed))

    def has_effects(self, operator: Operator) -> bool:
        """Whether an operator must run though nothing reads its outputs."""
        return not operator.outputs

    def tested_values(self, name: str) -> list[int]:
        """The constants that an integer input is compared with to choose a branch."""
        return []

    def numbered(self) -> Sequence[str]:
        """The names of its tensors in the format's own order, if the format numbers them."""
        return ()

    def is_written_like(self, other: Graph) -> bool:
        """Whether both come from one format, and so share their layouts and operator types."""
        return type(self) is type(other)

    def lays_out_like(self, other: Graph) -> bool:
        """Whether the other's inputs and outputs of the same shapes must have their axes in the same order."""
        return self.is_written_like(other)

    def holds_for(self, fed: Mapping[str, NDArray[Any]]) -> bool:
        """Whether these are the operators that run on such inputs. A traced graph shows one way through the code."""
        return True

    @property
    def label(self) -> str:
        return self.source.label

    @property
    def files(self) -> tuple[Path, ...]:
        """All that it was read from."""
        return (self.source.content, *self.data_files) if isinstance(self.source.content, Path) else self.data_files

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
    def total_weight_bytes(self) -> int:
        return self.weight_bytes(self.operators)

    @cached_property
    def activations(self) -> dict[str, int]:
        """The tensors that depend on the inputs' values or on chance, each with its place in execution order."""
        places = {spec.name: place for place, spec in enumerate(self.inputs) if spec.required}
        for operator in self.operators:
            is_fed = operator.role is not Role.SHAPE and any(name in places for name in operator.inputs)
            if is_fed or operator.role is Role.RANDOM:
                for name in operator.outputs:
                    places.setdefault(name, len(places))
        return places

    @cached_property
    def inner_tensors(self) -> tuple[str, ...]:
        """The activations worth observing, in execution order."""
        return tuple(name for name in self.activations if name in self.producers and self.is_observable(name))

    @property
    def observable(self) -> list[str]:
        """The inner tensors and the outputs."""
        return list(dict.fromkeys([*self.inner_tensors, *self.source.outputs]))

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
