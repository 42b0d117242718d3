"""An operator's own error, and how much of it rounding can explain."""

import math
from dataclasses import dataclass

import numpy as np

from tensorkind.checking.encoding import Array
from tensorkind.checking.inner.groups import ROUNDING, Group, Profile
from tensorkind.checking.inner.matching import compare_tame
from tensorkind.checking.inner.structure import PRODUCTS
from tensorkind.checking.results import Evidence
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.tally import decibels
from tensorkind.models.graph import Role
from tensorkind.numerics.compare import compare

# How many times its expected size an honest error may be. Kernels for wide floats differ in their order of summing and
# in their approximations; narrow floats and quantised values are dominated by one rounding that is well understood.
_WIDE_FLOAT_MARGIN, _NARROW_FLOAT_MARGIN, _QUANTIZED_MARGIN = 6.0, 3.0, 1.75
_PEAK_MARGIN = 2.5
_COMPOSITE_MARGIN = 4.0  # a body holds many operators, and their errors add up
_HEAVY_CLIPPING_DB = 20.0
_MANY_TIES = 0.01
_MOST_INDEPENDENT_CHANNELS, _SMALLEST_GAIN_ERROR = 64, 0.02


@dataclass(frozen=True)
class Response:
    """How far an output moves when the inputs are nudged."""

    energy: float = 0.0
    peak: float = 0.0

    def scaled(self, factor: float) -> "Response":
        return Response(self.energy * factor**2, self.peak * factor)


@dataclass
class OwnError:
    """Summed over samples."""

    group: Group
    shape: tuple[int, ...] = ()
    values: int = 0
    signal: float = 0.0
    error: float = 0.0
    explained: float = 0.0  # the error energy that rounding can account for
    max_abs_error: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    along_signal: float = 0.0  # the dot product of the error and the expected values
    samples: int = 0
    explained_peak: float = 0.0
    unequal: int = 0
    nonfinite: int = 0
    beyond_tolerance: int = 0
    shape_conflict: bool = False
    clipped: int = 0
    mildest_clipping_db: float = -math.inf  # the signal against what clipping lost, on the sample where it lost least
    worst_clipping_db: float = math.inf
    worst_severity: float = 0.0
    evidence: Evidence | None = None

    @property
    def snr_db(self) -> float:
        return decibels(self.signal, self.error)

    @property
    def severity(self) -> float:
        """The error as a multiple of what rounding explains."""
        if (
            self.nonfinite
            or self.shape_conflict
            or (self.unequal and self.group.link.coarser.is_exact and not self.explained)
        ):
            return math.inf
        return max(_ratio(self.error, self.explained) ** 0.5, self.peak_severity, self._gain_severity)

    @property
    def peak_severity(self) -> float:
        return _ratio(self.max_abs_error, self.explained_peak)

    @property
    def peak(self) -> float:
        return max(-self.low, self.high, 0)

    @property
    def _gain_severity(self) -> float:
        """Rounding noise is unrelated to the signal, so a wrong gain shows even if no larger than the noise."""
        if not (self.signal and self.peak and math.isfinite(self.along_signal)):
            return 0.0
        independent = min(max(self.signal / (self.samples * self.peak * self.peak), 1), _MOST_INDEPENDENT_CHANNELS)
        by_chance = _PEAK_MARGIN * math.sqrt(self.explained / self.signal / independent)
        return abs(self.along_signal) / self.signal / max(by_chance, _SMALLEST_GAIN_ERROR)

    def add(
        self, actual: Array, expected: Array, profile: Profile, fine: Response, coarse: Response, tolerance: Tolerance
    ) -> float:
        """Takes one sample's real values, and returns how much it deserves to be shown. Above 1, it does."""
        link = self.group.link
        clipping_db = math.inf
        if link.reference.grid.limits != link.candidate.grid.limits and actual.dtype.kind == expected.dtype.kind == "f":
            actual, expected, clipping_db = self._clip(actual, expected)
        self.mildest_clipping_db = max(self.mildest_clipping_db, clipping_db)
        self.worst_clipping_db = min(self.worst_clipping_db, clipping_db)
        found = compare_tame(actual, expected)
        self.shape = actual.shape
        self.values += found.count
        self.signal += found.signal_energy
        self.error += found.error_energy
        self.unequal += found.mismatches
        self.nonfinite += found.nan_mismatches + found.inf_mismatches
        self.max_abs_error = max(self.max_abs_error, found.max_abs_error)
        self.low, self.high = min(self.low, profile.low), max(self.high, profile.high)
        self.samples += 1
        if (self.group.input_noise or self.group.quantizes_at_run_time) and actual.dtype.kind == "f":
            with np.errstate(all="ignore"):
                self.along_signal += float(np.vdot(actual - expected, expected))
        if tolerance.is_elementwise:
            self.beyond_tolerance += compare(
                actual, expected, rtol=tolerance.rtol or 0, atol=tolerance.atol or 0
            ).mismatches

        allowed = _allowance(self.group, found.count, found.signal_energy, profile.peak, fine, coarse)
        self.explained += allowed.energy
        self.explained_peak = max(self.explained_peak, allowed.peak)
        if found.nan_mismatches or found.inf_mismatches or (found.mismatches and not found.error_energy):
            return math.inf
        clipping_severity = min(10 ** ((2 * _HEAVY_CLIPPING_DB - clipping_db) / 40), 2)
        # Many one-step differences outside a sum of products are no fault, but may show a rule for ties.
        may_be_ties = link.is_plain and link.coarser.step and not self.group.has(*PRODUCTS)
        tie_severity = 1 + _MANY_TIES if may_be_ties and found.mismatches > _MANY_TIES * found.count else 0
        energy_severity = _ratio(found.error_energy, allowed.energy) ** 0.5
        return max(energy_severity, _ratio(found.max_abs_error, allowed.peak), clipping_severity, tie_severity)

    def _clip(self, actual: Array, expected: Array) -> tuple[Array, Array, float]:
        """Limits both to what both can hold. What that loses is counted apart from the operator's arithmetic."""
        link = self.group.link
        clipped = [np.asarray(np.clip(side, *link.limits)) for side in (actual, expected)]
        losses = [
            compare(after, before, rtol=0, atol=link.coarser.step)
            for after, before in zip(clipped, (actual, expected), strict=True)
        ]
        worst = max(losses, key=lambda loss: loss.error_energy)
        self.clipped += worst.mismatches
        return clipped[0], clipped[1], worst.snr_db if worst.mismatches else math.inf


