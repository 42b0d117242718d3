import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensorkind as tk
from tensorkind.reports.files.contents import listing, listing_document
from tensorkind.reports.text import render, to_json

X = np.random.default_rng(0).normal(size=(40, 64)).astype(np.float32)


def compared(a, b, **options):
    tk.save("a.safetensors", a)
    tk.save("b.npz", b)
    return tk.diff("a.safetensors", "b.npz", **options)


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        (X, X, "identical"),
        (X * np.nan, X * np.nan, "identical"),
        (X, X.astype(ml_dtypes.bfloat16), "agree"),
        (X, X.astype(np.float64), "agree"),
        (X, X * 1.001, "differ"),
        (X * 1e-9, X * 2e-9, "differ"),
        (np.array(2**53), np.array(2**53 + 1), "differ"),
        (np.zeros(1), np.array([np.nan]), "differ"),
        (np.zeros(1), np.array(["0"]), "differ"),
        (np.zeros(0), np.zeros((0, 2)), "differ"),
        (np.array([2], ml_dtypes.float4_e2m1fn), np.array([3], ml_dtypes.float4_e2m1fn), "differ"),
        (X, tk.quantize(X, "int8", axis=0), "agree"),
        (tk.quantize(X, "int4", block=16), X, "agree"),
        (tk.quantize(X, "int8"), tk.quantize(X, "uint8"), "agree"),
        (X, tk.quantize(X * 1.05, "int8"), "differ"),
        (X, tk.quantize(X, "int8", scale=0.01), "differ"),
        (X, tk.quantize(-X, "mxfp4"), "differ"),
        (X, tk.quantize(X * 0, "mxfp4"), "differ"),
        (X, tk.quantize(X * 0, "nvfp4"), "differ"),
        (X / 100, tk.quantize(X * 0, "int8"), "differ"),
        (tk.quantize(X, "mxfp4"), tk.quantize(X, "mxfp4"), "identical"),
        (tk.quantize(X, "mxfp4"), tk.quantize(X * 2, "mxfp4"), "differ"),
    ],
)
def test_verdicts(a, b, verdict):
    assert compared(a, b).verdict == verdict


def test_one_value_in_a_large_tensor_is_found():
    a = np.ones((1500, 1001), np.float32)
    b = a.copy()
    b[1400, 7] = 3
    found = compared(a, b).tensors[0]
    assert (found.mismatches, found.first_mismatch, found.max_abs_error) == (1, (1400, 7), 2)
    assert found.snr_db == pytest.approx(10 * np.log10(a.size / 4))
    assert compared(a, b, atol=2).ok


def test_causes():
    codes = np.rint(X * 4) / 4
    nibbles = tk.cast(X * 3, "int4")
    pairs = {
        "permuted-axes": (X, X.T),
        "reshaped": (X, X.ravel()),
        "swapped-bytes": (X, X.byteswap()),
        "swapped-nibbles": (nibbles, nibbles.reshape(-1, 2)[:, ::-1].reshape(X.shape)),
        "ties": (tk.cast(codes, "int8"), tk.cast(codes, "int8", rounding="nearest_away")),
        "clipping": (X * 400, tk.cast(X * 400, "float8_e4m3fn")),
    }
    result = compared(*({kind: pair[side] for kind, pair in pairs.items()} for side in (0, 1)))
    assert [(tensor.verdict, tensor.causes[0].kind) for tensor in result.tensors] == [
        ("differ", kind) for kind in pairs
    ]


def test_a_dump_takes_its_type_and_shape_from_the_other_side():
    tk.save("a.pb", {"x": X})
    X.tofile("a.bin")
    np.savetxt("a.txt", X.ravel())
    assert {tk.diff("a.pb", "a.bin").verdict, tk.diff("a.txt", "a.pb").verdict} == {"identical"}
    assert tk.diff("a.txt", "a.bin", dtype="float32", shape=(-1,)).verdict == "identical"
    quantized = tk.quantize(X, "int8")
    tk.save("q.npy", quantized)
    quantized.values.tofile("q.bin")
    assert tk.diff("q.npy", "q.bin").verdict == "identical"
    Path("near.csv").write_text("1.4,2")
    tk.save("whole.npy", np.array([1, 2], np.int8))
    assert tk.diff("whole.npy", "near.csv").verdict == "differ"


def test_exit_status_and_reports(cli):
    compared({"w": X, "gone\x1b[2J": X}, {"w": X.T, "new": X})
    done = cli("diff", "a.safetensors", "b.npz")
    assert done.returncode == 1
    assert "transposed" in done.stdout and "gone\\x1b[2J" in done.stdout and "Only in b.npz: new" in done.stdout
    report = json.loads(cli("diff", "a.safetensors", "b.npz", "--json").stdout)
    assert (report["verdict"], report["compared"], report["only_in_b"]) == ("differ", 1, ["new"])
    assert cli("diff", "b.npz", "b.npz").returncode == 0
    nothing = cli("diff", "a.safetensors", "b.npz", "--exclude", "w")
    assert (nothing.returncode, nothing.stdout) == (2, "")
    assert "Nothing to compare" in nothing.stderr


def test_listing(any_values):
    odd = {name: any_values(name, (9,)) for name in ("string", "complex32", "float64", "uint64", "bool", "int8x3")}
    tensors = {"[red]w\x1b": X, "q": tk.quantize(X, "int8"), "none": X[:0], "nan": np.full(3, np.nan), **odd}
    tk.save("a.npz", tensors)
    text = render(*listing(tk.load("a.npz")))
    assert "[red]w\\x1b" in text and "3 NaN" in text and "█" in text
    entry = json.loads(to_json(listing_document(tk.load("a.npz"))))["tensors"][0]
    assert (entry["stats"]["max"], entry["stats"]["mean"]) == (X.max(), pytest.approx(X.mean(), abs=1e-6))
    assert entry["histogram"] == np.histogram(X, 12)[0].tolist()


def test_a_long_listing_reads_values_only_on_request():
    tk.save("a.safetensors", {f"t{at}": X[0] for at in range(600)})
    file = tk.load("a.safetensors")
    assert render(*listing(file)).count("[64]") == 600
    assert listing_document(file)["tensors"][0]["stats"] is None
    assert [entry["stats"]["count"] for entry in listing_document(file, names=["t59?"])["tensors"]] == [64] * 10


def test_a_diff_of_models_says_that_it_saw_only_weights(examples, cli):
    said = cli("diff", examples / "model.onnx", examples / "model.onnx").stdout
    assert "Only weights were compared" in said and "tensorkind check" in said
