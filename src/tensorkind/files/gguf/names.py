"""Finds the tensor of a GGUF file that the converter makes from each tensor of a checkpoint."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from tensorkind.files.gguf.package import package

# The same weights get other prefixes from the class that saved them, and from wrappers around it.
_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))(?:language_model|text_model|_orig_mod)\.|^(?:bert|roberta|distilbert|module|state_dict)\."
)
_PREFIXES = ("", "model.", "transformer.")
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)(?=\.)")
_OTHER_SPELLINGS = {
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^classifier\.(?=weight|bias)": "classifier.out_proj.",
    r"^(?:en|de)coder\.embed_tokens\.": "shared.",
    r"^model\.(layers\.\d+)\.block_sparse_moe\.experts\.(w\d)": r"\1.feed_forward.experts.\2",
    r"(\.experts\.\w+_proj)$": r"\1.weight",
}


class Place(NamedTuple):
    name: str
    expert: int | None = None  # the converter stacks a layer's experts
    half: int | None = None  # and parts their gate from their up projection


class NameMap:
    def __init__(self, architecture: str, stored: Collection[str]) -> None:
        gguf, self._stored = package(), stored
        self._names: Mapping[str, tuple[object, str]] = {}
        for code, name in gguf.MODEL_ARCH_NAMES.items():
            if name == architecture and code in gguf.MODEL_TENSORS:
                # Every layer is named alike, so the first one's names serve for all.
                self._names = gguf.get_tensor_name_map(code, 1).mapping

    def places(self, name: str) -> list[Place]:
        """Where the converter puts the tensor, whether or not the file has it; none if that is not known."""
        expert = _EXPERT.search(name)
        name = _EXPERT.sub("", _WRAPPERS.sub("", name))
        if ".experts.gate_up_proj" in name and not expert:
            halves = [self._find(name.replace("gate_up", half)) for half in ("gate", "up")]
            if all(half in self._stored for half in halves):
                return [Place(str(found), half=half) for half, found in enumerate(halves)]
        found = self._find(name)
        return [Place(found, int(expert[1]) if expert else None)] if found else []

    def _find(self, name: str) -> str | None:
        found = [stored for spelling in _spellings(name) if (stored := self._look_up(spelling))]
        return next((stored for stored in found if stored in self._stored), found[0] if found else None)

    def _look_up(self, name: str) -> str | None:
        layer = re.search(r"(?<=\.)\d+(?=\.)", name)
        first = f"{name[: layer.start()]}0{name[layer.end() :]}" if layer else name
        stem, _, suffix = first.rpartition(".")
        if first in self._names:
            found = self._names[first][1]
        elif stem in self._names and suffix in ("weight", "bias"):
            found = f"{self._names[stem][1]}.{suffix}"
        else:
            return None
        return found.replace("blk.0.", f"blk.{layer[0]}.") if layer else found


def _spellings(name: str) -> Iterator[str]:
    other = name
    for pattern, replacement in _OTHER_SPELLINGS.items():
        other = re.sub(pattern, replacement, other)
    return (prefix + spelling for spelling in dict.fromkeys((name, other)) for prefix in _PREFIXES)
