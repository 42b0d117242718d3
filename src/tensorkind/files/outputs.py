"""What an output may replace: an earlier output of its own kind, and never an input."""

import re
from pathlib import Path

from tensorkind.errors import FileError
from tensorkind.files.atomic import PathLike, require_writable
from tensorkind.files.formats import table as formats

_HEAD_BYTES = 4096
_PAGE = rb"(?i)\s*<(?:!doctype )?html"


def refuse_overwrite(output: PathLike, *inputs: PathLike) -> None:
    """Raises FileError if `output` is one of `inputs`, under any name or link."""
    target = Path(output).expanduser()
    if not target.exists():
        return
    for source in (Path(path).expanduser() for path in inputs):
        if source.exists() and target.samefile(source):
            raise FileError(f"{output} is the input {source}, which is never overwritten; choose another output.")


def check_tensor_output(path: PathLike, file_format: formats.Format | None = None) -> formats.Format:
    """The format that tensors are written to `path` in. Raises FileError if something of another kind is there."""
    target = Path(path).expanduser()
    if target.parts[:1] == ("hf:",):
        raise FileError(f"Cannot write {path}: the hub is only read from. Write a local file and upload that.")
    file_format = file_format or formats.for_writing(target)
    if formats.by_suffix(target) is None:
        require_writable(path, folder=True)
        foreign = "input_*.pb" if file_format is formats.SHARDED else "*.safetensors"
        if found := next(target.glob(foreign), None):
            raise _refusal(path, f"it holds {found.name}, which is no part of")
    elif file_format is not formats.SHARDED:
        require_writable(path)
        real = target.resolve()
        if real.suffix and real.exists() and formats.by_suffix(real) is not file_format:
            raise _refusal(path, f"it is a link to {real}, which is not")
        if not _is_absent_or_begins(target, file_format.begins):
            raise _refusal(path, "it exists, and is not")
    return file_format


def check_page_output(path: PathLike) -> None:
    """Raises FileError unless an HTML page may be written to `path`."""
    require_writable(path)
    real = Path(path).expanduser().resolve()
    if real.suffix.lower() not in (".html", ".htm") and not _is_absent_or_begins(real, _PAGE):
        raise _refusal(path, "it exists, and is not", "an HTML page")


def _is_absent_or_begins(path: Path, pattern: bytes) -> bool:
    """An empty file, as mktemp leaves, has nothing to lose."""
    if not pattern or not path.exists():
        return True
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or re.match(pattern, head, re.DOTALL) is not None


def _refusal(path: PathLike, reason: str, kind: str = "the kind of output that would be written") -> FileError:
    return FileError(f"Cannot write {path}: {reason} {kind}. Choose another output, or remove it first.")
