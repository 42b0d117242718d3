"""Says why two tensors differ, where their numbers show it. Each cause is a prediction that is tested on them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import permutations, product

import numpy as np

from tensorkind.dtypes import SCALARS, Kind
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.numerics.arrays import Array, ArrayLike, as_array, as_parts, index_of
from tensorkind.numerics.sampled_pair import SampledPair, real

_MAX_PERMUTED_AXES = 5
_MAX_CHANNELS = 2048
_PROBES = 64  # wrong values that a rearrangement is tried on before all are
_FAMILIAR_BOUNDS = (0, 6, -128, 127, 255, -448, 448, -32768, 32767, -65504, 65504)
_CHANCE = 1e-4  # of errors falling into a pattern by accident


@dataclass(frozen=True)
class Cause:
    kind: str
    text: str


def explain(
    actual: ArrayLike, expected: ArrayLike, *, step: float | None = None, limits: tuple[float, float] | None = None
) -> tuple[Cause, ...]:
    """The causes that the numbers bear out, most telling first. The arrays have one size, but may differ in shape.

    For a quantised `actual`, pass real values, its scale as `step`, and its lowest and highest value as `limits`.
    A large tensor is judged on a sample, after one pass that finds its first mismatch.
    """
    arrays = [as_array(actual), as_array(expected)]
    types = [find_dtype(array.dtype) for array in arrays]
    if any(dtype.kind is Kind.STRING for dtype in types):
        return ()
    found, wanted = (
        as_parts(array) if dtype.is_vector or dtype.kind is Kind.COMPLEX else np.atleast_1d(array)
        for array, dtype in zip(arrays, types, strict=True)
    )
    if found.size != wanted.size or not found.size:
        return ()
    with np.errstate(all="ignore"):
        pair = SampledPair(found, wanted, None if step is None else float(np.max(step)), limits)
        # A rearrangement accounts for everything, NaNs included.
        if cause := _first(pair, _swapped_bytes, _swapped_nibbles, _permuted_axes, _rounding):
            return (cause,)
        if not pair.count:
            return ()
        special = tuple(_special_values(pair))
        if cause := _first(pair, _constant, _clipping, _linear, _shifted, _permuted_channels, _channel_offset):
            return (*special, cause)
        return (*special, *filter(None, (_rows(pair), _border(pair))))


def _first(pair: SampledPair, *tests: Callable[[SampledPair], Cause | None]) -> Cause | None:
    return next(filter(None, (test(pair) for test in tests)), None)


def _special_values(pair: SampledPair) -> Iterator[Cause]:
    found, wanted, half = pair.found, pair.wanted, SCALARS["float16"].max
    lost = pair.wrong & ~pair.finite
    if not lost.any():
        return
    for side, other, name in ((found, wanted, ""), (wanted, found, "the expected ")):
        overflowed = np.isinf(side) & np.isfinite(other)
        fitted = np.abs(side[np.isfinite(side)]).max(initial=0) <= half
        if overflowed.any() and fitted and (other * np.sign(side) > 0.99 * half)[overflowed].all():
            yield Cause("float16-overflow", f"{name}values beyond float16's largest, {half:g}, became infinite")
        for dtype in pair.types:
            saturated = ~np.isfinite(other) & (np.abs(side) == dtype.max)
            if dtype.is_float and (saturated == lost).all():
                text = f"{name}values saturate at {dtype.max:g} where the other side overflows ({pair.share(lost)})"
                yield Cause("clipping", text)
                break
    nans = np.isnan(found) != np.isnan(wanted)
    for kind, word, mask in (("nan", "NaN", nans), ("infinity", "an infinity", lost & ~nans)):
        if mask.any():
            at = int(mask.argmax())
            index = list(index_of(pair.positions[at], pair.shape))
            text = f"{word} on one side in {pair.share(mask)}, first at {index}: {found[at]:g}, not {wanted[at]:g}"
            yield Cause(kind, text)


def _swapped_bytes(pair: SampledPair) -> Cause | None:
    found, wanted = pair.stored
    if found.dtype != wanted.dtype or found.itemsize == 1 or pair.count < 1 + (found.itemsize < 4):
        return None
    bits = f"u{found.itemsize}"
    if np.array_equal(found.view(bits), wanted.view(bits).byteswap()):
        return Cause("swapped-bytes", "the bytes of each value are reversed: one side is big-endian")
    return None


def _swapped_nibbles(pair: SampledPair) -> Cause | None:
    cause = Cause("swapped-nibbles", "the two 4-bit values in each byte are swapped")
    found, wanted = pair.stored
    if pair.count < 2:
        return None
    if found.itemsize == wanted.itemsize == 1 and pair.types[0].bits == 8:
        codes = wanted.view(np.uint8)
        if np.array_equal(found.view(np.uint8), codes << 4 | codes >> 4):
            return cause
    narrow = any(dtype.bits == 4 for dtype in pair.types)
    if not narrow and (pair.count < 8 or not (pair.step or len(np.unique(pair.wanted[:4096])) <= 16)):
        return None
    if pair.step and not (pair.limits and np.ptp(pair.limits) < 16 * pair.step):
        return None
    partners = pair.positions ^ 1
    paired = partners < pair.expected.size
    predicted = real(pair.take(pair.expected, np.where(paired, partners, 0)))
    return cause if pair.fits(predicted, where=paired, needs=2) else None


def _rearranges(pair: SampledPair, predict: Callable[[Array], Array], where: Array | None = None) -> bool:
    """Whether `predict`, which maps places in the sample to values, fits. Most candidates fail on a few probes."""
    wrong = np.flatnonzero(pair.wrong if where is None else pair.wrong & where)
    probes = wrong[:: max(1, len(wrong) // _PROBES)]
    closer = pair.distance(real(predict(probes)), pair.found[probes]) < pair.error[probes]
    if not len(probes) or closer.mean() < 0.7:
        return False
    return pair.fits(real(predict(np.arange(len(pair.positions)))), where=where, needs=2 if where is None else 4)


def _permuted_axes(pair: SampledPair) -> Cause | None:
    actual, expected, positions = pair.actual, pair.expected, pair.positions
    if not pair.count:
        return None
    orders = sorted(_orders(expected.shape), key=lambda order: expected.transpose(order).shape != actual.shape)
    for order in orders:
        moved = expected.transpose(order)
        if _rearranges(pair, lambda at, moved=moved: pair.take(moved, positions[at])):  # type: ignore[misc]
            return Cause("permuted-axes", f"transposed: the values are the expected ones {_order_text(order)}")
    for order in _orders(actual.shape):
        # Data that was already in the other order, but was given this shape.
        shape = tuple(actual.shape[axis] for axis in order)
        moved = expected.reshape(shape).transpose(np.argsort(order)) if expected.flags.c_contiguous else expected
        if _rearranges(pair, lambda at, moved=moved: pair.take(moved, positions[at])):  # type: ignore[misc]
            return Cause("permuted-axes", f"transposed: the expected values are these {_order_text(order)}")
    return None


def _orders(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Every order of the axes that moves data. Axes of size 1 stay where they are."""
    moving = [axis for axis, size in enumerate(shape) if size > 1]
    if len(moving) <= _MAX_PERMUTED_AXES:
        for order in list(permutations(moving))[1:]:
            placed = dict(zip(moving, order, strict=True))
            yield tuple(placed.get(axis, axis) for axis in range(len(shape)))


