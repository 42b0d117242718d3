"""Known answers, overflow, and the kinds of input that a cast takes."""

import gc
from math import inf, nan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numeric_oracles import (
    assert_same,
    doubles,
)

import tensorkind as tk
from tensorkind.errors import DTypeError, InputError


@pytest.mark.parametrize(
    ("x", "name", "options", "expected"),
    [
        ([1 + 2**-8 + 2**-40], "bfloat16", {}, [1.0078125]),
        ([1 + 2**-8 + 2**-40], "bfloat16", {"rules": "torch"}, [1]),
        ([1 + 2**-11 + 2**-40], "float16", {}, [1.0009765625]),
        ([16973823], "bfloat16", {}, [16908288]),
        ([464.0, 465, 1000, -inf], "float8_e4m3fn", {}, [448, 448, 448, -448]),
        ([464.0, 465, 1000, inf], "float8_e4m3fn", {"overflow": "nan"}, [448, nan, nan, nan]),
        ([1e6], "float8_e5m2", {}, [inf]),
        ([1e6], "float8_e5m2", {"rules": "onnx"}, [57344]),
        ([1e6, inf], "float8_e5m2", {"overflow": "nan"}, [nan, inf]),
        ([1.125, 5], "float8_e8m0fnu", {}, [1, 4]),
        ([1.125, 5, 0, inf], "float8_e8m0fnu", {"rules": "onnx"}, [2, 8, 2**-127, 2**127]),
        ([-1.0, -0.0, nan], "float8_e5m3fnu", {}, [0, 0, nan]),
        ([0.5, 2.5, 2.7, 99, -inf], "int4", {}, [0, 2, 3, 7, -8]),
        ([0.5, 2.5, 2.7], "int4", {"rules": "ml_dtypes"}, [0, 2, 2]),
        ([200, -200], "int8", {}, [127, -128]),
        ([200, -200], "int8", {"overflow": "wrap"}, [-56, 56]),
        ([200.0, -200, 2.0**70], "int8", {"overflow": "wrap"}, [-56, 56, 0]),
        ([2**47, -1], "int48", {"overflow": "wrap"}, [-(2**47), -1]),
        ([1e39, -inf, nan], "float32", {}, [inf, -inf, nan]),
        ([1e39, inf], "float32", {"rounding": "toward_zero"}, [np.finfo(np.float32).max, inf]),
        ([inf, nan, 65519.0], "float16", {"overflow": "error"}, [inf, nan, 65504]),
        ([0.0, -0.0, 1e-300], "bool", {}, [0, 0, 1]),
    ],
)
def test_known_answers(x, name, options, expected):
    result = tk.cast(x, name, **options)
    assert tk.dtype(result.dtype).name == name
    assert_same(result, np.array(expected, np.float64))


@pytest.mark.parametrize(
    ("value", "name", "options", "message"),
    [
        (nan, "float4_e2m1fn", {}, "no NaN"),
        (nan, "int32", {}, "no NaN"),
        (nan, "bool", {}, "no NaN"),
        (465.0, "float8_e4m3fn", {"overflow": "error"}, "-448.0 to 448.0"),
        (65520.0, "float16", {"overflow": "error"}, "out of range"),
        (1e39, "bfloat16", {"overflow": "error", "rounding": "toward_zero"}, "out of range"),
        (0.0, "float8_e8m0fnu", {"overflow": "error"}, "out of range"),
        (2.0**63, "int64", {"overflow": "error"}, "out of range"),
        (-1, "uint64", {"overflow": "error"}, "out of range"),
        (inf, "int8", {"overflow": "wrap"}, "out of range"),
        (1j, "float32", {}, "imaginary"),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_the_first_refused_value_is_named(value, name, options, message, order):
    x = np.ones((1100, 1001), type(value), order)
    x[700, 1000] = x[1099, 3] = value
    with pytest.raises(InputError, match=rf"\[700, 1000\].*{message}"):
        tk.cast(x, name, **options)
    assert doubles(tk.cast(x[0, :3], name, **options)).tolist() == [1, 1, 1]


@given(arrays.arrays(np.float32, arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9)), st.data())
def test_any_view_and_byte_order(x, data):
    x = x.astype(data.draw(st.sampled_from(["<f4", ">f4"])))
    view = np.asarray(x[data.draw(arrays.basic_indices(x.shape))])
    view = view.transpose(data.draw(st.permutations(range(view.ndim))))
    with np.errstate(all="ignore"):
        assert_same(tk.cast(view, "float16"), view.astype(np.float16))


LARGE_VIEWS = {
    "whole": lambda x: x,
    "reversed": lambda x: x[::-1, :, ::-1],
    "stepped": lambda x: x.reshape(-1)[::3],
    "transposed": lambda x: x.transpose(2, 0, 1),
    "cut and transposed": lambda x: x[:, 5:].T,
    "broadcast": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1),
}


@pytest.mark.parametrize("layout", LARGE_VIEWS)
def test_large_arrays_of_every_layout(layout):
    x = LARGE_VIEWS[layout](np.random.default_rng(0).standard_normal((7, 401, 613), np.float32))
    expected = x.astype(np.float16)
    assert np.array_equal(tk.cast(x, "float16"), expected)
    assert np.array_equal(tk.cast(x, "float16", out=np.empty(x.shape, np.float16)), expected)


