import math
import tracemalloc
from math import inf, nan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorkind as tk
from tensorkind.dtypes import SCALARS
from tensorkind.errors import DTypeError, InputError


def check_against_numpy(result, actual, expected, rtol, atol):
    wide = np.result_type(actual, expected, np.float64)
    with np.errstate(all="ignore"):
        found, wanted = actual.astype(wide), expected.astype(wide)
        wrong = np.argwhere(~np.isclose(found, wanted, rtol, atol, equal_nan=True))
    assert (result.count, result.mismatches, result.ok) == (actual.size, len(wrong), not len(wrong))
    assert result.first_mismatch == (tuple(wrong[0]) if len(wrong) else None)
    assert result.nan_mismatches == np.sum(np.isnan(found) != np.isnan(wanted))
    infinite = (np.isinf(found) | np.isinf(wanted)) & ~np.isnan(found) & ~np.isnan(wanted)
    assert result.inf_mismatches == np.sum(infinite & (found != wanted))
    finite = np.isfinite(found) & np.isfinite(wanted)
    found, wanted = found[finite], wanted[finite]
    error, size = np.abs(found - wanted), np.abs(wanted)
    assert (result.max_abs_error, result.max_rel_error, result.signal_energy, result.error_energy) == pytest.approx(
        (error.max(initial=0), (error[size > 0] / size[size > 0]).max(initial=0), size @ size, error @ error), 1e-11, 0
    )
    if size.any() and found.any() and error.any():
        assert result.snr_db == pytest.approx(10 * math.log10((size @ size) / (error @ error)), abs=1e-9)
        cosine = np.vdot(found, wanted).real / np.linalg.norm(found) / np.linalg.norm(wanted)
        assert result.cosine == pytest.approx(cosine, abs=1e-11)
    if expected.dtype == actual.dtype == np.float32:
        steps = np.maximum(np.spacing(size) * 2**29, 2.0**-149)
        assert result.max_ulp_error == (error / steps).max(initial=0)


FLOAT32 = st.floats(width=32)


@given(st.lists(st.tuples(FLOAT32, FLOAT32) | FLOAT32.map(lambda x: (x, x)), max_size=70), st.integers(0, 70))
def test_any_float32_values_whole_or_merged(pairs, cut):
    actual, expected = np.float32(pairs).reshape(-1, 2).T
    limits = {"rtol": 0.25, "atol": 1e-3}
    check_against_numpy(tk.compare(actual, expected, **limits), actual, expected, **limits)
    merged = tk.compare(actual[:cut], expected[:cut], **limits).merge(
        tk.compare(actual[cut:], expected[cut:], **limits)
    )
    check_against_numpy(merged, actual, expected, **limits)


@pytest.mark.parametrize(
    ("found", "wanted"),
    [
        ("float32", "float32"),
        ("float64", "float64"),
        ("float16", "float32"),
        ("int8", "float64"),
        ("complex64", "complex128"),
        ("float32", "complex64"),
    ],
)
def test_large_arrays_in_any_layout(found, wanted):
    generator = np.random.default_rng(0)
    exact = generator.normal(0, 20, (701, 1003))
    expected = exact.astype(wanted) * (1 + 1e-4j if "complex" in wanted else 1)
    actual = (exact + generator.normal(0, 0.15, exact.shape)).astype(found)
    expected[600, 5:8] = nan, inf, -inf
    for sides in (
        (actual, expected),
        (actual.T, expected.T),
        (actual.T.copy().T, expected),
        (actual[::-2], expected[::2]),
    ):
        check_against_numpy(tk.compare(*sides, rtol=1e-3, atol=0.6), *sides, 1e-3, 0.6)


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, -2.5, 1e30, inf, nan])] * 4), max_size=20))
def test_complex_specials(parts):
    actual, expected = np.float32(parts).reshape(-1, 4).view(np.complex64).T
    result = tk.compare(actual, expected, rtol=0.5)
    wrong = ~np.isclose(actual.astype(complex), expected.astype(complex), 0.5, 0, equal_nan=True)
    assert (result.mismatches, result.nan_mismatches) == (wrong.sum(), np.sum(np.isnan(actual) != np.isnan(expected)))
    assert math.isfinite(result.error_energy)


def test_known_answers():
    assert not tk.compare(np.int64(2**53 + 1), np.int64(2**53)).ok
    assert not tk.compare(nan, 0.0).ok
    assert tk.compare(np.uint8([101]), np.uint8([100])).snr_db == pytest.approx(40)
    assert tk.compare(np.int64(2**53 + 1), 2.0**53).max_abs_error == 1
    assert tk.compare(np.int64(2**63 - 1), np.uint64(2**63)).max_abs_error == 1
    assert tk.compare(np.int64(-1), np.uint64(2**64 - 1)).max_abs_error == 2.0**64
    assert not tk.compare(np.int64(-1), -1 + 2**-53).ok
    assert tk.compare([1.0, 0], [0.0, 0]).snr_db == -inf


