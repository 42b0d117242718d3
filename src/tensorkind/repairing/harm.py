"""What each unit alone takes from the outputs. An operator's own noise says little about that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkind.checking.measuring.constants import compare_constants
from tensorkind.checking.pairing.structure import Structures
from tensorkind.checking.sides.protocol import REFERENCE
from tensorkind.jobs import Progress
from tensorkind.repairing.mixture import Constants
from tensorkind.repairing.units import Unit

# The loss of the mix with these units in float, one of them perhaps with other constants.
LossOf = Callable[[frozenset[int], tuple[int, Constants] | None], float]


@dataclass(frozen=True)
class Harm:
    total: float = 0.0
    weights: float = 0.0  # the part of it that the rounding of its constants alone does


def harms_of(units: Sequence[Unit], structures: Structures, loss_of: LossOf, progress: Progress) -> list[Harm]:
    """Each is the only one of the candidate's in the reference. Taken out of the candidate, others would drown it."""
    everything = frozenset(range(len(units)))
    floor, harms = loss_of(everything, None), []
    for place, unit in enumerate(units):
        total = 0.0 if unit.is_same else max(loss_of(everything - {place}, None) - floor, 0)
        transplants = (match.transplant for match in compare_constants(unit.group, structures)) if total else ()
        rounded = {each[1]: each[2] for each in transplants if each and each[0] == REFERENCE}
        weights = max(loss_of(everything, (place, rounded)) - floor, 0) if rounded else 0.0
        harms.append(Harm(total, min(weights, total)))
        progress(place + 1, len(units))
    return harms
