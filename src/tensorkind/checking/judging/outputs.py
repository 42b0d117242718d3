"""Do the outputs survive, and was there anything to see? Nothing that the candidate declares loosens either test."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorkind.checking.judging import thresholds as limit
from tensorkind.checking.judging.status import Status, Verdict
from tensorkind.checking.measuring.figures import OutputError, Survival
from tensorkind.checking.measuring.precision import FULL_PRECISION
from tensorkind.checking.settings import Tolerance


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
    is_decided: bool = False  # that last step is a decision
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
    return 0 < width <= step * (1 + limit.SLIGHT_PEAK_SHARE) and not (could_grow and step < 1 / 2)


def judge_output(error: OutputError, background: Background, tolerance: Tolerance) -> Ruling:
    if error.shape_conflict or error.nonfinite or background.is_random:
        rule = (
            "the same shape"
            if error.shape_conflict
            else "the same NaNs and infinities"
            if error.nonfinite
            else "no chance"
        )
        return Ruling(Verdict.DIFFER, rule)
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
    if not ruling.verdict.passes:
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
    survival, invented = error.survival, background.is_invented
    if error.is_exact and survival.top1 is None:
        failed, rule = "equal" if error.mismatches else None, "equal"
    elif invented:
        floor = limit.SIGNAL_GONE_DB if background.is_faithful else limit.SURVIVING_PARTS_DB
        failed, rule = _lost_on_invented(survival, floor, is_exact=error.is_exact), _against_variation(floor)
    else:
        failed, rule = _lost_on_real(survival, is_exact=error.is_exact), _against_variation(limit.SURVIVING_PARTS_DB)
    if failed is None:
        is_plain = not (background.is_rounded or background.may_flip or error.is_exact)
        return Ruling(Verdict.AGREE, f"SNR ≥ {_floor_db(background):g} dB" if is_plain else rule)
    # A sort or a suppression puts the same results in another order; what it was given shows whether they survived.
    is_magnified = invented or (background.is_decided and survival.top1 is None)
    witnesses = background.witnesses if is_magnified else ()
    if witnesses and not any(_lost_on_invented(each.survival, limit.SIGNAL_GONE_DB) for each in witnesses):
        return Ruling(Verdict.AGREE, f"{_against_variation(limit.SIGNAL_GONE_DB)} before its last step")
    if invented and background.is_mostly_clipped and failure is Verdict.LOSSY:
        return Ruling(Verdict.AGREE if error.candidate_varies else Verdict.INCONCLUSIVE, failed, is_untested=True)
    return Ruling(failure, failed)


def _against_variation(floor: float) -> str:
    return f"≥ {floor:g} dB against its variation"


def _lost_on_invented(survival: Survival, floor: float, *, is_exact: bool = False) -> str | None:
    """They vary an output far less than real inputs do, so its parts are held to their size instead."""
    if is_exact:
        return None if (survival.top1 or 0) >= 1 / 2 else "top-1 agreement ≥ 50%"
    if survival.whole_db < floor:
        return _against_variation(floor)
    if survival.parts_level_db < limit.SIGNAL_GONE_DB and not survival.is_probability:
        return f"≥ {limit.SIGNAL_GONE_DB:g} dB in its parts"
    return None


def _surely_over(share: float, rows: int, most: float) -> bool:
    """By more than half its standard error, so that one near tie among a few samples fails nothing."""
    return share - math.sqrt(max(share * (1 - share), 0) / rows) / 2 > most


def _lost_on_real(survival: Survival, *, is_exact: bool) -> str | None:
    if survival.accuracy and _surely_over(
        survival.accuracy[0] - survival.accuracy[1], survival.rows, limit.LOST_POINTS
    ):
        return f"at most {limit.LOST_POINTS:.0%} of accuracy lost"
    if is_exact:
        is_lost = _surely_over(1 - (survival.top1 or 0), survival.rows, limit.CHANGED_PICKS)
        return f"top-1 agreement ≥ {1 - limit.CHANGED_PICKS:.0%}" if is_lost else None
    if (
        survival.is_surely_choice
        and survival.regret
        and _surely_over(survival.regret, survival.rows, limit.LOST_POINTS)
    ):
        return f"at most {limit.LOST_POINTS:.0%} of expected accuracy lost"
    if survival.is_surely_choice and survival.kl and survival.kl > limit.MOST_KL:
        return f"KL ≤ {limit.MOST_KL:g}"
    whole_floor = limit.SURVIVING_PARTS_DB if survival.is_surely_choice else limit.SURVIVING_WHOLE_DB
    if survival.db < limit.SURVIVING_PARTS_DB:
        return _against_variation(limit.SURVIVING_PARTS_DB)
    return _lost_on_invented(survival, whole_floor)


def verdict_of(outputs: Iterable[Verdict], operators: Iterable[Status], *, is_identical: bool) -> Verdict:
    """The worst answer to any of the three questions. A good answer to one never excuses another."""
    by_status = {Status.FAULT: Verdict.DIFFER, Status.CLOSE: Verdict.CLOSE}
    verdicts = [Verdict.AGREE, *outputs, *(by_status.get(status, Verdict.AGREE) for status in operators)]
    worst = max(verdicts, key=lambda verdict: verdict.rank)
    return Verdict.IDENTICAL if worst is Verdict.AGREE and is_identical else worst
