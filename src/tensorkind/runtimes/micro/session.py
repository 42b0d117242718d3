"""TFLite Micro's reference kernels, built for this machine. Option: arena=BYTES."""

import math
import re
from collections.abc import Sequence

import numpy as np
import tflite_micro

from tensorkind.dtypes import format_shape
from tensorkind.errors import InputError, ModelError
from tensorkind.models.graph import Source
from tensorkind.models.tflite.parser import TfliteModel, items, read_tflite_model
from tensorkind.runtimes.listening import with_its_words
from tensorkind.runtimes.protocol import Options, Value

_CANNOT_LOAD = "TFLite Micro cannot load the model"
_WIDEST_ELEMENT = 8  # bytes; this also leaves room for the kernels' scratch tensors, of wider types than their outputs
_OVERHEAD, _LARGEST_ARENA = 1 << 20, (1 << 31) - 1
_BYTES_PER_TENSOR = 1 << 10


def describe() -> dict[str, str]:
    return {"version": tflite_micro.__version__, "providers": "reference kernels, arena=BYTES"}


def load(source: Source, options: Options) -> MicroSession:
    options.refuse_unknown("micro", settings=["arena"])
    return MicroSession(source, options)


class MicroSession:
    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._keeps_state = source, options.keep_state
        model = read_tflite_model(source.content, source.label)
        asked = options.settings.get("arena")
        if asked is not None and not (asked.isdecimal() and 0 < int(asked) <= _LARGEST_ARENA):
            raise InputError(f"arena={asked} is no size; expected a number of bytes below 2 GiB, as in arena=65536.")
        # A part of the model with its tensors exposed needs more room than the board has.
        arena = int(asked) if asked and not source.is_variant else _ample_arena(model)
        content = model.entry_point(*source.binding[:3])  # it runs the first subgraph alone, from memory
        self._interpreter, _ = with_its_words(
            lambda: tflite_micro.runtime.Interpreter.from_bytes(content, arena_size=arena), _CANNOT_LOAD
        )
        if not source.is_variant:
            _, printed = with_its_words(self._interpreter.print_allocations, _CANNOT_LOAD)
            used = re.findall(r"allocation total (\d+) bytes", printed)
            self.notes = tuple(f"TFLite Micro used {int(size):,} bytes of its arena on this machine." for size in used)

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        return with_its_words(lambda: self._run(inputs), "TFLite Micro cannot run the model")[0]

    def _run(self, inputs: Sequence[Value]) -> list[Value]:
        interpreter = self._interpreter
        if self._source.binding.has_state and not self._keeps_state:
            interpreter.reset()
        for place, (spec, value) in enumerate(zip(self._source.inputs, inputs, strict=True)):
            stored = tuple(interpreter.get_input_details(place)["shape"].tolist())
            if value.shape != stored:
                shapes = f"{format_shape(stored)} to {format_shape(value.shape)}"
                raise ModelError(f"TFLite Micro cannot resize {spec.name!r} from {shapes}.")
            interpreter.set_input(value, place)
        interpreter.invoke()
        return [np.array(interpreter.get_output(place)) for place in range(len(self._source.outputs))]


def _ample_arena(model: TfliteModel) -> int:
    """Room for every tensor at once. What is not written takes no memory."""
    tensors = [tensor for subgraph in model.tree.subgraphs for tensor in items(subgraph.tensors)]
    values = sum(math.prod(items(tensor.shape)) for tensor in tensors)
    return min(_OVERHEAD + _WIDEST_ELEMENT * max(values, 0) + _BYTES_PER_TENSOR * len(tensors), _LARGEST_ARENA)
