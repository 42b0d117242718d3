"""ONNX Runtime.

Options: "reference" (no graph optimisation); an execution provider with its KEY=VALUE settings; custom_ops=LIBRARY,...
"""

import ctypes
import math
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from tensorkind.dtypes import DType, Kind, dtype
from tensorkind.errors import InputError, ModelError, suggest
from tensorkind.models.graph import Source
from tensorkind.numerics.pack import pack, unpack
from tensorkind.runtimes.protocol import Options, Value

_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4
_LIBRARIES = "custom_ops"

# The worker's environment turns telemetry off, but Windows' own tracing listens only to this.
ort.disable_telemetry_events()


class _Session(ort.InferenceSession):  # type: ignore[misc]
    def _validate_input(self, *_: object) -> None:
        """Drops a check that the C++ code repeats: it is quadratic in the inputs, and a cut model has thousands.

        The name is private. If a release drops it, nothing but speed is lost.
        """


def describe() -> dict[str, str]:
    return {"version": ort.__version__, "providers": ", ".join(["reference", *ort.get_available_providers()])}


def load(source: Source, options: Options) -> OrtSession:
    return OrtSession(source, options)


def _provider(options: Options) -> str:
    named = [flag for flag in options.flags if flag.lower() != "reference"]
    if not named:
        options.refuse_unknown("onnxruntime", ["reference"], [_LIBRARIES])
        return _CPU
    available = ort.get_available_providers()
    for provider in available:
        if len(named) == 1 and provider.lower() in (named[0].lower(), f"{named[0].lower()}executionprovider"):
            return str(provider)
    raise ModelError(
        f"this ONNX Runtime has no execution provider {','.join(named)!r}; it has {', '.join(available)}."
        + (suggest(named[0], ["reference"]) or " Install a build of onnxruntime that includes it.")
    )


def _register_libraries(settings: Any, listed: str) -> None:
    for library in listed.split(","):
        if not library:
            raise InputError(f"{_LIBRARIES}= names no library; expected a path, as in {_LIBRARIES}=libmy_ops.so.")
        # The system's loader does not look in the current folder.
        path = Path(library).expanduser()
        settings.register_custom_ops_library(str(path.absolute()) if path.is_file() else library)


@cache
def _load_cuda() -> None:
    """A build for CUDA does not look for the libraries that pip installed unless it is told to."""
    ort.preload_dlls()


def _is_foreign(element: DType) -> bool:
    """Whether it is one of the types that NumPy lacks, and that ONNX Runtime's `run` therefore refuses."""
    return element.kind is not Kind.STRING and not hasattr(np, element.name)


