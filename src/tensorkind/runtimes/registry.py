"""The runtimes, and the MODEL[@RUNTIME[:OPTION,...]] notation that chooses one."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tensorkind.errors import InputError, suggest
from tensorkind.files.locate import locate
from tensorkind.models.formats import model_format
from tensorkind.runtimes.custom_operators import pack_registered
from tensorkind.runtimes.protocol import Options

ModelLike = str | os.PathLike[str] | bytes | bytearray | memoryview


@dataclass(frozen=True)
class Runtime:
    name: str  # also that of its folder in this package
    formats: tuple[str, ...]
    flags: tuple[str, ...] = ()  # after a setting, any other word is part of its value, as in backends=CpuAcc,GpuAcc
    operator_settings: tuple[str, ...] = ()  # supply operators, so the reference kernels need them too


RUNTIMES = {
    runtime.name: runtime
    for runtime in (
        Runtime("onnxruntime", ("onnx", "ort"), ("reference",), ("custom_ops",)),
        Runtime("litert", ("tflite",), ("xnnpack", "builtin", "reference")),
        Runtime("tosa", ("tosa", "tflite")),
        Runtime("web", ("onnx", "ort"), ("reference", "wasm")),
    )
}
# The runtimes that have reference kernels, which the option "reference" selects.
_REFERENCE_RUNTIMES = {"onnx": "onnxruntime", "ort": "onnxruntime", "tflite": "litert"}


@dataclass(frozen=True)
class Choice:
    """A model and how to run it."""

    content: Path | bytes
    label: str
    format: str
    runtime: str
    options: Options

    @property
    def kernels(self) -> str:
        options = [*self.options.flags, *(f"{key}={value}" for key, value in self.options.settings.items())]
        return self.runtime + (f":{','.join(options)}" if options else "")

    def __str__(self) -> str:
        return f"{self.label}@{self.kernels}"

    def against_reference_kernels(self) -> tuple["Choice", "Choice"]:
        """The two sides of a model that is checked alone."""
        if self.format not in _REFERENCE_RUNTIMES:
            raise InputError(
                f"{self.label}: only one set of kernels runs {self.format} models, so there is nothing to compare. "
                "Give a second model, or recorded outputs."
            )
        kept = {k: v for k, v in self.options.settings.items() if k in RUNTIMES[self.runtime].operator_settings}
        plain = replace(self.options, flags=(), settings=kept)
        reference = replace(
            self, runtime=_REFERENCE_RUNTIMES[self.format], options=replace(plain, flags=("reference",))
        )
        return reference, replace(self, options=plain) if self.kernels.lower() == reference.kernels else self

    def next_plainest(self) -> "Choice | None":
        """What stands in for reference kernels that lack one of the model's operators."""
        has_builtin = "builtin" in RUNTIMES[self.runtime].flags
        return replace(self, options=replace(self.options, flags=("builtin",))) if has_builtin else None


def split_side(side: str) -> tuple[str, str | None]:
    """The path, and what follows its @ if that is not part of a file's or a folder's name."""
    found = re.fullmatch(r"(.+?)@([A-Za-z][\w-]*(?::.*)?)", side)
    return (side, None) if found is None or os.path.lexists(side) else (found[1], found[2])


def choose(model: ModelLike, runtime: str | None = None) -> Choice:
    content: Path | bytes
    if isinstance(model, bytes | bytearray | memoryview):
        content, label = bytes(model), "<bytes>"
    else:
        label, written = split_side(os.fspath(model))
        content, runtime = locate(label), runtime or written
    found = model_format(content)
    usable = [name for name, candidate in RUNTIMES.items() if found in candidate.formats]
    name, _, listed = (runtime or usable[0]).partition(":")
    name = name.lower()
    if name not in RUNTIMES:
        raise InputError(f"{label}: unknown runtime {name!r}; expected {' or '.join(usable)}.{suggest(name, RUNTIMES)}")
    if name not in usable:
        raise InputError(f"{label}: {name} does not run {found} models; use {' or '.join(usable)}.")
    options = _parse_options(listed, RUNTIMES[name])
    if found == "tflite":
        options = replace(options, custom_operators=pack_registered())
    return Choice(content, label, found, name, options)


def _parse_options(listed: str, runtime: Runtime) -> Options:
    flags, settings = [], dict[str, str]()
    for key, equals, value in (item.strip().partition("=") for item in listed.split(",") if item.strip()):
        if equals:
            settings[key] = value
        elif settings and key.lower() not in runtime.flags:
            settings[next(reversed(settings))] += f",{key}"
        else:
            flags.append(key)
    return Options(tuple(flags), settings)
