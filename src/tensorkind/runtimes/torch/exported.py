"""An exported program, run operator by operator."""

import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from tensorkind.errors import ModelError
from tensorkind.models.torch.programs import Program, invoke
from tensorkind.models.torch.tape import Origin
from tensorkind.runtimes.hosted.protocol import Interface
from tensorkind.runtimes.torch.module import TorchModule


class _Runner(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, program: Program, label: str) -> None:
        super().__init__()
        self.fixed, self.training = dict(program.fixed), False
        self._run = partial(_run, program, label)

    def forward(self, /, **inputs: torch.Tensor) -> Any:
        return self._run(inputs)


def _run(program: Program, label: str, inputs: Mapping[str, torch.Tensor]) -> Any:
    for spec in program.inputs:
        if not spec.accepts_shape(shape := inputs[spec.name].shape):
            raise ModelError(f"{label}: input {spec.name!r} is {spec}, so it cannot take {list(shape)}.")
    values = {**program.fixed, **inputs}
    results = program.body(*(values[name] for name in program.body.parameters))
    # A result may be the old value of what is updated.
    returned = [results[place] for place in program.returned]
    returned = [each.clone() if program.updates and isinstance(each, torch.Tensor) else each for each in returned]
    for place, name in program.updates.items():
        values[name].copy_(results[place])
    return program.nest(returned)


class ExportedModel(TorchModule):
    def __init__(self, program: Program, label: str, files: tuple[Path, ...] = ()) -> None:
        self._program = program
        super().__init__(_Runner(program, label), label)
        self.declared, self.files = Interface(program.inputs), files

    def _named_tensors(self) -> Mapping[str, torch.Tensor]:
        held = ((path, self._program.fixed[name]) for name, path in self._program.paths.items())
        return {path: value for path, value in held if isinstance(value, torch.Tensor)}

    def _origin(self) -> Origin:
        module = source = None
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not _run.__code__:
            if frame.f_code is invoke.__code__:
                call = frame.f_locals["call"]
                module, source = module or call.module, source or call.source
            frame = frame.f_back
        return module, source
