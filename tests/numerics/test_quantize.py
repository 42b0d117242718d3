"""Affine quantisation against ONNX Runtime and LiteRT."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numeric_oracles import (
    assert_same,
    doubles,
    run_litert,
    run_onnx,
)

import tensorkind as tk
from tensorkind.dtypes import SCALARS
from tensorkind.errors import DTypeError, InputError

GROUPINGS = [(None, None), (0, None), (1, None), (2, None), (1, 16), (2, 8)]


def spread(parameters, shape, axis, block):
    """A parameter for every element."""
    if axis is None:
        return parameters
    if block is None:
        return np.reshape(parameters, [-1 if each == axis else 1 for each in range(len(shape))])
    return np.take(parameters, np.arange(shape[axis]) // block, axis)


def case(name, axis, block, shape=(3, 37, 21)):
    """Parameters, and values that lie on ties, beside them and beyond the range."""
    generator, dtype = np.random.default_rng(0), SCALARS[name]
    sizes = () if axis is None else (shape[axis],)
    if block:
        sizes = (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :])
    scales = generator.uniform(0.01, 2, sizes).astype(np.float32)
    zeros = tk.random(name, sizes, seed=1) if dtype.is_integer else np.zeros(sizes, dtype.numpy)
    reach = 3 * min(int(dtype.max), 400) + 4
    x = generator.integers(-reach, reach, shape) / 2 * spread(scales, shape, axis, block)
    return x.astype(np.float32), scales, zeros


def test_known_answers():
    ties = np.float32([0.5, 1.5, 2.5])
    assert tk.quantize(ties, "int8", scale=1, zero_point=1).values.tolist() == [1, 3, 3]
    assert tk.quantize(ties, "int8", scale=1, zero_point=1, rules="tflite").values.tolist() == [2, 3, 4]
    for rules in ("onnx", "tflite"):
        assert tk.quantize([np.inf, 1e10, -np.inf], "int8", scale=1, rules=rules).values.tolist() == [127, 127, -128]
    q = tk.quantize(np.float32([1, 3e9]), "int32", scale=1, zero_point=2**30 + 1)
    assert q.values.tolist() == [2**30 + 2, 2**31 - 1]
    assert tk.dequantize(q)[0] == 1


@pytest.mark.parametrize(("axis", "block"), GROUPINGS)
@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "int4", "uint4", "uint2", "float8_e4m3fn", "float8_e5m2"])
def test_onnx_runtime_agrees(name, axis, block):
    x, scales, zeros = case(name, axis, block)
    attributes = {"axis": axis or 0, "block_size": block or 0}
    q = tk.quantize(x, name, scale=scales, zero_point=zeros, axis=axis, block=block)
    assert_same(q.values, run_onnx("QuantizeLinear", [x, scales, zeros], name, x.shape, **attributes), x)
    expected = run_onnx("DequantizeLinear", [q.values, scales, zeros], "float32", x.shape, **attributes)
    assert_same(tk.dequantize(q), expected)


def test_onnx_runtime_agrees_on_half_floats_and_int32():
    x, scale, zero = case("int8", None, None)
    x, scale = x.astype(np.float16), scale.astype(np.float16)
    q = tk.quantize(x, "int8", scale=scale, zero_point=zero)
    assert_same(q.values, run_onnx("QuantizeLinear", [x, scale, zero], "int8", x.shape), x)
    assert_same(tk.dequantize(q, "float16"), run_onnx("DequantizeLinear", [q.values, scale, zero], "float16", x.shape))
    bias = tk.random("int32", 1000, seed=0)
    expected = run_onnx("DequantizeLinear", [bias, np.float32(0.3)], "float32", bias.shape)
    assert_same(tk.dequantize(tk.Quantized(bias, tk.Quantization(0.3))), expected)


@pytest.mark.parametrize("seed", range(8))
def test_parameters_match_dynamic_quantize_linear(seed):
    x = np.random.default_rng(seed).normal(seed - 4, 1, 999).astype(np.float32)
    q = tk.quantize(x, "uint8")
    assert_same(q.values, run_onnx("DynamicQuantizeLinear", [x], "uint8", x.shape, outputs=3))
    assert q.quantization.scale == run_onnx("DynamicQuantizeLinear", [x], "float32", (), output=1, outputs=3)


@pytest.mark.parametrize("axis", [None, 0, 2])
@pytest.mark.parametrize("name", ["int8", "uint8", "int16"])
def test_litert_agrees(name, axis):
    x, scales, zeros = case(name, axis, None)
    zeros = zeros * 0 if name == "int16" else zeros
    q = tk.quantize(x, name, scale=scales, zero_point=zeros, axis=axis, rules="tflite")
    real, stored = (x, None, None, None), (q.values, scales, zeros, axis)
    assert_same(q.values, run_litert("QUANTIZE", [real, stored]), x)
    if axis is None or name != "int16":  # LiteRT has no such kernel
        assert_same(tk.dequantize(q), run_litert("DEQUANTIZE", [stored, real]))


def check_chosen_parameters(x, axis, block):
    q = tk.quantize(x, "int8", axis=axis, block=block)
    if block:
        largest = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], block), axis)
    else:
        largest = np.abs(x).max(tuple(each for each in range(x.ndim) if each != axis))
    assert np.array_equal(q.quantization.scale, largest / np.float32(127))
    scales = spread(largest / np.float32(127), x.shape, axis, block)
    assert np.array_equal(q.values, np.rint(x / scales))
    assert np.array_equal(tk.dequantize(q), q.values * scales)


@given(arrays.array_shapes(max_dims=4, max_side=19), st.data())
def test_any_grouping(shape, data):
    axis = data.draw(st.none() | st.integers(0, len(shape) - 1))
    block = None if axis is None else data.draw(st.none() | st.integers(1, 24))
    check_chosen_parameters(np.random.default_rng(0).standard_normal(shape, np.float32), axis, block)


@pytest.mark.parametrize(("axis", "block"), [*GROUPINGS, (0, 2), (2, 1), (2, 50)])
def test_groups_that_span_tiles(axis, block):
    x = np.random.default_rng(0).standard_normal((3, 1201, 350), np.float32)
    for view in (x, x.T, x[:, :, 1:]):
        check_chosen_parameters(view, axis, block)


@pytest.mark.parametrize(
    ("name", "symmetric"), [("int2", False), ("int4", False), ("uint8", True), ("uint16", None), ("int32", False)]
)
def test_chosen_parameters_span_the_data(name, symmetric):
    x = np.random.default_rng(0).normal(1, 1, (5, 100))
    q = tk.quantize(x, name, axis=0, symmetric=symmetric)
    assert np.all(np.abs(tk.dequantize(q, "float64") - x) <= 0.5001 * q.quantization.scale[:, None])
    assert doubles(q.values).max() == SCALARS[name].max


def test_awkward_data():
    assert tk.quantize(np.zeros(3), "uint8").quantization == tk.Quantization(1.0, 0)
    assert tk.quantize([np.inf, -1.0, 0.25], "int8").values.tolist() == [127, -127, 32]
    assert tk.quantize(np.float32([-3e38, 3e38]), "uint8").values.tolist() == [0, 255]
    assert tk.dequantize(tk.quantize(np.float32(2), "float4_e2m1fn")) == 2
    assert tk.dequantize(tk.quantize(np.zeros((0, 4)), "int8", axis=1)).shape == (0, 4)
    assert tk.dequantize(tk.quantize(np.zeros((0, 4)), "int8", axis=0)).shape == (0, 4)
    assert_same(tk.dequantize(tk.quantize([np.nan, 448], "float8_e4m3fn")), [np.nan, 448])


def test_out():
    x = np.arange(100, dtype=np.float32)
    stored, real = np.empty(100, np.int8), np.empty(200, np.float32)[::2]
    q = tk.quantize(x, "int8", scale=1, out=stored)
    assert q.values is stored
    assert tk.dequantize(q, out=real) is real
    assert real.tolist() == x.tolist()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("int8", {"scale": 0}, "above zero"),
        ("int8", {"scale": 1e-60}, "above zero"),
        ("int8", {"scale": [1, np.nan], "axis": 0}, "above zero"),
        ("int8", {"scale": [1, 2]}, "pass axis"),
        ("int8", {"scale": [1, 2], "axis": 1}, r"shape \(3,\)"),
        ("int8", {"scale": 1, "zero_point": 128}, "-128 to 127"),
        ("int8", {"scale": 1, "zero_point": 0.5}, "whole"),
        ("int8", {"zero_point": 1}, "without scale"),
        ("int8", {"axis": 2}, "2 axes"),
        ("int8", {"block": 0}, "block is 0"),
        ("int8", {"rules": "torch"}, "onnx, tflite"),
        ("int8", {"global_scale": 1}, "nvfp4"),
        ("int8", {}, r"\[1, 2\].*no NaN"),
        ("mxfp4", {"scale": 1}, "own scales"),
        ("nvfp4", {"global_scale": 0}, "global_scale"),
        ("mxfp5", {}, "block formats are"),
        ("float8_e8m0fnu", {}, "no sign"),
        ("bool", {}, "integers or floats"),
    ],
)
def test_bad_arguments(name, options, message):
    with pytest.raises((InputError, DTypeError), match=message):
        tk.quantize(np.float32([[1, 2, 3], [4, 5, np.nan]]), name, **options)


@pytest.mark.parametrize("name", ["int8", "uint8", "int4"])
@pytest.mark.parametrize("rules", ["onnx", "tflite"])
def test_values_next_to_a_tie_round_as_the_quotient_does(name, rules):
    generator, dtype = np.random.default_rng(0), tk.dtype(name)
    for scale in np.float32([*np.exp(generator.uniform(-20, 20, 20)), 1, 1e-44, 1.2e-38, 3e38]):
        with np.errstate(all="ignore"):
            ties = (np.arange(-300, 300, dtype=np.float32) + 0.5) * scale
            near = (ties.view(np.int32) + np.arange(-12, 13, dtype=np.int32)[:, None]).view(np.float32).ravel()
            huge = np.float32([2**22, 2**23 + 1, 2**31, 1e30, np.inf]) * scale
            # Each has a vector to itself, since one doubtful lane sends its neighbours through the division too.
            x = np.zeros((near.size + 10, 64), np.float32)
            x[:, 5] = np.nan_to_num([*near, *huge, *-huge], posinf=np.inf, neginf=-np.inf)
            quotient = np.float64(x / scale)
        whole = np.rint(quotient) if rules == "onnx" else np.trunc(quotient + np.copysign(0.5, quotient))
        found = tk.quantize(x, name, scale=float(scale), zero_point=3, rules=rules).values
        assert np.array_equal(found.astype(np.int32), np.clip(whole + 3, dtype.min, dtype.max))
