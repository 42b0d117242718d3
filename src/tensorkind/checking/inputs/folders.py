"""Finds the samples in a folder. A file is passed over only if it cannot be one."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from tensorkind.errors import InputError
from tensorkind.files.formats.table import IMAGE, by_suffix
from tensorkind.files.store import is_tensor_file

# Notes, annotations, scripts, models, and what file managers leave behind.
_NEVER_A_SAMPLE = re.compile(
    r"(readme|licen[cs]e|copying|notice)\b.*|thumbs\.db|desktop\.ini|__macosx|__pycache__"
    r"|.*\.(md|rst|html?|xml|ya?ml|toml|log|py|sh|ipynb|onnx|onnx[._]data|ort|tflite|tosa|md5|sha\d+)",
    re.IGNORECASE,
)


def samples_in(folder: Path, fits: Callable[[Path], bool]) -> list[Path]:
    """Empty for a test_data_set folder, which is one sample. `fits` says whether a file can feed an input."""
    if _is_one_sample(folder):
        return []
    found = list(_files_in(folder))
    if not found:
        raise InputError(f"{folder} holds no tensor files or images.")
    if not any(by_suffix(path) is IMAGE for path in found):
        return found
    # Lists of labels often lie beside images.
    return [path for path in found if by_suffix(path) is IMAGE or fits(path)]


def _is_one_sample(folder: Path) -> bool:
    return any(re.fullmatch(r"input_\d+\.pb", entry.name) for entry in folder.iterdir())


def _files_in(folder: Path) -> Iterator[Path]:
    """Also those in folders of classes."""
    for entry in sorted(folder.iterdir(), key=_natural):
        if entry.name.startswith(".") or _NEVER_A_SAMPLE.fullmatch(entry.name):
            continue
        if not is_tensor_file(entry):
            raise InputError(
                f"{entry} may be a sample, but is no tensor file or image that can be read. "
                f"Convert it, or move it out of {folder}."
            )
        yield from _files_in(entry) if entry.is_dir() and not _is_one_sample(entry) else [entry]


def _natural(path: Path) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]
