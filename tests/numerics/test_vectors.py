import numpy as np
import pytest
from numeric_oracles import (
    assert_same,
    every_code,
)

import tensorkind as tk
from tensorkind.errors import DTypeError


@pytest.mark.parametrize("lanes", [1, 2, 3, 4])
def test_vectors_are_views(lanes):
    x = np.arange(6 * lanes, dtype=np.int16).reshape(2, 3, lanes)
    vectors = tk.as_vectors(x)
    assert (tk.dtype(vectors.dtype).name, vectors.shape, vectors.itemsize) == (f"int16x{lanes}", (2, 3), 2 * lanes)
    assert np.shares_memory(vectors, x)
    assert np.array_equal(vectors["x"], x[..., 0])
    assert np.array_equal(tk.as_lanes(vectors.T), x.swapaxes(0, 1))
    assert np.array_equal(tk.as_lanes(tk.as_vectors(x[..., ::-1])), x[..., ::-1])


def test_lanes_print_as_numbers():
    assert tk.format_value(tk.as_vectors(np.int8([65, 2, 3, -4]))) == "(65, 2, 3, -4)"
    assert tk.format_value(tk.as_vectors(np.float32([[0.1]]))[0]) == "(0.1)"


def test_five_lanes_are_refused():
    with pytest.raises(DTypeError, match="1 to 4"):
        tk.as_vectors(np.zeros(5))


@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "uint16"])
def test_every_texture_value_round_trips(name):
    x, highest = every_code(name), np.iinfo(name).max
    real = tk.normalize(x)
    assert_same(real, np.maximum(x / highest, -1).astype(np.float32))
    assert np.array_equal(tk.denormalize(real, name), np.maximum(x.astype(int), -highest))


def test_the_rules_differ_at_the_minimum_and_in_rounding():
    assert tk.normalize(np.int8(-128)) == -1
    assert tk.normalize(np.int8(-128), rule="plain") == np.float32(-128) / np.float32(127)
    x = np.float32([0.999, -2, 2, -0.999])
    assert tk.denormalize(x, "int8").tolist() == [127, -127, 127, -127]
    assert tk.denormalize(x, "int8", rule="plain").tolist() == [126, -128, 127, -126]
    assert tk.denormalize(np.float32([1, 0.5]), "uint32", rule="plain").tolist() == [2**32 - 1, 2**31]


def test_vectors_normalise_per_lane():
    pixels = tk.as_vectors(np.uint8([[0, 255, 51, 255]]))
    real = tk.normalize(pixels, "float16")
    assert tk.dtype(real.dtype).name == "float16x4"
    assert tk.format_value(real[0]) == "(0.0, 1.0, 0.2, 1.0)"
    assert tk.compare(tk.denormalize(real, "uint8"), pixels).identical
