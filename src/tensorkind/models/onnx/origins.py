"""The PyTorch module and the line of source that each node came from, as torch's two exporters record them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from tensorkind.files.formats.onnx_proto import schema
from tensorkind.models.graph import PRODUCTS, Operator
from tensorkind.models.origins import source_in

_SCOPES, _STACK = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.stack_trace"


def with_origins(
    operators: Sequence[Operator], nodes: Sequence[schema.NodeProto], weights: Collection[str]
) -> tuple[Operator, ...]:
    found, forms = list(operators), dict[str, list[object]]()
    scopes = [op.name.rpartition("/")[0] if op.name.startswith("/") else "" for op in operators]
    for operator, scope in zip(operators, scopes, strict=True):
        if scope and operator.type != "Constant":
            own = [name for name in operator.inputs if name in weights and not name.startswith("/")]
            forms.setdefault(scope, []).append((operator.type, own))
    for operator, node, scope in zip(operators, nodes, scopes, strict=True):
        if node.metadata_props:
            found[operator.index] = _from_metadata(operator, {each.key: each.value for each in node.metadata_props})
        elif scope:
            # A module's second call has a number added, which only the same operators and weights tell from a name.
            first = re.sub(r"_\d+$", "", scope)
            found[operator.index] = replace(
                operator, module=_path(first if forms.get(first) == forms.get(scope) else scope)
            )
    return tuple(found)


def _from_metadata(operator: Operator, metadata: dict[str, str]) -> Operator:
    """The scopes are a list in Python's notation: each module from the outside in, and then the node's own name."""
    scopes = re.findall("'([^']*)'", str(metadata.get(_SCOPES, "")))[:-1]
    module = next((scope for scope in reversed(scopes) if not scope.startswith("_empty_nn_module_stack")), None)
    weight = operator.inputs[1] if operator.role in PRODUCTS and len(operator.inputs) > 1 else ""
    # A convolution takes the scopes of the normalisation that was folded into it.
    if scopes and "batch_norm" in metadata[_SCOPES] and (owner := re.match(r"(.+)\.weight", weight)):
        module = owner[1]
    return replace(operator, module=module or None, source=source_in(str(metadata.get(_STACK, ""))))


def _path(scope: str) -> str:
    """/layer2/layer2.1/conv1 is layer2.1.conv1: a numbered module repeats the last name before it."""
    path, last = "", ""
    for part in scope.lstrip("/").split("/"):
        path += part.removeprefix(last) if last and part.startswith(f"{last}.") else f".{part}"
        last = part
    return path.lstrip(".")
