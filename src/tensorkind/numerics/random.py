"""Seeded random tensors of every type."""

import math
import string
from collections.abc import Callable

import numpy as np

from tensorkind.dtypes import DType, DTypeLike, FloatFormat, Kind
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.errors import InputError
from tensorkind.numerics.arrays import Array, Shape, as_shape, part_type
from tensorkind.numerics.cast import cast

_FLOAT_LIMIT = 1000.0
_EDGE_SHARE = 8  # one value in this many
_LONGEST_WORD = 8
_EDGE_STRINGS = ("", " ", "naïve", "日本語", "🙂", "line\nbreak")


def random(
    dtype: DTypeLike,
    shape: Shape,
    *,
    seed: int,
    low: float | None = None,
    high: float | None = None,
    edges: bool = False,
) -> Array:
    """Uniform values from `low` to `high`, both included; the same for the same seed.

    By default integers span their type, and floats lie within (-1000, 1000) or their type's range. `edges` mixes in
    limits, subnormals, ties, both zeros, infinities and NaN, as far as the type and a given range have them.
    """
    target, sizes = find_dtype(dtype), as_shape(shape)
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed is {seed!r}; expected a whole number that is not negative.")
    generator = np.random.default_rng(seed)
    part = part_type(target)
    count = math.prod(sizes) * (2 if target.kind is Kind.COMPLEX else target.lanes)
    if part.kind is Kind.STRING:
        if low is not None or high is not None:
            raise InputError("Strings have no range; leave low and high out.")
        values, special = _words(generator, count), np.array(_EDGE_STRINGS, object)
    elif part.float_format:
        values, special = _floats(generator, count, part, part.float_format, low, high)
    else:
        values, special = _integers(generator, count, part, low, high)
    if edges and count:
        chosen = min(count, max(special.size, count // _EDGE_SHARE))
        values[generator.choice(count, chosen, replace=False)] = np.resize(generator.permutation(special), chosen)
    return (values if part == target else values.view(target.numpy)).reshape(sizes)


def _no_values(dtype: DType, low: float | None, high: float | None) -> InputError:
    return InputError(
        f"No {dtype} value lies between low={low} and high={high}; expected a range within {dtype.min} to {dtype.max}."
    )


def _words(generator: np.random.Generator, count: int) -> Array:
    letters = generator.choice(list(string.ascii_lowercase), (count, _LONGEST_WORD)).tolist()
    lengths = generator.integers(1, _LONGEST_WORD, count, endpoint=True)
    return np.array(["".join(word[:length]) for word, length in zip(letters, lengths, strict=True)], object)


def _integers(
    generator: np.random.Generator, count: int, dtype: DType, low: float | None, high: float | None
) -> tuple[Array, Array]:
    lowest, highest = (
        dtype.min if low is None else max(low, dtype.min),
        dtype.max if high is None else min(high, dtype.max),
    )
    if not lowest <= highest or (first := math.ceil(lowest)) > (last := math.floor(highest)):
        raise _no_values(dtype, low, high)
    values = generator.integers(first, last, count, dtype.storage.numpy, endpoint=True)
    special = np.array(
        [edge for edge in (first, first + 1, -1, 0, 1, last - 1, last) if first <= edge <= last], values.dtype
    )
    return values.astype(dtype.numpy, copy=False).view(dtype.numpy), special.astype(dtype.numpy)


def _floats(
    generator: np.random.Generator, count: int, dtype: DType, layout: FloatFormat, low: float | None, high: float | None
) -> tuple[Array, Array]:
    limit = math.nextafter(_FLOAT_LIMIT, 0)
    asked = (-limit if low is None else float(low), limit if high is None else float(high))
    lowest, highest = max(asked[0], layout.min), min(asked[1], layout.max)
    if lowest <= highest:
        lowest, highest = _inward(lowest, layout, math.ceil), _inward(highest, layout, math.floor)
    if not lowest <= highest:
        raise _no_values(dtype, *asked)
    values = generator.uniform(lowest / 2, highest / 2, count)  # the whole width could overflow
    values *= 2
    np.clip(values, lowest, highest, out=values)

    tiny, normal = layout.smallest_positive, layout.smallest_normal
    # The halves are ties for integers, and the powers of two ties for each narrower float.
    ties = [0.5, 1.5, 2.5, *(1 + 2.0**-place for place in (2, 3, 4, 8, 11, 24) if place <= layout.mantissa_bits)]
    magnitudes = [0.0, tiny, normal - tiny, normal, 1.0, *ties, layout.max, *[math.inf] * layout.has_infinity]
    floor, ceiling = -math.inf if low is None else lowest, math.inf if high is None else highest
    special = [edge for size in magnitudes for edge in (size, -size) if floor <= edge <= ceiling]
    special += [math.nan] * layout.has_nan if low is None and high is None else [lowest, highest]
    return _rounded(values, dtype), _rounded(np.array(special), dtype)


def _inward(bound: float, layout: FloatFormat, to_whole: Callable[[float], int]) -> float:
    """The nearest value of the format in one direction."""
    step = math.ldexp(layout.eps, max(math.frexp(bound)[1] - 1, layout.min_exponent))
    return to_whole(bound / step) * step


def _rounded(values: Array, dtype: DType) -> Array:
    # NumPy rounds to its own types in one step too, and saves loading a kernel.
    return values.astype(dtype.numpy, copy=False) if dtype.numpy.isbuiltin == 1 else cast(values, dtype)