def _order_text(order: tuple[int, ...]) -> str:
    layouts: dict[tuple[int, ...], str] = {(0, 2, 3, 1): " (NCHW to NHWC)", (0, 3, 1, 2): " (NHWC to NCHW)"}
    return f"with the axes in the order {','.join(map(str, order))}{layouts.get(order, '')}"


def _rounding(pair: SampledPair) -> Cause | None:
    """Two tie rules part only on ties, where one of them picks the even neighbour and the other a fixed direction."""
    differs = pair.error > 0
    if not pair.finite[differs].all():
        return None
    if pair.step or all(dtype.is_integer for dtype in pair.types):
        levels = np.stack([pair.found[differs], pair.wanted[differs]]) / (pair.step or 1)
        if np.abs(levels - np.rint(levels)).max(initial=0) > 0.01:
            return None
        found, wanted = np.rint(levels)
    elif pair.types[0] == pair.types[1]:
        sign = 1 << pair.types[0].bits - pair.types[0].is_float
        codes = [side[differs].view(f"u{side.itemsize}") for side in pair.stored]
        found, wanted = ((code & (sign - 1) % 2**64).astype(np.int64) for code in codes)
        found, wanted = found * np.where(codes[0] == found, 1, -1), wanted * np.where(codes[1] == wanted, 1, -1)
    else:
        return None
    if len(found) < 3 or (np.abs(found - wanted) != 1).any() or differs.mean() > 0.9:
        return None
    lead = f"{pair.share(differs)} are one step off"
    sides = ((found, wanted, "here", "in the expected values"), (wanted, found, "in the expected values", "here"))
    for even, other, even_side, other_side in sides:
        # Stored integers have a zero point added, which moves the centre and may change the parity.
        centred = real(even[other < even]).max(initial=-math.inf) <= real(even[other > even]).min(initial=math.inf)
        is_even = (even % 2 == 0).all()
        rules = {
            "away from zero": is_even and (np.abs(other) > np.abs(even)).all(),
            "up": is_even and (other > even).all(),
            "away from the zero point": centred and len(np.unique(even)) >= 8 and np.ptp(even % 2) == 0,
        }
        for rule, holds in rules.items():
            if holds:
                return Cause("ties", f"{lead}, as when ties round to even {even_side} but {rule} {other_side}")
    for smaller, other, side, _ in sides:
        if len(found) >= 16 and (np.abs(smaller) < np.abs(other)).all():
            return Cause("truncation", f"{lead}, always nearer to zero {side}, as when one side truncates")
    return None


