"""Every element type, declared once. Names are those of NumPy and ml_dtypes."""

from enum import StrEnum
from typing import NamedTuple

from tensorkind.dtypes.float_format import FloatFormat, Specials


class Kind(StrEnum):
    BOOL = "bool"
    INT = "int"
    UINT = "uint"
    FLOAT = "float"
    COMPLEX = "complex"
    STRING = "string"


class Declaration(NamedTuple):
    name: str
    kind: Kind
    bits: int
    float_format: FloatFormat | None = None

    @property
    def has_vectors(self) -> bool:
        return self.kind in (Kind.INT, Kind.UINT, Kind.FLOAT) and self.bits in (8, 16, 32, 64)


LANE_NAMES = ("x", "y", "z", "w")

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

DECLARATIONS = (
    Declaration("bool", Kind.BOOL, 8),
    *(Declaration(f"int{bits}", Kind.INT, bits) for bits in (1, 2, 4, 8, 16, 32, 48, 64)),
    *(Declaration(f"uint{bits}", Kind.UINT, bits) for bits in (1, 2, 4, 8, 16, 32, 64)),
    *(Declaration(name, Kind.FLOAT, layout.bits, layout) for name, layout in _FLOATS.items()),
    *(Declaration(name, Kind.COMPLEX, 2 * _FLOATS[part].bits, _FLOATS[part]) for name, part in _COMPLEX_PARTS.items()),
    Declaration("string", Kind.STRING, 0),
)

# Every type's name, scalars first, with the declaration and the number of its lanes.
LANES: dict[str, tuple[Declaration, int]] = {scalar.name: (scalar, 1) for scalar in DECLARATIONS} | {
    f"{scalar.name}x{lanes}": (scalar, lanes)
    for scalar in DECLARATIONS
    if scalar.has_vectors
    for lanes in range(1, len(LANE_NAMES) + 1)
}
