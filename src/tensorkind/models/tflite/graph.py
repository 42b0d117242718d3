"""TFLite behind the neutral graph view."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import DType, TensorSpec
from tensorkind.errors import FileError, InputError, suggest
from tensorkind.models.graph import Graph, Operator, Role, Seam, Source, role_table
from tensorkind.models.tflite.composites import inline_composites
from tensorkind.models.tflite.draws import with_fixed_draws
from tensorkind.models.tflite.metadata import image_inputs
from tensorkind.models.tflite.origins import with_origins
from tensorkind.models.tflite.parser import TfliteModel, decoding, items, operator_type, read_tflite_model, schema, text
from tensorkind.models.tflite.quantization import scale_details

_ROLES = role_table(
    {
        Role.DOT: """CONV_2D CONV_3D TRANSPOSE_CONV CONV_3D_TRANSPOSE FULLY_CONNECTED BATCH_MATMUL LSTM RNN SVDF
            UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN
            BIDIRECTIONAL_SEQUENCE_RNN STABLEHLO_CONVOLUTION STABLEHLO_DOT_GENERAL""",
        Role.DEPTHWISE: "DEPTHWISE_CONV_2D",
        Role.LOOKUP: "GATHER EMBEDDING_LOOKUP",
        Role.SOFTMAX: "SOFTMAX",
        Role.ELEMENTWISE: """ADD ADD_N SUB MUL DIV MINIMUM MAXIMUM POW NEG ABS SQUARE SQUARED_DIFFERENCE SQRT RSQRT EXP
            RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU PRELU HARD_SWISH""",
        Role.CURVE: "LOGISTIC TANH ELU GELU LOG SIN COS",
        Role.DISCRETE: """ARG_MAX ARG_MIN TOPK_V2 NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 WHERE UNIQUE EQUAL
            NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL FLOOR CEIL ROUND SIGN FLOOR_DIV FLOOR_MOD BUCKETIZE
            FAKE_QUANT IF WHILE STABLEHLO_SORT TFLite_Detection_PostProcess""",
        Role.RANDOM: "RANDOM_STANDARD_NORMAL RANDOM_UNIFORM MULTINOMIAL",
        Role.PAD: "PAD PADV2 MIRROR_PAD",
        Role.SELECT: "SLICE STRIDED_SLICE SPLIT SPLIT_V CONCATENATION PACK UNPACK TILE BROADCAST_TO SELECT SELECT_V2",
        Role.LAYOUT: "RESHAPE TRANSPOSE SQUEEZE EXPAND_DIMS",
        Role.CONVERT: "CAST QUANTIZE DEQUANTIZE DENSIFY",
        Role.SHAPE: "SHAPE RANK ZEROS_LIKE",
    }
)

_BIAS_POSITIONS = dict.fromkeys(("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), 2) | dict.fromkeys(
    ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"), 3
)
_BOUNDS = {"RELU": (0.0, np.inf), "RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}
_ACTIVATIONS = {code: name for name, code in vars(schema.ActivationFunctionType).items() if name.isupper() and code}


class Binding(NamedTuple):
    """Tensor indices within one subgraph."""

    subgraph: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    output_types: tuple[DType, ...]
    has_state: bool  # variables that outlive a run
    custom_operators: tuple[str, ...]
    has_external_buffers: bool


@dataclass(eq=False, kw_only=True)
class TfliteGraph(Graph):
    can_splice = True

    model: TfliteModel
    indices: Mapping[str, int]

    @property
    def subgraph(self) -> Any:
        return self.model.tree.subgraphs[self.source.binding.subgraph]

    def constant(self, name: str) -> NDArray[Any]:
        return self.model.values(self.subgraph.tensors[self.indices[name]])

    def bodies(self, operator: Operator) -> Sequence[Graph]:
        with decoding(self.label):
            places = sorted(self.model.called_subgraphs([self.subgraph.operators[operator.index]]))
            return [self._body(place) for place in places]

    def _body(self, place: int) -> Graph:
        names, specs, constants, operators = _contents(self.model, self.model.tree.subgraphs[place])
        source = replace(self.source, binding=self.source.binding._replace(subgraph=place))
        indices = {name: index for index, name in enumerate(names)}
        return replace(self, source=source, operators=operators, specs=specs, constants=constants, indices=indices)

    def inlined(self) -> Graph:
        with decoding(self.label):
            flat = inline_composites(self.model, self.source.binding.subgraph)
            return self if flat is self.model else _graph(flat, self.source.content, self.signature)

    def with_fixed_draws(self) -> Graph | None:
        with decoding(self.label):
            if not (model := with_fixed_draws(self.model, self.source.binding.subgraph)):
                return None
            fixed = _graph(replace(model, data_files=()), model.serialize(model.tree), self.signature)
        return replace(fixed, data_files=self.files, has_fixed_draws=True)

    def spliced(self, guest: Graph, seams: Sequence[Seam]) -> bytes:
        from tensorkind.models.tflite.splice import spliced

        assert isinstance(guest, TfliteGraph)
        return spliced((guest, self), (guest.model, self.model), (guest.indices, self.indices), seams)

    def quantizer_name(self, operator: Operator, counterparts: Sequence[Operator]) -> str:
        return operator.outputs[0]

    def slot(self, name: str) -> Hashable:
        return self.source.binding.subgraph, self.indices[name]

    def with_constants(self, values: Mapping[Any, NDArray[Any]]) -> Graph:
        from tensorkind.numerics.cast import cast

        tree = copy.copy(self.model.tree)
        tree.buffers, tree.subgraphs = list(tree.buffers), [copy.copy(subgraph) for subgraph in tree.subgraphs]
        for subgraph in tree.subgraphs:
            subgraph.tensors = items(subgraph.tensors)
        for (place, index), real in values.items():
            subgraph = tree.subgraphs[place]
            spec = self.model.spec(subgraph, index, "")
            assert spec
            stored = np.ascontiguousarray(cast(real, spec.dtype, overflow="saturate"))
            subgraph.tensors[index] = copy.copy(subgraph.tensors[index])
            subgraph.tensors[index].buffer = len(tree.buffers)
            tree.buffers.append(schema.BufferT(data=stored.reshape(-1).view(np.uint8)))
        return replace(self, model=replace(self.model, tree=tree))

    def numbered(self) -> Sequence[str]:
        return self.model.names(self.subgraph)

    def is_observable(self, name: str) -> bool:
        return name in self.specs

    def _build(
        self, operators: Sequence[Operator], inputs: Sequence[TensorSpec], outputs: Sequence[str], standalone: bool
    ) -> Source:
        tree, subgraph = copy.copy(self.model.tree), copy.copy(self.subgraph)
        tensors: list[Any] = []
        numbers: dict[int, int] = {}

        def keep(index: int) -> int:
            if index >= 0 and index not in numbers:
                numbers[index] = len(tensors)
                tensor = copy.copy(self.subgraph.tensors[index])
                tensors.append(tensor)
                if scale_details(tensor):
                    tensor.quantization = copy.deepcopy(tensor.quantization)
                    details = tensor.quantization.details
                    details.scales, details.zeroPoints = keep(details.scales), keep(details.zeroPoints)
            return numbers.get(index, index)

        fed = {}
        written = {name for operator in operators for name in operator.outputs}
        # An output may be an input's tensor under another name.
        passed_through = {self.indices[name] for name in outputs} - {self.indices[spec.name] for spec in inputs}
        inputs = [*inputs, *(spec for spec in self.inputs if self.indices[spec.name] in passed_through)]
        for spec in inputs:
            tensor = copy.copy(self.subgraph.tensors[self.indices[spec.name]])
            tensor.name, tensor.buffer = (f"{spec.name}__fed" if spec.name in written else spec.name), 0
            if spec.static_shape is not None:
                tensor.shape, tensor.shapeSignature = list(spec.static_shape), None
            fed[self.indices[spec.name]] = len(tensors)
            tensors.append(tensor)
        with decoding(self.label):
            subgraph.operators = [copy.copy(self.subgraph.operators[operator.index]) for operator in operators]
            for node in subgraph.operators:
                node.inputs = [fed[index] if index in fed else keep(index) for index in items(node.inputs)]
                node.outputs = [keep(index) for index in items(node.outputs)]
                node.intermediates = (
                    node.intermediates if node.intermediates is None else list(map(keep, node.intermediates))
                )
            wanted = [(name, self.indices[name]) for name in outputs]
            subgraph.outputs = [fed[i] if i in fed and name not in written else keep(i) for name, i in wanted]
        subgraph.inputs, subgraph.tensors = list(fed.values()), tensors

        place = self.source.binding.subgraph
        # Control-flow operators call subgraphs by number, so the others stay in their places, without their weights.
        called, empty = self.model.called_subgraphs(subgraph.operators), schema.SubGraphT()
        empty.tensors, empty.inputs, empty.outputs, empty.operators = [], [], [], []
        tree.subgraphs = [other if index in called else empty for index, other in enumerate(tree.subgraphs)]
        tree.subgraphs[place] = subgraph
        tree.signatureDefs = tree.metadata = tree.metadataBuffer = None
        if standalone and not called:
            tree.subgraphs, place = [subgraph], 0
        used = {tensor.buffer for kept in tree.subgraphs for tensor in items(kept.tensors)}
        tree.buffers = [stored if index in used else schema.BufferT() for index, stored in enumerate(tree.buffers)]
        types = tuple(self.specs[name].dtype for name in outputs)
        binding = self.source.binding._replace(
            subgraph=place,
            inputs=tuple(fed.values()),
            outputs=tuple(subgraph.outputs),
            output_types=types,
            has_external_buffers=False,
        )
        return Source(self.label, "tflite", self.model.serialize(tree), tuple(inputs), tuple(outputs), binding=binding)


def read(content: Path | bytes, label: str, signature: str | None) -> TfliteGraph:
    model = read_tflite_model(content, label)
    with decoding(label):
        return _graph(model, content, signature)


def _contents(
    model: TfliteModel, subgraph: Any
) -> tuple[list[str], dict[str, TensorSpec], set[str], tuple[Operator, ...]]:
    """A subgraph's tensor names by number, their descriptors, the constants among them, and its operators."""
    names = model.names(subgraph)
    specs = {name: spec for index, name in enumerate(names) if (spec := model.spec(subgraph, index, name))}
    dense = ((name, each) for name, each in zip(names, items(subgraph.tensors), strict=True) if each.sparsity is None)
    constants = {name for name, tensor in dense if name in specs and model.is_constant(tensor)}
    types = [operator_type(code) for code in items(model.tree.operatorCodes)]
    operators = tuple(
        _operator(index, node, types[node.opcodeIndex], names, specs)
        for index, node in enumerate(items(subgraph.operators))
    )
    return names, specs, constants, with_origins(operators)


