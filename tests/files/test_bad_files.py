import json
import random
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tensorkind as tk
from tensorkind.errors import FileError
from tensorkind.files.atomic import atomic_folder
from tensorkind.files.locate import inside
from tensorkind.files.summary import summarize

SEEDS = ["a.npy", "a.npz", "z.npz", "a.safetensors", "a.pb", "a.json", "a.csv", "b.csv", "a.png", "a.jpg"]
SEEDS += ["a.safetensors.index.json"]
TOKENS = [b"-1", b"0", b"9" * 20, b"1e999", b"null", b"true", b"[]", b"{}", b'""', b"[" * 99, b"\xff" * 4, b"\0", b"\n"]
TOKENS += [b"string", b"int4", b"bool", b",", b";", b'"', b"/*", b"1.5", b"7"]


def safetensors_file(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, low, high):
    return {"dtype": "U8", "shape": shape, "data_offsets": [low, high]}


def npy_file(descr, shape):
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + bytes(8)


BAD = [
    ("a.npy", npy_file("<f8", (10**12,)), "truncated"),
    ("a.npy", npy_file("<f4", (1,)), "4 bytes more"),
    ("a.npy", npy_file("<f8", (1,) * 40), "40 axes"),
    ("a.npy", npy_file("<f8", (0, 2**62, 2**62)), "limit"),
    ("a.npy", npy_file("|O", (1,)), "pickle"),
    ("a.npy", npy_file("<f8", (1,)) + b'\x93TENSORKIND{"version": 2}', "version 2"),
    ("a.npz", b"PK\3\4", "not a zip"),
    ("a.pt", b"", "pickle"),
    ("model.bin", b"PK\3\4 archive/data.pkl", "pickle"),
    ("a.safetensors", b"\xff" * 8 + b"{}", "limit"),
    ("a.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ("a.safetensors", safetensors_file({"w": entry([10**12], 0, 10**12)}), "truncated"),
    ("a.safetensors", safetensors_file({"w": entry([3], 0, 2)}, b"12"), "takes 3 bytes, but has 2"),
    ("a.safetensors", safetensors_file({"a": entry([2], 0, 2), "b": entry([1], 1, 2)}, b"12"), "overlaps"),
    ("a.pb", b"\x08\xff\xff\xff\xff\x0f\x10\x01", "needs"),
    ("a.pb", b"", "not an ONNX TensorProto"),
    ("a.json", b'{"type": "float32", "dims": [1000000000000], "data": [1]}', "1 values"),
    ("a.json", b'{"type": "float32", "dims": [1], "data": [null]}', "null"),
    ("a.json", b'{"a": [1], "a": [2]}', "'a' twice"),
    ("a.json", b"[[1], [2, 3]]", "different lengths"),
    ("a.json", b"[" * 100_000, "nested"),
    ("a.csv", "1,2".encode("utf-16"), "UTF-8"),
    ("a.png", b"GIF89a", "not a whole PNG"),
    ("a.xyz", b"", r"\.npy"),
]


@pytest.mark.parametrize(("name", "data", "message"), BAD, ids=[f"{name}-{message}" for name, _, message in BAD])
def test_a_bad_file_is_refused_by_name_without_allocating(name, data, message):
    Path(name).write_bytes(data)
    tracemalloc.start()
    with pytest.raises(FileError, match=f"{name}.*{message}"):
        tk.load(name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def write_seeds():
    x = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
    one = {"w": tk.quantize(x[:, :3], "int4", axis=0)}
    many = {**one, "b": tk.quantize(x, "nvfp4"), "h": tk.cast(x[0, :3], "bfloat16")}
    for name in ("a.npy", "a.pb", "a.csv"):
        tk.save(name, one, metadata={"k": "v"})
    for name in ("a.safetensors", "a.safetensors.index.json", "a.npz", "a.json"):
        tk.save(name, many if "safetensors" in name else {**many, "s": ["é", "b"]}, metadata={"k": "v"})
    np.savez_compressed("z.npz", x=x.T, s=np.array(["text"]))
    Path("b.csv").write_text('Title\nIndex;a;b\n0;1,5;"2"\n\n1;3;4\n')
    for name in ("a.png", "a.jpg"):
        Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3)).save(name)


