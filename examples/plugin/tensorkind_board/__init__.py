"""The records that the entry points name. The modules that they name are imported only when needed."""

from tensorkind.plugins import ModelFormat, Runtime

RUNTIME = Runtime("board", "tensorkind_board.session", formats=("tflite", "image"), exposes=True)
FORMAT = ModelFormat("image", "tensorkind_board.image", runtime="board")
