"""The PyTorch module that each operator came from, as litert-torch writes it into the names of tensors."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tensorkind.models.graph import PRODUCTS, Operator

# Such as torch.nn.modules.conv.Conv2d_conv1: a class, and its name in the module around it.
_STEP = re.compile(r"(?:\w+\.)+_*([A-Za-z][^\W_]*)_(\w+)")
_PRODUCT = re.compile("Conv|Linear")
_ACTIVATIONS = "torch.nn.modules.activation."


def with_origins(operators: Sequence[Operator]) -> tuple[Operator, ...]:
    return tuple(replace(op, module=path) if (path := _module_of(op)) else op for op in operators)


def _module_of(operator: Operator) -> str | None:
    """A fused operator lists all that went into it, the last first."""
    name = operator.outputs[0] if operator.outputs else ""
    found = []
    for scope in reversed(name.split(";")[:-1]):
        steps = [_STEP.fullmatch(step) for step in scope.split("/")[1:]]
        if "." in scope.partition("/")[0] and all(steps):
            last = steps[-1] if steps else None
            is_own = operator.role in PRODUCTS and bool(last and _PRODUCT.search(last[1]))
            is_fused = bool(last and last[0].startswith(_ACTIVATIONS))
            found.append((not is_own, is_fused, ".".join(step[2] for step in steps if step)))
    return min(found, key=lambda entry: entry[:2])[2] if found else None
