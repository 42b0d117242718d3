"""From a checked pair to the operators to keep in float."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np

from tensorkind.checking.check import chosen_sides
from tensorkind.checking.examination import results_for
from tensorkind.checking.inputs.planning import Plan
from tensorkind.checking.inspection.inspect import Inspection
from tensorkind.checking.measuring.precision import lineages
from tensorkind.checking.record import files_read
from tensorkind.checking.request import Request, Stages, unseen
from tensorkind.checking.results import Result, TensorRange
from tensorkind.checking.session import Session
from tensorkind.checking.sides.protocol import REFERENCE, Sample, Values
from tensorkind.errors import InputError
from tensorkind.files.outputs import refuse_overwrite
from tensorkind.repairing.fidelity import Fidelity, Target
from tensorkind.repairing.forecast import Forecast, Kept, Remedies
from tensorkind.repairing.harm import Harm, LossOf, harms_of, remedies
from tensorkind.repairing.mixture import Batch, Change, Mixture
from tensorkind.repairing.results import OperatorHarm, Repair, TradeOff
from tensorkind.repairing.search import Trial, cheapest
from tensorkind.repairing.units import Unit, costs_of, units_of, usable_pairs, widened
from tensorkind.repairing.writing import Recipe, check_output, recipe_of

# An SNR settles to a fraction of a decibel in this many samples; a share of decisions needs more.
_SAMPLES, _DECISIONS = 32, 256
# Harm is measured on so many of the worst samples, where clipping shows, and as many of the others: on more while that
# takes under a second, which is about so many multiplications.
_FEWEST_IN_A_STRATUM, _MOST_IN_A_STRATUM, _HARM_ARITHMETIC = 3, 8, 1 << 34
_OTHER_HARM = 2.0  # two halves of the samples lose more alike than by this factor, if the same units harm them
_BATCH_BYTES = 1 << 28
_ROOM = 10 ** (0.5 / 20)  # the search aims half a decibel above the target, so that other samples meet it too
_WASTED_RANGE = 16  # a range this many times the real one leaves half of 8 bits unused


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
        bits = min(found.precision for side in self._sides for found in lineages(side.graph).values())
        watched = [each for each in session.watched if each.pair in outputs]
        self._target = Target.of(watched, request.tolerance, bits, is_invented=plan.dataset.is_invented)
        samples = self._samples(plan)
        self._untouched = dict(zip((s.index for s in samples), results_for(samples, plan, self._sides), strict=True))
        for side in self._sides:
            side.unload()
        # Errors have a long tail, so each half gets one of the two worst samples, one of the next two, and so on.
        samples.sort(key=lambda sample: -self._target.error_energy(*self._untouched[sample.index]))
        twos = [sorted(samples[at : at + 2], key=lambda sample: sample.index) for at in range(0, len(samples), 2)]
        self._searched, self._held_out = (Batch([two[half] for two in twos if two[half:]]) for half in (0, 1))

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

    def _estimator(self, batch: Batch) -> LossOf:
        """A batch's loss, from a few samples that stand for all."""
        affordable = _HARM_ARITHMETIC // max(len(self._units) * sum(unit.arithmetic for unit in self._units), 1)
        size = min(max(affordable, _FEWEST_IN_A_STRATUM), _MOST_IN_A_STRATUM)
        worst, others = batch.samples[:size], batch.samples[size:]
        middles = [others[part[len(part) // 2]] for part in np.array_split(range(len(others)), size) if len(part)]
        few = Batch([*worst, *middles])
        strata = [(slice(size), len(worst)), (slice(size, None), len(others))][: 1 + bool(others)]

        def loss_of(kept: Kept, change: Change | None) -> float:
            samples, expected, actual = self._results(kept, few, change)
            losses = (n * self._target.measure(samples[part], expected[part], actual[part]).loss for part, n in strata)
            return sum(losses) / len(batch.samples)

        return loss_of

    def planned(self, check: Result) -> tuple[Repair, Recipe | None]:
        units, structures = self._units, self._inspection.structures
        if not check.ok:
            self._widen_outputs()
        wide, estimate = self._mixture.widened, self._estimator(self._searched)
        harms = harms_of(units, structures, estimate, self._progress("Ranking by harm"))
        required = frozenset(
            p for p, u in enumerate(units) if u.is_faulty or any(g.pair.names in wide for g in u.groups)
        )
        optional = [place for place, unit in enumerate(units) if not unit.is_same and place not in required]
        forecast = Forecast(known := list(remedies(units, harms)), self._costs, required, optional)
        held_out, notes = cache(lambda kept: self._fidelity(kept, self._held_out)), []
        kept = frozenset[int]() if check.ok else self._search(forecast, self._searched, estimate, _ROOM)
        if kept is None:
            kept = self._search(forecast, self._searched, estimate, 1.0)
        if not check.ok and kept is not None and not held_out(kept).is_met:
            is_other_harm = held_out(kept).loss > _OTHER_HARM * estimate(kept, None)
            kept = self._extended(kept, known, optional, is_other_harm=is_other_harm)
            notes.append(
                "The first set missed the target on the held-out samples, so those had a say in what was added to it."
            )
        ranked = forecast.ranked
        # What is the same on both sides is the reference's already.
        is_whole = kept is None or (bool(ranked) and kept.issuperset(ranked)) or len(kept) == len(units) > 0
        chosen = required.union(ranked) if kept is None else kept
        rows = self._rows(chosen, required, ranked)
        advance = self._progress("Testing on other samples")
        trade_offs = []
        for row in rows:
            trade_offs.append(self._trade_off(row, held_out(row), is_chosen=row == chosen and not is_whole))
            advance(len(trade_offs), len(rows))
        kept = frozenset() if is_whole else chosen
        described = tuple(self._harms(harms, kept))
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
            recalibrate=_bad_ranges(check, [units[place] for place in chosen]),
            search_samples=len(self._searched.samples),
            held_out_samples=len(self._held_out.samples),
            check=check,
            notes=tuple(notes),
        )
        pairs = [widened(pair) if pair.names in wide else pair for pair in self._pairs]
        in_float = {group.pair.names for place in kept for group in units[place].groups}
        return repair, None if is_whole else recipe_of(self._request, self._sides, structures, pairs, in_float)

    def _search(self, forecast: Forecast, batch: Batch, estimate: LossOf, room: float) -> Kept | None:
        advance, tries = self._progress("Searching"), count(1)
        results = self._results(forecast.required, batch)
        allowed = self._target.allowed_loss(*results)

        def trial_of(found: Fidelity) -> Trial:
            return Trial(found.is_met, found.loss / allowed if allowed else math.nan)

        @cache
        def tried(kept: Kept) -> Trial:
            advance(done := next(tries), done + 1)
            trial = trial_of(self._fidelity(kept, batch, room))
            if trial.is_enough and batch is not self._searched:  # keeping more may also lose more
                return replace(trial, is_enough=self._fidelity(kept, self._searched).is_met)
            return trial

        start = trial_of(self._target.measure(*results, room))
        kept = cheapest(forecast, start, tried, cache(lambda kept: estimate(kept, None)))
        batch.known.clear()
        return kept

    def _extended(self, kept: Kept, known: Remedies, optional: Sequence[int], *, is_other_harm: bool) -> Kept | None:
        """With what the held-out samples need. They may be harmed by other units than the searched ones were."""
        units, estimate = self._units, self._estimator(self._held_out)
        if is_other_harm:
            theirs = harms_of(units, self._inspection.structures, estimate, self._progress("Ranking by harm"))
            known = [*known, *remedies(units, theirs)]
        return self._search(Forecast(known, self._costs, kept, optional), self._held_out, estimate, 1.0)

    def _rows(self, chosen: Kept, required: Kept, ranked: Sequence[int]) -> list[Kept]:
        """The candidate, the chosen set, and one with about half and one with about twice its cost."""
        cost = sum(self._costs[place] for place in chosen)

        def within(base: Kept, among: Sequence[int], budget: float) -> Kept:
            totals = np.cumsum([self._costs[place] for place in among])
            return base.union(among[: int(np.searchsorted(totals, budget)) + 1])

        fewer = within(required, [place for place in ranked if place in chosen][:-1], cost / 2)
        more = within(chosen, [place for place in ranked if place not in chosen], cost)
        return list(dict.fromkeys([frozenset(), fewer, chosen, more]))

    def _trade_off(self, kept: Kept, fidelity: Fidelity, *, is_chosen: bool) -> TradeOff:
        units, errors = [self._units[place] for place in kept], fidelity.errors
        is_broken = any(error.nonfinite or error.shape_conflict for error in errors)
        return TradeOff(
            operators=len({name for unit in units for name in self._names(unit)}),
            size_bytes=self._sides[1].graph.total_weight_bytes + sum(unit.added_bytes for unit in units),
            arithmetic_share=round(sum(map(self._arithmetic_share, units)), 12),
            snr_db=-np.inf if is_broken else min(error.snr_db for error in errors),
            variation_snr_db=-np.inf if is_broken else min(error.survival.db for error in errors),
            top1_agreement=min((e.survival.top1 for e in errors if e.survival.top1 is not None), default=None),
            kl=max((e.survival.kl for e in errors if e.survival.kl is not None), default=None),
            meets_target=fidelity.is_met and all(place in kept for place, u in enumerate(self._units) if u.is_faulty),
            is_chosen=is_chosen,
        )

    def _arithmetic_share(self, unit: Unit) -> float:
        return unit.arithmetic / (sum(each.arithmetic for each in self._units) or 1)

    def _names(self, unit: Unit) -> tuple[str, ...]:
        """Without a clamp that the candidate has fused away, which a quantiser then leaves as it finds it."""
        ours, theirs = unit.group.spans
        is_fused = (
            len(ours.working) > 1
            and ours.working[-1].bounds
            and not any(op.bounds for op in theirs.operators if not op.activation)
        )
        operators = [op for op in ours.operators if not (is_fused and op is ours.working[-1] and not op.activation)]
        graph = self._inspection.structures[REFERENCE].graph
        return tuple(dict.fromkeys(graph.quantizer_name(operator, theirs.operators) for operator in operators))

    def _harms(self, harms: Sequence[Harm], kept: Kept) -> Iterator[OperatorHarm]:
        total = sum(harm.total for harm in harms) or 1
        for place, (unit, harm) in enumerate(zip(self._units, harms, strict=True)):
            mains = [span.main for span in unit.group.spans if span.operators]
            yield OperatorHarm(
                mains[0].type,
                *unit.group.pair.names,
                module=next((main.module for main in mains if main.module), None),
                names=self._names(unit),
                share=harm.total / total,
                weights_share=harm.weights / total,
                added_bytes=unit.added_bytes,
                arithmetic_share=self._arithmetic_share(unit),
                is_faulty=unit.is_faulty,
                is_kept=place in kept,
            )


def _bad_ranges(check: Result, kept: Sequence[Unit]) -> tuple[TensorRange, ...]:
    """Of the tensors that the kept units read and write, those whose range is wrong rather than too wide to help."""
    names = {pair.candidate.name for unit in kept for group in unit.groups for pair in (group.pair, *group.reads)}

    def is_wrong(found: TensorRange) -> bool:
        is_wasted = found.quantized[1] - found.quantized[0] > _WASTED_RANGE * (found.real[1] - found.real[0])
        return found.is_lost or found.is_clipped or is_wasted

    return () if check.is_invented else tuple(r for r in check.worst_ranges if r.candidate in names and is_wrong(r))
