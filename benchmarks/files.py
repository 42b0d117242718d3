"""Tensor files beside their peers. Prints the tables of docs/files-speed.md.

python benchmarks/files.py [commands] [scale] [library]

"commands" and "scale" fetch openai-community/gpt2, and "scale" needs 9 GB in the temporary folder.
"""

import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import safetensors.numpy
from processes import measure
from timing import best_seconds, describe_machine, format_seconds, markdown_table

import tensorkind as tk
from tensorkind.files.locate import locate

GPT2 = "hf://openai-community/gpt2/model.safetensors"
TORCH = "import torch; from safetensors.torch import load_file, save_file\n"
CAST = TORCH + "save_file({{k: v.to(torch.{}) for k, v in load_file('{}').items()}}, 'out.safetensors')"
CLOSE = TORCH + (
    "a, b = load_file('{}'), load_file('{}')\n"
    "for k in a: torch.testing.assert_close(b[k].to(a[k].dtype), a[k], rtol=0.13, atol=1e-3)"
)


def remove_outputs():
    for old in Path().glob("out.*"):
        old.unlink()


def best_runs(*commands, rounds=3):
    """Seconds for each whole process, and its peak of private memory in MB."""
    results = (measure([sys.executable, *command], repeats=rounds, prepare=remove_outputs) for command in commands)
    return [(result.seconds, result.megabytes) for result in results]


def ours(line):
    return ["-m", "tensorkind", *line.split()]


def commands():
    Path("gpt2.safetensors").symlink_to(locate(GPT2))
    tk.convert(GPT2, "copy.safetensors")
    tk.convert(GPT2, "bf16.safetensors", to="bfloat16")
    tk.save("tiny.safetensors", {f"t{at}": np.full(16, at / 7, np.float32) for at in range(10_000)})
    tk.convert("tiny.safetensors", "tiny16.safetensors", to="bfloat16")
    listing = "from safetensors import safe_open as o; f = o('gpt2.safetensors', 'np')\n"
    listing += "for k in f.keys(): print(k, f.get_slice(k).get_shape())"
    cases = {
        f"convert {label} to {dtype}": (
            f"convert {name}.safetensors out.safetensors --to {dtype}",
            CAST.format(dtype, f"{name}.safetensors"),
        )
        for label, name, dtype in [
            ("gpt2", "gpt2", "bfloat16"),
            ("gpt2", "gpt2", "float8_e4m3fn"),
            ("10,000 tiny tensors", "tiny", "bfloat16"),
        ]
    }
    for label, a, b in [
        ("gpt2 with a copy", "gpt2", "copy"),
        ("gpt2 with its bfloat16 form", "gpt2", "bf16"),
        ("10,000 tiny tensors with their bfloat16 form", "tiny", "tiny16"),
    ]:
        files = (f"{a}.safetensors", f"{b}.safetensors")
        cases[f"diff {label}"] = ("diff {} {}".format(*files), CLOSE.format(*files))
    cases["inspect gpt2"] = ("inspect gpt2.safetensors", listing)
    rows = []
    for label, (line, script) in cases.items():
        (seconds, memory), (peer_seconds, peer_memory) = best_runs(ours(line), ["-c", script])
        times = [f"{seconds:.2f} s, {memory:.0f} MB", f"{peer_seconds:.2f} s, {peer_memory:.0f} MB"]
        rows.append([label, *times, f"{peer_seconds / seconds:.1f}x"])
    return markdown_table(["Whole process", "tensorkind", "Script", "Speed-up"], rows)


