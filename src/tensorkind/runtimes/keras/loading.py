"""Opens a .keras file without running any code from it."""

import json
import os
import re
import sys
import zipfile
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorkind.errors import FileError, ModelError
from tensorkind.runtimes.hosted.listing import KERAS_BACK_ENDS
from tensorkind.runtimes.hosted.protocol import Hosted, require

# These hold bytecode or a pickle, or load other files.
_WITH_CODE = ("Lambda", "__lambda__", "TorchModuleWrapper", "TFSMLayer", "JaxLayer", "FlaxLayer")
_CLASSES = re.compile(r"keras\b")
_FUNCTIONS = re.compile(r"builtins$|keras\.(src\.)?(activations|ops|losses|metrics)\b")  # "builtins" means by name
_MOST_CONFIG_BYTES = 1 << 28
_REMEDY = "If you trust the file, load it yourself and check the model, from Python or as script.py:NAME."


def load_keras(path: Path, label: str) -> Hosted:
    require(label, "keras", "keras")
    _refuse_code(path, label)
    if "keras" not in sys.modules and "KERAS_BACKEND" not in os.environ and not find_spec("tensorflow"):
        # Keras would insist on that one.
        back_end = next(filter(find_spec, KERAS_BACK_ENDS), None)
        if back_end is None:
            raise ModelError(f"{label} needs a back end for Keras; run: pip install 'tensorkind[keras,torch]'")
        os.environ["KERAS_BACKEND"] = back_end
    import keras

    from tensorkind.runtimes.keras.model import KerasModel

    try:
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # the loader raises whatever its layers do
        said = " ".join(str(error).split()).partition(" Full object config")[0]
        raise FileError(f"{label} cannot be loaded: {said[:500]}") from error
    return KerasModel(model, label, (path,))


def _refuse_code(path: Path, label: str) -> None:
    """Keras's own safe mode can be switched off for a whole process, so it is not relied on."""

    def checked(entry: dict[str, Any]) -> dict[str, Any]:
        kind, module = entry.get("class_name"), entry.get("module")
        if kind in _WITH_CODE:
            raise FileError(f"{label} holds a {str(kind).strip('_')}, which is code and is never run. {_REMEDY}")
        allowed = _FUNCTIONS if kind == "function" else _CLASSES
        if kind and module and not allowed.match(str(module)) and not _is_known(entry):
            raise FileError(f"{label} needs {kind!s:.100} from {module!s:.100}, which is not loaded. {_REMEDY}")
        return entry

    try:
        with zipfile.ZipFile(path) as archive:
            if archive.getinfo("config.json").file_size > _MOST_CONFIG_BYTES:
                raise FileError(f"{label}: its configuration is past the limit of {_MOST_CONFIG_BYTES} bytes.")
            # Its loss and its metrics are not loaded, so they may be anyone's.
            json.loads(
                json.dumps(json.loads(archive.read("config.json")) | {"compile_config": None}), object_hook=checked
            )
    except zipfile.BadZipFile, OSError, KeyError, TypeError, ValueError, RecursionError, zlib.error:
        raise FileError(f"{label}: not a Keras 3 model, or a damaged one.") from None


def _is_known(entry: dict[str, Any]) -> bool:
    """Whether this process has registered the class itself."""
    keras, key = sys.modules.get("keras"), "config" if entry["class_name"] == "function" else "registered_name"
    return bool(keras and keras.saving.get_registered_object(str(entry.get(key))))
