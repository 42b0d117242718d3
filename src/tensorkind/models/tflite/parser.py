"""Reads and writes TFLite flatbuffers: their tensors' descriptors, quantisation and stored values."""

import copy
import math
import struct
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from tensorkind.dtypes import ECOSYSTEMS, SCALARS, Kind, Quantization, TensorSpec, format_shape
from tensorkind.errors import FileError
from tensorkind.files.locate import inside
from tensorkind.models.damage import reporting_damage
from tensorkind.models.flatbuffer import Data, contents_of
from tensorkind.models.tflite.c_array import C_SUFFIXES, read_c_array
from tensorkind.models.tflite.quantization import read_quantization
from tensorkind.numerics.pack import unpack

__all__ = ["TfliteModel", "decoding", "items", "operator_type", "read_tflite_model", "schema", "text"]

IDENTIFIER = b"TFL3"
MAX_TENSORS = 1_000_000
_ALIGNMENT = 64
_DTYPES = {entry.code: SCALARS[name] for name, entry in ECOSYSTEMS["tflite"].entries.items()}
_BUILTIN_NAMES: dict[int, str] = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def items(vector: Any) -> list[Any]:
    """A flatbuffer vector as a list; an absent one is None."""
    return [] if vector is None else vector.tolist() if isinstance(vector, np.ndarray) else list(vector)


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def operator_type(code: Any) -> str:
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    if number == schema.BuiltinOperator.CUSTOM:
        return text(code.customCode)
    return _BUILTIN_NAMES.get(number, f"BUILTIN_{number}")


decoding = partial(
    reporting_damage,
    "TFLite",
    (struct.error, IndexError, KeyError, TypeError, ValueError, AttributeError, OverflowError),
)


class _OutsideBuffer(schema.BufferT):  # type: ignore[misc]
    """Bytes that lie past the flatbuffer, as in models over 2 GB, or in another file."""

    def __init__(self, view: NDArray[np.uint8]) -> None:
        super().__init__(offset=_ALIGNMENT, size=view.size)
        self.view = view


@dataclass(frozen=True)
class TfliteModel:
    label: str
    tree: Any  # schema.ModelT, whose buffers are views of the files
    data_files: tuple[Path, ...] = ()  # those of its external buffers

    @cached_property
    def _marks_ranks(self) -> bool:
        """Whether an empty shape without `has_rank` is of unknown rank. Older converters wrote a scalar that way."""
        tensors = [tensor for subgraph in self.tree.subgraphs for tensor in items(subgraph.tensors)]
        ranked = (tensor for tensor in tensors if items(tensor.shape) or self.is_constant(tensor))
        return any(tensor.hasRank for tensor in tensors) or not any(ranked)

    def called_subgraphs(self, nodes: Iterable[Any]) -> set[int]:
        """The subgraphs that these operators can reach, at any depth."""
        found: set[int] = set()
        pending = list(nodes)
        while pending:
            node = pending.pop()
            for options in filter(None, (node.builtinOptions, node.builtinOptions2)):
                for field, value in vars(options).items():
                    if "subgraph" in field.lower() or field == "calledComputations":
                        for place in ({value} if isinstance(value, int) else set(items(value))) - found:
                            found.add(place)
                            pending += items(self.tree.subgraphs[place].operators)
        return found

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
            has_rank = sizes or tensor.hasRank or self.is_constant(tensor) or not self._marks_ranks
            shape = tuple(size if size >= 0 else None for size in sizes) if has_rank else None
            element = _DTYPES[tensor.type]
            # Converters leave stale scales on wide floats.
            is_scaled = element.is_integer or (element.is_float and element.bits <= 8 and self.is_constant(tensor))
            quantization = self._quantization(subgraph, tensor) if is_scaled else None
            return TensorSpec(element, shape, name, quantization=quantization)

    def buffer(self, index: int) -> NDArray[np.uint8]:
        with decoding(self.label):
            stored = self.tree.buffers[index]
            if isinstance(stored, _OutsideBuffer):
                return stored.view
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
        """The file for `self.tree` or an edited copy of it, with the weights of any external buffers inside."""
        tree = copy.copy(tree)
        tree.buffers = [copy.copy(stored) for stored in tree.buffers]
        outside = [stored for stored in tree.buffers if isinstance(stored, _OutsideBuffer)]
        with decoding(self.label):
            # An offset takes the same room whatever its value, so a first packing gives the size.
            end = len(_pack(tree)) if outside else 0
            tail: list[bytes | memoryview] = []
            for stored in outside:
                padding = -end % _ALIGNMENT
                tail += [bytes(padding), stored.view.data]
                stored.offset = end + padding
                end = stored.offset + stored.size
            return b"".join([_pack(tree), *tail])

    def entry_point(
        self,
        place: int,
        inputs: Sequence[int],
        outputs: Sequence[int],
        shapes: Mapping[int, Sequence[int]] | None = None,
    ) -> bytes:
        """A file that starts from this subgraph and calls each tensor tensor_INDEX, for simpler readers than LiteRT.

        With `shapes`, no size is left free.
        """
        tree, subgraph = copy.copy(self.tree), copy.copy(self.tree.subgraphs[place])
        subgraph.tensors = [copy.copy(tensor) for tensor in subgraph.tensors]
        for index, tensor in enumerate(subgraph.tensors):
            tensor.name = f"tensor_{index}"
            if shapes is not None:
                tensor.shapeSignature = None
                if index in shapes and not self.is_constant(tensor):
                    tensor.shape = list(shapes[index])
        subgraph.name, subgraph.inputs, subgraph.outputs = "main", list(inputs), list(outputs)
        # The others keep their numbers, which control flow uses.
        called = self.called_subgraphs(items(subgraph.operators))
        tree.subgraphs = [subgraph, *tree.subgraphs[1 : max(called, default=0) + 1]]
        tree.signatureDefs = tree.metadata = tree.metadataBuffer = None
        return self.serialize(tree)

    def _quantization(self, subgraph: Any, tensor: Any) -> Quantization | None:
        def constant(index: int) -> NDArray[Any] | None:
            is_stored = index >= 0 and self.is_constant(subgraph.tensors[index])
            return self.values(subgraph.tensors[index]) if is_stored else None

        return read_quantization(tensor, items(tensor.shape), constant)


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
    is_c = isinstance(source, Path) and source.suffix.lower() in C_SUFFIXES
    data = read_c_array(cast(Path, source), label) if is_c else contents_of(source)
    if data[4:8] != IDENTIFIER:
        raise FileError(f"{label}: not a TFLite model: its identifier is {data[4:8]!r}, expected {IDENTIFIER!r}.")
    with decoding(label):
        root = schema.Model.GetRootAs(data)
        _refuse_impossible_counts(root, len(data), label)
        tree = schema.ModelT.InitFromObj(root)
    if not tree.subgraphs or not tree.buffers:
        raise FileError(f"{label}: the TFLite model holds no graph.")
    with decoding(label):
        _resolve_offsets(tree, data)
        files = _resolve_external_buffers(tree, source, label)
    return TfliteModel(label, tree, files)


