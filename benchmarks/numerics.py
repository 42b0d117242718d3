"""Times casts, packing and quantisation beside the fastest peer: python benchmarks/numerics.py [--write-docs]

Needs the `bench` extra.
"""

import argparse
import re
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import compare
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
PAGE = Path(__file__).parent.parent / "docs" / "numerics-speed.md"
CHART = PAGE.parent / "images" / "numerics-speed.svg"
SMALL, LARGE = 16, 24
NUMKONG_NAMES = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float6_e2m3fn": "e2m3", "float6_e3m2fn": "e3m2"}
NUMKONG_NAMES |= {name: name for name in ("float16", "bfloat16", "float32", "float64", "int8")}
TORCHAO_CASTS = {
    "float4_e2m1fn": mx_kernels.f32_to_f4_unpacked,
    "float6_e2m3fn": mx_kernels.f32_to_f6_e2m3_unpacked,
    "float6_e3m2fn": mx_kernels.f32_to_f6_e3m2_unpacked,
}


@dataclass(frozen=True)
class Job:
    name: str
    ours: Call
    peers: dict[str, Call]
    goals: tuple[float, float] = (0, 1)  # for the small and the large size


@dataclass(frozen=True)
class Result:
    job: str
    seconds: float
    peer: str
    ratio: float
    goal: float

    def cells(self) -> list[str]:
        ratio = f"{self.ratio:.{0 if self.ratio >= 20 else 1 if self.ratio >= 2 else 2}f}x {self.peer}"
        goal = f"{self.goal:g}x" + " (missed)" * (self.ratio < self.goal) if self.goal else ""
        return [format_seconds(self.seconds), ratio, goal]


def normal(power: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1 << power // 2, 1 << power - power // 2), np.float32)


def as_torch(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))


def cast_job(x: np.ndarray, target: str, goals: tuple[float, float] = (0, 1), note: str = "") -> Job:
    source, native = x.dtype.name, tk.dtype(target).numpy
    peers = {"NumPy" if x.dtype.isbuiltin == native.isbuiltin == 1 else "ml_dtypes": partial(x.astype, native)}
    if hasattr(torch, source) and hasattr(torch, target):
        peers["torch"] = partial(as_torch(x).to, getattr(torch, target))
    if source in NUMKONG_NAMES and target in NUMKONG_NAMES:
        if x.dtype.isbuiltin == 1:
            peers["NumKong"] = partial(numkong.astype, x, NUMKONG_NAMES[target])
        else:
            theirs = numkong.astype(x.astype(np.float32), NUMKONG_NAMES[source])
            peers["NumKong"] = partial(theirs.astype, NUMKONG_NAMES[target])
    if source == "float32" and target in TORCHAO_CASTS:
        peers["torchao"] = partial(TORCHAO_CASTS[target], as_torch(x))
    return Job(f"{source} to {target}{note}", partial(tk.cast, x, target), peers, goals)


def to_nvfp4(tensor: torch.Tensor) -> object:
    return nvfp4_tensor.nvfp4_quantize(tensor, 16, nvfp4_tensor.per_tensor_amax_to_scale(tensor.abs().max()))


def goal_jobs(x: np.ndarray) -> Iterator[Job]:
    tensor = as_torch(x)
    for name, dtype in tk.dtypes.SCALARS.items():
        if dtype.is_float and dtype.bits in (6, 8):
            yield cast_job(x if dtype.min < 0 else np.abs(x), name, (2.5, 2.5))
    yield cast_job(x, "float4_e2m1fn", (20, 20))
    packed = {"torchao": lambda: mx_kernels.pack_uint4(mx_kernels.f32_to_f4_unpacked(tensor))}
    yield Job("float32 to packed float4", lambda: tk.pack(tk.cast(x, "float4_e2m1fn")), packed, (20, 20))
    for name in ("float8_e4m3fn", "float8_e5m2"):
        yield cast_job(tk.cast(x, name), "float32", (0.9, 3))
    for name in ("float16", "bfloat16"):
        yield cast_job(x, name, (0.9, 2))
        yield cast_job(tk.cast(x, name), "float32", (0.9, 2))
    per_tensor = {"torch": partial(torch.quantize_per_tensor, tensor, 0.05, 3, torch.qint8)}
    yield Job("int8 per tensor", partial(tk.quantize, x, "int8", scale=0.05, zero_point=3), per_tensor, (0.9, 0.9))
    for scheme, element, goal in (("mxfp4", torch.float4_e2m1fn_x2, 40), ("mxfp8_e4m3", torch.float8_e4m3fn, 10)):
        peers = {"torchao": partial(mx_tensor.to_mx, tensor, element, 32)}
        yield Job(scheme, partial(tk.quantize, x, scheme), peers, (goal, goal))
    yield Job("nvfp4", partial(tk.quantize, x, "nvfp4"), {"torchao": partial(to_nvfp4, tensor)}, (40, 40))