def scale():
    weights = tk.load(GPT2, mmap=True)
    size = sum(array.size for array in weights.values())
    row = weights["wte.weight"].ravel()[:32768]
    rows = []
    for label, tensors in {
        "gpt2": weights,
        "gpt2 ten times over": {f"{copy}.{name}": array for copy in range(10) for name, array in weights.items()},
        "one tensor of that size": {"w": np.broadcast_to(row, (10 * size // row.size, row.size))},
    }.items():
        tk.save("in.safetensors", tensors)
        (convert,) = best_runs(ours("convert in.safetensors out.safetensors --to bfloat16"), rounds=2)
        Path("out.safetensors").replace("bf16.safetensors")
        (diff,) = best_runs(ours("diff in.safetensors bf16.safetensors"), rounds=2)
        gigabytes = f"{Path('in.safetensors').stat().st_size / 1e9:.2f} GB"
        rows.append([label, gigabytes, *(f"{seconds:.2f} s, {memory:.0f} MB" for seconds, memory in (convert, diff))])
        Path("in.safetensors").unlink()
        Path("bf16.safetensors").unlink()
    return markdown_table(["Input", "Size", "convert to bfloat16", "diff with the result"], rows)


def library():
    import onnx
    from onnx import numpy_helper

    def onnx_save(path, tensors):
        onnx.save_tensor(numpy_helper.from_array(tensors["w"]), path)

    def json_save(path, tensors):
        array = tensors["w"]
        Path(path).write_text(json.dumps({"type": "float32", "dims": array.shape, "data": array.ravel().tolist()}))

    peers = {
        "safetensors": (
            "safetensors",
            lambda path, tensors: safetensors.numpy.save_file(
                {k: np.ascontiguousarray(v) for k, v in tensors.items()}, path
            ),
            safetensors.numpy.load_file,
        ),
        "npz": ("NumPy", lambda path, tensors: np.savez(path, **tensors), lambda path: dict(np.load(path))),
        "npy": ("NumPy", lambda path, tensors: np.save(path, tensors["w"]), lambda path: {"w": np.load(path)}),
        "pb": ("onnx", onnx_save, lambda path: {"w": numpy_helper.to_array(onnx.load_tensor(path))}),
        "csv": (
            "NumPy",
            lambda path, tensors: np.savetxt(path, tensors["w"], "%.9g", ","),
            lambda path: {"w": np.loadtxt(path, np.float32, delimiter=",")},
        ),
        "json": (
            "json",
            json_save,
            lambda path: {"w": np.array(json.loads(Path(path).read_text())["w"]["data"], np.float32)},
        ),
    }
    large = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    cases = [
        ("1 kB", {"w": large[0, :256]}, ["safetensors", "npy"]),
        ("67 MB", {"w": large}, ["safetensors", "npy", "npz", "pb"]),
        ("67 MB transposed", {"w": large.T}, ["safetensors"]),
        ("10,000 tiny tensors", {f"t{at}": large[0, :16] for at in range(10_000)}, ["safetensors", "npz"]),
        ("200,000 strings", {"w": np.array([f"word {at}" for at in range(200_000)], object)}, ["pb"]),
        ("500,000 floats", {"w": large[:500, :1000].copy()}, ["csv", "json"]),
    ]

    def touch(arrays):
        """Reads a value from every page, so that a mapped file is charged for its page faults."""
        return [array.reshape(-1)[::1024].copy() for array in arrays.values()]

    rows = []
    for label, tensors, suffixes in cases:
        for suffix in suffixes:
            (peer, peer_save, peer_load), path = peers[suffix], Path(f"a.{suffix}")
            row = [f"{label}, .{suffix}", peer]
            for own, theirs in [
                (
                    lambda: (path.unlink(missing_ok=True), tk.save(path, tensors)),  # noqa: B023
                    lambda: (path.unlink(missing_ok=True), peer_save(path, tensors)),  # noqa: B023
                ),
                (lambda: touch(tk.load(path, mmap=True)), lambda: touch(peer_load(path))),  # noqa: B023
            ]:
                tk.save(path, tensors)
                best = best_seconds({"own": own, "theirs": theirs}, budget=0.3)
                row += [format_seconds(best["own"]), f"{best['theirs'] / best['own']:.2g}x"]
            rows.append(row)
    return markdown_table(["In one process", "Peer", "save", "Speed-up", "load", "Speed-up"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (commands, scale, library)}
    print(describe_machine())
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            print(f"\n{parts[name]()}", flush=True)
