"""A candidate that does not run, where that is its own fault and not the machine's."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from tensorkind.checking.examination import Outcome, looks_inside
from tensorkind.checking.inputs.dataset import Dataset
from tensorkind.checking.inputs.planning import CandidateRefusedError, make_plan
from tensorkind.checking.inspection.fusions import first_bad
from tensorkind.checking.inspection.layers import side_summary
from tensorkind.checking.judging.status import Status, Verdict
from tensorkind.checking.outputs import refused_output
from tensorkind.checking.request import Request
from tensorkind.checking.results import Layer, Result
from tensorkind.checking.sides.opening import Chosen, open_sides
from tensorkind.checking.sides.protocol import CANDIDATE, REFERENCE, Side, Sides, Values
from tensorkind.errors import Error, ModelError
from tensorkind.numerics.explain import Cause
from tensorkind.runtimes.registry import Choice


def weighed_refusal(
    sides: Sides, choices: Sequence[Chosen], signature: str | None, request: Request, refusal: CandidateRefusedError
) -> Outcome | None:
    """None if the cause may be a missing kernel, a wrong option or the like, which is an error."""
    if dataset := _run_unoptimised(sides, choices, signature, request):
        return refused(
            sides,
            request,
            dataset,
            f"it runs unoptimised, but not optimised: {refusal}",
            "optimising fails from here on",
        )
    dataset = refusal.dataset
    if dataset and any(feed.specs.candidate.static_shape is None for feed in dataset.feeds):
        return refused(
            sides, request, dataset, str(refusal), "it cannot run these sizes, which the model declares free"
        )
    return None


def _run_unoptimised(
    sides: Sides, choices: Sequence[Chosen], signature: str | None, request: Request
) -> Dataset | None:
    """What the same runtime's reference kernels run. Options are the user's own, and may be the trouble."""
    chosen = choices[CANDIDATE]
    if not isinstance(chosen, Choice) or chosen.kernels != chosen.runtime:
        return None
    sides[REFERENCE].unload()
    try:
        plain, _ = chosen.against_reference_kernels()
        if plain.runtime != chosen.runtime:
            return None
        with ExitStack() as stack:
            unoptimised = open_sides((choices[REFERENCE], plain), signature, request.timeout, stack)
            return make_plan(unoptimised, request.feeding, request.pairs).dataset
    except Error:
        return None


def refused(sides: Sides, request: Request, dataset: Dataset, why: str, blame: str) -> Outcome:
    """`why` is said of the outputs, and `blame` of the operator."""
    cause, fed = Cause("refused", why.rstrip(".")), dataset.sample(0).feeds[CANDIDATE]
    layers = _refusing_layer(sides[CANDIDATE], fed, replace(cause, text=blame)) if looks_inside(sides, request) else ()
    reference, candidate = (side_summary(side, None, ()) for side in sides)
    result = Result(
        Verdict.DIFFER,
        reference,
        candidate,
        samples=1,
        seed=dataset.seed,
        is_invented=dataset.is_invented,
        inputs=tuple(feed.summary() for feed in dataset.feeds),
        outputs=tuple(refused_output(name, cause) for name in sides[REFERENCE].graph.source.outputs),
        layers=layers,
        ranges=(),
        compared=0,
        notes=(),
    )
    return Outcome(result, sides, None)


def _refusing_layer(side: Side, fed: Values, cause: Cause) -> tuple[Layer, ...]:
    """The first operator that the side cannot run together with all before it; nothing if every part does run."""
    side.unload()
    try:
        side.open_up(fed)
    except ModelError:  # a side that is traced has no operators for what it cannot run
        return ()
    graph, cut = side.graph, side.cut

    def fails(name: str) -> bool:
        assert cut
        try:
            with cut([name], {}, {}) as run:
                run(fed)
        except ModelError:
            return True
        return False

    last = (
        next((name for name in graph.source.outputs if name in graph.producers and fails(name)), None) if cut else None
    )
    if last is None:
        return ()
    name = first_bad(graph, last, graph.inner_tensors, fails)
    operator, nothing = graph.producers[name], math.nan
    layer = Layer(
        op=operator.type,
        reference=name,
        candidate=name,
        status=Status.FAULT,
        max_abs_error=nothing,
        snr_db=nothing,
        explained_snr_db=nothing,
        accumulated_snr_db=nothing,
        node=operator.name,
        inner=None,
        operators=(operator.type,),
        reference_operators=(),
        reads=(),
        shape=(),
        step=None,
        clipped_share=0.0,
        module=operator.module,
        source=operator.source,
        causes=(cause,),
    )
    return (layer,)
