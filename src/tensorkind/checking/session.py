"""Two sides, held open for as many runs as a check needs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from tensorkind.checking.inputs.dataset import USUAL_SAMPLES
from tensorkind.checking.inputs.labels import with_labels
from tensorkind.checking.inputs.planning import Plan, make_plan
from tensorkind.checking.inspection.inspect import Inspection, inspect
from tensorkind.checking.inspection.layers import layers_of, side_summary, tensor_range
from tensorkind.checking.judging.outputs import verdict_of
from tensorkind.checking.measuring.choices import Form, choice_of
from tensorkind.checking.measuring.output_loss import Watched
from tensorkind.checking.measuring.ranges import holds_scores
from tensorkind.checking.measuring.sampling import Losses, measure_outputs, results_of
from tensorkind.checking.outputs import OutputJudge, lost_output, misshapen_tensor
from tensorkind.checking.request import Request, Stages
from tensorkind.checking.results import Result
from tensorkind.checking.sides.opening import RecordingFile, open_sides
from tensorkind.checking.sides.protocol import Sample, Seen, Side, Sides, both, take_turns
from tensorkind.errors import InputError, ModelError, WorkerDiedError
from tensorkind.jobs import CORES
from tensorkind.models.graph import Role
from tensorkind.numerics.compare import compare
from tensorkind.runtimes.registry import Choice

MAX_INNER_TENSORS = 100_000
_KEPT_OUTPUT_BYTES = 1 << 23  # so many values show a cause as well as more would
_OUTPUTS_ONLY_SAMPLES = 16  # the outputs alone decide, and quantisation noise varies much from one sample to the next


class ReferenceRefusedError(ModelError):
    pass


@dataclass(frozen=True)
class Outcome:
    result: Result
    sides: Sides  # their graphs can be read after they are closed
    inspection: Inspection | None


class Session:
    def __init__(self, request: Request, choices: Sequence[Choice | RecordingFile], signature: str | None) -> None:
        self._request = request
        self._reopen = partial(open_sides, choices, signature, request.timeout)
        with ExitStack() as stack:
            self.sides = self._reopen(stack)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def check(self, progress: Stages) -> Outcome:
        request, sides = self._request, self.sides
        load_reference = partial(_load_reference, sides[0])
        both(_load_kernels, load_reference if take_turns(sides) else partial(both, load_reference, sides[1].load))
        plan = make_plan(sides, request.feeding, request.pairs)
        closed = [side.why_closed for side in sides if side.why_closed]
        looks_inside = not (request.outputs_only or closed)
        if (
            not looks_inside
            and request.feeding.samples is None
            and not request.feeding.data
            and plan.dataset.is_generated
        ):
            plan = replace(plan, dataset=replace(plan.dataset, count=max(plan.dataset.count, _OUTPUTS_ONLY_SAMPLES)))
        watched = self._watched(plan)
        jobs, advance = request.jobs or (1 if take_turns(sides) else max(1, CORES // 2)), progress("Comparing outputs")
        losses = measure_outputs(
            sides, self._reopen, plan, watched, request.tolerance, jobs=jobs, cluster=request.cluster, progress=advance
        )
        samples = _worst_samples(plan, losses)
        untouched = _results_of(samples, plan, sides)
        inspection = self._inspect(plan, samples, progress) if looks_inside else None

        judge = OutputJudge(sides, plan.dataset, request.tolerance, inspection, untouched)
        outputs = list(judge.results(watched, losses.outputs))
        lost, unpaired = _left_over(plan, sides, inspection)
        misshapen = [name for name in unpaired if inspection and all(name in s.observed for s in inspection.structures)]
        outputs += [
            *map(lost_output, lost),
            *map(misshapen_tensor, misshapen if any(s.recorded for s in sides) else ()),
        ]
        unpaired = [name for name in unpaired if all(name != output.reference for output in outputs)]
        layers = tuple(layers_of(inspection)) if inspection else ()
        is_identical = all(output.identical for output in outputs) and all(
            layer.status.is_healthy and layer.accumulated_snr_db == np.inf for layer in layers
        )
        notes = [*plan.notes, *(note for side in sides for note in side.notes), *self._remarks(plan, unpaired)]
        notes += [] if request.outputs_only else [f"{why} The outputs decide." for why in closed[:1]]
        reference, candidate = (
            side_summary(side, inspection, untouched[: len(inspection.seen) if inspection else 0]) for side in sides
        )
        result = Result(
            verdict=verdict_of((o.verdict for o in outputs), (k.status for k in layers), is_identical=is_identical),
            reference=reference,
            candidate=candidate,
            samples=plan.dataset.count,
            seed=plan.dataset.seed,
            is_invented=plan.dataset.is_invented,
            inputs=tuple(feed.summary() for feed in plan.dataset.feeds),
            outputs=tuple(outputs),
            layers=layers,
            ranges=tuple(tensor_range(use, inspection) for use in inspection.ranges) if inspection else (),
            compared=len({pair.names for pair in plan.outputs} | {(k.reference, k.candidate) for k in layers}),
            notes=tuple(dict.fromkeys(notes)),
        )
        return Outcome(result, sides, inspection)

    def _watched(self, plan: Plan) -> list[Watched]:
        request, graphs, (ours, _) = self._request, [side.graph for side in self.sides], plan.first_results[0]
        examples = [pair.lay_out(pair.reference.encoding.real(ours[pair.reference.name])) for pair in plan.outputs]
        is_asked = request.labels is not None or request.tolerance.limits_choices

        def found(is_asked: bool) -> list[Watched]:
            return [
                Watched(
                    pair,
                    choice_of(pair, graphs, example, is_asked=is_asked),
                    holds_scores=any(map(holds_scores, graphs, pair.names)),
                )
                for pair, example in zip(plan.outputs, examples, strict=True)
            ]

        watched = found(is_asked=False)
        if is_asked and not any(each.choice and each.choice.is_sure for each in watched):
            watched = found(is_asked=True)
        forms = {each.choice.form for each in watched if each.choice}
        if (is_asked and not forms) or (
            request.tolerance.max_kl is not None and not forms & {Form.LOGITS, Form.PROBABILITIES}
        ):
            needed = "scores for classes" if forms else "a choice among classes"
            raise InputError(f"No output of {graphs[0].label} is {needed}, as --labels, --min-top1 and --max-kl need.")
        if request.labels is None:
            return watched
        if not (count := plan.dataset.supplied_count):
            raise InputError("--labels needs the inputs that they belong to; supply those with --input.")
        return with_labels(watched, examples, request.labels, count)

    def _inspect(self, plan: Plan, samples: Sequence[Sample], progress: Stages) -> Inspection:
        sides = self.sides
        for side in sides:
            side.unload()
            side.open_up(samples[0].feeds[side.position])
            if len(side.graph.activations) > MAX_INNER_TENSORS:
                raise InputError(
                    f"{side.graph.label} has more than {MAX_INNER_TENSORS} tensors; check it with --outputs-only."
                )
        shared = [feed for feed in plan.dataset.feeds if feed.specs.only is None]
        inputs = [feed.pair_for(samples[0].feeds[0][feed.pair.reference.name].shape) for feed in shared]
        outputs = [pair for pair in plan.outputs if pair.reference.name in sides[0].graph.source.outputs]
        ranged = {feed.pair.reference.name for feed in shared if feed.has_given_range}
        try:
            return inspect(
                sides,
                inputs,
                outputs,
                samples,
                self._request.tolerance,
                is_invented=plan.dataset.is_invented,
                ranged=ranged,
                progress=progress,
            )
        except ModelError as error:
            # Passing on the outputs alone could hide a fault that the user expects to be looked for.
            raise ModelError(
                f"{error} That was with its inner tensors exposed; --outputs-only does without them."
            ) from None

    def _remarks(self, plan: Plan, unpaired: Sequence[str]) -> Iterator[str]:
        graphs = [side.graph for side in self.sides]
        if unpaired:
            yield f"Only one side has these, so they were not compared: {', '.join(unpaired)}."
        if all(any(operator.role is Role.RANDOM for operator in graph.operators) for graph in graphs):
            yield "Both models draw random numbers, so their outputs may differ from run to run."
        ours, theirs = (
            {
                float(np.max(scales.scale))
                for name in graph.activations
                if (s := graph.specs.get(name)) and (scales := s.quantization)
            }
            for graph in graphs
        )
        if plan.dataset.is_invented and not theirs <= ours:
            yield (
                "Calibration was not tested: only real inputs can show whether the quantised ranges suit the data. "
                "Supply a hundred or so with --input."
            )


def _load_kernels() -> None:
    """The first comparison imports Numba, which is best done while the workers start."""
    compare(np.zeros(1, np.float32), np.ones(1, np.float32))


def _load_reference(side: Side) -> None:
    try:
        side.load()
    except WorkerDiedError:
        raise
    except ModelError as error:
        raise ReferenceRefusedError(*error.args) from None


def _worst_samples(plan: Plan, losses: Losses) -> list[Sample]:
    """The samples whose inner tensors are examined. Generated ones cycle through strengths, so one of each is added."""
    dataset = plan.dataset
    indices = [index for _, index in losses.worst[: dataset.usual_count]]
    if dataset.is_generated:
        strengths = {index % USUAL_SAMPLES for index in indices}
        indices += [index for index in range(min(dataset.count, USUAL_SAMPLES)) if index not in strengths]
    samples = [dataset.sample(index) for index in indices]

    def shapes(sample: Sample) -> list[tuple[int, ...]]:
        return [value.shape for value in sample.feeds[0].values()]

    return [sample for sample in samples if shapes(sample) == shapes(samples[0])]


def _results_of(samples: Sequence[Sample], plan: Plan, sides: Sides) -> Seen:
    """Of as many of them as are worth keeping."""
    size = sum(value.nbytes for value in plan.first_results[0][0].values())
    samples = samples[: _KEPT_OUTPUT_BYTES // max(size, 1) + 1]
    later = [sample for sample in samples if sample.index >= len(plan.first_results)]
    known = dict(enumerate(plan.first_results)) | dict(
        zip((s.index for s in later), results_of(sides, later), strict=True)
    )
    return [known[sample.index] for sample in samples]


def _left_over(plan: Plan, sides: Sides, inspection: Inspection | None) -> tuple[list[str], list[str]]:
    """The outputs that the candidate lost, and the other tensors that have no counterpart.

    A user's dump does not say which of its tensors are outputs. If it holds inner ones, the rest may be fused away.
    """
    pairs = inspection.pairs if inspection else ()
    missing, extra = (
        [name for name in names if all(name != pair.names[side] for pair in pairs)]
        for side, names in enumerate((plan.missing, plan.extra))
    )
    optional = sides[0].graph.dispensable_outputs
    missing, extra = [n for n in missing if n not in optional], [*(n for n in missing if n in optional), *extra]
    dump, model = sides[0].recorded, sides[1].graph
    if (
        dump
        and not dump.is_labelled
        and (len(missing) < len(plan.missing) or any(n in model.producers for n in missing))
    ):
        return [], missing + extra
    return missing, extra
