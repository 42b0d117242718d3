"""The MX formats and NVFP4 against gfloat and torchao."""

import gfloat
import numpy as np
import pytest
from gfloat import formats
from numeric_oracles import (
    assert_same,
    doubles,
)

import tensorkind as tk
from tensorkind.numerics.quantized import BLOCK_SCHEMES

MX = [name for name in BLOCK_SCHEMES if name.startswith("mx")]


def weights(shape, spread=20):
    """Rows of very different sizes, with few enough digits that ties are common."""
    generator = np.random.default_rng(0)
    sizes = 2.0 ** generator.integers(-spread, spread, (*shape[:-1], 1))
    return (np.round(generator.standard_normal(shape) * 64) * sizes).astype(np.float32)


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("name", MX)
def test_gfloat_agrees(name, source):
    x = weights((37, 32)).astype(source)
    x[0], x[1], x[2] = 0, np.linspace(-1e-37, 1e-38, 32), np.linspace(-3e38, 1e38, 32)
    block_format = getattr(formats, "format_info_" + name.replace("mxfp4", "mxfp4_e2m1"))
    expected = [gfloat.quantize_block(block_format, doubles(row), gfloat.compute_scale_amax) for row in x]
    assert np.array_equal(tk.dequantize(tk.quantize(x, name), "float64"), expected)


def raw(tensor):
    import torch

    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("source", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [name for name in MX if name != "mxint8"])
def test_torchao_agrees_on_mx(name, source):
    torch = pytest.importorskip("torch")
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    elements = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8_e4m3": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2}
    element = elements.get(name, name.removeprefix("mx"))
    x = torch.from_numpy(weights((1100, 512))).to(getattr(torch, source))
    x[0], x[1, 5] = 0, torch.inf
    scales, values = mx.to_mx(x, element, 32)
    q = tk.quantize(x, name)
    assert q.quantization.scale.tobytes() == raw(scales)
    assert (tk.pack(q.values) if name == "mxfp4" else q.values).tobytes() == raw(values)
    assert_same(tk.dequantize(q), mx.to_dtype(values, scales, element, 32, torch.float32).numpy())


@pytest.mark.parametrize("seed", range(4))
def test_torchao_agrees_on_nvfp4(seed):
    torch = pytest.importorskip("torch")
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = torch.from_numpy(weights((1100, 512), 10) * np.float32(1 + seed / 7))
    global_scale = nvfp4.per_tensor_amax_to_scale(x.abs().max())
    theirs = nvfp4.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=global_scale)
    q = tk.quantize(x, "nvfp4")
    assert q.global_scale == global_scale.item()
    assert q.quantization.scale.tobytes() == raw(theirs.scale)
    assert tk.pack(q.values).tobytes() == raw(theirs.qdata)
    assert_same(tk.dequantize(q), theirs.dequantize(torch.float32).numpy())


def test_nvfp4_by_hand():
    x = np.zeros(32, np.float32)
    x[[0, 1, 16, 17]] = 6 * 448, 448, 6.2, 2.6
    q = tk.quantize(x, "nvfp4")
    assert (q.global_scale, doubles(q.quantization.scale).tolist()) == (1, [448, 1])
    assert tk.dequantize(q)[[0, 1, 16, 17]].tolist() == [6 * 448, 448, 6, 3]
    assert tk.quantize(x[16:], "nvfp4", global_scale=1).values.tobytes() == q.values[16:].tobytes()


@pytest.mark.parametrize("name", ["mxfp4", "mxint8", "nvfp4"])
@pytest.mark.parametrize("shape", [(1,), (70,), (5, 3, 45), (3, 0), (1700, 333)])
def test_ragged_blocks_and_other_axes(name, shape):
    x = weights(shape)
    padded = tk.quantize(np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -shape[-1] % 32)]), name)
    expected = tk.dequantize(padded)[..., : shape[-1]]
    q = tk.quantize(x, name)
    assert q.quantization.scale.shape == (*shape[:-1], -(-shape[-1] // BLOCK_SCHEMES[name].block))
    assert_same(tk.dequantize(q), expected)
    assert_same(tk.dequantize(tk.quantize(x.T.copy(), name, axis=0)), expected.T)
    assert_same(tk.dequantize(tk.quantize(np.asfortranarray(x), name)), expected)


@pytest.mark.parametrize("name", BLOCK_SCHEMES)
def test_nan_spoils_its_block_alone(name):
    block = BLOCK_SCHEMES[name].block
    x = np.ones(3 * block, np.float32)
    x[block + 1] = np.nan
    assert np.isnan(tk.dequantize(tk.quantize(x, name))).tolist() == [False] * block + [True] * block + [False] * block
