"""How two tensor files differ, as text and as JSON."""

import math
from collections import Counter
from collections.abc import Sequence

from tensorkind.dtypes import format_shape
from tensorkind.files.diff.file_diff import FileDiff
from tensorkind.files.diff.pairs import TensorDiff
from tensorkind.reports.files.words import DOCUMENT_VERSION, name_text
from tensorkind.reports.text import counted, printable

_SHOWN = 20


def diff_lines(result: FileDiff, *, everything: bool = False) -> list[str]:
    """The verdict, then the tensors that differ, worst first. `everything` lists all, those that agree too."""
    counts = Counter(tensor.verdict for tensor in result.tensors)
    tally = ", ".join(f"{counts[word]:,} {word}" for word in ("differ", "agree", "identical") if counts[word])
    compared = counted(len(result.tensors), "weight tensor" if result.weights_only else "tensor")
    lines = [f"{result.verdict}: {compared} compared" + f" ({tally})" * (len(counts) > 1)]
    ranked = sorted(result.tensors, key=lambda tensor: (tensor.verdict == "differ", tensor.severity), reverse=True)
    listed = [tensor for tensor in ranked if everything or tensor.verdict == "differ" or tensor.causes]
    if not listed and counts["agree"]:
        listed = [next(tensor for tensor in ranked if tensor.verdict == "agree")]
        lines += ["The furthest apart:"] * (len(ranked) > 1)
    shown = None if everything else _SHOWN
    for tensor in listed[:shown]:
        renamed = f" and {name_text(tensor.b_name)}" if tensor.b_name and tensor.b_name != tensor.name else ""
        lines += [f"  {name_text(tensor.name)}{renamed}  {_types(tensor)}", f"    {_measures(tensor)}"]
        lines += [f"    cause: {printable(cause.text)}" for cause in tensor.causes]
    if shown and len(listed) > shown:
        lines.append(f"  and {len(listed) - shown:,} more; --all lists them")
    for path, names in ((result.a, result.only_in_a), (result.b, result.only_in_b)):
        if names:
            lines.append(f"Only in {printable(path)}: {_names(names, shown)}")
    if result.changed_metadata:
        lines.append(f"Metadata differs, which does not count: {_names(result.changed_metadata, shown)}")
    lines += map(printable, filter(None, (*result.notes, result.doubt)))
    if result.weights_only:
        lines.append("Only weights were compared, not operators. `tensorkind check` compares what models compute.")
    return lines


def diff_document(result: FileDiff) -> dict[str, object]:
    head = {"version": DOCUMENT_VERSION, "verdict": result.verdict, "compared": len(result.tensors)}
    return head | vars(result) | {"tensors": [_entry(tensor) for tensor in result.tensors]}


def _entry(tensor: TensorDiff) -> dict[str, object]:
    return vars(tensor) | {"causes": [vars(cause) for cause in tensor.causes]}


def _types(tensor: TensorDiff) -> str:
    sides = (tensor.a_type + format_shape(tensor.a_shape), tensor.b_type + format_shape(tensor.b_shape))
    return printable(" against ".join(dict.fromkeys(sides)))


def _measures(tensor: TensorDiff) -> str:
    if tensor.mismatches is None:
        return "the shapes differ" if tensor.a_shape != tensor.b_shape else "the types cannot be compared"
    errors = f"largest error {tensor.max_abs_error:.3g}, SNR {tensor.snr_db:.1f} dB"
    if tensor.first_mismatch is None:
        same = "identical" if tensor.verdict == "identical" else "the same values"
        return f"within tolerance; {errors}" if tensor.max_abs_error else same
    total = f" of {math.prod(tensor.a_shape):,}" * (len(tensor.first_mismatch) == len(tensor.a_shape))
    where = f"{tensor.mismatches:,}{total} values differ, first at {list(tensor.first_mismatch)}"
    return f"{where}; {errors}" if tensor.max_abs_error and tensor.a_type != "string" else where


def _names(names: Sequence[str], shown: int | None) -> str:
    rest = len(names) - len(names[:shown])
    return ", ".join(map(name_text, names[:shown])) + f" and {rest:,} more" * (rest > 0)
