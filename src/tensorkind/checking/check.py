"""Do two models compute the same thing, and if not, which operator is at fault?"""

from collections.abc import Sequence
from dataclasses import replace

from tensorkind.checking.examination import Outcome
from tensorkind.checking.judging.status import Verdict
from tensorkind.checking.outputs import lost_signature
from tensorkind.checking.request import Request, Stages, unseen
from tensorkind.checking.session import ReferenceRefusedError, Session
from tensorkind.checking.sides.opening import Chosen, RecordingFile, bind_sides, resolve
from tensorkind.checking.sides.protocol import Sides
from tensorkind.errors import LESS_MEMORY, InputError, ModelError
from tensorkind.jobs import CORES
from tensorkind.runtimes.hosted.protocol import Hosted
from tensorkind.runtimes.registry import Choice


def chosen_sides(request: Request) -> tuple[Request, Sequence[Chosen]]:
    """One or two, and the request as they need it."""
    if request.jobs is not None and request.jobs < 1:
        raise InputError(f"{request.jobs} jobs would run nothing; expected 1 or more.")
    given = [side for side in (request.reference, request.candidate) if side is not None]
    found = [resolve(side, max(1, CORES // 2)) for side in given]
    if all(isinstance(side, RecordingFile) for side in found):
        raise InputError(
            f"{found[0].label} holds tensors, and `check` needs a model. `diff` compares two tensor files."
        )
    for hosted in (side for side in found if isinstance(side, Hosted)):
        if len(found) == 1:
            raise InputError(
                f"There is nothing to compare {hosted.label} with. Give a second model, such as its export."
            )
        if request.cluster:
            raise InputError(f"{hosted.label} runs in this process, so not on a cluster. Leave out --cluster.")
        request = replace(request, jobs=1)
    if len(found) == 2:
        choices, feeding = bind_sides(found, request.feeding, request.signature)
        return replace(request, feeding=feeding), choices
    assert isinstance(found[0], Choice)
    return request, [found[0]]


def run_check(request: Request, progress: Stages = unseen) -> Outcome:
    request, choices = chosen_sides(request)
    if len(choices) == 2:
        return _check_signatures(request, choices, progress)
    assert isinstance(choices[0], Choice)
    reference, candidate = choices[0].against_reference_kernels()
    try:
        return _check_signatures(request, (reference, candidate), progress)
    except ReferenceRefusedError as refusal:
        plainest = reference.next_plainest()
        if plainest is None or plainest.kernels == candidate.kernels:
            raise
        outcome = _check_signatures(request, (plainest, candidate), progress)
        return _noted(outcome, [f"The reference kernels cannot run it, so {plainest.kernels} stands in. {refusal}"])


def _check_signatures(request: Request, choices: Sequence[Chosen], progress: Stages) -> Outcome:
    """Unless one is chosen, every entry point of the reference has to be there and agree. The worst is reported."""
    first = _check_signature(request, choices, request.signature, progress)
    checked = first.sides[0].graph.signature
    is_free = request.signature is None and not request.feeding.data and not request.pairs
    others = [key for key in _shared_signatures(first.sides) if key != checked and is_free]
    outcomes = [first, *(_check_signature(request, choices, key, progress) for key in others)]
    worst = max(outcomes, key=lambda outcome: outcome.result.verdict.rank)
    if others:
        listed = ", ".join(f"{outcome.sides[0].graph.signature} ({outcome.result.verdict})" for outcome in outcomes)
        notes = [f"Signatures checked: {listed}. Shown: {worst.sides[0].graph.signature}."]
    else:
        graphs = [side.graph for side in first.sides if len(side.graph.signatures) > 1]
        notes = [f"Of the signatures {', '.join(g.signatures)}, only {g.signature} was checked." for g in graphs]
    if request.signature is None and (lost := _lost_signatures(first.sides)):
        outputs = (*worst.result.outputs, *map(lost_signature, lost))
        worst = replace(worst, result=replace(worst.result, verdict=Verdict.DIFFER, outputs=outputs))
    return _noted(worst, notes)


def _noted(outcome: Outcome, notes: Sequence[str]) -> Outcome:
    return replace(outcome, result=replace(outcome.result, notes=(*dict.fromkeys(notes), *outcome.result.notes)))


def _shared_signatures(sides: Sides) -> list[str]:
    return [key for key in sides[0].graph.signatures if key in sides[1].graph.signatures]


def _lost_signatures(sides: Sides) -> list[str]:
    """A model's only entry point may go by any name, and a recording is of one."""
    ours, theirs = (side.graph for side in sides)
    if any(side.recorded for side in sides):
        return []
    stand_in = [] if _shared_signatures(sides) else [ours.signature]
    return [key for key in ours.signatures if key not in (*theirs.signatures, *stand_in)]


def _check_signature(request: Request, choices: Sequence[Chosen], signature: str | None, progress: Stages) -> Outcome:
    with Session(request, choices, signature) as session:
        shared = _shared_signatures(session.sides)
        if signature is not None or not shared or session.sides[0].graph.signature == session.sides[1].graph.signature:
            try:
                return session.check(progress)
            except MemoryError:
                raise ModelError(f"Memory ran out while checking {choices[1].label}. {LESS_MEMORY}") from None
    return _check_signature(request, choices, shared[0], progress)
