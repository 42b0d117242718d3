"""Do the outputs survive, and was there anything to see? Nothing that the candidate declares loosens either test."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorkind.checking.judging import thresholds as limit
from tensorkind.checking.judging.status import Status, Verdict
from tensorkind.checking.judging.survival import (
    against_variation,
    as_a_whole,
    least_top1,
    lost_on_invented,
    lost_on_real,
    parts_gone,
    picks_lost,
)
from tensorkind.checking.measuring.figures import OutputError
from tensorkind.checking.measuring.precision import FULL_PRECISION
from tensorkind.checking.settings import Tolerance
from tensorkind.numerics.measures import decibels


@dataclass(frozen=True)
class Background:
    """What is known about the operators behind an output. The defaults are for knowing nothing."""

    precision: float  # the significant bits of the coarsest values
    is_invented: bool = False  # the inputs are not the user's
    statuses: frozenset[Status] = frozenset()
    is_seen: bool = False  # should the output be constant, they or another output showed the models' work all the same
    is_random: bool = False  # on one side only
    may_flip: bool = False  # a comparison, a sort or the like reads values that rounding has moved
    # The tensors before a last softmax, curve or decision, which makes much of a little noise; nothing if it has none.
    witnesses: Sequence[OutputError] = ()
    is_decided: bool = False  # that last step sorts or selects, and rounding may have changed how
    is_ranged: bool = False  # calibrated ranges, rather than rounded weights, cause a fair part of its noise
    is_mostly_clipped: bool = False  # clipping takes more from the tensors than rounding does
    loss_db: float = math.inf  # what is left of it if only the tensors that lie below a step are lost
    exposed_gain_db: float = 0.0  # how much its error shrinks when inner tensors are exposed

    @property
    def is_rounded(self) -> bool:
        return self.precision < FULL_PRECISION

    @property
    def is_faithful(self) -> bool:
        excusable = {Status.EXACT, Status.ROUNDING} | ({Status.CLOSE} if self.is_rounded else set())
        return bool(self.statuses) and self.statuses <= excusable

    @property
    def is_fused(self) -> bool:
        """A fused kernel's rounding can flip a decision, unless nothing at all differs once it is gone."""
        return self.is_faithful and self.exposed_gain_db >= (math.inf if self.may_flip else limit.FUSED_DB)


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict  # AGREE if it passes
    rule: str  # the test that it failed, or else the main one that it passed
    is_untested: bool = False  # it was lost on invented inputs, but to clipping, which proves nothing


def is_below_a_step(width: float, step: float, *, could_grow: bool) -> bool:
    """`could_grow` if these are scores on invented inputs, which real ones would take anywhere from 0 to 1."""
    return 0 < width <= step * (1 + limit.SLIGHT_PEAK_SHARE) and (cannot_hold_scores(step) or not could_grow)


def cannot_hold_scores(step: float) -> bool:
    """Whether a grid is too coarse for anything from 0 to 1."""
    return step >= 1 / 2


def is_cut_down(clipping: float, variation: float) -> bool:
    """Whether clipping alone takes half of a signal."""
    return decibels(variation, clipping) < limit.SIGNAL_GONE_DB


def judge_output(error: OutputError, background: Background, tolerance: Tolerance) -> Ruling:
    if error.nonfinite or background.is_random:
        return Ruling(Verdict.DIFFER, "the same NaNs and infinities" if error.nonfinite else "no chance")
    # A suppression keeps one box more or less when rounding moves a score across its threshold.
    may_vary = background.is_faithful and background.is_decided and not tolerance.limits_values
    if error.shape_conflict and not may_vary:
        return Ruling(Verdict.DIFFER, "the same shape")
    # Only rounding may be blamed for a loss, and only where it could have caused one.
    is_loss = (background.is_rounded or background.may_flip) and Status.FAULT not in background.statuses
    failure = Verdict.LOSSY if is_loss and not background.is_fused else Verdict.DIFFER
    is_gated = tolerance.limits_choices and error.survival.top1 is not None
    if tolerance.limits_values or is_gated:
        ruling = Ruling(Verdict.AGREE if _is_within(error, tolerance) else failure, str(tolerance))
        if not (tolerance.limits_values or background.is_rounded) and ruling.verdict.passes:
            ruling = _beyond_rounding(error, background) or ruling
    else:
        ruling = _beyond_rounding(error, background) or _survival(error, background, failure)
    if ruling.verdict.rank >= Verdict.LOSSY.rank:
        return ruling
    if background.loss_db < limit.HARMLESS_LOSS_DB and not tolerance.is_elementwise:
        return Ruling(Verdict.LOSSY, "no signal below one step")
    # If the reference answers its inputs and the candidate does not, they were too faint to show it at work.
    is_deaf = error.varies and not any(each.candidate_varies for each in (error, *background.witnesses))
    if is_deaf or not error.has_numbers or not (error.varies or background.is_seen):
        return Ruling(Verdict.INCONCLUSIVE, "values that vary")
    return ruling


