"""Is each operator faithful? Its constants and its own error, against what its types explain."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorkind.checking.judging import thresholds as limit
from tensorkind.checking.judging.status import Status
from tensorkind.checking.measuring.figures import ConstantError, Energy, OwnError, Rounding
from tensorkind.checking.settings import Tolerance
from tensorkind.numerics.measures import decibels

_NARROW_EPS = 2.0**-20


def is_wrong_gain(error: ConstantError) -> bool:
    least = limit.COMPENSATING_GAIN if error.may_compensate else limit.SLIGHT_PEAK_SHARE
    is_explained = error.gain_share >= limit.GAIN_SHARE and error.steps_beside_gain <= limit.GAIN_LEAVES_STEPS
    return is_explained and abs(error.gain - 1) >= least


def judge_constant(error: ConstantError) -> Status:
    if error.snr_db == math.inf:
        return Status.EXACT
    is_slight = error.snr_db >= limit.SLIGHT_DB and error.peak_share <= limit.SLIGHT_PEAK_SHARE
    # A slight difference between wide floats is left to the operator's own error, which tells it from rounding.
    if error.most_steps <= limit.ROUNDED_STEPS or (is_slight and (error.may_compensate or not error.is_rounded)):
        return Status.ROUNDING
    if not error.is_counterpart:
        return Status.UNJUDGED
    if is_slight:
        return Status.CLOSE
    if is_wrong_gain(error):
        return Status.FAULT
    if error.is_reordered:
        return Status.UNJUDGED if error.may_be_reordered else Status.FAULT
    is_tuned = error.rms_steps < limit.TUNED_RMS_STEPS and error.most_steps < limit.TUNED_MOST_STEPS
    return Status.CLOSE if is_tuned or (error.may_compensate and math.isfinite(error.most_steps)) else Status.FAULT


def _before_rounding(energy: Energy, count: int, step: float) -> float:
    """The RMS error that gives this one on a grid: one of d, below a step, changes d/step of the values by a step."""
    mean_square = energy.total / count
    return min(math.sqrt(mean_square), mean_square / step if step else math.inf)


def _may_flip(own: OwnError, rounding: Rounding) -> bool:
    """Rounding flips no decision on equal values, and few if only one side computes what it decides on."""
    flips = own.residual.total / own.residual.peak / own.residual.peak if own.residual.peak else 0
    is_rare = flips <= limit.FLIPPED_VALUES + limit.FLIPPED_SHARE * own.values
    return rounding.jumps and rounding.exact_deciders <= is_rare


def allowance(own: OwnError, rounding: Rounding) -> tuple[float, float]:
    """The RMS and the largest residual that rounding explains. The first is before the result's own rounding."""
    count = max(own.values, 1)
    size, step = math.sqrt(own.signal.total / count), rounding.step
    may_flip = _may_flip(own, rounding)
    sensitivity = own.sensitivity if may_flip or not rounding.jumps else Energy()
    carried = math.sqrt(sensitivity.total / count)
    is_narrow = rounding.eps > _NARROW_EPS
    relative = (limit.NARROW_FLOAT_ULPS if is_narrow else limit.WIDE_FLOAT_ULPS) * rounding.eps
    # A curve is approximated to a few ulps of 1, however small its result.
    floor = relative * rounding.is_approximated + rounding.smallest + limit.NOISE_MARGIN * rounding.absolute_noise
    floor += limit.TABLE_SHARE * own.signal.peak * bool(rounding.is_approximated and step)
    floor += relative * own.read_peak * bool(step)  # what cancels on the float side; else the sensitivity shows it
    # A kernel that rounds on the way may hold its scales no more finely, and that error does not change.
    relative += limit.NOISE_MARGIN * rounding.relative_noise + 2 ** -(rounding.inner_precision + 1)
    noise, noise_peak = _before_rounding(own.noise, count, step), own.noise.peak
    if not rounding.rounds_inside:
        noise = noise_peak = 0.0
    elif (rounding.jumps and not may_flip) or not (
        is_narrow or step or rounding.jumps or rounding.inner_precision < math.inf or rounding.relative_noise
    ):
        most = max(limit.FLOAT_NOISE_SHARE, limit.WIDE_FLOAT_ULPS * rounding.eps) * size * (not rounding.is_exact)
        noise, noise_peak = min(noise, most), noise_peak * min(1, most / noise if noise else 1)
    credited = min(step, limit.CREDITED_STEP_SHARE * size) if size >= limit.FAINTEST_STEPS * step else step
    rms = (
        limit.KERNEL_STEPS * (credited * (1 + rounding.is_shared_grid) + rounding.finer_step)
        + relative * (carried + size)
        + floor
    )
    peak = relative * (sensitivity.peak + own.signal.peak) + limit.PEAK_OVER_RMS * floor
    chance = 1 + limit.CHANCE / math.sqrt(count)
    return (
        chance * (rms + limit.NOISE_MARGIN * noise),
        (1 + limit.SLIGHT_PEAK_SHARE) * step + rounding.finer_step + chance * (peak + limit.NOISE_MARGIN * noise_peak),
    )


def explained_db(own: OwnError, rounding: Rounding) -> float:
    """The lowest SNR that its rounding explains, that of its constants and of its result included."""
    rms, _ = allowance(own, rounding)
    known = max(own.error.total - own.residual.total, 0) if rounding.is_transplanted else 0
    return decibels(own.signal.total, known + own.values * (rms * (rms + rounding.step) + rounding.step**2 / 12))


