"""What a repair finds."""

from dataclasses import dataclass

from tensorkind.checking.results import Result, TensorRange


@dataclass(frozen=True)
class OperatorHarm:
    """An operator, or a group of them between paired tensors."""

    op: str
    reference: str  # what it writes
    candidate: str
    module: str | None
    names: tuple[str, ...]  # the reference's operators, as its quantiser takes them
    share: float  # of the loss at the outputs that all of them cause, each alone
    weights_share: float  # the part of `share` that its rounded weights cause; the rest is its activations'
    added_bytes: int  # if it is kept in float
    arithmetic_share: float
    is_faulty: bool
    is_kept: bool


@dataclass(frozen=True)
class TradeOff:
    """A mix of both models, on samples that the search did not use. The figures are those of the worst output."""

    operators: int  # kept in float
    size_bytes: int  # of its weights
    arithmetic_share: float  # of the reference's, that is kept in float
    snr_db: float
    variation_snr_db: float
    top1_agreement: float | None
    kl: float | None
    meets_target: bool
    is_chosen: bool


@dataclass(frozen=True, repr=False)
class Repair:
    ok: bool  # whether a mix short of the whole reference meets the target
    target: str
    keep_float: list[str]
    harms: tuple[OperatorHarm, ...]  # in execution order
    trade_offs: tuple[TradeOff, ...]
    recalibrate: tuple[TensorRange, ...]  # the ranges that are the cause, for which recalibrating is the better remedy
    search_samples: int
    held_out_samples: int
    check: Result  # of the candidate as it is
    notes: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.ok