def _graph(model: TfliteModel, content: Path | bytes, signature: str | None) -> TfliteGraph:
    tree, label = model.tree, model.label
    entries = {text(entry.signatureKey): entry for entry in items(tree.signatureDefs)}
    if entries and signature is not None and signature not in entries:
        raise InputError(
            f"{label} has no signature {signature!r}; it has {list(entries)}.{suggest(signature, entries)}"
        )
    signature = (signature or next(iter(entries))) if entries else None
    entry = entries.get(signature or "")
    place = entry.subgraphIndex if entry else 0
    subgraph = tree.subgraphs[place]
    names, specs, constants, operators = _contents(model, subgraph)
    for position, image in image_inputs(model, place).items():
        name = names[subgraph.inputs[position]]
        specs[name] = replace(specs[name], image=image)

    def interface(listed: Any, mapped: Any) -> tuple[int, ...]:
        """In the signature's order, which need not be the subgraph's."""
        return tuple(dict.fromkeys([item.tensorIndex for item in items(mapped)] + items(listed)))

    inputs, outputs = (
        interface(subgraph.inputs, entry and entry.inputs),
        interface(subgraph.outputs, entry and entry.outputs),
    )
    if not outputs or any(index < 0 or names[index] not in specs for index in (*inputs, *outputs)):
        raise FileError(f"{label}: the TFLite model has no outputs, or an input or output that is not a plain tensor.")
    constants -= {names[index] for index in inputs}
    types = [operator_type(code) for code in items(tree.operatorCodes)]
    # Converters leave the shape of a custom operator's output empty, which is not the same as a scalar.
    custom = {name for code, name in zip(items(tree.operatorCodes), types, strict=True) if code.customCode}
    for name in (name for operator in operators if operator.type in custom for name in operator.outputs):
        if name in specs and not specs[name].shape:
            specs[name] = replace(specs[name], shape=None)
    used = {types[node.opcodeIndex] for each in tree.subgraphs for node in items(each.operators)}
    has_state = "VAR_HANDLE" in used or any(t.isVariable for each in tree.subgraphs for t in items(each.tensors))
    input_specs = tuple(specs[names[index]] for index in inputs)
    indices = {name: index for index, name in enumerate(names)}
    public_names = {names[item.tensorIndex]: text(item.name) for item in items(entry and entry.inputs)}
    output_names = []
    for item in items(entry and entry.outputs):
        name = own_name = names[item.tensorIndex]
        # Each of a signature's outputs needs a name of its own, even where it shares a tensor with another.
        if name in public_names:
            name = f"{own_name}#{text(item.name)}"
            specs[name], indices[name] = replace(specs[own_name], name=name), item.tensorIndex
            operators = tuple(
                replace(op, outputs=(*op.outputs, name)) if own_name in op.outputs else op for op in operators
            )
        public_names[name] = text(item.name)
        output_names.append(name)
    named = {indices[name] for name in output_names}
    output_names += [names[index] for index in outputs if index not in named]
    output_specs, outputs = tuple(specs[name] for name in output_names), tuple(indices[name] for name in output_names)
    output_types = tuple(spec.dtype for spec in output_specs)
    binding = Binding(
        place, inputs, outputs, output_types, has_state, tuple(sorted(custom & used)), bool(model.data_files)
    )
    return TfliteGraph(
        source=Source(
            label, "tflite", content, input_specs, tuple(spec.name for spec in output_specs), binding=binding
        ),
        outputs=output_specs,
        operators=operators,
        specs=specs,
        constants=constants,
        facts={"format": f"TFLite, schema {tree.version}", "producer": text(tree.description)},
        public_names=public_names,
        data_files=model.data_files,
        signatures=tuple(entries),
        signature=signature,
        has_state=has_state,
        model=model,
        indices=indices,
    )


