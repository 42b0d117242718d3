"""From a checked pair to the operators to keep in float."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, count, pairwise
from pathlib import Path

import numpy as np

from tensorkind.checking.check import chosen_sides
from tensorkind.checking.examination import results_for
from tensorkind.checking.inputs.planning import Plan
from tensorkind.checking.inspection.inspect import Inspection
from tensorkind.checking.measuring.precision import lowest_precision
from tensorkind.checking.record import files_read
from tensorkind.checking.request import Request, Stages, unseen
from tensorkind.checking.results import Result
from tensorkind.checking.session import Session
from tensorkind.checking.sides.protocol import REFERENCE, Sample, Values
from tensorkind.errors import InputError
from tensorkind.files.outputs import refuse_overwrite
from tensorkind.repairing.describing import Describer, bad_ranges
from tensorkind.repairing.fidelity import Fidelity, Target
from tensorkind.repairing.forecast import Forecast, Kept
from tensorkind.repairing.harm import Harm, LossOf, harms_of, remedies
from tensorkind.repairing.mixture import Batch, Change, Mixture
from tensorkind.repairing.results import Repair
from tensorkind.repairing.search import Trial, cheapest
from tensorkind.repairing.strata import Stratum, halves_of, strata_of
from tensorkind.repairing.units import costs_of, units_of, usable_pairs, widened
from tensorkind.repairing.writing import Recipe, check_output, recipe_of

# An SNR settles to a fraction of a decibel in this many samples; a share of decisions needs more.
_SAMPLES, _DECISIONS = 32, 256
_BATCH_BYTES = 1 << 28
_ROOM = 10 ** (0.5 / 20)  # the search aims half a decibel above the target, so that other samples meet it too


def plan_repair(
    request: Request, progress: Stages = unseen, *, model: Path | None = None, page: Path | None = None
) -> tuple[Repair, Recipe | None]:
    """The recipe is None if nothing meets the target. `model` and `page` are outputs, to be refused before the work."""
    samples = request.feeding.samples or (None if request.feeding.data else _SAMPLES)
    request = replace(request, feeding=replace(request.feeding, samples=samples))
    checking, choices = chosen_sides(replace(request, explore=False))
    with Session(checking, choices, request.signature) as session:
        graphs = [side.graph for side in session.sides]
        for side in (side for side in session.sides if not side.cut):
            raise InputError(f"{side.graph.label} cannot be run in parts on {side.kernels}, as a repair needs.")
        if model:
            check_output(model, graphs, request)
        if page:
            refuse_overwrite(page, *files_read(graphs, request.feeding))
        outcome = session.check(progress, kept_samples=2 * _SAMPLES)
        for output in outcome.result.outputs:
            if output.candidate is None or not outcome.inspection:
                raise InputError(
                    f"{graphs[1].label} cannot be repaired at {output.reference}: {output.causes[0].text}."
                )
        assert outcome.inspection
        with closing(_Planner(session, outcome.inspection, request, progress)) as planner:
            return planner.planned(outcome.result)


class _Planner:
    def __init__(self, session: Session, inspection: Inspection, request: Request, progress: Stages) -> None:
        self._sides, self._inspection, self._request, self._progress = session.sides, inspection, request, progress
        plan = session.plan
        outputs = [pair for pair in plan.outputs if pair.reference.name in self._sides[0].graph.source.outputs]
        self._pairs = usable_pairs(inspection, [*(feed.pair for feed in plan.dataset.feeds), *outputs])
        self._units = units_of(inspection, self._pairs)
        self._costs = costs_of(self._units)
        self._mixture = Mixture(self._sides, inspection.structures, self._pairs, outputs, self._units)
        bits = min(lowest_precision(side.graph) for side in self._sides)
        watched = [each for each in session.watched if each.pair in outputs]
        self._target = Target.of(watched, request.tolerance, bits, is_invented=plan.dataset.is_invented)
        samples = self._samples(plan)
        self._untouched = dict(zip((s.index for s in samples), results_for(samples, plan, self._sides), strict=True))
        for side in self._sides:
            side.unload()
        errors = [self._target.error_energy(*self._untouched[sample.index]) for sample in samples]
        self._searched, self._held_out = (Batch([samples[place] for place in half]) for half in halves_of(errors))

    def close(self) -> None:
        self._mixture.close()

    def _samples(self, plan: Plan) -> list[Sample]:
        """From all through the data, which may be sorted by class."""
        dataset = plan.dataset
        if dataset.count < 2:
            raise InputError(
                "A repair needs two samples at least, one to search on and one to test on; better a hundred."
            )
        most = min(
            _DECISIONS if self._target.is_counted else _SAMPLES,
            max(_BATCH_BYTES // max(self._mixture.peak_bytes, 1), 1),
        )
        indices = np.linspace(0, dataset.count - 1, min(dataset.count, 2 * most)).astype(int)
        samples = [dataset.sample(int(index)) for index in indices]
        example = self._inspection.structures[REFERENCE].example
        self._mixture.has_one_shape = all(
            v.shape == example[n].shape for s in samples for n, v in s.feeds[REFERENCE].items()
        )
        return samples

    def _fidelity(self, kept: Kept, batch: Batch, room: float = 1.0, change: Change | None = None) -> Fidelity:
        return self._target.measure(*self._results(kept, batch, change), room)

    def _results(
        self, kept: Kept, batch: Batch, change: Change | None = None
    ) -> tuple[Sequence[Sample], list[Values], list[Values]]:
        expected, at_first = ([self._untouched[s.index][side] for s in batch.samples] for side in (0, 1))
        is_mixed = kept or self._mixture.widened
        return batch.samples, expected, self._mixture.outputs(kept, batch, change) if is_mixed else at_first

    def _widen_outputs(self) -> None:
        """Those whose own type or scale loses too much, whatever comes before it."""
        target, readers = self._target, self._inspection.structures[1].graph.consumers
        is_narrow = [not each.pair.is_plain and each.pair.candidate.name not in readers for each in target.watched]
        if any(is_narrow):
            met = self._fidelity(frozenset(range(len(self._units))), self._searched, _ROOM).met
            narrow = {
                w.pair.names for w, *facts in zip(target.watched, is_narrow, met, strict=True) if facts == [True, False]
            }
            watched = [replace(w, pair=widened(w.pair)) if w.pair.names in narrow else w for w in target.watched]
            self._target, self._mixture.widened = replace(target, watched=watched), narrow

    def _weigh_lost_inputs(self) -> None:
        """A mix keeps the candidate's inputs, so one that lies below a step stays lost, and `check` fails for that."""
        if any(use.group is None and not use.pair.is_plain for use in self._inspection.ruined):
            errors = self._fidelity(frozenset(range(len(self._units))), self._searched).errors
            background = replace(self._target.background, loss_db=min(error.survival.whole_db for error in errors))
            self._target = replace(self._target, background=background)

    def _strata(self, kept: Kept, batch: Batch) -> tuple[Stratum, Stratum]:
        """Those samples that this mix serves worst, and a few that stand for the others."""
        _, expected, actual = self._results(kept, batch)
        work = len(self._units) * sum(unit.arithmetic for unit in self._units)
        return strata_of(batch.samples, list(map(self._target.error_energy, expected, actual, strict=True)), work)

    def _estimator(self, *strata: Stratum) -> LossOf:
        few = Batch([sample for stratum in strata for sample in stratum.samples])
        ends = list(accumulate((len(stratum.samples) for stratum in strata), initial=0))
        parts = [(s.share, slice(*span)) for s, span in zip(strata, pairwise(ends), strict=True) if s.samples]

        def loss_of(kept: Kept, change: Change | None) -> float:
            samples, expected, actual = self._results(kept, few, change)
            return sum(share * self._target.measure(samples[at], expected[at], actual[at]).loss for share, at in parts)

        return loss_of

    def _ranked(self, kept: Kept, *strata: Stratum) -> list[Harm]:
        structures = self._inspection.structures
        return harms_of(
            self._units, structures, self._estimator(*strata), self._progress("Ranking by harm"), beside=kept
        )

    def planned(self, check: Result) -> tuple[Repair, Recipe | None]:
        units, structures = self._units, self._inspection.structures
        if not check.ok:
            self._widen_outputs()
            self._weigh_lost_inputs()
        wide, strata = self._mixture.widened, self._strata(frozenset(), self._searched)
        harms = self._ranked(frozenset(), *strata)
        required = frozenset(
            p for p, u in enumerate(units) if u.is_faulty or any(g.pair.names in wide for g in u.groups)
        )
        optional = [place for place, unit in enumerate(units) if not unit.is_same and place not in required]
        known, searched, tested, notes = list(remedies(units, harms)), self._searched, self._held_out, []
        forecast = Forecast(known, self._costs, required, optional)
        kept = frozenset[int]() if check.ok else self._search(forecast, searched, strata)
        measured = cache(self._fidelity)
        if not check.ok and kept is not None and not measured(kept, tested).is_met:
            tail, _ = self._strata(kept, tested)
            known += remedies(units, self._ranked(kept, tail)) if tail.samples else ()
            searched = tested = Batch([*searched.samples, *tested.samples])
            forecast = Forecast(known, self._costs, required, optional)
            kept = self._search(forecast, searched, (*strata, tail))
            notes.append("The first set missed the target on the held-out samples, so the search took those in too.")
        ranked = forecast.ranked
        # What does no harm is the reference's already.
        is_whole = kept is None or len(kept) == len(units) > 0 or forecast.loss(required) > forecast.loss(kept) == 0
        chosen = required.union(ranked) if kept is None else kept
        rows = self._rows(chosen, required, ranked)
        advance = self._progress("Testing on other samples")
        describer, trade_offs = Describer(units, structures), []
        for row in rows:
            trade_offs.append(describer.trade_off(row, measured(row, tested), is_chosen=row == chosen and not is_whole))
            advance(len(trade_offs), len(rows))
        kept = frozenset() if is_whole else chosen
        described = tuple(describer.harms(harms, kept))
        for pair in (pair for pair in self._pairs if pair.names in wide and not is_whole):
            types = f"from {pair.candidate.encoding} to {pair.reference.encoding}"
            notes.append(f"The output {pair.candidate.name} changes {types}, since the first cannot meet the target.")
        if check.is_invented:
            notes.append(
                "The inputs were generated, and say little about which operators matter. Supply real ones with --input."
            )
        repair = Repair(
            ok=not is_whole,
            target=str(self._request.tolerance) or "the limits of check",
            keep_float=list(dict.fromkeys(name for each in described if each.is_kept for name in each.names)),
            harms=described,
            trade_offs=tuple(trade_offs),
            recalibrate=bad_ranges(check, [units[place] for place in chosen]),
            search_samples=len(searched.samples),
            held_out_samples=0 if tested is searched else len(tested.samples),
            check=check,
            notes=tuple(notes),
        )
        pairs = [widened(pair) if pair.names in wide else pair for pair in self._pairs]
        in_float = {group.pair.names for place in kept for group in units[place].groups}
        return repair, None if is_whole else recipe_of(self._request, self._sides, structures, pairs, in_float)

    def _search(self, forecast: Forecast, batch: Batch, strata: Sequence[Stratum]) -> Kept | None:
        advance, tries, loss_of = self._progress("Searching"), count(1), self._estimator(*strata)
        results = self._results(forecast.required, batch)
        allowed = self._target.allowed_loss(*results)

        @cache
        def tried(room: float, kept: Kept) -> Trial:
            advance(done := next(tries), done + 1)
            found = self._target.measure(*(results if kept == forecast.required else self._results(kept, batch)), room)
            return Trial(found.is_met, found.loss / allowed if allowed else math.nan)

        sets = (
            cheapest(forecast, partial(tried, room), cache(lambda kept: loss_of(kept, None))) for room in (_ROOM, 1)
        )
        kept = next((kept for kept in sets if kept is not None), None)
        batch.known.clear()
        return kept

    def _rows(self, chosen: Kept, required: Kept, ranked: Sequence[int]) -> list[Kept]:
        """The candidate, the chosen set, and one with about half and one with about twice its cost."""
        cost = sum(self._costs[place] for place in chosen)

        def within(base: Kept, among: Sequence[int], budget: float) -> Kept:
            totals = np.cumsum([self._costs[place] for place in among])
            return base.union(among[: int(np.searchsorted(totals, budget)) + 1])

        fewer = within(required, [place for place in ranked if place in chosen][:-1], cost / 2)
        more = within(chosen, [place for place in ranked if place not in chosen], cost)
        return list(dict.fromkeys([frozenset(), fewer, chosen, more]))