def _is_within(error: OutputError, asked: Tolerance) -> bool:
    top1, kl = error.survival.top1, error.survival.kl
    return (
        not (asked.is_elementwise and error.mismatches)
        and (asked.min_snr is None or (error.snr_db >= asked.min_snr and error.has_distance))
        and (asked.min_top1 is None or top1 is None or top1 >= asked.min_top1)
        and (asked.max_kl is None or kl is None or kl <= asked.max_kl)
    )


def _floor_db(background: Background) -> float:
    return next(floor for bits, floor in limit.ROUNDING_FLOORS_DB if background.precision >= bits)


def _beyond_rounding(error: OutputError, background: Background) -> Ruling | None:
    """The test of the operators, made at the output. Where each is known to be faithful, their noise may add up."""
    is_excused = background.is_faithful and not background.is_fused
    if error.is_exact:
        may_round = (background.may_flip and is_excused) or (background.is_rounded and error.survival.top1 is not None)
        return Ruling(Verdict.DIFFER, "equal") if error.mismatches and not may_round else None
    if is_excused and (background.is_rounded or background.may_flip):
        return None
    floor = _floor_db(background)
    # At full precision no sample may stand out; the noise of narrow types varies too much between samples for that.
    if (error.snr_db if background.is_rounded else error.worst_sample_db) < floor:
        return Ruling(Verdict.DIFFER, f"SNR ≥ {floor:g} dB")
    survival = error.survival
    if not background.is_rounded and min(survival.db, survival.parts_level_db) < limit.FULL_PRECISION_PARTS_DB:
        return Ruling(Verdict.DIFFER, f"≥ {limit.FULL_PRECISION_PARTS_DB:g} dB in each part")
    return None


def _survival(error: OutputError, background: Background, failure: Verdict) -> Ruling:
    failed, rule = _lost(error, background)
    if failed is None and _could_hide_a_fault(error, background):
        failed, failure = f"{as_a_whole(round(limit.BLIND_DB))}, where operators are not judged", Verdict.INCONCLUSIVE
    if failed is None:
        is_plain = not (background.is_rounded or background.may_flip or error.is_exact)
        return Ruling(Verdict.AGREE, f"SNR ≥ {_floor_db(background):g} dB" if is_plain else rule)
    # A sort or a suppression puts the same results in another order; what it was given shows whether they survived.
    invented = background.is_invented
    if background.witnesses and (invented or (background.is_decided and error.survival.top1 is None)):
        floor = limit.SIGNAL_GONE_DB if invented else limit.SURVIVING_WHOLE_DB
        if not any(lost_on_invented(each.survival, floor) for each in background.witnesses):
            return Ruling(Verdict.AGREE, f"≥ {floor:g} dB before its last step")
    if invented and background.is_mostly_clipped and failure is not Verdict.DIFFER:
        return Ruling(Verdict.AGREE if error.candidate_varies else Verdict.INCONCLUSIVE, failed, is_untested=True)
    return Ruling(failure, failed)


def _could_hide_a_fault(error: OutputError, background: Background) -> bool:
    """An output that stands in for unjudged operators gets their test. On noise, a softmax would fail it honestly."""
    is_judged = background.statuses and Status.UNJUDGED not in background.statuses
    is_magnified = error.is_exact or (background.is_invented and error.survival.is_probability)
    return not (is_judged or is_magnified) and error.survival.whole_db < limit.BLIND_DB


def _lost(error: OutputError, background: Background) -> tuple[str | None, str]:
    """The rule that the output itself broke, if any, and the main one that applies."""
    survival, invented = error.survival, background.is_invented
    if error.shape_conflict:
        return "the same shape", ""
    if error.is_exact and survival.top1 is None:
        return "equal" if error.mismatches else None, "equal"
    if error.is_exact:
        rule = f"top-1 agreement ≥ {least_top1(is_invented=invented):.0%}" if error.mismatches else "equal"
        return picks_lost(survival, is_invented=invented), rule
    if not invented:
        return lost_on_real(survival), against_variation(limit.SURVIVING_PARTS_DB)
    # Invented inputs may be far weaker than those that ranges were calibrated on.
    floor = limit.SIGNAL_GONE_DB if background.is_faithful and background.is_ranged else limit.SURVIVING_PARTS_DB
    failed = lost_on_invented(survival, floor) or (None if background.is_faithful else parts_gone(survival))
    return failed, as_a_whole(floor)


def verdict_of(outputs: Iterable[Verdict], operators: Iterable[Status], *, is_identical: bool) -> Verdict:
    """The worst answer to any of the three questions. A good answer to one never excuses another."""
    by_status = {Status.FAULT: Verdict.DIFFER, Status.CLOSE: Verdict.CLOSE}
    verdicts = [Verdict.AGREE, *outputs, *(by_status.get(status, Verdict.AGREE) for status in operators)]
    worst = max(verdicts, key=lambda verdict: verdict.rank)
    return Verdict.IDENTICAL if worst is Verdict.AGREE and is_identical else worst
