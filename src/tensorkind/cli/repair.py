from pathlib import Path
from typing import Annotated

import typer

from tensorkind.cli import options
from tensorkind.cli.output import JsonFlag, show, show_json, stages


def command(
    reference: Annotated[str, typer.Argument(help="The float model: MODEL[@RUNTIME[:OPTION,...]].")],
    candidate: Annotated[str, typer.Argument(help="Its quantised, low-precision or faulty form.")],
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="MODEL", help="Write the mixed model, if it passes a check."),
    ] = None,
    min_snr: options.MinSnr = None,
    min_top1: options.MinTop1 = None,
    max_kl: options.MaxKl = None,
    labels: options.Labels = None,
    tokenizer: options.Tokenizer = None,
    normalize: options.Normalize = None,
    dims: options.Dims = None,
    ranges: options.Ranges = None,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    signature: options.Signature = None,
    pair: options.Pairs = None,
    as_json: JsonFlag = False,
    html: options.Html = None,
    timeout: options.Timeout = None,
) -> None:
    """Find the fewest operators to keep in float, and write the model with them.

    Exits with 0 if a mix meets the target, which by default is to pass `check`, and with 1 if none short of the whole
    reference does.
    """
    from tensorkind.checking.request import Request
    from tensorkind.checking.settings import Tolerance
    from tensorkind.files.outputs import check_page_output
    from tensorkind.repairing.planning import plan_repair
    from tensorkind.repairing.writing import write_mixed
    from tensorkind.reports.repair import repair_document, repair_report, writing_report
    from tensorkind.runtimes.worker.process import DEFAULT_TIMEOUT

    if html:
        check_page_output(html)
    request = Request(
        reference,
        candidate,
        options.feeding(inputs, dims, ranges, samples, seed, tokenizer, normalize),
        Tolerance(min_snr=min_snr, min_top1=min_top1, max_kl=max_kl),
        options.assignments("--pair", "REFERENCE=CANDIDATE", pair),
        signature,
        timeout=DEFAULT_TIMEOUT if timeout is None else timeout,
        labels=labels,
    )
    with stages("Loading") as advance:
        repair, recipe = plan_repair(request, advance, model=output, page=html)
        mixed = write_mixed(recipe, output, advance) if recipe and output else None
    if html:
        from tensorkind.files.atomic import atomic_file
        from tensorkind.reports.pages import repair_html

        with atomic_file(html) as file:
            file.write(repair_html(repair).encode())
    if as_json:
        show_json(repair_document(repair, mixed))
    else:
        show(*repair_report(repair), *(writing_report(mixed) if mixed is not None else ()))
    raise typer.Exit(0 if repair.ok and (mixed is None or mixed.ok) else 1)
