"""A Keras model as its layers, with nested models and layers made of layers opened up."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import SCALARS, TensorSpec, dtype
from tensorkind.models.calls import Arrays, Call, CallGraph, CallLog, Names, Ref, mapped, run_calls
from tensorkind.models.constants import Constant, Use, batch_normalization
from tensorkind.models.graph import Operator, Source
from tensorkind.models.keras.layers import operator_of
from tensorkind.models.origins import is_users, source_line


def to_array(tensor: Any) -> NDArray[Any]:
    array = np.asarray(keras.ops.convert_to_numpy(tensor))
    return np.array(array, object if array.dtype.kind in "SU" else None, order="C")


def to_tensor(array: NDArray[Any]) -> Any:
    return keras.ops.convert_to_tensor(array.copy(), array.dtype.name if array.dtype != object else "string")


@contextmanager
def without_effects(values: Sequence[tuple[Any, Any]] = ()) -> Iterator[Any]:
    """A scope in which variables hold these values, and none changes: not even a recurrent layer's state."""
    is_torch = keras.backend.backend() == "torch"
    with keras.StatelessScope(values) as scope, sys.modules["torch"].no_grad() if is_torch else nullcontext():
        yield scope


@dataclass(eq=False, kw_only=True)
class KerasGraph(CallGraph):
    variables: Mapping[str, Any]

    def constant(self, name: str) -> NDArray[Any]:
        return to_array(self.variables[name])

    def constants_of(self, operator: Operator) -> list[Constant]:
        layer: Any = self.calls[operator.index].target
        if operator.weight_bits:
            return []
        if operator.type == "Rescaling":
            steps = ((layer.scale, Use.GAIN), (layer.offset, Use.OFFSET))
            found = ((Constant.decode(np.asarray(v, np.float32), TensorSpec(SCALARS["float32"])), u) for v, u in steps)
            return [constant.used_as(use) for constant, use in found if constant]
        if operator.type != "BatchNormalization":
            return super().constants_of(operator)
        own = {self.variables[n].name: self._constant_operand(n) for n in operator.inputs if n in self.variables}
        mean, variance = own["moving_mean"], own["moving_variance"]
        assert mean and variance
        ones = np.ones_like(mean.values)
        scale, bias = own.get("gamma") or Constant(ones), own.get("beta") or Constant(0 * ones)
        return batch_normalization(scale, bias, mean, variance, layer.epsilon)

    def compute(self, operators: Sequence[Operator], outputs: Sequence[str], fed: Arrays) -> dict[str, NDArray[Any]]:
        others = ((self.variables[str(name)], values) for name, values in self.replaced.items())
        with without_effects([(own, np.reshape(values, own.shape)) for own, values in others]):
            given = {name: to_tensor(values) for name, values in fed.items()}
            results = run_calls([self.calls[operator.index] for operator in operators], given, outputs)
            return {name: to_array(tensor) for name, tensor in results.items()}

    def saved(self, operators: Sequence[Operator], inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> bytes:
        calls = [self.calls[operator.index] for operator in operators]
        given = {spec.name: keras.Input(batch_shape=spec.shape, dtype=spec.dtype.name) for spec in inputs}
        with leaving_no_nodes(call.target for call in calls), TemporaryDirectory() as folder:
            results = run_calls(calls, given, outputs)
            keras.Model(list(given.values()), list(results.values())).save(path := Path(folder, "part.keras"))
            return path.read_bytes()


class Expansion:
    """Calls layers on symbolic tensors, and notes the operations that come of it."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self.log = CallLog()
        self._refs: dict[int, tuple[Any, Ref]] = {}  # each holds its tensor, so that no other gets the same id
        for name, tensor in inputs.items():
            self._new(tensor, name)

    def whole(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Adds a model's operations, and returns its symbolic results."""
        returned = self._opened(model, args, kwargs, "", source_of(model))
        if returned is None:
            returned = model(*args, **kwargs)
            self._follow(returned, "", None)
        return returned

    def ref(self, item: Any) -> Any:
        return self._refs[id(item)][1] if isinstance(item, keras.KerasTensor) else item

    def _follow(self, results: Any, path: str, source: str | None) -> None:
        """Adds the operations that these tensors come from. A loop, since a model may be deep."""
        pending = _symbolic(results)[::-1]
        while pending:
            if id(pending[-1]) in self._refs:
                pending.pop()
                continue
            operation, place, _ = pending[-1]._keras_history
            node = operation._inbound_nodes[place]
            if unknown := [tensor for tensor in node.input_tensors if id(tensor) not in self._refs]:
                pending += unknown[::-1]
            else:
                self._add(operation, node, path, source)

    def _add(self, operation: Any, node: Any, path: str, source: str | None) -> None:
        args, kwargs = node.arguments.args, node.arguments.kwargs
        if type(operation).__name__ == "ConvertToTensor" and node.outputs[0].dtype == node.input_tensors[0].dtype:
            self._refs[id(node.outputs[0])] = node.outputs[0], self.ref(node.input_tensors[0])
            return
        name = "/".join(filter(None, (path, type(operation).__name__.lower())))
        if isinstance(operation, keras.Layer):
            name = path = ".".join(filter(None, (path, operation.name)))
            source = source_of(operation) or source
            if inner := _symbolic(self._opened(operation, args, kwargs, path, source)):
                outputs = zip(_symbolic(node.outputs), inner, strict=True)
                self._refs |= {id(tensor): (tensor, self.ref(same)) for tensor, same in outputs}
                return
        results = [None if tensor is None else self._new(tensor, name) for tensor in node.outputs]
        self.log.calls.append(
            Call(operation, mapped(args, self.ref), mapped(kwargs, self.ref), results, path or None, source)
        )

    def _opened(self, layer: Any, args: Any, kwargs: Any, path: str, source: str | None) -> Any:
        """Its results, by way of the layers inside it; None if it has to stay whole."""
        is_made_of_layers = layer._layers and not type(layer).__module__.startswith("keras.")
        if not (isinstance(layer, keras.Model) or is_made_of_layers):
            return None
        done, known = len(self.log.calls), dict(self._refs)
        try:
            returned = layer.call(*args, **kwargs)
            self._follow(returned, path, source)
        except Exception:  # its code needs real values, or a back end's own functions
            del self.log.calls[done:]
            self._refs = known
            return None
        return returned

    def _new(self, tensor: Any, name: str) -> Ref:
        ref = self.log.add(name, TensorSpec(dtype(tensor.dtype), tuple(tensor.shape)))
        self._refs[id(tensor)] = tensor, ref
        return ref


def _symbolic(tree: Any) -> list[Any]:
    return [item for item in keras.tree.flatten(tree) if isinstance(item, keras.KerasTensor)]


def source_of(layer: Any) -> str | None:
    """Where the `call` of a user's own layer starts. Keras keeps no record of where a layer was applied."""
    code = getattr(inspect.unwrap(type(layer).call), "__code__", None)
    return source_line(code.co_filename, code.co_firstlineno) if code and is_users(code.co_filename) else None


@contextmanager
def leaving_no_nodes(outermost: Iterable[Any]) -> Iterator[None]:
    """Each symbolic call adds a node to a layer, which `summary` and `layer.output` would show."""
    layers = [each for top in outermost for each in (top._flatten_layers() if isinstance(top, keras.Layer) else [top])]
    operations = [each for layer in layers for each in (layer, *getattr(layer, "operations", ()))]
    counts = [(nodes, len(nodes)) for each in operations for nodes in (each._inbound_nodes, each._outbound_nodes)]
    try:
        yield
    finally:
        for nodes, count in counts:
            del nodes[count:]


def graph_of(log: CallLog, results: Mapping[str, Ref], source: Source, outputs: Sequence[TensorSpec]) -> KerasGraph:
    log.name_results(results, keras.layers.Identity(name="copy"))
    named: dict[int, str] = {}  # a shared layer's variables have one name
    variables, operators = {}, []
    for index, call in enumerate(log.calls):
        own, roles = {}, Names()
        for variable in getattr(call.target, "weights", ()):
            if id(variable) not in named:
                spec = TensorSpec(dtype(variable.dtype), tuple(variable.shape))
                named[id(variable)] = log.add(f"{call.module}/{variable.name}", spec).name
                variables[named[id(variable)]] = variable
            own[roles.new(variable.name)] = named[id(variable)]
        operators.append(operator_of(index, call, own))
    specs = log.described() | {spec.name: spec for spec in source.inputs}
    return KerasGraph(
        source, tuple(outputs), tuple(operators), specs, variables.keys(), calls=log.calls, variables=variables
    )
