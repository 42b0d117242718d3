"""Reads and writes TFLite flatbuffers: their tensors' descriptors, quantisation and stored values."""

import copy
import math
import mmap
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from tensorkind.dtypes import ECOSYSTEMS, SCALARS, Kind, Quantization, TensorSpec, format_shape
from tensorkind.errors import Error, FileError
from tensorkind.numerics.pack import unpack

__all__ = ["TfliteModel", "decoding", "items", "read_tflite_model", "schema", "text"]

IDENTIFIER = b"TFL3"
MAX_TENSORS = 1_000_000
_ALIGNMENT = 64
_DTYPES = {entry.code: SCALARS[name] for name, entry in ECOSYSTEMS["tflite"].entries.items()}


def items(vector: Any) -> list[Any]:
    """A flatbuffer vector as a list; an absent one is None."""
    return [] if vector is None else vector.tolist() if isinstance(vector, np.ndarray) else list(vector)


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


@contextmanager
def decoding(label: str) -> Iterator[None]:
    """Flatbuffers are read without a verifier, so damage shows as an offset or an index out of range."""
    try:
        yield
    except Error:
        raise
    except (struct.error, IndexError, KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FileError(f"{label}: the TFLite model is truncated or damaged ({error}).") from None


@dataclass(frozen=True)
class TfliteModel:
    label: str
    tree: Any  # schema.ModelT, whose buffers are views of `data`
    data: bytes | mmap.mmap

    def names(self, subgraph: Any) -> list[str]:
        """A unique name for each tensor; the format allows empty and repeated ones."""
        given = [text(tensor.name) for tensor in items(subgraph.tensors)]
        uses = Counter(given)
        return [name if name and uses[name] == 1 else f"{name}#{index}" for index, name in enumerate(given)]

    def spec(self, subgraph: Any, index: int, name: str) -> TensorSpec | None:
        """None for resources and variants, which are not tensors of elements."""
        with decoding(self.label):
            tensor = subgraph.tensors[index]
            if tensor.type not in _DTYPES:
                return None
            sizes = items(tensor.shapeSignature) or items(tensor.shape)
            shape = tuple(size if size >= 0 else None for size in sizes)
            element = _DTYPES[tensor.type]
            quantization = self._quantization(subgraph, tensor) if element.is_integer else None
            return TensorSpec(element, shape, name, quantization=quantization)

    def buffer(self, index: int) -> NDArray[np.uint8]:
        with decoding(self.label):
            stored = self.tree.buffers[index]
            if stored.offset > 1:  # past the flatbuffer, as in models over 2 GB
                return np.frombuffer(self.data, np.uint8, stored.size, stored.offset)
            return np.empty(0, np.uint8) if stored.data is None else np.asarray(stored.data, np.uint8)

    def is_constant(self, tensor: Any) -> bool:
        return tensor.buffer > 0 and self.buffer(tensor.buffer).size > 0 and not tensor.isVariable

    def values(self, tensor: Any) -> NDArray[Any]:
        """A constant tensor's stored values, read-only."""
        data, shape = self.buffer(tensor.buffer), tuple(items(tensor.shape))
        subject = f"{self.label}: tensor {text(tensor.name)!r}"
        if tensor.sparsity is not None or tensor.type not in _DTYPES:
            raise FileError(f"{subject} is sparse or is a resource; only dense tensors can be read.")
        element, count = _DTYPES[tensor.type], math.prod(shape)
        with decoding(self.label):
            if element.kind is Kind.STRING:
                offsets = np.frombuffer(data, "<i4", count + 1, offset=4).tolist()
                strings = [data[a:b].tobytes() for a, b in pairwise(offsets)]
                return np.array([s.decode(errors="surrogateescape") for s in strings], object).reshape(shape)
            if min(shape, default=0) < 0 or data.size < element.nbytes(count):
                raise FileError(f"{subject}, {element}{format_shape(shape)}, does not fit its {data.size} bytes.")
            return unpack(data[: element.nbytes(count)], element, shape)

    def serialize(self, tree: Any) -> bytes:
        """The file for an edited copy of `self.tree`."""
        tree = copy.copy(tree)
        tree.buffers = [copy.copy(stored) for stored in tree.buffers]
        outside = [(stored, stored.offset) for stored in tree.buffers if stored.offset > 1]
        with decoding(self.label):
            # An offset takes the same room whatever its value, so a first packing gives the size.
            end = len(_pack(tree)) if outside else 0
            tail = []
            for stored, offset in outside:
                padding = -end % _ALIGNMENT
                tail += [bytes(padding), self.data[offset : offset + stored.size]]
                stored.offset = end + padding
                end = stored.offset + stored.size
            return b"".join([_pack(tree), *tail])

    def _quantization(self, subgraph: Any, tensor: Any) -> Quantization | None:
        stored = tensor.quantization
        if stored is None:
            return None
        if stored.detailsType == schema.QuantizationDetails.BlockwiseQuantization:
            shape, block = items(tensor.shape), stored.details.blockSize
            if block <= 0:
                return None
            blocks = (*shape[:-1], -(-shape[-1] // block))
            scales = self.values(subgraph.tensors[stored.details.scales]).reshape(blocks)
            has_zeros = stored.details.zeroPoints >= 0 and self.is_constant(subgraph.tensors[stored.details.zeroPoints])
            zeros = self.values(subgraph.tensors[stored.details.zeroPoints]).reshape(blocks) if has_zeros else 0
            return Quantization(scales, zeros, len(shape) - 1, block)
        if stored.scale is None or not len(stored.scale):
            return None
        zero_points = items(stored.zeroPoint) or [0]
        if len(stored.scale) == 1:
            return Quantization(float(stored.scale[0]), zero_points[0]) if stored.scale[0] else None
        # Old converters gave a bias the axis of its weights.
        axis = stored.quantizedDimension if len(items(tensor.shape)) > 1 else 0
        return Quantization(np.array(stored.scale), np.array(zero_points) if any(zero_points) else 0, axis)


class _AlignedBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """Kernels read weights in place, so they need the alignment that the generated code does not give them."""

    def CreateNumpyVector(self, array: NDArray[Any]) -> Any:
        if array.dtype == np.uint8:
            self.Prep(16, array.size)
        return super().CreateNumpyVector(array)


def _pack(tree: Any) -> bytes:
    weights = sum(len(stored.data) for stored in tree.buffers if stored.data is not None)
    builder = _AlignedBuilder(min(weights + (1 << 18), flatbuffers.Builder.MAX_BUFFER_SIZE - 1))
    builder.Finish(tree.Pack(builder), IDENTIFIER)
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


def read_tflite_model(source: Path | bytes, label: str | None = None) -> TfliteModel:
    label = label or (str(source) if isinstance(source, Path) else "the TFLite model")
    data: bytes | mmap.mmap = source if isinstance(source, bytes) else b""
    if isinstance(source, Path) and source.stat().st_size:
        with source.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if data[4:8] != IDENTIFIER:
        raise FileError(f"{label}: not a TFLite model: its identifier is {data[4:8]!r}, expected {IDENTIFIER!r}.")
    with decoding(label):
        root = schema.Model.GetRootAs(data)
        _refuse_impossible_counts(root, len(data), label)
        tree = schema.ModelT.InitFromObj(root)
    if not tree.subgraphs or not tree.buffers:
        raise FileError(f"{label}: the TFLite model holds no graph.")
    return TfliteModel(label, tree, data)


def _refuse_impossible_counts(root: Any, size: int, label: str) -> None:
    limit = min(MAX_TENSORS, size // 4)
    counts = [root.BuffersLength(), root.SubgraphsLength(), root.OperatorCodesLength(), root.SignatureDefsLength()]
    if max(counts) <= limit:
        subgraphs = [root.Subgraphs(index) for index in range(root.SubgraphsLength())]
        counts += [sum(g.TensorsLength() for g in subgraphs), sum(g.OperatorsLength() for g in subgraphs)]
    if max(counts) > limit:
        raise FileError(
            f"{label}: the TFLite model lists {max(counts)} tensors or operators in {size} bytes. "
            f"It is damaged, or past the limit of {MAX_TENSORS}."
        )
