import numpy as np
import pytest

import tensorkind as tk


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, and must leave no temporary file in it."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    assert not list(tmp_path.rglob(".tensorkind-*"))


@pytest.fixture(scope="session")
def any_values():
    """Makes an array of random bit patterns, so NaN, infinity, subnormals and the extremes all turn up."""

    def make(dtype, shape, seed=0):
        dtype, random = tk.dtype(dtype), np.random.default_rng(seed)
        size = int(np.prod(shape))
        if dtype.name == "string":
            texts = ["", "plain", "的 é", '"a", b;\n c\r', "=1+1", "'q", "-1", "// */ ??/", "1]"]
            return np.array(texts, object)[random.integers(len(texts), size=size)].reshape(shape)
        data = random.integers(0, 2 if dtype.name == "bool" else 256, dtype.nbytes(size), dtype=np.uint8)
        return tk.unpack(data, dtype, shape)

    return make


@pytest.fixture(scope="session")
def assert_same():
    """The same type, shape and bits. With text=True, one NaN is as good as another."""

    def check(found, wanted, text=False):
        dtype = tk.dtype(wanted.dtype)
        assert (tk.dtype(found.dtype), found.shape) == (dtype, wanted.shape)
        if dtype.name == "string":
            assert found.tolist() == wanted.tolist()
        elif text and dtype.float_format:
            part = f"float{dtype.bits // 2}" if dtype.kind == "complex" else dtype.scalar
            with np.errstate(all="ignore"):
                a, b = (np.ravel(x).view(tk.dtype(part).numpy).astype(np.float64) for x in (found, wanted))
            assert list(map(repr, a.tolist())) == list(map(repr, b.tolist()))
        else:
            assert tk.pack(found).tobytes() == tk.pack(wanted).tobytes()

    return check
