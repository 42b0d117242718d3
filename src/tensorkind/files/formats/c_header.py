"""A C and C++ header of typed, aligned arrays. With HIP's platform macro defined, vectors are HIP's own types."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from tensorkind.dtypes import ECOSYSTEMS, DType, Kind
from tensorkind.dtypes.catalog import LANE_NAMES
from tensorkind.files import notes
from tensorkind.files.atomic import atomic_file
from tensorkind.files.tensors import Contents, Tensor
from tensorkind.files.text.numerals import TEXT_SPAN, Spelling, format_floats, format_integers
from tensorkind.files.values import spans
from tensorkind.numerics.arrays import Array

ALIGNMENT = 64
_PER_LINE = 8
_INT64_MIN = str(-(2**63))
_PREAMBLE = """\
/* Written by tensorkind, header version {version}. Arrays are row-major. */
#ifndef {guard}
#define {guard}

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#ifndef TENSORKIND_ALIGNED
#if defined(__GNUC__)
#define TENSORKIND_ALIGNED(bytes) __attribute__((aligned(bytes), unused))
#elif defined(__cplusplus)
#define TENSORKIND_ALIGNED(bytes) alignas(bytes)
#else
#define TENSORKIND_ALIGNED(bytes) _Alignas(bytes)
#endif
#ifdef __cplusplus /* HIP's vectors of one lane have an explicit constructor. */
#define TENSORKIND_ONE_LANE(type, x) type{{x}}
#else
#define TENSORKIND_ONE_LANE(type, x) {{x}}
#endif
#endif
"""
_HIP_VECTOR = """\
#if defined(__HIP_PLATFORM_AMD__) || defined(__HIP_PLATFORM_NVIDIA__)
#include <hip/hip_vector_types.h>
typedef {hip} {name};
#else
{own}#endif
"""


def write(path: Path, contents: Contents) -> None:
    # The file's name prefixes every array, which keeps them apart from keywords, libm and other headers.
    prefix = _identifier(path.stem)
    prefix = prefix if prefix[:1].isalpha() else f"tensors_{prefix}".rstrip("_")
    taken: set[str] = set()
    with atomic_file(path) as file:
        file.write(_PREAMBLE.format(version=notes.VERSION, guard=f"TENSORKIND_{prefix.upper()}_H").encode())
        for key, value in contents.metadata.items():
            file.write(f"/* {_literal(key)}: {_literal(value)} */\n".encode())
        for vector in dict.fromkeys(tensor.dtype for tensor in contents.tensors if tensor.dtype.is_vector):
            file.write(_vector_type(vector).encode())
        for tensor in contents.tensors:
            for text in _definition(tensor, f"{prefix}_{_identifier(tensor.name) or 'data'}", taken):
                file.write(text.encode())
        file.write(b"\n#endif\n")


def _definition(tensor: Tensor, wanted: str, taken: set[str]) -> Iterator[str]:
    name = notes.unused(wanted, taken)
    dtype, scaling = tensor.dtype, tensor.scaling
    facts: dict[str, object] = {
        "NAME": _literal(tensor.name) if tensor.name else None,
        "TYPE": _literal(dtype.name),
        "RANK": len(tensor.shape),
        "SHAPE": f"{{{', '.join(map(str, tensor.shape)) or 1}}}",
        "COUNT": tensor.size,
    }
    if dtype.name in ECOSYSTEMS["hip-array"].entries:
        facts |= {"HIP_ARRAY_FORMAT": dtype.code("hip-array"), "HIP_CHANNELS": dtype.lanes}
    if scaling:
        facts |= {"AXIS": scaling.axis, "BLOCK": scaling.block, "SCHEME": scaling.scheme and _literal(scaling.scheme)}
        facts["GLOBAL_SCALE"] = scaling.global_scale
    remark = ""
    if dtype.is_packed:
        tensor, remark = notes.as_packed(tensor), ", packed with the first element in the lowest bits"
    elif dtype.kind is Kind.COMPLEX:
        tensor, remark = notes.as_packed(tensor), ", real and imaginary parts in turn"
    if tensor.dtype.is_float and tensor.dtype.bits < 32:
        remark += ", as bit patterns"
    yield f"\n/* {dtype}{remark} */\n"
    yield from (f"#define {name.upper()}_{fact} {value}\n" for fact, value in facts.items() if value is not None)
    yield f"TENSORKIND_ALIGNED({ALIGNMENT}) static {_c_type(tensor.dtype)} {name}[{max(tensor.size, 1)}] = {{\n"
    values = tensor.open()
    for start, stop in spans(tensor.size, TEXT_SPAN):
        cells = _cells(values.flat(start, stop), tensor.dtype)
        yield "".join(f"    {', '.join(cells[low:high])},\n" for low, high in spans(len(cells), _PER_LINE))
    if not tensor.size:  # C has no empty arrays
        yield f"    {_cells(np.zeros(1, tensor.dtype.numpy), tensor.dtype)[0] if dtype.bits else 0}\n"
    yield "};\n"
    if dtype.kind is Kind.STRING:
        lengths = np.array([len(_encoded(text)) for text in values.array().flat], np.uint32)
        yield from _definition(Tensor.of("", lengths), f"{name}_lengths", taken)
    if scaling:
        yield from _definition(_narrowed(scaling.scale, np.float32), f"{name}_scale", taken)
        yield from _definition(_narrowed(scaling.zero_point, np.int32), f"{name}_zero_point", taken)


def _narrowed(parameter: Tensor, native: type[np.generic]) -> Tensor:
    """A single scale or zero point in 32 bits, as firmware has them, if that is exact."""
    if not parameter.shape:
        wide = parameter.open().array()
        with np.errstate(all="ignore"):
            if wide.astype(native) == wide:
                return Tensor.of("", wide.astype(native))
    return replace(parameter, name="")


def _c_type(dtype: DType) -> str:
    if dtype.kind is Kind.STRING:
        return "const char *const"
    return f"const {f'tensorkind_{dtype}' if dtype.is_vector else _lane_type(dtype)}"


def _lane_type(dtype: DType) -> str:
    plain = {"bool": "bool", "float32": "float", "float64": "double"}
    return plain.get(dtype.scalar.name) or f"{dtype.scalar.storage}_t"


def _vector_type(dtype: DType) -> str:
    name, lane = f"tensorkind_{dtype}", _lane_type(dtype)
    fields = "".join(f" {lane} {field};" for field in LANE_NAMES[: dtype.lanes])
    definition = f"typedef struct {{ TENSORKIND_ALIGNED({dtype.alignment}){fields} }} {name};\n"
    if dtype.is_integer or dtype.bits >= 32:
        definition = _HIP_VECTOR.format(hip=dtype.spelling("hip"), name=name, own=definition)
    return f"\n#ifndef {name.upper()}\n#define {name.upper()}\n{definition}#endif\n"


def _cells(array: Array, dtype: DType) -> list[str]:
    if dtype.kind is Kind.STRING:
        return list(map(_literal, array.tolist()))
    if dtype.is_vector:
        lanes = _cells(array.view(dtype.scalar.numpy), dtype.scalar)
        if dtype.lanes == 1:
            return [f"TENSORKIND_ONE_LANE(tensorkind_{dtype}, {lane})" for lane in lanes]
        return [f"{{{', '.join(lanes[low:high])}}}" for low, high in spans(len(lanes), dtype.lanes)]
    if dtype.is_float and dtype.bits >= 32:
        return format_floats(array, Spelling("NAN", "INFINITY", "-INFINITY", "f" * (dtype.bits == 32)))
    if dtype.is_float:
        return list(map(f"0x{{:0{dtype.bits // 4}x}}".format, array.view(dtype.storage.numpy).tolist()))
    cells = format_integers(array)
    if dtype.bits < 64:
        return cells
    return ["INT64_MIN" if cell == _INT64_MIN else cell + "u" * (dtype.kind is Kind.UINT) for cell in cells]


def _identifier(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:200]


def _encoded(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


def _literal(text: str | bytes) -> str:
    """A C string that is also safe inside a comment, and holds no trigraph."""
    escaped = re.sub(rb'[^ -~]|["\\*?]', lambda byte: b"\\%03o" % byte[0][0], _encoded(text))
    return f'"{escaped.decode()}"'
