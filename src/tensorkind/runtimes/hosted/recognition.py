"""Tells the models that run in this process from those that run in a worker, and opens them.

No framework is imported to recognise an object: whoever made the object has imported it already.
"""

import inspect
import os
import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from tensorkind.errors import FileError, InputError, suggest
from tensorkind.files.locate import HUB_SCHEME, locate
from tensorkind.runtimes.hosted.function import Function, signature_of
from tensorkind.runtimes.hosted.protocol import Hosted, as_model_error, require

_SCRIPT = re.compile(r"(.+\.py)(?::([\w.]*))?")
_HUB_REPOSITORY = re.compile(rf"{HUB_SCHEME}?([^/@]+/[^/@]+)(?:@([^/]+))?/?")
_RUNTIME = re.compile(r"(.+)@(torch|keras)(?::(.*))?", re.IGNORECASE)
_NEIGHBOURS: set[str] = set()  # the modules that the last script imported from its own folder


def hosted_model(side: object) -> Hosted | None:
    """None for a model file that a worker runs, or a file of tensors."""
    if isinstance(side, bytes | bytearray | memoryview):
        return None
    if not isinstance(side, str | os.PathLike):
        return _of_object(side, getattr(side, "__name__", type(getattr(side, "_orig_mod", side)).__name__))
    text = os.fspath(side)
    written = None if os.path.lexists(text) else _RUNTIME.fullmatch(text)
    label, runtime, option = (written[1], written[2].lower(), written[3]) if written else (text, None, None)
    found = _of_path(label, option)
    if runtime and not (found and found.kernels.startswith(runtime)):
        raise InputError(f"{label}: {runtime} does not run it. Leave out @{runtime}.")
    if option and found and found.kernels == runtime:
        raise InputError(f"{label} runs as it is; only a Hugging Face model takes an option such as {option!r}.")
    return found


def _of_path(label: str, option: str | None) -> Hosted | None:
    if script := _SCRIPT.fullmatch(label):
        return _of_script(locate(script[1]), script[2], label)
    repository = _HUB_REPOSITORY.fullmatch(label)
    if repository or (Path(label).expanduser() / "config.json").is_file():
        require(label, "torch", "torch", "transformers")
        from tensorkind.runtimes.torch.hub import HubModel, fetch

        return HubModel.load(fetch(label, *repository.groups()) if repository else locate(label), label, option)
    if label.lower().endswith(".pt2"):
        require(label, "torch", "torch")
        from tensorkind.models.torch.archive import read_archive
        from tensorkind.runtimes.torch.exported import ExportedModel

        return ExportedModel(read_archive(path := locate(label), label), label, files=(path,))
    if label.lower().endswith(".keras"):
        from tensorkind.runtimes.keras.loading import load_keras

        return load_keras(locate(label), label)
    return None


def _is_instance(item: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(item, getattr(sys.modules[module], name))


def _of_object(item: Any, label: str) -> Hosted:
    if _is_instance(item, "keras", "Layer"):  # on the torch back end, it is a module too
        from tensorkind.runtimes.keras.model import KerasModel

        return KerasModel(item, label)
    if _is_instance(item, "torch.export", "ExportedProgram"):
        from tensorkind.models.torch.programs import program_of
        from tensorkind.runtimes.torch.exported import ExportedModel

        return ExportedModel(program_of(item), label)
    owner = getattr(item, "__self__", item)
    if _is_instance(owner, "torch.nn", "Module") and not _is_instance(owner, "keras", "Layer"):
        from tensorkind.runtimes.torch.module import TorchModule

        return TorchModule(owner, label, None if owner is item else item)
    if callable(item) and not isinstance(item, type):
        return Function(item, label)
    raise InputError(
        f"{f'The class {label}' if isinstance(item, type) else f'A {type(item).__name__}'} is not a model; expected a "
        "path, a model's bytes, a PyTorch module or exported program, a Keras model, or a function."
    )


def _of_script(path: Path, name: str | None, label: str) -> Hosted:
    """NAME is a model, or makes one when it is called without arguments. A tuple adds example inputs to it."""
    if not name:
        raise InputError(f"{label}: name the model in it, as in {path.name}:NAME.")
    # Another script, such as the same one in another checkout, may have had neighbours of the same names.
    while _NEIGHBOURS:
        sys.modules.pop(_NEIGHBOURS.pop(), None)
    with _importing_from(path.absolute().parent), as_model_error(str(path)):
        found = runpy.run_path(str(path), run_name=path.stem)
    first, *attributes = name.split(".")
    if first not in found:
        raise FileError(f"{path} defines no {first!r}.{suggest(first, found)}")
    with _importing_from(path.absolute().parent), as_model_error(label):
        item = found[first]
        for attribute in attributes:
            item = getattr(item, attribute)
        item = item() if _is_factory(item) else item
    item, example = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
    model = _of_object(item, label)
    model.files, model.example = (path,), example
    return model


def _is_factory(item: object) -> bool:
    if not (isinstance(item, type | partial) or inspect.isfunction(item)):
        return False
    try:
        signature_of(item).bind()
    except TypeError:
        return isinstance(item, type)  # calling it says which arguments it lacks
    return True


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """As when Python runs a script, which may import its neighbours. What it prints stays out of a report."""
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - before:
            top = sys.modules.get(name.partition(".")[0])
            places = [*getattr(top, "__path__", ()), getattr(top, "__file__", None) or ""]
            if any(Path(place).parent == folder for place in places):
                _NEIGHBOURS.add(name)
