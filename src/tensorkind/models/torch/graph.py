"""The operators of one traced call, behind the neutral graph view."""

import io
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorkind.dtypes import TensorSpec, dtype
from tensorkind.models.calls import Arrays, Call, CallGraph, Ref, mapped, run_calls
from tensorkind.models.constants import Constant, Use, batch_normalization
from tensorkind.models.graph import Graph, Operator, Role, Source
from tensorkind.models.torch.asserts import guarded
from tensorkind.models.torch.operators import NUMBER, arguments_of, number_in, operator_of, quantization_in
from tensorkind.models.torch.tape import Tape
from tensorkind.models.torch.tensors import is_plain, same_bits, to_array, to_tensor, torch_type

# Formats with channels last, and those that do not say.
_OTHER_LAYOUTS = ("tflite", "tosa", "keras", "recording", "python")


@dataclass(eq=False, kw_only=True)
class TorchGraph(CallGraph):
    stored: Mapping[str, torch.Tensor]
    device: torch.device
    seeded: Callable[[], AbstractContextManager[Any]]  # keeps random operators off the caller's generator
    retrace: Callable[[Arrays], TorchGraph] | None  # None if no value reached the Python code

    def constant(self, name: str) -> NDArray[Any]:
        return to_array(self.stored[name])

    def constants_of(self, operator: Operator) -> list[Constant]:
        arguments = arguments_of(self.calls[operator.index])
        if operator.kind == "batchnormalization" and operator.role is Role.ELEMENTWISE:
            return self._normalization(arguments)
        plain = super().constants_of(operator)
        if not operator.bias:
            return plain if arguments.get("alpha", 1) == 1 or operator.kind not in ("add", "sub") else []
        factors = {Use.WEIGHTS: arguments.get("alpha", 1), Use.OFFSET: arguments.get("beta", 1)}
        return [each.used_as(each.use, factors.get(each.use, 1)) for each in plain]

    def slot(self, name: str) -> Hashable:
        return None if name.endswith(NUMBER) else name

    def _normalization(self, arguments: Mapping[str, Any]) -> list[Constant]:
        refs: list[Ref | None] = [arguments[key] for key in ("weight", "bias", "running_mean", "running_var")]
        scale, bias, mean, variance = found = [ref and self._constant_operand(ref.name) for ref in refs]
        if not (mean and variance) or any(ref and not each for ref, each in zip(refs, found, strict=True)):
            return []
        ones = np.ones_like(mean.values)
        return batch_normalization(
            scale or Constant(ones), bias or Constant(0 * ones), mean, variance, arguments["eps"]
        )

    def lays_out_like(self, other: Graph) -> bool:
        return other.source.format not in _OTHER_LAYOUTS

    def holds_for(self, fed: Arrays) -> bool:
        if self.retrace is None:
            return True
        other = self.retrace(fed)
        return (
            list(map(_form, self.calls)) == list(map(_form, other.calls))
            and self.specs == other.specs
            and all(_is_same(tensor, other.stored[name]) for name, tensor in self.stored.items())
        )

    def compute(self, operators: Sequence[Operator], outputs: Sequence[str], fed: Arrays) -> dict[str, NDArray[Any]]:
        return self._computed(operators, outputs, fed, None)

    def in_float64(self, output: str, fed: Arrays) -> NDArray[Any] | None:
        fed = {name: values for name, values in fed.items() if name != output}
        operators, reached = self.upstream([output], fed)
        if any(operator.role is Role.RANDOM or operator.quantizes_at_run_time for operator in operators):
            return None
        try:
            return self._computed(operators, [output], {name: fed[name] for name in reached}, _widely)[output]
        except RuntimeError, KeyError:  # a kernel has no float64 form, or an input is missing
            return None

    def saved(self, operators: Sequence[Operator], inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> bytes:
        calls, names = [self.calls[operator.index] for operator in operators], [spec.name for spec in inputs]

        def forward(*values: torch.Tensor) -> dict[str, torch.Tensor]:
            return run_calls(calls, {**self.stored, **dict(zip(names, values, strict=True))}, outputs)

        module, file = torch.nn.Module(), io.BytesIO()
        module.forward = forward
        examples = (torch.ones(spec.shape, dtype=torch_type(spec.dtype), device=self.device) for spec in inputs)
        torch.export.save(torch.export.export(module, tuple(examples)), file)
        return file.getvalue()

    def _computed(
        self, operators: Sequence[Operator], outputs: Sequence[str], fed: Arrays, invoke: Any
    ) -> dict[str, NDArray[Any]]:
        given = dict(self.stored) | {name: to_tensor(values, self.device) for name, values in fed.items()}
        for name, values in self.replaced.items():
            own = self.stored[str(name)]
            given[str(name)] = to_tensor(np.asarray(values)).to(own).reshape(own.shape)
        is_random = any(operator.role is Role.RANDOM for operator in operators)
        with self.seeded() if is_random else nullcontext(), torch.no_grad(), guarded():
            results = run_calls([self.calls[operator.index] for operator in operators], given, outputs, invoke)
        return {name: to_array(tensor) for name, tensor in results.items()}


def graph_of(tape: Tape, source: Source, outputs: Sequence[TensorSpec], **fields: Any) -> TorchGraph:
    """Calls that no output and no decision depends on are left out."""
    needed, calls = set(source.outputs), []
    for call in reversed(tape.log.calls):
        if not (call.writes and needed.isdisjoint(call.writes)):
            needed.update(call.reads)
            calls.append(call)
    calls.reverse()
    needed.update(name for call in calls for name in call.writes)
    specs = {name: spec for name, spec in tape.log.described().items() if name in needed}
    stored = {ref.name: tensor for ref, tensor in tape.stored.items() if ref.name in needed}
    for call in calls:
        if (found := quantization_in(call, stored)) and found[0] in specs:
            specs[found[0]] = replace(specs[found[0]], quantization=found[1])
        if (number := number_in(call)) is not None:
            is_float = any(name in specs and specs[name].dtype.is_float for name in (*call.reads, *call.writes))
            name = call.writes[0] + NUMBER
            stored[name] = torch.tensor(number, dtype=torch.float64).to(torch.float32 if is_float else torch.int64)
            specs[name] = TensorSpec(dtype(stored[name].dtype), (), name)
    return TorchGraph(
        source=source,
        outputs=tuple(outputs),
        operators=tuple(operator_of(index, call) for index, call in enumerate(calls)),
        specs=specs | {spec.name: spec for spec in source.inputs},
        constants=stored.keys() & specs.keys(),
        calls=calls,
        stored=stored,
        **fields,
    )


def _widely(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    def widened(item: Any) -> Any:
        if isinstance(item, torch.dtype):
            return torch.float64 if item.is_floating_point else item
        return item.double() if isinstance(item, torch.Tensor) and item.is_floating_point() else item

    args, kwargs = mapped((args, kwargs), widened)
    return call.target(*args, **kwargs)


def _form(call: Call) -> str:
    """As text, in which NaN equals NaN."""
    return repr((call.target, mapped((call.args, call.kwargs), lambda item: getattr(item, "__name__", item))))


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return not is_plain(first) or first.data_ptr() == second.data_ptr() or same_bits(first, second)
