"""ExecuTorch's own kernels and its XNNPACK back end, as its Python package builds them. It takes no options."""

from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from typing import Any

import numpy as np

from tensorkind.dtypes import dtype
from tensorkind.models.graph import Source
from tensorkind.runtimes.listening import with_its_words
from tensorkind.runtimes.protocol import Options, Value

torch: Any = import_module("torch")  # the bindings link to its libraries
# Their public wrapper also imports the exporter, which takes seconds.
_bindings: Any = import_module("executorch.extension.pybindings._C")
import_module("executorch.kernels.quantized")


def describe() -> dict[str, str]:
    return {
        "version": version("executorch"),
        "providers": ", ".join(["portable", *_bindings._get_registered_backend_names()]),
    }


def load(source: Source, options: Options) -> ExecuTorchSession:
    options.refuse_unknown("executorch")
    if not source.is_variant:
        _set_threads(options.threads)
    return ExecuTorchSession(source, options)


@cache
def _set_threads(count: int) -> None:
    """Only once: loaded delegates hold on to the pool."""
    if not _set_threads.cache_info().currsize:
        with_its_words(partial(_bindings._unsafe_reset_threadpool, count), "ExecuTorch cannot start its threads")


class ExecuTorchSession:
    def __init__(self, source: Source, options: Options) -> None:
        self._binding, self._content = source.binding, source.read()  # the program reads its weights in place
        self._restarts = source.binding.has_state and not options.keep_state
        self._start()

    def _start(self) -> None:
        def loaded() -> Any:
            checks = _bindings.Verification.InternalConsistency
            self._program = _bindings._load_program_from_buffer(self._content, program_verification=checks)
            return self._program.load_method(self._binding.method)

        self._method, _ = with_its_words(loaded, "ExecuTorch cannot load the model")
        self._has_run = False

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        if self._has_run and self._restarts:
            self._start()
        self._has_run, tensors = True, iter(inputs)
        arguments = [_to_torch(next(tensors), a) if isinstance(a, tuple) else a for a in self._binding.arguments]
        results, _ = with_its_words(partial(self._method, arguments), "ExecuTorch cannot run the model")
        return [_from_torch(results[place]) for place in self._binding.outputs]


def _to_torch(value: Value, order: tuple[int, ...]) -> Any:
    """With its axes in that order in memory."""
    laid_out = np.array(value.transpose(order), order="C")
    flat = torch.from_numpy(laid_out.reshape(-1).view(np.uint8)).view(getattr(torch, dtype(value.dtype).name))
    return flat.reshape(laid_out.shape).permute(np.argsort(order).tolist())


def _from_torch(tensor: Any) -> Value:
    element = dtype(tensor.dtype).numpy
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), element)
    return tensor.flatten().contiguous().view(torch.uint8).numpy().view(element).reshape(tuple(tensor.shape))
