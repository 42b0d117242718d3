"""Writes each faulty operator alone, as a small model with its inputs and expected output, ready for a bug report."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from tensorkind.checking.examination import Outcome
from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.record import files_read, with_scales
from tensorkind.checking.results import Layer
from tensorkind.checking.settings import Feeding
from tensorkind.checking.sides.manifest import Manifest
from tensorkind.checking.sides.protocol import CANDIDATE, REFERENCE, Values
from tensorkind.dtypes import TensorSpec, dtype
from tensorkind.errors import FileError, ModelError
from tensorkind.files.atomic import atomic_folder, require_writable
from tensorkind.files.outputs import refuse_overwrite
from tensorkind.files.store import save
from tensorkind.models.calls import CallGraph
from tensorkind.models.graph import Graph, Source
from tensorkind.numerics.compare import compare
from tensorkind.runtimes.hosted.protocol import as_model_error

_MOST_FAULTS = 8
_WRITTEN = [
    f"fault_[1-8]/{name}" for name in ("operator.*", "reference.*", "expected.npz", "reproduce.sh", "README.txt")
]


def check_repro_folder(folder: str | os.PathLike[str]) -> None:
    """Raises FileError unless everything that `write_repro` would replace is from an earlier reproduction."""
    require_writable(folder, folder=True)
    for found in (path for pattern in _WRITTEN for path in Path(folder).glob(pattern)):
        script = found.with_name("reproduce.sh")
        # The notes name every file but themselves and the script.
        said = b"".join(file.read_bytes() for file in (script, found.with_name("README.txt")) if file.is_file())
        if b"tensorkind check" not in said or found.name.encode() not in said + b"README.txt reproduce.sh":
            raise FileError(f"Cannot write {folder}: {found} is not from an earlier --repro. Choose another folder.")


def write_repro(outcome: Outcome, folder: str | os.PathLike[str], feeding: Feeding) -> list[str]:
    """Returns a command for each fault that was written, to be run in its own folder."""
    inspection = outcome.inspection
    faults = [fault for fault in outcome.result.faults if fault.example][:_MOST_FAULTS]
    if inspection is None or not faults:
        return []
    groups = {names[1]: finding.group for names, finding in inspection.findings.items()}
    check_repro_folder(folder)
    inputs = files_read([side.graph for side in outcome.sides], feeding)
    for earlier in (path for pattern in _WRITTEN for path in Path(folder).glob(pattern)):
        refuse_overwrite(earlier, *inputs)
    with atomic_folder(folder, replaces=_WRITTEN) as root:
        return [
            _write_fault(outcome, fault, groups[fault.candidate], root / f"fault_{n}")
            for n, fault in enumerate(faults, 1)
        ]


def _alone(graph: Graph, output: str, values: Values) -> Source:
    specs = {
        name: replace(
            graph.specs.get(name, TensorSpec(dtype(value.dtype), name=name)),
            dtype=dtype(value.dtype),
            shape=value.shape,
        )
        for name, value in values.items()
    }
    cuts = {name: spec for name, spec in specs.items() if name != output}
    return replace(graph, specs={**graph.specs, **specs}).rewrite([output], cuts, standalone=True)


def _write_fault(outcome: Outcome, fault: Layer, group: Group, folder: Path) -> str:
    example, pair = fault.example, group.pair
    assert example
    folder.mkdir()
    subject = CANDIDATE if outcome.sides[CANDIDATE].cut else REFERENCE
    stored = example.reference_values, example.candidate_values
    files, beside = {}, []
    for side in outcome.sides:
        if side.cut and group.spans[side.position].operators:
            try:
                with as_model_error(f"Saving a part of {side.graph.label}"):
                    source = _alone(side.graph, pair.names[side.position], stored[side.position])
            except ModelError:  # a framework may be unable to save what it can run
                if side.position == subject:
                    raise
                continue
            files[side.position] = f"{'operator' if side.position == subject else 'reference'}.{source.format}"
            (folder / files[side.position]).write_bytes(source.read())
            for extension, content in source.companions.items():
                beside.append(Path(files[side.position]).with_suffix(f".{extension}"))
                (folder / beside[-1]).write_bytes(content)

    graph, name = outcome.sides[subject].graph, pair.names[subject]
    inputs = {each: value for each, value in stored[subject].items() if each != name}
    expected, actual = example.expected, example.actual
    if subject == REFERENCE:
        expected, actual = pair.lay_back(actual), pair.lay_back(expected)
    if pair.ends[subject].encoding.quantization and not graph.specs[name].quantization:
        # The operator alone knows no scales, so it can only be held to stored values.
        expected, actual = (pair.ends[subject].encoding.store(values) for values in (expected, actual))
    manifest = Manifest(1, list(inputs), [name], (), None)
    save(folder / "expected.npz", with_scales(graph, inputs) | {name: expected}, metadata=manifest.metadata())

    found = compare(actual, expected)
    if expected.dtype.kind == "f" and found.snr_db < fault.explained_snr_db < float("inf"):
        tolerance = ["--min-snr", f"{(found.snr_db + fault.explained_snr_db) / 2:.1f}"]
    else:
        tolerance = ["--atol", f"{found.max_abs_error / 2:.3g}"]
    kernels = f"@{outcome.sides[subject].kernels}" * (not isinstance(graph, CallGraph))
    command = shlex.join(["tensorkind", "check", "expected.npz", files[subject] + kernels, *tolerance])
    (folder / "reproduce.sh").write_text(f'#!/bin/sh\ncd "$(dirname "$0")" && {command}\n', encoding="utf-8")
    (folder / "reproduce.sh").chmod(0o755)
    twin = f" {files[REFERENCE]} is its counterpart in the reference." if len(files) == 2 else ""
    lines = [
        f"{files[subject]} holds {fault.op!r}, which writes {name!r}.{twin}",
        *(f"{file} holds weights." for file in beside),
        "expected.npz holds its inputs and the output that it should give.",
        f"Its largest error is {found.max_abs_error:.3g}.",
        *(f"Likely cause: {cause.text}." for cause in fault.causes[:1]),
        f"\nTo see the difference, run in this folder:\n\n    {command}\n",
    ]
    (folder / "README.txt").write_text("\n".join(lines), encoding="utf-8")
    return command
