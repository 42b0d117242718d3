"""Do the models part on other inputs than the usual ones, and how much does that count?"""

import math
from enum import StrEnum

from tensorkind.checking.judging import thresholds as limit
from tensorkind.checking.measuring.figures import Gap
from tensorkind.checking.measuring.precision import FULL_PRECISION


class Aim(StrEnum):
    """What is special about the inputs."""

    SHAPE = "shape"
    VALUES = "values"
    BATCH = "batch"  # the user's own samples, together
    STEP = "step"
    STATE = "state"  # a second call
    TIES = "ties"
    EMPTY = "empty"  # a text without a token, to which no number is the right answer
    HUGE = "huge"
    NAN = "nan"  # or an infinity, fed or returned by the reference

    @property
    def is_excused(self) -> bool:
        """Whether a difference that shows only there is `close`."""
        return self in (Aim.TIES, Aim.HUGE, Aim.NAN)


def do_part(gap: Gap, usual: Gap) -> bool:
    """Whether an output's error has grown beyond what it is on the usual inputs, both as it is and for its size."""
    if gap.shape_conflict or gap.nonfinite:
        return True
    if gap.is_exact:
        return gap.unequal * max(usual.values, 1) > limit.NOISY_GROWTH * usual.unequal * gap.values
    size = max(gap.size, usual.size)
    if gap.peak <= max(limit.PARTING_SHARE, limit.PEAK_OVER_RMS * gap.eps) * size + gap.resolution * 1.5:
        return False
    growth = max(_ratio(gap.rms, usual.rms), _ratio(gap.peak, usual.peak)) / max(_ratio(gap.size, usual.size), 1)
    is_noisy = gap.peak / limit.PEAK_OVER_RMS > size * 10 ** (-limit.NOISY_DB / 20) or gap.snr_db < limit.NOISY_DB
    return not growth <= (limit.NOISY_GROWTH if is_noisy else limit.PARTING_GROWTH)


def is_plainly_off(usual: Gap, precision: float) -> bool:
    """Whether an output fails on the usual inputs, unless a look inside finds that a decision flipped."""
    is_beyond = precision >= FULL_PRECISION and usual.snr_db < limit.SLIGHT_DB
    return usual.shape_conflict or bool(usual.nonfinite) or is_beyond


def _ratio(found: float, usual: float) -> float:
    return found / usual if usual else math.inf if found else 0.0


def has_worsened(errors: tuple[float, float], snrs_db: tuple[float, float]) -> bool:
    """For an operator on the usual inputs and on others. Faint or loud inputs make one of the figures look worse."""
    is_worse = snrs_db[1] <= snrs_db[0] - 20 * math.log10(limit.NOISY_GROWTH)
    has_no_distance = snrs_db[1] == -math.inf or not errors[1]
    return has_no_distance or (is_worse and errors[1] > limit.NOISY_GROWTH * errors[0])


def is_ill_conditioned(gap: Gap, response: Gap) -> bool:
    """`response` is how far the reference moves when its inputs move by rounding."""
    if gap.shape_conflict or gap.nonfinite:
        return gap.shape_conflict and response.shape_conflict
    return response.shape_conflict or response.rms >= limit.CONDITIONING_SHARE * gap.rms > 0


def is_gone(gap: Gap) -> bool:
    """Whether no amount of honest rounding would leave so little."""
    return gap.shape_conflict or bool(gap.nonfinite) or (not gap.is_exact and gap.snr_db < limit.SIGNAL_GONE_DB)
