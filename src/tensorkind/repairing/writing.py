"""Writes the mixed model, once a check of it has passed."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorkind.checking.check import run_check
from tensorkind.checking.pairing.pairs import Names, Pair
from tensorkind.checking.pairing.structure import Structures
from tensorkind.checking.record import files_read
from tensorkind.checking.request import Request, Stages, unseen
from tensorkind.checking.results import Result
from tensorkind.checking.sides.protocol import CANDIDATE, REFERENCE, Sides
from tensorkind.dtypes import TensorSpec
from tensorkind.errors import FileError, InputError
from tensorkind.files.atomic import atomic_file, require_writable
from tensorkind.files.outputs import refuse_overwrite
from tensorkind.models.graph import Graph, Seam


@dataclass(frozen=True)
class Recipe:
    request: Request
    graphs: tuple[Graph, Graph]
    kernels: str  # the candidate's
    seams: Sequence[Seam]


def recipe_of(
    request: Request, sides: Sides, structures: Structures, pairs: Sequence[Pair], in_float: Collection[Names]
) -> Recipe:
    seams = []
    for pair in pairs:
        ours, theirs = (
            TensorSpec(end.encoding.dtype, s.example[end.name].shape, end.name, quantization=end.encoding.quantization)
            for s, end in zip(structures, pair.ends, strict=True)
        )
        seams.append(
            Seam((ours, theirs), REFERENCE if pair.names in in_float else CANDIDATE, pair.axes, bool(pair.reshape))
        )
    return Recipe(request, (structures[0].graph, structures[1].graph), sides[CANDIDATE].kernels, seams)


def check_output(path: str | os.PathLike[str], graphs: Sequence[Graph], request: Request) -> None:
    """Raises unless a mix of these can be written to `path`."""
    reference, candidate = graphs
    if not (candidate.can_splice and candidate.is_written_like(reference)):
        raise InputError(
            f"A mixed model can be written for two ONNX or two TFLite files, not for {reference.label} and "
            f"{candidate.label}. Quantise again with the operators of keep_float left out."
        )
    if Path(path).suffix.lower() != f".{candidate.source.format}":
        raise FileError(f"Cannot write {path}: the mixed model's name has to end in .{candidate.source.format}.")
    require_writable(path)
    refuse_overwrite(path, *files_read(graphs, request.feeding))


def write_mixed(recipe: Recipe, path: str | os.PathLike[str], progress: Stages = unseen) -> Result:
    """Returns the check of it against the reference, on all the samples. If that fails, nothing is written."""
    request, (reference, candidate) = recipe.request, recipe.graphs
    check_output(path, recipe.graphs, request)
    content = candidate.spliced(reference, recipe.seams)
    with TemporaryDirectory() as folder:
        (trial := Path(folder, Path(path).name)).write_bytes(content)
        result = run_check(replace(request, candidate=f"{trial}@{recipe.kernels}"), progress).result
    if result.ok:
        with atomic_file(path) as file:
            file.write(content)
    return replace(result, candidate=replace(result.candidate, model=os.fspath(path)))
