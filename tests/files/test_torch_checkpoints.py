"""Files that torch.save writes."""

import io
import json
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tensorkind as tk

torch = pytest.importorskip("torch")


def reads_the_old_format():
    torch.save(torch.ones(1), file := io.BytesIO(), **OLD_FORMAT)
    try:
        return bool(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    except Exception:
        return False


OLD_FORMAT = {"_use_new_zipfile_serialization": False}
FORMATS = [{}, OLD_FORMAT] if reads_the_old_format() else [{}]


@pytest.mark.skipif(OLD_FORMAT in FORMATS, reason="this torch still reads it")
def test_the_old_format_is_refused_where_torch_refuses_it():
    torch.save(torch.ones(1), "a.pt", **OLD_FORMAT)
    with pytest.raises(tk.Error, match=r"a.pt: it is a pickle from before torch 1.6.*save it again"):
        tk.load("a.pt")


@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize("path", ["a.pt", "a.pth", "a.bin"])
def test_nested_state_with_shared_storage(path, options):
    base = torch.arange(24.0).reshape(4, 6)
    model = {"w": torch.nn.Parameter(base), "view": base.T[1::2], "wide": base[0].expand(3, 6), "n": torch.tensor(7)}
    torch.save({"model": model, "state": {0: [base[:0]]}, "epoch": 3, "betas": (0.9, 1)}, path, **options)
    file = tk.load(path)
    assert list(file) == ["model.w", "model.view", "model.wide", "model.n", "state.0.0"]
    assert file.metadata == {"epoch": "3", "betas": "(0.9, 1)"}
    for name, tensor in model.items():
        np.testing.assert_array_equal(file[f"model.{name}"], tensor.detach().numpy(), strict=True)
    tk.convert(path, "b.safetensors")
    assert tk.diff(path, "b.safetensors").verdict == tk.diff("b.safetensors", path).verdict == "identical"


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "bool", "complex64", "uint16"])
def test_types(name):
    tensor = torch.arange(8.0).to(getattr(torch, name))
    torch.save(tensor, "a.pt")
    found = tk.load("a.pt")[""]
    assert found.dtype.name == name and found.tobytes() == tensor.view(torch.uint8).numpy().tobytes()


@pytest.mark.filterwarnings("ignore")
def test_packed_and_quantised_tensors():
    quantized = torch.quantize_per_channel(torch.eye(2), torch.tensor([0.1, 0.3]), torch.tensor([1, 2]), 0, torch.qint8)
    torch.save({"q": quantized, "f": torch.tensor([[0x21]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}, "a.pt")
    file = tk.load("a.pt")
    assert np.allclose(tk.dequantize(file["q"]), quantized.dequantize().numpy())
    assert file["f"].astype(np.float32).tolist() == [[0.5, 1]]


def test_shards_by_index_or_folder():
    tensors = {"a": torch.ones(3), "b": torch.arange(4.0)}
    Path("model").mkdir()
    shards = {name: f"pytorch_model-0000{number}-of-00002.bin" for number, name in enumerate(tensors, 1)}
    for name, shard in shards.items():
        torch.save({name: tensors[name]}, f"model/{shard}")
    Path("model/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    tk.save("whole.npz", tensors)
    tk.convert("model", "converted")
    for path in ("model", "model/pytorch_model.bin.index.json", "converted"):
        assert tk.diff("whole.npz", path).verdict == "identical"


def test_a_bin_file_is_a_checkpoint_only_if_it_begins_as_one():
    tk.save("a.npy", np.arange(4, dtype=np.float32))
    torch.save(torch.arange(4.0), "checkpoint.bin")
    torch.arange(4.0).numpy().tofile("dump.bin")
    for pair in (("a.npy", "checkpoint.bin"), ("a.npy", "dump.bin"), ("dump.bin", "checkpoint.bin")):
        assert tk.diff(*pair).verdict == "identical"


def test_an_archive_that_was_zipped_anew():
    torch.save({"w": torch.arange(1e6)}, "a.pt")
    with zipfile.ZipFile("a.pt") as old, zipfile.ZipFile("b.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert np.array_equal(tk.load("b.pt")["w"], np.arange(1e6))


@pytest.mark.parametrize("size", [4, 1_000_000])
def test_a_rewritten_file_never_gives_other_values(size):
    torch.save({"w": torch.ones(size)}, "a.pt")
    assert not tk.load("a.pt", mmap=True)["w"].flags.writeable
    file = tk.load("a.pt")
    torch.save({"w": torch.zeros(size + 100)}, "a.pt")
    if size > 4:
        with pytest.raises(tk.Error, match="has changed"):
            file["w"]
    else:
        assert file["w"].all()


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("options", FORMATS)
def test_a_file_never_runs_code(options, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"w": torch.ones(1), "x": MakesAFolder()}, "a.bin", **options)
    with pytest.raises(tk.Error, match=r"a.bin: its pickle calls \w+.mkdir"):
        tk.load("a.bin")
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_refusals_name_the_cause():
    endless, vast = [], [[["x" * 100_000] * 100] * 100] * 100
    endless.append(endless)
    causes = {"Linear": torch.nn.Linear(1, 1), "sparse": torch.eye(2).to_sparse(), "nested": endless, "limit": vast}
    for cause, content in (causes | {"meta": torch.empty(1, device="meta")}).items():
        torch.save(content, "a.pt")
        with pytest.raises(tk.Error, match=cause):
            tk.load("a.pt")
    if hasattr(torch.jit, "trace"):
        torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save("a.pt")
        with pytest.raises(tk.Error, match="TorchScript"):
            tk.load("a.pt")
    Path("a.pt").write_bytes(Path("a.pt").read_bytes()[:-40])
    with pytest.raises(tk.Error, match="truncated"):
        tk.load("a.pt")


def test_the_missing_extra_is_named(monkeypatch):
    torch.save(torch.ones(1), "a.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(tk.Error, match=r"pip install 'tensorkind\[torch\]'"):
        tk.load("a.pt")