def _constant(pair: SampledPair) -> Cause | None:
    found = pair.found
    if pair.count >= 3 and (found == found[0]).all() and np.ptp(pair.wanted) > 2 * pair.noise.max():
        return Cause("rows", f"every {'sampled ' * pair.is_sample}value is {found[0]:g}")
    return None


def _clipping(pair: SampledPair) -> Cause | None:
    finite = pair.finite
    near = 0.51 * (pair.step or 0)
    familiar = np.array(
        [
            *_FAMILIAR_BOUNDS,
            *(pair.limits or ()),
            *(t.max for t in pair.types),
            *(t.min for t in pair.types),
        ],
        float,
    )
    for clamped, free, here in ((pair.found, pair.wanted, True), (pair.wanted, pair.found, False)):
        if not (pair.wrong & finite).any() or np.ptp(clamped[finite]) == 0:
            continue
        low, high = clamped[finite].min(), clamped[finite].max()
        wrong = pair.wrong & finite
        sides = {
            bound: wrong & beyond
            for bound, beyond in ((low, free < low), (high, free > high))
            if (wrong & beyond).any()
        }
        cut = np.logical_or.reduce([*sides.values(), np.zeros_like(wrong)])
        stuck = pair.distance(np.clip(free, low, high), clamped) <= pair.noise
        if cut.sum() < 0.98 * wrong.sum() or not stuck[cut].all():
            continue
        # Any one wrong value at an extreme looks clipped, so a bound must be a familiar one or hold several.
        if not all(np.abs(familiar - bound).min() <= near or np.ptp(free[mask]) > 0 for bound, mask in sides.items()):
            continue
        bounds = " and ".join(f"{bound + 0.0:g}" for bound in sides)
        activation = all(abs(bound) <= near if bound == low else abs(bound - 6) <= near for bound in sides)
        if activation:
            name = "ReLU6" if high in sides else "ReLU"
            whose = f"an extra {name}" if here else f"a missing {name}"
            subject = "values are" if here else "the expected values are"
            return Cause("clipping", f"{subject} clamped at {bounds} ({pair.share(cut)}), as by {whose}")
        extreme = free[cut][np.abs(free[cut]).argmax()]
        subject = "values saturate" if here else "the expected values saturate"
        return Cause("clipping", f"{subject} at {bounds} ({pair.share(cut)}), where the other side reaches {extreme:g}")
    return None


