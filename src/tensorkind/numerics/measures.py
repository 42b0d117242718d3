"""The result of comparing two tensors."""

import math
from dataclasses import dataclass
from typing import NamedTuple


def decibels(signal: float, error: float) -> float:
    """Of two energies. Infinite without error, whatever the signal."""
    if not error:
        return math.inf
    return 10 * (math.log10(signal) - math.log10(error)) if signal > 0 and error < math.inf else -math.inf


class Energies(NamedTuple):
    """Sums over the finite pairs. Each is its field times 2^exponent, since squares outgrow float64."""

    signal: float = 0.0  # of expected squared
    error: float = 0.0  # of the differences squared
    actual: float = 0.0  # of actual squared
    product: float = 0.0  # of actual times expected
    exponent: int = 0

    def merge(self, other: Energies) -> Energies:
        exponent = max((each.exponent for each in (self, other) if each.signal or each.actual), default=0)
        signal, error, actual, product = (
            math.ldexp(mine, self.exponent - exponent) + math.ldexp(theirs, other.exponent - exponent)
            for mine, theirs in zip(self[:4], other[:4], strict=True)
        )
        return Energies(signal, error, actual, product, exponent)

    def unscaled(self, energy: float) -> float:
        half = 2.0 ** (self.exponent // 2)
        return energy * half * half


@dataclass(frozen=True)
class Comparison:
    """How `actual` differs from `expected`. Errors and energies cover the pairs in which both values are finite."""

    shape: tuple[int, ...]  # with a last axis for the lanes of vectors
    identical: bool  # the same type, and every bit equal
    mismatches: int  # beyond the tolerance, NaN and infinity mismatches included
    first_mismatch: tuple[int, ...] | None
    nan_mismatches: int  # only one side is NaN
    inf_mismatches: int  # an infinity faces anything but itself or NaN
    max_abs_error: float
    max_rel_error: float  # where expected is not zero
    max_ulp_error: float  # in steps of the coarser type at the expected value
    energies: Energies
    rtol: float
    atol: float
    ulps: float

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.identical:
            return f"all {self.count} values are identical"
        limits = f"rtol {self.rtol:.3g}, atol {self.atol:.3g}" + (f", {self.ulps:g} ulps" if self.ulps else "")
        verdict = f"{self.mismatches} of {self.count} values differ" if self.mismatches else f"all {self.count} agree"
        return (
            f"{verdict} ({limits}); largest error {self.max_abs_error:.3g} absolute, {self.max_rel_error:.3g} "
            f"relative, {self.max_ulp_error:.3g} ulps; SNR {self.snr_db:.1f} dB"
        )

    @property
    def ok(self) -> bool:
        return not self.mismatches

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def signal_energy(self) -> float:
        return self.energies.unscaled(self.energies.signal)

    @property
    def error_energy(self) -> float:
        return self.energies.unscaled(self.energies.error)

    @property
    def snr_db(self) -> float:
        """Infinite when the finite pairs are equal."""
        signal, error = self.energies[:2]
        if not self.max_abs_error:
            return math.inf
        return decibels(signal, error or math.ulp(0))

    @property
    def cosine(self) -> float:
        """1 when the finite pairs are equal, and 0 when only one side is all zeros."""
        if not self.max_abs_error:
            return 1.0
        norms = math.sqrt(self.energies.signal) * math.sqrt(self.energies.actual)
        return max(-1.0, min(1.0, self.energies.product / norms)) if norms else 0.0

    def merge(self, other: Comparison) -> Comparison:
        """The comparison of this chunk followed by `other`: joined along the first axis if they can be, else flat."""
        first = self.first_mismatch
        if self.shape and other.shape and self.shape[1:] == other.shape[1:]:
            shape = (self.shape[0] + other.shape[0], *self.shape[1:])
            if first is None and other.first_mismatch is not None:
                first = (self.shape[0] + other.first_mismatch[0], *other.first_mismatch[1:])
        else:
            shape = (self.count + other.count,)
            if not (self.ok and other.ok):
                first = (self.count + other._first_position() if self.ok else self._first_position(),)
        return Comparison(
            shape,
            self.identical and other.identical,
            self.mismatches + other.mismatches,
            first,
            self.nan_mismatches + other.nan_mismatches,
            self.inf_mismatches + other.inf_mismatches,
            max(self.max_abs_error, other.max_abs_error),
            max(self.max_rel_error, other.max_rel_error),
            max(self.max_ulp_error, other.max_ulp_error),
            self.energies.merge(other.energies),
            max(self.rtol, other.rtol),
            max(self.atol, other.atol),
            max(self.ulps, other.ulps),
        )

    def _first_position(self) -> int:
        return sum(at * math.prod(self.shape[axis + 1 :]) for axis, at in enumerate(self.first_mismatch or ()))
