"""Recognises 8-bit products whose pairs are summed in 16 bits, as on x86 processors without VNNI."""

from collections.abc import Sequence

import numpy as np

from tensorkind.checking.inspection.findings import Finding
from tensorkind.checking.judging.thresholds import HALVED_DB
from tensorkind.checking.measuring.constants import operators_behind
from tensorkind.checking.measuring.cuts import Cuts, Window
from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.pairing.structure import Structures
from tensorkind.checking.results import Example
from tensorkind.models.constants import Use
from tensorkind.models.graph import Role
from tensorkind.numerics.compare import compare
from tensorkind.numerics.explain import Cause
from tensorkind.numerics.measures import decibels

SATURATION = Cause(
    "saturation",
    "its u8 by s8 products saturate in 16 bits, as on x86 without VNNI; "
    "quantise the weights to 7 bits (reduce_range), or to uint8",
)
_SAFE_CODE = 64  # 2 * 255 * 64 still fits


def may_saturate(finding: Finding, structures: Structures) -> bool:
    """Whether its weights are right, and either side multiplies 8-bit values by signed ones of over 7 bits."""
    is_8_bit = finding.rounding.inner_precision == 8 or any(r.coarser.precision == 8 for r in finding.group.reads)
    if not is_8_bit or any(constant.status.is_named for constant in finding.constants):
        return False
    weights = (
        constant.codes
        for structure, span in zip(structures, finding.group.spans, strict=True)
        for operator in operators_behind(structure, span)
        if operator.role is Role.DOT
        for constant in structure.graph.constants_of(operator)
        if constant.use is Use.WEIGHTS
    )
    return any(c is not None and c.dtype == np.int8 and max(-int(c.min()), int(c.max())) > _SAFE_CODE for c in weights)


def with_lower_codes(window: Window, group: Group, cuts: Cuts) -> Window:
    """The group alone, with what it reads moved into the lower half of its range, where no pair can saturate."""
    leads = [(sample, dict(values)) for sample, values in window.leads]
    for _, values in leads:
        for read in (read for read in group.reads if not read.coarser.is_exact):
            end = read.ends[cuts.lead]
            real = end.encoding.real(values[end.name])
            low = read.limits[0] if read.coarser.step else real.min(initial=0)
            lowered = np.array((np.clip(real, *read.limits) + low) / 2, real.dtype)
            if real.size and not read.coarser.step:  # a scale that is chosen at run time has to stay
                lowered.flat[real.argmax()] = real.max()
            values[end.name] = end.encoding.store(lowered)
    return Window([group], window.sizers, leads)


def is_gone_with_lower_codes(usual: Sequence[Example], lowered: Sequence[Example]) -> bool:
    """Halving the inputs halves the error of any other fault in a product. This one has to lose more."""
    before, after = (sum(compare(each.actual, each.expected).error_energy for each in s) for s in (usual, lowered))
    return any(np.ptp(each.expected) for each in lowered) and decibels(before, after) > 1.5 * HALVED_DB
