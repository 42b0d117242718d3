"""MODEL@board:command=COMMAND runs `COMMAND MODEL FOLDER` for each sample.

FOLDER holds input_0.bin and so on, as raw bytes, and the command writes output_0.bin and so on there. Given `--dump`
as well, it also writes tensor_INDEX.bin for whichever inner tensors it can.
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tensorkind.plugins import ModelError, read_graph

SIMULATOR = [sys.executable, str(Path(__file__).with_name("simulator.py"))]


def describe():
    return {"version": "1.0", "providers": "command=COMMAND"}


def load(source, options):
    options.refuse_unknown("board", settings=["command"])
    return BoardSession(source, shlex.split(options.settings.get("command", "")) or SIMULATOR)


class BoardSession:
    def __init__(self, source, command):
        self._source, self._command = source, command
        self._graph = read_graph(source.content, label=source.label)
        self.notes = ("A simulator stood in for the board.",) if command is SIMULATOR else ()

    def run(self, inputs):
        found = self._call(inputs)
        return [found[name] for name in self._source.outputs]

    def expose(self, inputs):
        return self._call(inputs, "--dump")

    def _call(self, inputs, *flags):
        # A new folder each time, so that no earlier run's file can be taken for this one's.
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            model = folder / f"model.{self._source.format}"
            model.write_bytes(self._source.read())
            for place, values in enumerate(inputs):
                values.tofile(folder / f"input_{place}.bin")
            command = [*self._command, model, folder, *flags]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
            if done.returncode:
                raise ModelError(f"the board's command ended with status {done.returncode}: {done.stderr[-300:]}")
            dumps = {name: folder / f"tensor_{index}.bin" for index, name in enumerate(self._graph.numbered())}
            files = {name: file for name, file in dumps.items() if file.exists()}
            files |= {name: folder / f"output_{place}.bin" for place, name in enumerate(self._source.outputs)}
            return {name: _read(file, self._graph.specs[name]) for name, file in files.items()}


def _read(file, spec):
    return np.fromfile(file, spec.dtype.numpy).reshape([size if isinstance(size, int) else -1 for size in spec.shape])
