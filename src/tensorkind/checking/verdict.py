"""Judges the outputs of the untouched models, in the light of what their operators were found to do."""

import math
from collections.abc import Sequence

from tensorkind.checking.encoding import TRANSPARENT
from tensorkind.checking.inner.matching import accumulated_db
from tensorkind.checking.inner.search import Inspection
from tensorkind.checking.links import Link
from tensorkind.checking.results import Layer, OutputResult, Status, Verdict
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides import Side, Values
from tensorkind.checking.tally import OutputTally, decibels
from tensorkind.models.graph import Graph, Role
from tensorkind.numerics.explain import Cause, explain

# The SNR that an output must reach, by the significant bits of the coarsest values in either model.
_FLOORS_DB = ((53, 160.0), (24, 60.0), (16, 30.0), (11, 30.0), (8, 12.0), (0, 6.0))
_FULL_PRECISION = 24
# Healthy operators excuse a noisy output, but not one that has lost its signal.
_SIGNAL_LOST_DB = 3.0
_FUSED_ONLY_DB, _NEGLIGIBLE_DB = 20.0, 100.0


def floor_db(precision: float) -> float:
    return next(floor for bits, floor in _FLOORS_DB if precision >= bits)


class OutputJudge:
    """`untouched` holds the plain outputs for the samples that the inspection paired tensors on."""

    def __init__(
        self,
        sides: Sequence[Side],
        tolerance: Tolerance,
        inspection: Inspection | None,
        untouched: Sequence[tuple[Values, Values]],
    ) -> None:
        self._precision, self._tolerance = min(side.precision for side in sides), tolerance
        self._graphs = [side.graph for side in sides]
        self._inspection, self._untouched = inspection, untouched
        self._layers = {layer.candidate: layer for layer in inspection.layers} if inspection else {}
        self._jumpy = set().union(*(s.follows([Role.DISCRETE]) for s in inspection.structures)) if inspection else set()

    def judge(self, link: Link, tally: OutputTally, worst_sample: str) -> OutputResult:
        ok, rule = self._within_tolerance(link, tally)
        causes = []
        if tally.shape_conflict:
            ok = False
            causes.append(Cause("shape", tally.shape_conflict))
        elif self._is_healthy(link):
            if self._is_fused_only(link):
                causes.append(
                    Cause("fused", "the difference shows only in the fused graph: exposing inner tensors removes it")
                )
            elif not (ok or self._tolerance or tally.nonfinite_mismatches) and self._is_accumulated_rounding(link):
                ok, rule = True, "rounding in each operator"
        aligned = link.aligned(*(side[name] for side, name in zip(self._untouched[0], link.names, strict=True)))
        if not ok and aligned:
            causes += explain(*aligned, step=link.coarser.step or None)
        return OutputResult(
            *link.names,
            ok=ok,
            identical=tally.identical,
            max_abs_error=math.nan if tally.shape_conflict else tally.max_abs_error,
            snr_db=math.nan if tally.shape_conflict else tally.snr_db,
            tolerance=rule,
            mapping=link.describe(),
            worst_sample=worst_sample if tally.samples > 1 and not tally.identical else None,
            worst_snr_db=tally.worst[0] if tally.samples > 1 and not tally.identical else None,
            top1_agreement=tally.same_top / tally.rows if tally.rows else None,
            causes=tuple(causes),
        )

    def _within_tolerance(self, link: Link, tally: OutputTally) -> tuple[bool, str]:
        is_finite, asked = not tally.nonfinite_mismatches, self._tolerance
        is_countable = bool(tally.error or not tally.mismatches)  # strings have no distance
        if asked:
            ok = not (asked.is_elementwise and tally.mismatches) and (
                asked.min_snr is None or tally.snr_db >= asked.min_snr
            )
            return ok and is_finite and is_countable, str(asked)
        if link.coarser.is_exact:
            return not tally.mismatches, "equal"
        precision = min(self._precision, *(end.grid.precision for end in link.ends))
        floor = floor_db(precision)
        if precision <= 8 and any(map(_is_softmax, self._graphs, link.names)):
            floor /= 2
        # At full precision no sample may stand out; quantisation noise varies too much from one to the next for that.
        worst = decibels(tally.signal / tally.samples, tally.largest_sample_error)
        snr = worst if precision >= _FULL_PRECISION else tally.snr_db
        return is_finite and (snr >= floor or tally.max_abs_error <= 1.01 * link.coarser.step), f"SNR ≥ {floor:g} dB"

    def _ancestors(self, link: Link) -> list[Layer]:
        found, pending = {}, [link.candidate.name]
        while pending:
            if (name := pending.pop()) in self._layers and name not in found:
                found[name] = self._layers[name]
                pending += found[name].reads
        return list(found.values())

    def _is_healthy(self, link: Link) -> bool:
        ancestors = self._ancestors(link)
        excusable = (Status.EXACT, Status.ROUNDING, *([Status.CLOSE] if self._precision < _FULL_PRECISION else []))
        return bool(ancestors) and all(layer.status in excusable for layer in ancestors)

    def _is_fused_only(self, link: Link) -> bool:
        assert self._inspection
        plain, exposed = (accumulated_db(link, results) for results in (self._untouched, self._inspection.seen))
        if link.coarser.is_exact or link.candidate.name in self._jumpy or link.reference.name in self._jumpy:
            # Here a fused kernel's rounding can flip a decision, unless nothing at all differs once it is gone.
            return math.isinf(exposed) and exposed > plain and self._precision >= _FULL_PRECISION
        return exposed > plain + _FUSED_ONLY_DB and plain < _NEGLIGIBLE_DB

    def _is_accumulated_rounding(self, link: Link) -> bool:
        assert self._inspection
        if link.candidate.name in self._jumpy or link.reference.name in self._jumpy:
            return True
        if self._precision >= _FULL_PRECISION:
            return False
        # A softmax or a sigmoid magnifies what noise reaches it, so its input is what must have kept the signal.
        groups = {group.link.candidate.name: group for group in self._inspection.groups}
        group = groups[link.candidate.name]
        while (
            len(group.reads) == 1
            and not group.has(Role.SOFTMAX, Role.CURVE, Role.DOT)
            and group.reads[0].candidate.name in groups
        ):
            group = groups[group.reads[0].candidate.name]
        witnesses = group.reads if group.has(Role.SOFTMAX, Role.CURVE) and not group.has(Role.DOT) else (link,)
        return all(accumulated_db(witness, self._inspection.seen) >= _SIGNAL_LOST_DB for witness in witnesses)


def _is_softmax(graph: Graph, name: str) -> bool:
    """It turns a little noise in near-tied scores into a lot."""
    for operator in reversed(graph.upstream([name])[0]):
        if operator.role not in TRANSPARENT:
            return operator.role is Role.SOFTMAX
    return False


def missing_output(name: str) -> OutputResult:
    cause = Cause(
        "missing", f"the candidate has no such output; pair it with --pair {name}=NAME, or skip it with --pair {name}="
    )
    return OutputResult(name, None, False, False, math.nan, math.nan, "present", "", causes=(cause,))


def verdict_of(outputs: Sequence[OutputResult], layers: Sequence[Layer]) -> Verdict:
    statuses = {layer.status for layer in layers}
    if Status.FAULT in statuses or not all(output.ok for output in outputs):
        return Verdict.DIFFER
    if Status.CLOSE in statuses:
        return Verdict.CLOSE
    is_exact = all(layer.status is Status.EXACT and layer.accumulated_snr_db == math.inf for layer in layers)
    return Verdict.IDENTICAL if is_exact and all(output.identical for output in outputs) else Verdict.AGREE