def other_jobs(x: np.ndarray) -> Iterator[Job]:
    tensor, (rows, columns) = as_torch(x), x.shape
    for source, target in (
        ("bfloat16", "float8_e4m3fn"),
        ("float16", "float8_e5m2"),
        ("float16", "bfloat16"),
        ("float64", "float32"),
        ("float64", "float16"),
        ("float64", "float8_e4m3fn"),
        ("float32", "float64"),
        ("float4_e2m1fn", "float32"),
        ("int64", "float32"),
        ("int64", "int32"),
        ("uint8", "float32"),
    ):
        yield cast_job(tk.cast(x * 20, source), target)
    for rounding in ("toward_zero", "stochastic"):
        ours = partial(tk.cast, x, "float8_e4m3fn", rounding=rounding, seed=0 if rounding == "stochastic" else None)
        yield Job(f"float32 to float8_e4m3fn, {rounding} (peers: nearest)", ours, cast_job(x, "float8_e4m3fn").peers)
    truncate = {"NumPy": partial(x.astype, np.int32), "torch": partial(tensor.to, torch.int32)}
    yield Job("float32 to int32, toward_zero", partial(tk.cast, x, "int32", rounding="toward_zero"), truncate)
    for note, view in (
        ("transposed", x.T),
        ("every other column", x[:, ::2]),
        ("half of each row", x[:, : columns // 2]),
    ):
        yield cast_job(view, "bfloat16", note=f", {note}")

    for axis in (0, 1):
        scales = np.linspace(0.02, 0.05, x.shape[axis], dtype=np.float32)
        theirs = (torch.from_numpy(scales).double(), torch.zeros(scales.size, dtype=torch.int64), axis, torch.qint8)
        peers = {"torch": partial(torch.quantize_per_channel, tensor, *theirs)}
        yield Job(f"int8 along axis {axis}", partial(tk.quantize, x, "int8", scale=scales, axis=axis), peers)
    dynamic = {"torch": partial(torch.quantize_per_tensor_dynamic, tensor, torch.quint8, False)}
    yield Job("uint8, range from the data", partial(tk.quantize, x, "uint8"), dynamic)
    per_tensor = {"torch": partial(torch.quantize_per_tensor, as_torch(x.T), 0.05, 0, torch.qint8)}
    yield Job("int8 per tensor, transposed", partial(tk.quantize, x.T, "int8", scale=0.05), per_tensor)

    def blocked() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        found = affine.choose_qparams_affine(tensor, affine.MappingType.SYMMETRIC, (1, 32), torch.int8, -8, 7)
        return affine.quantize_affine(tensor, (1, 32), *found, torch.int8, -8, 7), *found

    yield Job("int4 in blocks of 32, from the data", partial(tk.quantize, x, "int4", block=32), {"torchao": blocked})
    values, *found = blocked()
    peers = {"torchao": partial(affine.dequantize_affine, values, (1, 32), *found, torch.int8, -8, 7)}
    yield Job("dequantise int4 in blocks of 32", partial(tk.dequantize, tk.quantize(x, "int4", block=32)), peers)
    peers = {"torch": torch.quantize_per_tensor(tensor, 0.05, 3, torch.qint8).dequantize}
    yield Job("dequantise int8", partial(tk.dequantize, tk.quantize(x, "int8", scale=0.05, zero_point=3)), peers)
    scales, values = mx_tensor.to_mx(tensor, torch.float8_e4m3fn, 32)
    peers = {"torchao": partial(mx_tensor.to_dtype, values, scales, torch.float8_e4m3fn, 32, torch.float32)}
    yield Job("dequantise mxfp8_e4m3", partial(tk.dequantize, tk.quantize(x, "mxfp8_e4m3")), peers)
    data = tk.pack(tk.cast(x, "float4_e2m1fn"))
    peers = {"torchao": partial(mx_kernels.unpack_uint4, torch.from_numpy(data))}
    yield Job("unpack float4", partial(tk.unpack, data, "float4_e2m1fn", (rows, columns)), peers)
    peers = {"torch": lambda: (torch.aminmax(tensor), torch.std_mean(tensor))}
    yield Job("stats", partial(tk.stats, x), peers | {"NumKong": lambda: (numkong.minmax(x), numkong.moments(x))})


def onnx_call(x: np.ndarray, target: str, operator: str, *constants: np.ndarray, **attributes: int) -> Call:
    names = [f"constant{index}" for index in range(len(constants))]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *names], ["y"], **attributes)],
        operator,
        [helper.make_tensor_value_info("x", tk.dtype(x.dtype).code("onnx"), x.shape)],
        [helper.make_tensor_value_info("y", tk.dtype(target).code("onnx"), x.shape)],
        list(map(numpy_helper.from_array, constants, names)),
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return partial(session.run_with_ort_values, ["y"], {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x)})


