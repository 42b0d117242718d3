"""Times every public function and subcommand on tiny, usual and ten-times-usual inputs, to find slow corners.

    python benchmarks/corners.py [functions] [commands]

Growth is the time at ten times the usual size over the time at the usual size; about 10 or less is linear. "Cold" is
the first call on the tiny input with no compiled kernels cached. Peers are timed at the usual size.
"""

import gc
import inspect
import os
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import safetensors.numpy
from onnx import helper, numpy_helper
from processes import TENSORKIND, seconds_for
from timing import best_seconds, describe_machine, format_seconds, markdown_table

ELEMENTS, STRINGS, TENSORS, OPERATORS = (
    (16, 1 << 21, 10 << 21),
    (16, 20_000, 200_000),
    (2, 1000, 10_000),
    (4, 500, 5000),
)
SAMPLES = (1, 1000, 10_000)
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


def function_cases(tk, stack):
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
        return [np.array(values) for values in tk.load(name).values()]

    def opened(operators):
        path = chain(operators)
        return stack.enter_context(tk.open(path)), onnxruntime.InferenceSession(path), {"x0": floats((8, 32))}

    e4m3, lanes = ml_dtypes.float8_e4m3fn, lambda count: pixels(count).reshape(-1, 4)
    yield "dtype", (1, 1, 1), on(lambda _: "bf16", tk.dtype, lambda _: np.dtype("bfloat16"))
    yield "as_array, list", STRINGS, on(lambda n: floats(n).tolist(), tk.as_array, np.asarray)
    yield "cast to float8", ELEMENTS, on(floats, lambda x: tk.cast(x, e4m3), lambda x: x.astype(e4m3))
    yield "cast, strided", ELEMENTS, on(strided, lambda x: tk.cast(x, "bf16"), lambda x: x.astype(ml_dtypes.bfloat16))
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
    yield "format_value", (4, 4, 4), on(lambda n: tk.as_vectors(lanes(n))[0], tk.format_value, str)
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


def row(name, cold, seconds, peer=None):
    growth = f"{seconds[2] / seconds[1]:.1f}x"
    return [name, *map(format_seconds, (cold, *seconds)), growth, *([] if peer is None else [peer])]


def functions():
    import tensorkind as tk

    rows = []
    with ExitStack() as stack:
        for name, sizes, make in function_cases(tk, stack):
            ours, _ = make(sizes[0])
            start = time.perf_counter()
            ours()
            cold, seconds, ratio = time.perf_counter() - start, [], ""
            for place, size in enumerate(sizes):
                ours, peer = make(size)
                gc.freeze()  # or one pass of the collector over this process's own objects lands in some call's time
                best = best_seconds({"ours": ours} | ({"peer": peer} if peer and place == 1 else {}), rounds=2)
                seconds.append(best["ours"])
                ratio = f"{best['peer'] / best['ours']:.2g}x" if "peer" in best else ratio
            rows.append(row(name, cold, seconds, ratio))
    public = {name for name in tk.__all__ if inspect.isfunction(getattr(tk, name))}
    assert public - NOT_TIMED <= {name.split()[0].strip(",") for name, *_ in rows}, "a public function is not timed"
    print(markdown_table(["Function", "Cold", "Tiny", "Usual", "Ten times", "Growth", "Speed against peer"], rows))


def commands():
    def stored(tensors):
        safetensors.numpy.save_file(tensors, "in.safetensors")
        return "in.safetensors"

    cases = {
        "types": ((0, 0, 0), lambda _: ["types"]),
        "runtimes": ((0, 0, 0), lambda _: ["runtimes"]),
        "check, operators": (OPERATORS, lambda n: ["check", chain(n)]),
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
    rows = []
    for name, (sizes, arguments) in cases.items():
        with tempfile.TemporaryDirectory() as empty:
            cold = seconds_for([*TENSORKIND, *arguments(sizes[0])], env=os.environ | {"NUMBA_CACHE_DIR": empty})
        seconds = [
            min(seconds_for(command) for _ in range(2)) for command in ([*TENSORKIND, *arguments(n)] for n in sizes)
        ]
        rows.append(row(name, cold, seconds))
    print(markdown_table(["Command", "Cold", "Tiny", "Usual", "Ten times", "Growth"], rows))


if __name__ == "__main__":
    print(describe_machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["NUMBA_CACHE_DIR"] = str(Path(folder) / "kernels")
        for part in sys.argv[1:] or ["functions", "commands"]:
            {"functions": functions, "commands": commands}[part]()
            print()
