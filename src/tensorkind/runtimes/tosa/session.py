"""Arm's TOSA reference model. A TFLite model is converted first."""

import json
import math
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorkind.dtypes import format_shape
from tensorkind.errors import ModelError
from tensorkind.models.graph import Source
from tensorkind.models.tosa.graph import Port
from tensorkind.numerics.pack import pack, unpack
from tensorkind.runtimes.install import TOSA_TOOLS, find_tosa_tool
from tensorkind.runtimes.protocol import Options, Session, Value
from tensorkind.runtimes.tosa.tools import Workshop

_REFERENCE_MODEL = "tosa_reference_model"
# How the reference model's .npy files label the types that NumPy lacks.
_DESCRIPTORS = {
    "int4": "|i1",
    "int48": "<i8",
    "bfloat16": "<V2",
    "float8_e4m3fn": "<V1",
    "float8_e8m0fnu": "<V1",
    "float8_e5m2": "|u1",
    "float6_e2m3fn": "|u1",
    "float6_e3m2fn": "|u1",
    "float4_e2m1fn": "|u1",
}
_NPY_START = struct.Struct("<8sH")


def describe() -> dict[str, str]:
    tool, *_ = map(find_tosa_tool, TOSA_TOOLS)
    # The program's own --version ends in an abort.
    version = tool.release("tosa-tools") or "unknown"
    return {"version": version, "providers": "reference model", "location": str(tool.packages or tool.command[0])}


def load(source: Source, options: Options) -> Session:
    options.refuse_unknown("tosa")
    find_tosa_tool(_REFERENCE_MODEL)
    if source.format == "tosa":
        return TosaSession(source, options)
    from tensorkind.runtimes.tosa.from_tflite import ConvertedSession

    return ConvertedSession(source, options, TosaSession)


class TosaSession:
    def __init__(self, source: Source, options: Options) -> None:
        self.notes: tuple[str, ...] = ()
        self._binding = binding = source.binding
        for port in (*binding.inputs, *binding.outputs):
            if port.spec.static_shape is None:
                raise ModelError(
                    f"{port.name!r} has the shape {format_shape(port.spec.shape)}, and the TOSA reference model takes "
                    "only fixed ones. Convert the model with fixed sizes, or run its source as MODEL.tflite@tosa."
                )
        self._workshop = Workshop(options.threads)
        self._keeps_state, self._has_run = options.keep_state and bool(binding.variables), False
        folder = self._workshop.folder
        # The program chooses its parser by the file's extension.
        (folder / "model.tosa").write_bytes(source.read())
        self._input_files = [folder / f"in{index}.npy" for index in range(len(binding.inputs))]
        self._output_files = [folder / f"out{source.outputs.index(port.name)}.npy" for port in binding.outputs]
        description = {
            "tosa_file": "model.tosa",
            "ifm_name": [port.name for port in binding.inputs],
            "ifm_file": [file.name for file in self._input_files],
            "ofm_name": [port.name for port in binding.outputs],
            "ofm_file": [file.name for file in self._output_files],
            "variable_name": binding.variables,
            "variable_file": [f"variable{index}.npy" for index in range(len(binding.variables))],
        }
        (folder / "desc.json").write_text(json.dumps(description))

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        for file, port, value in zip(self._input_files, self._binding.inputs, inputs, strict=True):
            _write(file, port, value)
        resumes = self._keeps_state and self._has_run
        try:
            self._workshop.run(
                _REFERENCE_MODEL,
                "--test_desc=./desc.json",
                "--tosa_level=NONE",
                f"--initialize_variable_tensor_from_numpy={int(resumes)}",
                writes=[file.name for file in self._output_files],
                failure="the TOSA reference model cannot run the model",
            )
            self._has_run = True
            listed = dict(zip(self._output_files, self._binding.outputs, strict=True))
            return [_read(file, port) for file, port in listed.items()]
        finally:
            for file in (*self._input_files, *self._output_files):
                file.unlink(missing_ok=True)


def _is_packed(port: Port) -> bool:
    """Narrow floats are packed along the last axis, but narrow integers are widened."""
    return port.stored.is_packed and port.stored.is_float


def _write(file: Path, port: Port, value: Value) -> None:
    element, shape = port.stored, port.spec.static_shape or ()
    if _is_packed(port):
        value, shape = pack(value), (*shape[:-1], element.nbytes(math.prod(shape[-1:])))
    elif element.is_packed:
        value = value.astype(element.storage.numpy)
    descriptor = "|u1" if port.is_mxint8 else _DESCRIPTORS.get(element.name) or element.numpy.str
    header = f"{{'descr': '{descriptor}', 'fortran_order': False, 'shape': {shape}, }}".encode()
    header += b" " * (-(_NPY_START.size + len(header) + 1) % 64) + b"\n"
    with file.open("wb") as stream:
        stream.write(_NPY_START.pack(b"\x93NUMPY\x01\x00", len(header)) + header)
        stream.write(value.reshape(-1).view(np.uint8))


def _read(file: Path, port: Port) -> Value:
    element, shape = port.spec.dtype, port.spec.static_shape or ()
    data = np.fromfile(file, np.uint8)
    data = data[_NPY_START.size + _NPY_START.unpack_from(data.data)[1] :]
    if _is_packed(port):
        return unpack(data, element, shape)
    values = data.view(element.storage.numpy).astype(element.numpy) if element.is_packed else data.view(element.numpy)
    return values.reshape(shape)
