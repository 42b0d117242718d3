"""What a check finds."""

import math
from dataclasses import dataclass, field

from tensorkind.checking.judging.status import Status, Verdict
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.explain import Cause


@dataclass(frozen=True)
class SideSummary:
    model: str
    kernels: str
    operators: int  # those that depend on the inputs' values
    operators_judged: int
    tensors: int  # inner tensors that can be observed
    tensors_paired: int
    observer_effect: float | None  # the largest change of an output that exposing inner tensors caused


@dataclass(frozen=True)
class InputSummary:
    reference: str | None
    candidate: str | None
    dtype: str
    shape: tuple[int, ...]
    values: str  # what was fed, in words
    mapping: str  # how the candidate's input differs


@dataclass(frozen=True)
class OutputResult:
    reference: str
    candidate: str | None  # None if the candidate lacks this output
    verdict: Verdict
    identical: bool
    max_abs_error: float
    snr_db: float
    tolerance: str
    mapping: str = ""
    is_low_precision: bool = False
    variation_snr_db: float = math.nan  # against how much the reference varies, part by part
    worst_sample: str | None = None
    worst_snr_db: float | None = None
    top1_agreement: float | None = None  # this and the next are for a choice, such as a class or a token
    kl: float | None = None
    cosine: float | None = None  # for any other output
    reference_accuracy: float | None = None
    candidate_accuracy: float | None = None
    causes: tuple[Cause, ...] = ()

    @property
    def ok(self) -> bool:
        return self.verdict.passes


@dataclass(frozen=True)
class TensorRange:
    """A tensor that only one side quantises so, on the first samples that were examined."""

    op: str
    reference: str
    candidate: str
    is_part: bool  # the reference's tensor is one of several that are joined into this one
    real: tuple[float, float]
    quantized: tuple[float, float]
    step: float
    clipped_share: float
    snr_db: float  # its variation against what this quantisation alone takes from it
    is_clipped: bool  # clipping takes more than rounding
    is_lost: bool  # it lies wholly below a step, or is clipped within a range that is known without data


@dataclass(frozen=True)
class Example:
    """An operator's worst sample."""

    sample: str
    actual: Array  # real values, in the candidate's layout
    expected: Array
    reference_values: dict[str, Array]  # stored values that it reads and writes, by tensor name
    candidate_values: dict[str, Array]


@dataclass(frozen=True)
class Layer:
    """An operator, or a group of them between paired tensors. `reference` and `candidate` name what it writes."""

    op: str
    reference: str
    candidate: str
    status: Status
    max_abs_error: float  # its own error: both sides were given the same inputs
    snr_db: float
    explained_snr_db: float  # what rounding in the types involved would give
    accumulated_snr_db: float  # with the errors of everything before it
    node: str
    inner: str | None  # what `op` writes, if it lies inside a branch or a loop
    operators: tuple[str, ...]
    reference_operators: tuple[str, ...]
    reads: tuple[str, ...]  # the candidate's paired tensors that it reads
    shape: tuple[int, ...]
    step: float | None  # the scale, if it is quantised
    clipped_share: float
    module: str | None = None  # the path of the module or layer, if either side knows it
    source: str | None = None  # and the line of the user's code
    reference_float64_db: float | None = None  # each side's SNR against the reference's operator in float64
    candidate_float64_db: float | None = None
    causes: tuple[Cause, ...] = ()
    example: Example | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Discovery:
    """Inputs of the search on which the models part."""

    kind: str
    verdict: Verdict
    inputs: str  # what is special about them, in words
    text: str  # what happens there
    flags: tuple[str, ...] = ()  # those that feed such inputs; without any, the same command repeats it


@dataclass(frozen=True, repr=False)
class Result:
    verdict: Verdict
    reference: SideSummary
    candidate: SideSummary
    samples: int
    seed: int
    is_invented: bool  # the inputs are not real data
    inputs: tuple[InputSummary, ...]
    outputs: tuple[OutputResult, ...]
    layers: tuple[Layer, ...]  # in execution order
    ranges: tuple[TensorRange, ...]
    compared: int  # tensor pairs
    notes: tuple[str, ...]
    tried: tuple[str, ...] = ()  # by the search, in words
    discoveries: tuple[Discovery, ...] = ()  # the worst first. If it is `differ`, all the rest is about its inputs

    @property
    def ok(self) -> bool:
        return self.verdict.passes

    @property
    def faults(self) -> tuple[Layer, ...]:
        """The operators that are plainly wrong or, if there are none, those that differ by more than rounding."""
        return self.with_status(Status.FAULT) or self.with_status(Status.CLOSE)

    @property
    def noisiest(self) -> tuple[Layer, ...]:
        """The healthy operators of a quantised or low-precision model, by the noise that they add."""
        noisy = (layer for layer in self.with_status(Status.ROUNDING) if layer.snr_db < _AUDIBLE_DB)
        return tuple(sorted(noisy, key=lambda layer: layer.snr_db))

    @property
    def worst_ranges(self) -> tuple[TensorRange, ...]:
        """Where the signal went: the first tensors that lose all of it, then those that lose the most."""
        return tuple(sorted(self.ranges, key=lambda found: -math.inf if found.is_lost else found.snr_db))

    def with_status(self, status: Status) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if layer.status is status)

    def __bool__(self) -> bool:
        """So that `assert check(a, b)` cannot pass for models that differ."""
        return self.ok


_AUDIBLE_DB = 90  # float16 rounding leaves less than this, and float32 far more