def judge_error(own: OwnError, rounding: Rounding) -> Status:
    is_absorbed = rounding.absorbs_overflow and own.nonfinite <= own.overflowed
    if own.shape_conflict or ((own.nonfinite or own.overflowed) and not is_absorbed):
        return Status.FAULT
    if own.leaked:  # zero lies on every grid, so no rounding takes a value past it
        return Status.FAULT
    if own.overflowed:
        return max(Status.CLOSE, judge_error(replace(own, nonfinite=0, overflowed=0), rounding), key=lambda s: s.rank)
    if not own.unequal:
        return Status.EXACT
    if not own.residual.total and rounding.is_exact:  # strings have no distance
        return Status.ROUNDING if rounding.is_transplanted else Status.FAULT
    count = max(own.values, 1)
    residual, size = _before_rounding(own.residual, count, rounding.step), math.sqrt(own.signal.total / count)
    severity = max(
        found / allowed if allowed else math.inf if found else 0
        for found, allowed in zip((residual, own.residual.peak), allowance(own, rounding), strict=True)
    )
    if severity <= 1:
        is_blind = residual > limit.BLIND_SHARE * size and not rounding.jumps
        return Status.UNJUDGED if is_blind or rounding.is_opaque else Status.ROUNDING
    if rounding.is_strained:
        return Status.UNJUDGED
    # Against the variation, so that a common offset makes no error slight.
    spread = math.sqrt(own.variation / count) or size
    is_slight = residual < spread * 10 ** (-limit.SLIGHT_DB / 20)
    is_slight &= own.residual.peak <= limit.SLIGHT_PEAK_SHARE * min(own.signal.peak, limit.PEAK_OVER_RMS * spread)
    return Status.FAULT if severity > limit.FAULT_SEVERITY and (rounding.is_exact or not is_slight) else Status.CLOSE


def judge_operator(own: OwnError, rounding: Rounding, constants: Sequence[Status], *, is_mirrored: bool) -> Status:
    """The worse of what its values and its constants show. Where its values show nothing, the rest has to vouch."""
    status = judge_error(own, rounding)
    if status.is_healthy and not own.is_exercised and not (is_mirrored and all(each.is_healthy for each in constants)):
        status = Status.UNJUDGED
    return max([status, *(each for each in constants if each.is_named)], key=lambda each: each.rank)


def is_order_of_ties(own: OwnError, rounding: Rounding) -> bool:
    """Whether a sort's error is gone once no two of its inputs are equal."""
    is_broken = own.nonfinite or own.shape_conflict or own.overflowed
    return not is_broken and own.untied is not None and decibels(own.error.total, own.untied.total) >= limit.FUSED_DB


def is_references_error(distances_db: tuple[float, float], eps: float) -> bool:
    """Whether the candidate is as near to float64 as its own type allows, and the difference the reference's doing.

    `eps` is that type's spacing.
    """
    ours, theirs = distances_db
    floor = min(limit.SLIGHT_DB, decibels(1, (limit.NARROW_FLOAT_ULPS * eps) ** 2))
    return theirs >= floor and theirs > ours + limit.FUSED_DB


def is_hidden_by_exposing(plain_db: float, exposed_db: float) -> bool:
    """Whether an output is far better once the inner tensors are exposed."""
    return plain_db < limit.UNFUSED_DB and exposed_db > plain_db + limit.HALVED_DB


def is_hidden_by_cutting(accumulated_db: float, given_db: float) -> bool:
    """Whether a product's result is far worse in the model than its inputs and its own error would make it."""
    return accumulated_db < min(limit.SLIGHT_DB, given_db - limit.VANISHED_DB)


def has_moved(moved_db: float, accumulated_db: float) -> bool:
    """Whether fusing changes a tensor by more than the error that it has gathered without."""
    return moved_db < min(accumulated_db, limit.UNFUSED_DB)


def is_fused_fault(moved_db: float, before_db: float, own: OwnError, rounding: Rounding) -> bool:
    """`moved_db` is how far fusing changes its result, and `before_db` what it reads."""
    is_its_own = moved_db < before_db - limit.VANISHED_DB
    return is_its_own and moved_db < min(explained_db(own, rounding) - limit.HALVED_DB, limit.SLIGHT_DB)


def is_tolerated(own: OwnError, tolerance: Tolerance) -> bool:
    """Whether the user's own limits accept what it does."""
    if not (tolerance.limits_values and own.is_exercised) or own.nonfinite or own.shape_conflict or own.overflowed:
        return False
    return not own.beyond_tolerance and (tolerance.min_snr is None or own.snr_db >= tolerance.min_snr)


def do_errors_cancel(merged: OwnError, status: Status, last: OwnError, last_status: Status, worst_db: float) -> bool:
    """Whether the pairs inside a merged group were false, as when a converter moves a scale from layer to layer.

    `last` is the part that writes the same tensor, and `worst_db` the lowest SNR of any part.
    """
    if merged.nonfinite or merged.shape_conflict or not merged.variation:
        return False
    if not last_status.is_named:
        return status.is_healthy and merged.snr_db >= worst_db + limit.VANISHED_DB
    gained = math.inf if last.nonfinite else merged.snr_db - last.snr_db
    return gained >= (limit.VANISHED_DB if status.is_named else limit.CANCELLED_DB)
