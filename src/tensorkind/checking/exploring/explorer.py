"""What is searched, and in which order. The search reads outputs only; `verdicts` looks inside where they part."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensorkind.checking.examination import Outcome, looks_inside
from tensorkind.checking.exploring.branches import idle_branches
from tensorkind.checking.exploring.decoding import USUAL_STEPS, decode, feedback
from tensorkind.checking.exploring.probes import Probe, of_one_sample
from tensorkind.checking.exploring.search import Search
from tensorkind.checking.exploring.sizes import SizeSearch, fixed_axes
from tensorkind.checking.exploring.values import value_probes
from tensorkind.checking.exploring.verdicts import Referee, second_call
from tensorkind.checking.inputs.planning import Plan
from tensorkind.checking.judging.parting import Aim, is_plainly_off
from tensorkind.checking.judging.status import Verdict
from tensorkind.checking.measuring.output_loss import Watched
from tensorkind.checking.measuring.precision import lowest_precision
from tensorkind.checking.measuring.sampling import Losses
from tensorkind.checking.request import Request, Stages
from tensorkind.checking.results import Discovery
from tensorkind.checking.sides.protocol import Sides
from tensorkind.errors import InputError

# A user's batch runs whole up to so many values in its inputs and outputs. Three samples show a traced batch of two.
_BATCH_VALUES, _FEWEST_IN_A_BATCH, _MOST_IN_A_BATCH = 1 << 22, 3, 256
_MOST_NAMED = 3


class Explorer:
    def __init__(
        self, sides: Sides, request: Request, plan: Plan, watched: Sequence[Watched], losses: Losses, progress: Stages
    ) -> None:
        self._sides, self._request, self._plan, self._watched, self._progress = sides, request, plan, watched, progress
        ours, theirs = (side.graph.inlined() if side.cut and request.explore else side.graph for side in sides)
        self._graphs = ours, theirs
        self._usual = [loss.gap(pair) for loss, pair in zip(losses.outputs, plan.outputs, strict=True)]
        bits = map(lowest_precision, self._graphs)
        self._precision = min(*bits, *(end.grid.precision for pair in plan.outputs for end in pair.ends))
        self._search = Search(sides, plan, self._usual, progress)
        self._has_searched = False
        self._kept_state: list[Discovery] = []
        self._tried: list[str] = []
        self._notes: list[str] = []
        self._states = feedback(self._graphs[0], plan.dataset, plan.outputs, plan.first_results[0][0])
        if request.steps is not None:
            self._check_steps(request.steps)

    def _check_steps(self, steps: int) -> None:
        if steps < 0:
            raise InputError(f"{steps} steps cannot be run; expected 0 or more.")
        if steps and any(side.recorded for side in self._sides):
            raise InputError("--steps needs two models that run, and a recording does not.")
        if steps and not self._states:
            raise InputError(f"No output of {self._graphs[0].label} feeds one of its inputs, as --steps needs.")

    @property
    def is_bound_to_fail(self) -> bool:
        return any(is_plainly_off(gap, self._precision) for gap in self._usual)

    def search(self) -> None:
        request, plan, search = self._request, self._plan, self._search
        if self._has_searched or any(side.recorded for side in self._sides):
            return
        self._has_searched = True
        if batch := self._whole_batch():
            search.attempt(batch)
        sizes = SizeSearch(self._graphs, plan, request.feeding, search.attempt)
        if request.explore:
            sizes.run()
            for probe in value_probes(self._graphs, sizes.smallest(), self._precision):
                search.attempt(probe)
        steps = USUAL_STEPS * request.explore if request.steps is None else request.steps
        for start in sizes.starts() if steps and self._states else ():
            if decode(self._graphs[0], start, self._states, steps, search.attempt):
                break
        search.finish()
        self._tried += _in_words(search.taken)
        if request.explore and (found := second_call(self._sides, plan, search)) is not None:
            self._tried.append("a second call")
            self._kept_state = found
        if sizes.untried:
            self._notes.append(
                f"One model alone changes its ways at a size too large to try unasked: {sizes.untried[0]}."
            )
        if request.steps and (done := sum(probe.aim is Aim.STEP for probe in search.taken)) <= steps:
            self._notes.append(f"The reference took only {max(done - 1, 0)} of {steps} steps.")

    def concluded(self, outcome: Outcome) -> Outcome:
        """The outcome on the usual inputs, with what the search found. A difference takes its place."""
        self.search()
        search = self._search
        referee = Referee(self._sides, self._request, self._plan, self._watched, self._precision, self._progress)
        outcome = referee.judged(outcome, search.partings, self._kept_state)
        result = outcome.result
        notes = [*self._remarks(), *result.notes] if result.verdict is not Verdict.DIFFER else result.notes
        verdict = Verdict.AGREE if result.verdict is Verdict.IDENTICAL and not search.is_identical else result.verdict
        return replace(outcome, result=replace(result, verdict=verdict, tried=tuple(self._tried), notes=tuple(notes)))

    def _whole_batch(self) -> Probe | None:
        """The first samples of one file, if that is shaped as a batch that both sides take."""
        dataset = self._plan.dataset
        values = dataset.elements + sum(value.size for value in self._plan.first_results[0][0].values())
        count = min(dataset.count, max(_BATCH_VALUES // max(values, 1), _FEWEST_IN_A_BATCH), _MOST_IN_A_BATCH)
        if count < 2 or dataset.supplied_count < 2:
            return None
        samples, fed = [theirs | ours for ours, theirs in (s.feeds for s in dataset.samples(range(count)))], {}
        for feed in dataset.feeds:
            rows = [sample[feed.pair.reference.name] for sample in samples]
            first = (feed.specs.dims() or [(1, 1)])[0]
            if any(isinstance(dim, int) for dim in first) or rows[0].shape[0] != 1:
                if feed.supplier and len(feed.supplier) > 1:
                    return None
                rows = rows[:1]
            if len({row.shape for row in rows}) > 1:
                return None
            fed[feed.pair.reference.name] = np.concatenate(rows) if len(rows) > 1 else rows[0]
        words = f"{'the' if count == dataset.count else 'the first'} {count} samples as one batch"
        flags = ("--dim", f"batch={count}") if count == dataset.supplied_count else ()
        return Probe(Aim.BATCH, words, of_one_sample(dataset, fed, words), flags)

    def _remarks(self) -> Iterator[str]:
        if fixed := fixed_axes(self._plan.dataset):
            yield f"The candidate fixes {_listed(fixed)}, which the reference leaves free."
        yield from self._notes
        if self._has_searched and self._request.explore and looks_inside(self._sides, self._request):
            usual = self._plan.dataset
            fed = [replace(usual, count=min(usual.count, usual.usual_count)), *(p.dataset for p in self._search.taken)]
            ours, theirs = (list(idle_branches(side, fed)) for side in self._sides)
            named = {"either model": ours} if ours == theirs else {"the reference": ours, "the candidate": theirs}
            yield from (f"In {whose}, no input ran {_listed(idle)}." for whose, idle in named.items() if idle)


def _listed(items: Sequence[str]) -> str:
    shown = [*items[:_MOST_NAMED], *([f"{len(items) - _MOST_NAMED} more"] * (len(items) > _MOST_NAMED))]
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))


def _in_words(probes: Sequence[Probe]) -> Iterator[str]:
    counts = Counter(probe.aim for probe in probes)
    yield from (probe.words for probe in probes if probe.aim is Aim.BATCH)
    if shapes := counts[Aim.SHAPE]:
        yield f"{shapes} other shape{'s' * (shapes > 1)}"
    if values := len(probes) - shapes - counts[Aim.BATCH] - counts[Aim.STEP]:
        yield f"{values} kind{'s' * (values > 1)} of edge values"
    if (steps := counts[Aim.STEP] - 1) >= 0:
        yield f"a prefill and {steps} step{'s' * (steps != 1)}"
