from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tensorkind.cli import options
from tensorkind.cli.output import JsonFlag, show, show_json


def command(
    model: Annotated[str, typer.Argument(help="MODEL[@RUNTIME[:OPTION,...]], or script.py:NAME.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Such as run.safetensors or run.npz.")],
    layers: Annotated[bool, typer.Option("--layers", help="Record inner tensors too.")] = False,
    inputs: options.Inputs = None,
    tokenizer: options.Tokenizer = None,
    normalize: options.Normalize = None,
    dims: options.Dims = None,
    ranges: options.Ranges = None,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    signature: options.Signature = None,
    timeout: options.Timeout = None,
    as_json: JsonFlag = False,
) -> None:
    """Record a model's inputs and outputs, for `check` or `diff`."""
    from tensorkind.checking.record import record
    from tensorkind.reports.check.terminal import recording_report
    from tensorkind.runtimes.worker.process import DEFAULT_TIMEOUT

    feeding = options.feeding(inputs, dims, ranges, samples, seed, tokenizer, normalize)
    seconds = DEFAULT_TIMEOUT if timeout is None else timeout
    recording = record(model, output, feeding, layers=layers, signature=signature, timeout=seconds)
    if as_json:
        outputs = [{"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape} for spec in recording.outputs]
        listed = {"inputs": list(map(asdict, recording.inputs)), "outputs": outputs, "path": str(recording.path)}
        show_json(vars(recording) | listed)
    else:
        show(*recording_report(recording))
