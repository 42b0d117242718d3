"""LiteRT's external delegates, and which operators one takes."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ai_edge_litert import interpreter as litert

from tensorkind.errors import ModelError
from tensorkind.models.tflite.parser import items, operator_type, read_tflite_model
from tensorkind.runtimes.litert.interpreter import Interpreter
from tensorkind.runtimes.litert.segments import Call, Schedule, Segment


def load_delegate(settings: Mapping[str, str]) -> Any:
    library, options = settings["delegate"], {key: value for key, value in settings.items() if key != "delegate"}
    # The system's loader does not look in the current folder.
    path = Path(library).expanduser()
    try:
        return litert.load_delegate(str(path.absolute()) if path.is_file() else library, options)
    except OSError as error:
        raise ModelError(f"cannot load the delegate {library!r}: {error}") from None
    except AttributeError:
        raise ModelError(
            f"{library!r} is not an external delegate; expected it to export tflite_plugin_create_delegate."
        ) from None
    except ValueError as error:
        given = f"the options {options}" if options else "no options"
        cause = str(error).partition("\n")[2]  # the first line repeats the path
        raise ModelError(f"the delegate {library!r} did not start with {given}. {cause}".strip()) from None


class Share(NamedTuple):
    """Counts of operators by type."""

    taken: Counter[str]
    left: Counter[str]

    def describe(self, library: str, kernels: str) -> str:
        """Raises ModelError if the delegate took nothing."""
        name, taken, left = Path(library).name, self.taken, self.left
        if not taken:
            raise ModelError(
                f"the delegate {name} takes no operator of this model ({_listed(left)}), "
                f"so all of it would run on LiteRT's {kernels} kernels."
            )
        note = f"{name} took {taken.total()} of {taken.total() + left.total()} operators: {_listed(taken)}."
        return note + (f" It left {_listed(left)} to the {kernels} kernels." if left else "")


def measure_share(schedule: Schedule, interpreter: Interpreter, start: Callable[[bytes], Interpreter]) -> Share:
    """What the delegate took in `interpreter`. `start` makes another like it."""
    model = read_tflite_model(schedule.content)
    kinds = [operator_type(code) for code in items(model.tree.operatorCodes)]
    places = {step.subgraph for step in schedule.steps if isinstance(step, Segment)}
    taken: Counter[str] = Counter()
    left = Counter(step.node.name for step in schedule.steps if isinstance(step, Call))
    places |= model.called_subgraphs(node for place in places for node in items(model.tree.subgraphs[place].operators))
    for place in sorted(places):
        tree, nodes = copy.copy(model.tree), items(model.tree.subgraphs[place].operators)
        # An interpreter lists the nodes of its first subgraph alone.
        tree.subgraphs, tree.signatureDefs = [tree.subgraphs[place], *tree.subgraphs[1:]], None
        replaced = set(_replaced(start(model.serialize(tree)) if place else interpreter, nodes))
        for index, node in enumerate(nodes):
            (taken if index in replaced else left)[kinds[node.opcodeIndex]] += 1
    return Share(taken, left)


def _replaced(interpreter: Interpreter, nodes: list[Any]) -> Iterator[int]:
    """Each of a delegate's nodes stands for whatever lies between its inputs and its outputs."""
    writers = {tensor: index for index, node in enumerate(nodes) for tensor in items(node.outputs)}
    for inputs, pending in interpreter.delegate_nodes():
        seen = set(inputs)
        while pending:
            if (tensor := pending.pop()) in writers and tensor not in seen:
                seen.add(tensor)
                yield writers[tensor]
                pending += items(nodes[writers[tensor]].inputs)


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in counts.items())
