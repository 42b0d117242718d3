"""Two differing tensors, sampled, and the test that a proposed cause must pass."""

import math
from functools import cached_property

import numpy as np

from tensorkind.dtypes import dtype as find_dtype
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.compare import compare, default_tolerance

SAMPLE = 1 << 18
_AROUND_FIRST_MISMATCH = 1 << 12
_NOISE_STEPS = 2.5
_NOISE_SHARE = 1e-4  # of the typical value: what a long sum of floats may lose
_LEFT_OVER = 0.03  # of an error, once its cause is taken away
_OUTLIERS = 0.02


def real(array: Array) -> Array:
    return array.astype(np.float64)


class SampledPair:
    """`found` and `wanted` are the values at the row-major `positions`: all of them, or a spread-out sample."""

    def __init__(self, actual: Array, expected: Array, step: float | None, limits: tuple[float, float] | None) -> None:
        self.actual, self.expected, self.step, self.limits = actual, expected, step, limits
        self.types = find_dtype(actual.dtype), find_dtype(expected.dtype)
        self.shape = expected.shape
        self.positions = self._sample()
        self.is_sample = len(self.positions) < expected.size
        self.stored = self.take(actual, self.positions), self.take(expected, self.positions)
        self.found, self.wanted = real(self.stored[0]), real(self.stored[1])
        self.finite = np.isfinite(self.found) & np.isfinite(self.wanted)
        self.error = self.distance(self.wanted)
        self.noise = self._noise()
        self.wrong = self.error > self.noise
        self.count = int(np.count_nonzero(self.wrong))

    @cached_property
    def index(self) -> tuple[Array, ...]:
        return np.unravel_index(self.positions, self.shape)

    @staticmethod
    def take(array: Array, positions: Array) -> Array:
        if array.flags.c_contiguous:
            return array.reshape(-1)[positions]
        return array[np.unravel_index(positions, array.shape)]

    def distance(self, predicted: Array, found: Array | None = None) -> Array:
        """How far the found values are from a prediction: 0 if both are NaN, and infinite if only one is."""
        found = self.found if found is None else found
        same = (found == predicted) | (np.isnan(found) & np.isnan(predicted))
        return np.where(same, 0.0, np.nan_to_num(np.abs(found - predicted), nan=math.inf, posinf=math.inf))

    def fits(self, predicted: Array, *, where: Array | None = None, needs: int = 3, slack: Array | float = 0.0) -> bool:
        """Whether a prediction of the found values removes nearly all of the error and adds next to none.

        It is judged at `where`, which must hold `needs` wrong values. `slack` is noise that the prediction brings.
        """
        where = np.ones_like(self.wrong) if where is None else where
        residual = self.distance(predicted if self.limits is None else np.clip(predicted, *self.limits))
        wrong, right = where & self.wrong, where & ~self.wrong
        if np.count_nonzero(wrong) < needs:
            return False
        measured = wrong & np.isfinite(self.error)
        unit = self.error[measured].max(initial=0) or 1.0
        typical = float(np.median(self.error[measured])) if measured.any() else 0.0
        allowed = self.noise + slack + _LEFT_OVER * np.where(measured, np.maximum(self.error, typical), typical)
        if any(np.count_nonzero(part & (residual > allowed)) > _OUTLIERS * part.sum() for part in (wrong, right)):
            return False
        if np.isinf(residual[where & self.finite]).any():
            return False
        judged = where & self.finite
        return bool(np.square(residual[judged] / unit).sum() <= 0.3 * np.square(self.error[judged] / unit).sum())

    def share(self, mask: Array) -> str:
        count = int(np.count_nonzero(mask))
        percent = f"{100 * count / mask.size:.3g}% of the values"
        return f"about {percent}" if self.is_sample else f"{count} of {mask.size} values" if count < 100 else percent

    def _sample(self) -> Array:
        size = self.expected.size
        if size <= SAMPLE:
            return np.arange(size)
        edges = np.linspace(0, size, SAMPLE + 1).astype(np.int64)
        spread = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        if self.actual.shape != self.shape:
            return spread
        # A sample would miss a fault that touches few values.
        first = compare(self.actual, self.expected).first_mismatch
        start = 0 if first is None else int(np.ravel_multi_index(first, self.shape))
        stop = min(start + _AROUND_FIRST_MISMATCH, size)
        return np.concatenate([spread[spread < start], np.arange(start, stop), spread[spread >= stop]])

    def _noise(self) -> Array:
        if self.step:
            return np.full(self.found.shape, _NOISE_STEPS * self.step)
        floats = [dtype for dtype in self.types if dtype.is_float]
        if len(floats) < 2:
            return np.full(self.found.shape, 0.5 * len(floats))
        magnitude = np.where(np.isfinite(self.wanted), np.abs(self.wanted), 0.0)
        rtol = default_tolerance(*floats)[0]
        typical = float(np.median(magnitude[magnitude > 0])) if magnitude.any() else 0.0
        return rtol * magnitude + min(_NOISE_SHARE * max(1.0, 1e3 * rtol), 64 * rtol) * typical
