"""`repair` on a transformer, and beside NNCF's accuracy-aware quantisation.

    python benchmarks/repair.py PAIRS [minilm_2_layers] [resnet8] [resnet18]

PAIRS comes from builders/repair_pairs.py. Every figure is measured here, in plain ONNX Runtime, on samples that
neither tool has seen.
"""

import json
import logging
import math
import os
import sys
import time
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization
from timing import describe_machine, markdown_table

import tensorkind as tk

GAINS_DB = (3, 6, 9)  # what NNCF is asked to win back
CEILING_DB = 60  # it needs a finite score for the float model


def feeds_in(path):
    data = dict(np.load(path))
    return [dict(zip(data, (value[None] for value in row), strict=True)) for row in zip(*data.values(), strict=True)]


def outputs_of(model, feeds):
    session = ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    return np.stack([session.run(None, feed)[0] for feed in feeds]).astype(np.float64)


def snr_db(actual, expected):
    return min(10 * math.log10(np.sum(expected**2) / (np.sum((actual - expected) ** 2) or 1e-30)), CEILING_DB)


def float_share(path, feed):
    """Of the multiplications by weights, those that ONNX Runtime does in float once it has fused what it can."""
    with TemporaryDirectory() as scratch:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath, options.profile_file_prefix = f"{scratch}/fused.onnx", f"{scratch}/profile"
        options.enable_profiling = True
        session = ort.InferenceSession(path, options)
        session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_text())
        graph = onnx.load(options.optimized_model_filepath).graph
    written = {event["name"].removesuffix("_kernel_time"): event["args"].get("output_type_shape") for event in events}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    writers = {name: node for node in graph.node for name in node.output}
    work = {True: 0, False: 0}
    for node in (node for node in graph.node if node.op_type.endswith(("Conv", "Gemm", "MatMul"))):
        is_float = not node.op_type.startswith("Q")
        name = node.input[1 if is_float else 3]
        while name in writers and writers[name].op_type.endswith("Linear"):
            name = writers[name].input[0]
        if name in stored:
            (shape,) = written[node.name][0].values()
            channels = shape[1 if node.op_type.endswith("Conv") else -1]
            work[is_float] += math.prod(shape) * math.prod(stored[name].dims) // channels
    return work[True] / sum(work.values())


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def describe(name, path, folder, seconds=None):
    test = feeds_in(folder / "test.npz")
    db = snr_db(outputs_of(path, test), outputs_of(folder / "float.onnx", test))
    took = "" if seconds is None else f"{seconds:.1f} s"
    return [
        folder.name,
        name,
        f"{db:.1f} dB",
        f"{path.stat().st_size / 1e6:.3g} MB",
        f"{float_share(path, test[0]):.0%}",
        took,
    ]


def transformer(folder, scratch):
    def quantized(name, **options):
        reader = Reader(feeds_in(folder / "calibration.npz"))
        quantization.quantize_static(folder / "float.onnx", scratch / name, reader, **options)
        return scratch / name

    yield describe("ONNX Runtime's static int8", candidate := quantized("int8.onnx"), folder)
    start = time.perf_counter()
    plan = tk.repair(folder / "float.onnx", candidate, inputs=folder / "inputs.npz", min_snr=13)
    seconds = time.perf_counter() - start
    plan.save(scratch / "mixed.onnx")
    yield describe(f"`repair --min-snr 13`: {len(plan.keep_float)} operators", scratch / "mixed.onnx", folder, seconds)
    yield describe("quantised again without them", quantized("again.onnx", nodes_to_exclude=plan.keep_float), folder)


def beside_nncf(folder, scratch, calibrated_on):
    import nncf

    nncf.set_log_level(logging.ERROR)
    nncf.disable_logging()
    model = onnx.version_converter.convert_version(onnx.load(folder / "float.onnx"), 18)
    for place, node in enumerate(model.graph.node):
        node.name = node.name or f"node_{place}"
    onnx.save(model, reference := scratch / "float.onnx")
    calibration, feeds = nncf.Dataset(feeds_in(folder / f"{calibrated_on}.npz")), feeds_in(folder / "inputs.npz")
    expected = outputs_of(model, feeds)

    def score(model, items):
        """NNCF passes some of the samples, and ranks them by the second result."""
        places = list(items)
        actual = outputs_of(model, [feeds[place] for place in places])
        return snr_db(actual, expected[places]), list(map(snr_db, actual, expected[places], strict=True))

    start = time.perf_counter()
    onnx.save(nncf.quantize(model, calibration), candidate := scratch / "int8.onnx")
    quantizing = time.perf_counter() - start
    yield describe(f"NNCF's int8, from {calibrated_on}.npz", candidate, folder, quantizing)

    at_first = score(onnx.load(candidate), range(len(feeds)))[0]
    for gain in GAINS_DB:
        drop = CEILING_DB - at_first - gain
        start = time.perf_counter()
        controlled = nncf.quantize_with_accuracy_control(
            model, calibration, nncf.Dataset(list(range(len(feeds))), feeds.__getitem__), score, max_drop=drop
        )
        seconds = time.perf_counter() - start
        onnx.save(controlled, scratch / "nncf.onnx")
        yield describe(f"NNCF's accuracy control, for {gain} dB more", scratch / "nncf.onnx", folder, seconds)

        reached = score(controlled, range(len(feeds)))[0]
        start = time.perf_counter()
        plan = tk.repair(reference, candidate, inputs=folder / "inputs.npz", min_snr=reached)
        seconds = time.perf_counter() - start
        plan.save(scratch / "mixed.onnx")
        yield describe("NNCF's int8, then `repair` to the same", scratch / "mixed.onnx", folder, seconds)


if __name__ == "__main__":
    rows = []
    for name in sys.argv[2:] or ("minilm_2_layers", "resnet8", "resnet18"):
        with TemporaryDirectory() as scratch:
            places = Path(sys.argv[1], name), Path(scratch)
            jobs = (beside_nncf(*places, data) for data in ("calibration", "inputs"))
            for row in transformer(*places) if "minilm" in name else chain.from_iterable(jobs):
                rows.append(row)
                print(*row, sep=" | ", file=sys.stderr)
    print(describe_machine(), end="\n\n")
    print(markdown_table(["Network", "Model", "SNR", "File", "Arithmetic in float", "Time"], rows))