@pytest.mark.parametrize("name", ["uint8", "bfloat16", "float32", "int64"])
@given(shape=st.sampled_from([(131, 257), (5, 41, 99), (2, 17, 30, 33), (9, 1, 7, 300), (70, 3, 811)]), data=st.data())
def test_any_transposition(name, shape, data):
    x = tk.random(name, shape, seed=0).transpose(data.draw(st.permutations(range(len(shape)))))
    x = x[tuple(data.draw(st.sampled_from([np.s_[:], np.s_[:], np.s_[::-1], np.s_[1:]])) for _ in shape)]
    assert tk.pack(x).tobytes() == x.tobytes()
    assert tk.pack(x.astype(x.dtype.newbyteorder())).tobytes() == x.tobytes()


@pytest.mark.parametrize("count", [0, 1, 31, 32, 33, 95])
def test_nothing_is_written_past_the_end(count):
    buffer = np.full(200, 77, np.int8)
    tk.cast(np.ones(count, np.float32), "int8", out=buffer[50 : 50 + count])
    assert buffer.tolist() == [77] * 50 + [1] * count + [77] * (150 - count)


@pytest.mark.parametrize("offset", [0, 1])
def test_results_too_large_for_the_cache(offset):
    x = np.arange(3_000_001, dtype=np.int32)
    assert np.array_equal(tk.cast(x, "float64", out=np.zeros(x.size + offset)[offset:]), x)
    assert np.array_equal(tk.dequantize(tk.Quantized(x, tk.Quantization(1.0)), "float64"), x)


def test_out_may_be_strided_or_overlap():
    x = np.arange(100, dtype=np.float32)
    out = np.zeros(200, np.float16)[::2]
    assert tk.cast(x, "float16", out=out) is out
    assert out.tolist() == list(range(100))
    assert tk.cast(x[:50], "float64", out=x.view(np.float64)).tolist() == list(range(50))


def test_complex_numbers_and_vectors():
    assert tk.cast([1 + 2j, 1e39 - 3j], "complex64").tolist() == [1 + 2j, complex(inf, -3)]
    assert tk.cast(np.array([1 + 2j], ">c16"), "complex32").astype(complex).tolist() == [1 + 2j]
    assert np.array_equal(tk.cast(np.arange(1_000_001), "complex64"), np.arange(1_000_001))
    assert tk.cast(3 + 0j, "int8") == 3
    assert tk.cast([1j, 0j], "bool").tolist() == [True, False]
    vectors = tk.as_vectors(np.float32([[1.5, 300, -1], [2, 3, 4]]))
    assert tk.cast(vectors, "uint8x3").tolist() == tk.cast(vectors, "uint8").tolist() == [(2, 255, 0), (2, 3, 4)]


def test_int48_is_not_taken_for_int64():
    assert tk.cast([2**50], np.dtype(np.int64)) == 2**50
    assert tk.cast([2**50], tk.dtype("int48").numpy) == 2**47 - 1


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "int16", "bool"])
def test_torch_tensors_are_shared(name):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(1.0, 13, requires_grad=True).reshape(3, 4).to(getattr(torch, name)).T[1:]
    array, expected = tk.as_array(tensor), tensor.detach().double().numpy()
    assert array.ctypes.data == tensor.data_ptr()
    out = torch.empty(3, 3, dtype=torch.float64)
    tk.cast(tensor, "float64", out=out)
    del tensor
    gc.collect()
    assert_same(array, expected)
    assert_same(out.numpy(), expected)


def test_any_dlpack_producer():
    class Producer:
        def __dlpack__(self):
            return x.__dlpack__()

    x = np.arange(6.0).reshape(2, 3)[:, ::-1]
    assert np.shares_memory(tk.as_array(Producer()), x)
    assert tk.cast(Producer(), "int8").tolist() == x.tolist()


@pytest.mark.parametrize(
    ("x", "name", "options", "error", "message"),
    [
        (["a"], "int8", {}, DTypeError, "strings"),
        ([[1], [2, 3]], "int8", {}, InputError, "not a tensor"),
        ([2**70], "float32", {}, InputError, "64-bit"),
        (np.ma.array([1], mask=[1]), "int8", {}, InputError, "mask"),
        ([1], "mxfp4", {}, DTypeError, "use quantize"),
        ([1], "int8x2", {}, DTypeError, "lanes"),
        ([1], "int8", {"rounding": "nearest"}, InputError, "nearest_even"),
        ([1], "int8", {"overflow": "nan"}, InputError, "saturate, wrap, error"),
        ([1], "int8", {"rules": "jax"}, InputError, "onnx"),
        ([1], "int8", {"rounding": "stochastic"}, InputError, "seed"),
        ([1], "int8", {"out": np.empty(2, np.int8)}, InputError, "shape"),
        ([1], "int8", {"out": np.empty(1, np.uint8)}, InputError, "expected int8"),
        ([1], "int8", {"out": np.frombuffer(b"a", np.int8)}, InputError, "read-only"),
    ],
)
def test_bad_arguments(x, name, options, error, message):
    with pytest.raises(error, match=message):
        tk.cast(x, name, **options)


@pytest.mark.parametrize("name", ["float16", "float64", "int16", "uint64", "complex64"])
@pytest.mark.parametrize("target", ["float32", "bool", "complex128"])
def test_the_other_byte_order_gives_the_same_values(name, target):
    x = (np.arange(150).reshape(10, 15) * (1j if "complex" in name else 1)).astype(name)
    swapped = x.astype(x.dtype.newbyteorder())
    for view in (np.asarray, np.transpose, lambda array: array[:, ::2]):
        assert np.array_equal(*(tk.cast(view(each), target, rules="torch") for each in (swapped, x)))
