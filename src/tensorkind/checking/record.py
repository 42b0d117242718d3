"""Runs one model and writes down its inputs, its outputs and, if asked, its inner tensors."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from tensorkind.checking.inputs.dataset import slots_for, suppliers_for
from tensorkind.checking.inputs.planning import first_that_runs
from tensorkind.checking.inputs.shapes import InputSpecs
from tensorkind.checking.measuring.precision import lineages
from tensorkind.checking.measuring.sampling import chunk_size
from tensorkind.checking.request import SideLike
from tensorkind.checking.results import InputSummary
from tensorkind.checking.settings import Feeding
from tensorkind.checking.sides.hosted import HostedSide
from tensorkind.checking.sides.manifest import EXPOSED, Manifest
from tensorkind.checking.sides.opening import open_alone
from tensorkind.checking.sides.protocol import REFERENCE, Sample, Values
from tensorkind.checking.windows.scratch import Scratch
from tensorkind.checking.windows.walk import Route, Walk, every_tensor
from tensorkind.dtypes import TensorSpec, dtype
from tensorkind.errors import InputError
from tensorkind.files.formats import table as formats
from tensorkind.files.outputs import check_tensor_output, refuse_overwrite
from tensorkind.files.store import save
from tensorkind.models.graph import Graph
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.compare import compare
from tensorkind.numerics.quantized import Quantized
from tensorkind.runtimes.worker.process import DEFAULT_TIMEOUT


@dataclass(frozen=True)
class Recording:
    model: str
    path: Path
    samples: int
    inputs: tuple[InputSummary, ...]
    outputs: tuple[TensorSpec, ...]
    layers: int
    outputs_alone: bool  # the format holds one tensor


def files_read(graphs: Sequence[Graph], feeding: Feeding) -> list[Path]:
    """What no output may overwrite."""
    models = [path for graph in graphs for path in (graph.source.content, *graph.data_files) if isinstance(path, Path)]
    supplied = [Path(item) for _, item in feeding.data if isinstance(item, str | os.PathLike)]
    return [*models, *supplied, *(file for path in supplied if path.is_dir() for file in path.rglob("*"))]


def with_scales(graph: Graph, tensors: Mapping[str, Array]) -> dict[str, Array | Quantized]:
    scales = {name: spec.quantization for name in tensors if (spec := graph.specs.get(name.removesuffix(EXPOSED)))}
    return {
        name: Quantized(values, scale) if (scale := scales.get(name)) else values for name, values in tensors.items()
    }


def record(
    model: SideLike,
    output: str | os.PathLike[str],
    feeding: Feeding,
    *,
    layers: bool = False,
    signature: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Recording:
    path = Path(output)
    holds_one = check_tensor_output(path).single
    with ExitStack() as stack:
        side, feeding = open_alone(model, feeding, signature, timeout, stack)
        side.load()
        graph = side.graph
        refuse_overwrite(path, *files_read([graph], feeding))
        if layers and side.why_closed:
            raise InputError(f"{side.why_closed} Leave out --layers.")
        named = {name for name, _ in feeding.data}
        described = [InputSpecs(spec, spec) for spec in graph.inputs if spec.required or spec.name in named]
        slots = slots_for((graph, graph), described, feeding)
        suppliers = suppliers_for(slots, feeding, splits_batches=False)
        dataset, first_results, _ = first_that_runs([side], slots, suppliers, feeding)
        if feeding.samples is None and all(len(supplier) == 1 for supplier in suppliers.values()):
            dataset = replace(dataset, count=1)
        if layers and isinstance(side, HostedSide):
            side.open_up(dataset.sample(0).feeds[REFERENCE])
        graph = side.graph
        if holds_one and (layers or len(graph.outputs) > 1):
            raise InputError(f"{path} can hold one tensor, but there are more to record. Use .safetensors or .npz.")
        route, scratch = Route(graph) if layers and side.cut else None, Scratch()
        columns: dict[str, Array] = {}
        size = chunk_size(dataset, first_results)
        for start in range(0, dataset.count, size):
            samples = dataset.samples(range(start, min(start + size, dataset.count)))
            for sample, results in zip(samples, side.outputs(samples), strict=True):
                _add_sample(columns, sample.feeds[REFERENCE], sample, scratch)
                _add_sample(columns, {name: results[name] for name in graph.source.outputs}, sample, scratch)
            for sample in (each for each in samples if layers and not graph.holds_for(each.feeds[REFERENCE])):
                raise InputError(f"{graph.label} runs other operators on {sample.name}. Record the samples one by one.")
            whole = [list(map(side.expose, samples))] if layers and side.expose else []
            for window in every_tensor(Walk(side, route, samples, route.places)) if route else whole:
                for sample, values in zip(samples, window, strict=True):
                    exposed = {name + EXPOSED * (name in graph.source.outputs): v for name, v in values.items()}
                    _add_sample(columns, exposed, sample, scratch)

    inputs, outputs = [specs.reference.name for specs in described], graph.source.outputs
    for name in outputs:
        if layers and compare(columns[name + EXPOSED], columns[name]).identical:
            del columns[name + EXPOSED]
    inner = [name for name in columns if name not in inputs and name.removesuffix(EXPOSED) not in outputs]
    if holds_one:
        # Raw bytes have no place for scales.
        save(path, (columns if formats.for_writing(path) is formats.RAW else with_scales(graph, columns))[outputs[0]])
    else:
        working = [op for op in graph.operators if layers and any(name in graph.activations for name in op.outputs)]
        operators = [
            (op.type, op.role.name, [n for n in op.inputs if n in graph.activations], op.outputs) for op in working
        ]
        bits = min((found.precision for name, found in lineages(graph).items() if name in outputs), default=math.inf)
        precision = bits if math.isfinite(bits) else None
        manifest = Manifest(
            dataset.count, inputs, outputs, inner, precision, operators, graph.signature, dataset.is_invented
        )
        roles = dict.fromkeys(inputs, "input") | dict.fromkeys(outputs, "output")
        save(path, with_scales(graph, columns), metadata=manifest.metadata(), descriptions=roles)
    written = tuple(
        replace(spec, dtype=dtype(columns[spec.name].dtype), shape=columns[spec.name].shape) for spec in graph.outputs
    )
    summaries = tuple(feed.summary() for feed in dataset.feeds)
    return Recording(f"{graph.label}@{side.kernels}", path, dataset.count, summaries, written, len(inner), holds_one)


def _add_sample(columns: dict[str, Array], values: Values, sample: Sample, scratch: Scratch) -> None:
    index, count = sample.index, sample.total
    for name, value in values.items():
        if count == 1:
            columns[name] = scratch.keep(value)
            continue
        column = columns[name] if index else columns.setdefault(name, scratch.empty((count, *value.shape), value.dtype))
        if column.shape[1:] != value.shape:
            raise InputError(
                f"{name!r} changes shape at {sample.name}, so the samples do not stack. Record them one by one."
            )
        column[index, ...] = value
