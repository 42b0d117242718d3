"""The flags that `check`, `repair` and `run` share, and how their values are read."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkind.errors import InputError

if TYPE_CHECKING:
    from tensorkind.checking.settings import Feeding

Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="[NAME=]FILE", help="A tensor file, an image, or a folder of samples."),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=N", help="The size of a free dimension: its name, INPUT:AXIS, or batch."),
]
Ranges = Annotated[
    list[str] | None,
    typer.Option("--range", metavar="[NAME=]LOW:HIGH", help="The range of generated values, or of an image's pixels."),
]
Tokenizer = Annotated[
    str | None, typer.Option(metavar="PATH", help="A tokenizer.json, or its folder, for an input of lines of text.")
]
Normalize = Annotated[
    str | None,
    typer.Option(
        metavar="MEANS:STDS", help="For pictures: imagenet, or such as .5,.5,.5:.2,.2,.2 on pixels in 0 to 1."
    ),
]
Samples = Annotated[
    int | None, typer.Option(metavar="N", help="How many samples to generate, or to take from --input.")
]
Seed = Annotated[int, typer.Option(metavar="N", help="For generated inputs.")]
Signature = Annotated[str | None, typer.Option(metavar="KEY", help="One of a TFLite model's entry points.")]
Pairs = Annotated[
    list[str] | None,
    typer.Option(
        metavar="REF=CAND[@AXES]", help="Pair two inputs or outputs; AXES is same, nchw-nhwc, nhwc-nchw or 0,2,1."
    ),
]
MinSnr = Annotated[float | None, typer.Option(metavar="DB", help="Lowest SNR allowed, instead of the default.")]
MinTop1 = Annotated[
    float | None, typer.Option(metavar="SHARE", help="Lowest top-1 agreement, from 0 to 1, instead of the default.")
]
MaxKl = Annotated[
    float | None, typer.Option(metavar="NATS", help="Highest mean KL divergence, instead of the default.")
]
Labels = Annotated[
    str | None, typer.Option(metavar="FILE", help="The right class for each sample of --input, for accuracy.")
]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as one page.")]
Timeout = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="For each load and run of a model.  [default: 120]")
]


def assignments(flag: str, form: str, texts: list[str] | None) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text:
            raise InputError(f"{flag} {text}: expected {form}.")
    return {name.strip(): value.strip() for name, _, value in (text.partition("=") for text in texts or ())}


def feeding(
    inputs: list[str] | None,
    dims: list[str] | None,
    ranges: list[str] | None,
    samples: int | None,
    seed: int,
    tokenizer: str | None,
    normalize: str | None,
) -> Feeding:
    from tensorkind.checking.settings import Feeding

    data: list[tuple[str | None, str]] = []
    for text in inputs or ():
        name, equals, path = text.partition("=")
        data.append((name, path) if equals and not os.path.lexists(text) else (None, text))
    sizes = assignments("--dim", "NAME=N", dims)
    for name, size in sizes.items():
        if not size.isdecimal():
            raise InputError(f"--dim {name}={size}: expected a whole number.")
    limits: dict[str | None, tuple[float, float]] = {}
    for text in ranges or ():
        name, _, written = text.rpartition("=")
        try:
            low, high = map(float, written.split(":"))
        except ValueError:
            raise InputError(f"--range {text}: expected [NAME=]LOW:HIGH, such as 0:255.") from None
        limits[name.strip() or None] = low, high
    return Feeding(data, {name: int(size) for name, size in sizes.items()}, limits, samples, seed, tokenizer, normalize)
