"""LiteRT's interpreter, for any of a model's subgraphs. Every use of its private interface is here."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import InterpreterWithCustomOps, OpResolverType
from numpy.typing import NDArray

from tensorkind.errors import ModelError

KERNELS = {
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}
_GENERATIVE_PREFIX = "odml."


class UnknownOperatorError(ModelError):
    pass


def litert_version() -> str:
    from importlib.metadata import version

    return version("ai-edge-litert")


class Interpreter:
    """The public methods reach only the first subgraph, so a plain model needs nothing private."""

    def __init__(
        self, content: Path | bytes, kernels: str, threads: int, delegate: Any, custom_operators: Collection[str]
    ) -> None:
        registerers = []
        if any(name.startswith(_GENERATIVE_PREFIX) for name in custom_operators):
            from ai_edge_litert.pywrap_genai_ops import GenAIOpsRegisterer

            registerers.append(GenAIOpsRegisterer)
        with _naming_unknown_operators():
            self._public = InterpreterWithCustomOps(
                registerers,
                **({"model_content": content} if isinstance(content, bytes) else {"model_path": str(content)}),
                experimental_op_resolver_type=KERNELS[kernels],
                experimental_delegates=[delegate] if delegate else None,
                num_threads=threads,
            )

    def allocate(self, subgraph: int, shapes: Mapping[int, Sequence[int]] | None = None) -> None:
        """`shapes` are new ones for its inputs. The first allocation is also when XNNPACK takes its operators."""
        for index, shape in (shapes or {}).items():
            if subgraph:
                self._private("ResizeInputTensor", index, np.array(shape, np.int32), False, subgraph)
            else:
                self._public.resize_tensor_input(index, shape)
        with _naming_unknown_operators():
            if subgraph:
                self._private("AllocateTensors", subgraph)
            else:
                self._public.allocate_tensors()

    def run(self, subgraph: int, feeds: Mapping[int, NDArray[Any]], outputs: Sequence[int]) -> list[Any]:
        for index, value in feeds.items():
            if subgraph:
                self._private("SetTensor", index, value, subgraph)
            else:
                self._public.set_tensor(index, value)
        with _naming_unknown_operators():
            if subgraph:
                self._private("Invoke", subgraph)
            else:
                self._public.invoke()
        return [self._public.get_tensor(index, subgraph) for index in outputs]

    def shapes(self, subgraph: int) -> dict[int, tuple[int, ...]]:
        """Of its tensors, as the last run left them."""
        return {each["index"]: tuple(each["shape"].tolist()) for each in self._public.get_tensor_details(subgraph)}

    def delegate_nodes(self) -> list[tuple[list[int], list[int]]]:
        """The inputs and outputs of each node that a delegate has put into the first subgraph."""
        nodes = (node for node in range(self._private("NumNodes")) if self._private("NodeName", node) == "DELEGATE")
        return [(self._private("NodeInputs", n).tolist(), self._private("NodeOutputs", n).tolist()) for n in nodes]

    def _private(self, method: str, *arguments: object) -> Any:
        # No reference to the wrapper is kept: it would outlive the delegate, and the public methods count them.
        try:
            return getattr(self._public._interpreter, method)(*arguments)
        except AttributeError, TypeError:
            raise ModelError(
                f"this needs the private method {method} of LiteRT's interpreter, which ai-edge-litert "
                f"{litert_version()} has changed. Upgrade tensorkind, or run: pip install 'ai-edge-litert<2.6'"
            ) from None


@contextlib.contextmanager
def _naming_unknown_operators() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        found = re.search(r"unresolved custom op: (.+?)\.(?:\s|$)|\((Flex\w+)\) failed", str(error))
        if found is None:
            raise
        name = found[1] or found[2]
        raise UnknownOperatorError(
            f"LiteRT has no kernel for the custom operator {name!r}. Load a delegate that takes it, with "
            f"@litert:delegate=LIBRARY, or write one in Python with tensorkind.custom_operator({name!r})."
        ) from None
