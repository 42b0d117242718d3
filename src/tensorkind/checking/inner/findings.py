"""From own errors to a status for each operator, with the kind of fault where the numbers show it."""

import math
from collections import Counter
from collections.abc import Sequence

from tensorkind.checking.inner.own_error import OwnError
from tensorkind.checking.inner.structure import POINTWISE, PRODUCTS
from tensorkind.checking.results import Layer, Status
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.tally import decibels
from tensorkind.models.graph import Role
from tensorkind.numerics.explain import Cause, explain

# An operator is plainly wrong if its error is this many times what rounding explains, and also large enough to matter.
_PLAIN_SEVERITY = 2.0
_PLAIN_SNR_DB, _PLAIN_PEAK_SHARE = 60.0, 1e-2
# Noise overshoots calibrated ranges, so clipping counts only if it is this heavy even on the mildest sample.
_FAULTY_CLIPPING_DB, _SUSPECT_CLIPPING_DB = 12.0, 26.0
_WIDE_GROUP_DB, _WIDE_GROUP_SEVERITY = 12.0, 3.0
_VISIBLE_BIAS, _UNUSED_RANGE = 0.1, 0.25
_MOST_EXPLAINED = 16


def is_suspect(own: OwnError) -> bool:
    return not own.group.has(Role.RANDOM) and (own.severity > 1 or _clipping_db(own) < _SUSPECT_CLIPPING_DB)


def _clipping_db(own: OwnError) -> float:
    return own.mildest_clipping_db if own.clipped else math.inf


def status_of(own: OwnError) -> Status:
    if own.group.has(Role.RANDOM) or not (own.values or own.shape_conflict):
        return Status.UNJUDGED
    if not is_suspect(own):
        if own.group.is_wide and own.group.is_whole_model and own.unequal:
            return Status.UNJUDGED
        return Status.ROUNDING if own.unequal or own.clipped else Status.EXACT
    if math.isinf(own.severity) and (own.nonfinite or own.shape_conflict or own.group.link.coarser.is_exact):
        return Status.FAULT
    if own.group.is_wide:
        is_plain = own.snr_db < _WIDE_GROUP_DB or (own.severity > _WIDE_GROUP_SEVERITY and not own.group.is_whole_model)
        return Status.FAULT if is_plain else Status.UNJUDGED if own.group.is_whole_model else Status.CLOSE
    matters = own.snr_db < _PLAIN_SNR_DB or own.max_abs_error > _PLAIN_PEAK_SHARE * own.peak
    is_plain = (own.severity > _PLAIN_SEVERITY and matters) or _clipping_db(own) < _FAULTY_CLIPPING_DB
    return Status.FAULT if is_plain else Status.CLOSE


def _requantized(errors: Sequence[OwnError]) -> set[tuple[str, str]]:
    """The few tensors whose scale or zero point differs, between two models that otherwise share them."""
    links = [own.group.link for own in errors if all(end.grid.step for end in own.group.link.ends)]
    shared = [link for own in errors for link in own.group.reads if all(end.grid.step for end in link.ends)]
    same = {
        link.names for link in (*links, *shared) if _same_grid(link.reference.grid.limits, link.candidate.grid.limits)
    }
    odd = {link.names for link in links} - same
    return odd if len(same) >= 2 * len(odd) and any(own.group.same_weights for own in errors) else set()


def _same_grid(ours: tuple[float, float], theirs: tuple[float, float]) -> bool:
    return all(abs(a - b) <= 1e-4 * (ours[1] - ours[0]) for a, b in zip(ours, theirs, strict=True))


