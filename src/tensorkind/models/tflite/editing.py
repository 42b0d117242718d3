"""Adds tensors and operators to a copy of a TFLite model."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import DType, dtype
from tensorkind.models.tflite.parser import TfliteModel, items, schema

_LAST_SHORT_CODE = 127


class Editor:
    def __init__(self, model: TfliteModel, place: int) -> None:
        self.tree, self.subgraph = copy.copy(model.tree), copy.copy(model.tree.subgraphs[place])
        tree, subgraph = self.tree, self.subgraph
        tree.subgraphs = [subgraph if index == place else other for index, other in enumerate(tree.subgraphs)]
        tree.buffers, tree.operatorCodes = items(tree.buffers), items(tree.operatorCodes)
        subgraph.tensors, subgraph.operators = items(subgraph.tensors), items(subgraph.operators)

    def buffer(self, stored: NDArray[Any]) -> int:
        self.tree.buffers.append(schema.BufferT(data=stored.reshape(-1).view(np.uint8)))
        return len(self.tree.buffers) - 1

    def tensor(self, name: str, element: DType, shape: Sequence[int], buffer: int = 0) -> int:
        tensors = self.subgraph.tensors
        tensors.append(schema.TensorT(list(shape), element.code("tflite"), buffer, f"{name}_{len(tensors)}".encode()))
        return len(tensors) - 1

    def constant(self, name: str, stored: NDArray[Any]) -> int:
        return self.tensor(name, dtype(stored.dtype), stored.shape, self.buffer(stored))

    def operator(self, kind: str, inputs: Sequence[int], output: int, options: Any = None) -> int:
        """Returns its output."""
        number, codes = getattr(schema.BuiltinOperator, kind), self.tree.operatorCodes
        node = schema.OperatorT(len(codes), list(inputs), [output], builtinOptions=options)
        node.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1]) if options else 0
        codes.append(schema.OperatorCodeT(builtinCode=number, deprecatedBuiltinCode=min(number, _LAST_SHORT_CODE)))
        self.subgraph.operators.append(node)
        return output
