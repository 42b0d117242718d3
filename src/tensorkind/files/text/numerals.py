"""Numbers to and from decimal text, exactly. Shared by CSV, JSON and C headers."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

import numpy as np

from tensorkind.dtypes import SCALARS, DType, Kind
from tensorkind.errors import InputError
from tensorkind.numerics.arrays import Array, part_type

# Values formatted at a time; as Python objects they take some hundred bytes each.
TEXT_SPAN = 1 << 16
# As C allows and Microsoft's printf writes them: -nan(ind), 1.#QNAN, -1.#IND00, 1.#INF.
_C_SPECIALS = re.compile(r"([-+]?)(?:nan\(\w*\)|1\.#(?:(inf)|ind|[qs]nan)0*(?:e\+0+)?)")
_WORDS = {"true": "1", "false": "0"}


class Spelling(NamedTuple):
    nan: str = "nan"
    infinity: str = "inf"
    negative_infinity: str = "-inf"
    suffix: str = ""


class OutOfRangeError(InputError):
    """Text holds a number that the type cannot."""


class NotANumberError(InputError):
    """The cell at `position` holds something else."""

    position = 0


def format_floats(array: Array, spelling: Spelling) -> list[str]:
    """Text that reads back as the same values in float32, or in float64 if that is their type."""
    with np.errstate(all="ignore"):
        wide = array.astype(np.float64)
        if array.itemsize == 8:
            choice = np.zeros(len(wide), np.intp)
        else:
            choice = np.where((wide == np.rint(wide)) & (np.abs(wide) < 1e9), 0, _digits(wide) - 6)
    choice[np.isnan(wide)], choice[wide == np.inf], choice[wide == -np.inf] = 4, 5, 6
    # One formatting call for all values is several times faster than one for each; %.0s swallows its value.
    forms = [form + spelling.suffix for form in ("%r", "%.7g", "%.8g", "%.9g")] + ["%.0s" + s for s in spelling[:3]]
    template = "\n".join(np.array(forms, object)[choice].tolist())
    return (template % tuple(wide.tolist())).splitlines()


def _digits(wide: Array) -> Array:
    """The significant digits, from 7 to 9, that are sure to tell a float32 from its neighbours."""
    magnitude = np.abs(wide)
    gap = magnitude - np.nextafter(magnitude.astype(np.float32), np.float32(0))
    digits, unit = np.full(len(wide), 9), 10.0 ** (np.floor(np.log10(magnitude)) - 7)
    for count, place in ((8, unit), (7, 10 * unit)):
        digits[np.abs(np.rint(magnitude / place) * place - magnitude) < 0.49 * gap] = count
    return digits


def format_integers(array: Array) -> list[str]:
    return list(map(str, array.astype(np.uint64 if array.dtype == np.uint64 else np.int64).tolist()))


def wide_type(dtype: DType) -> type[np.generic]:
    """What text is parsed as on its way to `dtype`."""
    return np.float64 if dtype.float_format else np.uint64 if dtype.name == "uint64" else np.int64


def parse_plain(lines: list[str], separator: str | None, dtype: DType) -> Array | None:
    """Fast, for rows of plain numbers of one length; None for anything else."""
    try:
        return np.loadtxt(lines, wide_type(dtype), None, separator, ndmin=2) if any(map(str.strip, lines)) else None
    except ValueError:
        return None


def parse_cells(
    cells: Sequence[str], dtype: DType, place: Callable[[int], str], *, bit_patterns: bool = False
) -> Array:
    """The numbers in `wide_type(dtype)`. `place` says where the cell with a given index is.

    With `bit_patterns`, a hexadecimal number may be a negative integer in two's complement.
    """
    parse: Callable[[str], float] = float if dtype.float_format else int
    try:
        return np.array(list(map(parse, cells)), wide_type(dtype))
    except ValueError, OverflowError:
        pass
    numbers: list[float] = []
    for index, cell in enumerate(cells):
        number = parse_cell(cell)
        if number is None:
            error = NotANumberError(
                f"{place(index)} has {f'{cell!r:.40}' if cell else 'an empty cell'}; expected a number"
            )
            error.position = index
            raise error
        if bit_patterns and dtype.kind is Kind.INT and cell[:2] in ("0x", "0X"):
            number = _twos_complement(int(number), dtype)
        if dtype.float_format:
            numbers.append(float(number))
        elif number.is_finite() and dtype.min <= number <= dtype.max and number == number.to_integral_value():
            numbers.append(int(number))
        else:
            found = "NaN or an empty cell" if number.is_nan() else cell[:40]
            raise OutOfRangeError(f"{place(index)} has {found}, which {dtype} cannot hold")
    return np.array(numbers, wide_type(dtype))


def _twos_complement(bits: int, dtype: DType) -> Decimal:
    """printf's %x first widens a narrow integer, so an int8's -128 may be 0x80 or 0xffffff80."""
    width = bits.bit_length()
    is_negative = width in (dtype.bits, 16, 32, 64) and width >= dtype.bits and bits - (1 << width) >= dtype.min
    return Decimal(bits - (is_negative << width))


def parse_cell(cell: str) -> Decimal | None:
    """Also takes true and false, hexadecimal integers, C's f suffix, its NaNs and a typographic minus."""
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if special := _C_SPECIALS.fullmatch(text):
        return Decimal(special[1] + ("inf" if special[2] else "nan"))
    try:
        if text.lstrip("+-").startswith("0x"):
            return Decimal(int(text[:40], 16))
        number = Decimal(_WORDS.get(text) or (text.removesuffix("f") if "." in text or "e" in text else text))
    except ValueError, InvalidOperation:
        return None
    return None if number.is_snan() else number


def narrow(wide: Array, dtype: DType) -> Array:
    """Parsed numbers in their type. Floats are rounded, but nothing is clipped."""
    if dtype.is_float and dtype.bits < 32:
        from tensorkind.numerics.cast import cast

        return cast(wide, dtype, overflow="error")
    with np.errstate(over="ignore"):
        result: Array = wide.astype(dtype.numpy)
    lost = np.isinf(result) & np.isfinite(wide) if dtype.is_float else (wide < dtype.min) | (wide > dtype.max)
    if lost.any():
        raise OutOfRangeError(f"it has the value {wide[lost][0]}, which {dtype} cannot hold")
    return result


def with_inferred_type[Parsed](parse: Callable[[DType], Parsed]) -> Parsed:
    """The result for the first of int64, uint64 and float64 that holds every number."""
    for name in ("int64", "uint64"):
        try:
            return parse(SCALARS[name])
        except OutOfRangeError:
            continue
    return parse(SCALARS["float64"])


def parts_of(dtype: DType) -> tuple[DType, int]:
    """The real scalar type that an element is written as, and how many of those it takes."""
    return part_type(dtype), 2 if dtype.kind is Kind.COMPLEX else dtype.lanes