@given(st.lists(st.integers(-(2**63) + 5, 2**63 - 6), min_size=1), st.integers(-5, 5))
def test_64_bit_integers_are_exact(values, gap):
    result = tk.compare(np.int64(values) + gap, np.int64(values))
    assert (result.max_abs_error, result.mismatches) == (abs(gap), len(values) * bool(gap))


@pytest.mark.parametrize(
    "name", ["bool", "int4", "int48", "float8_e8m0fnu", "bfloat16", "complex32", "string", "int8x3"]
)
def test_a_tensor_is_identical_to_its_copy(name):
    x = tk.random(name, (3, 7), seed=0, edges=True)
    result = tk.compare(x, x.copy())
    assert (result.ok, result.identical, result.snr_db, result.cosine) == (True, True, inf, 1)
    assert not tk.compare(x, x[::-1]).ok


def test_equal_is_not_identical():
    for sides in ((0.0, -0.0), (np.float32(1), np.float64(1)), (nan, -nan)):
        result = tk.compare(*sides, rtol=0, atol=0)
        assert result.ok
        assert not result.identical


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float8_e4m3fn", "float16", "bfloat16", "float32"])
def test_the_default_tolerance_allows_rounding_to_the_coarser_type(name):
    x = np.random.default_rng(0).standard_normal(999) * np.logspace(-12, 0, 999)
    result = tk.compare(tk.cast(x, name), x)
    assert result.ok
    assert 0.4 < result.max_ulp_error <= 0.5
    assert not tk.compare(tk.cast(x * (1 + 40 * SCALARS[name].eps), name), x).ok


def test_tiny_tensors_are_not_all_alike():
    x = np.float32([1e-8, 2e-8, 3e-8])
    assert not tk.compare(x[::-1], x).ok
    assert tk.compare(np.float32([1, 1e-8]), np.float32([1, 3e-8])).ok
    assert tk.compare(x, np.zeros_like(x)).ok


def test_ulps():
    x = np.float32([1.5, 1e-40, -3e30])
    moved = (x.view(np.int32) + 3).view(np.float32)
    assert tk.compare(moved, x, ulps=3).ok
    assert tk.compare(moved, x, ulps=2.9).mismatches == 3
    assert tk.compare([5, 9], [4, 7], ulps=1).first_mismatch == (1,)
    assert tk.compare([1.7e308], [np.nextafter(1.7e308, 0)]).max_ulp_error == 1


@pytest.mark.parametrize(
    ("kind", "size"), [("f4", 3e38), ("f4", 2.0**-140), ("f8", 1e308), ("f8", 1e-300), ("c16", 1e300)]
)
def test_snr_at_the_limits_of_a_type(kind, size):
    expected = np.full(100, size, kind)
    result = tk.compare(expected / 2, expected)
    for each in (result, result.merge(result), tk.compare(expected * 0, expected * 0).merge(result)):
        assert (each.snr_db, each.cosine) == pytest.approx((20 * math.log10(2), 1))


def test_a_difference_that_overflows_is_a_mismatch():
    assert tk.compare([1.7e308], [-1.7e308]).mismatches == 1
    assert tk.compare([1.7e308], [-1.7e308]).snr_db == pytest.approx(-20 * math.log10(2))


def test_merging_rows_keeps_the_index():
    actual, expected = np.zeros((4, 3)), np.zeros((4, 3))
    actual[3, 1] = 1
    head, tail = tk.compare(actual[:2], expected[:2]), tk.compare(actual[2:], expected[2:])
    assert head.merge(tail) == tk.compare(actual, expected)
    assert tk.compare(0, 0).merge(tail).first_mismatch == (5,)


def test_strings():
    assert tk.compare(np.array([b"a", "é".encode()], object), np.array(["a", "é"])).identical
    assert tk.compare([["a", "b"]], [["a", "c"]]).first_mismatch == (0, 1)
    with pytest.raises(DTypeError, match="strings need strings"):
        tk.compare(["1"], [1])


def test_no_full_size_temporaries():
    x = np.ones((2048, 4096), np.float32)
    tk.compare(x[:1], x[:1])
    tk.set_threads(2)
    tracemalloc.start()
    try:
        assert tk.compare(x[:, ::2], x[:, 1::2]).identical
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 8
    finally:
        tracemalloc.stop()
        tk.set_threads(None)


def test_bad_arguments():
    with pytest.raises(InputError, match=r"\(3,\).*\(1, 3\)"):
        tk.compare(np.ones(3), np.ones((1, 3)))
    for limit in (-1, nan, "1"):
        with pytest.raises(InputError, match="rtol is"):
            tk.compare(1, 1, rtol=limit)


