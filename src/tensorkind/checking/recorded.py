"""A tensor file as a side: a recording made by `run`, or outputs dumped from a device."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tensorkind.checking.encoding import Array, Encoding
from tensorkind.checking.inputs.supplied import load_flat, split_value
from tensorkind.checking.sides import Run, Sample, Side, Values
from tensorkind.dtypes import TensorSpec, dtype
from tensorkind.errors import FileError, InputError
from tensorkind.files.store import TensorFile, is_tensor_file, peek
from tensorkind.models.graph import Graph, Operator, Role, Source

METADATA_KEY = "tensorkind.recording"
VERSION = 1
# Marks an output as it was in the run that exposed the inner tensors, where that moved it.
EXPOSED = " (with layers exposed)"


@dataclass(frozen=True)
class Manifest:
    """What a recording's metadata says. With several samples, every tensor has a leading axis for them."""

    samples: int
    inputs: Sequence[str]
    outputs: Sequence[str]
    layers: Sequence[str]
    precision: float | None
    operators: Sequence[tuple[str, str, Sequence[str], Sequence[str]]] = ()  # type, role, reads and writes
    signature: str | None = None

    def metadata(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps({"version": VERSION, **vars(self)})}

    @classmethod
    def read(cls, file: TensorFile) -> "Manifest | None":
        if METADATA_KEY not in file.metadata:
            return None
        try:
            fields = json.loads(file.metadata[METADATA_KEY])
            if fields.pop("version") > VERSION:
                raise FileError(f"{file.path} was recorded by a newer tensorkind. Upgrade to read it.")
            manifest = cls(**fields)
            # `convert --include` may have left tensors out.
            present = {role: [n for n in fields[role] if n in file] for role in ("inputs", "outputs", "layers")}
            precision = None if manifest.precision is None else float(manifest.precision)
            operators = [
                (str(kind), Role[role].name, list(map(str, reads)), list(map(str, writes)))
                for kind, role, reads, writes in manifest.operators
            ]
            return cls(
                max(int(manifest.samples), 1),
                precision=precision,
                operators=operators,
                signature=manifest.signature and str(manifest.signature),
                **present,
            )
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise FileError(f"{file.path}: its {METADATA_KEY} metadata is damaged.") from None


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


class RecordedSide(Side):
    def __init__(self, position: int, path: Path, label: str, model: Graph) -> None:
        """`model` is the other side, which gives a type to raw and text files."""
        self.position, self.kernels = position, "recorded"
        self._values, specs, manifest = _read(path, model)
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
        self.graph = _RecordedGraph(
            source=Source(label, "recording", path, inputs, tuple(manifest.outputs)),
            outputs=tuple(specs[name] for name in manifest.outputs),
            operators=operators,
            specs={spec.name: spec for spec in inputs} | specs,
            constants=(),
            signatures=(manifest.signature,) if manifest.signature else (),
            signature=manifest.signature,
        )
        self.has_layers = bool(manifest.operators)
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

    @contextmanager
    def observer(self) -> Iterator[Run]:
        keys = {name: name + EXPOSED if name + EXPOSED in self._values else name for name in self._observed}
        yield lambda s: s.feeds[self.position] | {name: self.value(key, s.index, s.total) for name, key in keys.items()}


def _read(path: Path, model: Graph) -> tuple[Mapping[str, Array], dict[str, TensorSpec], Manifest]:
    is_folder_of_dumps = path.is_dir() and not any(path.glob("*.pb"))
    files = sorted(filter(is_tensor_file, path.iterdir())) if is_folder_of_dumps else [path]
    values, specs, manifest = {}, {}, None
    for file in map(peek, files):
        manifest = Manifest.read(file)
        for key in file:
            name = key if key and not file.untyped else file.path.stem
            if file.untyped:
                stored, quantization = _typed_by_model(file.path, model), None
            else:
                stored, quantization = split_value(file[key])
            values[name] = stored
            specs[name] = TensorSpec(dtype(stored.dtype), stored.shape, name, file.specs[key].description, quantization)
    if manifest is None:
        fed = {spec.name for spec in model.inputs} - set(model.source.outputs)
        inputs = [n for n, s in specs.items() if s.description == "input" or (n in fed and s.description != "output")]
        manifest = Manifest(1, inputs, [name for name in specs if name not in inputs], (), None)
    return values, specs, manifest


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
