"""Which of a model's tensors each file of a board's dump holds, by its name: the tensor's own, or its index."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tensorkind.checking.inputs.supplied import load_flat, split_value
from tensorkind.dtypes import TensorSpec, format_shape
from tensorkind.errors import FileError
from tensorkind.files.store import TensorFile
from tensorkind.models.graph import Graph
from tensorkind.numerics.arrays import Array

# As in 12, t12, tensor_012 and 12_conv. "layer_3" and "output_0" count something else.
_NUMBERED = re.compile(r"(?:t|tensor)?[-_ ]?(\d{1,9})(?:[-_ .].*)?", re.IGNORECASE)


def dumped_tensors(files: Sequence[TensorFile], model: Graph) -> dict[Path, tuple[TensorSpec, Array]]:
    """For the files that hold one nameless tensor and are named after one of the model's, in its type and shape."""
    nameless = {file.path: file for file in files if file.untyped or list(file) == [""]}
    spellings = defaultdict(set)
    for name in model.specs:
        for each in (name, model.public_names.get(name, name)):
            spellings[_plain(each)].add(name)
    named = {path: names for path in nameless if len(names := spellings[_plain(path.stem)]) == 1}
    found = {path: _read(nameless[path], model.specs[min(names)]) for path, names in named.items()}
    numbered = model.numbered()
    indices = {path: int(m[1]) for path in nameless if path not in found and (m := _NUMBERED.fullmatch(path.stem))}
    specs = {path: model.specs.get(numbered[index]) for path, index in indices.items() if index < len(numbered)}
    # 0.bin and 1.bin may just as well count the outputs. A dump by index shows that it is one by holding an output.
    counts_outputs = sorted(indices.values()) == list(range(len(model.outputs)))
    if not counts_outputs and any(spec and spec.name in model.source.outputs for spec in specs.values()):
        if unknown := [path for path in indices if not specs.get(path)]:
            raise FileError(f"{unknown[0]} is named by index, but {model.label} has no tensor {indices[unknown[0]]}.")
        found |= {path: _read(nameless[path], spec) for path, spec in specs.items() if spec}
    holders: dict[str, Path] = {}
    for path, (spec, _) in found.items():
        if holders.setdefault(spec.name, path) != path:
            raise FileError(f"{holders[spec.name]} and {path.name} both stand for the tensor {spec.name!r}.")
    return found


def _plain(name: str) -> str:
    """A file's name cannot hold slashes or colons, and each program puts something else in their place."""
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _read(file: TensorFile, spec: TensorSpec) -> tuple[TensorSpec, Array]:
    values, scales = (load_flat(file.path, spec), None) if file.untyped else split_value(file[""])
    if scales is None and values.dtype == spec.dtype.numpy:
        scales = spec.quantization
    shaped = _shaped(values, spec) if file.untyped or values.ndim == 1 else values
    if shaped is None and file.untyped:
        expected = f"{spec.dtype}{format_shape(spec.shape)}"
        raise FileError(f"{file.path} holds {values.size} values, but tensor {spec.name!r} is {expected}.")
    return replace(spec, quantization=scales), values if shaped is None else shaped


def _shaped(flat: Array, spec: TensorSpec) -> Array | None:
    """Several runs lie along the one free axis, or along a new leading one. None if the values do not fit."""
    if spec.shape is None:
        return flat
    shape = tuple(size if isinstance(size, int) else 1 for size in spec.shape)
    runs, rest = divmod(flat.size, math.prod(shape)) if math.prod(shape) else (0, flat.size)
    free = [axis for axis, size in enumerate(spec.shape) if not isinstance(size, int)]
    if rest or (math.prod(shape) and not runs):
        return None
    if runs <= 1 or not free:
        return flat.reshape(shape if runs <= 1 else (runs, *shape))
    return flat.reshape([-1 if axis in free else size for axis, size in enumerate(shape)]) if len(free) == 1 else flat
