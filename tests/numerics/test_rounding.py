"""Casts against gfloat, ml_dtypes and exact fractions."""

import gfloat
import numpy as np
import pytest
from gfloat import formats
from numeric_oracles import (
    FLOATS,
    INTEGERS,
    MODES,
    NARROW_FLOATS,
    as_numbers,
    assert_same,
    doubles,
    every_code,
    exact_cast,
    run_onnx,
    ties_and_neighbours,
)

import tensorkind as tk
from tensorkind.dtypes import SCALARS

GFLOAT_FORMATS = {
    "float4_e2m1fn": formats.format_info_ocp_e2m1,
    "float6_e2m3fn": formats.format_info_ocp_e2m3,
    "float6_e3m2fn": formats.format_info_ocp_e3m2,
    "float8_e4m3fn": formats.format_info_ocp_e4m3,
    "float8_e5m2": formats.format_info_ocp_e5m2,
    "float8_e8m0fnu": formats.format_info_ocp_e8m0,
    "float16": formats.format_info_binary16,
    "bfloat16": formats.format_info_bfloat16,
}
GFLOAT_MODES = dict(
    zip(MODES, ["TiesToEven", "TiesToAway", "TowardZero", "TowardPositive", "TowardNegative"], strict=True)
)
REAL_TYPES = ["bool", *INTEGERS, *FLOATS]


def by_table(x, name, mode):
    """Rounds by searching ml_dtypes' table of the type's values, and saturates."""
    table = doubles(every_code(name))[: SCALARS[name].float_format.max_code + 1]
    size = np.clip(np.abs(doubles(x)), table[0], table[-1])
    above = np.searchsorted(table, size)
    below = np.where(table[above] == size, above, above - 1)
    middle = (table[below] + table[above]) / 2
    grows = {
        "nearest_even": (size > middle) | ((size == middle) & (above % 2 == 0)),
        "nearest_away": size >= middle,
        "toward_zero": False,
        "up": x > 0,
        "down": x < 0,
    }[mode]
    rounded = np.copysign(table[np.where(grows, above, below)], x)
    return rounded if SCALARS[name].float_format.has_negative_zero else rounded + 0.0


