"""Signal against error, in decibels."""

import math
from dataclasses import dataclass

import numpy as np

from tensorkind.checking.masks import without_masks
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.sketch import SKETCH_SIZE, Glimpses
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.compare import compare
from tensorkind.numerics.measures import decibels
from tensorkind.numerics.stats import Stats, stats


@dataclass(frozen=True)
class Likeness:
    """Of a pair's values over some samples."""

    signal: float = 0.0
    variation: float = 0.0  # the signal without its mean
    error: float = math.inf  # also where the shapes do not correspond

    @property
    def snr_db(self) -> float:
        return decibels(self.signal, self.error)

    @property
    def variation_db(self) -> float:
        """Minus infinity for constant tensors, whose being equal says nothing."""
        return decibels(self.variation, self.error) if self.variation else -math.inf


def likeness(pair: Pair, seen: Glimpses) -> Likeness:
    """Plain integers and strings have no distance, so there each value counts as right or wrong."""
    found, error, wrong = Stats(), 0.0, 0
    samples = [each for ours, theirs in seen if (each := pair.aligned(ours[pair.names[0]], theirs[pair.names[1]]))]
    if len(samples) < len(seen):
        return Likeness()
    if len(samples) > 1 and samples[0][0].size <= SKETCH_SIZE:  # for so few values, each call costs more than they do
        ours, theirs = (np.concatenate(side, None) for side in zip(*samples, strict=True))
        samples = [(ours, theirs)]
    for aligned in samples:
        actual, expected = without_masks(*aligned)
        compared = compare(actual, expected, rtol=0, atol=0)
        error += compared.error_energy
        wrong += compared.mismatches if pair.is_counted else compared.nan_mismatches + compared.inf_mismatches
        found = found.merge(spread_of(expected))
    if pair.is_counted:
        return Likeness(found.count, found.count * (found.min != found.max), wrong)
    signal = energy_of(found)
    return Likeness(signal, variation_of(found), error + wrong * (signal or 1) / max(found.count, 1))


def spread_of(values: Array) -> Stats:
    """Strings count, but have no range."""
    return Stats(values.size, nans=values.size) if values.dtype.kind in "OUST" else stats(values)


def variation_of(found: Stats) -> float:
    return found.std * found.std * (found.finite - 1) if found.finite else 0.0


def energy_of(found: Stats) -> float:
    return variation_of(found) + found.mean * found.mean * found.finite if found.finite else 0.0
