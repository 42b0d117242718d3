"""Checking models from Python, from pytest and from a notebook."""

import html
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkind.checking.check import run_check
from tensorkind.checking.request import Request, SideLike, supplied_in
from tensorkind.checking.results import Result
from tensorkind.checking.settings import Data, Feeding, Range, Tolerance
from tensorkind.reports.check.json import check_document
from tensorkind.reports.check.markdown import check_markdown
from tensorkind.reports.check.terminal import check_report
from tensorkind.reports.text import render, to_json
from tensorkind.runtimes.worker.process import DEFAULT_TIMEOUT


@dataclass(frozen=True, repr=False)
class Report(Result):
    """What `check` found. It prints as the command's report, and displays as the page in a notebook."""

    def __repr__(self) -> str:
        return render(*check_report(self)).rstrip()

    def to_json(self) -> str:
        return to_json(check_document(self))

    def to_markdown(self) -> str:
        return check_markdown(self)

    def to_html(self) -> str:
        from tensorkind.reports.pages import check_html  # Jinja2 and Pillow are slow to import

        return check_html(self)

    def _repr_html_(self) -> str:
        page = html.escape(self.to_html())
        return f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="width:100%;height:640px;border:0"></iframe>'


def check(
    reference: SideLike,
    candidate: SideLike | None = None,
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
    atol: float | None = None,
    rtol: float | None = None,
    min_snr: float | None = None,
    min_top1: float | None = None,
    max_kl: float | None = None,
    labels: Data | None = None,
    outputs_only: bool = False,
    explore: bool = True,
    steps: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    jobs: int | None = None,
    cluster: str | None = None,
    repro: str | os.PathLike[str] | None = None,
) -> Report:
    """Do two models compute the same thing, and if not, which operator is at fault?

    A side is "PATH[@RUNTIME[:OPTION,...]]", a model's bytes, a tensor file of recorded outputs, a PyTorch module or
    exported program, a Keras model, or a function on NumPy arrays. A model file alone is checked against its runtime's
    reference kernels. `inputs` is an array or a file; a tuple holds positional arguments, and a mapping keyword ones.
    The other keywords are the command's flags.
    """
    feeding = Feeding.of(supplied_in(inputs), dims, ranges, samples, seed, tokenizer, normalize)
    tolerance = Tolerance(atol, rtol, min_snr, min_top1, max_kl)
    outcome = run_check(
        Request(
            reference,
            candidate,
            feeding,
            tolerance,
            pairs or {},
            signature,
            outputs_only,
            timeout,
            jobs,
            cluster,
            labels,
            explore,
            steps,
        )
    )
    if repro is not None:
        from tensorkind.checking.repro import write_repro

        write_repro(outcome, repro, feeding)
    return Report(**vars(outcome.result))


def assert_models_agree(reference: SideLike, candidate: SideLike | None = None, **options: Any) -> Report:
    """`check` for tests: unless the verdict passes, raises an AssertionError whose message is the report."""
    __tracebackhide__ = True
    report = check(reference, candidate, **options)
    if not report.ok:
        raise AssertionError(str(report))
    return report
