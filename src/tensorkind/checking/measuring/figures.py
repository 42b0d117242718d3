"""The numbers that measuring hands to judging. Energies are sums of squares over all values of all samples."""

import math
from dataclasses import dataclass, field, replace

from tensorkind.models.constants import Use
from tensorkind.numerics.measures import Comparison, decibels


@dataclass(frozen=True)
class ConstantError:
    """How the candidate's constant differs from the reference's. A step is the spacing of the values as stored."""

    use: Use
    is_rounded: bool = False  # one of them is stored in less than float32
    is_counterpart: bool = True  # the operators around them are the same, so the two have to be equal
    may_compensate: bool = False  # an offset beside rounded weights, which a quantiser may move to make up for them
    snr_db: float = math.inf
    peak_share: float = 0.0  # the largest difference over the largest value
    most_steps: float = 0.0
    rms_steps: float = 0.0
    gain: float = 1.0  # fitted to the worst set of values that share a scale
    gain_share: float = 0.0  # of that set's difference, which the gain accounts for
    steps_beside_gain: float = 0.0  # the RMS of the rest
    is_per_channel: bool = False
    is_reordered: bool = False  # the same values in an order that no change of axes gives
    may_be_reordered: bool = False  # the layouts around them differ, as after flattening another order of axes


@dataclass(frozen=True)
class Rounding:
    """What a group's types say about its rounding."""

    step: float = 0.0  # of its result, on the coarser side
    finer_step: float = 0.0  # on the other side, if that has a grid of its own
    is_shared_grid: bool = False  # both sides round to it
    eps: float = 0.0
    smallest: float = 0.0  # the float closest to zero
    is_exact: bool = False
    is_approximated: bool = False  # it holds a curve or a softmax
    jumps: bool = False  # it holds a comparison, a sort, a branch or the like
    sorts: bool = False
    exact_deciders: int = 0  # the sides that decide on the very values that both are given
    inner_precision: float = math.inf  # the significant bits of what is rounded on the way
    rounds_inside: bool = False
    # The RMS rounding of constants and inputs that the two sides could not be given in common.
    relative_noise: float = 0.0
    absolute_noise: float = 0.0
    is_transplanted: bool = False  # the finer side was given some of the other's rounded constants
    is_strained: bool = False  # a quantised tensor on the way is clipped, or spans too few steps to dither
    absorbs_overflow: bool = False  # its result only ever reaches a saturating curve
    # The channels, if any, in which the integer accumulator has no room. Like clipping, that shows at the outputs.
    full_channels: tuple[bool, ...] = ()
    is_opaque: bool = False  # several rounded layers, whose weights have no known counterparts
    lone_rectifier: int | None = None  # the side that alone ends in a clamp at zero


@dataclass
class Energy:
    total: float = 0.0
    peak: float = 0.0  # the largest single magnitude

    def add(self, total: float, peak: float) -> None:
        self.total, self.peak = self.total + total, max(self.peak, peak)


@dataclass
class OwnError:
    """A group's error when both sides read the same values."""

    values: int = 0  # those that are finite in the reference
    signal: Energy = field(default_factory=Energy)
    variation: float = 0.0
    read_peak: float = 0.0  # the largest value that it read or, if quantised, could have
    error: Energy = field(default_factory=Energy)
    # What remains of it once both sides have the same rounded constants, and both results the same rounding.
    residual: Energy = field(default_factory=Energy)
    # The part of that which changes when the inputs move a little. Rounding does; a fault stays.
    noise: Energy = field(default_factory=Energy)
    sensitivity: Energy = field(default_factory=Energy)  # how far the result moves, per relative move of the inputs
    unequal: int = 0
    nonfinite: int = 0  # NaN or an infinity on one side only
    overflowed: int = 0  # values that a narrow float cannot hold
    leaked: int = 0  # values that one side rounds to below zero, where the other clamps there
    beyond_tolerance: int = 0
    shape_conflict: bool = False
    is_exercised: bool = False  # whether it read or wrote values that vary, and wrote numbers
    reads_nan: bool = False
    writes_nan: bool = False
    untied: Energy | None = None  # its error once moving the inputs has broken their ties
    shape: tuple[int, ...] = ()

    @property
    def snr_db(self) -> float:
        return -math.inf if self.nonfinite or self.shape_conflict else decibels(self.signal.total, self.error.total)


@dataclass(frozen=True)
class Survival:
    """How much of the reference's output is left in the candidate's. Masked values are left out."""

    whole_db: float = math.inf  # against the variation of all its values
    # Its parts are its slices along one axis, whichever fares worst. Each counts alike, and can lose no more than all.
    parts_db: float = math.inf  # against each part's variation, where there are values enough to know that
    rough_parts_db: float = math.inf  # the same from as few as three values, which shows only a total loss
    parts_level_db: float = math.inf  # against each part's size
    # For a choice, such as a class or a token. A row is one decision.
    rows: int = 0
    top1: float | None = None
    kl: float | None = None
    regret: float | None = None  # the probability that the reference gives its own pick over the candidate's
    accuracy: tuple[float, float] | None = None
    is_surely_choice: bool = False
    is_probability: bool = False
    cosine: float | None = None

    @property
    def db(self) -> float:
        return min(self.whole_db, self.parts_db)


@dataclass(frozen=True)
class Gap:
    """The quickest measure of how far two outputs lie apart."""

    resolution: float = 0.0  # the step of the coarser one
    eps: float = 0.0
    is_exact: bool = False
    values: int = 0
    signal: float = 0.0
    error: float = 0.0
    peak: float = 0.0  # the largest error
    unequal: int = 0
    nonfinite: int = 0
    shape_conflict: bool = False
    identical: bool = True

    def with_sample(self, found: Comparison) -> Gap:
        return replace(
            self,
            values=self.values + found.count,
            signal=self.signal + found.signal_energy,
            error=self.error + found.error_energy,
            peak=max(self.peak, found.max_abs_error),
            unequal=self.unequal + found.mismatches,
            nonfinite=self.nonfinite + found.nan_mismatches + found.inf_mismatches,
            identical=self.identical and not found.mismatches,
        )

    @property
    def size(self) -> float:
        """The RMS of the reference's values."""
        return math.sqrt(self.signal / max(self.values, 1))

    @property
    def rms(self) -> float:
        return math.sqrt(self.error / max(self.values, 1))

    @property
    def snr_db(self) -> float:
        return decibels(self.signal, self.error)


@dataclass(frozen=True)
class OutputError:
    """Of the untouched models."""

    survival: Survival = field(default_factory=Survival)
    snr_db: float = math.inf
    worst_sample_db: float = math.inf  # the mean signal of a sample against the largest error of one
    mismatches: int = 0  # beyond the user's tolerance, or unequal if there is none
    nonfinite: int = 0
    shape_conflict: bool = False
    is_exact: bool = False
    has_distance: bool = True  # strings have none
    has_numbers: bool = True  # in the reference, as are the next
    varies: bool = True
    candidate_varies: bool = True
