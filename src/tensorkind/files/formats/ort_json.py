"""JSON tensors as onnxruntime JavaScript has them, {type, dims, data}, and nested lists. Comments are allowed."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorkind.dtypes import DType, Kind, format_shape
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import InputError
from tensorkind.files import notes
from tensorkind.files.atomic import atomic_file
from tensorkind.files.buffers import Buffer, Spool
from tensorkind.files.limits import MAX_NESTING, blaming, check_header_size, checked_shape, fit_shape, subject
from tensorkind.files.tensors import Contents, Hint, Tensor
from tensorkind.files.text.numerals import (
    TEXT_SPAN,
    Spelling,
    format_floats,
    format_integers,
    narrow,
    parse_cells,
    parse_plain,
    parts_of,
    with_inferred_type,
)
from tensorkind.files.text.strict_json import parse_json
from tensorkind.files.values import ItemValues, Values, spans
from tensorkind.numerics.arrays import Array

METADATA = "__metadata__"
# JSON has no such numbers; JavaScript's Number() reads these strings.
_SPELLING = Spelling('"NaN"', '"Infinity"', '"-Infinity"')
_LONG_LIST = 1 << 16
_BLOCK = 1 << 20
_PLACEHOLDER = "\0long list"
_COMMENT = rb"//[^\n]*+|/\*.*?(?:\*/|\Z)"
_LAST = rb"(?:\s++|" + _COMMENT + rb")*+[\]}]"
# Passes over ordinary JSON, then takes a flat "data" list, or a comment or a comma before a closing bracket.
_SCAN = re.compile(
    rb'(?:[^"/,]++|"(?!data")(?:[^"\\]++|\\.)*+"?|,(?!' + _LAST + rb"))*+"
    rb'(?:"data"(?:\s*+:\s*+(\[(?:[-+\d.,eE\s]++|"[-+\w.]*+"|true|false)*+\]))?|(' + _COMMENT + rb"|,)|.|\Z)",
    re.DOTALL,
)


@dataclass(frozen=True)
class _LongList:
    """A list that is left in the file until its values are wanted."""

    buffer: Buffer
    start: int
    stop: int

    def blocks(self) -> Iterator[str]:
        """Each holds whole values, on one line."""
        rest = ""
        for low, high in spans(self.stop - self.start - 2, _BLOCK):
            text = self.buffer.view(self.start + 1 + low, self.start + 1 + high).tobytes().translate(None, b'"')
            block, found, rest = (rest + text.decode().replace("\r", " ").replace("\n", " ")).rpartition(",")
            if found:
                yield block
            elif len(rest) > 2 * _BLOCK:
                raise InputError(f"it has {len(rest):,} characters without a comma; expected numbers")
        if rest.strip():
            yield rest

    def parsed(self) -> Any:
        check_header_size(self.stop - self.start, "a list of strings, or one without a type,")
        return parse_json(self.buffer.data[self.start : self.stop].decode(), "a data list")


def read(path: Path, hint: Hint) -> Contents:
    document, long_lists = _parse(Buffer.of_path(path))
    metadata = notes.checked_metadata(document.pop(METADATA, {})) if isinstance(document, dict) else {}
    found = list(_find_typed(document, ()))
    given = Counter(item.get("name") for _, item in found if isinstance(item.get("name"), str))
    tensors = []
    for keys, item in found:
        # A tensor in a list has no key to go by.
        own = item.get("name") if not keys or isinstance(keys[-1], int) else None
        name = own if isinstance(own, str) and given[own] == 1 else "/".join(map(str, keys))
        tensors.append(_typed(path, name, item, long_lists))
    if not found:
        tensors = [_nested(name, item, hint) for name, item in _find_lists(document, (), long_lists)]
    elif isinstance(document, dict) and found[0][0]:
        holders = {keys[0] for keys, _ in found}
        lists = {key: item for key, item in document.items() if key not in holders and isinstance(item, list) and item}
        tensors += [_nested(name, item, Hint()) for name, item in _find_lists(lists, (), long_lists)]
    return Contents(tensors, metadata, untyped=bool(tensors) and not found)


def write(path: Path, contents: Contents) -> None:
    stored = notes.encode(contents, lambda t: replace(t, name="metadata") if t.name == METADATA else t)
    bare = [tensor.name for tensor in stored.tensors] == [""]
    with atomic_file(path) as file:
        file.write(b"{")
        for position, tensor in enumerate(stored.tensors):
            opening = "" if bare else f"{',' * (position > 0)}\n{json.dumps(tensor.name)}: {{"
            file.write(f'{opening}"type": "{tensor.dtype}", "dims": {list(tensor.shape)}, "data": ['.encode())
            values = tensor.open()
            for start, stop in spans(tensor.size, TEXT_SPAN):
                file.write(("," * (start > 0) + _items(values.flat(start, stop), tensor.dtype)).encode())
            file.write(b"]" if bare else b"]}")
        if stored.metadata:
            file.write(f'{"," * bool(stored.tensors)}\n"{METADATA}": {json.dumps(dict(stored.metadata))}'.encode())
        file.write(b"}\n" if bare else b"\n}\n")


def _items(array: Array, dtype: DType) -> str:
    if dtype.kind is Kind.STRING and not all(isinstance(text, str) for text in array.tolist()):
        raise InputError("JSON cannot hold strings of bytes; use .npz or .pb")
    if dtype.kind in (Kind.STRING, Kind.BOOL):
        return json.dumps(array.tolist(), separators=(",", ":"))[1:-1]
    part, _ = parts_of(dtype)
    if part.is_float:
        return ",".join(format_floats(array.view(part.numpy), _SPELLING))
    numbers = array.view(part.numpy)
    cells = format_integers(numbers)
    if part.bits == 64:  # JavaScript would round these as numbers; BigInt() reads both forms
        for at in np.flatnonzero(np.abs(numbers.astype(np.float64)) >= 2.0**53).tolist():
            cells[at] = f'"{cells[at]}"'
    return ",".join(cells)


def _parse(buffer: Buffer) -> tuple[Any, list[_LongList]]:
    """The document without its comments, and with a placeholder for each long data list."""
    long_lists: list[_LongList] = []
    pieces, copied, kept = [], 0, 0
    for match in _SCAN.finditer(buffer.data):
        if match.end(1) - match.start(1) >= _LONG_LIST:
            group, instead = 1, json.dumps({_PLACEHOLDER: len(long_lists)}).encode()
            long_lists.append(_LongList(buffer, *match.span(1)))
        elif match.start(2) >= 0:
            group, instead = 2, b" " + b"\n" * match[2].count(b"\n")
        else:
            continue
        kept += match.start(group) - copied
        check_header_size(kept, 'its text outside flat "data" lists')
        pieces += [buffer.data[copied : match.start(group)], instead]
        copied = match.end(group)
    check_header_size(kept + len(buffer) - copied, 'its text outside flat "data" lists')
    try:
        text = b"".join([*pieces, buffer.data[copied:]]).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text; save it as UTF-8") from None
    # Python reads -0 as the integer 0.
    signed = {"parse_int": lambda cell: -0.0 if cell == "-0" else int(cell)} if re.search(r"-0(?![.\d])", text) else {}
    return parse_json(text, "it", **signed), long_lists


def _find_typed(node: Any, keys: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], dict[str, Any]]]:
    if len(keys) > MAX_NESTING:
        raise RecursionError
    if isinstance(node, dict):
        kind = node.get("type", node.get("dtype"))
        shaped = isinstance(node.get("dims", node.get("shape")), list)
        # An operator's attribute in a test file has a name, a type and data too, but no dims.
        if ("data" in node or "cpuData" in node) and (shaped or (isinstance(kind, str) and "name" not in node)):
            yield keys, node
            return
    if isinstance(node, dict) or (isinstance(node, list) and {dict, list} & set(map(type, node))):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _find_typed(child, (*keys, key))


def _find_lists(node: Any, keys: tuple[str, ...], long_lists: list[_LongList]) -> Iterator[tuple[str, Any]]:
    node = _resolved(node, long_lists)
    if isinstance(node, dict) or (isinstance(node, list) and node and isinstance(node[0], dict)):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _find_lists(child, (*keys, str(key)), long_lists)
    else:
        yield "/".join(keys), node.parsed() if isinstance(node, _LongList) else node


def _resolved(node: Any, long_lists: list[_LongList]) -> Any:
    position = node.get(_PLACEHOLDER) if isinstance(node, dict) else None
    return long_lists[position] if isinstance(position, int) and 0 <= position < len(long_lists) else node


def _typed(path: Path, name: str, item: dict[str, Any], long_lists: list[_LongList]) -> Tensor:
    kind, dims = item.get("type", item.get("dtype")), item.get("dims", item.get("shape"))
    dtype = None if kind is None else find_dtype(str(kind))
    if isinstance(dims, list):  # JSON has one kind of number, so 2.0 is a size too
        dims = [int(dim) if isinstance(dim, float) and dim.is_integer() else dim for dim in dims]
    shape = None if dims is None else checked_shape(dims, name)
    data = _resolved(item.get("data", item.get("cpuData")), long_lists)
    if isinstance(data, _LongList) and (dtype is None or dtype.kind is Kind.STRING or shape is None):
        data = data.parsed()
    if isinstance(data, _LongList) and dtype and shape is not None:
        if 2 * math.prod(shape) > data.stop - data.start:
            raise InputError(f"{subject(name)} has too little data for its dims, {format_shape(shape)}")
        return Tensor(name, dtype, shape, partial(_open_long, path, name, dtype, shape, data))
    if isinstance(data, dict) and list(data) == list(map(str, range(len(data)))):
        data = list(data.values())  # JSON.stringify writes a typed array so
    return _nested(name, data, Hint(dtype, shape))


def _open_long(path: Path, name: str, dtype: DType, shape: tuple[int, ...], data: _LongList) -> Values:
    part, parts = parts_of(dtype)
    spool, count = Spool(), 0
    with blaming(path):
        for block in data.blocks():
            wide = parse_plain([block], ",", part)
            wide = parse_cells(block.split(","), part, lambda _: subject(name)) if wide is None else wide
            spool.write(narrow(wide, part))
            count += wide.size
        _check_count(name, shape, parts, count)
    return ItemValues(dtype, shape, spool.finish())


def _check_count(name: str, shape: tuple[int, ...], parts: int, count: int) -> None:
    if count != parts * math.prod(shape):
        needed = f"{format_shape(shape)} needs {parts * math.prod(shape):,}"
        raise InputError(f"{subject(name)} has {count:,} values, but its shape {needed}")


def _nested(name: str, node: Any, hint: Hint) -> Tensor:
    items, sizes = [node], []
    while items and (kinds := set(map(type, items))) == {list}:
        if len(set(map(len, items))) > 1:
            raise InputError(f"{subject(name)} has lists of different lengths side by side")
        sizes.append(len(items[0]))
        items = items[0] if len(items) == 1 else [item for row in items for item in row]
    if items and not kinds <= {bool, int, float, str}:
        odd = "null, as JSON.stringify writes for NaN and infinity" if type(None) in kinds else "lists among its values"
        raise InputError(f"{subject(name)} has {odd}; expected numbers or strings")
    dtype = hint.dtype or (find_dtype("string") if kinds == {str} else find_dtype("bool") if kinds == {bool} else None)
    if dtype and dtype.kind is Kind.STRING:
        if items and kinds != {str}:
            raise InputError(f"{subject(name)} has numbers; expected strings")
        array, parts = np.array(items, object), 1
    else:
        part, parts = parts_of(dtype or find_dtype("float64"))
        parse = partial(_numbers, name, items, kinds)
        array = parse(part) if dtype or float in kinds or not items else with_inferred_type(parse)
    shape = checked_shape(sizes, name) if parts == 1 else (-1,)
    shape = shape if hint.shape is None else hint.shape
    shape = fit_shape(shape, len(items) // parts, f"{len(items):,} values") if -1 in shape else shape
    _check_count(name, shape, parts, len(items))
    return Tensor.of(name, (array.view(dtype.numpy) if dtype else array).reshape(shape))


def _numbers(name: str, items: list[Any], kinds: set[type], dtype: DType) -> Array:
    if dtype.is_float and kinds == {float}:
        return narrow(np.array(items, np.float64), dtype)
    return narrow(parse_cells(list(map(str, items)), dtype, lambda _: subject(name)), dtype)
