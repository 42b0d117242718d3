"""Runs the probes through both untouched models, and keeps those on which the outputs part."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tensorkind.checking.exploring.probes import Probe
from tensorkind.checking.inputs.planning import Plan
from tensorkind.checking.judging.parting import Aim, do_part
from tensorkind.checking.masks import without_masks
from tensorkind.checking.measuring.figures import Gap
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.pairing.refitting import refitted
from tensorkind.checking.request import Stages
from tensorkind.checking.sides.protocol import CANDIDATE, REFERENCE, Seen, Sides, Values, started, take_turns
from tensorkind.checking.windows.scratch import Scratch
from tensorkind.errors import LESS_MEMORY, ModelError
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.compare import compare


@dataclass(frozen=True)
class Parting:
    probe: Probe
    gaps: Sequence[tuple[Pair, Gap]] = ()  # of the outputs that part
    refusal: str | None = None  # why the candidate did not run


def gap_of(pair: Pair, results: Seen) -> Gap:
    gap = Gap(resolution=pair.coarser.step, eps=pair.coarser.eps, is_exact=pair.is_counted)
    for ours, theirs in ((ours[pair.names[0]], theirs[pair.names[1]]) for ours, theirs in results):
        if not (aligned := refitted(pair, ours.shape, theirs.shape).aligned(ours, theirs)):
            return replace(gap, shape_conflict=True, identical=False)
        found = compare(*without_masks(*aligned), rtol=0, atol=0)
        gap = gap.with_sample(found)
    return gap


class Search:
    """The reference leads, since what is tried next depends on what it takes. The candidate follows a probe behind."""

    def __init__(self, sides: Sides, plan: Plan, usual: Sequence[Gap], progress: Stages) -> None:
        self._sides, self._plan, self._usual = sides, plan, usual
        self._progress = progress
        self._waiting: list[Callable[[], None]] = []
        self._running: Future[None] | None = None
        self._scratch, self._last = Scratch(), Values()
        self._is_ever_blank = [_is_blank(plan.first_results[0][0][pair.reference.name]) for pair in plan.outputs]
        self.taken: list[Probe] = []
        self.partings: list[Parting] = []
        self.is_identical = True

    def attempt(self, probe: Probe) -> Sequence[Values] | None:
        sides, samples = self._sides, probe.dataset.samples(range(probe.dataset.count))
        self._progress(f"Trying {probe.words}")
        if take_turns(sides):
            sides[CANDIDATE].unload()
        try:
            results = sides[REFERENCE].outputs(samples)
        except ModelError:
            return None
        if any(pair.reference.name not in each for each in results for pair in self._plan.outputs):
            return None
        # An empty result may be an answer, as a detector's is, but not to inputs that are merely too small.
        blanks = list(self._blanks(results))
        if probe.aim is Aim.SHAPE and blanks:
            return None
        if probe.aim not in (Aim.BATCH, Aim.NAN) and any(values.size for values in blanks):
            probe = replace(probe, aim=Aim.NAN, words=f"{probe.words}, on which the reference gives NaN or infinity")
        self.taken.append(probe)
        if take_turns(sides):
            self._waiting.append(partial(self._follow, probe, list(map(self._scratch.keep_all, results))))
        else:
            self._wait()
            self._running = started(partial(self._follow, probe, results))
        return results

    def finish(self) -> None:
        self._wait()
        if self._waiting:
            self._sides[REFERENCE].unload()
        while self._waiting:
            self._waiting.pop(0)()

    def parted(self, results: Seen) -> list[tuple[Pair, Gap]]:
        gaps = [gap_of(pair, results) for pair in self._plan.outputs]
        self.is_identical &= all(gap.identical for gap in gaps)
        return [
            (p, gap) for p, gap, usual in zip(self._plan.outputs, gaps, self._usual, strict=True) if do_part(gap, usual)
        ]

    def _blanks(self, results: Sequence[Values]) -> Iterator[Array]:
        """The reference's outputs that have become empty or no longer hold numbers."""
        for pair, is_usual in zip(self._plan.outputs, self._is_ever_blank, strict=True):
            yield from (values for each in results if not is_usual and _is_blank(values := each[pair.reference.name]))

    def _wait(self) -> None:
        if self._running:
            self._running.result()

    def _follow(self, probe: Probe, ours: Sequence[Values]) -> None:
        samples = probe.dataset.samples(range(probe.dataset.count))
        for name, output in probe.carried.items():
            given, own = samples[0].feeds[CANDIDATE][name], self._last.get(output)
            if own is not None and own.size == given.size:
                samples[0].feeds[CANDIDATE][name] = own.reshape(given.shape)
        try:
            theirs = self._sides[CANDIDATE].outputs(samples)
        except ModelError as error:
            if LESS_MEMORY in str(error):
                raise ModelError(f"{error} That was with {probe.words}; --no-explore does without.") from None
            self.partings.append(Parting(probe, refusal=str(error)))
            return
        self._last = theirs[0] if probe.aim is Aim.STEP else {}
        if lost := [
            p.candidate.name for p in self._plan.outputs if any(p.candidate.name not in each for each in theirs)
        ]:
            self.partings.append(Parting(probe, refusal=f"it returns no {lost[0]!r}"))
        elif gaps := self.parted(list(zip(ours, theirs, strict=True))):
            self.partings.append(Parting(probe, gaps))


def _is_blank(values: Array) -> bool:
    if not values.size:
        return True
    with np.errstate(invalid="ignore"):
        return values.dtype.kind == "f" and not (math.isfinite(values.min()) and math.isfinite(values.max()))
