"""A candidate that runs as it is written, but not once its runtime has optimised it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from tensorkind.checking.examination import Outcome, looks_inside
from tensorkind.checking.inputs.planning import make_plan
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


def broken_by_optimiser(
    sides: Sides,
    choices: Sequence[Chosen],
    signature: str | None,
    request: Request,
    refusal: ModelError,
) -> Outcome | None:
    """None unless the same runtime's reference kernels run it. Options are the user's own, and may be the trouble."""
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
            plan = make_plan(unoptimised, request.feeding, request.pairs)
    except Error:
        return None
    cause = Cause("refused", f"it runs on {plain.kernels}, but not optimised. {refusal}".rstrip("."))
    fed = plan.dataset.sample(0).feeds[CANDIDATE]
    reference, candidate = (side_summary(side, None, ()) for side in sides)
    result = Result(
        Verdict.DIFFER,
        reference,
        candidate,
        samples=0,
        seed=plan.dataset.seed,
        is_invented=plan.dataset.is_invented,
        inputs=tuple(feed.summary() for feed in plan.dataset.feeds),
        outputs=tuple(refused_output(pair, cause) for pair in plan.outputs),
        layers=refusing_layer(sides[CANDIDATE], fed, replace(cause, text="optimising fails from here on"))
        if looks_inside(sides, request)
        else (),
        ranges=(),
        compared=0,
        notes=(),
    )
    return Outcome(result, sides, None)


def refusing_layer(side: Side, fed: Values, cause: Cause) -> tuple[Layer, ...]:
    """The first operator that the side cannot run together with all before it; nothing if every part does run."""
    side.unload()
    side.open_up(fed)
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
