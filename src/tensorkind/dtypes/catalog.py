"""Every element type, declared once. Names are those of NumPy and ml_dtypes."""

from tensorkind.dtypes.core import DType, FloatFormat, Kind, Specials

_FN, _FNUZ, _FINITE = Specials.NAN_AT_TOP, Specials.NAN_AT_NEGATIVE_ZERO, Specials.NONE

# Exponent bits, mantissa bits, bias.
_FLOATS = {
    "float4_e2m1fn": FloatFormat(2, 1, 1, _FINITE),
    "float6_e2m3fn": FloatFormat(2, 3, 1, _FINITE),
    "float6_e3m2fn": FloatFormat(3, 2, 3, _FINITE),
    "float8_e4m3fn": FloatFormat(4, 3, 7, _FN),
    "float8_e5m2": FloatFormat(5, 2, 15),
    "float8_e4m3fnuz": FloatFormat(4, 3, 8, _FNUZ),
    "float8_e5m2fnuz": FloatFormat(5, 2, 16, _FNUZ),
    "float8_e4m3b11fnuz": FloatFormat(4, 3, 11, _FNUZ),
    "float8_e3m4": FloatFormat(3, 4, 3),
    "float8_e4m3": FloatFormat(4, 3, 7),
    "float8_e5m3fnu": FloatFormat(5, 3, 15, _FN, signed=False),
    "float8_e8m0fnu": FloatFormat(8, 0, 127, _FN, signed=False),
    "float16": FloatFormat(5, 10, 15),
    "bfloat16": FloatFormat(8, 7, 127),
    "float32": FloatFormat(8, 23, 127),
    "float64": FloatFormat(11, 52, 1023),
}
_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}

SCALARS: dict[str, DType] = {
    declared.name: declared
    for declared in (
        DType("bool", Kind.BOOL, 8),
        *(DType(f"int{bits}", Kind.INT, bits) for bits in (2, 4, 8, 16, 32, 48, 64)),
        *(DType(f"uint{bits}", Kind.UINT, bits) for bits in (2, 4, 8, 16, 32, 64)),
        *(DType(name, Kind.FLOAT, layout.bits, layout) for name, layout in _FLOATS.items()),
        *(DType(name, Kind.COMPLEX, 2 * _FLOATS[part].bits, _FLOATS[part]) for name, part in _COMPLEX_PARTS.items()),
        DType("string", Kind.STRING, 0),
    )
}

VECTORS: dict[str, DType] = {
    (vector := scalar.vector(lanes)).name: vector
    for scalar in SCALARS.values()
    if (scalar.is_float or scalar.is_integer) and not scalar.is_packed
    for lanes in (1, 2, 3, 4)
}

TYPES = SCALARS | VECTORS
