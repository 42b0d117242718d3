"""Lines of text as a model's token inputs."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tensorkind.checking.inputs.shapes import pinned_size
from tensorkind.checking.inputs.supplied import Given, Slot
from tensorkind.checking.settings import Data, Feeding
from tensorkind.errors import FileError, InputError
from tensorkind.files.limits import blaming, check_header_size
from tensorkind.files.locate import HUB_SCHEME, locate

Field = Literal["ids", "attention_mask", "type_ids", "positions"]
_FILE = "tokenizer.json"
_LONGEST = 512  # tokens, where neither the tokenizer nor the model says: the positions that most encoders have


@dataclass(frozen=True)
class TextSupply:
    """Each line is a sample of its own length, unless the input's is fixed."""

    slot: Slot
    field: Field
    label: str
    lines: Sequence[tuple[int, str]]  # with their numbers
    definition: str  # of the tokenizer

    def __len__(self) -> int:
        return len(self.lines)

    def read(self, indices: range) -> list[Given]:
        encoded = _tokenizer(self.definition).encode_batch([self.lines[index][1] for index in indices])
        return [self._given(each, index) for each, index in zip(encoded, indices, strict=True)]

    def _given(self, encoded: Any, index: int) -> Given:
        values = np.array(
            range(len(encoded.ids)) if self.field == "positions" else getattr(encoded, self.field), np.int64
        )
        if not values.size or (values.max() >= (self.slot.rows or np.inf) and self.field == "ids"):
            found = f"the token {values.max()}, but the model knows {self.slot.rows}" if values.size else "no token"
            raise InputError(f"{self.sample_name(index)} gives {found}. Is that the model's own tokenizer?")
        leading = [
            pinned_size(self.slot.specs, axis, {}) or 1 for axis in range(len(self.slot.specs.dims() or "ab") - 1)
        ]
        return Given(np.broadcast_to(values, (1, *leading, values.size)), None, 0, "tokenised", self.label)

    def sample_name(self, index: int) -> str:
        return f"{self.label}:{self.lines[index][0]}"


def is_text(item: Data) -> bool:
    if isinstance(item, str | os.PathLike):
        return Path(item).suffix.lower() in (".txt", ".text")
    return isinstance(item, np.ndarray) and item.dtype.kind in "OUT"


def text_supplies(slots: Mapping[int, Slot], texts: Sequence[Data], feeding: Feeding) -> dict[int, TextSupply]:
    """For each of these inputs that a tokenizer feeds."""
    if len(texts) != 1:
        raise InputError(
            f"--tokenizer needs one .txt file with a text on each line, given with --input; found {len(texts)}."
        )
    fields = _fields(slots)
    ids = next((slots[place] for place, field in fields.items() if field == "ids"), None)
    if ids is None:
        inputs = ", ".join(f"{slot.names[0]!r} {slot.specs.reference}" for slot in slots.values())
        raise InputError(f"--tokenizer: no input takes token ids; the model's are {inputs or 'all supplied'}.")
    assert feeding.tokenizer is not None
    definition = _definition(os.fspath(feeding.tokenizer), pinned_size(ids.specs, -1, feeding.dims))
    label, lines = _lines(texts[0])
    return {place: TextSupply(slots[place], field, label, lines, definition) for place, field in fields.items()}


def _fields(slots: Mapping[int, Slot]) -> dict[int, Field]:
    """By name, else by the table that each indexes: the largest is the vocabulary, and a mask has none."""
    patterns: dict[Field, str] = {
        "attention_mask": "mask",
        "type_ids": "type|segment",
        "positions": "position|pos_id",
        "ids": r"(^|[\W_])(ids|tokens?)($|[\W_])",
    }
    vocabulary = max((slot.rows or 0 for slot in slots.values()), default=0)
    fields: dict[int, Field] = {}
    for place, slot in slots.items():
        names, rank = " ".join(slot.names).lower(), len(slot.specs.dims() or "ab")
        named = next((field for field, pattern in patterns.items() if re.search(pattern, names)), None)
        if rank in (1, 2) and (named == "attention_mask" or (named and slot.pair.coarser.is_exact)):
            fields[place] = named
        elif slot.specs.reference.dtype.is_integer and vocabulary and (rank == 2 or slot.rows == vocabulary):
            fields[place] = "ids" if slot.rows == vocabulary else "type_ids" if slot.rows else "attention_mask"
    return fields


def _definition(given: str, length: int | None) -> str:
    """The file's text, set to pad to `length` or not at all. Its fields, unlike the library's methods, are stable."""
    is_on_hub = given.startswith(HUB_SCHEME[:-1])
    is_folder = not given.lower().endswith(".json") if is_on_hub else Path(given).expanduser().is_dir()
    path = locate(f"{given.rstrip('/')}/{_FILE}" if is_folder else given)
    with blaming(path):
        check_header_size(path.stat().st_size, "it")
        text = path.read_text(encoding="utf-8-sig")
    try:
        fields = json.loads(text)
        cut = {"max_length": _LONGEST, "direction": "Right", "strategy": "LongestFirst", "stride": 0}
        fields["truncation"] = (fields.get("truncation") or cut) | ({"max_length": length} if length else {})
        pads = [token["id"] for token in fields.get("added_tokens", ()) if token["content"] in ("[PAD]", "<pad>")]
        padding = {"direction": "Right", "pad_id": (pads or [0])[0], "pad_type_id": 0, "pad_token": ""}
        fixed = {"strategy": {"Fixed": length}, "pad_to_multiple_of": None}
        fields["padding"] = (fields.get("padding") or padding) | fixed if length else None
        _tokenizer(definition := json.dumps(fields))
    except Exception as error:  # the library raises nothing narrower
        raise FileError(f"{path} is not a {_FILE}: {error}.") from None
    return definition


@lru_cache(maxsize=1)
def _tokenizer(definition: str) -> Any:
    from tokenizers import Tokenizer

    # Version 1 has to be compiled. The older ones, which transformers requires, encode as they are.
    tokenizer = Tokenizer.from_str(definition)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _lines(item: Data) -> tuple[str, list[tuple[int, str]]]:
    """Without empty ones."""
    if isinstance(item, np.ndarray):
        label, lines = "the texts", list(map(str, item.reshape(-1)))
    else:
        label = os.fspath(item)
        with blaming(label):
            lines = locate(item).read_text(encoding="utf-8-sig").split("\n")
    return label, [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
