"""The arrays inside nested arguments and results, each under a dotted name."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from tensorkind.errors import InputError

PASTS = ("past_key_values", "cache")  # what releases of transformers call that argument
MOST_LEVELS = 32
# Hugging Face's caches, by the names that its exporters give their tensors.
_CACHE_NAMES = {
    r"self_attention_cache\.layers\.(\d+)\.(key|value)s$": r"\1.decoder.\2",
    r"cross_attention_cache\.layers\.(\d+)\.(key|value)s$": r"\1.encoder.\2",
    r"layers\.(\d+)\.(key|value)s$": r"\1.\2",
    r"(key|value)_cache\.(\d+)$": r"\2.\1",
}


@dataclass(frozen=True)
class Leaf:
    name: str
    value: Any
    is_dispensable: bool = False  # in a field of an output class, which exports pick from

    @property
    def field(self) -> str:
        """What it is a part of. The two halves of an encoder-decoder's cache count apart."""
        return re.sub(r"\.(\d+|key|value)\b", "", self.name)


def is_array(item: object) -> bool:
    return isinstance(item, np.generic) or (hasattr(item, "shape") and hasattr(type(item), "__array__"))


def leaves_of(item: Any, name: str, *, numbers: bool = False) -> list[Leaf]:
    """`numbers` takes Python's own numbers and strings too, unless they are attributes of an object."""
    return list(_leaves(item, name, (), numbers, is_dispensable=False))


def results_of(returned: Any, inputs: Mapping[str, object]) -> list[Leaf]:
    """Named by key or field where they have one, and else "output", "output.0" and so on."""
    has_names = not is_array(returned) and any(isinstance(key, str) for key, _ in _children(returned))
    found = leaves_of(returned, "" if has_names else "output", numbers=True)
    return [Leaf(output_name(leaf.name, inputs), leaf.value, leaf.is_dispensable) for leaf in found]


def output_name(name: str, inputs: Mapping[str, object]) -> str:
    name = re.sub(rf"^({'|'.join(PASTS)})(?=\.\d+\.(\w+\.)?(key|value)$)", "present", name)
    return f"{name}.out" if name in inputs else name


def filled(item: Any, name: str, values: Mapping[str, Any]) -> Any:
    """A copy that holds `values` in the places of those names."""
    if name in values:
        return values[name]
    if type(item) in (list, tuple, dict) or hasattr(item, "_fields"):
        parts = {key: filled(child, _joined(name, key), values) for key, child in _children(item)}
        if isinstance(item, dict):
            return parts
        return type(item)(*parts.values()) if hasattr(item, "_fields") else type(item)(parts.values())
    # A deep copy takes what its memo holds for an object in the place of that object.
    memo = {id(leaf.value): values[leaf.name] for leaf in leaves_of(item, name) if leaf.name in values}
    is_container = isinstance(item, Mapping | list) or _is_hub_class(item, "Cache")
    return copy.deepcopy(item, memo) if memo or is_container else item


def _joined(name: str, key: object) -> str:
    name = f"{name}.{key}" if name else str(key)
    for pattern, replacement in _CACHE_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _is_hub_class(item: object, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(item).__mro__)


def _children(item: Any) -> list[tuple[object, Any]]:
    if isinstance(item, Mapping):
        return list(item.items())
    if isinstance(item, list | tuple):
        return list(zip(getattr(item, "_fields", range(len(item))), item, strict=True))
    if callable(item) or isinstance(item, ModuleType):
        return []
    fields = [*getattr(item, "__dict__", ()), *getattr(type(item), "__slots__", ())]
    return [(key, getattr(item, key, None)) for key in fields if not key.startswith("_")]


def _leaves(item: Any, name: str, parents: tuple[int, ...], numbers: bool, *, is_dispensable: bool) -> Iterator[Leaf]:
    if is_array(item) or (numbers and isinstance(item, int | float | complex | str)):
        yield Leaf(name, item, is_dispensable)
        return
    if len(parents) > MOST_LEVELS:
        raise InputError(f"{name[:80]!r}... is nested more than {MOST_LEVELS} levels deep.")
    is_dispensable |= _is_hub_class(item, "ModelOutput", "BaseOutput")
    numbers &= isinstance(item, Mapping | list | tuple) or hasattr(item, "__dataclass_fields__")
    for key, child in _children(item) if id(item) not in parents else ():
        yield from _leaves(child, _joined(name, key), (*parents, id(item)), numbers, is_dispensable=is_dispensable)
