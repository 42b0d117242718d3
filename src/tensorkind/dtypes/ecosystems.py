"""How each ecosystem, and each version of its schema, spells and numbers the element types."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorkind.dtypes.catalog import DECLARATIONS, LANES, Declaration, Kind

Code = int | tuple[int, ...]


class Entry(NamedTuple):
    spelling: str
    code: Code | None = None


def _table(text: str) -> dict[str, Entry]:
    """Reads rows of "our-name spelling [code]", separated by commas."""
    rows = (row.split() for row in text.split(","))
    return {name: Entry(spelling, *map(int, code)) for name, spelling, *code in rows}


_ONNX = _table("""
    float32 FLOAT 1, uint8 UINT8 2, int8 INT8 3, uint16 UINT16 4, int16 INT16 5, int32 INT32 6, int64 INT64 7,
    string STRING 8, bool BOOL 9, float16 FLOAT16 10, float64 DOUBLE 11, uint32 UINT32 12, uint64 UINT64 13,
    complex64 COMPLEX64 14, complex128 COMPLEX128 15, bfloat16 BFLOAT16 16, float8_e4m3fn FLOAT8E4M3FN 17,
    float8_e4m3fnuz FLOAT8E4M3FNUZ 18, float8_e5m2 FLOAT8E5M2 19, float8_e5m2fnuz FLOAT8E5M2FNUZ 20, uint4 UINT4 21,
    int4 INT4 22, float4_e2m1fn FLOAT4E2M1 23, float8_e8m0fnu FLOAT8E8M0 24, uint2 UINT2 25, int2 INT2 26,
    float6_e2m3fn FLOAT6E2M3 27, float6_e3m2fn FLOAT6E3M2 28""")

_WINML = _table("""
    float32 Float 1, uint8 UInt8 2, int8 Int8 3, uint16 UInt16 4, int16 Int16 5, int32 Int32 6, int64 Int64 7,
    string String 8, bool Boolean 9, float16 Float16 10, float64 Double 11, uint32 UInt32 12, uint64 UInt64 13,
    complex64 Complex64 14, complex128 Complex128 15""")

_TFLITE = _table("""
    float32 FLOAT32 0, float16 FLOAT16 1, int32 INT32 2, uint8 UINT8 3, int64 INT64 4, string STRING 5, bool BOOL 6,
    int16 INT16 7, complex64 COMPLEX64 8, int8 INT8 9, float64 FLOAT64 10, complex128 COMPLEX128 11, uint64 UINT64 12,
    uint32 UINT32 15, uint16 UINT16 16, int4 INT4 17, bfloat16 BFLOAT16 18, int2 INT2 19, uint4 UINT4 20,
    float8_e4m3fn FLOAT8_E4M3FN 21, float8_e5m2 FLOAT8_E5M2 22""")

_TFLITE_C = _table("""
    float32 kTfLiteFloat32 1, int32 kTfLiteInt32 2, uint8 kTfLiteUInt8 3, int64 kTfLiteInt64 4, string kTfLiteString 5,
    bool kTfLiteBool 6, int16 kTfLiteInt16 7, complex64 kTfLiteComplex64 8, int8 kTfLiteInt8 9,
    float16 kTfLiteFloat16 10, float64 kTfLiteFloat64 11, complex128 kTfLiteComplex128 12, uint64 kTfLiteUInt64 13,
    uint32 kTfLiteUInt32 16, uint16 kTfLiteUInt16 17, int4 kTfLiteInt4 18, bfloat16 kTfLiteBFloat16 19,
    int2 kTfLiteInt2 20, uint4 kTfLiteUInt4 21, float8_e4m3fn kTfLiteFloat8E4M3FN 22,
    float8_e5m2 kTfLiteFloat8E5M2 23""")

_TOSA = _table("""
    bool BOOL 1, int4 INT4 2, int8 INT8 3, int16 INT16 4, int32 INT32 5, int48 INT48 6, float32 FP32 7, float16 FP16 8,
    bfloat16 BF16 9, float8_e4m3fn FP8E4M3 11, float8_e5m2 FP8E5M2 12, float6_e2m3fn FP6E2M3 13,
    float6_e3m2fn FP6E3M2 14, float4_e2m1fn FP4E2M1 15, float8_e8m0fnu FP8UE8M0 16, int64 INT64 17""")

_TOSA_2022 = _table("""
    bool BOOL 1, uint8 UINT8 2, int4 INT4 3, int8 INT8 4, int16 INT16 5, int32 INT32 6, int48 INT48 7, float32 FP32 8,
    uint16 UINT16 9, float16 FP16 10, bfloat16 BF16 11""")

_TOSA_2024 = _TOSA_2022 | _table("float8_e4m3fn FP8E4M3 13, float8_e5m2 FP8E5M2 14")

_OPENVINO = _table("""
    bool boolean 1, bfloat16 bf16 2, float16 f16 3, float32 f32 4, float64 f64 5, int4 i4 6, int8 i8 7, int16 i16 8,
    int32 i32 9, int64 i64 10, uint1 u1 11, uint2 u2 12, uint4 u4 14, uint8 u8 16, uint16 u16 17, uint32 u32 18,
    uint64 u64 19, float8_e4m3fn f8e4m3 21, float8_e5m2 f8e5m2 22, string string 23, float4_e2m1fn f4e2m1 24,
    float8_e8m0fnu f8e8m0 25""")

_EXECUTORCH = _table("""
    uint8 BYTE 0, int8 CHAR 1, int16 SHORT 2, int32 INT 3, int64 LONG 4, float16 HALF 5, float32 FLOAT 6,
    float64 DOUBLE 7, complex32 COMPLEX32 8, complex64 COMPLEX64 9, complex128 COMPLEX128 10, bool BOOL 11,
    bfloat16 BFLOAT16 15, float8_e5m2 FLOAT8E5M2 23, float8_e4m3fn FLOAT8E4M3FN 24, float8_e5m2fnuz FLOAT8E5M2FNUZ 25,
    float8_e4m3fnuz FLOAT8E4M3FNUZ 26, uint16 UINT16 27, uint32 UINT32 28, uint64 UINT64 29""")

# ggml's other codes are block formats, which have no elements of their own.
_GGUF = _table("""
    float32 F32 0, float16 F16 1, int8 I8 24, int16 I16 25, int32 I32 26, int64 I64 27, float64 F64 28,
    bfloat16 BF16 30""")

_SAFETENSORS = _table("""
    bool BOOL, uint8 U8, int8 I8, uint16 U16, int16 I16, uint32 U32, int32 I32, uint64 U64, int64 I64, float16 F16,
    bfloat16 BF16, float32 F32, float64 F64, complex64 C64, float8_e4m3fn F8_E4M3, float8_e5m2 F8_E5M2,
    float8_e4m3fnuz F8_E4M3FNUZ, float8_e5m2fnuz F8_E5M2FNUZ, float8_e8m0fnu F8_E8M0, float6_e2m3fn F6_E2M3,
    float6_e3m2fn F6_E3M2, float4_e2m1fn F4""")

_TYPED_ARRAYS = _table("""
    float32 Float32Array, float64 Float64Array, int8 Int8Array, uint8 Uint8Array, int16 Int16Array, uint16 Uint16Array,
    int32 Int32Array, uint32 Uint32Array, int64 BigInt64Array, uint64 BigUint64Array, float16 Float16Array,
    bool Uint8Array, int4 Uint8Array, uint4 Uint8Array, string string[]""")

_TORCH_NAMES = """bool int1 int2 int4 int8 int16 int32 int64 uint1 uint2 uint4 uint8 uint16 uint32 uint64 float16
    bfloat16 float32 float64 complex32 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz
    float8_e8m0fnu"""
_TORCH = {name: Entry(name) for name in _TORCH_NAMES.split()} | {"float4_e2m1fn": Entry("float4_e2m1fn_x2")}

_HIP_DATA_TYPES = _table("""
    float32 HIP_R_32F 0, float64 HIP_R_64F 1, float16 HIP_R_16F 2, int8 HIP_R_8I 3, complex64 HIP_C_32F 4,
    complex128 HIP_C_64F 5, complex32 HIP_C_16F 6, uint8 HIP_R_8U 8, int32 HIP_R_32I 10, uint32 HIP_R_32U 12,
    bfloat16 HIP_R_16BF 14, int4 HIP_R_4I 16, uint4 HIP_R_4U 18, int16 HIP_R_16I 20, uint16 HIP_R_16U 22,
    int64 HIP_R_64I 24, uint64 HIP_R_64U 26, float8_e4m3fn HIP_R_8F_E4M3 28, float8_e5m2 HIP_R_8F_E5M2 29,
    float8_e8m0fnu HIP_R_8F_UE8M0 30, float6_e2m3fn HIP_R_6F_E2M3 31, float6_e3m2fn HIP_R_6F_E3M2 32,
    float4_e2m1fn HIP_R_4F_E2M1 33, float8_e4m3fnuz HIP_R_8F_E4M3_FNUZ 1000, float8_e5m2fnuz HIP_R_8F_E5M2_FNUZ 1001""")

_HIP_ARRAY_FORMATS = _table("""
    uint8 HIP_AD_FORMAT_UNSIGNED_INT8 1, uint16 HIP_AD_FORMAT_UNSIGNED_INT16 2, uint32 HIP_AD_FORMAT_UNSIGNED_INT32 3,
    int8 HIP_AD_FORMAT_SIGNED_INT8 8, int16 HIP_AD_FORMAT_SIGNED_INT16 9, int32 HIP_AD_FORMAT_SIGNED_INT32 10,
    float16 HIP_AD_FORMAT_HALF 16, float32 HIP_AD_FORMAT_FLOAT 32""")

# The stem of a vector's name: uchar, as in uchar4.
_HIP_LANES = _table("""
    int8 char, uint8 uchar, int16 short, uint16 ushort, int32 int, uint32 uint, int64 longlong, uint64 ulonglong,
    float32 float, float64 double""")

_HIP_OTHER_NAMES = _table("""
    bool bool, float16 __half, float16x2 __half2, bfloat16 __hip_bfloat16, bfloat16x2 __hip_bfloat162,
    complex64 hipFloatComplex, complex128 hipDoubleComplex, float8_e4m3fn __hip_fp8_e4m3, float8_e5m2 __hip_fp8_e5m2,
    float8_e4m3fnuz __hip_fp8_e4m3_fnuz, float8_e5m2fnuz __hip_fp8_e5m2_fnuz""")

_HIP_CHANNEL_KINDS = {Kind.INT: ("Signed", 0), Kind.UINT: ("Unsigned", 1), Kind.FLOAT: ("Float", 2)}

_DLPACK_KINDS = {
    Kind.INT: ("kDLInt", 0),
    Kind.UINT: ("kDLUInt", 1),
    Kind.FLOAT: ("kDLFloat", 2),
    Kind.COMPLEX: ("kDLComplex", 5),
    Kind.BOOL: ("kDLBool", 6),
}
_DLPACK_FLOATS = _table("""
    bfloat16 kDLBfloat 4, float8_e3m4 kDLFloat8_e3m4 7, float8_e4m3 kDLFloat8_e4m3 8,
    float8_e4m3b11fnuz kDLFloat8_e4m3b11fnuz 9, float8_e4m3fn kDLFloat8_e4m3fn 10,
    float8_e4m3fnuz kDLFloat8_e4m3fnuz 11, float8_e5m2 kDLFloat8_e5m2 12, float8_e5m2fnuz kDLFloat8_e5m2fnuz 13,
    float8_e8m0fnu kDLFloat8_e8m0fnu 14, float6_e2m3fn kDLFloat6_e2m3fn 15, float6_e3m2fn kDLFloat6_e3m2fn 16,
    float4_e2m1fn kDLFloat4_e2m1fn 17""")


def _hip_names() -> Iterator[tuple[str, Entry]]:
    """C++ type names, with the hipDataType of each scalar as its code."""
    spellings = {name: entry.spelling for name, entry in _HIP_OTHER_NAMES.items()}
    for name, (stem, _) in _HIP_LANES.items():
        c_name = stem.removeprefix("u").replace("longlong", "long long")
        spellings[name] = f"unsigned {c_name}" if stem.startswith("u") else c_name
        spellings |= {f"{name}x{lanes}": f"{stem}{lanes}" for lanes in (1, 2, 3, 4)}
    for name, entry in _HIP_DATA_TYPES.items():
        yield name, Entry(spellings.pop(name, entry.spelling), entry.code)
    yield from ((name, Entry(spelling)) for name, spelling in spellings.items())


def _hip_channel(lane: Declaration, count: int) -> Entry:
    kind_name, kind_code = _HIP_CHANNEL_KINDS[lane.kind]
    widths = [lane.bits if place < count else 0 for place in range(4)]
    return Entry(f"{{{', '.join(map(str, widths))}, hipChannelFormatKind{kind_name}}}", (*widths, kind_code))


def _dlpack() -> Iterator[tuple[str, Entry]]:
    for name, (lane, count) in LANES.items():
        narrow_float = lane.kind is Kind.FLOAT and lane.bits < 16
        generic = None if narrow_float else _DLPACK_KINDS.get(lane.kind)
        if found := _DLPACK_FLOATS.get(lane.name, generic):
            spelling, code = found
            assert isinstance(code, int)
            yield name, Entry(f"{{{spelling}, {lane.bits}, {count}}}", (code, lane.bits, count))


# A HIP array holds one, two or four channels.
_HIP_TEXELS = {name: (lane, n) for name, (lane, n) in LANES.items() if lane.name in _HIP_ARRAY_FORMATS and n != 3}
_NUMPY = {name: Entry(name) for name, *_ in DECLARATIONS if name != "int48"} | {"string": Entry("object")}

# Each ecosystem's title and entries.
TABLES: dict[str, tuple[str, dict[str, Entry]]] = {
    "numpy": ("NumPy with ml_dtypes", _NUMPY),
    "torch": ("torch", _TORCH),
    "onnx": ("ONNX", _ONNX),
    "web": ("onnxruntime JavaScript", {name: Entry(name) for name in _TYPED_ARRAYS}),
    "typedarray": ("JavaScript typed arrays", _TYPED_ARRAYS),
    "typedarray-fallback": ("JavaScript without Float16Array", _TYPED_ARRAYS | _table("float16 Uint16Array")),
    "winml": ("WinML TensorKind", _WINML),
    "tflite": ("TFLite schema", _TFLITE),
    "tflite-c": ("TFLite C API", _TFLITE_C),
    "tosa": ("TOSA", _TOSA),
    "tosa-2024": ("TOSA schema of 2024", _TOSA_2024),
    "tosa-2022": ("TOSA schema of 2022", _TOSA_2022),
    "openvino": ("OpenVINO", _OPENVINO),
    "executorch": ("ExecuTorch ScalarType", _EXECUTORCH),
    "gguf": ("GGUF and ggml", _GGUF),
    "hip": ("HIP", dict(_hip_names())),
    "hip-datatype": ("hipDataType", _HIP_DATA_TYPES),
    "hip-array": ("hipArray_Format", {name: _HIP_ARRAY_FORMATS[lane.name] for name, (lane, _) in _HIP_TEXELS.items()}),
    "hip-channel": ("hipChannelFormatDesc", {name: _hip_channel(*lanes) for name, lanes in _HIP_TEXELS.items()}),
    "safetensors": ("safetensors", _SAFETENSORS),
    "dlpack": ("DLPack", dict(_dlpack())),
}
