"""Looks inside where the search found outputs that part, and weighs what shows there."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorkind.checking.examination import Examination, Outcome
from tensorkind.checking.exploring.probes import Probe
from tensorkind.checking.exploring.search import Parting, Search, gap_of
from tensorkind.checking.inputs.planning import Plan
from tensorkind.checking.inspection.inspect import Inspection
from tensorkind.checking.judging import thresholds as limit
from tensorkind.checking.judging.parting import Aim, has_worsened, is_gone, is_ill_conditioned
from tensorkind.checking.judging.status import Status, Verdict
from tensorkind.checking.measuring.figures import Gap
from tensorkind.checking.measuring.output_loss import Watched
from tensorkind.checking.measuring.precision import FULL_PRECISION
from tensorkind.checking.measuring.sampling import Losses, results_of
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.pairing.refitting import refitted
from tensorkind.checking.refusals import refused
from tensorkind.checking.request import Request, Stages
from tensorkind.checking.results import Discovery, Layer, Result
from tensorkind.checking.sides.protocol import CANDIDATE, REFERENCE, Sample, Sides, take_turns
from tensorkind.errors import ModelError


class Referee:
    def __init__(
        self, sides: Sides, request: Request, plan: Plan, watched: Sequence[Watched], precision: float, progress: Stages
    ) -> None:
        self._sides, self._request, self._plan, self._watched = sides, request, plan, watched
        self._precision, self._progress = precision, progress

    def judged(self, usual: Outcome, partings: Sequence[Parting], known: Sequence[Discovery]) -> Outcome:
        """Ends at the first difference that counts. Of those that are only close, one of each kind is enough."""
        discoveries, named = list(known), list[Layer]()
        for parting in sorted(partings, key=lambda each: each.probe.aim.is_excused):
            if (
                any(each.kind == parting.probe.aim and each.verdict is Verdict.CLOSE for each in discoveries)
                and parting.probe.aim.is_excused
            ):
                continue
            discovery, outcome, layers = self._weighed(parting, usual)
            if discovery and discovery.verdict is Verdict.DIFFER:
                return replace(
                    outcome, result=replace(outcome.result, verdict=Verdict.DIFFER, discoveries=(discovery,))
                )
            if discovery and all(each.kind != discovery.kind for each in discoveries):
                discoveries.append(discovery)
                named += layers
        return replace(usual, result=_with_discoveries(usual.result, discoveries, named))

    def _weighed(self, parting: Parting, usual: Outcome) -> tuple[Discovery | None, Outcome, Sequence[Layer]]:
        probe, aim = parting.probe, parting.probe.aim
        verdict = Verdict.CLOSE if aim.is_excused else Verdict.DIFFER
        if parting.refusal:
            text = f"the candidate does not run: {parting.refusal}".rstrip(".")
            if not aim.is_excused:
                usual = refused(
                    self._sides, self._request, probe.dataset, parting.refusal, "it cannot run these inputs"
                )
            return _discovery(probe, verdict, text), usual, ()
        is_broken = any(gap.shape_conflict or gap.nonfinite for _, gap in parting.gaps)
        if aim is Aim.EMPTY and not any(gap.shape_conflict for _, gap in parting.gaps):
            is_told = is_broken or self._precision >= FULL_PRECISION  # a narrow type holds a mask as it can
            return _discovery(probe, Verdict.CLOSE, _in_words(parting.gaps)) if is_told else None, usual, ()
        outcome = self._examined(probe, usual.inspection)
        result = outcome.result
        earlier = {layer.candidate: layer for layer in usual.result.layers if layer.status.is_named}
        new = [
            layer for layer in result.layers if layer.status.is_named and _is_new(layer, earlier.get(layer.candidate))
        ]
        if faults := [layer for layer in new if layer.status is Status.FAULT]:
            return _discovery(probe, verdict, _blame(faults[0])), outcome, faults[:1]
        if ties := [layer for layer in new if any(cause.kind == "tie-order" for cause in layer.causes)]:
            return replace(_discovery(probe, Verdict.CLOSE, _blame(ties[0])), kind=Aim.TIES), outcome, ties[:1]
        failed = {output.reference for output in result.outputs if output.verdict is Verdict.DIFFER}
        if not result.layers and not aim.is_excused:  # no look inside can clear a loss, so only a total one counts
            failed |= {output.reference for output in result.outputs if not output.ok} & {
                pair.reference.name for pair, gap in parting.gaps if is_gone(gap) and aim is not Aim.VALUES
            }
        gaps = [(pair, gap) for pair, gap in parting.gaps if pair.reference.name in failed]
        if sure := self._well_conditioned(probe, gaps):
            return _discovery(probe, verdict, _in_words(sure)), outcome, ()
        if gaps and not result.layers:
            text = f"{_in_words(gaps)}, but rounding moves it as far there; only a look inside could tell which it is"
            return _discovery(probe, Verdict.CLOSE, text), outcome, ()
        return None, outcome, ()

    def _examined(self, probe: Probe, earlier: Inspection | None) -> Outcome:
        results = results_of(self._sides, probe.dataset.samples(range(probe.dataset.count)))
        ours, theirs = results[0]
        outputs = tuple(
            refitted(pair, ours[pair.names[0]].shape, theirs[pair.names[1]].shape) for pair in self._plan.outputs
        )
        plan = replace(self._plan, dataset=probe.dataset, outputs=outputs, first_results=results, notes=())
        watched = [
            replace(
                each, pair=pair, labels=None, choice=each.choice if ours[pair.names[0]].ndim == usual.ndim else None
            )
            for each, pair in zip(self._watched, outputs, strict=True)
            for usual in [self._plan.first_results[0][0][pair.names[0]]]
        ]
        losses = Losses.of(watched, results, 0, self._request.tolerance)
        try:
            return Examination(self._sides, self._request, plan, watched, losses).outcome(self._progress, earlier)
        except ModelError:  # a kernel may refuse what another left it on such inputs; the outputs still part
            request = replace(self._request, outputs_only=True)
            return Examination(self._sides, request, plan, watched, losses).outcome(self._progress)

    def _well_conditioned(self, probe: Probe, gaps: Sequence[tuple[Pair, Gap]]) -> list[tuple[Pair, Gap]]:
        """Without those that rounding explains. A normalisation of equal values, for one, makes much of it."""
        if not gaps:
            return []
        samples, reference = probe.dataset.samples(range(probe.dataset.count)), self._sides[REFERENCE]
        if take_turns(self._sides):
            self._sides[CANDIDATE].unload()
        try:
            moved = reference.outputs([self._nudged(sample) for sample in samples])
        except ModelError:
            return list(gaps)
        results = list(zip(reference.outputs(samples), moved, strict=True))
        return [
            (pair, gap)
            for pair, gap in gaps
            if not is_ill_conditioned(gap, gap_of(Pair(pair.reference, pair.reference), results))
        ]

    def _nudged(self, sample: Sample) -> Sample:
        """Zeros move too, as far as values of about 1 would."""
        random, fed = np.random.default_rng(0), dict(sample.feeds[REFERENCE])
        share = limit.WIDE_FLOAT_ULPS * 2.0 ** (1 - min(max(self._precision, 11), FULL_PRECISION))
        for name, values in fed.items():
            if values.dtype.kind == "f":
                reach = np.where(values == 0, 1, values) * share * random.standard_normal(values.shape)
                with np.errstate(invalid="ignore", over="ignore"):
                    fed[name] = np.where(np.isfinite(values), values + reach, values).astype(values.dtype)
        return replace(sample, feeds=(fed, sample.feeds[CANDIDATE]))


def second_call(sides: Sides, plan: Plan, search: Search) -> list[Discovery] | None:
    """What two calls without a reset show; None if neither side could keep anything."""
    dataset = plan.dataset
    samples = [dataset.sample(0), dataset.sample(1 % dataset.count)]
    in_a_row = [side.in_a_row(samples) for side in sides]
    if not any(in_a_row):
        return None
    fresh = results_of(sides, samples[1:])[0]
    ours, theirs = (calls[1] if calls else alone for calls, alone in zip(in_a_row, fresh, strict=True))
    if not (gaps := search.parted([(ours, theirs)])):
        return []
    keeps = [
        any(gap_of(Pair(pair.ends[side], pair.ends[side]), [(fresh[side], later)]).unequal for pair in plan.outputs)
        for side, later in enumerate((ours, theirs))
    ]
    if not any(keeps):
        return []
    if all(keeps):
        is_wrong = any(is_gone(gap) or (not pair.coarser.step and gap.snr_db < limit.NOISY_DB) for pair, gap in gaps)
        text, verdict = "both sides keep state, but not alike", Verdict.DIFFER if is_wrong else Verdict.CLOSE
    else:
        text, verdict = f"only the {'reference' if keeps[0] else 'candidate'} keeps state between calls", Verdict.CLOSE
    return [Discovery(Aim.STATE, verdict, "a second call", f"{text}: {_in_words(gaps)}")]


def _discovery(probe: Probe, verdict: Verdict, text: str) -> Discovery:
    return Discovery(probe.aim, verdict, probe.words, text, tuple(probe.flags))


def _is_new(layer: Layer, earlier: Layer | None) -> bool:
    return earlier is None or has_worsened((earlier.max_abs_error, layer.max_abs_error), (earlier.snr_db, layer.snr_db))


def _blame(layer: Layer) -> str:
    return ": ".join([f"{layer.op} at {layer.candidate} differs", *(cause.text for cause in layer.causes[:1])])


def _in_words(gaps: Sequence[tuple[Pair, Gap]]) -> str:
    pair, gap = min(gaps, key=lambda each: (not each[1].shape_conflict, not each[1].nonfinite, each[1].snr_db))
    if gap.shape_conflict or gap.nonfinite:
        return f"{pair.reference.name} has {'another shape' if gap.shape_conflict else 'other NaNs or infinities'}"
    return f"{pair.reference.name} is off by up to {gap.peak:.3g}" if gap.peak else f"{pair.reference.name} differs"


def _with_discoveries(result: Result, discoveries: Sequence[Discovery], named: Sequence[Layer]) -> Result:
    """An operator that differs only on such inputs is close, with that cause. Its figures stay the usual ones."""
    causes = {layer.candidate: layer.causes[:1] for layer in named}
    layers = tuple(
        replace(layer, status=Status.CLOSE, causes=(*causes[layer.candidate], *layer.causes))
        if layer.candidate in causes and not layer.status.is_named
        else layer
        for layer in result.layers
    )
    ranked = sorted(discoveries, key=lambda each: -each.verdict.rank)
    verdict = max([result.verdict, *(each.verdict for each in ranked)], key=lambda each: each.rank)
    return replace(result, verdict=verdict, layers=layers, discoveries=tuple(ranked))
