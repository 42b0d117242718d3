"""Stops the frameworks from rounding the factors of float32 products to TF32, as on a GPU they do by default."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any


@contextmanager
def full_float32() -> Iterator[None]:
    """For those that are imported. Most of these switches hold for the whole process, and all are put back."""
    with ExitStack() as undo:
        if torch := sys.modules.get("torch"):
            _hold_torch(torch, undo)
        if jax := sys.modules.get("jax"):
            undo.enter_context(jax.default_matmul_precision("float32"))
        if tensorflow := sys.modules.get("tensorflow"):
            switches = tensorflow.config.experimental
            undo.callback(switches.enable_tensor_float_32_execution, switches.tensor_float_32_execution_enabled())
            switches.enable_tensor_float_32_execution(False)
        yield


def _hold_torch(torch: Any, undo: ExitStack) -> None:
    """It has two generations of switches. The older ones set the newer, and cannot be read while the two disagree."""
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    newer = (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    for switch in newer:
        undo.callback(_put_back, switch, switch.fp32_precision)
    with suppress(RuntimeError):
        if (usual := torch.get_float32_matmul_precision()) != "highest":
            undo.callback(torch.set_float32_matmul_precision, usual)
            torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        if cudnn.allow_tf32:
            undo.callback(torch._C._set_cudnn_allow_tf32, True)
            torch._C._set_cudnn_allow_tf32(False)  # the attribute may be frozen
    for switch in newer:
        if switch.fp32_precision not in ("none", "ieee"):
            switch.fp32_precision = "ieee"


def _put_back(switch: Any, usual: str) -> None:
    """One that followed a more general switch does so again."""
    for setting in ("none", usual):
        if switch.fp32_precision != usual:
            switch.fp32_precision = setting
