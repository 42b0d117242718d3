"""GGUF files, against the gguf package and, where llama.cpp is installed, against ggml's own quantisers."""

import ctypes
import shutil
import struct
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from gguf_files import TYPES, gguf, weights, write

import tensorkind as tk
from tensorkind.files.gguf.rounding import ROUNDINGS
from tensorkind.reports.files.contents import listing_document

DECODED = [k.name for k, (block, _) in gguf.GGML_QUANT_SIZES.items() if block > 1 and hasattr(gguf.quants, k.name)]
ENCODED = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4", "TQ1_0", "TQ2_0"]


def verdict(original, stored, kind):
    tk.save("a.safetensors", {"w": original})
    (tensor,) = tk.diff("a.safetensors", write("b.gguf", {"w": stored}, kind)).tensors
    return tensor.verdict, *(cause.kind for cause in tensor.causes)


@pytest.mark.parametrize("kind", DECODED)
def test_any_blocks_read_as_the_package_reads_them(kind):
    data = np.random.default_rng(0).integers(0, 256, (2, 3, 2 * gguf.GGML_QUANT_SIZES[TYPES[kind]][1]), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, TYPES[kind])
    file = tk.load(write("a.gguf", {"w": data}, kind))
    np.testing.assert_array_equal(file["w"], expected, strict=True)
    (entry,) = listing_document(file)["tensors"]
    assert (entry["quantization"]["scheme"], entry["bytes"]) == (kind, data.size)
    assert tk.diff("a.gguf", "a.gguf").verdict == "identical"


def test_plain_types_and_metadata():
    tensors = {name: np.arange(6).reshape(2, 3).astype(name) for name in ("f2", "f8", "i1", "i2", "i4", "i8")}
    file = tk.load(write("a.gguf", tensors | {"b": weights(2, 4)}, "BF16", tokens=1000))
    for name, array in tensors.items():
        np.testing.assert_array_equal(file[name], array, strict=True)
    assert file["b"].tobytes() == tk.cast(weights(2, 4), "bfloat16").tobytes()
    assert file.metadata["llama.attention.head_count"] == "4"
    assert file.metadata["tokenizer.ggml.tokens"].startswith("[1,000 values")
    assert tk.diff("a.gguf", write("b.gguf", tensors, tokens=1001)).changed_metadata == ("tokenizer.ggml.tokens",)


def test_tensors_of_many_pieces_convert_and_compare():
    original = weights(4000, 288)  # whose rows straddle the pieces
    stored = gguf.quantize(original, TYPES.Q4_0)
    assert verdict(original, stored, "Q4_0") == ("agree",)
    (converted,) = tk.convert("b.gguf", "c.npz").tensors
    assert (converted.source_type, converted.type) == ("Q4_0", "float32")
    for path in ("b.gguf", "c.npz"):
        assert np.array_equal(tk.load(path)["w"], gguf.dequantize(stored, TYPES.Q4_0))
    tk.convert("b.gguf", "d.safetensors", to="bfloat16", axes=(1, 0))
    assert tk.compare(tk.load("d.safetensors")["w"].T, tk.load("c.npz")["w"]).ok
    stored[[1820, 3999]] = stored[5]
    assert verdict(original, stored, "Q4_0") == ("differ", "rows")
    assert tk.diff("b.gguf", "a.safetensors").tensors[0].causes[0].text.endswith("rows 1820; 3999")
    assert tk.diff("a.safetensors", "b.gguf", atol=10).ok


def test_a_split_file_is_read_from_any_part():
    tensors = {f"t{number}": weights(2, 32, seed=number) for number in range(5)}
    write("split.gguf", tensors, "Q8_0", split_max_tensors=2)
    write("whole.bin", tensors, "Q8_0")
    for number in (1, 3):
        result = tk.diff("whole.bin", f"split-0000{number}-of-00003.gguf")
        assert (result.verdict, len(result.tensors), result.changed_metadata) == ("identical", 5, ())
    Path("split-00002-of-00003.gguf").unlink()
    with pytest.raises(tk.Error, match=r"00002-of-00003.gguf', which is missing"):
        tk.load("split-00001-of-00003.gguf")


@pytest.mark.parametrize("kind", ENCODED)
def test_honest_rounding_agrees_whatever_the_weights(kind):
    random, shape = np.random.default_rng(0), (32, 512)
    normal = random.standard_normal(shape)
    spreads = [random.uniform(-0.0312, 0.0312, shape), np.sign(normal), 1 + normal / 50, normal * (normal > 1.5)]
    spreads += [] if "TQ" in kind else [random.standard_t(2, shape), normal * np.logspace(-12, 2, 32)[:, None]]
    for original in map(np.float32, spreads):
        assert verdict(original, original, kind) == ("agree",)
        assert verdict(original, tk.cast(original, "bfloat16").astype(np.float32), kind) == ("agree",)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q5_1"])
def test_faults_below_a_step_or_in_one_block_differ(kind):
    original = weights(128, 512)
    assert verdict(original, original * np.float32(1.03), kind) == ("differ", "factor")
    assert verdict(original, original * np.float32(0.9), kind) == ("differ", "factor")
    assert verdict(original, original + weights(128, 512, seed=1) / 500, kind)[0] == "differ"
    for value in (0, np.nan, np.inf, 3):
        stored = gguf.quantize(original, TYPES[kind])
        stored[7, :2] = np.float16([value]).view(np.uint8)
        assert verdict(original, stored, kind) == ("differ", "rows")


