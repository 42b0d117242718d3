"""Gives a module the numbers of `models.draws` in place of random ones."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from tensorkind.models.calls import Call
from tensorkind.models.draws import draws
from tensorkind.models.torch.operators import arguments_of
from tensorkind.models.torch.tape import Mode, operator_name

DISTRIBUTIONS: dict[str, Literal["normal", "uniform"]] = {
    **dict.fromkeys(("randn", "randn_like", "normal"), "normal"),
    **dict.fromkeys(("rand", "rand_like", "uniform"), "uniform"),
}


class FixedDraws(Mode):
    """For one call."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), operator_name(func)
        if name.rstrip("_") not in DISTRIBUTIONS:
            return result
        numbers = np.resize(draws(DISTRIBUTIONS[name.rstrip("_")], self.count), result.shape)
        self.count += 1
        values, given = (
            torch.from_numpy(numbers).to(result.device, result.dtype),
            arguments_of(Call(func, args, kwargs or {}, ())),
        )
        if "std" in given:
            values = values * given["std"] + given["mean"]
        elif "to" in given:
            values = values * (given["to"] - given["from"]) + given["from"]
        return result.copy_(values) if name.endswith("_") else values
