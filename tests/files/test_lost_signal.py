"""A tensor that rounding leaves nothing of is neither written nor called close."""

from pathlib import Path

import numpy as np
import pytest

import tensorkind as tk
from tensorkind.errors import FileError


def weights(deviation, size=4096):
    return np.random.default_rng(0).normal(0, deviation, size).astype(np.float32)


@pytest.mark.parametrize(
    ("target", "deviation", "size"),
    [
        ("float4_e2m1fn", 0.02, 3_000_000),
        ("float4_e2m1fn", 0.1, 4096),  # one value in a hundred survives
        ("float8_e4m3fn", 1e-4, 4096),
        ("float16", 1e-9, 1),
        ("int8", 0.1, 4096),
    ],
)
@pytest.mark.parametrize("overflow", ["error", "saturate"])
def test_underflow_stops_a_conversion_and_fails_a_comparison(target, deviation, size, overflow):
    values = weights(deviation, size)
    tk.save("a.safetensors", {"fine": weights(1), "w": values})
    with pytest.raises(FileError, match=r"'w' is too small.*--to mx.*--underflow zero"):
        tk.convert("a.safetensors", "b.safetensors", to=target, overflow=overflow)
    assert not Path("b.safetensors").exists()
    tk.convert("a.safetensors", "b.safetensors", to=target, underflow="zero")
    for pair in (("a.safetensors", "b.safetensors"), ("b.safetensors", "a.safetensors")):
        assert tk.diff(*pair, include=["w"]).verdict == "differ"
        with pytest.raises(AssertionError):
            tk.assert_close(*(tk.load(name)["w"] for name in pair))


def test_the_format_that_is_named_keeps_the_signal():
    np.save("a.npy", weights(0.02))
    assert tk.convert("a.npy", "b.npy", to="mxfp4").worst.snr_db > 15
    assert tk.diff("a.npy", "b.npy").verdict == "agree"


def test_zeros_small_parts_and_allowed_overflow_are_no_loss():
    partly_small = np.concatenate([weights(1e-5, 1_100_000), weights(1)])
    tk.save("a.npz", {"zeros": np.zeros(8, np.float32), "partly_small": partly_small, "huge": weights(1e6)})
    tk.convert("a.npz", "b.npz", to="float8_e4m3fn", overflow="saturate")
    assert tk.diff("a.npz", "b.npz", exclude=["huge"]).verdict == "agree"
    tk.assert_close(weights(1e-7), np.zeros(4096, np.float32))
