"""From what the user names to open sides."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from tensorkind.checking.request import SideLike, supplied_in
from tensorkind.checking.settings import Feeding
from tensorkind.checking.sides.binding import Bound, bind
from tensorkind.checking.sides.hosted import HostedSide
from tensorkind.checking.sides.live import LiveSide
from tensorkind.checking.sides.protocol import REFERENCE, Side, Sides, take_turns
from tensorkind.checking.sides.recordings import RecordedSide
from tensorkind.errors import InputError
from tensorkind.files.locate import locate
from tensorkind.files.store import is_tensor_file, peek
from tensorkind.jobs import CORES
from tensorkind.models.calls import bare_graph
from tensorkind.models.formats import read_graph
from tensorkind.models.graph import Graph
from tensorkind.runtimes.hosted.protocol import Hosted
from tensorkind.runtimes.hosted.recognition import hosted_model
from tensorkind.runtimes.model import Model
from tensorkind.runtimes.model import open as open_model
from tensorkind.runtimes.registry import Choice, choose


@dataclass(frozen=True)
class RecordingFile:
    path: Path
    label: str


Chosen = Choice | RecordingFile | Bound


def resolve(side: SideLike, threads: int) -> Choice | RecordingFile | Hosted:
    if hosted := hosted_model(side):
        return hosted
    if isinstance(side, str | os.PathLike) and is_tensor_file(side):
        return RecordingFile(locate(side).absolute(), os.fspath(side))
    choice = choose(side)
    content = choice.content.absolute() if isinstance(choice.content, Path) else choice.content
    return replace(choice, content=content, options=replace(choice.options, threads=threads))


def bind_sides(
    sides: Sequence[Choice | RecordingFile | Hosted], feeding: Feeding, signature: str | None
) -> tuple[list[Chosen], Feeding]:
    """Gives inputs to the models that declare none, from the other side and from the user's arguments."""
    chosen: dict[int, Chosen] = {place: side for place, side in enumerate(sides) if not isinstance(side, Hosted)}
    hosted = [(place, side) for place, side in enumerate(sides) if isinstance(side, Hosted)]
    other = _graph_of(next(iter(chosen.values())), signature) if chosen and hosted else None
    examples = (model.example for _, model in hosted if model.example is not None and not other)
    supplied = feeding.data or supplied_in(next(examples, None))
    flat = {}
    for place, model in sorted(hosted, key=lambda entry: not entry[1].declared):
        bound, data = bind(model, supplied, other)
        chosen[place], flat[bool(model.declared), place], other = bound, data, bound.graph
        other = replace(other, public_names=bound.interface.public_names)
    # Only a model with parameters can tell a setting from an input.
    return [chosen[place] for place in range(len(sides))], replace(feeding, data=flat[min(flat)]) if flat else feeding


def _graph_of(choice: Chosen, signature: str | None) -> Graph | None:
    """None for a dump that does not hold its inputs."""
    if isinstance(choice, Choice):
        return read_graph(choice.content, label=choice.label, signature=signature)
    assert isinstance(choice, RecordingFile)
    if choice.path.is_dir() or peek(choice.path).untyped:
        return None
    graph = RecordedSide(REFERENCE, choice.path, choice.label, bare_graph(choice.label, ())).graph
    return graph if graph.inputs else None


def open_alone(
    model: SideLike, feeding: Feeding, signature: str | None, timeout: float, stack: ExitStack
) -> tuple[Side, Feeding]:
    """For recording it."""
    hosted = hosted_model(model)
    if hosted is None:
        opened = stack.enter_context(open_model(model, signature=signature, timeout=timeout))
        return LiveSide(REFERENCE, opened), feeding
    if signature is not None:
        raise InputError(f"{hosted.label} has no signatures, so {signature!r} cannot be chosen.")
    (bound,), feeding = bind_sides([hosted], feeding, None)
    assert isinstance(bound, Bound)
    return HostedSide(REFERENCE, bound), feeding


def open_sides(choices: Sequence[Chosen], signature: str | None, timeout: float, stack: ExitStack) -> Sides:
    models = {
        position: stack.enter_context(Model(choice, signature=signature, timeout=timeout))
        for position, choice in enumerate(choices)
        if isinstance(choice, Choice)
    }
    sides: dict[int, Side] = {position: LiveSide(position, model) for position, model in models.items()}
    for position, choice in enumerate(choices):
        if isinstance(choice, Bound):
            sides[position] = stack.enter_context(closing(HostedSide(position, choice)))
    graphs = [side.graph for side in sides.values()]
    if signature is not None and not any(graph.signatures for graph in graphs):
        raise InputError(f"{graphs[0].label} has no signatures, so {signature!r} cannot be chosen.")
    for position, choice in enumerate(choices):
        if isinstance(choice, RecordingFile):
            sides[position] = RecordedSide(position, choice.path, choice.label, graphs[0])
    if take_turns((sides[0], sides[1])):
        for model in models.values():
            model.choice = replace(model.choice, options=replace(model.choice.options, threads=CORES))
    else:
        for choice, model in product(choices, models.values()):
            if isinstance(choice, Bound):
                stack.enter_context(choice.model.limited_to(model.choice.options.threads))
    return sides[0], sides[1]
