"""Replaces TFLite's random operators by ones that look their numbers up."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import dtype
from tensorkind.models.draws import PERIOD, draws
from tensorkind.models.tflite.parser import TfliteModel, items, operator_type, schema, text

_REPLACED = ("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM")


def with_fixed_draws(model: TfliteModel, place: int) -> TfliteModel | None:
    """In one of its subgraphs; None if that has nothing to replace."""
    tree, subgraph = copy.copy(model.tree), copy.copy(model.tree.subgraphs[place])
    tree.subgraphs = [subgraph if index == place else other for index, other in enumerate(tree.subgraphs)]
    tree.buffers, tree.operatorCodes, subgraph.tensors = (
        items(tree.buffers),
        items(tree.operatorCodes),
        items(subgraph.tensors),
    )
    nodes, subgraph.operators, ordinal = items(subgraph.operators), [], 0

    def tensor(element: Any, shape: list[int], stored: NDArray[Any] | None = None) -> int:
        name = f"{text(subgraph.tensors[node.outputs[0]].name)}/draws_{len(subgraph.tensors)}".encode()
        buffer = 0 if stored is None else len(tree.buffers)
        subgraph.tensors.append(schema.TensorT(shape, dtype(element).code("tflite"), buffer, name, hasRank=True))
        tree.buffers += [] if stored is None else [schema.BufferT(data=stored.reshape(-1).view(np.uint8))]
        return len(subgraph.tensors) - 1

    def constant(values: object, element: Any = np.int32) -> int:
        stored = np.asarray(values, element)
        return tensor(stored.dtype, list(stored.shape), stored)

    def add(kind: str, inputs: list[int], output: int, options: Any = None) -> int:
        number = getattr(schema.BuiltinOperator, kind)
        added = schema.OperatorT(len(tree.operatorCodes), inputs, [output], builtinOptions=options)
        added.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1]) if options else 0
        tree.operatorCodes.append(schema.OperatorCodeT(builtinCode=number, deprecatedBuiltinCode=min(number, 127)))
        subgraph.operators.append(added)
        return output

    for node in nodes:
        if (kind := operator_type(tree.operatorCodes[node.opcodeIndex])) not in _REPLACED:
            subgraph.operators.append(node)
            continue
        shape = add("CAST", [node.inputs[0]], tensor("int32", items(subgraph.tensors[node.inputs[0]].shape)))
        size = add("REDUCE_PROD", [shape, constant([0])], tensor("int32", []), schema.ReducerOptionsT())
        places = add("RANGE", [constant(0), size, constant(1)], tensor("int32", [1]))
        wrapped = add("FLOOR_MOD", [places, constant(PERIOD)], tensor("int32", [1]))
        table = constant(draws("normal" if kind == _REPLACED[0] else "uniform", ordinal), np.float32)
        flat = add("GATHER", [table, wrapped], tensor("float32", [1]), schema.GatherOptionsT())
        add("RESHAPE", [flat, shape], node.outputs[0])
        ordinal += 1
    return replace(model, tree=tree) if ordinal else None
