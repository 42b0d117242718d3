"""Takes a TFLite model out of C source, as `xxd -i` and TensorFlow's own tools write it."""

import re
from pathlib import Path

from tensorkind.errors import FileError

C_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp", ".inc")
_COMMENTS = re.compile(r"//.*|/\*(?s:.*?)(?:\*/|\Z)")
_INITIALIZERS = re.compile(r"\{([^{}]*)(\}?)")
_INTEGER = re.compile(r"([-+]?)(?:0x([\da-f]{1,8})|0([0-7]{0,8})|([1-9]\d{0,8}))u?", re.IGNORECASE)
_IDENTIFIER = list(b"TFL3")


def read_c_array(path: Path, label: str) -> bytes:
    source = _COMMENTS.sub(" ", path.read_text(encoding="utf-8-sig", errors="replace"))
    # Fed from a pipe, xxd writes the numbers alone.
    lists = _INITIALIZERS.findall(source) or [(source, "}")]
    models = [found for found in lists if list(map(_byte, found[0].split(",", 8)[4:8])) == _IDENTIFIER]
    if len(models) != 1:
        found = f"{len(models)} TFLite models; expected one" if models else "no array of a TFLite model's bytes"
        remedy = " If it only declares one, name the file that defines it." * (not models and "extern" in source)
        raise FileError(f"{label} holds {found}.{remedy}")
    ((listed, end),) = models
    cells = listed.rstrip().removesuffix(",").split(",")
    values = {cell: _byte(cell) for cell in set(cells)}
    if not end:
        raise FileError(f"{label}: its array has no closing brace, so the file is cut short.")
    if None in values.values():
        place, cell = next((place, cell) for place, cell in enumerate(cells) if values[cell] is None)
        raise FileError(f"{label}: item {place} of its array is {cell.strip()!r:.40}; expected a byte, such as 0x1c.")
    stated = re.findall(r"_(?:len|size)\s*=\s*(\d{1,12})\b", source)
    if len(lists) == len(stated) == 1 and int(stated[0]) > len(cells):
        raise FileError(f"{label}: its array has {len(cells)} bytes, but its length is given as {stated[0]}.")
    return bytes(map(values.__getitem__, cells))  # type: ignore[arg-type]


def _byte(cell: str) -> int | None:
    if not (found := _INTEGER.fullmatch(cell.strip())):
        return None
    sign, hexadecimal, octal, decimal = found.groups()
    value = int(sign + (hexadecimal or decimal or octal or "0"), 16 if hexadecimal else 10 if decimal else 8)
    return value % 256 if -128 <= value < 256 else None
