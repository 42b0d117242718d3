"""The words in which a check answers."""

from enum import StrEnum


class Verdict(StrEnum):
    """From best to worst."""

    IDENTICAL = "identical"
    AGREE = "agree"
    CLOSE = "close"
    INCONCLUSIVE = "inconclusive"
    LOSSY = "lossy"
    DIFFER = "differ"

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)

    @property
    def passes(self) -> bool:
        return self.rank <= Verdict.CLOSE.rank

    @property
    def exit_status(self) -> int:
        return 0 if self.passes else 2 if self is Verdict.INCONCLUSIVE else 1


class Status(StrEnum):
    """Of one operator or constant, from best to worst."""

    EXACT = "exact"
    ROUNDING = "rounding"
    UNJUDGED = "unjudged"  # it is random, showed no values, or is too noisy or too little paired for a fault to show
    CLOSE = "close"
    FAULT = "fault"

    @property
    def rank(self) -> int:
        return list(Status).index(self)

    @property
    def is_healthy(self) -> bool:
        return self in (Status.EXACT, Status.ROUNDING)

    @property
    def is_named(self) -> bool:
        return self in (Status.CLOSE, Status.FAULT)
