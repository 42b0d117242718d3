"""The runtimes, and the MODEL[@RUNTIME[:OPTION,...]] notation that chooses one."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tensorkind.errors import InputError, suggest
from tensorkind.files.locate import locate
from tensorkind.models import entry_points
from tensorkind.models.formats import find_format, model_format
from tensorkind.models.graph import Graph
from tensorkind.runtimes.custom_operators import pack_registered
from tensorkind.runtimes.protocol import Options, Runtime

ModelLike = str | os.PathLike[str] | bytes | bytearray | memoryview
_GROUP = "tensorkind.runtimes"
_EXTRA = "pip install 'tensorkind[{}]'"


def _micro_view(graph: Graph) -> Graph:
    from tensorkind.runtimes.micro.view import with_stored_shapes

    return with_stored_shapes(graph)


def _own(name: str, *formats: str, **facts: Any) -> Runtime:
    return Runtime(name, f"tensorkind.runtimes.{name}.session", formats, cuts=True, **facts)


_BUILT_IN = {
    runtime.name: runtime
    for runtime in (
        _own(
            "onnxruntime",
            "onnx",
            "ort",
            flags=("reference",),
            reference_flags=("reference",),
            operator_settings=("custom_ops",),
        ),
        _own("litert", "tflite", flags=("xnnpack", "builtin", "reference"), reference_flags=("reference", "builtin")),
        _own("tosa", "tosa", "tflite"),
        _own("web", "onnx", "ort", flags=("reference", "wasm")),
        _own(
            "openvino",
            "xml",
            "onnx",
            "tflite",
            flags=("reference", "f32", "f16", "bf16"),
            reference_flags=("reference",),
            install=_EXTRA.format("openvino"),
        ),
        _own("micro", "tflite", install=_EXTRA.format("micro"), view=_micro_view),
        _own("executorch", "pte", install=_EXTRA.format("executorch")),
    )
}


def runtime_names() -> list[str]:
    """With those of plug-ins, which are not loaded."""
    return list(dict.fromkeys([*_BUILT_IN, *entry_points.names_in(_GROUP)]))


def find_runtime(name: str) -> Runtime:
    """Entry points are read only for a name that is not built in."""
    if found := _BUILT_IN.get(name) or entry_points.load(_GROUP, name, Runtime):
        return found
    known = runtime_names()
    raise InputError(f"unknown runtime {name!r}; expected one of {', '.join(known)}.{suggest(name, known)}")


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

    def against_reference_kernels(self) -> tuple[Choice, Choice]:
        """The two sides of a model that is checked alone."""
        default = find_runtime(find_format(self.format).runtime)
        if not default.reference_flags and default.name == self.runtime:
            raise InputError(
                f"{self.label}: only one set of kernels runs {self.format} models, so there is nothing to compare. "
                "Give a second model, or recorded outputs."
            )
        kept = {k: v for k, v in self.options.settings.items() if k in find_runtime(self.runtime).operator_settings}
        plain = replace(self.options, flags=(), settings=kept)
        reference = replace(self, runtime=default.name, options=replace(plain, flags=default.reference_flags[:1]))
        return reference, replace(self, options=plain) if self.kernels.lower() == reference.kernels else self

    def next_plainest(self) -> Choice | None:
        """What stands in for reference kernels that lack one of the model's operators."""
        flags = find_runtime(self.runtime).reference_flags[1:2]
        return replace(self, options=replace(self.options, flags=flags)) if flags else None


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
    name, _, listed = (runtime or find_format(found).runtime).partition(":")
    try:
        chosen = find_runtime(name := name.lower())
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    if found not in chosen.formats:
        usable = [each.name for each in _BUILT_IN.values() if found in each.formats] or [find_format(found).runtime]
        raise InputError(f"{label}: {name} does not run {found} models; use {' or '.join(usable)}.")
    options = _parse_options(listed, chosen)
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
