"""Stands in for the program that talks to a board: python simulator.py MODEL FOLDER [--dump]"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

model, folder, dumps = sys.argv[1], Path(sys.argv[2]), "--dump" in sys.argv
board = Interpreter(
    model, experimental_op_resolver_type=OpResolverType.BUILTIN_REF, experimental_preserve_all_tensors=dumps
)
inputs = {}
for place, tensor in enumerate(board.get_input_details()):
    values = np.fromfile(folder / f"input_{place}.bin", tensor["dtype"]).reshape(tensor["shape_signature"])
    board.resize_tensor_input(tensor["index"], values.shape)
    inputs[tensor["index"]] = values
board.allocate_tensors()
for index, values in inputs.items():
    board.set_tensor(index, values)
board.invoke()
for place, tensor in enumerate(board.get_output_details()):
    board.get_tensor(tensor["index"]).tofile(folder / f"output_{place}.bin")
for tensor in board.get_tensor_details() if dumps else ():
    if tensor["name"]:  # kernels add scratch tensors of their own
        board.get_tensor(tensor["index"]).tofile(folder / f"tensor_{tensor['index']}.bin")
