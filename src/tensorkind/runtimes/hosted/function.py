"""Any Python callable on NumPy arrays or torch tensors."""

import inspect
import sys
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorkind.dtypes import TensorSpec, dtype
from tensorkind.errors import ModelError
from tensorkind.models.calls import bare_graph
from tensorkind.models.graph import Graph
from tensorkind.numerics.arrays import Array, as_array
from tensorkind.runtimes.hosted.nesting import Leaf, results_of
from tensorkind.runtimes.hosted.protocol import Hosted, Interface, Values, as_model_error

ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


class Function(Hosted):
    def __init__(self, function: Callable[..., Any], label: str) -> None:
        self._function, self.label, self.kernels = function, label, "python"
        self._wrap: Callable[[Array], Any] = np.asarray
        self._has_run = False
        self.signature = signature_of(function)
        self.why_closed = f"{label} is a plain function, so its inner tensors cannot be seen."

    def run(self, interface: Interface, samples: Sequence[Values], *, keep_state: bool = False) -> list[Values]:
        return [self._call(interface, fed) for fed in samples]

    def _call(self, interface: Interface, fed: Values) -> Values:
        with as_model_error(self.label), np.errstate(all="ignore"):  # the search feeds NaN and huge values on purpose
            args, kwargs = interface.arguments({name: self._wrap(values.copy()) for name, values in fed.items()})
            results = returned_by(self.label, self._function(*args, **kwargs), fed)
            return {leaf.name: own_array(leaf.value) for leaf in results}

    def trace(self, interface: Interface, fed: Values) -> Graph:
        refusals = []
        for wrap in (self._wrap,) if self._has_run else self._wraps():
            self._wrap = wrap
            try:
                results = self._call(interface, fed)
            except ModelError as refusal:
                refusals.append((wrap, refusal))
                continue
            self._has_run = True
            return bare_graph(self.label, interface.inputs, specs_of(results))
        self._wrap, first = refusals[0]
        raise first

    def _wraps(self) -> list[Callable[[Array], Any]]:
        """It may wrap a module or be compiled. A GPU's tensors come first if given, or its kernel might never run."""
        if not (torch := sys.modules.get("torch")):
            return [np.asarray]
        from tensorkind.models.torch.tensors import to_tensor

        if self.example_device:
            return [partial(to_tensor, device=self.example_device), np.asarray, to_tensor]
        return [np.asarray, to_tensor, *[partial(to_tensor, device=torch.device("cuda"))] * torch.cuda.is_initialized()]


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        # An annotation may name what only a type checker imports.
        return inspect.signature(function, annotation_format=Format.STRING)
    except ValueError:  # it is written in C, or in TorchScript
        return ANY_ARGUMENTS


def returned_by(label: str, returned: Any, fed: Mapping[str, object]) -> list[Leaf]:
    if results := results_of(returned, fed):
        return results
    raise ModelError(f"{label} returned a {type(returned).__name__} that holds no tensors.")


def own_array(value: Any) -> Array:
    """A copy, since the model may write to the same memory in its next call."""
    array = as_array(value)
    return np.array(array, object if array.dtype.kind in "UST" else None, order="C")


def specs_of(values: Values) -> list[TensorSpec]:
    return [TensorSpec(dtype(array.dtype), array.shape, name) for name, array in values.items()]
