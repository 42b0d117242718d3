"""Which module reads and writes which file.

A format's module has `read(path, hint) -> Contents`, `write(path, contents)`, or both. One that writes several
files also has `outputs(path)`. Modules load on first use.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkind.errors import FileError

if TYPE_CHECKING:
    from tensorkind.files.tensors import Contents, Hint


@dataclass(frozen=True)
class Format:
    title: str
    module: str
    suffixes: tuple[str, ...]
    reads: bool = True
    writes: bool = True
    single: bool = False  # holds one tensor
    model: bool = False
    begins: bytes = b""  # where files of other kinds share the suffix: a pattern for the first bytes of this kind

    def read(self, path: Path, hint: Hint) -> Contents:
        contents: Contents = import_module(f"tensorkind.{self.module}").read(path, hint)
        return contents

    def write(self, path: Path, contents: Contents) -> None:
        import_module(f"tensorkind.{self.module}").write(path, contents)

    def outputs(self, path: Path) -> list[Path]:
        """The files that writing to `path` would now replace."""
        module = import_module(f"tensorkind.{self.module}")
        return list(module.outputs(path)) if hasattr(module, "outputs") else [path]


SHARDED = Format("sharded safetensors", "files.formats.sharded", (".safetensors.index.json",))
TORCH_SHARDED = Format("sharded torch checkpoint", "files.formats.sharded", (".bin.index.json",), writes=False)
TORCH = Format("torch checkpoint", "files.formats.torch", (".pt", ".pth", ".ckpt"), writes=False)
GGUF = Format("GGUF", "files.formats.gguf", (".gguf",), writes=False)
DATA_SET = Format("ONNX test data set", "files.formats.data_set", ())
# Raw bytes can be anything but the files that are often named .bin: torch's, TFLite's, GGUF, NumPy's and programs.
_NO_OTHER_FORMAT = rb"(?!PK\x03\x04|\x80\x02\x8a\x0al|....TFL3|GGUF|\x93NUMPY|\x7fELF)"
_NOTES_OR_NUMBERS = rb"# tensorkind: |(?:[^\n]*\n)?\s*[-+\d.ni][-+\d\s.,;eEnaif]*\Z"
_TENSOR_OR_NUMBERS = rb'\s*(?:\[[\s\[]*[-\d]|\{\s*\}|\{.*"(?:dims"\s*:\s*\[|data"\s*:\s*\[[-\d\s]|__metadata__"))'
_DIMS_THEN_TYPE = rb"(?:\x08[\x80-\xff]*[\x00-\x7f])*\x10"
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".webp", ".tif", ".tiff", ".gif")
_C_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp", ".inc")
RAW = Format("raw", "files.formats.raw", (".bin", ".raw", ".dat"), single=True, begins=_NO_OTHER_FORMAT)
TEXT = Format("text", "files.formats.delimited", (".csv", ".tsv", ".txt"), single=True, begins=_NOTES_OR_NUMBERS)
IMAGE = Format("image", "files.formats.image", _IMAGE_SUFFIXES, writes=False, single=True)
FORMATS = (
    Format("NumPy", "files.formats.npy", (".npy",), single=True),
    Format("NumPy archive", "files.formats.npz", (".npz",)),
    Format("safetensors", "files.formats.safetensors", (".safetensors",)),
    SHARDED,
    TORCH,
    TORCH_SHARDED,
    GGUF,
    Format("ONNX TensorProto", "files.formats.pb", (".pb",), single=True, begins=_DIMS_THEN_TYPE),
    DATA_SET,
    RAW,
    TEXT,
    Format("JSON", "files.formats.ort_json", (".json", ".jsonc"), begins=_TENSOR_OR_NUMBERS),
    Format("ONNX model", "models.onnx.weights", (".onnx",), writes=False, model=True),
    Format("TFLite model", "models.tflite.weights", (".tflite",), writes=False, model=True),
    Format("OpenVINO model", "models.weights", (".xml",), writes=False, model=True),
    Format("ExecuTorch model", "models.weights", (".pte",), writes=False, model=True),
    IMAGE,
    Format("C header", "files.formats.c_header", (".h", ".hpp"), reads=False, begins=rb"/\* Written by tensorkind"),
    Format("TFLite model in C", "models.tflite.weights", _C_SUFFIXES, writes=False, model=True),
)
_PICKLES = (".pkl", ".pickle")
# How the formats begin that are often named as raw files are. torch.save has written two kinds of file.
_NOT_RAW = {
    TORCH: rb"\x80.(?:\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19|PK\x03\x04.*data\.pkl",
    GGUF: rb"GGUF[\x02\x03]\0\0\0",
}


def by_suffix(path: str | os.PathLike[str]) -> Format | None:
    name = os.fspath(path).lower()
    return next((known for known in FORMATS if name.endswith(known.suffixes)), None)


def for_reading(path: Path) -> Format:
    if path.is_dir():
        if any(path.glob("*.safetensors*")):
            return SHARDED
        return TORCH_SHARDED if any(path.glob("pytorch_model*.bin*")) else DATA_SET
    found = next((known for known in FORMATS if known.reads and path.name.lower().endswith(known.suffixes)), None)
    if found is RAW:
        with path.open("rb") as file:
            head = file.read(512)
        return next((other for other, begins in _NOT_RAW.items() if re.match(begins, head, re.DOTALL)), RAW)
    if found:
        return found
    if path.suffix.lower() in _PICKLES:
        raise FileError(
            f"Cannot read {path}: it holds a pickle, which can run code and is never loaded. Export it as .safetensors."
        )
    expected = ", ".join(suffix for known in FORMATS if known.reads for suffix in known.suffixes)
    raise FileError(f"Cannot read {path}: tensors are read from folders and from files that end in {expected}.")


def for_writing(path: Path) -> Format:
    found = by_suffix(path)
    if found and found.writes:
        return found
    if not found and (path.is_dir() or not path.suffix):
        return DATA_SET
    expected = ", ".join(suffix for known in FORMATS if known.writes for suffix in known.suffixes)
    raise FileError(f"Cannot write {path}: tensors are written to folders and to files that end in {expected}.")
