"""Which operators of two models make up a mixed one, and where values cross from one to the other."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkind.dtypes import TensorSpec
from tensorkind.errors import InputError
from tensorkind.models.graph import Graph, Operator, Seam

GUEST, HOST = 0, 1  # the host keeps its interface and metadata


@dataclass(frozen=True)
class Placed:
    side: int
    operator: Operator


@dataclass(frozen=True)
class Splice:
    steps: Sequence[Placed | Seam]  # in execution order; a seam converts its writer's tensor for the other side
    shared: dict[str, str]  # the host's name for each of the guest's tensors that needs no conversion


def is_plain(seam: Seam) -> bool:
    guest, host = seam.specs
    is_alike = (guest.dtype, guest.quantization) == (host.dtype, host.quantization)
    return is_alike and seam.axes is None and not seam.is_reshaped


def crossing(seam: Seam) -> tuple[TensorSpec, TensorSpec]:
    """What is read, and what is written."""
    return seam.specs[seam.writer], seam.specs[1 - seam.writer]


def splice_of(guest: Graph, host: Graph, seams: Sequence[Seam]) -> Splice:
    graphs = guest, host
    by_name = [{seam.specs[side].name: seam for seam in seams} for side in (GUEST, HOST)]

    def writer_of(side: int, name: str) -> Placed | Seam | None:
        if (seam := by_name[side].get(name)) and seam.writer != side:
            return seam
        if side == GUEST and any(spec.name == name and spec.required for spec in guest.inputs):
            raise InputError(f"{host.label} lacks the input {name!r}, which the operators to keep in float read.")
        return Placed(side, operator) if (operator := graphs[side].producers.get(name)) else None

    def key(step: Placed | Seam) -> object:
        return (step.side, step.operator.index) if isinstance(step, Placed) else step.specs[HOST].name

    roots = [writer_of(HOST, name) for name in host.source.outputs]
    roots += [Placed(HOST, operator) for operator in host.operators if host.has_effects(operator)]
    pending = [(step, False) for step in reversed(roots) if step]
    steps, seen = list[Placed | Seam](), set[object]()
    while pending:
        step, is_ready = pending.pop()
        if is_ready:
            steps.append(step)
        elif key(step) not in seen:
            seen.add(key(step))
            side, names = (
                (step.side, step.operator.inputs)
                if isinstance(step, Placed)
                else (step.writer, [crossing(step)[0].name])
            )
            pending += [(step, True), *((each, False) for name in reversed(names) if (each := writer_of(side, name)))]
    return Splice(
        [step for step in steps if isinstance(step, Placed) or not is_plain(step)],
        {seam.specs[GUEST].name: seam.specs[HOST].name for seam in seams if is_plain(seam)},
    )
