"""Runs a TFLite model as TOSA. TOSA's shapes are fixed, so it is converted for each set of input shapes."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from tensorkind.dtypes import Kind
from tensorkind.errors import ModelError
from tensorkind.models.graph import Source
from tensorkind.models.tflite.parser import items, read_tflite_model
from tensorkind.models.tosa import graph as tosa
from tensorkind.runtimes.install import TOSA_CONVERTER
from tensorkind.runtimes.protocol import Options, Session, Value
from tensorkind.runtimes.tosa.tools import Workshop

_FAILURE = "Arm's tools cannot turn the model into TOSA"
_CONVERSIONS_KEPT = 8
Shapes = tuple[tuple[int, ...], ...]


class ConvertedSession:
    def __init__(self, source: Source, options: Options, load: Callable[[Source, Options], Session]) -> None:
        self.notes: tuple[str, ...] = ()
        self._source, self._options, self._load = source, options, load
        self._model = read_tflite_model(source.content, source.label)
        self._subgraph = self._model.tree.subgraphs[source.binding.subgraph]
        self._has_free_sizes = any(-1 in items(tensor.shapeSignature) for tensor in self._subgraph.tensors)
        self._has_free_sizes |= any(spec.shape is None for spec in source.inputs)
        self._converted: dict[Shapes, tuple[Source, Session]] = {}
        if not self._has_free_sizes:
            self._converted[tuple(spec.static_shape or () for spec in source.inputs)] = self._convert([])

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        shapes = tuple(value.shape for value in inputs)
        if shapes not in self._converted:
            if len(self._converted) == _CONVERSIONS_KEPT:
                del self._converted[next(iter(self._converted))]
            self._converted[shapes] = self._convert(inputs)
        converted, session = self._converted[shapes]
        feeds = [_as_type(value, spec.dtype.numpy) for value, spec in zip(inputs, converted.inputs, strict=True)]
        results = dict(zip(converted.outputs, session.run(feeds), strict=True))
        types = self._source.binding.output_types
        # The converter gives one name to outputs that it finds to be equal.
        ports = converted.binding.outputs
        return [_as_type(results[port.name], element.numpy) for port, element in zip(ports, types, strict=True)]

    def _convert(self, inputs: Sequence[Value]) -> tuple[Source, Session]:
        workshop = Workshop(self._options.threads)
        (workshop.folder / "model.tflite").write_bytes(self._with_fixed_shapes(inputs))
        try:
            self._translate(workshop)
        except ModelError as error:
            names = self._model.names(self._subgraph)
            raise ModelError(re.sub(r"\btensor_(\d+)\b", lambda found: names[int(found[1])], str(error))) from None
        converted = tosa.read((workshop.folder / "out.tosa").read_bytes(), "its TOSA form", None).source
        found, expected = converted.binding, self._source.binding
        if (len(found.inputs), len(found.outputs)) != (len(expected.inputs), len(expected.outputs)):
            raise ModelError(f"{_FAILURE}: the result has other inputs or outputs.")
        return converted, self._load(converted, self._options)

    def _translate(self, workshop: Workshop) -> None:
        def stage(result: str, *command: str) -> str:
            workshop.run(*command, "-o", result, writes=[result], failure=_FAILURE)
            return result

        module = stage("converted", TOSA_CONVERTER, "model.tflite")
        types = (self._model.spec(self._subgraph, index, "") for index in range(len(self._subgraph.tensors)))
        try:
            if any(spec and spec.dtype.kind is Kind.UINT for spec in types):
                module = stage(
                    "signless", "tosa-opt", "--tosa-convert-integer-type-to-signless", "--emit-bytecode", module
                )
            stage("out.tosa", "tosa-translate", "--serialize", module)
        except ModelError:
            # The converter leaves what it cannot convert in place, and only its text shows what that is.
            listing = workshop.folder / stage("text", TOSA_CONVERTER, "model.tflite", "--text")
            text = listing.read_text(errors="replace")
            left = re.findall(r'= "?tfl?\.(?!pseudo|no_value)(\w+)(?:.*custom_code = "([^"]*)")?', text)
            if names := dict.fromkeys(custom or builtin.upper() for builtin, custom in left):
                raise ModelError(f"{_FAILURE}: the converter has no rule for its {', '.join(names)}.") from None
            if "tosa.variable" in text:
                raise ModelError(f"{_FAILURE}: tosa-translate cannot read the converter's variables.") from None
            raise

    def _with_fixed_shapes(self, inputs: Sequence[Value]) -> bytes:
        shapes = self._measure(inputs) if self._has_free_sizes else {}
        binding = self._source.binding
        return self._model.entry_point(binding.subgraph, binding.inputs, binding.outputs, shapes)

    def _measure(self, inputs: Sequence[Value]) -> dict[int, tuple[int, ...]]:
        """The shapes in the file hold only for sizes of 1, so LiteRT works out the real ones."""
        from tensorkind.runtimes.litert.session import LiteRtSession

        session = LiteRtSession(self._source, Options(("builtin",), threads=self._options.threads))
        session.run(inputs)
        return session.shapes()


def _as_type(value: Value, wanted: np.dtype[np.generic]) -> Value:
    """The converter drops the sign from unsigned integers, and narrows 64-bit ones."""
    if value.dtype == wanted or (
        value.dtype.kind in "iu" and wanted.kind in "iu" and value.itemsize == wanted.itemsize
    ):
        return value.view(wanted)
    converted = value.astype(wanted)
    if not np.array_equal(converted, value):
        raise ModelError(f"the TOSA form of the model takes {wanted} for {value.dtype}, and these values do not fit.")
    return converted
