"""Spellings and codes, against the upstream enums."""

import importlib.util
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated

import tensorkind as tk
from tensorkind.dtypes import ECOSYSTEMS
from tensorkind.dtypes.core import TYPES


@pytest.fixture(scope="module")
def upstream(corpus):
    return json.loads((corpus.parent / "type_codes.json").read_text())


def ours(ecosystem):
    return dict(ECOSYSTEMS[ecosystem].entries.values())


@pytest.mark.parametrize(
    ("ecosystem", "project", "enum", "not_element_types"),
    [
        ("onnx", "onnx", "TensorProto.DataType", "UNDEFINED"),
        ("tflite", "tflite", "TensorType", "RESOURCE VARIANT"),
        ("tflite-c", "tflite", "TfLiteType", "kTfLiteNoType kTfLiteResource kTfLiteVariant"),
        ("tosa", "tosa", "DType", "UNKNOWN SHAPE MXINT8"),
        ("tosa-2022", "tosa", "DType_2022", "UNKNOWN"),
        ("tosa-2024", "tosa", "DType_2024", "UNKNOWN SHAPE"),
        ("winml", "winml", "TensorKind", "Undefined"),
        ("hip-array", "hip", "hipArray_Format", ""),
    ],
)
def test_enums(upstream, ecosystem, project, enum, not_element_types):
    codes = upstream[project][enum]["codes"]
    assert ours(ecosystem) == {name: code for name, code in codes.items() if name not in not_element_types.split()}


def test_hip_data_types(upstream):
    codes = upstream["hip"]["hipDataType"]["codes"]
    assert ours("hip-datatype").items() <= codes.items()
    assert {name for name in codes if name.startswith("HIP_R")} <= ours("hip-datatype").keys()
    kinds = upstream["hip"]["hipChannelFormatKind"]["codes"]
    assert tk.dtype("ushort2").code("hip-channel") == (16, 16, 0, 0, kinds["hipChannelFormatKindUnsigned"])


def test_dlpack_safetensors_javascript_and_torch(upstream):
    codes = upstream["dlpack"]["DLDataTypeCode"]["codes"]
    assert {spelling[1:].split(",")[0]: code[0] for spelling, code in ours("dlpack").items()} == {
        name: code for name, code in codes.items() if name != "kDLOpaqueHandle"
    }
    bits = upstream["safetensors"]["Dtype"]["bits"]
    assert {name: tk.dtype(name, "safetensors").bits for name in ours("safetensors")} == bits
    javascript = upstream["onnxruntime_js"]["NUMERIC_TENSOR_TYPE_TO_TYPEDARRAY_MAP"]
    for ecosystem, arrays in (("typedarray", "typed_arrays"), ("typedarray-fallback", "fallback_typed_arrays")):
        assert {name: tk.dtype(name, "web").spelling(ecosystem) for name in javascript[arrays]} == javascript[arrays]
    torch = upstream["torch"]["dtype"]
    assert all(tk.dtype(name, "torch").numpy.itemsize == torch["itemsize"][name] for name in ours("torch"))
    assert all(tk.dtype(alias, "torch").name == name for alias, name in torch["aliases"].items() if alias != "bit")


def test_installed_enums():
    for name, code in list(onnx.TensorProto.DataType.items())[1:]:
        assert tk.dtype(code, "onnx").spelling("onnx") == name
        assert tk.dtype(code, "onnx").numpy == onnx.helper.tensor_dtype_to_np_dtype(code)
    assert ours("tflite").items() <= vars(schema_py_generated.TensorType).items()


def test_ggml_enum():
    gguf = pytest.importorskip("gguf")
    assert ours("gguf") == {kind.name: kind.value for kind, (block, _) in gguf.GGML_QUANT_SIZES.items() if block == 1}
    assert all(tk.dtype(code, "ggml").nbytes() == gguf.GGML_QUANT_SIZES[code][1] for code in ours("gguf").values())


