import math
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numeric_oracles import (
    FLOATS,
    INTEGERS,
    as_numbers,
    doubles,
)

import tensorkind as tk
from tensorkind.dtypes import SCALARS
from tensorkind.errors import InputError


@pytest.mark.parametrize("name", [*SCALARS, "uint8x3", "float32x4", "bfloat16x1"])
def test_every_type_is_seeded(name):
    first, again, other = (tk.random(name, (9, 11), seed=seed, edges=True) for seed in (1, 1, 2))
    assert (tk.dtype(first.dtype).name, first.shape) == (name, (9, 11))
    same = (lambda x: x.tolist()) if name == "string" else (lambda x: x.tobytes())
    assert same(first) == same(again) != same(other)
    assert tk.random(name, (), seed=0).shape == ()
    assert tk.random(name, (2, 0), seed=0, edges=True).shape == (2, 0)


@pytest.mark.parametrize("name", [*INTEGERS, *FLOATS])
def test_default_ranges(name):
    dtype, values = SCALARS[name], as_numbers(tk.random(name, 2000, seed=0))
    low, high = (dtype.min, dtype.max) if dtype.is_integer else (max(dtype.min, -999.9999), min(dtype.max, 999.9999))
    assert low <= min(values) <= low + (high - low) / 4
    assert (high + low) / 2 < max(values) <= high


@pytest.mark.parametrize("name", ["int4", "uint64", "float32", "bfloat16", "float4_e2m1fn"])
@pytest.mark.parametrize("edges", [False, True])
def test_a_given_range_holds_after_rounding(name, edges):
    values = as_numbers(tk.random(name, 2000, seed=0, low=0.7, high=5.9, edges=edges))
    assert 0.7 <= min(values) < 1.1
    assert 3.9 < max(values) <= 5.9


def test_edges():
    x, limits = tk.random("float16", 200, seed=0, edges=True), np.finfo(np.float16)
    assert {limits.max, limits.min, limits.smallest_subnormal, 2.5, np.inf} <= set(x)
    assert np.isnan(x).any()
    assert set(np.signbit(x[x == 0])) == {False, True}
    assert {-(2**63), 2**63 - 1, 0} <= set(tk.random("int64", 20, seed=0, edges=True).tolist())


@pytest.mark.parametrize(("name", "low", "high"), [("int8", 0.2, 0.8), ("uint8", -5, -1), ("float4_e2m1fn", 4.5, 5.5)])
def test_an_empty_range(name, low, high):
    with pytest.raises(InputError, match=f"No {name} value"):
        tk.random(name, 1, seed=0, low=low, high=high)


def check_stats(result, numbers):
    finite = [number for number in numbers if math.isfinite(number)]
    assert (result.count, result.zeros) == (len(numbers), numbers.count(0))
    assert (result.nans, result.infinities) == (sum(map(math.isnan, numbers)), sum(map(math.isinf, numbers)))
    if not finite:
        assert all(map(math.isnan, (result.min, result.max, result.mean, result.std)))
        return
    assert (result.min, result.max) == (min(finite), max(finite))
    assert result.mean == pytest.approx(statistics.mean(finite), abs=1e-13 * max(map(abs, finite)) + 1e-322)
    assert result.std == pytest.approx(statistics.stdev(finite) if finite[1:] else 0, rel=1e-9, abs=1e-322)


@pytest.mark.parametrize(
    "name", ["bool", "int4", "uint8", "int32", "int64", "uint64", "float8_e8m0fnu", "bfloat16", "float64"]
)
def test_stats_of_each_kind(name):
    x = tk.random(name, 333, seed=0, edges=True)
    check_stats(tk.stats(x), as_numbers(x))


@given(st.lists(st.floats(width=32), max_size=50), st.lists(st.floats(width=32), max_size=50))
def test_stats_merge(first, second):
    check_stats(tk.stats(np.float32(first)).merge(tk.stats(np.float32(second))), first + second)


@pytest.mark.parametrize(
    "numbers", [[1e15 + 1, 1e15 + 2, 1e15 + 4], [2**62 + 1, 2**62 + 2], [1e-200, 3e-200], [1e308, -1e308]]
)
def test_the_deviation_survives_extreme_values(numbers):
    check_stats(tk.stats(numbers), numbers)


def test_stats_of_large_strided_arrays_and_vectors():
    x = np.random.default_rng(0).normal(1e4, 1, (1500, 1000)).astype(np.float32)
    for view in (x, x.T[::2], tk.as_vectors(x.reshape(-1, 4))):
        numbers, result = doubles(x if view.dtype.names else view), tk.stats(view)
        assert (result.count, result.min, result.max) == (numbers.size, numbers.min(), numbers.max())
        assert (result.mean, result.std) == pytest.approx((numbers.mean(), numbers.std(ddof=1)), rel=1e-10)
