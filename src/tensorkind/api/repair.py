"""Repairing a model from Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorkind.api.check import Report
from tensorkind.checking.request import Request, SideLike, supplied_in
from tensorkind.checking.settings import Data, Feeding, Range, Tolerance
from tensorkind.errors import ModelError
from tensorkind.repairing.planning import plan_repair
from tensorkind.repairing.results import Repair
from tensorkind.repairing.writing import Recipe, write_mixed
from tensorkind.reports.repair import headline, repair_document, repair_report
from tensorkind.reports.text import render, to_json
from tensorkind.runtimes.worker.process import DEFAULT_TIMEOUT


@dataclass(frozen=True, repr=False)
class RepairPlan(Repair):
    """What `repair` found. It prints as the command's report."""

    _recipe: Recipe | None

    def __repr__(self) -> str:
        return render(*repair_report(self)).rstrip()

    def to_json(self) -> str:
        return to_json(repair_document(self))

    def to_html(self) -> str:
        from tensorkind.reports.pages import repair_html

        return repair_html(self)

    def save(self, path: str | os.PathLike[str]) -> Report:
        """Writes the mixed model and returns the check of it. Raises, and writes nothing, unless that passes."""
        if self._recipe is None:
            raise ModelError(f"{path} was not written: {headline(self)}.")
        report = Report(**vars(write_mixed(self._recipe, path)))
        if not report.ok:
            raise ModelError(f"{path} was not written, since the mixed model fails its check.\n{report}")
        return report


def repair(
    reference: SideLike,
    candidate: SideLike,
    *,
    inputs: Any = None,
    tokenizer: str | os.PathLike[str] | None = None,
    normalize: str | tuple[Sequence[float], Sequence[float]] | None = None,
    dims: Mapping[str, int] | None = None,
    ranges: Range | Mapping[str, Range] | None = None,
    samples: int | None = None,
    seed: int = 0,
    signature: str | None = None,
    pairs: Mapping[str, str] | None = None,
    min_snr: float | None = None,
    min_top1: float | None = None,
    max_kl: float | None = None,
    labels: Data | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> RepairPlan:
    """The cheapest set of operators to take from the reference so that the candidate meets a target.

    By default that is to pass `check`. The arguments are those of `check`.
    """
    feeding = Feeding.of(supplied_in(inputs), dims, ranges, samples, seed, tokenizer, normalize)
    tolerance = Tolerance(min_snr=min_snr, min_top1=min_top1, max_kl=max_kl)
    request = Request(reference, candidate, feeding, tolerance, pairs or {}, signature, timeout=timeout, labels=labels)
    found, recipe = plan_repair(request)
    return RepairPlan(**vars(replace(found, check=Report(**vars(found.check)))), _recipe=recipe)
