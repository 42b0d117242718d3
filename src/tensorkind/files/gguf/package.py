"""The `gguf` package, which knows ggml's types and llama.cpp's tensor names."""

from importlib import import_module
from typing import Any

from tensorkind.errors import InputError


def package() -> Any:
    try:
        return import_module("gguf")
    except ImportError:
        raise InputError("GGUF needs the gguf package, which is missing; run: pip install 'tensorkind[gguf]'") from None
