import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorkind as tk
from tensorkind.dtypes import ECOSYSTEMS, SCALARS
from tensorkind.errors import InputError

PACKED = [name for name, dtype in SCALARS.items() if dtype.is_packed]


def bit_by_bit(array, bits):
    rows = np.unpackbits(np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8), axis=1, bitorder="little")
    return np.packbits(rows[:, :bits], bitorder="little")


def test_known_answer():
    assert tk.pack([1, -2, 3], "int4").tobytes() == b"\xe1\x03"
    assert tk.unpack(b"\xe1\x03", "int4", 3).astype(int).tolist() == [1, -2, 3]
    assert tk.pack([-2], "int48").tobytes() == b"\xfe\xff\xff\xff\xff\xff"


@pytest.mark.parametrize("name", PACKED)
@given(count=st.integers(0, 200))
def test_any_count(name, count):
    x = tk.random(name, count, seed=count, edges=True)
    packed = tk.pack(x)
    assert np.array_equal(packed, bit_by_bit(x, SCALARS[name].bits))
    back = tk.unpack(packed, name, x.shape)
    assert (tk.dtype(back.dtype).name, back.tobytes()) == (name, x.tobytes())


@pytest.mark.parametrize("name", ["int1", "int2", "uint4", "float6_e3m2fn", "int48"])
def test_large_and_strided(name):
    x = tk.random(name, (3, 701, 303), seed=0)
    for view in (x, x.T, x[:, :, 2:]):
        packed = tk.pack(view)
        assert np.array_equal(packed, bit_by_bit(view, SCALARS[name].bits))
        assert tk.unpack(packed, name, view.shape).tobytes() == view.tobytes()


@pytest.mark.parametrize("name", [name for name in PACKED if name in ECOSYSTEMS["onnx"].entries])
def test_onnx_packs_the_same(name):
    x = tk.random(name, (3, 7), seed=0)
    assert tk.pack(x).tobytes() == onnx.numpy_helper.from_array(x).raw_data


@pytest.mark.parametrize("name", ["bool", "float32", "bfloat16", "complex64", "uint8x3"])
def test_whole_bytes_are_views(name):
    x = tk.random(name, (2, 3), seed=0)
    packed = tk.pack(x)
    assert packed.tobytes() == x.tobytes()
    assert np.shares_memory(tk.unpack(packed, name, (2, 3)), x)
    assert tk.pack(x.T).tobytes() == x.T.tobytes()


def test_bytes_are_little_endian():
    assert tk.pack(np.array(0x0102, ">i2")).tobytes() == b"\x02\x01"


@pytest.mark.parametrize(("value", "name"), [(8, "int4"), (-1, "uint2"), (2**47, "int48"), (7.5, "float4_e2m1fn")])
def test_out_of_range(value, name):
    with pytest.raises(InputError, match=r"\[2\] is out of range"):
        tk.pack([0, 1, value], name)


def test_wrong_size():
    with pytest.raises(InputError, match="3 bytes; expected 2"):
        tk.unpack(b"abc", "int4", (1, 3))
