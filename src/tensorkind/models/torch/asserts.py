"""Keeps bad indices from a GPU. There they trip an assertion, after which the whole process has lost the device."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from tensorkind.models.calls import flattened, mapped
from tensorkind.models.torch.tape import Mode, operator_name

# The operators whose GPU kernels assert something about values.
_ASSERTING = re.compile(
    r"index|embedding|gather|scatter|take|put$|one_hot|nll_loss|(binary_)?cross_entropy|repeat_interleave|max_unpool"
    r"|assert_async"
)


class _Rehearsal(Mode):
    """Tries those operators on the CPU first, whose kernels raise an ordinary error."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = operator_name(func).strip("_"), kwargs or {}
        if _ASSERTING.match(name) and any(map(_is_on_gpu, flattened(args))):
            # One column of a table has as many rows as all of it.
            light = (args[0][..., :1], *args[1:]) if name.startswith("embedding") else args
            on_cpu, named = mapped((light, kwargs), _copy_on_cpu)
            with suppress(NotImplementedError):  # the CPU has no kernel for the type
                func(*on_cpu, **named)
        return func(*args, **kwargs)


def _is_on_gpu(item: object) -> bool:
    return isinstance(item, torch.Tensor) and bool(item.is_cuda)


def _copy_on_cpu(item: Any) -> Any:
    return item.to("cpu", copy=True) if isinstance(item, torch.Tensor) else item


def guarded() -> AbstractContextManager[Any]:
    """Not for compiled code, which would run uncompiled under it."""
    return _Rehearsal() if torch.cuda.is_initialized() else nullcontext()
