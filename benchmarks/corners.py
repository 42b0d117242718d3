"""Times the public functions and the commands at a usual size and at ten times that, to find slow corners.

Prints the cases that trail their peer or grow faster than their input; --all prints every case.
"""

import argparse
import gc
import inspect
import tempfile
from contextlib import ExitStack, chdir
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import safetensors.numpy
from onnx import helper, numpy_helper
from processes import TENSORKIND, seconds_for
from timing import best_seconds, describe_machine, format_seconds, markdown_table

import tensorkind as tk

ELEMENTS, STRINGS, TENSORS = (1 << 21, 10 << 21), (20_000, 200_000), (1000, 10_000)
OPERATORS, SAMPLES = (100, 1000), (100, 1000)
LINEAR_GROWTH = 50  # for ten times the input: leaving the cache costs up to five times as much for each element
# Settings and registrations, which do no work that could grow.
NOT_TIMED = {"custom_operator", "get_threads", "set_threads"}


def floats(count):
    return np.random.default_rng(0).standard_normal(count, np.float32)


def tiny_tensors(count):
    return {f"t{number}": floats(16) + number for number in range(count)}


def chain(operators, *, faulty=False):
    """A residual network of so many operators, all of whose tensors have one shape."""
    path, random = Path(f"chain{operators}{'_faulty' * faulty}.onnx"), np.random.default_rng(0)
    nodes, weights = [], []
    for block in range(operators // 4):
        kernel = random.standard_normal((32, 32), np.float32) / 20
        weights.append(numpy_helper.from_array(kernel.T if faulty and block == operators // 8 else kernel, f"w{block}"))
        nodes += [
            helper.make_node("MatMul", [f"x{block}", f"w{block}"], [f"m{block}"]),
            helper.make_node("Sin", [f"m{block}"], [f"s{block}"]),
            helper.make_node("Add", [f"x{block}", f"s{block}"], [f"a{block}"]),
            helper.make_node("LpNormalization", [f"a{block}"], [f"x{block + 1}"]),
        ]
    ends = [[helper.make_tensor_value_info(f"x{block}", 1, [8, 32])] for block in (0, operators // 4)]
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return str(path)


def function_cases(stack):
    """Name, sizes, and a function from a size to our call and the peer's. A name starts with the function's."""

    def on(make, ours, peer=None):
        def calls(size):
            data = make(size)
            return partial(ours, data), peer and partial(peer, data)

        return calls

    def saved(tensors, name):
        tk.save(name, tensors)
        return name

    def pair(count):
        return floats(count), floats(count) * np.float32(1 + 1e-7)

    def strided(count):
        return floats(2 * count).reshape(-1, 8)[:, ::2].T

    def pixels(count):
        return (floats(count) * 40).astype(np.int8).view(np.uint8)

    def words(count):
        return np.array([f"word {number}" for number in range(count)], object)

    def one_file(count):
        return saved({"x": floats(count)}, "one.safetensors")

    def many_file(count):
        return saved(tiny_tensors(count), "many.safetensors")

    def read(name):
        return dict(tk.load(name))

    def opened(operators):
        path = chain(operators)
        return stack.enter_context(tk.open(path)), onnxruntime.InferenceSession(path), {"x0": floats((8, 32))}

    e4m3, lanes = ml_dtypes.float8_e4m3fn, lambda count: pixels(count).reshape(-1, 4)
    yield "dtype", (1, 1), on(lambda _: "bf16", tk.dtype, lambda _: np.dtype("bfloat16"))
    yield "as_array, list", STRINGS, on(lambda n: floats(n).tolist(), tk.as_array, np.asarray)
    yield "cast to float8", ELEMENTS, on(floats, lambda x: tk.cast(x, e4m3), lambda x: x.astype(e4m3))
    yield "cast, strided", ELEMENTS, on(strided, lambda x: tk.cast(x, "bf16"), lambda x: x.astype(ml_dtypes.bfloat16))
    yield (
        "cast, big-endian",
        ELEMENTS,
        on(lambda n: floats(n).astype(">f4"), lambda x: tk.cast(x, "float32"), lambda x: x.astype(np.float32)),
    )
    yield "pack int4", ELEMENTS, on(lambda n: tk.cast(floats(n), "int4"), tk.pack, numpy_helper.from_array)
    yield "unpack int4", ELEMENTS, on(pixels, lambda x: tk.unpack(x, "int4", (2 * x.size,)))
    yield (
        "quantize int8",
        ELEMENTS,
        on(
            floats,
            lambda x: tk.quantize(x, "int8", scale=0.02),
            lambda x: np.rint(x / 0.02).clip(-128, 127).astype("i1"),
        ),
    )
    yield "quantize mxfp4, strided", ELEMENTS, on(strided, lambda x: tk.quantize(x, "mxfp4"))
    yield (
        "dequantize",
        ELEMENTS,
        on(lambda n: tk.quantize(floats(n), "int8"), tk.dequantize, lambda q: q.values * np.float32(0.02)),
    )
    yield "multiplier_and_shift", STRINGS, on(lambda n: np.abs(floats(n)) + 0.01, tk.multiplier_and_shift)
    yield "rescale", ELEMENTS, on(lambda n: pixels(n).astype(np.int32), lambda x: tk.rescale(x, 1 << 30, 33, "int8"))
    yield "normalize", ELEMENTS, on(pixels, tk.normalize, lambda x: x / np.float32(255))
    yield (
        "denormalize",
        ELEMENTS,
        on(lambda n: floats(n) % 1, lambda x: tk.denormalize(x, "uint8"), lambda x: np.rint(x * 255).astype("u1")),
    )
    yield "as_vectors", ELEMENTS, on(lanes, tk.as_vectors)
    yield "as_lanes", ELEMENTS, on(lambda n: tk.as_vectors(lanes(n)), tk.as_lanes)
    yield "format_value", (4, 4), on(lambda n: tk.as_vectors(lanes(n))[0], tk.format_value, str)
    yield (
        "random",
        ELEMENTS,
        on(
            int,
            lambda n: tk.random("float16", (n,), seed=0),
            lambda n: np.random.default_rng(0).uniform(-1e3, 1e3, n).astype("f2"),
        ),
    )
    yield "stats", ELEMENTS, on(floats, tk.stats, lambda x: (x.min(), x.max(), x.mean(), x.std(), np.isnan(x).sum()))
    yield "compare", ELEMENTS, on(pair, lambda p: tk.compare(*p), lambda p: np.allclose(*p))
    for label, change in (
        ("both transposed", lambda x: x.reshape(1024, -1).T),
        ("masked with -inf", lambda x: np.where(x > 0.5, -np.inf, x)),
    ):
        yield (
            f"compare, {label}",
            ELEMENTS,
            on(lambda n, change=change: [*map(change, pair(n))], lambda p: tk.compare(*p), lambda p: np.allclose(*p)),
        )
    yield "compare, strided", ELEMENTS, on(strided, lambda x: tk.compare(x, x), lambda x: np.allclose(x, x))
    yield (
        "compare, strings",
        STRINGS,
        on(lambda n: (words(n), words(n)), lambda p: tk.compare(*p), lambda p: np.array_equal(*p)),
    )
    yield (
        "assert_close",
        ELEMENTS,
        on(pair, lambda p: tk.assert_close(*p), lambda p: np.testing.assert_allclose(*p, 1e-5)),
    )
    for label, sizes, make, file in (
        ("one tensor", ELEMENTS, lambda n: {"x": floats(n)}, one_file),
        ("tiny tensors", TENSORS, tiny_tensors, many_file),
    ):
        yield (
            f"save, {label}",
            sizes,
            on(make, partial(tk.save, "a.safetensors"), lambda t: safetensors.numpy.save_file(t, "b.safetensors")),
        )
        yield f"load, {label}", sizes, on(file, read, safetensors.numpy.load_file)
        yield f"convert, {label}", sizes, on(file, lambda name: tk.convert(name, "out.npz", to="bfloat16"))
        yield f"diff, {label}", sizes, on(file, lambda name: tk.diff(name, name))
    yield "save, strings", STRINGS, on(words, partial(tk.save, "a.json"))
    yield "open", OPERATORS, on(chain, lambda path: tk.open(path).close(), onnxruntime.InferenceSession)
    yield "open(...).run", OPERATORS, on(opened, lambda m: m[0].run(m[2]), lambda m: m[1].run(None, m[2]))
    yield "check, a fault", OPERATORS, on(lambda n: (chain(n), chain(n, faulty=True)), lambda p: tk.check(*p))
    yield "assert_models_agree", OPERATORS, on(chain, tk.assert_models_agree)


class Timing(NamedTuple):
    name: str
    size: int
    usual: float
    tenfold: float
    against_peer: float | None = None  # at the usual size

    @property
    def is_slow(self):
        return self.tenfold > LINEAR_GROWTH * self.usual or (self.against_peer or 1) < 1

    def cells(self):
        ratio = f"{self.against_peer:.2g}x" if self.against_peer else ""
        return [self.name, f"{self.size:,}", format_seconds(self.usual), ratio, f"{self.tenfold / self.usual:.1f}x"]


def functions():
    def best(ours, peer=None):
        gc.freeze()  # or one pass of the collector over this process's own objects lands in some call's time
        return best_seconds({"ours": ours} | ({"peer": peer} if peer else {}), rounds=2)

    with ExitStack() as stack:
        for name, sizes, make in function_cases(stack):
            usual, tenfold = best(*make(sizes[0])), best(make(sizes[1])[0])
            ratio = usual["peer"] / usual["ours"] if "peer" in usual else None
            yield Timing(name, sizes[0], usual["ours"], tenfold["ours"], ratio)


def commands():
    def stored(tensors):
        safetensors.numpy.save_file(tensors, "in.safetensors")
        return "in.safetensors"

    cases = {
        "check --html, operators": (OPERATORS, lambda n: ["check", chain(n), "--html", "report.html"]),
        "check, samples": (SAMPLES, lambda n: ["check", chain(8), "--samples", str(n)]),
        "run --layers, operators": (OPERATORS, lambda n: ["run", chain(n), "--layers", "-o", "run.safetensors"]),
        "run, samples": (SAMPLES, lambda n: ["run", chain(8), "--samples", str(n), "-o", "run.safetensors"]),
        "inspect, operators": (OPERATORS, lambda n: ["inspect", chain(n)]),
    }
    for label, sizes, make in (
        ("one tensor", ELEMENTS, lambda n: {"x": floats(n)}),
        ("tiny tensors", TENSORS, tiny_tensors),
    ):
        cases[f"inspect, {label}"] = sizes, lambda n, make=make: ["inspect", stored(make(n))]
        cases[f"convert, {label}"] = (
            sizes,
            lambda n, make=make: ["convert", stored(make(n)), "out.safetensors", "--to", "bf16"],
        )
        cases[f"diff, {label}"] = sizes, lambda n, make=make: ["diff", stored(make(n)), "in.safetensors"]
    for name, (sizes, arguments) in cases.items():
        seconds_for([*TENSORKIND, *arguments(sizes[0])])  # compiles its kernels
        yield Timing(f"tensorkind {name}", sizes[0], *(seconds_for([*TENSORKIND, *arguments(n)]) for n in sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="print every case")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        timings = [*functions(), *commands()]
    shown = [timing.cells() for timing in timings if options.all or timing.is_slow]
    print(f"{describe_machine()}. {sum(timing.is_slow for timing in timings)} of {len(timings)} cases are slow.\n")
    print(markdown_table(["Case", "Size", "Time", "Against its peer", "Growth at ten times the size"], shown))
    public = {name for name in tk.__all__ if inspect.isfunction(getattr(tk, name))}
    if missing := public - NOT_TIMED - {timing.name.split()[0].strip(",") for timing in timings}:
        print(f"\nNot timed: {', '.join(sorted(missing))}.")


if __name__ == "__main__":
    main()