def test_a_tensor_that_rounds_to_nothing_differs():
    assert verdict(weights(8, 64) * np.float32(1e-8), weights(8, 64) * np.float32(1e-8), "Q8_0")[0] == "differ"


def test_two_block_formats_of_the_same_weights_agree():
    for kind in ("Q8_0", "Q4_0"):
        write(f"{kind}.gguf", {"w": weights(64, 256)}, kind)
    assert tk.diff("Q8_0.gguf", "Q4_0.gguf").verdict == tk.diff("Q4_0.gguf", "Q8_0.gguf").verdict == "agree"
    for kind in ("Q8_0", "Q4_0"):
        assert not tk.diff("Q8_0.gguf", write("b.gguf", {"w": weights(64, 256) + weights(64, 256, seed=1) / 20}, kind))


@pytest.fixture(scope="module")
def ggml_quantize():
    program = shutil.which("llama-quantize") or pytest.skip("llama.cpp is not installed")
    found = next((Path(program).resolve().parents[1] / "lib").glob("libggml-base.*"), None)
    library = ctypes.CDLL(str(found or pytest.skip("llama.cpp has no shared library")))
    library.ggml_quantize_chunk.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]

    def quantize(array, kind, importance):
        result = np.empty(gguf.quant_shape_to_byte_shape(array.shape, TYPES[kind]), np.uint8)
        address = None if importance is None else importance.ctypes.data
        library.ggml_quantize_chunk(TYPES[kind], array.ctypes.data, result.ctypes.data, 0, *array.shape, address)
        return result

    return quantize


@pytest.mark.parametrize("kind", [kind for kind in ROUNDINGS if "TQ" not in kind])
def test_ggml_quantisers_agree_and_a_wrong_row_does_not(kind, ggml_quantize):
    original = weights(24, 1024) * np.float32(4)
    importance = np.exp(2 * np.random.default_rng(1).standard_normal(1024, np.float32))
    for guide in [importance] if kind.startswith(("IQ1", "IQ2")) else [None, importance]:
        stored = ggml_quantize(original, kind, guide)
        assert verdict(original, stored, kind) == ("agree",)
        assert verdict(original * np.float32(2), stored, kind) == ("differ", "factor")
        for wrong in (stored[0], 0):
            stored[5] = wrong
            assert verdict(original, stored, kind) == ("differ", "rows")


def header(tensors=0, entries=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, entries)


def text(value):
    return struct.pack("<Q", len(value)) + value


def placed(name=b"w", sizes=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


ARRAY = header(entries=1) + text(b"k") + struct.pack("<I", 9)
DAMAGED = {
    "does not begin": b"",
    "LFS": b"version https://git-lfs.github.com/spec/v1",
    "version 1": header(version=1),
    "big-endian": header(version=3 << 24),
    "truncated: its header": header(tensors=1 << 60),
    "its header should end": ARRAY + struct.pack("<IQ", 8, 1 << 40),
    "should end at byte 1,152": ARRAY + struct.pack("<IQQ", 8, 300, 1 << 60) + bytes(3000),
    "nested": ARRAY + struct.pack("<IQ", 9, 1) * 100,
    "unknown type 13": header(entries=1) + text(b"k") + struct.pack("<IQ", 13, 0),
    "power of two": header(entries=1) + text(b"general.alignment") + struct.pack("<II", 4, 0),
    "5 axes": header(1) + placed(sizes=(1,) * 5),
    "2\\^48": header(1) + placed(sizes=(1 << 40, 1 << 40)),
    "truncated: tensor 'w'": header(1) + placed(),
    "type 4,": header(1) + placed(kind=4),
    "whole blocks": header(1) + placed(sizes=(33,), kind=2),
    "twice": header(2) + placed() * 2,
    "overlaps": header(2) + placed() + placed(b"v", offset=32) + bytes(400),
    "no multiple": header(1) + placed(offset=3) + bytes(400),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damaged_files_are_refused(message):
    Path("a.gguf").write_bytes(DAMAGED[message])
    with pytest.raises(tk.Error, match=f"a.gguf.*{message}"):
        tk.load("a.gguf")


def test_an_oversized_header_is_refused_unread():
    with Path("a.gguf").open("wb") as file:
        file.write(ARRAY + struct.pack("<IQ", 8, 20_000_000))
        file.truncate(200_000_000)
    with pytest.raises(tk.Error, match="the limit is 100,000,000"):
        tk.load("a.gguf")


def test_any_damage_to_a_header_is_read_or_refused():
    intact = Path(write("a.gguf", {"w": weights(2, 32), "b": weights(3)}, "Q8_0", tokens=3)).read_bytes()
    random, read = np.random.default_rng(0), 0
    for _ in range(500):
        data = bytearray(intact)
        data[random.integers(300)] = random.choice([0, 1, 9, 255])
        Path("a.gguf").write_bytes(data)
        with suppress(tk.Error):
            read += bool(dict(tk.load("a.gguf")))
    assert 0 < read < 500


def test_a_format_without_a_decoder_is_listed_but_not_read():
    file = tk.load(write("a.gguf", {"w": np.zeros((1, 292), np.uint8)}, "Q8_K"))
    assert listing_document(file)["tensors"][0]["shape"] == [1, 256]
    with pytest.raises(tk.Error, match=r"a.gguf: tensor 'w' is Q8_K.*cannot dequantise"):
        file["w"]


def test_the_missing_extra_is_named(monkeypatch):
    write("a.gguf", {"w": weights(3)})
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(tk.Error, match=r"pip install 'tensorkind\[gguf\]'"):
        tk.load("a.gguf")
