"""Replaces TFLite's random operators by ones that look their numbers up."""

from dataclasses import replace
from typing import Any

import numpy as np

from tensorkind.dtypes import SCALARS
from tensorkind.models.draws import PERIOD, draws
from tensorkind.models.tflite.editing import Editor
from tensorkind.models.tflite.parser import TfliteModel, items, operator_type, schema, text

_REPLACED = ("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM")


def with_fixed_draws(model: TfliteModel, place: int) -> TfliteModel | None:
    """In one of its subgraphs; None if that has nothing to replace."""
    editor, ordinal = Editor(model, place), 0
    nodes, editor.subgraph.operators = editor.subgraph.operators, []
    for node in nodes:
        if (kind := operator_type(editor.tree.operatorCodes[node.opcodeIndex])) in _REPLACED:
            _add_lookup(editor, node, draws("normal" if kind == _REPLACED[0] else "uniform", ordinal))
            ordinal += 1
        else:
            editor.subgraph.operators.append(node)
    return replace(model, tree=editor.tree) if ordinal else None


def _add_lookup(editor: Editor, node: Any, table: Any) -> None:
    name = f"{text(editor.subgraph.tensors[node.outputs[0]].name)}/draws"

    def add(kind: str, inputs: list[int], shape: list[int], options: Any = None, element: str = "int32") -> int:
        return editor.operator(kind, inputs, editor.tensor(name, SCALARS[element], shape), options)

    def integers(values: int | list[int]) -> int:
        return editor.constant(name, np.array(values, np.int32))

    shape = add("CAST", [node.inputs[0]], items(editor.subgraph.tensors[node.inputs[0]].shape))
    size = add("REDUCE_PROD", [shape, integers([0])], [], schema.ReducerOptionsT())
    places = add("FLOOR_MOD", [add("RANGE", [integers(0), size, integers(1)], [1]), integers(PERIOD)], [1])
    flat = add("GATHER", [editor.constant(name, table), places], [1], schema.GatherOptionsT(), "float32")
    editor.operator("RESHAPE", [flat, shape], node.outputs[0])
