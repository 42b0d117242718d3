"""Two sides, held open for as many runs as a check needs."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from tensorkind.checking.examination import Examination, Outcome, looks_inside
from tensorkind.checking.exploring.explorer import Explorer
from tensorkind.checking.inputs.labels import with_labels
from tensorkind.checking.inputs.planning import CandidateRefusedError, Plan, make_plan
from tensorkind.checking.judging.status import Verdict
from tensorkind.checking.measuring.choices import Form, choice_of
from tensorkind.checking.measuring.output_loss import Watched
from tensorkind.checking.measuring.precision import with_bodies
from tensorkind.checking.measuring.ranges import holds_scores
from tensorkind.checking.measuring.sampling import OpenSides, measure_outputs, results_of
from tensorkind.checking.refusals import weighed_refusal
from tensorkind.checking.request import Request, Stages
from tensorkind.checking.sides.opening import Chosen, open_sides
from tensorkind.checking.sides.protocol import Side, Sides, both, take_turns
from tensorkind.errors import InputError, ModelError, WorkerDiedError
from tensorkind.jobs import CORES
from tensorkind.models.graph import Role
from tensorkind.numerics.compare import compare

_OUTPUTS_ONLY_SAMPLES = 16  # the outputs alone decide, and quantisation noise varies much from one sample to the next


class ReferenceRefusedError(ModelError):
    pass


class Session:
    plan: Plan  # these two are those of the last check
    watched: Sequence[Watched]

    def __init__(self, request: Request, choices: Sequence[Chosen], signature: str | None) -> None:
        self._request, self._choices, self._signature = request, choices, signature
        self._reopen = partial(_with_same_draws, partial(open_sides, choices, signature, request.timeout))
        with ExitStack() as stack:
            self.sides = self._reopen(stack)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def check(self, progress: Stages, *, kept_samples: int = 0) -> Outcome:
        """With no more than `kept_samples`, the plan keeps both sides' outputs for all of them."""
        request, sides = self._request, self.sides
        try:
            plan = self._plan()
        except CandidateRefusedError as refusal:
            if outcome := weighed_refusal(sides, self._choices, self._signature, request, refusal):
                return outcome
            raise
        if plan.dataset.count <= kept_samples:
            later = plan.dataset.samples(range(len(plan.first_results), plan.dataset.count))
            plan = replace(plan, first_results=[*plan.first_results, *results_of(sides, later)])
        self.plan, self.watched = plan, (watched := self._watched(plan))
        jobs, advance = request.jobs or (1 if take_turns(sides) else max(1, CORES // 2)), progress("Comparing outputs")
        losses = measure_outputs(
            sides, self._reopen, plan, watched, request.tolerance, jobs=jobs, cluster=request.cluster, progress=advance
        )
        examination = Examination(sides, request, plan, watched, losses)
        explorer = Explorer(sides, request, plan, watched, losses, progress)
        # Searching now saves loading the models again, but is wasted on a pair that is bound to fail.
        if not explorer.is_bound_to_fail:
            explorer.search()
        outcome = examination.outcome(progress)
        return outcome if outcome.result.verdict is Verdict.DIFFER else explorer.concluded(outcome)

    def _plan(self) -> Plan:
        request, sides = self._request, self.sides
        load_reference, load_candidate = (partial(_load, side) for side in sides)
        both(_load_kernels, load_reference if take_turns(sides) else partial(both, load_reference, load_candidate))
        plan, feeding = make_plan(sides, request.feeding, request.pairs), request.feeding
        if looks_inside(sides, request) or feeding.samples or feeding.data or not plan.dataset.is_generated:
            return plan
        return replace(plan, dataset=replace(plan.dataset, count=max(plan.dataset.count, _OUTPUTS_ONLY_SAMPLES)))

    def _watched(self, plan: Plan) -> list[Watched]:
        request, graphs, (ours, _) = self._request, [side.graph for side in self.sides], plan.first_results[0]
        examples = [pair.lay_out(pair.reference.encoding.real(ours[pair.reference.name])) for pair in plan.outputs]
        is_asked = request.labels is not None or request.tolerance.limits_choices

        def found(is_asked: bool) -> list[Watched]:
            return [
                Watched(
                    pair,
                    choice_of(pair, graphs, example, is_asked=is_asked),
                    holds_scores=any(map(holds_scores, graphs, pair.names, strict=True)),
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


def _load_kernels() -> None:
    """The first comparison imports Numba, which is best done while the workers start."""
    compare(np.zeros(1, np.float32), np.ones(1, np.float32))


def _load(side: Side) -> None:
    try:
        side.load()
    except WorkerDiedError:
        raise
    except ModelError as error:
        raise (CandidateRefusedError if side.position else ReferenceRefusedError)(*error.args) from None


def _with_same_draws(open_sides: OpenSides, stack: ExitStack) -> Sides:
    """Random numbers on one side alone are a fault, so they are fixed only if the other side draws too, or may."""
    sides = open_sides(stack)
    draws = [any(op.role is Role.RANDOM for _, op in with_bodies(s.graph, s.graph.operators)) for s in sides]
    may_draw = (drawn or not side.graph.operators for drawn, side in zip(draws, sides, strict=True))
    if any(draws) and all(may_draw) and len({side.fix_draws() for side in sides}) > 1:
        return open_sides(stack)
    return sides
