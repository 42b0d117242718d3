"""Units and mixes as a repair's report gives them."""

from collections.abc import Iterator, Sequence

import numpy as np

from tensorkind.checking.pairing.structure import Structures
from tensorkind.checking.results import Result, TensorRange
from tensorkind.checking.sides.protocol import CANDIDATE, REFERENCE
from tensorkind.repairing.fidelity import Fidelity
from tensorkind.repairing.forecast import Kept
from tensorkind.repairing.harm import Harm
from tensorkind.repairing.results import OperatorHarm, TradeOff
from tensorkind.repairing.units import Unit

_WASTED_RANGE = 16  # a range this many times the real one leaves half of 8 bits unused


class Describer:
    def __init__(self, units: Sequence[Unit], structures: Structures) -> None:
        self._units, self._structures = units, structures
        self._arithmetic = sum(unit.arithmetic for unit in units) or 1

    def trade_off(self, kept: Kept, fidelity: Fidelity, *, is_chosen: bool) -> TradeOff:
        units, errors = [self._units[place] for place in kept], fidelity.errors
        is_broken = any(error.nonfinite or error.shape_conflict for error in errors)
        return TradeOff(
            operators=len({name for unit in units for name in self._names(unit)}),
            size_bytes=self._structures[CANDIDATE].graph.total_weight_bytes + sum(unit.added_bytes for unit in units),
            arithmetic_share=round(sum(map(self._arithmetic_share, units)), 12),
            snr_db=-np.inf if is_broken else min(error.snr_db for error in errors),
            variation_snr_db=-np.inf if is_broken else min(error.survival.db for error in errors),
            top1_agreement=min((e.survival.top1 for e in errors if e.survival.top1 is not None), default=None),
            kl=max((e.survival.kl for e in errors if e.survival.kl is not None), default=None),
            meets_target=fidelity.is_met and all(place in kept for place, u in enumerate(self._units) if u.is_faulty),
            is_chosen=is_chosen,
        )

    def _arithmetic_share(self, unit: Unit) -> float:
        return unit.arithmetic / self._arithmetic

    def _names(self, unit: Unit) -> tuple[str, ...]:
        """Without a clamp that the candidate has fused away, which a quantiser then leaves as it finds it."""
        ours, theirs = unit.group.spans
        is_fused = (
            len(ours.working) > 1
            and ours.working[-1].bounds
            and not any(op.bounds for op in theirs.operators if not op.activation)
        )
        operators = [op for op in ours.operators if not (is_fused and op is ours.working[-1] and not op.activation)]
        graph = self._structures[REFERENCE].graph
        return tuple(dict.fromkeys(graph.quantizer_name(operator, theirs.operators) for operator in operators))

    def harms(self, harms: Sequence[Harm], kept: Kept) -> Iterator[OperatorHarm]:
        total = sum(harm.total for harm in harms) or 1
        for place, (unit, harm) in enumerate(zip(self._units, harms, strict=True)):
            mains = [span.main for span in unit.group.spans if span.operators]
            yield OperatorHarm(
                mains[0].type,
                *unit.group.pair.names,
                module=next((main.module for main in mains if main.module), None),
                names=self._names(unit),
                share=harm.total / total,
                weights_share=harm.weights / total,
                added_bytes=unit.added_bytes,
                arithmetic_share=self._arithmetic_share(unit),
                is_faulty=unit.is_faulty,
                is_kept=place in kept,
            )


def bad_ranges(check: Result, kept: Sequence[Unit]) -> tuple[TensorRange, ...]:
    """Of the tensors that the kept units read and write, those whose range is wrong rather than too wide to help."""
    names = {pair.candidate.name for unit in kept for group in unit.groups for pair in (group.pair, *group.reads)}

    def is_wrong(found: TensorRange) -> bool:
        is_wasted = found.quantized[1] - found.quantized[0] > _WASTED_RANGE * (found.real[1] - found.real[0])
        return found.is_lost or found.is_clipped or is_wasted

    return () if check.is_invented else tuple(r for r in check.worst_ranges if r.candidate in names and is_wrong(r))
