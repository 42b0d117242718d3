"""The geometry of the page's pictures: errors along the network, and each fault's histogram and map."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from PIL import Image

from tensorkind.checking.results import Example, Layer, TensorRange
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.cast import cast

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 960, 250, 52, 12, 26
MOST_BARS, _THINNEST = 24, 0.4
_BINS, _MAP_SIDE = 41, 96
# From no error, through amber, to the largest.
_RAMP = np.array([(244, 246, 248), (253, 214, 138), (232, 104, 50), (127, 16, 44)])


@dataclass(frozen=True)
class Point:
    x: float
    own: float
    accumulated: float
    explained: float
    layer: Layer


@dataclass(frozen=True)
class Chart:
    points: Sequence[Point]
    ticks: Sequence[tuple[float, str]]


def network_chart(layers: Sequence[Layer]) -> Chart:
    """SNR falls upwards, so that a larger error stands higher. Exact operators lie on the floor."""
    values = [
        db
        for layer in layers
        for db in (layer.snr_db, layer.accumulated_snr_db, layer.explained_snr_db)
        if math.isfinite(db)
    ]
    low = 20 * math.floor(max(min([*values, 40]), -40) / 20)
    high = 20 * math.ceil(min(max([*values, 40]), 320) / 20) + 20

    def y(db: float) -> float:
        share = 0 if math.isnan(db) else (min(max(db, low), high) - low) / (high - low)
        return round(TOP + share * (HEIGHT - TOP - BOTTOM), 1)

    step = (WIDTH - LEFT - 8) / max(len(layers), 1)
    points = [
        Point(
            round(LEFT + (place + 0.5) * step, 1),
            y(layer.snr_db),
            y(layer.accumulated_snr_db),
            y(layer.explained_snr_db),
            layer,
        )
        for place, layer in enumerate(layers)
    ]
    ticks = [(y(db), f"{db} dB") for db in range(low, high - 10, 20 if high - low <= 180 else 40)]
    return Chart(points, [*ticks, (y(high), "exact")])


def range_bars(found: TensorRange) -> list[tuple[float, float]]:
    """The start and the width of its real and its quantised range, in percent of both together."""
    ends = [end for end in (*found.real, *found.quantized) if math.isfinite(end)]
    low, width = min(ends), max(ends) - min(ends) or 1
    shares = np.nan_to_num((np.array([found.real, found.quantized]) - low) / width * 100).clip(0, 100)
    return [(round(start, 2), round(max(end - start, _THINNEST), 2)) for start, end in shares.tolist()]


@dataclass(frozen=True)
class Pictures:
    bars: Sequence[float]  # the histogram's heights, from 0 to 1 on a logarithmic scale
    reach: float  # its range is plus and minus this
    map: str  # a data URL
    map_caption: str
    strips: Sequence[tuple[str, str]]  # for each other axis, a caption and a data URL


def fault_pictures(evidence: Example) -> Pictures:
    actual, expected = evidence.actual, evidence.expected
    if actual.dtype.kind in "Oc":
        error = np.asarray(actual != expected, np.float64)
    else:
        actual, expected = cast(actual, "float64"), cast(expected, "float64")
        with np.errstate(invalid="ignore", over="ignore"):
            error = np.where((actual == expected) | (np.isnan(actual) & np.isnan(expected)), 0, actual - expected)
    finite = np.isfinite(error)
    reach = min(float(np.abs(error[finite]).max(initial=0)), 1e300) or 1.0
    counts, _ = np.histogram(error[finite] / reach, _BINS, (-1, 1))
    size = np.atleast_2d(np.where(finite, np.minimum(np.abs(error) / reach, 1), 1))

    long_axes = [axis for axis in range(size.ndim) if size.shape[axis] > 1]
    plane = _plane(size.shape, long_axes)
    offset = size.ndim - error.ndim

    def along(*axes: int) -> Array:
        return np.asarray(size.max(tuple(axis for axis in range(size.ndim) if axis not in axes)))

    caption = (
        " by ".join(f"axis {axis - offset} ({size.shape[axis]})" for axis in plane if axis >= offset) or "the one value"
    )
    strips = [
        (f"axis {axis} ({size.shape[axis]})", _png(along(axis)[np.newaxis])) for axis in long_axes if axis not in plane
    ]
    return Pictures(
        (np.log1p(counts) / math.log1p(counts.max(initial=1))).tolist(), reach, _png(along(*plane)), caption, strips
    )


def _plane(shape: Sequence[int], long_axes: Sequence[int]) -> tuple[int, int]:
    """The two neighbouring axes that are most alike in size: an image's height and width, in either layout."""
    if len(long_axes) < 2:
        axis = max(long_axes[0] if long_axes else 0, 1)
        return axis - 1, axis
    pairs = pairwise(long_axes)
    return min(pairs, key=lambda pair: abs(math.log(shape[pair[0]] / shape[pair[1]])))


def _png(values: Array) -> str:
    """Shrinks by the maximum, so that a single wrong value stays visible."""
    for axis, side in enumerate((_MAP_SIDE, 4 * _MAP_SIDE if len(values) == 1 else _MAP_SIDE)):
        if values.shape[axis] > side:
            values = np.maximum.reduceat(values, np.arange(side) * values.shape[axis] // side, axis)
    stops = np.linspace(0, 1, len(_RAMP))
    pixels = np.stack([np.interp(values, stops, channel) for channel in _RAMP.T], -1).astype(np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