def _unclamped(pair: SampledPair) -> Array:
    """Where neither side sits on a floor or a ceiling, which would hide a factor or an offset."""
    free = pair.finite.copy()
    for side in (pair.found, pair.wanted):
        for bound in (side[pair.finite].min(initial=math.inf), side[pair.finite].max(initial=-math.inf)):
            if np.count_nonzero(side == bound) > max(2, 0.01 * side.size):
                free &= side != bound
    return free if free.mean() >= 0.1 else pair.finite


def _linear(pair: SampledPair) -> Cause | None:
    free = _unclamped(pair)
    found, wanted = pair.found[free], pair.wanted[free]
    if len(found) < 3:
        return None
    offset = float(np.mean(found - wanted))
    if pair.fits(pair.wanted + offset, where=free):
        return Cause("offset", f"every value is off by {offset:+.6g}")
    unit = np.abs(wanted).max()
    factor = float(np.dot(found / unit, wanted / unit) / np.dot(wanted / unit, wanted / unit))
    slope, mean = (np.cov(found / unit, wanted / unit)[0, 1] / np.var(wanted / unit, ddof=1)), wanted.mean()
    for times, plus, needs in ((factor, 0.0, 3), (float(slope), float(found.mean() - slope * mean), 8)):
        rounding = 0.5 * pair.types[0].is_integer + 0.5 * abs(times) * pair.types[1].is_integer
        slack = rounding + max(abs(times) - 1, 0) * pair.noise
        varied = len(np.unique(wanted[:4096])) >= needs // 2 + 1 and abs(times) * np.ptp(wanted) > 4 * np.median(
            slack + (pair.step or 0)
        )
        if varied and pair.fits(pair.wanted * times + plus, where=free, needs=needs, slack=slack):
            inverse = f" (1/{1 / times:.6g})" if abs(times) < 0.2 else ""
            tail = f", plus {plus:.6g}" if plus else ""
            return Cause("factor", f"every value is the expected one times {times:.6g}{inverse}{tail}")
    return None


def _channel_offset(pair: SampledPair) -> Cause | None:
    free = _unclamped(pair)
    for axis, size in enumerate(pair.shape):
        if not 1 < size <= free.sum() // 4:
            continue
        channel = pair.index[axis]
        counts = np.maximum(np.bincount(channel[free], minlength=size), 1)
        offsets = np.bincount(channel[free], (pair.found - pair.wanted)[free], size) / counts
        if pair.fits(pair.wanted + offsets[channel], where=free, needs=4):
            return Cause(
                "offset",
                f"each slice along axis {axis} is off by its own constant, from {offsets.min():.4g} to "
                f"{offsets.max():.4g}, as from a dropped or wrong bias",
            )
        # A layer whose weights are scaled, but not its bias.
        centred = pair.wanted - (np.bincount(channel[free], pair.wanted[free], size) / counts)[channel]
        gain = np.dot(centred[free], (pair.found - pair.wanted)[free]) / np.dot(centred[free], centred[free])
        if gain > -0.9 and pair.fits(pair.wanted + offsets[channel] + gain * centred, where=free, needs=16):
            return Cause(
                "factor", f"the values are {1 + gain:.4g} times the expected ones, apart from a bias along axis {axis}"
            )
    return None


def _shifted(pair: SampledPair) -> Cause | None:
    axes = [axis for axis, size in enumerate(pair.shape) if size >= 3][:_MAX_PERMUTED_AXES]
    groups = [axes[first : first + count] for count in (1, 2, 3) for first in range(len(axes) - count + 1)]
    for group in groups:
        for moves in product((1, -1), repeat=len(group)):
            source, inside = pair.positions, np.ones_like(pair.wrong)
            for axis, move in zip(group, moves, strict=True):
                inside &= pair.index[axis] != (0 if move > 0 else pair.shape[axis] - 1)
                source = source - move * math.prod(pair.shape[axis + 1 :])
            source = source * inside
            if _rearranges(pair, lambda at, source=source: pair.take(pair.expected, source[at]), inside):  # type: ignore[misc]
                where = " and ".join(f"{move:+d} along axis {axis}" for axis, move in zip(group, moves, strict=True))
                return Cause("shifted", f"the values are shifted by {where}, as from other padding or alignment")
    return None


