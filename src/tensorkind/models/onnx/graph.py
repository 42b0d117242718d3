"""ONNX behind the neutral graph view."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tensorkind.dtypes import ECOSYSTEMS, SCALARS, TensorSpec, dtype
from tensorkind.errors import FileError
from tensorkind.files.formats.onnx_proto import make_tensor, schema, tensor_dtype
from tensorkind.models.constants import Constant
from tensorkind.models.graph import TRANSPARENT, Graph, Operator, Role, Seam, Source
from tensorkind.models.onnx import operators as catalog
from tensorkind.models.onnx.constants import SPECIAL
from tensorkind.models.onnx.origins import with_origins
from tensorkind.models.onnx.parser import (
    OnnxModel,
    float_attribute,
    int_attribute,
    opset_of,
    read_onnx_model,
    rename_reads,
    subgraphs_of,
    tensors_of,
    with_initializers,
)
from tensorkind.models.onnx.quantization import (
    parameters_of,
    rescalings,
)
from tensorkind.models.onnx.specs import declared_tensors, value_info

_TYPE_CODES = {entry.code for entry in ECOSYSTEMS["onnx"].entries.values()}


@dataclass(eq=False, kw_only=True)
class OnnxGraph(Graph):
    can_splice = True

    model: OnnxModel
    nodes: Sequence[schema.NodeProto]  # one for each operator
    stored: Mapping[str, schema.TensorProto]
    replaced: Mapping[Hashable, NDArray[Any]] = field(default_factory=dict)

    def constant(self, name: str) -> NDArray[Any]:
        return self.model.values(self.stored[name])

    def constants_of(self, operator: Operator) -> list[Constant]:
        node = self.nodes[operator.index]
        # What only its bodies read is theirs.
        plain = super().constants_of(replace(operator, inputs=tuple(filter(None, node.input))))
        return SPECIAL[operator.type](self, node, plain) if operator.type in SPECIAL else plain

    def bodies(self, operator: Operator) -> Sequence[Graph]:
        found: list[Graph] = []
        for body in subgraphs_of(self.nodes[operator.index]):
            fixed = [name for node in body.node for name in _reads(node) if name not in self.activations]
            outer, _ = self.upstream(fixed, follow=lambda name: name not in self.activations)
            nodes = [self.nodes[each.index] for each in outer if each.role in TRANSPARENT]
            nodes += _in_execution_order(list(body.node), self.label)
            stored = {name: self.stored[name] for node in nodes for name in _reads(node) if name in self.stored}
            stored, specs = declared_tensors(self.model, body, nodes, stored, {})
            operators = _operators(nodes, stored, self.model)
            inner = replace(self, operators=operators, specs=specs, constants=stored.keys(), nodes=nodes, stored=stored)
            found += [inner, *(deeper for each in operators for deeper in inner.bodies(each))]
        return found

    def inlined(self) -> Graph:
        if not self.model.proto.functions:
            return self
        from onnx import inliner, load_from_string

        try:
            flat = inliner.inline_local_functions(load_from_string(self.model.proto.SerializeToString()))
        except (RuntimeError, ValueError) as error:
            raise FileError(f"{self.label}: its functions cannot be expanded: {error}") from None
        proto = schema.ModelProto.FromString(flat.SerializeToString())
        return graph_of(replace(self.model, proto=proto), self.source.content)

    def with_fixed_draws(self) -> Graph | None:
        from tensorkind.models.onnx.draws import with_fixed_draws

        if not (proto := with_fixed_draws(self.model.proto)):
            return None
        fixed = graph_of(replace(self.model, proto=proto), proto.SerializeToString())
        return replace(
            fixed, source=replace(fixed.source, folder=self.model.folder), data_files=self.files, has_fixed_draws=True
        )

    def spliced(self, guest: Graph, seams: Sequence[Seam]) -> bytes:
        from tensorkind.models.onnx.splice import in_opset, spliced

        assert isinstance(guest, OnnxGraph)
        if (opset := opset_of(self.model.proto)) != opset_of(guest.model.proto):
            guest = graph_of(replace(guest.model, proto=in_opset(guest.model, opset)), guest.source.content)
        return spliced((guest, self), (guest.model, self.model), (guest.nodes, self.nodes), seams)

    def quantizer_name(self, operator: Operator, counterparts: Sequence[Operator]) -> str:
        # Dynamic quantisation first turns a Gemm into a MatMul, and looks for it by its new name.
        is_renamed = any(each.name.startswith(f"{operator.name}_MatMul") for each in counterparts)
        return operator.name + "_MatMul" * is_renamed if operator.name else operator.outputs[0]

    def in_float64(self, output: str, fed: Mapping[str, NDArray[Any]]) -> NDArray[Any] | None:
        from tensorkind.models.onnx.float64 import in_float64

        cuts = {name: TensorSpec(dtype(values.dtype), values.shape) for name, values in fed.items()}
        return in_float64(self.rewrite([output], cuts, standalone=True).read(), fed)

    def slot(self, name: str) -> Hashable:
        writer = self.producers.get(name)
        return None if writer and not self.nodes[writer.index].attribute[0].HasField("t") else name

    def with_constants(self, values: Mapping[Hashable, NDArray[Any]]) -> Graph:
        return replace(self, replaced=values)

    def _replacement(self, name: str, tensor: schema.TensorProto) -> NDArray[Any]:
        from tensorkind.numerics.cast import cast

        values, element = self.replaced[name].reshape(tuple(tensor.dims)), tensor_dtype(tensor, self.label)
        return values if values.dtype == element.numpy else cast(values, element, overflow="saturate")

    def _replace_constants(self, graph: schema.GraphProto) -> None:
        held = [(tensor.name, tensor) for tensor in graph.initializer]
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                held.append((node.output[0], node.attribute[0].t))
            for body in subgraphs_of(node):
                self._replace_constants(body)
        for name, tensor in held:
            if name in self.replaced:
                tensor.CopyFrom(make_tensor(self._replacement(name, tensor), tensor.name))

    def is_observable(self, name: str) -> bool:
        if name in self.source.outputs:
            return True
        if self.producers[name].type in catalog.RAW_INTEGER_OUTPUTS or self._is_scaled_integer_product(name):
            return False
        if self._is_optional(name):
            return False
        # The float tensors between DequantizeLinear and QuantizeLinear do not exist once the group is fused.
        readers = self.consumers.get(name, [])
        if len(readers) == 1 and readers[0].type in ("Relu", "Clip"):
            readers = self.consumers.get(readers[0].outputs[0], [])
        quantized_next = bool(readers) and all(reader.type == "QuantizeLinear" for reader in readers)
        return not quantized_next and not self._is_dequantized_activation(name)

    def _is_optional(self, name: str) -> bool:
        """It may hold nothing, and a plain tensor cannot be fed in its place."""
        is_unwrapped = any(reader.type.startswith("Optional") for reader in self.consumers.get(name, []))
        is_declared = name in self.specs and not self.specs[name].required
        return is_declared or is_unwrapped or self.producers[name].type == "Optional"

    def _is_dequantized_activation(self, name: str) -> bool:
        producer = self.producers[name]
        origin = self.producers.get(producer.inputs[0]) if producer.inputs else None
        return producer.type == "DequantizeLinear" and (origin is None or origin.type == "QuantizeLinear")

    def _is_scaled_integer_product(self, name: str) -> bool:
        """The cast accumulator of a dynamically quantised operator, or the scale that it is about to get."""
        producer = self.producers[name]
        origins = (self.producers.get(operand) for operand in producer.inputs)
        return producer.type in ("Cast", "Mul") and any(o and o.type in catalog.RAW_INTEGER_OUTPUTS for o in origins)

    def tested_values(self, name: str) -> list[int]:
        tests = (reader for reader in self.consumers.get(name, []) if reader.type == "Equal")
        operands = (self.constant(other) for test in tests for other in test.inputs if other in self.stored)
        return [int(values.item()) for values in operands if values.size == 1]

    def _build(
        self, operators: Sequence[Operator], inputs: Sequence[TensorSpec], outputs: Sequence[str], standalone: bool
    ) -> Source:
        original = self.model.proto
        variant = schema.ModelProto(
            ir_version=max(original.ir_version, 4),  # before 4, every initializer had to be an input
            opset_import=original.opset_import,
            functions=original.functions,
        )
        graph = variant.graph
        graph.name = "variant"
        if standalone:  # a default that was not replaced is a weight like any other
            inputs = [spec for spec in inputs if spec.required or spec.name not in self.stored]
        written = {name for operator in operators for name in operator.outputs}
        renamed = {spec.name: f"{spec.name}__fed" for spec in inputs if spec.name in written}
        graph.node.extend(self.nodes[operator.index] for operator in operators)
        for node in graph.node if renamed else ():
            rename_reads(node, renamed)
        declared = {info.name: info for info in (*original.graph.value_info, *original.graph.output)}
        own_inputs = {info.name: info for info in original.graph.input}
        for spec in inputs:
            keeps_type = spec.name in own_inputs and (
                spec.container or not standalone or own_inputs[spec.name].type.HasField("optional_type")
            )
            graph.input.append(
                own_inputs[spec.name] if keeps_type else value_info(renamed.get(spec.name, spec.name), spec)
            )
        if standalone:
            specs = [self.specs[name] for name in outputs if name in self.specs]
            declared |= {spec.name: value_info(spec.name, spec) for spec in specs if not spec.container}
        graph.output.extend(declared.get(name, schema.ValueInfoProto(name=name)) for name in outputs)
        read = {name for operator in operators for name in operator.inputs} | set(outputs)
        read -= {spec.name for spec in inputs if spec.required}
        weights = [tensor for tensor in original.graph.initializer if tensor.name in read]
        others = {each.name: self._replacement(each.name, each) for each in weights if each.name in self.replaced}
        graph.initializer.extend(tensor for tensor in weights if tensor.name not in others)
        graph.sparse_initializer.extend(t for t in original.graph.sparse_initializer if t.values.name in read)
        if self.replaced:
            self._replace_constants(graph)
        if standalone:
            for tensor in tensors_of(variant):
                if tensor.data_location:
                    tensor.CopyFrom(make_tensor(self.model.values(tensor), tensor.name))
        binding = tuple(info.name for info in graph.input)
        content = with_initializers(variant, others)
        return Source(self.label, "onnx", content, tuple(inputs), tuple(outputs), self.model.folder, binding)


def read(content: Path | bytes, label: str, signature: str | None) -> OnnxGraph:
    return graph_of(read_onnx_model(content, label), content)


def graph_of(model: OnnxModel, content: Path | bytes) -> OnnxGraph:
    proto, label = model.proto, model.label
    nodes = _in_execution_order(list(proto.graph.node), label)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    stored, specs = declared_tensors(model, proto.graph, nodes, {}, metadata)

    def described(info: schema.ValueInfoProto) -> TensorSpec:
        # An output may leave its type to the runtime.
        return specs.get(info.name) or TensorSpec(SCALARS["float32"], None, info.name, "type not declared")

    # Before IR 4 an initializer had to be listed as an input; since then, listing it makes it an optional one.
    defaults = stored.keys() | {sparse.values.name for sparse in proto.graph.sparse_initializer}
    inputs = [described(info) for info in proto.graph.input if info.name not in defaults]
    if proto.ir_version >= 4:
        inputs += [replace(described(info), required=False) for info in proto.graph.input if info.name in defaults]
    outputs = tuple(described(info) for info in proto.graph.output)
    if not all(
        isinstance(name, str) for name in (*specs, *(n for node in nodes for n in (node.op_type, *node.output)))
    ):
        raise FileError(f"{label}: the ONNX model is damaged: a name in it is not UTF-8 text.")
    facts = {
        "format": f"ONNX, IR {proto.ir_version}",
        "opsets": ", ".join(f"{entry.domain or 'ai.onnx'} {entry.version}" for entry in proto.opset_import),
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
    }
    names = tuple(spec.name for spec in outputs)
    return OnnxGraph(
        source=Source(label, "onnx", content, tuple(inputs), names, binding=tuple(spec.name for spec in inputs)),
        outputs=outputs,
        operators=_operators(nodes, stored, model),
        specs=specs,
        constants=stored.keys(),
        facts=facts,
        metadata=metadata,
        data_files=model.data_files,
        model=model,
        nodes=nodes,
        stored=stored,
    )


def _reads(node: schema.NodeProto) -> Iterator[str]:
    """Its inputs, and what its bodies take from the enclosing graph."""
    yield from filter(None, node.input)
    for body in subgraphs_of(node):
        local = {item.name for item in body.input} | {tensor.name for tensor in body.initializer}
        local |= {name for inner in body.node for name in inner.output}
        yield from (name for inner in body.node for name in _reads(inner) if name not in local)


def _in_execution_order(nodes: list[schema.NodeProto], label: str) -> list[schema.NodeProto]:
    """The format asks for sorted nodes, but quantisers and graph editors append theirs."""
    writer = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = {index: [writer[name] for name in _reads(node) if name in writer] for index, node in enumerate(nodes)}
    if all(earlier < index for index, needed in needs.items() for earlier in needed):
        return nodes
    try:
        return [nodes[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError:
        raise FileError(f"{label}: the ONNX model is damaged: its operators form a cycle.") from None


def _operators(
    nodes: Sequence[schema.NodeProto], stored: Mapping[str, schema.TensorProto], model: OnnxModel
) -> tuple[Operator, ...]:
    operators = [_operator(index, node) for index, node in enumerate(nodes)]
    places = {name: operator.index for operator in operators for name in operator.outputs}
    for _, scales, result in rescalings(nodes):  # together they dequantise
        for operator in (operators[places[node.output[0]]] for node in (scales, result)):
            values_first = sorted(operator.inputs, key=lambda name: name in stored or name in scales.output)
            operators[operator.index] = replace(operator, role=Role.CONVERT, inputs=tuple(values_first))
    for index, node in enumerate(nodes):
        training = node.input[2] if node.op_type == "Dropout" and len(node.input) > 2 else ""
        if training in stored and all(model.values(stored[name]).any() for name in node.input[1:] if name in stored):
            operators[index] = replace(operators[index], role=Role.RANDOM)
        if node.op_type in ("Relu", "Clip"):
            operators[index] = replace(operators[index], bounds=_bounds(node, stored, model))
        if operators[index].kind == "leakyrelu":
            operators[index] = replace(operators[index], leak=float_attribute(node, "alpha", 0.01))
    return with_origins(operators, nodes, stored)


def _bounds(
    node: schema.NodeProto, stored: Mapping[str, schema.TensorProto], model: OnnxModel
) -> tuple[float, float] | None:
    low = 0 if node.op_type == "Relu" else float_attribute(node, "min", -math.inf)
    bounds = [low, float_attribute(node, "max", math.inf)]
    for place, name in enumerate(node.input[1:3]):
        if name:
            if name not in stored or math.prod(stored[name].dims) != 1:
                return None
            bounds[place] = float(model.values(stored[name]).item())
    return bounds[0], bounds[1]


def _operator(index: int, node: schema.NodeProto) -> Operator:
    role = catalog.ROLES.get(node.op_type, Role.OTHER)
    bias = node.input[catalog.BIAS_POSITIONS.get(node.op_type, len(node.input)) :]
    casts_to = int_attribute(node, "to", 0) if node.op_type == "Cast" else 0
    if role is Role.DOT and int_attribute(node, "group", 1) > 1:
        role = Role.DEPTHWISE
    if node.op_type == "Sum" and len(node.input) == 1:
        role = Role.LAYOUT
    packs_weights = node.op_type in ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized")
    return Operator(
        index,
        node.op_type,
        str(node.name),
        role,
        tuple(_reads(node)),
        tuple(filter(None, node.output)),
        quantizes_at_run_time=node.op_type in catalog.QUANTIZE_AT_RUN_TIME
        or int_attribute(node, "accuracy_level", 0) == 4,
        weight_bits=int_attribute(node, "bits", 4) if packs_weights else None,
        lookup_axis=int_attribute(node, "axis", 0) if role is Role.LOOKUP else 0,
        bias=bias[0] if bias else None,
        parameters=parameters_of(node),
        casts_to=dtype(casts_to, "onnx") if casts_to in _TYPE_CODES else None,
    )
