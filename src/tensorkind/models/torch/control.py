"""The branches, loops and scopes of exported programs in plain Python, so that a tape sees the operators inside."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorkind.models.calls import flattened

Function = Callable[..., Any]


def _cond(choice: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    return (if_true if choice else if_false)(*operands)


def _while_loop(test: Function, step: Function, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    while next(flattened(test(*carried, *others))):
        carried = list(flattened(step(*carried, *others)))
    return carried


def _scan(step: Function, carried: Sequence[Any], rows: Sequence[torch.Tensor], others: Sequence[Any]) -> Any:
    produced = []
    for row in zip(*(each.unbind() for each in rows), strict=True):
        results = list(flattened(step(*carried, *row, *others)))
        carried = results[: len(carried)]
        produced.append(results[len(carried) :])
    return [*carried, *(torch.stack(column) for column in zip(*produced, strict=True))]


def _with_autocast(device: str, kind: torch.dtype, enabled: bool, cached: bool, body: Function, *args: Any) -> Any:
    with torch.autocast(device, kind, enabled, cached):
        return body(*args)


CONTROL: dict[str, Function] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda step, rows, others: _scan(step, (), rows, others),
    "wrap_with_autocast": _with_autocast,
    "wrap_with_set_grad_enabled": lambda enabled, body, *args: body(*args),
}
