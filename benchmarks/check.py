"""Times `tensorkind check` as a whole process, beside its peer or its lower bound, and measures its memory.

    python benchmarks/check.py CORPUS [small] [minilm] [dataset] [faults]

minilm and faults fetch Xenova/all-MiniLM-L6-v2 from huggingface.co; minilm needs Polygraphy.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from ai_edge_litert.interpreter import Interpreter
from onnx import numpy_helper
from processes import TENSORKIND, measure

EXAMPLES = Path(__file__).parents[1] / "examples"


def small(models, scratch):
    for pair in (
        (EXAMPLES / "model.onnx", EXAMPLES / "model.tflite"),
        (models / "resnet8_f32.onnx", models / "resnet8_int8.tflite"),
    ):
        print(f"{pair[0].name} against {pair[1].name}: {measure([*TENSORKIND, 'check', *pair])}")
    for arguments in (["--help"], ["types"]):
        print(f"{arguments[0]}: {measure([*TENSORKIND, *arguments])}")


def minilm_files():
    from huggingface_hub import hf_hub_download

    return [hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx") for name in ("model", "model_quantized")]


def minilm(models, scratch):
    exact, quantized = minilm_files()
    polygraphy = [Path(sys.executable).with_name("polygraphy"), "run"]
    shapes = [f"{name}:[1,128]" for name in ("input_ids", "attention_mask", "token_type_ids")]
    everything = ["--onnxrt", "--onnx-outputs", "mark", "all", "--input-shapes", *shapes]
    inputs, outputs = scratch / "inputs.json", scratch / "outputs.json"
    first = measure([*polygraphy, exact, *everything, "--save-inputs", inputs, "--save-outputs", outputs], repeats=3)
    second = measure(
        [*polygraphy, quantized, *everything, "--load-inputs", inputs, "--load-outputs", outputs], repeats=3, status=1
    )
    check = [*TENSORKIND, "check", exact, quantized, "--dim", "batch=1", "--dim", "sequence_length=128", "--samples"]
    ours = measure([*check, "1"])
    print(f"Polygraphy's two mark-all runs: {first} and {second}")
    print(
        f"tensorkind, one 128-token sample: {ours};",
        f"{ours.seconds / (first.seconds + second.seconds):.2f} of Polygraphy's time",
    )
    for samples in ("4", "64", "512"):
        print(f"{samples} samples: {measure([*check, samples], repeats=1)}")


def faults(models, scratch):
    def with_wrong_axis(model):
        node = [node for node in model.graph.node if node.op_type == "Softmax"][2]
        node.attribute[0].i = 2
        return node

    def with_zeroed_rows(model):
        table = next(tensor for tensor in model.graph.initializer if tensor.dims[:1] == [30522])
        rows = numpy_helper.to_array(table).copy()
        rows[20000:20100] = np.median(rows) if rows.dtype.kind != "f" else 0
        table.CopyFrom(numpy_helper.from_array(rows, table.name))
        return next(node for node in model.graph.node if table.name in node.input)

    files = minilm_files()
    for plant in (with_wrong_axis, with_zeroed_rows):
        for side, key in enumerate(("reference", "candidate")):
            model, pair = onnx.load(files[side]), list(files)
            node, pair[side] = plant(model), scratch / "mutant.onnx"
            onnx.save(model, pair[side])
            result = subprocess.run([*TENSORKIND, "check", *pair, "--json"], capture_output=True, check=False)
            found = [(fault["op"], fault[key]) for fault in json.loads(result.stdout)["faults"]]
            print(f"{plant.__name__} in the {key}, at {node.output[0]}: exit {result.returncode}, {found}")


def dataset(models, scratch):
    pair = [models / "resnet8_f32.tflite", models / "resnet8_int8.tflite"]
    pixels = np.random.default_rng(0).integers(256, size=(10_000, 8, 8, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)

    def own_inference():
        """Each runtime alone on one thread, one after the other, with the inputs already converted."""
        seconds = 0
        for path, samples in zip(pair, (pixels.astype(np.float32), (pixels ^ 128).view(np.int8)), strict=True):
            interpreter = Interpreter(str(path))
            interpreter.allocate_tensors()
            fed, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
            start = time.perf_counter()
            for sample in samples[:, np.newaxis]:
                interpreter.set_tensor(fed, sample)
                interpreter.invoke()
                interpreter.get_tensor(result)
            seconds += time.perf_counter() - start
        return seconds

    own = min(own_inference() for _ in range(3)) / len(pixels)
    for count in (1_000, 10_000, 100_000):
        np.save(scratch / "set.npy", np.resize(pixels, (count, 32, 32, 3)))
        command = [*TENSORKIND, "check", *pair, "--input", scratch / "set.npy", "--min-top1", "0.5"]  # they are noise
        ours = measure(command, repeats=3 if count < 100_000 else 1)
        print(
            f"{count} samples: {ours}; {ours.seconds / (own * count):.2f} times the runtimes' own {own * count:.2f} s"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (small, minilm, faults, dataset)}
    for name in sys.argv[2:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(sys.argv[1]) / "models", Path(folder))