@pytest.mark.parametrize("name", ["a.npz", "z.npz", "a.safetensors", "a.json"])
def test_no_truncation_goes_unnoticed(name):
    write_seeds()
    data = Path(name).read_bytes().rstrip()
    for size in range(0, len(data), 7):
        Path(name).unlink()
        Path(name).write_bytes(data[:size])
        with pytest.raises(FileError, match=name):
            tk.load(name)


def test_a_flipped_bit_in_an_archive_is_noticed():
    tk.save("a.npz", {"w": np.full(9, 7, np.uint8)})
    Path("a.npz").write_bytes(Path("a.npz").read_bytes().replace(b"\7" * 9, b"\7" * 8 + b"\6"))
    with pytest.raises(FileError, match="checksum"):
        tk.load("a.npz")["w"]
    with zipfile.ZipFile("b.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w.npy", npy_file("<f8", (10**12,)))
    with pytest.raises(FileError, match="has only"):
        tk.load("b.npz")


@pytest.mark.parametrize("name", SEEDS)
@pytest.mark.parametrize("rounds", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_damage_gives_values_or_an_error_that_names_the_file(name, rounds):
    write_seeds()
    original, refused = Path(name).read_bytes(), 0
    for seed in range(rounds):
        chance, data = random.Random(seed), bytearray(original)
        for _ in range(chance.choice([1, 1, 2, 4])):
            at, token = chance.randrange(len(data) + 1), chance.choice([*TOKENS, *[chance.randbytes(1)] * 12, b""])
            data[at : at + chance.choice([len(token), len(token), 0, 1, 9])] = token
        Path(name).unlink()  # some file systems flush a file that is written over
        Path(name).write_bytes(data)
        try:
            file = tk.load(name)
            assert [getattr(v, "values", v).shape for v in file.values()] == [s.shape for s in file.specs.values()]
            assert len(summarize(list(file.tensors.values()))) == len(file)
        except FileError as error:
            assert name in str(error)
            refused += 1
    assert refused


@pytest.mark.parametrize("shard", ["../secret.safetensors", "..\\secret.safetensors", "ABSOLUTE", "link.safetensors"])
def test_a_shard_cannot_lie_outside_the_folder(folder, shard):
    tk.save("secret.safetensors", {"w": np.ones(1)})
    Path("model").mkdir()
    Path("model/link.safetensors").symlink_to("../secret.safetensors")
    shard = shard.replace("ABSOLUTE", str(folder / "secret.safetensors"))
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(FileError, match="outside its folder"):
        tk.load("model")


@pytest.mark.parametrize(
    ("prefix", "kind", "revision"),
    [
        ("owner/repo", "models", "main"),
        ("models/owner/repo", "models", "main"),
        ("datasets/owner/repo@refs/pr/3", "datasets", "refs/pr/3"),
    ],
)
def test_hub_paths_are_read_from_the_hubs_cache(folder, cli, monkeypatch, prefix, kind, revision):
    repository = folder / f"hub/{kind}--owner--repo"
    snapshot = repository / "snapshots" / ("a" * 40)
    for made in (snapshot, repository / "blobs", (repository / "refs" / revision).parent):
        made.mkdir(parents=True)
    (repository / "refs" / revision).write_text(snapshot.name)
    tk.save("m.safetensors.index.json", {"w": np.ones(2)})
    for number, file in enumerate(folder.glob("m*")):
        (repository / f"blobs/{number}").write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert inside(snapshot, "m.safetensors.index.json", owner="test").is_file()
    monkeypatch.setenv("HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert cli("diff", f"hf://{prefix}/m.safetensors.index.json", "m.safetensors.index.json").returncode == 0
    missing = cli("diff", "hf://owner/repo/other.npy", "m.safetensors.index.json")
    assert missing.returncode == 2 and "hf://owner/repo/other.npy" in missing.stderr


def test_a_failed_folder_leaves_nothing_behind():
    with pytest.raises(KeyboardInterrupt), atomic_folder("new") as staged:
        (staged / "a").write_text("a")
        raise KeyboardInterrupt
    assert not Path("new").exists()
