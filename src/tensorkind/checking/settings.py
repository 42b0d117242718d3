"""What a user can ask of a check."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from tensorkind.errors import InputError

Data = str | os.PathLike[str] | NDArray[Any]
Range = tuple[float, float]


@dataclass(frozen=True)
class Tolerance:
    """Overrides the default, which follows from the types in play."""

    atol: float | None = None
    rtol: float | None = None
    min_snr: float | None = None
    min_top1: float | None = None  # this and the next apply to outputs that are a choice
    max_kl: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (math.isnan(value) or (value < 0 and name != "min_snr")):
                raise InputError(f"{name} is {value}; expected a number{'' if name == 'min_snr' else ' of 0 or more'}.")
        if self.min_top1 is not None and self.min_top1 > 1:
            raise InputError(f"min_top1 is {self.min_top1:g}; expected a share from 0 to 1, such as 0.98.")

    @property
    def is_elementwise(self) -> bool:
        return self.atol is not None or self.rtol is not None

    @property
    def limits_values(self) -> bool:
        return self.is_elementwise or self.min_snr is not None

    @property
    def limits_choices(self) -> bool:
        return self.min_top1 is not None or self.max_kl is not None

    def __str__(self) -> str:
        return ", ".join(
            f"{name.replace('_', ' ')} {value:g}" for name, value in vars(self).items() if value is not None
        )


@dataclass(frozen=True)
class Feeding:
    """How the inputs are chosen. A name of None stands for whichever inputs fit."""

    data: Sequence[tuple[str | None, Data]] = ()
    dims: Mapping[str, int] = field(default_factory=dict)
    ranges: Mapping[str | None, Range] = field(default_factory=dict)
    samples: int | None = None
    seed: int = 0
    tokenizer: str | os.PathLike[str] | None = None
    normalize: str | tuple[Sequence[float], Sequence[float]] | None = None

    def __post_init__(self) -> None:
        if self.samples is not None and self.samples < 1:
            raise InputError(f"{self.samples} samples would compare nothing; expected 1 or more.")
        if self.seed < 0:
            raise InputError(f"The seed is {self.seed}; expected 0 or more.")
        for name, size in self.dims.items():
            if size < 0:
                raise InputError(f"Dimension {name!r} is {size}; expected 0 or more.")
        for low, high in self.ranges.values():
            if not (math.isfinite(low) and math.isfinite(high) and low <= high):
                raise InputError(f"The range {low}:{high} is not usable; expected finite LOW:HIGH with LOW <= HIGH.")

    @classmethod
    def of(
        cls,
        inputs: Data | Mapping[str, Data] | Sequence[Data | tuple[str | None, Data]] | None,
        dims: Mapping[str, int] | None,
        ranges: Range | Mapping[str, Range] | Mapping[str | None, Range] | None,
        samples: int | None,
        seed: int,
        tokenizer: str | os.PathLike[str] | None,
        normalize: str | tuple[Sequence[float], Sequence[float]] | None,
    ) -> Feeding:
        data: list[tuple[str | None, Data]]
        if isinstance(inputs, Mapping):
            data = list(inputs.items())
        elif isinstance(inputs, list | tuple):
            data = [item if isinstance(item, tuple) else (None, item) for item in inputs]
        else:
            data = [] if inputs is None else [(None, inputs)]  # type: ignore[list-item]
        named = {name: limits for name, limits in ranges.items()} if isinstance(ranges, Mapping) else {}  # noqa: C416
        return cls(
            data,
            dict(dims or {}),
            named if isinstance(ranges, Mapping | None) else {None: ranges},
            samples,
            seed,
            tokenizer,
            normalize,
        )
