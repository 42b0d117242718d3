"""Computes a few ONNX operators in float64, for which no runtime has all the kernels."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import dtype
from tensorkind.files.formats.onnx_proto import make_tensor, read_tensor, schema
from tensorkind.models.onnx.parser import tensors_of

_DOUBLE = schema.TensorProto.DOUBLE
_NARROWER = (schema.TensorProto.FLOAT, schema.TensorProto.FLOAT16, schema.TensorProto.BFLOAT16)


def in_float64(standalone: bytes, fed: Mapping[str, NDArray[Any]]) -> NDArray[Any] | None:
    """The only output of a model that holds its weights. None if the standard's own evaluator cannot run it."""
    from onnx import load_from_string
    from onnx.reference import ReferenceEvaluator

    model = schema.ModelProto.FromString(standalone)
    for tensor in (tensor for tensor in tensors_of(model) if tensor.data_type in _NARROWER):
        tensor.CopyFrom(make_tensor(read_tensor(tensor, owner="").astype(np.float64), tensor.name))
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name in ("to", "dtype", "stash_type") and attribute.i in _NARROWER:
            attribute.i = _DOUBLE if attribute.name != "stash_type" else attribute.i
    wide = {name: values.astype(np.float64) if dtype(values.dtype).is_float else values for name, values in fed.items()}
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(load_from_string(model.SerializeToString()))
            result = evaluator.run(None, {info.name: wide[info.name] for info in model.graph.input})[0]  # type: ignore[index]
    except Exception:  # it has no error of its own, and the report is whole without this figure
        return None
    return result if isinstance(result, np.ndarray) and result.dtype == np.float64 else None
