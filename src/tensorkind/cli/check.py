from pathlib import Path
from typing import Annotated

import typer

from tensorkind.cli import options
from tensorkind.cli.output import JsonFlag, print_note, show, show_json, stages, write


def command(
    reference: Annotated[str, typer.Argument(help="MODEL[@RUNTIME[:OPTION,...]], or a file of recorded outputs.")],
    candidate: Annotated[
        str | None, typer.Argument(help="Likewise. Without it, the model is checked against its reference kernels.")
    ] = None,
    inputs: options.Inputs = None,
    tokenizer: options.Tokenizer = None,
    normalize: options.Normalize = None,
    dims: options.Dims = None,
    ranges: options.Ranges = None,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    signature: options.Signature = None,
    pair: options.Pairs = None,
    atol: Annotated[float | None, typer.Option(metavar="X", help="Absolute tolerance, instead of the default.")] = None,
    rtol: Annotated[float | None, typer.Option(metavar="X", help="Relative tolerance, instead of the default.")] = None,
    min_snr: options.MinSnr = None,
    min_top1: options.MinTop1 = None,
    max_kl: options.MaxKl = None,
    labels: options.Labels = None,
    outputs_only: Annotated[bool, typer.Option("--outputs-only", help="Do not look at inner tensors.")] = False,
    explore: Annotated[
        bool, typer.Option(help="Search other shapes, edge values and later calls for a difference.")
    ] = True,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Feed state outputs back, as a decoder runs.  [default: 3]")
    ] = None,
    as_json: JsonFlag = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, as for a CI job summary.")] = False,
    html: options.Html = None,
    repro: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each faulty operator as a model of its own.")
    ] = None,
    timeout: options.Timeout = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Pairs of processes for a data set.  [default: cores / 2]")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run a data set's samples on a Dask cluster.")
    ] = None,
) -> None:
    """Compare two models, and name the operator at fault.

    Exits with 0 if they compute the same thing, 1 if they differ or the outputs are lost, and 2 if they could not be
    compared or showed nothing.
    """
    from tensorkind.checking.check import run_check
    from tensorkind.checking.request import Request
    from tensorkind.checking.settings import Tolerance
    from tensorkind.errors import InputError
    from tensorkind.runtimes.worker.process import DEFAULT_TIMEOUT

    if as_json and markdown:
        raise InputError("--json and --markdown both go to standard output; choose one.")
    if html:
        from tensorkind.files.outputs import check_page_output

        check_page_output(html)
    if repro:
        from tensorkind.checking.repro import check_repro_folder

        check_repro_folder(repro)
    request = Request(
        reference,
        candidate,
        options.feeding(inputs, dims, ranges, samples, seed, tokenizer, normalize),
        Tolerance(atol, rtol, min_snr, min_top1, max_kl),
        options.assignments("--pair", "REFERENCE=CANDIDATE", pair),
        signature,
        outputs_only,
        DEFAULT_TIMEOUT if timeout is None else timeout,
        jobs,
        cluster,
        labels,
        explore,
        steps,
    )
    with stages("Loading") as advance:
        outcome = run_check(request, advance)
    result = outcome.result
    if html:
        from tensorkind.checking.record import files_read
        from tensorkind.files.atomic import atomic_file
        from tensorkind.files.outputs import refuse_overwrite
        from tensorkind.reports.pages import check_html

        refuse_overwrite(html, *files_read([side.graph for side in outcome.sides], request.feeding))
        with atomic_file(html) as file:
            file.write(check_html(result).encode())
    if as_json:
        from tensorkind.reports.check.json import check_document

        show_json(check_document(result))
    elif markdown:
        from tensorkind.reports.check.markdown import check_markdown

        write(check_markdown(result))
    else:
        from tensorkind.reports.check.terminal import check_report

        show(*check_report(result))
    if repro:
        from tensorkind.checking.repro import write_repro

        commands = write_repro(outcome, repro, request.feeding)
        print_note(
            f"In {repro / 'fault_1'}, run: {commands[0]}"
            if commands
            else "No operator is at fault, so --repro wrote nothing."
        )
    raise typer.Exit(result.verdict.exit_status)