def reuse_jobs(x: np.ndarray) -> Iterator[Job]:
    """ONNX Runtime keeps its buffers, so it meets the `out=` form."""
    for name in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"):
        ours = partial(tk.cast, x, name, rules="onnx", out=np.empty(x.shape, tk.dtype(name).numpy))
        peers = {"Cast": onnx_call(x, name, "Cast", to=tk.dtype(name).code("onnx"))}
        yield Job(f"float32 to {name}", ours, peers, (0, 0))
    ours = partial(tk.quantize, x, "int8", scale=0.05, zero_point=3, out=np.empty(x.shape, np.int8))
    peers = {"QuantizeLinear": onnx_call(x, "int8", "QuantizeLinear", np.array(0.05, np.float32), np.array(3, np.int8))}
    yield Job("int8 per tensor", ours, peers, (0, 0))
    out = np.empty_like(x)
    yield Job(
        "float32 to float32",
        partial(tk.cast, x, "float32", out=out),
        {"memory copy": partial(np.copyto, out, x)},
        (0, 0),
    )


def measure(jobs: Callable[[np.ndarray], Iterator[Job]], power: int, only: str) -> list[Result]:
    results = []
    for job in jobs(normal(power)):
        if re.search(only, job.name):
            best = best_seconds({"ours": job.ours, **job.peers})
            peer = min(job.peers, key=best.__getitem__)
            goal = {SMALL: job.goals[0], LARGE: job.goals[1]}.get(power, 0)
            results.append(Result(job.name, best["ours"], peer, best[peer] / best["ours"], goal))
    return results


def table(by_power: dict[int, list[Result]]) -> str:
    has_goals = any(result.goal for results in by_power.values() for result in results)
    shown = 3 if has_goals else 2
    header = [title for power in by_power for title in (f"2^{power} elements", "Against", "Goal")[:shown]]
    rows = [
        [results[0].job, *(cell for result in results for cell in result.cells()[:shown])]
        for results in zip(*by_power.values(), strict=True)
    ]
    return markdown_table(["Job", *header], rows)


def draw(by_power: dict[int, list[Result]]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "numerics", "font.size": 9})
    figure, panels = plt.subplots(1, len(by_power), figsize=(10, 6.5), sharex=True, sharey=True, layout="constrained")
    for panel, (power, results) in zip(panels, by_power.items(), strict=True):
        names, ratios = [result.job for result in results], [result.ratio for result in results]
        panel.barh(names, np.subtract(ratios, 1), left=1, color="#3b6fb6")
        for row, result in enumerate(results):
            panel.text(1.1 * max(1, result.ratio), row, result.cells()[1], verticalalignment="center")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(
            xscale="log", xlim=(0.5, 2000), title=f"2^{power} elements", xlabel="times as fast as the fastest peer"
        )
        panel.set_xticks([1, 10, 100], ["1", "10", "100"])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(CHART, metadata={"Date": None})


def setting() -> str:
    packages = ("numpy", "ml_dtypes", "numba", "torch", "torchao", "numkong", "onnxruntime")
    tiny = partial(tk.cast, np.ones(16, np.float32), "float8_e4m3fn")
    latency = format_seconds(min(timeit.repeat(tiny, number=1000, repeat=20)) / 1000)
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"Measured on {describe_machine()};\n{versions}.\n\nA cast of 16 elements takes {latency} (goal: 5 µs)."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write-docs", action="store_true", help=f"put the figures in docs/{PAGE.name}")
    parser.add_argument("--only", default="", metavar="PATTERN", help="time only the jobs that match")
    parser.add_argument("--powers", type=int, nargs="+", default=[SMALL, LARGE], help="sizes, as powers of two")
    options = parser.parse_args()
    if options.write_docs and (options.only or options.powers != [SMALL, LARGE]):
        parser.error("--write-docs needs every job at the default sizes")
    warnings.simplefilter("ignore")  # torch deprecates its quantised tensors

    began, foreign = time.perf_counter(), foreign_cpu_seconds()
    sections = {"setting": setting()}
    for name, jobs, powers in (
        ("goals", goal_jobs, options.powers),
        ("others", other_jobs, options.powers[-1:]),
        ("reuse", reuse_jobs, options.powers),
    ):
        by_power = {power: measure(jobs, power, options.only) for power in powers}
        sections[name] = table(by_power)
        if name == "goals" and options.write_docs:
            draw(by_power)
    if options.write_docs:
        sections["compare"] = compare.table()
    cores = max(0, foreign_cpu_seconds() - foreign) / (time.perf_counter() - began)
    sections["setting"] += (
        f"\nOther processes kept {cores:.2f} cores busy during this run; above 0.1, distrust the ratios."
    )
    if options.write_docs:
        text = PAGE.read_text(encoding="utf-8")
        for name, content in sections.items():
            text = re.sub(f"(?s)(<!-- {name} -->).*?(<!-- end -->)", rf"\1\n\n{content}\n\n\2", text)
        PAGE.write_text(text, encoding="utf-8")
    print(*sections.values(), sep="\n\n")


if __name__ == "__main__":
    main()