def _resolve_offsets(tree: Any, data: Data) -> None:
    """Replaces offsets by the bytes there, since no offset holds in a rewritten file. 1 is a placeholder."""
    tree.buffers = [
        _OutsideBuffer(np.frombuffer(data, np.uint8, stored.size, stored.offset)) if stored.offset > 1 else stored
        for stored in tree.buffers
    ]
    for node in (node for subgraph in tree.subgraphs for node in items(subgraph.operators)):
        if node.largeCustomOptionsOffset > 1 and node.customOptions is None:
            size, offset = node.largeCustomOptionsSize, node.largeCustomOptionsOffset
            node.customOptions = np.frombuffer(data, np.uint8, size, offset)
        node.largeCustomOptionsOffset = node.largeCustomOptionsSize = 0


def _resolve_external_buffers(tree: Any, source: Path | bytes, label: str) -> tuple[Path, ...]:
    """Gives each tensor whose bytes are in another file an ordinary buffer, and returns those files."""
    listed = {entry.id: entry for entry in items(tree.externalBuffers)}
    files: dict[Path, Data] = {}
    places: dict[int, int] = {}
    for tensor in (tensor for subgraph in tree.subgraphs for tensor in items(subgraph.tensors)):
        if tensor.externalBuffer and tensor.externalBuffer not in places:
            entry = listed[tensor.externalBuffer]
            name = text(tree.externalBufferGroups[entry.group].name)
            subject = f"{label} keeps tensor {text(tensor.name)!r} in {name!r}"
            if isinstance(source, bytes):
                raise FileError(f"{subject}. Open the model by its path, not from bytes.")
            if text(entry.packing) not in ("", "unpacked"):
                raise FileError(f"{subject}, packed as {text(entry.packing)!r}; only unpacked weights can be read.")
            if (path := inside(source.parent, name, owner=label)) not in files:
                files[path] = contents_of(path)
            if entry.offset + entry.length > len(files[path]):
                raise FileError(f"{subject}, up to byte {entry.offset + entry.length}, but that file is shorter.")
            places[tensor.externalBuffer] = len(tree.buffers)
            tree.buffers.append(_OutsideBuffer(np.frombuffer(files[path], np.uint8, entry.length, entry.offset)))
        if tensor.externalBuffer:
            tensor.buffer, tensor.externalBuffer = places[tensor.externalBuffer], 0
    tree.externalBuffers = tree.externalBufferGroups = None
    return tuple(files)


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
