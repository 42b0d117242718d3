"""Times tensor files beside their peers. Needs the `bench` extra.

    python benchmarks/files.py [commands] [library] [scale]

"commands" and "scale" fetch google/flan-t5-base. "scale" runs only when named, and needs 8 GB in the temporary folder.
"""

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

MODEL = "hf://google/flan-t5-base/model.safetensors"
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
    return [measure([sys.executable, *command], repeats=rounds, prepare=remove_outputs) for command in commands]


def ours(line):
    return ["-m", "tensorkind", *line.split()]


def commands():
    Path("t5.safetensors").symlink_to(locate(MODEL))
    tk.convert(MODEL, "bf16.safetensors", to="bfloat16")
    tk.save("tiny.safetensors", {f"t{at}": np.full(16, at / 7, np.float32) for at in range(10_000)})
    listing = "from safetensors import safe_open as o; f = o('t5.safetensors', 'np')\n"
    listing += "for k in f.keys(): print(k, f.get_slice(k).get_shape())"
    cases = {
        f"convert {label} to {dtype}": (
            f"convert {name}.safetensors out.safetensors --to {dtype}",
            CAST.format(dtype, f"{name}.safetensors"),
        )
        for label, name, dtype in [
            ("flan-t5-base", "t5", "bfloat16"),
            ("10,000 tiny tensors", "tiny", "bfloat16"),
        ]
    }
    files = ("t5.safetensors", "bf16.safetensors")
    cases["diff flan-t5-base with its bfloat16 form"] = ("diff {} {}".format(*files), CLOSE.format(*files))
    cases["inspect flan-t5-base"] = ("inspect t5.safetensors", listing)
    rows = []
    for label, (line, script) in cases.items():
        own, peer = best_runs(ours(line), ["-c", script])
        rows.append([label, str(own), str(peer), f"{peer.seconds / own.seconds:.1f}x"])
    return markdown_table(["Whole process", "tensorkind", "Script", "Speed-up"], rows)


def scale():
    weights = tk.load(MODEL, mmap=True)
    size = sum(array.size for array in weights.values())
    row = weights["shared.weight"].ravel()[:32768]
    rows = []
    for label, tensors in {
        "flan-t5-base": weights,
        "flan-t5-base five times over": {
            f"{copy}.{name}": array for copy in range(5) for name, array in weights.items()
        },
        "one tensor of that size": {"w": np.broadcast_to(row, (5 * size // row.size, row.size))},
    }.items():
        tk.save("in.safetensors", tensors)
        (convert,) = best_runs(ours("convert in.safetensors out.safetensors --to bfloat16"), rounds=2)
        Path("out.safetensors").replace("bf16.safetensors")
        (diff,) = best_runs(ours("diff in.safetensors bf16.safetensors"), rounds=2)
        gigabytes = f"{Path('in.safetensors').stat().st_size / 1e9:.2f} GB"
        rows.append([label, gigabytes, str(convert), str(diff)])
        Path("in.safetensors").unlink()
        Path("bf16.safetensors").unlink()
    return markdown_table(["Input", "Size", "convert to bfloat16", "diff with the result"], rows)


def library():
    import onnx
    from onnx import numpy_helper

    def onnx_save(path, tensors):
        onnx.save_tensor(numpy_helper.from_array(tensors["w"]), path)

    peers = {
        "safetensors": (
            "safetensors",
            lambda path, tensors: safetensors.numpy.save_file(
                {k: np.ascontiguousarray(v) for k, v in tensors.items()}, path
            ),
            safetensors.numpy.load_file,
        ),
        "npy": ("NumPy", lambda path, tensors: np.save(path, tensors["w"]), lambda path: {"w": np.load(path)}),
        "pb": ("onnx", onnx_save, lambda path: {"w": numpy_helper.to_array(onnx.load_tensor(path))}),
        "csv": (
            "NumPy",
            lambda path, tensors: np.savetxt(path, tensors["w"], "%.9g", ","),
            lambda path: {"w": np.loadtxt(path, np.float32, delimiter=",")},
        ),
    }
    large = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    cases = [
        ("67 MB", {"w": large}, ["safetensors", "npy", "pb"]),
        ("10,000 tiny tensors", {f"t{at}": large[0, :16] for at in range(10_000)}, ["safetensors"]),
        ("500,000 floats", {"w": large[:500, :1000].copy()}, ["csv"]),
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
                best = best_seconds({"own": own, "theirs": theirs}, budget=0.6, rounds=6)
                row += [format_seconds(best["own"]), f"{best['theirs'] / best['own']:.2f}x"]
            rows.append(row)
    return markdown_table(["In one process", "Peer", "save", "Speed-up", "load", "Speed-up"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (commands, scale, library)}
    print(describe_machine())
    for name in sys.argv[1:] or ["commands", "library"]:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            print(f"\n{parts[name]()}", flush=True)