@pytest.mark.parametrize("name", [name for name in [*NARROW_FLOATS, *INTEGERS] if SCALARS[name].bits <= 16])
def test_every_code_decodes(name):
    codes = every_code(name)
    assert_same(tk.cast(codes, "float32"), codes)
    if name in GFLOAT_FORMATS:
        assert_same(tk.cast(codes, "float64"), gfloat.decode_ndarray(GFLOAT_FORMATS[name], np.arange(codes.size)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_every_tie_and_its_neighbours(name, source, mode):
    x = ties_and_neighbours(name, source)
    assert_same(tk.cast(x, name, rounding=mode, overflow="saturate"), by_table(x, name, mode), x)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", GFLOAT_FORMATS)
def test_ties_and_overflow_match_gfloat(name, mode):
    layout = SCALARS[name].float_format
    x = ties_and_neighbours(name, np.float64)
    x = x if layout.has_zero else x[x >= layout.min]  # below that, gfloat gives values that e8m0 does not have
    overflow = "infinity" if layout.has_infinity else "nan" if layout.has_nan else "saturate"
    expected = gfloat.round_ndarray(GFLOAT_FORMATS[name], x, gfloat.RoundMode[GFLOAT_MODES[mode]], not layout.has_nan)
    assert_same(tk.cast(x, name, rounding=mode, overflow=overflow), expected, x)


def check_against_ml_dtypes(x, name):
    with np.errstate(all="ignore"):
        expected = x.astype(SCALARS[name].numpy)
    found = tk.cast(x, name, rules="ml_dtypes")
    unequal = found.view(f"u{found.itemsize}") != expected.view(f"u{found.itemsize}")
    assert_same(found[unequal], expected[unequal], x[unequal])


@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_ml_dtypes_rules(name):
    x = ties_and_neighbours(name, np.float32)
    check_against_ml_dtypes(np.concatenate([x, -x, np.float32([0, -0.0, np.inf, -np.inf, np.nan, -np.nan])]), name)
    check_against_ml_dtypes(ties_and_neighbours(name, np.float64), name)
    check_against_ml_dtypes(np.array([0, 1, -3, 17, 465, 2049, 16973823, 2**62 + 2**54 + 1]), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_every_float32(name):
    chunk = np.arange(1 << 22, dtype=np.uint32)
    for start in range(0, 1 << 32, chunk.size):
        check_against_ml_dtypes((chunk + np.uint32(start)).view(np.float32), name)


@pytest.mark.parametrize("name", [*NARROW_FLOATS, "int8", "uint8", "int32", "bool"])
def test_torch_rules(name):
    torch = pytest.importorskip("torch")
    if not hasattr(torch, name) or name == "float8_e5m3fnu":
        pytest.skip(f"torch 2.13 has no {name}")
    is_later = torch.__version__ >= "2.14"  # the rules are those of 2.13
    inputs = [np.array([0, 1, -3, 300, 465, 2049, 16973823, -(2**40) - 1]), np.array([0.5, 1.5, 2.7, 99.9, -0.0])]
    if name in NARROW_FLOATS:
        subnormal = [] if is_later else [1.2 * 2**-127]
        x = np.concatenate([ties_and_neighbours(name, np.float64), subnormal, [0, -0.0, -2, np.inf, -np.inf, np.nan]])
        inputs += [x, torch.from_numpy(x).float().numpy()]
    for x in inputs:
        given = torch.from_numpy(x).float() if is_later and name in NARROW_FLOATS else torch.from_numpy(x)
        assert_same(tk.cast(x, name, rules="torch"), given.to(getattr(torch, name)).double().numpy(), x)


@pytest.mark.parametrize(
    "name",
    ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float16", "bfloat16"],
)
def test_onnx_rules(name):
    x = np.append(ties_and_neighbours(name, np.float32), np.float32([0, np.inf, np.nan]))
    expected = run_onnx("Cast", [x], name, x.shape, to=SCALARS[name].code("onnx"))
    assert_same(tk.cast(x, name, rules="onnx"), expected, x)


@pytest.mark.parametrize("name", ["int8", "uint16", "int4", "bool"])
def test_onnx_rules_for_integers(name):
    inputs = [np.int32([0, 7, 8, -9, 200, -200, 70000]), np.float32([0, 0.4, 2.7, 6.2])]
    for x in inputs:
        expected = run_onnx("Cast", [x], name, x.shape, to=SCALARS[name].code("onnx"))
        assert_same(tk.cast(x, name, rules="onnx"), expected, x)


def hard_values(name):
    """Finite values of every size, with ties for every precision and their neighbours."""
    dtype = SCALARS[name]
    if name == "bool":
        return np.array([False, True])
    if dtype.bits <= 8:
        values = every_code(name)
        return values[np.isfinite(doubles(values))]
    numbers = [0, dtype.min, dtype.max, 3, 5, 464, 465]
    for top in (7, 8, 15, 16, 24, 25, 31, 32, 47, 53, 54, 62, 63, 64):
        ties = [odd << top - kept for kept in (1, 2, 4, 8, 11, 24, 53) if kept <= top for odd in (0, 1, 3)]
        numbers += [sign * ((1 << top) + tie + nudge) for tie in ties for nudge in (-1, 0, 1) for sign in (1, -1)]
    if dtype.is_float:
        numbers += [number * 2.0**power for number in numbers[3:] for power in (-9, -26, -150, -190)] + [
            0.5,
            -2.5,
            1e300,
        ]
    numbers = list({number for number in numbers if dtype.min <= number <= dtype.max})
    return np.array(numbers, np.float64 if dtype.is_float else dtype.numpy).astype(dtype.numpy)


def check_exactly(source, target, mode):
    x = hard_values(source)
    found = as_numbers(tk.cast(x, target, rounding=mode, overflow="saturate"))
    for number, result in zip(as_numbers(x), found, strict=True):
        assert result == (bool(number) if target == "bool" else exact_cast(number, target, mode)), (number, result)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("int64", "bfloat16"),
        ("int64", "float32"),
        ("uint64", "float64"),
        ("uint32", "float32"),
        ("int32", "float16"),
        ("float64", "float32"),
        ("float64", "uint64"),
        ("float32", "int32"),
        ("float16", "int4"),
    ],
)
def test_wide_types_round_once(source, target, mode):
    check_exactly(source, target, mode)


ZERO_TYPES = [name for name in REAL_TYPES if name != "float8_e8m0fnu"]


@pytest.mark.parametrize("position", range(len(REAL_TYPES)))
def test_every_type_as_source_and_target(position):
    for shift in (3, 17):
        check_exactly(REAL_TYPES[position], ZERO_TYPES[(position + shift) % len(ZERO_TYPES)], MODES[position % 5])


@pytest.mark.slow
@pytest.mark.parametrize("source", REAL_TYPES)
def test_every_pair_of_types(source):
    for position, target in enumerate(ZERO_TYPES):
        check_exactly(source, target, MODES[(position + REAL_TYPES.index(source)) % 5])


@pytest.mark.parametrize(
    ("x", "name", "below", "above"),
    [
        (np.float32(1.03), "float8_e4m3fn", 1, 1.125),
        (np.float32(-0.0007), "float8_e4m3fn", -(2**-9), 0),
        (np.float32(2**-20), "float8_e4m3fn", 0, 2**-9),
        (np.float32(1e-30), "float8_e4m3fn", 0, 2**-9),
        (np.float32(5), "float8_e8m0fnu", 4, 8),
        (np.float64(1.001), "bfloat16", 1, 1.0078125),
        (np.float32(-2.25), "int8", -3, -2),
        (np.int64(2**40 + 2**15), "float32", 2**40, 2**40 + 2**17),
    ],
)
def test_stochastic_rounding_is_unbiased(x, name, below, above):
    count = 1 << 20
    result = doubles(tk.cast(np.full(count, x), name, rounding="stochastic", seed=1))
    assert np.all((result == below) | (result == above))
    chance = (float(x) - below) / (above - below)
    assert abs(np.mean(result == above) - chance) <= 4 * np.sqrt(chance * (1 - chance) / count)


def test_stochastic_rounding_depends_on_seed_and_index_alone():
    x = np.full((1500, 1001), 0.5, np.float32)
    first = tk.cast(x, "int8", rounding="stochastic", seed=1)
    tk.set_threads(1)
    try:
        assert np.array_equal(first, tk.cast(x, "int8", rounding="stochastic", seed=1))
    finally:
        tk.set_threads(None)
    assert np.array_equal(first, tk.cast(np.asfortranarray(x), "int8", rounding="stochastic", seed=1))
    others = [tk.cast(x, "int8", rounding="stochastic", seed=2), *(np.roll(first, lag) for lag in (1, 2, 32, 1024))]
    assert all(abs(np.mean(first == other) - 0.5) < 0.002 for other in others)


def test_stochastic_rounding_keeps_exact_values():
    codes = every_code("float8_e5m2")
    assert_same(
        tk.cast(np.tile(doubles(codes), 100), "float8_e5m2", rounding="stochastic", seed=0), np.tile(codes, 100)
    )
