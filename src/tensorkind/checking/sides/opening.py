"""From what the user names to open sides."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from tensorkind.checking.sides.live import LiveSide
from tensorkind.checking.sides.protocol import Side, Sides, take_turns
from tensorkind.checking.sides.recordings import RecordedSide
from tensorkind.errors import InputError
from tensorkind.files.locate import locate
from tensorkind.files.store import is_tensor_file
from tensorkind.jobs import CORES
from tensorkind.runtimes.model import Model
from tensorkind.runtimes.registry import Choice, ModelLike, choose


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
) -> Sides:
    models = {
        position: stack.enter_context(Model(choice, signature=signature, timeout=timeout))
        for position, choice in enumerate(choices)
        if isinstance(choice, Choice)
    }
    graphs = [model.graph for model in models.values()]
    if signature is not None and not any(graph.signatures for graph in graphs):
        raise InputError(f"{graphs[0].label} has no signatures, so {signature!r} cannot be chosen.")
    sides: list[Side] = [
        LiveSide(position, models[position])
        if isinstance(choice, Choice)
        else RecordedSide(position, choice.path, choice.label, graphs[0])
        for position, choice in enumerate(choices)
    ]
    if take_turns((sides[0], sides[1])):
        for model in models.values():
            model.choice = replace(model.choice, options=replace(model.choice.options, threads=CORES))
    return sides[0], sides[1]
