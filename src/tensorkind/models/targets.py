"""A model's inputs and outputs as a deployment target sees them, and whether it can bind them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tensorkind.dtypes import ECOSYSTEMS, SCALARS, Kind, TensorSpec
from tensorkind.errors import DTypeError, InputError, suggest
from tensorkind.models.graph import Graph

# What onnxruntime-web 1.31 loads.
WEB_IR_VERSION = 13
WEB_OPSETS = {"ai.onnx": 26, "ai.onnx.ml": 5}
_TOSA_LARGEST_RANK = 6  # at level 8K
# WinML's image metadata. It reports three channels as the four-channel bitmap that holds them.
_PIXEL_FORMATS = {"Gray8": "Gray8", "Rgb8": "Rgba8", "Bgr8": "Bgra8"}
_PIXEL_RANGES = ("NominalRange_0_255", "Normalized_0_1", "Normalized_1_1")

Facts = dict[str, object]


@dataclass(frozen=True)
class Feature:
    """One input or output."""

    name: str
    spec: TensorSpec
    facts: Mapping[str, object]  # in the target's own terms
    problem: str | None = None  # why the target cannot bind it


@dataclass(frozen=True)
class TargetView:
    model: str
    target: str
    title: str
    inputs: tuple[Feature, ...]
    outputs: tuple[Feature, ...]
    facts: Mapping[str, object]  # about the whole model
    model_problems: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def problems(self) -> tuple[str, ...]:
        sides = (("Input", self.inputs), ("Output", self.outputs))
        unbound = (
            f"{side} {each.name!r}: {each.problem}" for side, features in sides for each in features if each.problem
        )
        return (*self.model_problems, *unbound)

    @property
    def ok(self) -> bool:
        return not self.problems


class _CannotBindError(Exception):
    pass


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise _CannotBindError(reason)


def _require_tensor(spec: TensorSpec, title: str) -> None:
    _require(not spec.container, f"{title} binds only tensors, and this is a {spec.container}.")


def _sizes(spec: TensorSpec) -> list[int] | None:
    return None if spec.shape is None else [dim if isinstance(dim, int) else -1 for dim in spec.shape]


def _winml(spec: TensorSpec, graph: Graph, is_output: bool) -> Iterator[Facts]:
    if spec.container:
        yield {"descriptor": f"{spec.container.partition('<')[0].title()}FeatureDescriptor", "required": spec.required}
        yield {"tensor_kind": spec.dtype.spelling("winml")}
        return
    metadata = {
        key: graph.metadata.get(f"Image.{key}") for key in ("BitmapPixelFormat", "ColorSpaceGamma", "NominalPixelRange")
    }
    pixel_format, gamma, pixel_range = metadata.values()
    accepted = (pixel_format in (None, *_PIXEL_FORMATS), gamma != "Linear", pixel_range in (None, *_PIXEL_RANGES))
    is_denoted = spec.image is not None and graph.source.format == "onnx"
    refused = [f"Image.{key} {value}" for (key, value), ok in zip(metadata.items(), accepted, strict=True) if not ok]
    is_image = is_denoted and not refused and spec.dtype.name == "float32"
    sizes = _sizes(spec)
    yield {"descriptor": "ImageFeatureDescriptor" if is_image else "TensorFeatureDescriptor"}
    yield {"tensor_kind": spec.dtype.spelling("winml"), "code": spec.dtype.code("winml"), "shape": sizes}
    yield {"required": spec.required, "unsupported_metadata": bool(is_denoted and refused)}
    if is_image:
        _require(sizes and len(sizes) == 4, f"WinML reads an image as NCHW, and this one is {spec}.")
        height, width = (sizes or [])[2:]
        yield {"pixel_format": _PIXEL_FORMATS[pixel_format or "Bgr8"], "width": width, "height": height}
        yield {"pixel_range": pixel_range or _PIXEL_RANGES[0]}
    elif is_denoted:
        yield {"not_an_image_because": ", ".join(refused) or f"it is {spec.dtype}, not float32"}
    _require(spec.dtype.kind is not Kind.COMPLEX, "WinML names complex tensors but has no class that binds one.")


def _web(spec: TensorSpec, graph: Graph, is_output: bool) -> Iterator[Facts]:
    _require_tensor(spec, "onnxruntime-web")
    element = spec.dtype
    yield {"type": element.spelling("web")}
    array, fallback = element.spelling("typedarray"), element.spelling("typedarray-fallback")
    yield {"typed_array": array}
    if fallback != array:
        yield {"typed_array_fallback": fallback}
    if element.is_packed:
        yield {"values_per_byte": 8 // element.bits}
        _require(
            not is_output, f"onnxruntime-web takes {element} inputs but cannot return such outputs. Cast it to 8 bits."
        )


def _tosa(spec: TensorSpec, graph: Graph, is_output: bool) -> Iterator[Facts]:
    _require_tensor(spec, "TOSA")
    element = stored = spec.dtype
    # RESCALE reads a quantised unsigned integer from the signed type of its width.
    if element.name in ("uint8", "uint16", "uint32") and (spec.quantization or graph.source.format == "tosa"):
        stored = SCALARS[element.name.removeprefix("u")]
    yield {"dtype": stored.spelling("tosa"), "code": stored.code("tosa"), "bits": stored.bits}
    if element.is_integer:
        # The lowest int4 is left out, so that weights are symmetric.
        yield {"quantized_range": list(element.quantized_range(narrow=element.bits == 4))}
    if stored != element:
        yield {"unsigned": True}
    if spec.static_shape is None:
        yield {"needs_fixed_sizes": True}
    rank = len(spec.shape or ())
    _require(rank <= _TOSA_LARGEST_RANK, f"it has {rank} axes; TOSA's level 8K allows {_TOSA_LARGEST_RANK}.")


def _litert(spec: TensorSpec, graph: Graph, is_output: bool) -> Iterator[Facts]:
    _require_tensor(spec, "LiteRT")
    element = spec.dtype
    yield {"tensor_type": element.spelling("tflite"), "code": element.code("tflite")}
    yield {"c_type": element.spelling("tflite-c"), "c_code": element.code("tflite-c"), "shape": _sizes(spec)}
    if spec.quantization and spec.quantization.axis is None:
        yield {"scale": float(spec.quantization.scale), "zero_point": int(spec.quantization.zero_point)}


def _hip(spec: TensorSpec, graph: Graph, is_output: bool) -> Iterator[Facts]:
    _require_tensor(spec, "HIP")
    yield {"element_type": spec.dtype.spelling("hip")}
    # Any type fits a buffer; only some have a hipDataType, or fit the arrays behind textures.
    for fact, ecosystem in (("data_type", "hip-datatype"), ("array_format", "hip-array"), ("channel", "hip-channel")):
        entry = ECOSYSTEMS[ecosystem].entries.get(spec.dtype.name)
        yield {fact: entry and entry.spelling}


def _web_limits(graph: Graph) -> tuple[Facts, list[str]]:
    if graph.source.format != "onnx":
        return {}, []
    ir_version = int(graph.facts["format"].rpartition(" ")[2])
    listed = (entry.rpartition(" ") for entry in graph.facts["opsets"].split(", ") if entry)
    opsets = {domain: int(version) for domain, _, version in listed}
    problems = [
        f"The model uses {domain} opset {opsets[domain]}; onnxruntime-web takes {limit} at most. Export it for that."
        for domain, limit in WEB_OPSETS.items()
        if opsets.get(domain, 0) > limit
    ]
    if ir_version > WEB_IR_VERSION:
        problems.append(f"The model has IR version {ir_version}; onnxruntime-web takes {WEB_IR_VERSION} at most.")
    limits: Facts = {"max_ir_version": WEB_IR_VERSION, "max_opset": WEB_OPSETS["ai.onnx"]}
    return {"ir_version": ir_version, "opset": opsets.get("ai.onnx"), **limits}, problems


@dataclass(frozen=True)
class _Target:
    title: str
    formats: tuple[str, ...] | None  # the models that it loads; None if it loads none itself
    # Yields facts until it meets a reason not to bind, so that those before it are still shown.
    describe: Callable[[TensorSpec, Graph, bool], Iterator[Facts]]
    limits: Callable[[Graph], tuple[Facts, list[str]]] = lambda graph: ({}, [])


TARGETS = {
    "winml": _Target("WinML", ("onnx",), _winml),
    "web": _Target("onnxruntime-web", ("onnx", "ort"), _web, _web_limits),
    "tosa": _Target("TOSA", ("tosa", "tflite"), _tosa),
    "litert": _Target("LiteRT", ("tflite",), _litert),
    "hip": _Target("HIP", None, _hip),
}


def view_for(graph: Graph, target: str) -> TargetView:
    name = target.lower()
    if name not in TARGETS:
        raise InputError(f"Unknown target {target!r}; expected one of {', '.join(TARGETS)}.{suggest(target, TARGETS)}")
    chosen = TARGETS[name]

    def feature(spec: TensorSpec, is_output: bool) -> Feature:
        facts: Facts = {}
        problem = None
        try:
            for found in chosen.describe(spec, graph, is_output):
                facts |= found
        except (_CannotBindError, DTypeError) as error:
            problem = str(error)
        return Feature(graph.public_names.get(spec.name, spec.name), spec, facts, problem)

    inputs, outputs = tuple(feature(s, False) for s in graph.inputs), tuple(feature(s, True) for s in graph.outputs)
    facts, problems = chosen.limits(graph)
    notes = []
    if chosen.formats and graph.source.format not in chosen.formats:
        notes.append(
            f"{chosen.title} loads .{chosen.formats[0]} models, so this one must be converted first. "
            "This is how it would see the same inputs and outputs."
        )
    return TargetView(graph.label, name, chosen.title, inputs, outputs, facts, tuple(problems), tuple(notes))
