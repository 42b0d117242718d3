"""One set of samples through both sides: their outputs, a look inside, and the verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkind.checking.inputs.dataset import USUAL_SAMPLES
from tensorkind.checking.inputs.planning import Plan
from tensorkind.checking.inspection.inspect import Inspection, inspect
from tensorkind.checking.inspection.layers import layers_of, side_summary, tensor_range
from tensorkind.checking.judging.outputs import verdict_of
from tensorkind.checking.measuring.output_loss import Watched
from tensorkind.checking.measuring.sampling import Losses, results_of
from tensorkind.checking.outputs import OutputJudge, lost_output, misshapen_tensor
from tensorkind.checking.request import Request, Stages
from tensorkind.checking.results import Result
from tensorkind.checking.sides.protocol import Sample, Seen, Sides
from tensorkind.errors import InputError, ModelError
from tensorkind.models.graph import Role

MAX_INNER_TENSORS = 100_000
_KEPT_OUTPUT_BYTES = 1 << 23  # so many values show a cause as well as more would


@dataclass(frozen=True)
class Outcome:
    result: Result
    sides: Sides  # their graphs can be read after they are closed
    inspection: Inspection | None


def _why_closed(sides: Sides) -> str | None:
    uncut = None if any(side.cut for side in sides) else "Neither side can be run in parts."
    return sides[0].why_closed or sides[1].why_closed or uncut


def looks_inside(sides: Sides, request: Request) -> bool:
    return not (request.outputs_only or _why_closed(sides))


class Examination:
    """Making one is the last use of the untouched models."""

    def __init__(self, sides: Sides, request: Request, plan: Plan, watched: Sequence[Watched], losses: Losses) -> None:
        self._sides, self._request, self._plan, self._watched, self._losses = sides, request, plan, watched, losses
        self._samples = _worst_samples(plan, losses)
        self._untouched = _results_of(self._samples, plan, sides)

    def outcome(self, progress: Stages, earlier: Inspection | None = None) -> Outcome:
        """`earlier` is a look inside on other inputs, whose pairs are kept."""
        request, sides, plan, untouched = self._request, self._sides, self._plan, self._untouched
        inspection = self._inspect(progress, earlier) if looks_inside(sides, request) else None
        judge = OutputJudge(sides, plan.dataset, request.tolerance, inspection, untouched)
        outputs = list(judge.results(self._watched, self._losses.outputs))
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
        notes = [*plan.notes, *(note for side in sides for note in side.notes), *self._remarks(unpaired)]
        notes += [] if inspection or request.outputs_only else [f"{_why_closed(sides)} The outputs decide."]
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

    def _inspect(self, progress: Stages, earlier: Inspection | None) -> Inspection:
        sides, plan, samples = self._sides, self._plan, self._samples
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
                self._untouched,
                self._request.tolerance,
                is_invented=plan.dataset.is_invented,
                ranged=ranged,
                earlier=earlier,
                progress=progress,
            )
        except ModelError as error:
            # Passing on the outputs alone could hide a fault that the user expects to be looked for.
            raise ModelError(
                f"{error} That was with its inner tensors exposed; --outputs-only does without them."
            ) from None

    def _remarks(self, unpaired: Sequence[str]) -> Iterator[str]:
        graphs = [side.graph for side in self._sides]
        if unpaired:
            yield f"Only one side has these, so they were not compared: {', '.join(unpaired)}."
        if any(graph.has_fixed_draws for graph in graphs):
            yield "Both models draw random numbers, and were given the same ones."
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
        if self._plan.dataset.is_invented and not theirs <= ours:
            yield (
                "Calibration was not tested: only real inputs can show whether the quantised ranges suit the data. "
                "Supply a hundred or so with --input."
            )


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
    return results_for(samples[: _KEPT_OUTPUT_BYTES // max(size, 1) + 1], plan, sides)


def results_for(samples: Sequence[Sample], plan: Plan, sides: Sides) -> Seen:
    """Both untouched models' outputs, which the plan may hold already."""
    later = [sample for sample in samples if sample.index >= len(plan.first_results)]
    known = dict(enumerate(plan.first_results)) | dict(
        zip((s.index for s in later), results_of(sides, later), strict=True)
    )
    return [known[sample.index] for sample in samples]


def _left_over(plan: Plan, sides: Sides, inspection: Inspection | None) -> tuple[list[str], list[str]]:
    """The outputs that the candidate lost, and the other tensors that have no counterpart.

    A user's dump does not say which of its tensors are outputs. If it holds inner ones, the rest may be fused away.
    """
    is_dump = any(side.recorded and not side.recorded.is_labelled for side in sides)
    pairs = inspection.pairs if inspection and is_dump else ()  # else an inner tensor makes up for no lost output
    missing, extra = (
        [name for name in names if all(name != pair.names[side] for pair in pairs)]
        for side, names in enumerate((plan.missing, plan.extra))
    )
    fields = sides[0].graph.dispensable_outputs
    taken = {fields.get(pair.reference.name) for pair in plan.outputs}
    optional = {name for name, field in fields.items() if field not in taken}
    missing, extra = [n for n in missing if n not in optional], [*(n for n in missing if n in optional), *extra]
    dump, model = sides[0].recorded, sides[1].graph
    if (
        dump
        and not dump.is_labelled
        and (len(missing) < len(plan.missing) or any(n in model.producers for n in missing))
    ):
        return [], missing + extra
    return missing, extra
