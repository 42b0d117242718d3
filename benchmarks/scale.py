"""Checks large models that have one planted fault, beside a process that loads the reference and runs it four times.

    python benchmarks/scale.py SCRATCH [--networks FOLDER] [CASE ...]

FOLDER is the development set that builders/quantized_networks.py wrote. The dense case writes 8 GB to SCRATCH.
"""

import argparse
import json
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from processes import TENSORKIND, measure

PLAIN = """
import json, sys, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1])
feeds = {
    each.name: np.ones(json.loads(sys.argv[2]), "i8" if "int" in each.type else "f4") for each in session.get_inputs()
}
for _ in range(4):
    session.run(None, feeds)
"""


def saved(nodes, weights, shape, path):
    source = helper.make_tensor_value_info("t0", 1, shape)
    graph = helper.make_graph(nodes, "g", [source], [onnx.ValueInfoProto(name=nodes[-1].output[0])], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)


def plant(folder, kind):
    """Scales the weights of the middle operator of a kind by 1.05, and returns the tensor that it writes."""
    model = onnx.load(folder / "good.onnx")
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.op_type == kind and node.input[1] in weights]
    node = nodes[len(nodes) // 2]
    tensor = weights[node.input[1]]
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(1.05), tensor.name))
    onnx.save(model, folder / "bad.onnx")
    return node.output[0]


def residual(side, depth, folder, _):
    rng, nodes, weights, channels = np.random.default_rng(0), [], [], 24
    for n in range(depth):
        kernel = rng.standard_normal((channels, channels, 3, 3), np.float32) / (9 * channels * depth) ** 0.5
        weights.append(numpy_helper.from_array(kernel, f"w{n}"))
        nodes += [
            helper.make_node("Conv", [f"t{n}", f"w{n}"], [f"c{n}"], pads=[1] * 4),
            helper.make_node("Relu", [f"c{n}"], [f"r{n}"]),
            helper.make_node("Add", [f"t{n}", f"r{n}"], [f"t{n + 1}"]),
        ]
    saved(nodes, weights, [1, channels, side, side], folder / "good.onnx")
    return [1, channels, side, side], plant(folder, "Conv")


def many_operators(folder, _):
    rng, nodes, weights = np.random.default_rng(0), [], []
    for n in range(1667):
        weights.append(numpy_helper.from_array(rng.standard_normal((32, 32), np.float32) / 200, f"w{n}"))
        nodes += [
            helper.make_node("MatMul", [f"t{n}", f"w{n}"], [f"m{n}"]),
            helper.make_node("Tanh", [f"m{n}"], [f"r{n}"]),
            helper.make_node("Add", [f"t{n}", f"r{n}"], [f"t{n + 1}"]),
        ]
    saved(nodes, weights, [2, 32], folder / "good.onnx")
    return [2, 32], plant(folder, "MatMul")


def pretrained(name, shape, kind, folder, networks):
    model = onnx.load(networks / name / "float.onnx")
    del model.graph.value_info[:]
    for each in model.graph.input:
        each.type.CopyFrom(helper.make_tensor_type_proto(each.type.tensor_type.elem_type, shape))
    onnx.save(model, folder / "good.onnx")
    return shape, plant(folder, kind)


def dense(layers, folder, _):
    side, wrong = 4096, layers // 2
    block = np.random.default_rng(0).standard_normal((side, side), np.float32) / np.float32(side**0.5)
    for name in ("good", "bad"):
        with (folder / f"{name}.data").open("wb") as file:
            for layer in range(layers):
                (np.roll(block, layer, 0) * np.float32(1.05 if (name, layer) == ("bad", wrong) else 1)).tofile(file)
        weights = [
            onnx.TensorProto(name=f"w{n}", data_type=1, dims=block.shape, data_location=1) for n in range(layers)
        ]
        for layer, tensor in enumerate(weights):
            for key, value in {
                "location": f"{name}.data",
                "offset": layer * block.nbytes,
                "length": block.nbytes,
            }.items():
                tensor.external_data.add(key=key, value=str(value))
        nodes = [helper.make_node("MatMul", [f"t{n}", f"w{n}"], [f"t{n + 1}"]) for n in range(layers)]
        saved(nodes, weights, [16, side], folder / f"{name}.onnx")
    return [16, side], f"t{wrong + 1}"


CASES = {
    "resnet18-1024": partial(pretrained, "resnet18", [1, 3, 1024, 1024], "Conv"),
    "residual-448": partial(residual, 448, 16),
    "residual-448-deep": partial(residual, 448, 160),
    "residual-1024": partial(residual, 1024, 16),
    "distilgpt2": partial(pretrained, "distilgpt2", [1, 32], "Gemm"),
    "dense-1.5GB": partial(dense, 23),
    "dense-8GB": partial(dense, 120),
    "5000-operators": many_operators,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("cases", nargs="*", choices=[*CASES, []])
    parser.add_argument("--networks", type=Path)
    arguments = parser.parse_intermixed_args()
    measure([*TENSORKIND, "check", *sorted(Path(__file__).parents[1].glob("examples/model.*"))], repeats=0)  # compiles
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for case in arguments.cases or CASES:
        folder = arguments.scratch / case
        folder.mkdir(parents=True, exist_ok=True)
        if not (facts := folder / "facts.json").exists():
            facts.write_text(json.dumps(CASES[case](folder, arguments.networks)))
        shape, planted = json.loads(facts.read_text())
        plain = measure([sys.executable, "-c", PLAIN, folder / "good.onnx", json.dumps(shape)], repeats=0)
        ours = measure([*TENSORKIND, "check", folder / "good.onnx", folder / "bad.onnx", "--json"], repeats=0, status=1)
        named = [fault["candidate"] for fault in json.loads(ours.output)["faults"]]
        print(
            f"{case}: plain {plain}; check {ours}; {ours.seconds / plain.seconds:.1f} times the time;",
            "fault named" if named == [planted] else f"expected {planted}, got {named}",
            flush=True,
        )