def _operator(index: int, node: Any, kind: str, names: Sequence[str], specs: Mapping[str, TensorSpec]) -> Operator:
    inputs, outputs = (tuple(names[i] for i in items(side) if i >= 0) for side in (node.inputs, node.outputs))
    role = _ROLES.get(kind, Role.OTHER)
    types = [specs[name].dtype for name in inputs if name in specs]
    bias = [index for index in items(node.inputs)[_BIAS_POSITIONS.get(kind, len(items(node.inputs))) :] if index >= 0]
    activation = _ACTIVATIONS.get(getattr(node.builtinOptions, "fusedActivationFunction", 0))
    # "Hybrid" kernels take float activations and integer weights.
    hybrid = role in (Role.DOT, Role.DEPTHWISE) and any(t.is_float for t in types) and any(t.bits <= 8 for t in types)
    return Operator(
        index,
        kind,
        f"#{index}",
        role,
        inputs[::-1] if kind == "EMBEDDING_LOOKUP" else inputs,
        outputs,
        quantizes_at_run_time=hybrid,
        lookup_axis=node.builtinOptions.axis if kind == "GATHER" and node.builtinOptions else 0,
        bias=names[bias[0]] if bias else None,
        activation=activation,
        bounds=_BOUNDS.get(activation or kind),
        leak=getattr(node.builtinOptions, "alpha", 0.0) if kind == "LEAKY_RELU" else None,
    )