def test_assert_close_says_where_and_how_much():
    tk.assert_close([1.0], [1.0])
    with pytest.raises(AssertionError) as raised:
        tk.assert_close(np.float32([[1, 2.5, nan]]), np.float32([[1, 2, 3]]))
    for part in ("2 of 3", "first at [0, 1]: found 2.5, expected 2.0", "0.5 absolute", "1 with NaN"):
        assert part in str(raised.value)
    with pytest.raises(AssertionError, match=r"\[0\], lane 2: found \(1, 2, 3, 4\), expected \(1, 2, 65, 4\)"):
        tk.assert_close(tk.as_vectors(np.int8([[1, 2, 3, 4]])), tk.as_vectors(np.int8([[1, 2, 65, 4]])))


@pytest.mark.parametrize("size", [1, 2.0**-140, 2.0**-120, 2.0**120])
@pytest.mark.parametrize(("rtol", "atol"), [(0, 0), (0.25, 0), (1e-3, 1e-3), (0, 2.0**-7), (0, inf)])
@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_float32_shortcuts_agree_with_float64(name, rtol, atol, size):
    """Long runs whose errors crowd round the tolerance and the records, where float32 alone would decide wrongly."""
    generator = np.random.default_rng(0)
    expected = np.float32(generator.normal(0, size, 40_000) * (generator.random(40_000) < 0.9))
    edge = rtol * np.abs(expected) + min(atol, 1) * size
    for error in (edge, expected * 3.0, size, np.spacing(expected), generator.normal(0, size / 100, expected.size)):
        for share in (1, 0.002):
            with np.errstate(all="ignore"):
                actual = tk.cast(expected + np.float64(error) * (generator.random(expected.size) < share), name)
            actual[generator.integers(0, actual.size, 3)] = nan, inf, 0
            actual[30_000] = np.nextafter(actual[30_000], actual.dtype.type(inf))
            limits = {"rtol": rtol, "atol": atol * size}
            result = tk.compare(actual, expected, **limits)
            wide = tk.compare(actual.astype(np.float64), expected, **limits)
            for field in ("mismatches", "first_mismatch", "nan_mismatches", "inf_mismatches", "max_abs_error"):
                assert getattr(result, field) == getattr(wide, field)
            assert result.max_rel_error == pytest.approx(wide.max_rel_error, rel=1e-15, abs=0)
            assert result.energies == pytest.approx(wide.energies, rel=1e-11, abs=0)
            if name == "float32":
                assert result.max_ulp_error == wide.max_ulp_error


def test_one_bit_far_into_a_tensor_ends_identity():
    x = np.tile(np.float32([1, 0]), 5000)
    y = x.copy()
    assert tk.compare(y, x).identical
    y[7001] = -0.0
    assert not tk.compare(y, x).identical


def test_cosine_of_very_unequal_magnitudes():
    x = np.random.default_rng(0).standard_normal(10_000, np.float32)
    x[:256] *= 1e-3
    y = x * np.float32(2.0**-40)
    y[:8] = 0
    x[:8] = 100  # sets records that nothing later reaches
    y[8] = -x[8] * 1e-9
    x[8] *= 1e-12
    check_against_numpy(tk.compare(y, x, rtol=0, atol=0), y, x, 0, 0)


def test_many_strings():
    def words():
        return np.array([f"word {number} {'é字'[number % 2]}" for number in range(4000)], object)

    changed = words()
    changed[[5, 3000]] = "", "word"
    assert tk.compare(words()[::2], words()[::2]).identical
    assert (tk.compare(changed, words()).mismatches, tk.compare(changed, words()).first_mismatch) == (2, (5,))
    changed[7] = changed[7].encode()
    assert tk.compare(changed, words()).mismatches == 2
    changed[9] = 9
    with pytest.raises(DTypeError, match="expected str or bytes"):
        tk.compare(changed, changed)


def test_strings_of_every_kind_and_nothing_else():
    words = np.array(["a", "bb", "é"], object)
    forms = [words, words.astype("U"), words.astype("T"), np.array([word.encode() for word in words], object)]
    for left in (*forms, forms[-1].astype("S"), np.array(["a", b"bb", "é"], object)):
        for right in forms:
            assert tk.compare(left, right).identical
            assert tk.compare(left[[0, 0, 2]], right).first_mismatch == (1,)
    for stranger in (1, None, np.arange(2)):
        mixed = words.copy()
        mixed[1] = stranger
        for sides in ((mixed, words), (words, mixed), (mixed, mixed)):
            with pytest.raises(DTypeError, match="expected str or bytes"):
                tk.compare(*sides)
