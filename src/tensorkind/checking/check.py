"""Do two models compute the same thing, and if not, which operator is at fault?"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tensorkind.checking.coverage import summarize_side
from tensorkind.checking.inner.search import Inspection, inspect
from tensorkind.checking.inputs.dataset import USUAL_SAMPLES
from tensorkind.checking.planning import Plan, make_plan
from tensorkind.checking.recorded import RecordedSide
from tensorkind.checking.request import RecordingFile, Request, open_sides, resolve
from tensorkind.checking.results import Result, Status, Verdict
from tensorkind.checking.sampling import Progress, tally_outputs
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides import Sample, Side, both
from tensorkind.checking.tally import Tally
from tensorkind.checking.verdict import OutputJudge, missing_output, verdict_of
from tensorkind.errors import InputError, ModelError, WorkerDiedError
from tensorkind.jobs import CORES
from tensorkind.models.graph import Role
from tensorkind.numerics.compare import compare
from tensorkind.runtimes.registry import Choice

MAX_INNER_TENSORS = 100_000
_OUTPUTS_ONLY_SAMPLES = 16


class _ReferenceRefusedError(ModelError):
    pass


@dataclass(frozen=True)
class Outcome:
    result: Result
    sides: tuple[Side, Side]  # closed, but their graphs can still be read
    inspection: Inspection | None


def run_check(request: Request, progress: Progress = lambda done, total: None) -> Outcome:
    if request.jobs is not None and request.jobs < 1:
        raise InputError(f"{request.jobs} jobs would run nothing; expected 1 or more.")
    given = [side for side in (request.reference, request.candidate) if side is not None]
    choices = [resolve(side, max(1, CORES // 2)) for side in given]
    models = [choice for choice in choices if isinstance(choice, Choice)]
    if not models:
        raise InputError(
            f"{choices[0].label} holds tensors, and `check` needs a model. `diff` compares two tensor files."
        )
    if len(choices) == 2:
        return _check_signatures(request, choices, progress)
    reference, candidate = models[0].against_reference_kernels()
    try:
        return _check_signatures(request, (reference, candidate), progress)
    except _ReferenceRefusedError as refusal:
        plainest = reference.next_plainest()
        if plainest is None or plainest.kernels == candidate.kernels:
            raise
        outcome = _check_signatures(request, (plainest, candidate), progress)
        return _noted(outcome, [f"The reference kernels cannot run it, so {plainest.kernels} stands in. {refusal}"])


def _check_signatures(request: Request, choices: Sequence[Choice | RecordingFile], progress: Progress) -> Outcome:
    """Unless one is chosen, every entry point that the models share has to agree. The worst is reported."""
    first = _check_signature(request, choices, request.signature, progress)
    checked = first.sides[0].graph.signature
    is_free = request.signature is None and not request.feeding.data and not request.pairs
    others = [key for key in _shared_signatures(first.sides) if key != checked and is_free]
    if not others:
        graphs = [side.graph for side in first.sides if len(side.graph.signatures) > 1]
        return _noted(
            first, [f"Of the signatures {', '.join(g.signatures)}, only {g.signature} was checked." for g in graphs]
        )
    outcomes = [first, *(_check_signature(request, choices, key, progress) for key in others)]
    worst = max(outcomes, key=lambda outcome: list(Verdict).index(outcome.result.verdict))
    listed = ", ".join(f"{outcome.sides[0].graph.signature} ({outcome.result.verdict})" for outcome in outcomes)
    return _noted(worst, [f"Signatures checked: {listed}. Shown: {worst.sides[0].graph.signature}."])


def _noted(outcome: Outcome, notes: Sequence[str]) -> Outcome:
    return replace(outcome, result=replace(outcome.result, notes=(*dict.fromkeys(notes), *outcome.result.notes)))


def _load_kernels() -> None:
    """The first comparison imports Numba, which is best done while the workers start."""
    compare(np.zeros(1, np.float32), np.ones(1, np.float32))


def _load_reference(side: Side) -> None:
    try:
        side.load()
    except WorkerDiedError:
        raise
    except ModelError as error:
        raise _ReferenceRefusedError(*error.args) from None


def _shared_signatures(sides: tuple[Side, Side]) -> list[str]:
    return [key for key in sides[0].graph.signatures if key in sides[1].graph.signatures]


def _check_signature(
    request: Request, choices: Sequence[Choice | RecordingFile], signature: str | None, progress: Progress
) -> Outcome:
    with ExitStack() as stack:
        sides = open_sides(choices, signature, request.timeout, stack)
        shared = _shared_signatures(sides)
        if signature is None and shared and sides[0].graph.signature != sides[1].graph.signature:
            stack.close()
            return _check_signature(request, choices, shared[0], progress)
        both(_load_kernels, lambda: both(partial(_load_reference, sides[0]), sides[1].load))
        plan = make_plan(sides, request.feeding, request.pairs)
        if not request.outputs_only and (whole := [side.graph.label for side in sides if not side.graph.can_rewrite]):
            request = replace(request, outputs_only=True)
            plan = replace(plan, notes=(*plan.notes, f"{whole[0]} runs only as a whole, so the outputs decide."))
        if (
            request.outputs_only
            and request.feeding.samples is None
            and not request.feeding.data
            and plan.dataset.is_generated
        ):
            # The outputs alone decide, and quantisation noise varies much from one sample to the next.
            plan = replace(plan, dataset=replace(plan.dataset, count=max(plan.dataset.count, _OUTPUTS_ONLY_SAMPLES)))
        reopen = partial(open_sides, choices, signature, request.timeout)
        jobs = request.jobs or max(1, CORES // 2)
        tally = tally_outputs(
            sides, reopen, plan, request.tolerance, jobs=jobs, cluster=request.cluster, progress=progress
        )
        if not any(output.numbers or output.shape_conflict for output in tally.outputs):
            raise InputError(
                f"Nothing was compared: every output of {sides[0].graph.label} is empty or NaN on these inputs. "
                "Choose others with --input, --range or --dim."
            )
        notes = [*plan.notes, *(note for side in sides for note in side.notes)]
        samples = _worst_samples(plan, tally)
        untouched = list(
            zip(*both(partial(sides[0].outputs, samples), partial(sides[1].outputs, samples)), strict=True)
        )
        both(sides[0].unload, sides[1].unload)
        inspection = None if request.outputs_only else _inspect(sides, plan, samples, request.tolerance, notes)
        untouched = untouched[: len(inspection.seen) if inspection else 1]

    judge = OutputJudge(sides, request.tolerance, inspection, untouched)
    outputs = [
        judge.judge(link, found, plan.dataset.name(found.worst[1]))
        for link, found in zip(plan.outputs, tally.outputs, strict=True)
    ]
    outputs += map(missing_output, plan.missing)
    layers = inspection.layers if inspection else ()
    if any(layer.status is Status.UNJUDGED for layer in layers):
        notes.append("Parts of the models share no inner values, as after retraining, so there the outputs decide.")
    if any(operator.role is Role.RANDOM for side in sides for operator in side.graph.operators):
        notes.append("A model draws random numbers, so its outputs may differ from run to run.")
    reference, candidate = (summarize_side(side, inspection, untouched) for side in sides)
    result = Result(
        verdict=verdict_of(outputs, layers),
        reference=reference,
        candidate=candidate,
        samples=plan.dataset.count,
        seed=plan.dataset.seed,
        inputs=tuple(feed.summary() for feed in plan.dataset.feeds),
        outputs=tuple(outputs),
        layers=layers,
        compared=len({link.names for link in plan.outputs} | {(layer.reference, layer.candidate) for layer in layers}),
        notes=tuple(dict.fromkeys(notes)),
    )
    return Outcome(result, sides, inspection)


def _worst_samples(plan: Plan, tally: Tally) -> list[Sample]:
    """Those to look inside. Generated ones cycle through strengths, so one of each is among them."""
    dataset = plan.dataset
    indices = [index for _, index in tally.worst[: dataset.usual_count]]
    if dataset.is_generated:
        indices += [
            index
            for index in range(min(dataset.count, USUAL_SAMPLES))
            if index % USUAL_SAMPLES not in {i % USUAL_SAMPLES for i in indices}
        ]
    samples = [dataset.sample(index) for index in indices]

    def shapes(sample: Sample) -> list[tuple[int, ...]]:
        return [value.shape for value in sample.feeds[0].values()]

    return [sample for sample in samples if shapes(sample) == shapes(samples[0])]


def _inspect(
    sides: tuple[Side, Side], plan: Plan, samples: Sequence[Sample], tolerance: Tolerance, notes: list[str]
) -> Inspection | None:
    if any(isinstance(side, RecordedSide) and not side.has_layers for side in sides):
        notes.append("The recording holds no inner tensors, so the outputs decide. `run --layers` records them.")
        return None
    for side in sides:
        if len(side.graph.activations) > MAX_INNER_TENSORS:
            raise InputError(
                f"{side.graph.label} has more than {MAX_INNER_TENSORS} tensors; check it with --outputs-only."
            )
    shared = [feed for feed in plan.dataset.feeds if feed.pair.only is None]
    given = [feed.link_for(samples[0].feeds[0][feed.link.reference.name].shape) for feed in shared]
    given = [link for link in given if all(n in s.graph.activations for n, s in zip(link.names, sides, strict=True))]
    given += [link for link in plan.outputs if link.reference.name in sides[0].graph.source.outputs]
    try:
        return inspect(sides, given, samples, tolerance)
    except ModelError as error:
        # Passing on the outputs alone could hide a fault that the user expects to be looked for.
        raise ModelError(
            f"{error} That was with its inner tensors exposed; --outputs-only does without them."
        ) from None