def _ratio(error: float, allowed: float) -> float:
    return 0.0 if not error else error / allowed if allowed else math.inf


def _allowance(group: Group, count: int, signal: float, peak: float, fine: Response, coarse: Response) -> Response:
    """The largest error energy, and the largest single error, that rounding in a group can cause."""
    grids = [end.grid for end in group.link.ends]
    # Few values may all happen to be large.
    luck = 1 + 2 / math.sqrt(max(count, 1))

    eps = max(grid.eps for grid in grids)
    margin = _WIDE_FLOAT_MARGIN if eps < 1e-6 else _NARROW_FLOAT_MARGIN
    if any(operator.body_types for span in group.spans for operator in span.operators):
        margin *= _COMPOSITE_MARGIN
    ulps = eps * math.sqrt(1 + group.depth / 64 if eps < 1e-6 else 1)
    floor = eps * group.has(Role.CURVE) + max(
        (
            g.dtype.float_format.smallest_positive
            for g in grids
            if g.eps == eps and g.dtype.float_format and not g.quantization
        ),
        default=0,
    )
    float_energy = margin**2 * (fine.energy + ulps**2 * signal + floor**2 * count)
    float_peak = margin * (_PEAK_MARGIN * fine.peak + 2 * ulps * peak + floor)

    coarse = coarse.scaled(1 + 1.5 / math.sqrt(group.channels))
    steps = sorted(grid.step for grid in grids)
    rounding = count * sum((step * ROUNDING) ** 2 for step in steps)
    quantized_energy = _QUANTIZED_MARGIN**2 * (rounding + coarse.energy + group.output_noise**2 * signal)
    # A kernel that rounds twice is a step away from one that rounds once.
    step_peak = 1.01 * (steps[1] + (steps[0] if grids[0] != grids[1] else 0))
    quantized_peak = step_peak + _PEAK_MARGIN * luck * (coarse.peak + group.output_noise * peak)
    return Response(luck**2 * (float_energy + quantized_energy), luck * float_peak + quantized_peak)
