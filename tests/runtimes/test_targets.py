"""`inspect --for TARGET`."""

import json

import onnx
import pytest
from builders import TfliteBuilder, onnx_model
from onnx import helper

import tensorkind as tk
from tensorkind.errors import InputError, ModelError
from tensorkind.models.formats import read_graph
from tensorkind.models.targets import TARGETS, WEB_IR_VERSION, WEB_OPSETS, view_for
from tensorkind.reports import targets
from tensorkind.reports.text import render, to_json


def identity(path, dtype="float32", shape=("batch", 3, 8, 6), denotation="", metadata=None, ir_version=10, opsets=None):
    node = helper.make_node("Identity", ["x"], ["y"])
    model = onnx.load(onnx_model(path, [node], {"x": (dtype, shape)}, {"y": (dtype, shape)}))
    model.graph.input[0].type.denotation, model.ir_version = denotation, ir_version
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(*opset) for opset in ({"": 21} | (opsets or {})).items())
    helper.set_model_props(model, {f"Image.{key}": value for key, value in (metadata or {}).items()})
    onnx.save(model, path)
    return read_graph(path)


def test_mnist_is_a_gray_image_for_winml(cli, corpus):
    done = cli("inspect", corpus / "models/mnist.onnx", "--for", "winml", "--json")
    document = json.loads(done.stdout)
    image, scores = document["inputs"][0], document["outputs"][0]
    assert (done.returncode, image["descriptor"], scores["descriptor"]) == (
        0,
        "ImageFeatureDescriptor",
        "TensorFeatureDescriptor",
    )
    assert (image["pixel_format"], image["width"], image["height"], image["required"]) == ("Gray8", 28, 28, True)


@pytest.mark.parametrize(
    ("dtype", "denotation", "metadata", "pixel_format", "flagged"),
    [
        ("float32", "IMAGE", {}, "Bgra8", False),
        ("float32", "IMAGE", {"BitmapPixelFormat": "Rgb8", "NominalPixelRange": "Normalized_1_1"}, "Rgba8", False),
        ("float32", "IMAGE", {"BitmapPixelFormat": "Gray8", "ColorSpaceGamma": "linear"}, "Gray8", False),
        ("float32", "IMAGE", {"BitmapPixelFormat": "rgb8"}, None, True),
        ("float32", "IMAGE", {"ColorSpaceGamma": "Linear"}, None, True),
        ("float32", "IMAGE", {"NominalPixelRange": "NominalRange_16_235"}, None, True),
        ("float16", "IMAGE", {"BitmapPixelFormat": "Rgb8"}, None, False),
        ("float32", "", {"BitmapPixelFormat": "Yuv"}, None, False),
    ],
)
def test_winml_image_rules(tmp_path, dtype, denotation, metadata, pixel_format, flagged):
    view = view_for(identity(tmp_path / "m.onnx", dtype, denotation=denotation, metadata=metadata), "winml")
    facts = view.inputs[0].facts
    assert (view.ok, facts.get("pixel_format"), facts["unsupported_metadata"]) == (True, pixel_format, flagged)
    assert facts["descriptor"].startswith("Image" if pixel_format else "Tensor")
    assert facts["shape"] == [-1, 3, 8, 6]
    assert not pixel_format or (facts["height"], facts["width"]) == (8, 6)


@pytest.mark.parametrize(
    ("target", "dtype", "facts"),
    [
        ("winml", "bool", {"tensor_kind": "Boolean", "code": 9}),
        ("web", "int64", {"type": "int64", "typed_array": "BigInt64Array"}),
        ("web", "float16", {"typed_array": "Float16Array", "typed_array_fallback": "Uint16Array"}),
        ("tosa", "int4", {"dtype": "INT4", "bits": 4, "quantized_range": [-7, 7]}),
        ("tosa", "float16", {"dtype": "FP16", "code": 8, "needs_fixed_sizes": True}),
        ("litert", "int8", {"tensor_type": "INT8", "c_type": "kTfLiteInt8"}),
        ("hip", "uint8", {"element_type": "unsigned char", "array_format": "HIP_AD_FORMAT_UNSIGNED_INT8"}),
        ("hip", "float64", {"element_type": "double", "array_format": None}),
    ],
)
def test_types_in_each_targets_terms(tmp_path, target, dtype, facts):
    view = view_for(identity(tmp_path / "m.onnx", dtype), target)
    assert view.ok
    assert facts.items() <= view.inputs[0].facts.items()


