"""What `convert` did, as text and as JSON."""

from collections import Counter

from tensorkind.files.convert.conversion import Conversion
from tensorkind.files.formats.table import RAW
from tensorkind.reports.files.words import DOCUMENT_VERSION, name_text, size_text
from tensorkind.reports.text import counted, printable


def conversion_lines(result: Conversion) -> list[str]:
    share = f", {result.output_bytes / result.source_bytes:.0%} of the input" if result.source_bytes else ""
    lines = [
        f"{printable(result.source)} ({size_text(result.source_bytes)}) -> "
        f"{printable(result.output)} ({result.format}, {size_text(result.output_bytes)}{share})"
    ]
    for (before, after, moved), count in Counter((t.source_type, t.type, t.transposed) for t in result.tensors).items():
        change = f"{before} -> {after}" if before != after else before if moved else f"{before}, copied"
        lines.append(f"  {counted(count, 'tensor')}: {printable(change)}{', transposed' * moved}")
    if result.format == RAW.title:
        (tensor,) = result.tensors
        shape = ",".join(map(str, tensor.shape)) or "1"
        lines.append(f"  read it with --dtype {tensor.dtype} --shape {shape}")
    if (worst := result.worst) is None:
        return [*lines, "No value changed."]
    noisiest = min(result.tensors, key=lambda tensor: tensor.snr_db)
    error, noise = f"Worst error {worst.max_abs_error:.3g}", f"lowest SNR {noisiest.snr_db:.1f} dB"
    if len(result.tensors) > 1:
        error, noise = f"{error} in {name_text(worst.name)}", f"{noise} in {name_text(noisiest.name)}"
    return [*lines, f"{error}; {noise}."]


def conversion_document(result: Conversion) -> dict[str, object]:
    worst = result.worst
    return {
        "version": DOCUMENT_VERSION,
        **vars(result),
        "tensors": [vars(tensor) for tensor in result.tensors],
        "max_abs_error": worst.max_abs_error if worst else 0.0,
        "worst_tensor": worst.name if worst else None,
    }
