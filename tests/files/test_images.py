"""Images keep their depth, and a folder of samples loses none."""

import struct
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import tensorkind as tk
from tensorkind.errors import FileError, InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)


def write_deep_png(path, pixels):
    """Each row is filtered against its left neighbours, so that a decoder must know the size of a pixel."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = pixels.shape
    stored = pixels.astype(">u2").view(np.uint8)
    rows = b"".join(b"\1" + row.tobytes() for row in np.diff(stored, axis=1, prepend=np.uint8(0)))
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def identity(shape):
    text = f'<ir_version: 10, opset_import: ["": 21]> m (float{shape} x) => (float{shape} y) {{ y = Identity(x) }}'
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    return "m.onnx"


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_16_bit_png_keeps_its_low_byte(channels, cli):
    pixels = np.random.default_rng(0).integers(0, 1 << 16, (6, 5, channels), np.uint16)
    write_deep_png("a.png", pixels)
    assert np.array_equal(tk.load("a.png")[""], pixels.squeeze())
    assert cli("run", identity([1, 6, 5, 3]), "-i", "a.png", "--range", "0:65535", "-o", "y.npy").returncode == 0
    assert np.array_equal(np.load("y.npy")[0], pixels[..., [0, 1, 2] if channels > 2 else [0, 0, 0]])


def test_images_that_would_lose_something_are_refused():
    Image.fromarray(PIXELS).save("a.tif", save_all=True, append_images=[Image.fromarray(~PIXELS)])
    with pytest.raises(FileError, match="several frames or pages"):
        tk.load("a.tif")
    Image.fromarray(np.float32([[0.25, -1e9]])).save("floats.tif")
    assert tk.load("floats.tif")[""].tolist() == [[0.25, -1e9]]


def test_a_folder_gives_every_sample(cli):
    Path("data").mkdir()
    for number, suffix in enumerate(["png", "bmp", "webp", "tif"]):
        Image.fromarray(PIXELS ^ number).save(f"data/{number}.{suffix}", lossless=True)
    np.save("data/4.npy", (PIXELS ^ 4).astype(np.float32))
    np.savetxt("data/5.txt", (PIXELS ^ 5).ravel())
    Path("data/labels.txt").write_text("cat\ndog\n")
    Path("data/README.md").write_text("Six samples")
    assert cli("run", identity([1, 6, 5, 3]), "-i", "data", "--range", "0:255", "-o", "y.npy").returncode == 0
    assert np.array_equal(np.load("y.npy")[:, 0], [PIXELS ^ number for number in range(6)])
    Path("data/6.heic").write_bytes(b"a photograph")
    with pytest.raises(InputError, match=r"6\.heic may be a sample"):
        tk.check("m.onnx", inputs="data")