@pytest.mark.parametrize(
    ("target", "model", "words"),
    [
        ("winml", {"dtype": "bfloat16"}, "Input 'x': WinML TensorKind has no bfloat16. The nearest type"),
        ("winml", {"dtype": "complex64"}, "Input 'x': WinML names complex"),
        ("winml", {"denotation": "IMAGE", "shape": (8, 6)}, "Input 'x': WinML reads an image as NCHW"),
        ("web", {"dtype": "int4"}, "Output 'y': onnxruntime-web takes int4 inputs but"),
        ("tosa", {"dtype": "uint8"}, "Input 'x': TOSA has no uint8"),
        ("tosa", {"shape": (1,) * 7}, "Input 'x': it has 7 axes"),
        ("litert", {"dtype": "float4_e2m1fn"}, "Input 'x': TFLite schema has no float4_e2m1fn"),
        ("hip", {"dtype": "string"}, "Input 'x': HIP has no string"),
    ],
)
def test_what_cannot_be_bound_has_a_reason(tmp_path, target, model, words):
    view = view_for(identity(tmp_path / "m.onnx", **model), target)
    assert (view.ok, view.problems[0][: len(words)]) == (False, words)
    assert words in render(*targets.show(view))


def test_a_quantised_unsigned_input_is_tosas_signed_type(tmp_path):
    builder = TfliteBuilder()
    x = builder.tensor("x", "uint8", (1,), 0.5, 3)
    facts = view_for(read_graph(builder.save(tmp_path / "m.tflite", [x], [x])), "tosa").inputs[0].facts
    assert facts == {"dtype": "INT8", "code": 3, "bits": 8, "quantized_range": [0, 255], "unsigned": True}


@pytest.mark.parametrize("excess", [None, "ir", "ai.onnx", "ai.onnx.ml"])
def test_the_webs_limits_are_those_of_the_real_runtime(web, tmp_path, excess):
    opsets = {
        domain.replace("ai.onnx", "") and domain: limit + (domain == excess) for domain, limit in WEB_OPSETS.items()
    }
    graph = identity(tmp_path / "m.onnx", ir_version=WEB_IR_VERSION + (excess == "ir"), opsets=opsets)
    assert view_for(graph, "web").ok == (excess is None)
    if excess:
        with pytest.raises(ModelError, match=r"IR version|[Oo]pset"):
            tk.open(tmp_path / "m.onnx", "web")
    else:
        tk.open(tmp_path / "m.onnx", "web").close()


def test_the_command_exits_with_one_and_the_reason(cli, tmp_path):
    identity(tmp_path / "m.onnx", "bfloat16")
    done = cli("inspect", tmp_path / "m.onnx", "--for", "web")
    assert (done.returncode, "has no bfloat16" in done.stdout) == (1, True)


def test_an_unknown_target_gets_a_suggestion(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'winml'"):
        view_for(identity(tmp_path / "m.onnx"), "winmll")


@pytest.mark.parametrize("name", ["forest_zipmap.onnx", "gather_string.tflite", "kws_int8.tosa", "silero_vad.onnx"])
def test_every_target_reports_on_every_format(corpus, name):
    graph = read_graph(corpus / "models" / name)
    for target in TARGETS:
        view = view_for(graph, target)
        document = json.loads(to_json(targets.document(view)))
        assert (len(document["inputs"]), document["ok"]) == (len(graph.inputs), not document["problems"])
        assert view.outputs[0].name in render(*targets.show(view))