def layers_from(
    errors: Sequence[OwnError], accumulated_db: Sequence[float], tolerance: Tolerance, *, same_kernels: bool
) -> tuple[Layer, ...]:
    statuses = {own.group.link.names: status_of(own) for own in errors}
    requantized = _requantized(errors)
    misread = {
        read.names for own in errors if statuses[own.group.link.names] is Status.FAULT for read in own.group.reads
    }
    # The same kernels round alike, so between two copies of a model even a small difference has another cause.
    are_copies = same_kernels and 2 * Counter(statuses.values())[Status.EXACT] >= len(errors)
    layers = []
    explained = 0
    for own, accumulated in zip(errors, accumulated_db, strict=True):
        group, link = own.group, own.group.link
        status, causes = statuses[link.names], []
        if link.names in requantized and (status is not Status.EXACT or link.names in misread):
            causes.append(
                Cause("quantization", f"it is quantised as {link.candidate.grid}, against {link.reference.grid}")
            )
            does_harm = link.names in misread or own.worst_clipping_db < _SUSPECT_CLIPPING_DB
            status = Status.FAULT if does_harm or status is Status.FAULT else Status.CLOSE
        elif status is Status.ROUNDING and (subtle := _beneath_the_noise(own)):
            status, causes = Status.CLOSE, [subtle]
        elif status is Status.ROUNDING and are_copies and group.is_mirrored and own.unequal:
            status = Status.CLOSE
            causes = [Cause("operators", "the same kernels give other values, so its constants or attributes differ")]
        if status is Status.FAULT and tolerance and _is_tolerated(own, tolerance):
            status = Status.CLOSE
        is_named = status in (Status.FAULT, Status.CLOSE)
        if is_named:
            explained += 1
            causes = (
                _causes(
                    own,
                    with_values=explained <= _MOST_EXPLAINED
                    or (status is Status.FAULT and explained <= 4 * _MOST_EXPLAINED),
                )
                + causes
            )
        elif own.evidence and link.is_plain and link.coarser.step:
            causes = [cause for cause in _causes(own, with_values=True) if cause.kind in ("ties", "truncation")]
        main = group.spans[1].main
        layers.append(
            Layer(
                op=main.type,
                reference=link.reference.name,
                candidate=link.candidate.name,
                status=status,
                max_abs_error=own.max_abs_error,
                snr_db=own.snr_db,
                explained_snr_db=decibels(own.signal, own.explained),
                accumulated_snr_db=accumulated,
                node=main.name,
                operators=tuple(operator.type for operator in group.spans[1].operators),
                reference_operators=tuple(operator.type for operator in group.spans[0].operators),
                reads=tuple(read.candidate.name for read in group.reads),
                shape=own.shape,
                step=link.coarser.step or None,
                clipped_share=own.clipped / max(own.values, 1),
                causes=tuple(causes),
                evidence=own.evidence if is_named else None,
            )
        )
    return tuple(layers)


def _beneath_the_noise(own: OwnError) -> Cause | None:
    """Slips whose effect is as small as quantisation noise, but which no quantiser makes."""
    group, (low, high) = own.group, own.group.link.limits
    is_twin = len(group.spans[0].having(*PRODUCTS)) == len(group.spans[1].having(*PRODUCTS)) == 1
    if is_twin and min(group.biases) == 0 and max(group.biases) > _VISIBLE_BIAS * math.sqrt(own.error / own.values):
        return Cause("offset", f"only the {'reference' if group.biases[0] else 'candidate'} adds a bias")
    is_symmetric = abs(low + high) <= 2 * group.link.coarser.step
    unused = max(own.low - low, high - own.high) / (high - low) if own.clipped and not is_symmetric else 0
    if unused > _UNUSED_RANGE and min(-own.low, own.high) == 0:
        return Cause(
            "clipping",
            f"it clips at one end of its range, {low:.4g} to {high:.4g}, and never uses {unused:.0%} at the other",
        )
    return None


def _is_tolerated(own: OwnError, tolerance: Tolerance) -> bool:
    snr_db = min(own.snr_db, _clipping_db(own))
    is_broken = own.nonfinite or own.shape_conflict or own.beyond_tolerance
    return not is_broken and (tolerance.min_snr is None or snr_db >= tolerance.min_snr)


def _causes(own: OwnError, *, with_values: bool) -> list[Cause]:
    link, causes = own.group.link, []
    if own.shape_conflict:
        causes.append(Cause("shape", "its shape does not correspond to the reference's"))
    if own.evidence and with_values:
        limits = link.limits if math.isfinite(link.limits[0]) else None
        causes += explain(own.evidence.actual, own.evidence.expected, step=link.coarser.step or None, limits=limits)
    if _clipping_db(own) < _SUSPECT_CLIPPING_DB and not any(cause.kind == "clipping" for cause in causes):
        low, high = link.limits
        causes.append(
            Cause(
                "clipping", f"{own.clipped / own.values:.1%} of values are clipped at the range {low:.4g} to {high:.4g}"
            )
        )
    if not causes and own.error <= own.explained and own.peak_severity > 1:
        causes.append(
            Cause("outliers", f"a few values are off by {own.peak_severity:.3g} times what rounding explains")
        )
    ours, theirs = (Counter(operator.type for operator in span.having(*POINTWISE)) for span in own.group.spans)
    if own.group.spans[0].operators and own.group.spans[0].main.type == own.group.spans[1].main.type:
        causes += [Cause("operators", f"only the reference applies {name}") for name in ours - theirs]
        causes += [Cause("operators", f"only the candidate applies {name}") for name in theirs - ours]
    return causes
