"""A Keras model. Its outputs come from calling it, and its operators are its layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from tensorkind.dtypes import SCALARS, DType, TensorSpec, dtype
from tensorkind.errors import ModelError
from tensorkind.models.calls import Names
from tensorkind.models.graph import Graph, Source
from tensorkind.models.keras.graph import Expansion, graph_of, leaving_no_nodes, to_array, to_tensor, without_effects
from tensorkind.runtimes.hosted.function import returned_by, signature_of, specs_of
from tensorkind.runtimes.hosted.nesting import Leaf
from tensorkind.runtimes.hosted.protocol import Arguments, Hosted, Interface, Values, as_model_error


class KerasModel(Hosted):
    def __init__(self, model: Any, label: str, files: tuple[Path, ...] = ()) -> None:
        self._model, self.label, self.files, self.kernels = model, label, files, "keras"
        if not model.built and (model.weights or model._layers):
            raise ModelError(f"{label} is not built, so it has no weights yet. Call it once, or load its weights.")
        signature = signature_of(model.call)
        own = [each for each in signature.parameters.values() if each.name != "training"]
        self.signature = signature.replace(parameters=own)
        functional = getattr(model, "_functional", None) or model
        if hasattr(functional, "_inputs_struct"):
            self.declared = _interface(functional._inputs_struct)
        self._output_names = getattr(functional, "output_names", None)

    def element_type(self, offered: DType) -> DType:
        return SCALARS["float32"] if offered.is_float else offered

    def run(self, interface: Interface, samples: Sequence[Values], *, keep_state: bool = False) -> list[Values]:
        return self._run(interface, samples, keep_state=keep_state)[0]

    def _run(self, interface: Interface, samples: Sequence[Values], *, keep_state: bool) -> tuple[list[Values], bool]:
        """Also whether a variable was assigned to. The scope keeps that from the model."""
        results, assigned = [], dict[int, Any]()
        for fed in samples:
            with as_model_error(self.label), without_effects() as scope:
                scope.state_mapping = assigned = assigned if keep_state else {}
                args, kwargs = interface.arguments({name: to_tensor(values) for name, values in fed.items()})
                leaves = self._named(self._model(*args, **kwargs), fed)
                results.append({leaf.name: to_array(leaf.value) for leaf in leaves})
        return results, bool(assigned)

    def trace(self, interface: Interface, fed: Values) -> Graph:
        (results,), has_state = self._run(interface, [fed], keep_state=False)
        source = Source(self.label, "keras", b"", interface.inputs, tuple(results))
        inputs = {s.name: keras.KerasTensor(fed[s.name].shape, s.dtype.name) for s in interface.inputs}
        with as_model_error(self.label), leaving_no_nodes([self._model]), without_effects():
            expansion = Expansion(inputs)
            returned = expansion.whole(self._model, *interface.arguments(inputs))
            refs = {leaf.name: expansion.ref(leaf.value) for leaf in self._named(returned, fed)}
        return replace(graph_of(expansion.log, refs, source, specs_of(results)), has_state=has_state)

    def _named(self, returned: Any, inputs: Mapping[str, object]) -> list[Leaf]:
        """Converters name several outputs after their layers."""
        leaves, names = returned_by(self.label, returned, inputs), self._output_names or ()
        is_positional = not isinstance(returned, dict) and len(set(names) - set(inputs)) == len(leaves)
        return [replace(leaf, name=name) for leaf, name in zip(leaves, names, strict=True)] if is_positional else leaves


def _interface(nesting: Any) -> Interface:
    """An input in a dict goes by its key, and any other by its own name."""
    specs, names = [], Names()
    for path, tensor in keras.tree.flatten_with_path(nesting):
        name = names.new(path[-1] if path and isinstance(path[-1], str) else tensor.name)
        specs.append(TensorSpec(dtype(tensor.dtype), tuple(tensor.shape), name))

    def arguments(values: Mapping[str, Any]) -> Arguments:
        return [keras.tree.pack_sequence_as(nesting, [values[spec.name] for spec in specs])], {}

    return Interface(tuple(specs), arguments)