def _permuted_channels(pair: SampledPair) -> Cause | None:
    for axis, size in enumerate(pair.shape):
        stride, others = math.prod(pair.shape[axis + 1 :]), pair.expected.size // size
        if not 1 < size <= _MAX_CHANNELS or (others < 4 and pair.step):
            continue
        # Each channel is matched to the expected one nearest to it at a few places.
        bases = pair.positions - pair.index[axis] * stride
        bases = np.unique(bases[pair.wrong][:: max(1, pair.count // (2 * _PROBES))])
        grid = bases + stride * np.arange(size)[:, None]
        found, wanted = (np.nan_to_num(real(pair.take(side, grid))) for side in (pair.actual, pair.expected))
        distances = np.square(wanted).sum(1) - 2 * found @ wanted.T
        order = np.where(distances.diagonal() <= distances.min(1), np.arange(size), distances.argmin(1))
        source = pair.positions + (order[pair.index[axis]] - pair.index[axis]) * stride
        if len(np.unique(order)) == size and pair.fits(real(pair.take(pair.expected, source)), needs=4):
            how = f"in the order {_listed(order)}"
            if (order == np.arange(size)[::-1]).all():
                how = "reversed" + (", as RGB against BGR" if size == 3 else "")
            return Cause("permuted-channels", f"the slices along axis {axis} are the expected ones {how}")
    return None


def _rows(pair: SampledPair) -> Cause | None:
    candidates = []
    for axis, size in enumerate(pair.shape):
        rows = np.unique(pair.index[axis][pair.wrong])
        within = np.isin(pair.index[axis], rows)
        if within.all():
            continue
        zero = not pair.found[within].any() and pair.count >= 4
        unlikely = within.mean() ** (pair.count - len(rows)) < _CHANCE
        if (zero and (unlikely or rows[-1] - rows[0] < len(rows))) or (
            unlikely and (len(rows) == 1 or within.mean() <= 0.25)
        ):
            candidates.append((not zero, len(rows) / size, axis, rows))
    if not candidates:
        return None
    not_zero, _, axis, rows = min(candidates, key=lambda candidate: candidate[:3])
    place = f"{'index' if len(rows) == 1 else 'indices'} {_listed(rows)} of axis {axis}"
    text = f"the errors are confined to {place}" if not_zero else f"the values at {place} are zero, and the rest agree"
    return Cause("rows", text + " (in a sample)" * pair.is_sample)


def _border(pair: SampledPair) -> Cause | None:
    shape = pair.shape
    axes = [axis for axis, size in enumerate(shape) if size >= 4]
    groups = [axes[first : first + count] for count in (1, 2, 3) for first in range(len(axes) - count + 1)]
    depths = {axis: np.minimum(pair.index[axis], shape[axis] - 1 - pair.index[axis]) for axis in axes}
    best: tuple[float, int, list[int]] | None = None
    for group in groups:
        depth = np.minimum.reduce([depths[axis] for axis in group])
        width = int(depth[pair.wrong].max()) + 1
        area = float(np.mean(depth < width))
        spread = len(group) > 1 or len(shape) > 2 or np.ptp(pair.index[group[0]][pair.wrong]) >= width
        if spread and width <= 3 and area < 0.8 and area**pair.count < _CHANCE and pair.count >= 4:
            best = min(best or (area, width, group), (area, width, group))
    if best is None:
        return None
    _, width, group = best
    place = f"{'axis' if len(group) == 1 else 'axes'} {_listed(np.array(group))}"
    text = f"the errors lie only within {width} of the border along {place}, as from other padding"
    return Cause("border", text + " (in a sample)" * pair.is_sample)


def _listed(numbers: Array) -> str:
    if len(numbers) > 4 and (np.diff(numbers) == 1).all():
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers[:8])) + (f", ... ({len(numbers)} in all)" if len(numbers) > 8 else "")
