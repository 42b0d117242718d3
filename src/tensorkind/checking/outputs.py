"""Gathers what is known about each output, has it judged, and words the result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorkind.checking.inputs.dataset import Dataset
from tensorkind.checking.inspection.background import with_inspection
from tensorkind.checking.inspection.causes import causes_in
from tensorkind.checking.inspection.inspect import Inspection
from tensorkind.checking.judging.outputs import Background, Ruling, cannot_hold_scores, judge_output
from tensorkind.checking.judging.status import Verdict
from tensorkind.checking.masks import without_masks
from tensorkind.checking.measuring.figures import OutputError
from tensorkind.checking.measuring.output_loss import OutputLoss, Watched
from tensorkind.checking.measuring.precision import Lineage, lineages
from tensorkind.checking.measuring.ranges import holds_scores
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.results import OutputResult
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sides.protocol import Seen, Sides
from tensorkind.models.graph import PRODUCTS, Role
from tensorkind.numerics.explain import Cause


class OutputJudge:
    """`untouched` holds the plain outputs of the worst samples, first those on which the inspection paired tensors."""

    def __init__(
        self, sides: Sides, dataset: Dataset, tolerance: Tolerance, inspection: Inspection | None, untouched: Seen
    ) -> None:
        self._sides, self._dataset, self._tolerance = sides, dataset, tolerance
        self._inspection, self._untouched = inspection, untouched
        self._lineages = [lineages(side.graph) for side in sides]

    def results(self, outputs: Sequence[Watched], losses: Sequence[OutputLoss]) -> Iterator[OutputResult]:
        errors = [loss.figures(watched) for watched, loss in zip(outputs, losses, strict=True)]
        varying = [watched.pair for watched, error in zip(outputs, errors, strict=True) if error.varies]
        for watched, loss, error in zip(outputs, losses, errors, strict=True):
            pair, survival = watched.pair, error.survival
            background = self._background(pair, is_seen=not error.varies and self._is_covered(pair, varying))
            ruling = judge_output(error, background, self._tolerance)
            is_ranked = loss.sums.samples > 1 and not loss.identical
            has_no_distance = error.shape_conflict or (error.nonfinite and not loss.sums.error)
            yield OutputResult(
                *pair.names,
                verdict=Verdict.IDENTICAL if loss.identical and ruling.verdict.passes else ruling.verdict,
                identical=loss.identical,
                max_abs_error=math.nan if has_no_distance else loss.max_abs_error,
                snr_db=math.nan if has_no_distance else error.snr_db,
                tolerance=ruling.rule,
                mapping=pair.describe(),
                is_low_precision=background.is_rounded,
                variation_snr_db=math.nan if has_no_distance or error.is_exact else survival.db,
                worst_sample=self._dataset.name(loss.worst[1]) if is_ranked else None,
                worst_snr_db=loss.worst[0] if is_ranked else None,
                top1_agreement=survival.top1,
                kl=survival.kl,
                cosine=None if has_no_distance else survival.cosine,
                reference_accuracy=survival.accuracy and survival.accuracy[0],
                candidate_accuracy=survival.accuracy and survival.accuracy[1],
                causes=tuple(self._causes(pair, loss, error, background, ruling)),
            )

    def _lineage(self, pair: Pair) -> list[Lineage]:
        return [found.get(name, Lineage()) for found, name in zip(self._lineages, pair.names, strict=True)]

    def _background(self, pair: Pair, *, is_seen: bool) -> Background:
        ours, theirs = self._lineage(pair)
        bits = [ours.precision, theirs.precision, *(end.grid.precision for end in pair.ends)]
        bits += [side.recorded.precision for side in self._sides if side.recorded]
        are_known = all(side.graph.operators for side in self._sides)
        is_random = are_known and bool(ours.chance) != bool(theirs.chance)
        known = Background(min(bits), self._dataset.is_invented, is_seen=is_seen, is_random=is_random)
        if not self._inspection:
            is_lost = cannot_hold_scores(pair.candidate.grid.step) and pair.reference.grid != pair.candidate.grid
            is_lost = is_lost and any(
                holds_scores(s.graph, name) for s, name in zip(self._sides, pair.names, strict=True)
            )
            return replace(known, loss_db=0.0) if is_lost else known
        found = with_inspection(known, pair, self._inspection, self._untouched[: len(self._inspection.seen)])
        return replace(found, is_seen=found.is_seen or (is_seen and not found.statuses))

    def _is_covered(self, pair: Pair, varying: Sequence[Pair]) -> bool:
        """Whether it cannot vary, or all the layers behind it are also behind outputs that do."""
        side = int(not self._sides[0].graph.operators)
        graph, name = self._sides[side].graph, pair.names[side]
        if name in graph.producers and name not in graph.activations:
            return True
        layers, shown = (
            {op.index for op in graph.upstream(names)[0] if op.role in (*PRODUCTS, Role.LOOKUP)}
            for names in ([name], [each.names[side] for each in varying])
        )
        return bool(varying) and layers <= shown

    def _causes(
        self, pair: Pair, loss: OutputLoss, error: OutputError, background: Background, ruling: Ruling
    ) -> Iterator[Cause]:
        if loss.shape_conflict:
            yield Cause("shape", loss.shape_conflict)
            return
        if background.is_random:
            role, chance = next(
                (r, each.chance)
                for r, each in zip(("reference", "candidate"), self._lineage(pair), strict=True)
                if each.chance
            )
            yield Cause("random", f"only the {role} draws random numbers, in {chance.type}")
            return
        if background.is_fused and (not ruling.verdict.passes or background.is_rounded):
            yield Cause("fused", "the difference shows only in the fused graph: exposing inner tensors removes it")
        if ruling.is_untested:
            yield Cause(
                "untested", "it is lost to clipping here; only real inputs can show whether the ranges are wrong"
            )
        elif ruling.verdict is Verdict.INCONCLUSIVE and error.varies and error.candidate_varies and error.has_numbers:
            yield Cause("unjudged", "its error could be rounding or a fault, and no look at the operators tells which")
        elif ruling.verdict is Verdict.INCONCLUSIVE:
            state = "NaN" if not error.has_numbers else "empty" if not loss.sums.numbers else "constant"
            where = "in the candidate" if error.varies else "on both sides"
            yield Cause("blank", f"it is {state} {where}; choose other inputs with --input, --range or --dim")
        elif not ruling.verdict.passes:
            aligned = [pair.aligned(ours[pair.names[0]], theirs[pair.names[1]]) for ours, theirs in self._untouched]
            samples = [without_masks(*each) for each in aligned if each]
            scope = f" (on {len(samples)} of {loss.sums.samples} samples)" * (len(samples) < loss.sums.samples)
            yield from (
                Cause(cause.kind, cause.text + scope) for cause in (causes_in(pair, samples) if samples else ())
            )


def lost_output(name: str) -> OutputResult:
    remedy = f"pair it with --pair {name}=NAME, or skip it with --pair {name}="
    return _absent(name, f"the candidate has no such output; {remedy}")


def lost_signature(key: str) -> OutputResult:
    return _absent(key, f"the candidate has no signature {key!r}; --signature KEY checks one alone")


def misshapen_tensor(name: str) -> OutputResult:
    """One that a dump holds under the model's own name."""
    cause = Cause("shape", "the dump holds it in a shape or type that does not correspond to the model's")
    return OutputResult(name, name, Verdict.DIFFER, False, math.nan, math.nan, "the same shape", causes=(cause,))


def _absent(name: str, text: str) -> OutputResult:
    return OutputResult(
        name, None, Verdict.DIFFER, False, math.nan, math.nan, "present", causes=(Cause("missing", text),)
    )


def refused_output(name: str, cause: Cause) -> OutputResult:
    """One that the candidate does not get as far as."""
    return OutputResult(name, name, Verdict.DIFFER, False, math.nan, math.nan, "it runs", causes=(cause,))
