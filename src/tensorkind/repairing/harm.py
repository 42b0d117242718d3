"""What each unit, and each rounding between two, alone takes from the outputs. Their own noise says little about it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkind.checking.measuring.constants import compare_constants
from tensorkind.checking.pairing.pairs import Names
from tensorkind.checking.pairing.structure import Structures
from tensorkind.checking.sides.protocol import REFERENCE
from tensorkind.jobs import Progress
from tensorkind.repairing.forecast import Kept
from tensorkind.repairing.mixture import Change
from tensorkind.repairing.units import Unit

LossOf = Callable[[Kept, Change | None], float]  # of the mix with these units in float


@dataclass(frozen=True)
class Harm:
    inner: float  # what it does beside rounding the tensors that it shares with other units
    weights: float  # the part of that which the rounding of its constants does
    written: Mapping[Names, float]  # what rounding each of those does, of the ones that it writes

    @property
    def total(self) -> float:
        return self.inner + sum(self.written.values())


def harms_of(
    units: Sequence[Unit], structures: Structures, loss_of: LossOf, progress: Progress, *, beside: Kept
) -> list[Harm]:
    """Each is the only one of the candidate's in the reference. Taken out of the candidate, others would drown it.

    What the units in `beside` end already is left out.
    """
    everything, readers = frozenset(range(len(units))), _readers(units)
    floor, harms, roundings = loss_of(everything, None), [], dict[Names, float]()

    def harm_of(kept: Kept, change: Change | None = None) -> float:
        return max(loss_of(kept, change) - floor, 0)

    for place, unit in enumerate(units):
        is_harmless = place in beside or unit.is_same or (unit.is_plain and not unit.has_weights)
        alone = 0.0 if is_harmless else harm_of(everything - {place})
        shared = (group.pair for group in unit.groups if not group.pair.is_plain and group.pair.names in readers)
        shared = (pair for pair in shared if not beside >= {place, *readers[pair.names]})
        written = {pair.names: harm_of(everything, Change(place, rounded=pair)) for pair in shared}
        roundings |= written
        inner = max(alone - sum(roundings.get(names, 0) for names in {*written, *unit.reads}), 0)
        weights = inner
        if inner and not unit.is_plain:
            transplants = (match.transplant for match in compare_constants(unit.group, structures))
            constants = {each[1]: each[2] for each in transplants if each and each[0] == REFERENCE}
            weights = min(harm_of(everything, Change(place, constants)), inner) if constants else 0.0
        harms.append(Harm(inner, weights, written))
        progress(place + 1, len(units))
    return harms


def remedies(units: Sequence[Unit], harms: Sequence[Harm]) -> Iterator[tuple[Kept, float]]:
    """A rounding lasts while its writer or its reader is the candidate's. Several readers share its harm."""
    readers = _readers(units)
    for place, harm in enumerate(harms):
        yield frozenset({place}), harm.inner
        for names, rounding in harm.written.items():
            yield from ((frozenset({place, reader}), rounding / len(readers[names])) for reader in readers[names])


def _readers(units: Sequence[Unit]) -> dict[Names, list[int]]:
    readers: dict[Names, list[int]] = {}
    for place, unit in enumerate(units):
        for names in unit.reads:
            readers.setdefault(names, []).append(place)
    return readers
