import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkind.numerics.explain import explain

STEP = 0.04
LIMITS = (-128 * STEP, 127 * STEP)


def edited(x, index, value):
    y = x.copy()
    y[index] = value(y[index]) if callable(value) else value
    return y


def noisy_border(x):
    y = x + np.random.default_rng(1).uniform(0.5, 1, x.shape).astype(x.dtype) * np.sign(-x)
    y[:, 1:-1, 1:-1] = x[:, 1:-1, 1:-1]
    return y


FAULTS = {
    "factor": lambda x: x * 0.5,
    "factor with offset": lambda x: x * 0.5 + 1,
    "offset": lambda x: x + 0.75,
    "offset by channel": lambda x: x + np.linspace(-1, 1, x.shape[-1], dtype=x.dtype),
    "clipping": lambda x: np.clip(x, -1.2, 1.2),
    "clipping at zero": lambda x: np.maximum(x, 0),
    "permuted-channels": lambda x: x[..., [3, 0, 7, 1, 2, 6, 4, 5]],
    "permuted-channels reversed": lambda x: x[..., ::-1],
    "permuted-axes": lambda x: x.transpose(0, 3, 1, 2),
    "permuted-axes under the same shape": lambda x: x.transpose(0, 3, 1, 2).reshape(x.shape),
    "permuted-axes read in the wrong order": lambda x: x.reshape(1, 8, *x.shape[1:3]).transpose(0, 2, 3, 1),
    "shifted": lambda x: np.pad(x, [(0, 0), (1, 0), (1, 0), (0, 0)])[:, :-1, :-1],
    "shifted back": lambda x: np.roll(x, -1, 2),
    "border": noisy_border,
    "rows": lambda x: edited(x, np.s_[:, 5], lambda part: -part[:, ::-1]),
    "rows of zeros": lambda x: edited(x, np.s_[:, 6:], 0),
    "rows all zero": np.zeros_like,
}


def kinds(*arguments, **options):
    return [cause.kind for cause in explain(*arguments, **options)]


def quantised(x, seed):
    jitter = np.random.default_rng(seed).integers(-1, 2, x.shape) * (np.abs(x) > 0) * (np.abs(x) != np.float32(1.2))
    return (np.clip(np.rint(x / STEP) + jitter, -128, 127) * STEP).astype(np.float32)


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(1, 12, 14, 8)).astype(np.float32)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("setting", ["exact", "float16", "quantised", "large"])
def test_a_planted_fault_is_named_first(x, fault, setting):
    if setting == "large":
        x = np.random.default_rng(0).normal(size=(1, 250, 200, 8)).astype(np.float32)
    actual, options = FAULTS[fault](x), {}
    if setting == "float16":
        actual = actual.astype(np.float16)
    if setting == "quantised":
        actual, options = quantised(actual, 2), {"step": STEP, "limits": LIMITS}
    assert kinds(actual, x, **options)[:1] == [fault.split()[0]]


@given(st.integers(0, 10_000), st.sampled_from([(40,), (6, 9), (1, 5, 5, 3), (1, 10)]), st.sampled_from([1e-3, 0.1, 3]))
def test_noise_has_no_cause(seed, shape, level):
    random = np.random.default_rng(seed)
    x = random.normal(size=shape).astype(np.float32)
    assert explain(x + random.normal(scale=level, size=shape).astype(np.float32), x) == ()
    assert explain(quantised(x, seed), x, step=STEP, limits=LIMITS) == ()
    assert explain(x, x) == ()


def test_one_wrong_value_is_no_pattern(x):
    assert explain(edited(x, (0, 0, 0, 0), 50), x) == ()
    assert explain(x, edited(x, (0, 3, 3, 3), 50)) == ()


def test_a_dropped_bias_shows_through_a_relu(x):
    (cause,) = explain(np.maximum(x, 0), np.maximum(x + np.linspace(-0.5, 1, 8, dtype=np.float32), 0))
    assert cause.kind == "offset"
    assert "axis 3" in cause.text


def test_a_missing_activation(x):
    (cause,) = explain(x * 4, np.clip(x * 4, 0, 6))
    assert "missing ReLU6" in cause.text


def test_nan_is_located_even_in_a_large_tensor():
    x = np.ones((3000, 1000), np.float32)
    (cause,) = explain(edited(x, (2777, 13), np.nan), x)
    assert cause.kind == "nan"
    assert "[2777, 13]" in cause.text


def test_float16_overflow(x):
    with np.errstate(over="ignore"):
        assert kinds((x * 4e4).astype(np.float16), x * 4e4)[:2] == ["float16-overflow", "infinity"]
    assert kinds(edited(x, (0, 0, 0, 0), np.inf), x) == ["infinity"]


def test_saturation_against_overflow():
    x = np.array([1, 500, 2, -1000], np.float32)
    assert (
        kinds(np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn), x.astype(ml_dtypes.float8_e4m3fn))[0] == "clipping"
    )


def test_ties():
    x = np.arange(-40, 40) / 4
    even, away = np.rint(x), np.trunc(x + np.copysign(0.5, x))
    assert kinds(away.astype(np.int8), even.astype(np.int8)) == ["ties"]
    assert kinds(away.astype(np.int8) - 7, even.astype(np.int8) - 7) == ["ties"]
    assert kinds(even * 0.1, away * 0.1, step=0.1) == ["ties"]
    assert kinds(np.trunc(x).astype(np.int8), away.astype(np.int8)) == ["truncation"]
    bits = np.arange(0x3F800000, 0x3FC00000, 0x4000, dtype=np.uint32)
    bits[::3] |= 1 << 31
    rounded_away = ((bits + 0x8000) >> 16).astype(np.uint16).view(ml_dtypes.bfloat16)
    assert kinds(rounded_away, bits.view(np.float32).astype(ml_dtypes.bfloat16)) == ["ties"]


def test_swapped_storage(x):
    assert kinds(x.byteswap(), x) == ["swapped-bytes"]
    codes = np.random.default_rng(0).integers(0, 256, 64, dtype=np.uint8)
    assert kinds(codes << 4 | codes >> 4, codes) == ["swapped-nibbles"]
    nibbles = (codes % 16).astype(ml_dtypes.uint4)
    assert kinds(nibbles.reshape(-1, 2)[:, ::-1].ravel(), nibbles) == ["swapped-nibbles"]


@pytest.mark.parametrize("values", [[], 1.0, ["a"], [True, False], [1j, 2], [np.nan] * 9, [1e308, -1e308, 5, 7]])
def test_odd_tensors_do_not_fail(values):
    array = np.array(values)
    assert explain(array, array) == ()
    assert isinstance(explain(np.ones_like(array), array), tuple)
