"""Says why two tensors differ, where their numbers show it. Each cause is a prediction that is tested on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import permutations, product

import numpy as np

from tensorkind.dtypes import SCALARS, Kind
from tensorkind.dtypes import dtype as find_dtype
from tensorkind.numerics.arrays import Array, ArrayLike, as_array, as_parts, index_of
from tensorkind.numerics.evidence import Evidence, real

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
        evidence = Evidence(found, wanted, None if step is None else float(np.max(step)), limits)
        # A rearrangement accounts for everything, NaNs included.
        if cause := _first(evidence, _swapped_bytes, _swapped_nibbles, _permuted_axes, _rounding):
            return (cause,)
        if not evidence.count:
            return ()
        special = tuple(_special_values(evidence))
        if cause := _first(evidence, _constant, _clipping, _linear, _shifted, _permuted_channels, _channel_offset):
            return (*special, cause)
        return (*special, *filter(None, (_rows(evidence), _border(evidence))))


def _first(evidence: Evidence, *tests: Callable[[Evidence], Cause | None]) -> Cause | None:
    return next(filter(None, (test(evidence) for test in tests)), None)


def _special_values(evidence: Evidence) -> Iterator[Cause]:
    found, wanted, half = evidence.found, evidence.wanted, SCALARS["float16"].max
    lost = evidence.wrong & ~evidence.finite
    if not lost.any():
        return
    for side, other, name in ((found, wanted, ""), (wanted, found, "the expected ")):
        overflowed = np.isinf(side) & np.isfinite(other)
        fitted = np.abs(side[np.isfinite(side)]).max(initial=0) <= half
        if overflowed.any() and fitted and (other * np.sign(side) > 0.99 * half)[overflowed].all():
            yield Cause("float16-overflow", f"{name}values beyond float16's largest, {half:g}, became infinite")
        for dtype in evidence.types:
            saturated = ~np.isfinite(other) & (np.abs(side) == dtype.max)
            if dtype.is_float and (saturated == lost).all():
                text = f"{name}values saturate at {dtype.max:g} where the other side overflows ({evidence.share(lost)})"
                yield Cause("clipping", text)
                break
    nans = np.isnan(found) != np.isnan(wanted)
    for kind, word, mask in (("nan", "NaN", nans), ("infinity", "an infinity", lost & ~nans)):
        if mask.any():
            at = int(mask.argmax())
            index = list(index_of(evidence.positions[at], evidence.shape))
            text = f"{word} on one side in {evidence.share(mask)}, first at {index}: {found[at]:g}, not {wanted[at]:g}"
            yield Cause(kind, text)


def _swapped_bytes(evidence: Evidence) -> Cause | None:
    found, wanted = evidence.stored
    if found.dtype != wanted.dtype or found.itemsize == 1 or evidence.count < 1 + (found.itemsize < 4):
        return None
    bits = f"u{found.itemsize}"
    if np.array_equal(found.view(bits), wanted.view(bits).byteswap()):
        return Cause("swapped-bytes", "the bytes of each value are reversed: one side is big-endian")
    return None


def _swapped_nibbles(evidence: Evidence) -> Cause | None:
    cause = Cause("swapped-nibbles", "the two 4-bit values in each byte are swapped")
    found, wanted = evidence.stored
    if evidence.count < 2:
        return None
    if found.itemsize == wanted.itemsize == 1 and evidence.types[0].bits == 8:
        codes = wanted.view(np.uint8)
        if np.array_equal(found.view(np.uint8), codes << 4 | codes >> 4):
            return cause
    narrow = any(dtype.bits == 4 for dtype in evidence.types)
    if not narrow and (evidence.count < 8 or not (evidence.step or len(np.unique(evidence.wanted[:4096])) <= 16)):
        return None
    if evidence.step and not (evidence.limits and np.ptp(evidence.limits) < 16 * evidence.step):
        return None
    partners = evidence.positions ^ 1
    paired = partners < evidence.expected.size
    predicted = real(evidence.take(evidence.expected, np.where(paired, partners, 0)))
    return cause if evidence.fits(predicted, where=paired, needs=2) else None


def _rearranges(evidence: Evidence, predict: Callable[[Array], Array], where: Array | None = None) -> bool:
    """Whether `predict`, which maps places in the sample to values, fits. Most candidates fail on a few probes."""
    wrong = np.flatnonzero(evidence.wrong if where is None else evidence.wrong & where)
    probes = wrong[:: max(1, len(wrong) // _PROBES)]
    closer = evidence.distance(real(predict(probes)), evidence.found[probes]) < evidence.error[probes]
    if not len(probes) or closer.mean() < 0.7:
        return False
    return evidence.fits(
        real(predict(np.arange(len(evidence.positions)))), where=where, needs=2 if where is None else 4
    )


def _permuted_axes(evidence: Evidence) -> Cause | None:
    actual, expected, positions = evidence.actual, evidence.expected, evidence.positions
    if not evidence.count:
        return None
    orders = sorted(_orders(expected.shape), key=lambda order: expected.transpose(order).shape != actual.shape)
    for order in orders:
        moved = expected.transpose(order)
        if _rearranges(evidence, lambda at, moved=moved: evidence.take(moved, positions[at])):  # type: ignore[misc]
            return Cause("permuted-axes", f"transposed: the values are the expected ones {_order_text(order)}")
    for order in _orders(actual.shape):
        # Data that was already in the other order, but was given this shape.
        shape = tuple(actual.shape[axis] for axis in order)
        moved = expected.reshape(shape).transpose(np.argsort(order)) if expected.flags.c_contiguous else expected
        if _rearranges(evidence, lambda at, moved=moved: evidence.take(moved, positions[at])):  # type: ignore[misc]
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


def _rounding(evidence: Evidence) -> Cause | None:
    """Two tie rules part only on ties, where one of them picks the even neighbour and the other a fixed direction."""
    differs = evidence.error > 0
    if not evidence.finite[differs].all():
        return None
    if evidence.step or all(dtype.is_integer for dtype in evidence.types):
        levels = np.stack([evidence.found[differs], evidence.wanted[differs]]) / (evidence.step or 1)
        if np.abs(levels - np.rint(levels)).max(initial=0) > 0.01:
            return None
        found, wanted = np.rint(levels)
    elif evidence.types[0] == evidence.types[1]:
        sign = 1 << evidence.types[0].bits - evidence.types[0].is_float
        codes = [side[differs].view(f"u{side.itemsize}") for side in evidence.stored]
        found, wanted = ((code & (sign - 1) % 2**64).astype(np.int64) for code in codes)
        found, wanted = found * np.where(codes[0] == found, 1, -1), wanted * np.where(codes[1] == wanted, 1, -1)
    else:
        return None
    if len(found) < 3 or (np.abs(found - wanted) != 1).any() or differs.mean() > 0.9:
        return None
    lead = f"{evidence.share(differs)} are one step off"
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


def _constant(evidence: Evidence) -> Cause | None:
    found = evidence.found
    if evidence.count >= 3 and (found == found[0]).all() and np.ptp(evidence.wanted) > 2 * evidence.noise.max():
        return Cause("rows", f"every {'sampled ' * evidence.is_sample}value is {found[0]:g}")
    return None


def _clipping(evidence: Evidence) -> Cause | None:
    finite = evidence.finite
    near = 0.51 * (evidence.step or 0)
    familiar = np.array(
        [
            *_FAMILIAR_BOUNDS,
            *(evidence.limits or ()),
            *(t.max for t in evidence.types),
            *(t.min for t in evidence.types),
        ],
        float,
    )
    for clamped, free, here in ((evidence.found, evidence.wanted, True), (evidence.wanted, evidence.found, False)):
        if not (evidence.wrong & finite).any() or np.ptp(clamped[finite]) == 0:
            continue
        low, high = clamped[finite].min(), clamped[finite].max()
        wrong = evidence.wrong & finite
        sides = {
            bound: wrong & beyond
            for bound, beyond in ((low, free < low), (high, free > high))
            if (wrong & beyond).any()
        }
        cut = np.logical_or.reduce([*sides.values(), np.zeros_like(wrong)])
        stuck = evidence.distance(np.clip(free, low, high), clamped) <= evidence.noise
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
            return Cause("clipping", f"{subject} clamped at {bounds} ({evidence.share(cut)}), as by {whose}")
        extreme = free[cut][np.abs(free[cut]).argmax()]
        subject = "values saturate" if here else "the expected values saturate"
        return Cause(
            "clipping", f"{subject} at {bounds} ({evidence.share(cut)}), where the other side reaches {extreme:g}"
        )
    return None


def _unclamped(evidence: Evidence) -> Array:
    """Where neither side sits on a floor or a ceiling, which would hide a factor or an offset."""
    free = evidence.finite.copy()
    for side in (evidence.found, evidence.wanted):
        for bound in (side[evidence.finite].min(initial=math.inf), side[evidence.finite].max(initial=-math.inf)):
            if np.count_nonzero(side == bound) > max(2, 0.01 * side.size):
                free &= side != bound
    return free if free.mean() >= 0.1 else evidence.finite


def _linear(evidence: Evidence) -> Cause | None:
    free = _unclamped(evidence)
    found, wanted = evidence.found[free], evidence.wanted[free]
    if len(found) < 3:
        return None
    offset = float(np.mean(found - wanted))
    if evidence.fits(evidence.wanted + offset, where=free):
        return Cause("offset", f"every value is off by {offset:+.6g}")
    unit = np.abs(wanted).max()
    factor = float(np.dot(found / unit, wanted / unit) / np.dot(wanted / unit, wanted / unit))
    slope, mean = (np.cov(found / unit, wanted / unit)[0, 1] / np.var(wanted / unit, ddof=1)), wanted.mean()
    for times, plus, needs in ((factor, 0.0, 3), (float(slope), float(found.mean() - slope * mean), 8)):
        rounding = 0.5 * evidence.types[0].is_integer + 0.5 * abs(times) * evidence.types[1].is_integer
        slack = rounding + max(abs(times) - 1, 0) * evidence.noise
        varied = len(np.unique(wanted[:4096])) >= needs // 2 + 1 and abs(times) * np.ptp(wanted) > 4 * np.median(
            slack + (evidence.step or 0)
        )
        if varied and evidence.fits(evidence.wanted * times + plus, where=free, needs=needs, slack=slack):
            inverse = f" (1/{1 / times:.6g})" if abs(times) < 0.2 else ""
            tail = f", plus {plus:.6g}" if plus else ""
            return Cause("factor", f"every value is the expected one times {times:.6g}{inverse}{tail}")
    return None


def _channel_offset(evidence: Evidence) -> Cause | None:
    free = _unclamped(evidence)
    for axis, size in enumerate(evidence.shape):
        if not 1 < size <= free.sum() // 4:
            continue
        channel = evidence.index[axis]
        counts = np.maximum(np.bincount(channel[free], minlength=size), 1)
        offsets = np.bincount(channel[free], (evidence.found - evidence.wanted)[free], size) / counts
        if evidence.fits(evidence.wanted + offsets[channel], where=free, needs=4):
            return Cause(
                "offset",
                f"each slice along axis {axis} is off by its own constant, from {offsets.min():.4g} to "
                f"{offsets.max():.4g}, as from a dropped or wrong bias",
            )
        # A layer whose weights are scaled, but not its bias.
        centred = evidence.wanted - (np.bincount(channel[free], evidence.wanted[free], size) / counts)[channel]
        gain = np.dot(centred[free], (evidence.found - evidence.wanted)[free]) / np.dot(centred[free], centred[free])
        if gain > -0.9 and evidence.fits(evidence.wanted + offsets[channel] + gain * centred, where=free, needs=16):
            return Cause(
                "factor", f"the values are {1 + gain:.4g} times the expected ones, apart from a bias along axis {axis}"
            )
    return None


def _shifted(evidence: Evidence) -> Cause | None:
    axes = [axis for axis, size in enumerate(evidence.shape) if size >= 3][:_MAX_PERMUTED_AXES]
    groups = [axes[first : first + count] for count in (1, 2, 3) for first in range(len(axes) - count + 1)]
    for group in groups:
        for moves in product((1, -1), repeat=len(group)):
            source, inside = evidence.positions, np.ones_like(evidence.wrong)
            for axis, move in zip(group, moves, strict=True):
                inside &= evidence.index[axis] != (0 if move > 0 else evidence.shape[axis] - 1)
                source = source - move * math.prod(evidence.shape[axis + 1 :])
            source = source * inside
            if _rearranges(evidence, lambda at, source=source: evidence.take(evidence.expected, source[at]), inside):  # type: ignore[misc]
                where = " and ".join(f"{move:+d} along axis {axis}" for axis, move in zip(group, moves, strict=True))
                return Cause("shifted", f"the values are shifted by {where}, as from other padding or alignment")
    return None


def _permuted_channels(evidence: Evidence) -> Cause | None:
    for axis, size in enumerate(evidence.shape):
        stride, others = math.prod(evidence.shape[axis + 1 :]), evidence.expected.size // size
        if not 1 < size <= _MAX_CHANNELS or (others < 4 and evidence.step):
            continue
        # Each channel is matched to the expected one nearest to it at a few places.
        bases = evidence.positions - evidence.index[axis] * stride
        bases = np.unique(bases[evidence.wrong][:: max(1, evidence.count // (2 * _PROBES))])
        grid = bases + stride * np.arange(size)[:, None]
        found, wanted = (
            np.nan_to_num(real(evidence.take(side, grid))) for side in (evidence.actual, evidence.expected)
        )
        distances = np.square(wanted).sum(1) - 2 * found @ wanted.T
        order = np.where(distances.diagonal() <= distances.min(1), np.arange(size), distances.argmin(1))
        source = evidence.positions + (order[evidence.index[axis]] - evidence.index[axis]) * stride
        if len(np.unique(order)) == size and evidence.fits(real(evidence.take(evidence.expected, source)), needs=4):
            how = f"in the order {_listed(order)}"
            if (order == np.arange(size)[::-1]).all():
                how = "reversed" + (", as RGB against BGR" if size == 3 else "")
            return Cause("permuted-channels", f"the slices along axis {axis} are the expected ones {how}")
    return None


def _rows(evidence: Evidence) -> Cause | None:
    candidates = []
    for axis, size in enumerate(evidence.shape):
        rows = np.unique(evidence.index[axis][evidence.wrong])
        within = np.isin(evidence.index[axis], rows)
        if within.all():
            continue
        zero = not evidence.found[within].any() and evidence.count >= 4
        unlikely = within.mean() ** (evidence.count - len(rows)) < _CHANCE
        if (zero and (unlikely or rows[-1] - rows[0] < len(rows))) or (
            unlikely and (len(rows) == 1 or within.mean() <= 0.25)
        ):
            candidates.append((not zero, len(rows) / size, axis, rows))
    if not candidates:
        return None
    not_zero, _, axis, rows = min(candidates, key=lambda candidate: candidate[:3])
    place = f"{'index' if len(rows) == 1 else 'indices'} {_listed(rows)} of axis {axis}"
    text = f"the errors are confined to {place}" if not_zero else f"the values at {place} are zero, and the rest agree"
    return Cause("rows", text + " (in a sample)" * evidence.is_sample)


def _border(evidence: Evidence) -> Cause | None:
    shape = evidence.shape
    axes = [axis for axis, size in enumerate(shape) if size >= 4]
    groups = [axes[first : first + count] for count in (1, 2, 3) for first in range(len(axes) - count + 1)]
    depths = {axis: np.minimum(evidence.index[axis], shape[axis] - 1 - evidence.index[axis]) for axis in axes}
    best: tuple[float, int, list[int]] | None = None
    for group in groups:
        depth = np.minimum.reduce([depths[axis] for axis in group])
        width = int(depth[evidence.wrong].max()) + 1
        area = float(np.mean(depth < width))
        spread = len(group) > 1 or len(shape) > 2 or np.ptp(evidence.index[group[0]][evidence.wrong]) >= width
        if spread and width <= 3 and area < 0.8 and area**evidence.count < _CHANCE and evidence.count >= 4:
            best = min(best or (area, width, group), (area, width, group))
    if best is None:
        return None
    _, width, group = best
    place = f"{'axis' if len(group) == 1 else 'axes'} {_listed(np.array(group))}"
    text = f"the errors lie only within {width} of the border along {place}, as from other padding"
    return Cause("border", text + " (in a sample)" * evidence.is_sample)


def _listed(numbers: Array) -> str:
    if len(numbers) > 4 and (np.diff(numbers) == 1).all():
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers[:8])) + (f", ... ({len(numbers)} in all)" if len(numbers) > 8 else "")