class OrtSession:
    def __init__(self, source: Source, options: Options) -> None:
        provider = _provider(options)
        ort.set_default_logger_severity(_FATAL_ONLY)
        settings = ort.SessionOptions()
        settings.log_severity_level = _FATAL_ONLY
        settings.intra_op_num_threads = options.threads
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        if source.is_variant:
            settings.enable_cpu_mem_arena = False  # it would keep a window's tensors and as much again
            settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the other side may be running
        if "reference" in map(str.lower, options.flags):
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if source.folder:
            settings.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(source.folder)
            )
        if source.format == "ort":  # whatever the file's extension
            settings.add_session_config_entry("session.load_model_format", "ORT")
        provider_settings = dict(options.settings)
        if _LIBRARIES in provider_settings:
            _register_libraries(settings, provider_settings.pop(_LIBRARIES))
        if provider != _CPU:
            _load_cuda()
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        content = source.content if isinstance(source.content, bytes) else str(source.content)
        try:
            self._session = _Session(content, settings, [(provider, provider_settings)], enable_fallback=False)
        except Exception as error:  # its errors share no base class
            if found := re.search(r"(\S+)\(-?\d+\) is not a registered function/op", str(error)):
                raise ModelError(
                    f"ONNX Runtime has no kernel for the operator {found[1]!r}. If it is a custom one, "
                    f"name its library with @onnxruntime:{_LIBRARIES}=LIBRARY."
                ) from None
            raise
        if provider != _CPU and not source.is_variant:
            self._describe(provider)

        self._input_names: Sequence[str] = source.binding
        self._output_names = source.outputs
        types = {output.name: output.type for output in self._session.get_outputs()}
        self._foreign = {
            name: element
            for name, declared in types.items()
            if declared.startswith("tensor(") and _is_foreign(element := dtype(declared))
        }
        self._plain = [name for name in types if name not in self._foreign]

    def _describe(self, provider: str) -> None:
        if provider not in self._session.get_providers():
            raise ModelError(f"{provider} did not start. Its libraries, its driver or its device may be missing.")
        parts = self._session.get_provider_graph_assignment_info()
        taken = sum(len(part.get_nodes()) for part in parts if part.ep_name == provider)
        if not taken:
            raise ModelError(f"{provider} takes no operator of this model, so all of it would run on the CPU.")
        note = f"{provider} took {taken} of {sum(len(part.get_nodes()) for part in parts)} operators."
        if self._session.get_provider_options()[provider].get("use_tf32") == "1":
            self.multiplies_in = dtype("float16")  # which has the precision of TF32
            note += " Its float32 products may be TF32; use_tf32=0 turns that off."
        self.notes = (note,)

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        given = zip(self._input_names, inputs, strict=True)
        feeds = {name: _to_runtime(value) for name, value in given if value is not None}
        plain = self._session.run(self._plain, feeds) if self._plain else []
        results = dict(zip(self._plain, plain, strict=True))
        if self._foreign:
            wrapped = {name: _as_ort_value(value, name) for name, value in feeds.items()}
            fetched = self._session.run_with_ort_values(list(self._foreign), wrapped)
            results |= {
                name: _from_runtime(value, self._foreign[name])
                for name, value in zip(self._foreign, fetched, strict=True)
            }
        return [results[name] for name in self._output_names]


def _to_runtime(value: Value) -> Value:
    if (
        not isinstance(value, np.ndarray)
        or value.dtype.isbuiltin == 1
        or not _is_foreign(element := dtype(value.dtype))
    ):
        return value
    # Packed data goes at the front of an array of the logical shape.
    holder = np.zeros(value.shape, f"u{value.itemsize}")
    packed = pack(value)
    holder.reshape(-1).view(np.uint8)[: packed.size] = packed
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(holder, element.code("onnx"))


def _as_ort_value(value: Value, name: str) -> Any:
    """Outputs of the types that NumPy lacks can be fetched only if every input is one of these."""
    if isinstance(value, ort.OrtValue):
        return value
    if not isinstance(value, np.ndarray):
        raise ModelError(
            f"input {name!r} is a sequence or a map. ONNX Runtime's Python interface cannot feed one "
            "while it returns bfloat16 or a narrower type."
        )
    if not value.dtype.hasobject:
        return ort.OrtValue.ortvalue_from_numpy(value)
    from tensorkind.files.formats.onnx_proto import make_tensor, schema

    # Python cannot make one of strings, but a model can return one.
    model = schema.ModelProto(ir_version=8, opset_import=[schema.OperatorSetIdProto(version=13)])
    model.graph.initializer.append(make_tensor(value, "stored"))
    model.graph.node.add(op_type="Identity", input=["stored"], output=["strings"])
    model.graph.output.add(name="strings")
    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.enable_cpu_mem_arena = 1, False
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _Session(model.SerializeToString(), settings, [_CPU]).run_with_ort_values(["strings"], {})[0]


def _from_runtime(value: Any, element: DType) -> Value:
    shape = tuple(value.shape())
    data = np.empty(element.nbytes(math.prod(shape)), np.uint8)
    ctypes.memmove(data.ctypes.data, value.data_ptr(), min(data.size, value.tensor_size_in_bytes()))
    return unpack(data, element, shape)
