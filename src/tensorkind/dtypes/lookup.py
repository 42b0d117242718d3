"""Finds the element type that a name, a code or another library's dtype stands for."""

from __future__ import annotations

import re
from functools import cache, lru_cache
from numbers import Integral
from typing import TYPE_CHECKING, Any

from tensorkind.dtypes.catalog import LANE_NAMES
from tensorkind.dtypes.core import ECOSYSTEMS, NUMPY_TAG, SCALARS, TYPES, VECTORS, DType, Ecosystem, find_ecosystem
from tensorkind.errors import DTypeError, suggest

if TYPE_CHECKING:
    import numpy as np

# Also torch dtypes, which cannot be named without importing torch.
type DTypeLike = DType | str | np.dtype[Any] | type | Any

_NICKNAMES = {
    "half": "float16",
    "single": "float32",
    "fp64": "float64",
    "long": "int64",
    "str": "string",
    "chalf": "complex32",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "fp4": "float4_e2m1fn",
    "qint8": "int8",
    "quint8": "uint8",
    "qint32": "int32",
}
_AMBIGUOUS = {
    "float4": "float4_e2m1fn, or HIP's four-lane float32x4",
    "f4": "float4_e2m1fn (F4 in safetensors), or float32 (f4 in NumPy)",
    "i4": "int4, or int32 (i4 in NumPy)",
    "u1": "uint1 (u1 in OpenVINO), or uint8 (u1 in NumPy)",
    "u2": "uint2 (u2 in OpenVINO), or uint16 (u2 in NumPy)",
    "byte": "uint8 (BYTE in ExecuTorch), or int8 (byte in NumPy)",
    "u4": "uint4, or uint32 (u4 in NumPy)",
    "e4m3": "float8_e4m3fn (the usual one, without infinities), or float8_e4m3",
    **dict.fromkeys(("float8", "fp8", "f8"), "float8_e4m3fn, float8_e5m2, or another float8_ type"),
    **dict.fromkeys(("float6", "fp6", "f6"), "float6_e2m3fn or float6_e3m2fn"),
}
_QUALIFIER = re.compile(
    r"^(?:(?:torch|np|numpy|ml_dtypes|jnp|tf|(?:onnx\.)?TensorProto|TensorKind|TensorType|DType|ScalarType"
    r"|(?:ov\.|openvino\.)?Type|GGMLQuantizationType)\.|GGML_TYPE_|ov::element::)"
)


def dtype(source: DTypeLike, ecosystem: str | None = None) -> DType:
    """The element type for any unambiguous spelling, a NumPy, ml_dtypes or torch dtype, or a code.

    A code needs its ecosystem, and so does a name that means something else there: `dtype("int4", "hip")`.
    """
    if isinstance(source, DType):
        return source
    if isinstance(source, str):
        return _from_name(source, ecosystem)
    if hasattr(source, "isalignedstruct"):  # spares a NumPy dtype the slow tests below
        return _from_numpy(source)
    if isinstance(source, Integral | tuple):
        if ecosystem is None:
            raise DTypeError(
                f"The code {source} means nothing without its ecosystem; pass one, as in dtype(17, 'onnx')."
            )
        return find_ecosystem(ecosystem).from_code(source if isinstance(source, tuple) else int(source))
    if type(source).__module__ == "torch":
        return _from_name(str(source), "torch")
    return _from_numpy(source)


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _spellings(ecosystem: Ecosystem) -> dict[str, DType]:
    return {_fold(entry.spelling): TYPES[name] for name, entry in reversed(list(ecosystem.entries.items()))}


@cache
def _index() -> dict[str, DType]:
    index: dict[str, DType] = {}
    for name, scalar in SCALARS.items():
        if narrow := re.fullmatch(r"float(\d)_((e\dm\d)\w*)", name):
            bits, full, fields = narrow.groups()
            for prefix in ("", f"float{bits}", f"fp{bits}", f"f{bits}"):
                index.setdefault(prefix + fields, scalar)
                index[prefix + full] = scalar
    for ecosystem in ECOSYSTEMS.values():
        # Several types share each of these spellings.
        if ecosystem.name not in ("typedarray-fallback", "hip-array"):
            index |= _spellings(ecosystem)
    index |= {name: SCALARS[meant] for name, meant in _NICKNAMES.items()}
    index |= {f"{sign}long{lanes}": VECTORS[f"{sign}int64x{lanes}"] for sign in ("", "u") for lanes in (1, 2, 3, 4)}
    index |= {_fold(name): known for name, known in TYPES.items()}
    return {name: known for name, known in index.items() if name not in _AMBIGUOUS}


@lru_cache(maxsize=1024)
def _from_name(text: str, ecosystem_name: str | None) -> DType:
    name = _QUALIFIER.sub("", text.strip())
    name = name.removeprefix("tensor(").removesuffix(")")
    folded = _fold(name)
    if ecosystem_name is not None:
        family = find_ecosystem(ecosystem_name)
        for ecosystem in (family, *(other for other in ECOSYSTEMS.values() if other.name.startswith(family.name))):
            if found := _spellings(ecosystem).get(folded):
                return found
    if name == "F4":
        return SCALARS["float4_e2m1fn"]
    if folded in _AMBIGUOUS:
        raise DTypeError(f"The type name {text!r} is ambiguous: it could mean {_AMBIGUOUS[folded]}.")
    if name.startswith(("<", ">", "|", "=")):
        return _from_numpy(name)
    if found := _index().get(folded):
        if ecosystem_name is not None:
            find_ecosystem(ecosystem_name).entry(found)
        return found
    hint = suggest(name, SCALARS) or suggest(folded, _index())
    raise DTypeError(f"Unknown element type {text!r}.{hint} `tensorkind types` lists them all.")


def _from_numpy(source: Any) -> DType:
    import numpy as np

    try:
        if source is None:
            raise TypeError  # NumPy would read it as float64
        native = np.dtype(source)
    except TypeError, ValueError, SyntaxError:
        raise DTypeError(
            f"{source!r:.80} is not an element type; expected a name, or a NumPy or torch dtype."
        ) from None
    if native.metadata and NUMPY_TAG in native.metadata and native.kind == "i" and native.itemsize == 8:
        return SCALARS[native.metadata[NUMPY_TAG]]
    return _from_untagged(native)


@lru_cache(maxsize=256)
def _from_untagged(native: np.dtype[Any]) -> DType:
    if native.kind in "OUST":
        return SCALARS["string"]
    if native.names and native.names == LANE_NAMES[: len(native.names)]:
        vector = _from_untagged(native[0]).vector(len(native.names))
        if native.newbyteorder("=") == vector.numpy:
            return vector
    if native.name not in SCALARS:
        raise DTypeError(f"The NumPy dtype {native} is not a tensor element type. `tensorkind types` lists them all.")
    return SCALARS[native.name]
