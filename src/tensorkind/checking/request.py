"""What is to be checked, and how its two sides are opened."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from tensorkind.checking.recorded import RecordedSide
from tensorkind.checking.settings import Feeding, Tolerance
from tensorkind.checking.sides import ModelSide, Side
from tensorkind.errors import InputError
from tensorkind.files.locate import locate
from tensorkind.files.store import is_tensor_file
from tensorkind.runtimes.model import Model
from tensorkind.runtimes.registry import Choice, ModelLike, choose
from tensorkind.runtimes.worker.process import DEFAULT_TIMEOUT


@dataclass(frozen=True)
class Request:
    reference: ModelLike
    candidate: ModelLike | None = None
    feeding: Feeding = field(default_factory=Feeding)
    tolerance: Tolerance = field(default_factory=Tolerance)
    pairs: Mapping[str, str] = field(default_factory=dict)
    signature: str | None = None
    outputs_only: bool = False
    timeout: float = DEFAULT_TIMEOUT
    jobs: int | None = None
    cluster: str | None = None


@dataclass(frozen=True)
class RecordingFile:
    path: Path
    label: str


def resolve(side: ModelLike, threads: int) -> Choice | RecordingFile:
    if isinstance(side, str | os.PathLike) and is_tensor_file(side):
        return RecordingFile(locate(side).absolute(), os.fspath(side))
    choice = choose(side)
    content = choice.content.absolute() if isinstance(choice.content, Path) else choice.content
    return replace(choice, content=content, options=replace(choice.options, threads=threads))


def open_sides(
    choices: Sequence[Choice | RecordingFile], signature: str | None, timeout: float, stack: ExitStack
) -> tuple[Side, Side]:
    models = {
        position: stack.enter_context(Model(choice, signature=signature, timeout=timeout))
        for position, choice in enumerate(choices)
        if isinstance(choice, Choice)
    }
    graphs = [model.graph for model in models.values()]
    if signature is not None and not any(graph.signatures for graph in graphs):
        raise InputError(f"{graphs[0].label} has no signatures, so {signature!r} cannot be chosen.")
    reference, candidate = (
        ModelSide(position, models[position])
        if isinstance(choice, Choice)
        else RecordedSide(position, choice.path, choice.label, graphs[0])
        for position, choice in enumerate(choices)
    )
    return reference, candidate
