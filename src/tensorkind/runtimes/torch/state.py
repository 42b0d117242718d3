"""Puts a module back as it was found."""

import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tensorkind.models.torch.tensors import is_plain, same_bits
from tensorkind.runtimes.hosted.protocol import LOCK

_OBJECT_LEVELS = 3  # a cache holds layers that hold tensors; farther on lie trainers and loggers


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """The same random numbers each time, without moving the caller's generators."""
    others = [device] if device.type == "cuda" else []
    with LOCK, torch.random.fork_rng(others):
        torch.default_generator.manual_seed(0)
        for each in others:
            torch.cuda.default_generators[each.index].manual_seed(0)
        yield


@contextmanager
def evaluating(device: torch.device) -> Iterator[None]:
    """Without gradients, a transformer layer would take a fused path that zeroes padding; no export does."""
    with seeded(device), torch.no_grad():
        was_enabled = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_enabled)


class Snapshot:
    """The attributes and buffers of a module. Weights are too large to copy, unless a call is known to write them."""

    def __init__(self, module: torch.nn.Module, written: Iterable[torch.Tensor]) -> None:
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._visit(module, _OBJECT_LEVELS)
        for tensor in (*module.buffers(), *written):
            self.protect(tensor)

    def protect(self, tensor: torch.Tensor) -> None:
        if is_plain(tensor) and id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = tensor, tensor.detach().clone()

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        has_changed = False
        for container, items in self._containers.values():
            now = _items(container)
            if len(now) != len(items) or not all(map(operator.is_, now, items, strict=True)):
                has_changed = True
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
                else:
                    container.extend(items)
        # Where views overlap, the one that was saved first holds the oldest values.
        for tensor, saved in reversed(self._tensors.values()):
            if tensor.shape != saved.shape:
                tensor.data, has_changed = saved.clone(), True
            elif not same_bits(tensor, saved):
                tensor.data.copy_(saved)
                has_changed = True
        return has_changed

    def _visit(self, item: Any, levels: int) -> None:
        if isinstance(item, torch.Tensor):
            if levels == _OBJECT_LEVELS and not isinstance(item, torch.nn.Parameter):
                self.protect(item)
        elif isinstance(item, dict | list | deque | tuple):
            if id(item) not in self._containers:
                items = _items(item)
                self._containers[id(item)] = item, items
                for each in (each for each in items if not isinstance(each, str | int | float)):
                    self._visit(each, levels)
        elif isinstance(item, torch.nn.Module):
            self._visit(vars(item), levels)
        elif levels and not callable(item) and _may_hold_state(item):
            self._visit(vars(item), levels - 1)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _may_hold_state(item: object) -> bool:
    """The objects of Python's own library, such as loggers and queues, belong to the whole program."""
    library = type(item).__module__.partition(".")[0]
    return hasattr(item, "__dict__") and (library == "types" or library not in sys.stdlib_module_names)
