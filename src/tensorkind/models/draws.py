"""The numbers that stand in for random ones, so that two models can be given the same."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

PERIOD = 16_381  # a prime, so that they repeat in step with no axis


def draws(distribution: Literal["normal", "uniform"], ordinal: int) -> NDArray[Any]:
    """For a model's `ordinal`th random operator in execution order. Its ith value is made from `draws[i % PERIOD]`."""
    random = np.random.default_rng(ordinal)
    return random.standard_normal(PERIOD, np.float32) if distribution == "normal" else random.random(PERIOD, np.float32)
