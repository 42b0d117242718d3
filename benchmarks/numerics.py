"""Times comparing, casting and quantising beside the fastest peer. Needs the `bench` extra."""

import argparse
import os
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

import numkong
import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper
from timing import best_seconds, describe_machine, foreign_cpu_seconds, format_seconds, markdown_table
from torchao.prototype.mx_formats import kernels as mx_kernels
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
from torchao.quantization import quant_primitives as affine

import tensorkind as tk

Call = Callable[[], object]
SHAPES = {"119,000": (310, 384), "21 million": (4096, 5120)}  # an activation, and a large weight
NUMKONG_NAMES = {"float8_e4m3fn": "e4m3"} | {name: name for name in ("float16", "bfloat16", "float32")}
# Each library reads these as it is imported.
AVX2_SETTINGS = {
    "NUMBA_CPU_NAME": "x86-64-v3",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt,+popcnt",
    "ATEN_CPU_CAPABILITY": "avx2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}
NUMKONG_AVX512 = ("skylake", "icelake", "genoa", "turin", "sapphire")


class Job(NamedTuple):
    name: str
    ours: Call
    peers: dict[str, Call]


def as_torch(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))


def cast_job(x: np.ndarray, target: str) -> Job:
    source, native = x.dtype.name, tk.dtype(target).numpy
    peers = {"NumPy" if x.dtype.isbuiltin == native.isbuiltin == 1 else "ml_dtypes": partial(x.astype, native)}
    if target == "float4_e2m1fn":
        peers["torchao"] = partial(mx_kernels.f32_to_f4_unpacked, as_torch(x))
    else:
        peers["torch"] = partial(as_torch(x).to, getattr(torch, target))
        if x.dtype.isbuiltin == 1:
            peers["NumKong"] = partial(numkong.astype, x, NUMKONG_NAMES[target])
        else:
            theirs = numkong.astype(x.astype(np.float32), NUMKONG_NAMES[source])
            peers["NumKong"] = partial(theirs.astype, NUMKONG_NAMES[target])
    return Job(f"{source} to {target}", partial(tk.cast, x, target), peers)


def quantize_linear(x: np.ndarray, scale: float, zero_point: int) -> Call:
    ends = [
        [helper.make_tensor_value_info(name, tk.dtype(kind).code("onnx"), x.shape)]
        for name, kind in (("x", "float32"), ("y", "int8"))
    ]
    constants = list(
        map(numpy_helper.from_array, (np.array(scale, np.float32), np.array(zero_point, np.int8)), "sz", strict=True)
    )
    graph = helper.make_graph([helper.make_node("QuantizeLinear", ["x", "s", "z"], ["y"])], "q", *ends, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = tk.get_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it takes a core from the next contender
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return partial(session.run_with_ort_values, ["y"], {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x)})


def jobs(shape: tuple[int, int], *, avx2: bool) -> Iterator[Job]:
    generator = np.random.default_rng(0)
    x = generator.standard_normal(shape, np.float32)
    tensor = as_torch(x)

    noisy = x + x * (2e-7 * generator.standard_normal(shape, np.float32))  # as two runtimes' outputs differ
    yield Job("`compare`, float32", partial(tk.compare, noisy, x), {"np.allclose": partial(np.allclose, noisy, x)})
    peers = {
        "torch": lambda: (torch.aminmax(tensor), torch.std_mean(tensor)),
        "NumKong": lambda: (numkong.minmax(x), numkong.moments(x)),
    }
    yield Job("`stats`, float32", partial(tk.stats, x), peers)

    for name in ("float16", "bfloat16", "float8_e4m3fn", "float4_e2m1fn"):
        yield cast_job(x, name)
    for name in ("bfloat16", "float8_e4m3fn"):
        yield cast_job(tk.cast(x, name), "float32")

    ours = partial(tk.quantize, x, "int8", scale=0.05, zero_point=3)
    theirs = partial(torch.quantize_per_tensor, tensor, 0.05, 3, torch.qint8)
    peers = {} if avx2 else {"ONNX Runtime": quantize_linear(x, 0.05, 3)}  # which cannot be held to AVX2
    yield Job("quantise to int8", ours, {"torch": theirs, **peers})
    yield Job("dequantise int8", partial(tk.dequantize, ours()), {"torch": theirs().dequantize})

    def blocked() -> torch.Tensor:
        found = affine.choose_qparams_affine(tensor, affine.MappingType.SYMMETRIC, (1, 32), torch.int8, -8, 7)
        return affine.quantize_affine(tensor, (1, 32), *found, torch.int8, -8, 7)

    def nvfp4() -> object:
        return nvfp4_tensor.nvfp4_quantize(tensor, 16, nvfp4_tensor.per_tensor_amax_to_scale(tensor.abs().max()))

    yield Job("quantise to int4, blocks of 32", partial(tk.quantize, x, "int4", block=32), {"torchao": blocked})
    mxfp4 = partial(mx_tensor.to_mx, tensor, torch.float4_e2m1fn_x2, 32)
    for scheme, peer in (("mxfp4", mxfp4), ("nvfp4", nvfp4)):
        yield Job(f"quantise to {scheme}", partial(tk.quantize, x, scheme), {"torchao": peer})


def measure(job: Job) -> list[str]:
    best = best_seconds({"ours": job.ours, **job.peers}, budget=0.3, rounds=6)
    peer = min(job.peers, key=best.__getitem__)
    ratio = best[peer] / best["ours"]
    return [format_seconds(best["ours"]), f"{ratio:.{0 if ratio >= 10 else 1}f}x {peer}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--avx2", action="store_true", help="hold tensorkind and its peers to AVX2")
    parser.add_argument("--threads", type=int, default=tk.get_threads(), help="for tensorkind and its peers")
    parser.add_argument("--only", default="", metavar="PATTERN", help="time only the jobs that match")
    options = parser.parse_args()
    if options.avx2:
        if not AVX2_SETTINGS.items() <= os.environ.items():
            sys.exit(subprocess.call([sys.executable, *sys.argv], env=os.environ | AVX2_SETTINGS))
        for capability in NUMKONG_AVX512:
            numkong.disable_capability(capability)
    warnings.simplefilter("ignore")  # torch deprecates its quantised tensors
    tk.set_threads(options.threads)
    torch.set_num_threads(options.threads)

    began, foreign = time.perf_counter(), foreign_cpu_seconds()
    rows: dict[str, list[str]] = {}
    for shape in SHAPES.values():
        for job in jobs(shape, avx2=options.avx2):
            if re.search(options.only, job.name):
                rows.setdefault(job.name, [job.name]).extend(measure(job))
    cores = max(0, foreign_cpu_seconds() - foreign) / (time.perf_counter() - began)

    packages = ("numpy", "ml_dtypes", "numba", "torch", "torchao", "numkong", "onnxruntime")
    print(f"{describe_machine()}; threads: {options.threads}{'; held to AVX2' * options.avx2}.")
    print(", ".join(f"{package} {version(package)}" for package in packages), end=".\n\n")
    header = [title for size in SHAPES for title in (f"{size} elements", "Against the fastest peer")]
    print(markdown_table(["Job", *header], list(rows.values())))
    if cores > 0.1:
        print(f"\nOther processes kept {cores:.1f} cores busy, so distrust these ratios.")


if __name__ == "__main__":
    main()
