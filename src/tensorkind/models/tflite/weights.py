"""The constant tensors of a TFLite model, with their quantisation."""

from functools import partial
from pathlib import Path
from typing import Any

from tensorkind.dtypes import DType
from tensorkind.errors import InputError
from tensorkind.files.limits import checked_shape
from tensorkind.files.tensors import Contents, Hint, Scaling, Tensor
from tensorkind.files.values import ArrayValues, Values
from tensorkind.models.tflite.parser import TfliteModel, decoding, items, read_tflite_model
from tensorkind.models.tflite.quantization import has_unknown_scheme, scale_details


def read(path: Path, hint: Hint) -> Contents:
    model = read_tflite_model(path)
    tensors: dict[str, Tensor] = {}
    with decoding(model.label):
        for number, subgraph in enumerate(model.tree.subgraphs):
            for index, (name, stored) in enumerate(zip(model.names(subgraph), items(subgraph.tensors), strict=True)):
                spec = model.spec(subgraph, index, name) if model.is_constant(stored) else None
                if spec is None:
                    continue
                if has_unknown_scheme(stored) or (scale_details(stored) and not spec.quantization):
                    raise InputError(
                        f"tensor {name!r} has a custom quantisation, or scales that the file does not hold"
                    )
                name = f"{name}@{number}" if name in tensors else name
                shape = checked_shape(items(stored.shape), name)
                scaling = Scaling.of(spec.quantization) if spec.quantization else None
                if scaling:
                    scaling.check(name, shape)
                tensors[name] = Tensor(name, spec.dtype, shape, partial(_open, model, stored, spec.dtype), "", scaling)
    return Contents(list(tensors.values()), parts=model.data_files)


def _open(model: TfliteModel, stored: Any, dtype: DType) -> Values:
    return ArrayValues(dtype, model.values(stored))
