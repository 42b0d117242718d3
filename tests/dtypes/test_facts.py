"""Derived facts, against ml_dtypes, NumPy and brute force."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorkind as tk
from tensorkind.dtypes import SCALARS

FLOATS = [t for t in SCALARS.values() if t.is_float]
INTEGERS = [t for t in SCALARS.values() if t.is_integer]
SMALL = [t for t in (*FLOATS, *INTEGERS) if t.bits <= 16]


def test_every_float_of_ml_dtypes_is_declared():
    assert {name for name in ml_dtypes.__all__ if "float" in name} <= SCALARS.keys()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_limits(dtype):
    info, layout = ml_dtypes.finfo(dtype.numpy), dtype.float_format
    assert (dtype.bits, dtype.min, dtype.max, dtype.eps) == (
        info.bits,
        float(info.min),
        float(info.max),
        float(info.eps),
    )
    assert (layout.smallest_normal, layout.smallest_positive) == (float(info.tiny), float(info.smallest_subnormal))


@pytest.mark.parametrize("dtype", [t for t in INTEGERS if t.name != "int48"], ids=str)
def test_integer_limits(dtype):
    info = ml_dtypes.iinfo(dtype.numpy)
    assert (dtype.bits, dtype.min, dtype.max) == (info.bits, info.min, info.max)


def every_value(dtype):
    with np.errstate(invalid="ignore"):
        return np.arange(1 << dtype.bits, dtype=f"u{dtype.numpy.itemsize}").view(dtype.numpy).astype(np.float64)


@pytest.mark.parametrize("source", SMALL, ids=str)
def test_lossless_means_that_every_value_exists_in_the_target(source):
    def patterns(dtype):
        values = every_value(dtype)
        return np.where(np.isnan(values), np.nan, values).view(np.uint64)

    for target in SMALL:
        assert source.is_lossless_to(target) == np.isin(patterns(source), patterns(target)).all(), target


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("int32", "float32", False),
        ("int32", "float64", True),
        ("int48", "float64", True),
        ("int64", "float64", False),
        ("uint32", "int48", True),
        ("float32", "complex64", True),
        ("complex64", "float64", False),
        ("bool", "uint2", True),
        ("string", "float32", False),
        ("int8x4", "int16x4", True),
        ("int8x4", "int16x2", False),
    ],
)
def test_lossless_among_wide_types(source, target, expected):
    assert tk.dtype(source).is_lossless_to(tk.dtype(target)) is expected


@pytest.mark.parametrize(
    ("name", "storage", "compute", "accumulator"),
    [
        ("int4", "int8", "int32", "int32"),
        ("int16", "int16", "int32", "int48"),
        ("int48", "int64", "int64", "int64"),
        ("uint32", "uint32", "int64", "int64"),
        ("bfloat16", "uint16", "float32", "float32"),
        ("float4_e2m1fn", "uint8", "float32", "float32"),
        ("uint8x4", "uint8x4", "int32x4", "int32x4"),
    ],
)
def test_related_types(name, storage, compute, accumulator):
    dtype = tk.dtype(name)
    assert (dtype.storage.name, dtype.compute.name, dtype.accumulator.name) == (storage, compute, accumulator)


@given(st.sampled_from([*FLOATS, *INTEGERS]), st.integers(0, 99))
def test_byte_size_is_what_packing_gives(dtype, count):
    assert dtype.nbytes(count) == tk.pack(np.ones(count, dtype.numpy), dtype).size


def test_quantized_range():
    assert tk.dtype("int4").quantized_range() == (-8, 7)
    assert tk.dtype("int4").quantized_range(narrow=True) == (-7, 7)
    assert (tk.dtype("uint8").qmin, tk.dtype("uint8").qmax) == (0, 255)


def test_descriptor():
    spec = tk.TensorSpec(tk.dtype("int8"), ("batch", None, 3), quantization=tk.Quantization(0.5, -1))
    assert spec.is_anonymous and spec.required and spec.size is None
    assert spec.accepts_shape((7, 0, 3)) and not spec.accepts_shape((7, 3))
    assert str(spec) == "int8[batch,?,3] (scale 0.5, zero point -1)"


def test_one_bit_integers_are_not_hips_vectors():
    assert (tk.dtype("uint1").numpy, tk.dtype("int1").min) == (ml_dtypes.uint1, ml_dtypes.iinfo(ml_dtypes.int1).min)
    assert tk.dtype("uint1", "hip").name == "uint32x1"
