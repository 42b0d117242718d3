"""OpenVINO.

Options: a device and a precision, bare or as device=... and precision=...; "reference"; and any PROPERTY=VALUE.
"""

import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from tensorkind.dtypes import DType, Kind, dtype
from tensorkind.errors import DTypeError, InputError, ModelError, suggest
from tensorkind.models.graph import Source
from tensorkind.models.openvino.parser import spelling_of
from tensorkind.numerics.pack import pack, unpack
from tensorkind.runtimes.protocol import Options, Value

_HINT = "INFERENCE_PRECISION_HINT"
_PRECISIONS = {"f32": "f32", "f16": "f16", "bf16": "bf16", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# Float32 throughout: a FakeQuantize is computed as it is written, and no integer or fused kernel is chosen.
_REFERENCE = {_HINT: "f32", "EXECUTION_MODE_HINT": "ACCURACY", "LP_TRANSFORMS_MODE": "NO", "SNIPPETS_MODE": "DISABLE"}
_NOT_KERNELS = ("Const", "Input", "Output", "Parameter", "Result")
_MOVES = ("Reorder", "Reshape")
_CLUTTER = re.compile(r"(?:Exception from|Check '.*?' failed at) \S+:\d+:|\S*/(?=[\w.-]+\.tflite)")
_core = cache(ov.Core)


def describe() -> dict[str, str]:
    providers = ", ".join(["reference", "f32", "f16", "bf16", *_core().available_devices])
    return {"version": ov.__version__.partition("-")[0], "providers": providers}


def load(source: Source, options: Options) -> OpenVinoSession:
    with _own_words():
        return OpenVinoSession(source, options)


@contextmanager
def _own_words() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ov.frontend.GeneralFailure, ov.frontend.OpConversionFailure) as error:
        raise RuntimeError(_CLUTTER.sub("", str(error))) from None


def _configuration(options: Options) -> tuple[str, dict[str, str]]:
    """The device, and its properties."""
    properties, words = dict(options.settings), [flag.lower() for flag in options.flags]
    devices = [word for word in words if word not in (*_PRECISIONS, "reference")]
    devices += [properties.pop("device")] if "device" in properties else []
    precisions = [word for word in words if word in _PRECISIONS]
    precisions += [properties.pop("precision").lower()] if "precision" in properties else []
    known = [*_core().available_devices, "AUTO", "HETERO"] if devices else []
    for device in devices:
        if re.split("[.:]", device.upper())[0] not in {each.partition(".")[0] for each in known}:
            raise ModelError(
                f"this OpenVINO has no device or option {device!r}; expected {', '.join(known)}, f32, f16, bf16 or "
                f"reference.{suggest(device, [*known, *_PRECISIONS, 'reference'])}"
            )
    if len(devices) > 1 or len(precisions) > 1 or not _PRECISIONS.keys() >= set(precisions):
        raise InputError("openvino takes one device, and one precision of f32, f16 and bf16.")
    device = devices[0].upper() if devices else "CPU"
    defaults = {"INFERENCE_NUM_THREADS": str(options.threads), "ENABLE_CPU_PINNING": "NO"} if device == "CPU" else {}
    defaults |= _REFERENCE if "reference" in words else {}
    return device, defaults | ({_HINT: _PRECISIONS[precisions[0]]} if precisions else {}) | properties


class OpenVinoSession:
    def __init__(self, source: Source, options: Options) -> None:
        device, properties = _configuration(options)
        model, self._inputs, self._outputs = _READERS[source.format](source)
        self._source, self._keeps_state = source, options.keep_state
        try:
            self._compiled = _core().compile_model(model, device, properties)
        except RuntimeError:
            if not source.is_variant:
                raise
            # Exposing a tensor can ask for a kernel from integers to a narrow float, and some of those do not exist.
            self._compiled = _core().compile_model(model, device, properties | {_HINT: "f32"})
        self._request = self._compiled.create_infer_request()
        if not source.is_variant:
            self._describe(model, properties.get(_HINT))

    def _describe(self, model: Any, asked: str | None) -> None:
        """From the kernels that it chose. A hint is not binding, and the default depends on the processor."""
        kernels = list(_kernels(model, self._compiled))
        # A device that does not list its kernels has to be taken at its word.
        used = {element for _, element in kernels} or {_element(self._compiled.get_property(_HINT))}
        narrow = {element for element in used if element.is_float and element.bits < 32}
        self.computes_in = max(narrow, key=lambda element: element.float_format.eps, default=None)  # type: ignore[union-attr]
        self.pinned = {} if narrow else {_HINT: "f32"}
        counts = Counter(element for kind, element in kernels if kind not in _MOVES)
        parts = [f"{count} in {element}" for element, count in counts.most_common()]
        devices = self._compiled.get_property("EXECUTION_DEVICES")
        note = f"OpenVINO's kernels on {devices if isinstance(devices, str) else ' and '.join(devices)}"
        note += f": {', '.join(parts) or 'none that computes'}"
        note += "".join(f"; it also keeps tensors in {element}" for element in narrow - counts.keys())
        if asked and asked != "f32" and _known_element(asked) not in narrow:
            note += f"; none in the {_known_element(asked)} that was asked for"
        self.notes = (f"{note}." + " @openvino:f32 asks for float32." * bool(narrow and not asked),)

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        with _own_words():
            if not self._keeps_state:
                self._request.reset_state()
            for spec, place, value in zip(self._source.inputs, self._inputs, inputs, strict=True):
                if place is not None and value is not None:
                    self._request.set_input_tensor(place, _to_runtime(value))
                elif value is not None and not spec.required:
                    raise ModelError(f"OpenVINO makes a constant of the optional input {spec.name!r}.")
            self._request.infer(share_outputs=True)
            return [_from_runtime(self._request.get_output_tensor(place)) for place in self._outputs]