def installed_file(package, name):
    """Reading these spares the import, which is slow and may send telemetry."""
    spec = importlib.util.find_spec(package) or pytest.skip(f"{package} is not installed")
    return (Path(next(iter(spec.submodule_search_locations))) / name).read_text()


def test_openvino_enum():
    header = installed_file("openvino", "include/openvino/core/type/element_type.hpp")
    names = re.findall(r"^ +(\w+),", header.partition("enum class Type_t {")[2].partition("}")[0], re.MULTILINE)
    assert ours("openvino") == {n: code for code, n in enumerate(names) if n not in ("dynamic", "u3", "u6", "nf4")}


def test_executorch_enum():
    codes = re.findall(r"(\w+) = (\d+)", installed_file("executorch", "exir/scalar_type.py"))
    assert ours("executorch") == {name: int(code) for name, code in codes if not name.startswith(("Q", "BITS"))}


@pytest.mark.parametrize("ecosystem", ECOSYSTEMS)
def test_both_ways(ecosystem):
    ours_by_spelling = Counter(entry.spelling for entry in ECOSYSTEMS[ecosystem].entries.values())
    for name, (spelling, code) in ECOSYSTEMS[ecosystem].entries.items():
        assert tk.dtype(spelling, ecosystem).spelling(ecosystem) == spelling
        if ours_by_spelling[spelling] == 1:
            assert tk.dtype(spelling, ecosystem).name == name
            assert code is None or tk.dtype(code, ecosystem).name == name


def test_numpy_round_trip():
    assert all(tk.dtype(np.zeros(2, dtype.numpy).dtype) == dtype for dtype in TYPES.values())


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("bf16", "bfloat16"),
        (" FP16 ", "float16"),
        ("torch.float8_e4m3fn", "float8_e4m3fn"),
        ("F8_E4M3", "float8_e4m3fn"),
        ("float8_e4m3", "float8_e4m3"),
        ("e8m0", "float8_e8m0fnu"),
        ("tensor(double)", "float64"),
        ("kTfLiteInt4", "int4"),
        ("GGML_TYPE_BF16", "bfloat16"),
        ("ov::element::f8e4m3", "float8_e4m3fn"),
        ("ScalarType.HALF", "float16"),
        ("uchar3", "uint8x3"),
        ("int4", "int4"),
        (">f4", "float32"),
        (ml_dtypes.uint2, "uint2"),
        (np.dtype("<U3"), "string"),
    ],
)
def test_spellings(source, name):
    assert tk.dtype(source).name == name


def test_hip_names_mean_vectors():
    vector = tk.dtype("int4", "hip")
    assert (vector.scalar.name, vector.lanes, vector.nbytes(), vector.alignment) == ("int32", 4, 16, 16)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: tk.dtype("bflaot16"), "Did you mean 'bfloat16'"),
        (lambda: tk.dtype("float8"), "ambiguous"),
        (lambda: tk.dtype("float4"), "HIP"),
        (lambda: tk.dtype("u1"), "OpenVINO"),
        (lambda: tk.dtype(17), "ecosystem"),
        (lambda: tk.dtype(99, "onnx"), "code 99"),
        (lambda: tk.dtype(None), "not an element type"),
        (lambda: tk.dtype("bf16").code("winml"), "nearest type there that holds every value is float32"),
        (lambda: tk.dtype("uint8").code("tosa"), "is int16"),
        (lambda: tk.dtype("complex128").code("tosa"), "No type there"),
        (lambda: tk.dtype("int8").code("onx"), "Did you mean 'onnx'"),
    ],
)
def test_errors(attempt, message):
    with pytest.raises(tk.Error, match=message):
        attempt()


def test_types_need_no_heavy_import():
    program = "import sys, tensorkind as tk; tk.dtype('bf16').spelling('torch'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "torch", "numba"} & set(loaded)
