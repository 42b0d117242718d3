"""TFLite custom operators that are written in Python."""

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import TensorSpec, dtype, format_shape
from tensorkind.errors import InputError, ModelError


@dataclass(frozen=True)
class CustomNode:
    """One use of a custom operator in a model."""

    name: str
    raw_options: bytes
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @property
    def options(self) -> dict[str, Any]:
        """The options, where they are a FlexBuffer map, as TensorFlow's converter writes them."""
        from flatbuffers import flexbuffers

        try:
            return dict(flexbuffers.Loads(self.raw_options)) if self.raw_options else {}
        except Exception:  # the decoder has no error of its own
            raise ModelError(f"its {len(self.raw_options)} bytes of options are not a FlexBuffer map") from None


# Called with the node and its input arrays; returns an array, or one for each output.
Kernel = Callable[..., Any]
_registered: dict[str, Kernel] = {}


@overload
def custom_operator[Given: Kernel](name: str) -> Callable[[Given], Given]: ...
@overload
def custom_operator(name: str, kernel: Kernel | None) -> None: ...
def custom_operator(name: str, kernel: Any = ...) -> Any:
    """Registers `kernel(node, *inputs)` for the TFLite custom operator `name`, in models opened from now on.

    Without `kernel` it is a decorator. A `kernel` of None removes the registration.
    """
    if not isinstance(name, str) or not (kernel is ... or kernel is None or callable(kernel)):
        raise InputError('custom_operator takes a name and a function, as in @custom_operator("Name").')
    if kernel is ...:
        return lambda function: custom_operator(name, function) or function
    _registered.pop(name, None)
    if kernel is not None:
        _registered[name] = kernel
    return None


def pack_registered() -> dict[str, bytes]:
    """The registered kernels, for a worker. Those of a script or a notebook travel as code."""
    packed = {}
    for name, kernel in _registered.items():
        import cloudpickle

        try:
            packed[name] = pickle.dumps(
                ([str(Path(entry).absolute()) for entry in sys.path], cloudpickle.dumps(kernel))
            )
        except Exception as error:  # whatever the objects that it refers to raise
            raise InputError(
                f"The custom operator {name!r} cannot be sent to the worker process: {error}. "
                "Create such objects inside the function, or define it in a module that can be imported."
            ) from None
    return packed


def unpack_kernels(names: Sequence[str], packed: Mapping[str, bytes]) -> dict[str, Kernel]:
    """In the worker: those of the registered kernels that `names` lists."""
    kernels = {}
    for name in packed.keys() & names:
        search_path, code = pickle.loads(packed[name])
        sys.path += [entry for entry in search_path if entry not in sys.path]
        kernels[name] = pickle.loads(code)
    return kernels


def call_kernel(kernel: Kernel, node: CustomNode, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """Its results, checked against what the model declares."""
    subject = f"the custom operator {node.name!r}"
    try:
        # Copies, since other operators may read the same tensors.
        returned = kernel(node, *(np.array(value) for value in inputs))
    except Exception as error:
        cause = error if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        raise ModelError(f"{subject} failed: {cause}") from None
    results = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(results) != len(node.outputs) or not all(isinstance(value, np.ndarray | np.generic) for value in results):
        found = ", ".join(type(value).__name__ for value in results) or "nothing"
        raise ModelError(f"{subject} returned {found}; expected {len(node.outputs)} NumPy array(s).")
    for value, spec in zip(results, node.outputs, strict=True):
        # Converters leave the shape empty when they cannot tell it.
        if dtype(value.dtype) != spec.dtype or (spec.shape and not spec.accepts_shape(value.shape)):
            found = f"{dtype(value.dtype)}{format_shape(value.shape)}"
            raise ModelError(f"{subject} returned {found} for {spec.name!r}; expected {spec}.")
    return [np.array(value, spec.dtype.numpy, order="C") for value, spec in zip(results, node.outputs, strict=True)]
