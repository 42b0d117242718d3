"""A tensor file's contents, for the terminal and as JSON."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment

from tensorkind.dtypes import Kind, format_shape
from tensorkind.files.selection import select
from tensorkind.files.store import TensorFile
from tensorkind.files.summary import Summary, summarize
from tensorkind.files.tensors import Tensor
from tensorkind.jobs import Progress
from tensorkind.reports.files.words import DOCUMENT_VERSION, name_text, size_text
from tensorkind.reports.text import counted, printable, shorten, table

# Up to here, reading the values takes no noticeable time.
_SMALL_ELEMENTS = 1 << 24
_SMALL_COUNT = 500
_MAX_TABLE_ROWS = 50  # Rich lays out a thousand rows a second
_MAX_WITH_FIRST_VALUES = 4
_BARS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class _Listing:
    tensors: list[Tensor]
    summaries: dict[str, Summary]


@dataclass(frozen=True)
class _Lines:
    lines: list[str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = options.max_width
        yield Segment("".join(f"{line[at : at + width]}\n" for line in self.lines for at in range(0, len(line), width)))


def listing(
    file: TensorFile, *, names: Sequence[str] = (), values: bool | None = None, progress: Progress | None = None
) -> list[RenderableType]:
    """What to print for a file: its tensors or those that match the globs in `names`, with statistics and histograms.

    Values are read if `values` is True. If it is None, they are read for chosen names and for small files.
    """
    found = _gather(file, names, values, progress)
    types = Counter[str]()
    for tensor in file.tensors.values():
        types[tensor.type_name] += tensor.size
    lines: list[RenderableType] = [
        f"{printable(file.path.name)}: {file.format.title}, {size_text(file.nbytes)}, {counted(len(file), 'tensor')}, "
        + counted(types.total(), "value")
        + (f" in {counted(len(file.shards), 'shard')}" if file.shards else "")
    ]
    if len(types) > 1:
        lines.append("types: " + ", ".join(f"{printable(name)} {count:,}" for name, count in types.most_common()))
    lines += [f"{shorten(key)}: {shorten(value, 100)}" for key, value in file.metadata.items()]
    if file.untyped:
        lines.append("The file does not give its type and shape; --dtype and --shape do.")
    headers = ["tensor", "type", "shape", ">size"]
    headers += [">min", ">max", ">mean", ">std", "histogram"] if found.summaries else []
    rows = [_row(tensor, found.summaries.get(tensor.name)) for tensor in found.tensors]
    if rows:
        lines += ["", _columns([*headers, "notes" if any(row[-1] for row in rows) else ""], rows)]
    if len(found.summaries) <= _MAX_WITH_FIRST_VALUES:
        firsts = [_first_values(file.tensors[name], summary) for name, summary in found.summaries.items()]
        lines += ["", *firsts] if firsts else []
    if rows and not found.summaries and values is None:
        lines += ["", "Values were not read; --stats reads them."]
    return lines


def listing_document(
    file: TensorFile, *, names: Sequence[str] = (), values: bool | None = None, progress: Progress | None = None
) -> dict[str, object]:
    """The JSON form of `listing`, with the same options. "stats" is null where values were not read."""
    found = _gather(file, names, values, progress)
    return {
        "version": DOCUMENT_VERSION,
        "path": str(file.path),
        "format": file.format.title,
        "bytes": file.nbytes,
        "untyped": file.untyped,
        "metadata": dict(file.metadata),
        "tensors": [_entry(tensor, found.summaries.get(tensor.name, Summary())) for tensor in found.tensors],
    }


def _columns(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> RenderableType:
    """A table, which folds on a narrow terminal; a long one is only aligned, which is far quicker."""
    if len(rows) <= _MAX_TABLE_ROWS:
        result = table(*headers)
        for row in rows:
            result.add_row(*row)
        return result
    lines = [[header.removeprefix(">") for header in headers], *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    form = "  ".join(f"{{:{'>' * h.startswith('>')}{width or ''}}}" for h, width in zip(headers, widths, strict=True))
    return _Lines([form.format(*line).rstrip() for line in lines])


def _gather(file: TensorFile, names: Sequence[str], values: bool | None, progress: Progress | None) -> _Listing:
    chosen = select(file.tensors, names)
    tensors = [tensor for tensor in file.tensors.values() if tensor.name in chosen]
    if len(tensors) > _MAX_TABLE_ROWS and not file.format.model:  # a checkpoint's own order means nothing
        tensors.sort(key=lambda tensor: re.sub(r"\d+", lambda digits: digits[0].zfill(9), tensor.name))
    small = len(tensors) <= _SMALL_COUNT and sum(tensor.size for tensor in tensors) <= _SMALL_ELEMENTS
    wanted = bool(names) or small if values is None else values
    readable = all(tensor.blocks is None or tensor.blocks.is_readable for tensor in tensors)
    return _Listing(tensors, summarize(tensors, progress) if wanted and (readable or values) else {})


def _row(tensor: Tensor, summary: Summary | None) -> list[str]:
    size = "" if tensor.dtype.kind is Kind.STRING else size_text(tensor.stored_bytes)
    row = [name_text(tensor.name, 80), printable(tensor.type_name), format_shape(tensor.shape), size]
    notes = [shorten(tensor.description)] if tensor.description else []
    if (scaling := tensor.scaling) and not scaling.scheme:
        notes.append(str(scaling.quantization()))
    if summary is not None:
        stats = summary.stats
        numbers = (stats.min, stats.max, stats.mean, stats.std) if stats and stats.finite else (None,) * 4
        row += [*map(_number, numbers), _bars(summary.histogram)]
        if stats:
            notes += [f"{n:,} {word}" for n, word in ((stats.nans, "NaN"), (stats.infinities, "infinite")) if n]
    return [*row, ", ".join(notes)]


def _number(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else shorten(repr(value), 32)


def _bars(histogram: Sequence[int]) -> str:
    return "".join(_BARS[math.ceil(count * len(_BARS) / max(histogram)) - 1] if count else " " for count in histogram)


def _first_values(tensor: Tensor, summary: Summary) -> str:
    more = ", ..." if tensor.size > len(summary.first) else ""
    return f"{name_text(tensor.name)}: [{', '.join(map(_number, summary.first))}{more}]"


def _entry(tensor: Tensor, summary: Summary) -> dict[str, object]:
    quantization: dict[str, object] | None = None
    if tensor.blocks:
        blocks, axis = tensor.blocks, len(tensor.shape) - 1
        quantization = {"scheme": blocks.format, "axis": axis, "block": blocks.length, "global_scale": None}
    if scaling := tensor.scaling:
        quantization = {key: getattr(scaling, key) for key in ("scheme", "axis", "block", "global_scale")}
        if not scaling.scale.shape and not scaling.zero_point.shape:
            parameters = scaling.quantization()
            quantization |= {"scale": parameters.scale, "zero_point": parameters.zero_point}
    return {
        "name": tensor.name,
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "bytes": None if tensor.dtype.kind is Kind.STRING else tensor.stored_bytes,
        "description": tensor.description,
        "quantization": quantization,
        "stats": asdict(summary.stats) if summary.stats else None,
        "histogram": list(summary.histogram),
    }
