"""A tensor file as a side: a recording made by `run`, or outputs dumped from a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tensorkind.checking.encoding import Encoding
from tensorkind.checking.inputs.supplied import load_flat, split_value
from tensorkind.checking.sides.dumps import dumped_tensors
from tensorkind.checking.sides.manifest import EXPOSED, Manifest
from tensorkind.checking.sides.protocol import Cutter, Recorded, Sample, Values
from tensorkind.dtypes import TensorSpec, dtype
from tensorkind.errors import FileError, InputError
from tensorkind.files.store import is_tensor_file, peek
from tensorkind.models.graph import Graph, Operator, Role, Source
from tensorkind.numerics.arrays import Array


class _RecordedGraph(Graph):
    """The recorded model's operators, without their weights."""

    def is_observable(self, name: str) -> bool:
        return name in self.specs

    def constant(self, name: str) -> Array:
        raise KeyError(name)

    def _build(
        self, operators: Sequence[Operator], inputs: Sequence[TensorSpec], outputs: Sequence[str], standalone: bool
    ) -> Source:
        raise InputError(f"{self.label} is a recording, so it cannot be run on other inputs.")


class RecordedSide:
    def __init__(self, position: int, path: Path, label: str, model: Graph) -> None:
        """`model` is the other side, which gives a type to raw and text files."""
        self.position, self.kernels = position, "recorded"
        self.notes: tuple[str, ...] = ()
        self.cut: Cutter | None = None
        self.expose: Callable[[Sample], Values] | None = self.tensors
        self.recorded: Recorded | None = self
        self._values, specs, found = _read(path, model)
        self.is_labelled = found is not None or any(spec.description == "output" for spec in specs.values())
        manifest = found or _guessed_manifest(specs, model)
        self.is_invented = manifest.is_invented
        self._is_stacked = manifest.samples > 1
        self.sample_count = manifest.samples if manifest.inputs else None
        if self._is_stacked:
            if any(not spec.shape or spec.shape[0] != manifest.samples for spec in specs.values()):
                raise FileError(f"{label} should hold {manifest.samples} samples of every tensor, but does not.")
            specs = {name: replace(spec, shape=(spec.shape or ())[1:]) for name, spec in specs.items()}
        if not manifest.outputs:
            raise FileError(f"{label} holds no outputs, so there is nothing to compare.")
        inputs = tuple(specs[name] for name in manifest.inputs) or model.inputs
        operators = tuple(
            Operator(index, kind, "", Role[role], tuple(reads), tuple(writes))
            for index, (kind, role, reads, writes) in enumerate(manifest.operators)
        )
        self._observed = list(dict.fromkeys([*manifest.layers, *manifest.outputs]))
        self.graph: Graph = _RecordedGraph(
            source=Source(label, "recording", path, inputs, tuple(manifest.outputs)),
            outputs=tuple(specs[name] for name in manifest.outputs),
            operators=operators,
            specs={spec.name: spec for spec in inputs} | specs,
            constants=(),
            signatures=(manifest.signature,) if manifest.signature else (),
            signature=manifest.signature,
        )
        has_layers = manifest.operators or (not self.is_labelled and len(manifest.outputs) > 1)
        self.why_closed = None if has_layers else f"{label} holds no inner tensors; `run --layers` records them."
        self.precision = manifest.precision or min(Encoding.of(spec).precision for spec in specs.values())

    def value(self, name: str, index: int, total: int) -> Array:
        stored = self._values[name]
        if total == 1 and not self._is_stacked:
            return stored
        if stored.shape[:1] == (total,) or self._is_stacked:
            return stored[index, ...]
        if stored.size % total:
            raise InputError(
                f"{self.graph.label}: {stored.size} values of {name!r} do not divide into {total} samples."
            )
        return stored.reshape(total, -1)[index, ...]

    def outputs(self, samples: Sequence[Sample]) -> list[Values]:
        return [{name: self.value(name, s.index, s.total) for name in self.graph.source.outputs} for s in samples]

    def tensors(self, sample: Sample) -> Values:
        keys = {name: name + EXPOSED if name + EXPOSED in self._values else name for name in self._observed}
        return {name: self.value(key, sample.index, sample.total) for name, key in keys.items()}

    def in_a_row(self, samples: Sequence[Sample]) -> None:
        return None

    def fix_draws(self) -> bool:
        return False

    def open_up(self, fed: Values) -> None:
        pass

    def load(self) -> None:
        pass

    unload = close = load
    is_loaded = True


def _read(path: Path, model: Graph) -> tuple[Mapping[str, Array], dict[str, TensorSpec], Manifest | None]:
    is_folder_of_dumps = path.is_dir() and not any(path.glob("*.pb"))
    files = sorted(filter(is_tensor_file, path.iterdir())) if is_folder_of_dumps else [path]
    values, specs, manifest = {}, {}, None
    opened = list(map(peek, files))
    known = dumped_tensors(opened, model) if is_folder_of_dumps else {}
    for file in opened:
        manifest = Manifest.read(file)
        for key in file:
            name = key if key and not file.untyped else file.path.stem
            if file.path in known:
                spec, stored = known[file.path]
                name, quantization = spec.name, spec.quantization
                if name in model.constants:  # a dump of every tensor holds the weights too
                    continue
            elif file.untyped:
                stored, quantization = _typed_by_model(file.path, model), None
            else:
                stored, quantization = split_value(file[key])
            values[name] = stored
            specs[name] = TensorSpec(dtype(stored.dtype), stored.shape, name, file.specs[key].description, quantization)
    return values, specs, manifest


def _guessed_manifest(specs: Mapping[str, TensorSpec], model: Graph) -> Manifest:
    """For a user's own dump. Whatever is not an input is listed as an output, until pairing shows it to be inner."""
    fed = {spec.name for spec in model.inputs} - set(model.source.outputs)
    inputs = [n for n, s in specs.items() if s.description == "input" or (n in fed and s.description != "output")]
    # If it holds its inputs, each with one axis more than the model's, that axis counts the runs.
    ranks = {spec.name: len(spec.shape) for spec in model.inputs if spec.shape is not None}
    leading = {(spec.shape or (1,))[0] for spec in specs.values()}
    is_stacked = inputs and len(leading) == 1 and all(len(specs[n].shape or ()) - 1 == ranks.get(n) for n in inputs)
    return Manifest(
        int(leading.pop() or 1) if is_stacked else 1, inputs, [name for name in specs if name not in inputs], (), None
    )


def _typed_by_model(path: Path, model: Graph) -> Array:
    """A raw or text dump, flat, in the type of the first output that it can be."""
    refusals = []
    for spec in model.outputs:
        try:
            values = load_flat(path, spec).reshape(-1)
        except (FileError, InputError) as error:
            refusals.append(str(error))
            continue
        if not spec.size or values.size % spec.size == 0:
            return values
        refusals.append(f"{path} holds {values.size} values of {spec.dtype}, but output {spec.name!r} is {spec}.")
    raise FileError(refusals[0])