def _kernels(model: Any, compiled: Any) -> Iterator[tuple[str, DType]]:
    """The kind of each, and the type that it computes in."""
    products = {node.get_friendly_name() for node in model.get_ops() if node.get_type_name() == "MatMul"}
    for node in compiled.get_runtime_model().get_ops():
        facts = {key: str(value.value) for key, value in node.get_rt_info().items()}
        kind, element = facts.get("layerType", ""), _known_element(facts.get("runtimePrecision", ""))
        if element and kind not in _NOT_KERNELS:
            # A kernel that is generated for several operators states the type of its inputs, not that of its products.
            is_generated = kind == "Subgraph" and not products.isdisjoint(facts["originalLayersNames"].split(","))
            yield kind, _element(compiled.get_property(_HINT)) if is_generated and element.bits == 32 else element


# A model; and the place in it of each of the source's inputs, or None for one that it dropped, and of each output.
Read = tuple[Any, Sequence[int | None], Sequence[int]]


def _read_ir(source: Source) -> Read:
    if isinstance(source.content, Path):
        model = _core().read_model(source.content)
    else:
        model = _core().read_model(source.content, source.companions["bin"])
    inputs, outputs = (
        {node.get_friendly_name(): place for place, node in enumerate(nodes)}
        for nodes in (model.get_parameters(), model.get_results())
    )
    return model, [inputs[name] for name in source.binding.inputs], [outputs[name] for name in source.binding.outputs]


def _read_onnx(source: Source) -> Read:
    from tensorkind.files.formats.onnx_proto import make_tensor, schema
    from tensorkind.models.onnx.parser import OnnxModel, tensors_of

    content = source.content
    if isinstance(content, bytes) and source.folder:  # OpenVINO looks for external data only beside a file
        proto = schema.ModelProto.FromString(content)
        if outside := [tensor for tensor in tensors_of(proto) if tensor.data_location]:
            for tensor in outside:
                values = OnnxModel(source.label, proto, source.folder, ()).values(tensor)
                tensor.CopyFrom(make_tensor(values, tensor.name))
            content = proto.SerializeToString()
    model = _core().read_model(content)
    names = zip(source.binding, source.inputs, strict=True)
    return model, _places(model, {name: spec.required for name, spec in names}), range(len(source.outputs))


def _read_tflite(source: Source) -> Read:
    from tensorkind.models.tflite.parser import read_tflite_model

    binding = source.binding
    with tempfile.TemporaryDirectory() as folder:  # its reader takes only files
        file = Path(folder, "model.tflite")
        file.write_bytes(read_tflite_model(source.content, source.label).entry_point(*binding[:3]))
        model = _core().read_model(file)
    outputs = {name: place for place, port in enumerate(model.outputs) for name in port.get_names()}
    inputs = _places(model, {f"tensor_{index}": True for index in binding.inputs})
    return model, inputs, [outputs[f"tensor_{index}"] for index in binding.outputs]


def _places(model: Any, is_required: Mapping[str, bool]) -> list[int | None]:
    """By name. An input that is passed straight on may have lost its own, but then the order tells."""
    places = {
        name: place for place, port in enumerate(model.inputs) for name in port.get_names() if name in is_required
    }
    nameless = [place for place in range(len(model.inputs)) if place not in places.values()]
    lost = [name for name, required in is_required.items() if required and name not in places]
    if nameless and len(nameless) != len(lost):
        raise ModelError("OpenVINO's form of the model has other inputs than the file.")
    places |= zip(lost, nameless, strict=False)
    return [places.get(name) for name in is_required]


_READERS = {"xml": _read_ir, "onnx": _read_onnx, "tflite": _read_tflite}


def _element(stated: Any) -> DType:
    return dtype(stated.get_type_name(), "openvino")


def _known_element(spelling: str) -> DType | None:
    try:
        return dtype(spelling.lower(), "openvino")
    except DTypeError:
        return None


def _to_runtime(value: Value) -> Any:
    element = dtype(value.dtype)
    if element.kind is Kind.STRING:
        return ov.Tensor(value.astype(str))
    tensor = ov.Tensor(getattr(ov.Type, spelling_of(element)), ov.Shape(value.shape))
    if value.size:
        tensor.data.reshape(-1).view(np.uint8)[:] = pack(value)
    return tensor


def _from_runtime(tensor: Any) -> Value:
    element, shape = _element(tensor.element_type), tuple(tensor.shape)
    if element.kind is Kind.STRING:
        return tensor.str_data.astype(object).reshape(shape)
    if not math.prod(shape):
        return np.empty(shape, element.numpy)
    return unpack(np.array(tensor.data).reshape(-1).view(np.uint8), element, shape)
