from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numeric_oracles import (
    round_fraction,
    run_litert,
)

import tensorkind as tk
from tensorkind.errors import InputError

INT32 = st.integers(-(2**31), 2**31 - 1)


def test_known_answers():
    assert tk.rescale(3, 2**30, 33) == 0
    assert tk.rescale([-4, 4], 2**30, 33).tolist() == [0, 1]
    assert tk.rescale(3, 2**30, 33, rounding="double") == 1
    assert tk.multiplier_and_shift(0.125) == (2**30, 33)
    assert tk.multiplier_and_shift(0.75, bits=16) == (3 << 13, 15)
    assert tk.multiplier_and_shift(1 - 2**-33) == (2**30, 30)
    assert tk.multiplier_and_shift(2**-32) == (2**30, 62)
    assert tk.multiplier_and_shift(2**-33) == tk.multiplier_and_shift(0) == (0, 31)
    assert tk.rescale([2**47 - 1, -(2**47)], 2**15 - 1, 40).tolist() == [4194176, -4194176]


@given(st.lists(INT32, min_size=1), st.integers(2**30, 2**31 - 1), st.integers(32, 62))
def test_double_rounding_is_a_high_multiply_and_a_rounding_shift(values, multiplier, shift):
    high = [(value * multiplier + 2**30) >> 31 for value in values]
    expected = [round_fraction(Fraction(value, 2 ** (shift - 31)), "nearest_away") for value in high]
    assert tk.rescale(values, multiplier, shift, rounding="double").tolist() == expected


@pytest.mark.parametrize("scale", [0.25, 0.0371, 0.9, 3.7])
def test_litert_requantises_the_same(scale):
    x = np.arange(-128, 128, dtype=np.int8)
    expected = run_litert("QUANTIZE", [(x, scale, 5, None), (x, 1.0, -3, None)])
    parameters = tk.multiplier_and_shift(np.float32(scale))
    found = tk.rescale(x, *parameters, "int8", rounding="double", input_zero_point=5, output_zero_point=-3)
    assert found.tolist() == expected.tolist()


def test_litert_fully_connected_rounds_once():
    x, weights = tk.random("int8", (500, 2), seed=0), tk.random("int8", (3, 2), seed=1, low=-9, high=9)
    scales = np.float32([0.125, 0.0371, 0.3])
    result = np.zeros((500, 3), np.int8)
    expected = run_litert("FULLY_CONNECTED", [(x, 1.0, 0, None), (weights, scales, [0] * 3, 0), (result, 1.0, 4, None)])
    sums = x.astype(np.int32) @ weights.T
    assert np.array_equal(
        tk.rescale(sums, *tk.multiplier_and_shift(scales), "int8", rounding="single_away", output_zero_point=4, axis=1),
        expected,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((1, -1, 31), "multiplier"), ((1, 1, 63), "2 to 62"), ((2**40, 2**30, 31), "16-bit"), ((2**50, 1, 31), "x holds")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        tk.rescale(*arguments)


@pytest.mark.parametrize("scale", [-1, np.nan, np.inf, 2.0**30])
def test_bad_scales(scale):
    with pytest.raises(InputError, match="A scale is"):
        tk.multiplier_and_shift(scale)
