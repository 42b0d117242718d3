"""Inputs that take an image: where their axes lie, what black and white are, and how a picture is fitted to them."""

import math
from dataclasses import dataclass

import numpy as np

from tensorkind.checking.inputs.preprocessing import Config, Levels, Preprocessing
from tensorkind.checking.inputs.shapes import InputSpecs
from tensorkind.checking.pairing.layouts import Shape
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.settings import Range
from tensorkind.dtypes import Dim, ImageInfo
from tensorkind.errors import InputError
from tensorkind.numerics.arrays import Array

_CHANNEL_COUNTS = {1: "L", 3: "RGB", 4: "RGBA"}
_SMALLEST_SIDE = 16
_FILTERS = ("nearest", "Lanczos", "bilinear", "bicubic", "box", "Hamming")  # as Pillow numbers them
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as Pillow turns 8-bit colour to grey


@dataclass(frozen=True)
class ImageLayout:
    channels_first: bool

    def as_nhwc(self, shape: Shape) -> Shape:
        batch, (first, second, third) = math.prod(shape[:-3]), shape[-3:]
        return (batch, second, third, first) if self.channels_first else (batch, first, second, third)

    def place(self, pixels: Array, black: tuple[float, ...], white: tuple[float, ...], full: int = 1) -> Array:
        """From NHWC in 0 to `full`, to the input's levels and axis order."""
        low, high = (np.resize(levels, pixels.shape[-1]) for levels in (black, white))
        scaled = pixels * ((high - low) / full).astype(np.float32) + low.astype(np.float32)
        return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2) if self.channels_first else scaled)


def _image_info(specs: InputSpecs) -> ImageInfo:
    return specs.reference.image or specs.candidate.image or ImageInfo()


def _layout(dims: tuple[Dim, ...]) -> ImageLayout | None:
    if len(dims) not in (3, 4):
        return None
    first, last = dims[-3], dims[-1]
    if last in _CHANNEL_COUNTS and (first not in _CHANNEL_COUNTS or (first == 1 and last == 3)):
        return ImageLayout(channels_first=False)
    return ImageLayout(channels_first=True) if first in _CHANNEL_COUNTS or not isinstance(first, int) else None


def image_layout(specs: InputSpecs, shape: Shape) -> ImageLayout | None:
    """For an input that is marked as an image, or is shaped like one."""
    layout = _layout(shape)
    if layout is None or specs.reference.image or specs.candidate.image:
        return layout
    _, height, width, channels = layout.as_nhwc(shape)
    is_large = min(height, width) >= _SMALLEST_SIDE
    # A single channel that is far from square is more likely a spectrogram.
    return layout if is_large and (channels > 1 or (len(shape) == 4 and 0.5 < height / width < 2)) else None


def pixel_levels(specs: InputSpecs, pair: Pair, full: int = 255) -> Levels | None:
    """`full` is white in the picture, which an integer input keeps if it is wide enough."""
    info, (low, high) = _image_info(specs), pair.limits
    if exact := [end.encoding.dtype for end in (pair.reference, pair.candidate) if end.encoding.is_exact]:
        darkest = float(exact[0].min if exact[0].bits == 8 else 0)
        return (darkest,), (darkest + (full if full <= exact[0].max else 255),), ""
    if info.black and info.white:
        return info.black, info.white, " (the model's image metadata)"
    return ((low,), (high,), " (the calibrated range)") if math.isfinite(low) else None


def normalized(preprocessing: Preprocessing, pair: Pair, channels: int) -> Levels | None:
    """The user's levels, if there are any."""
    levels, name = preprocessing.levels, pair.reference.name
    if levels and any(end.encoding.is_exact for end in pair.ends):
        raise InputError(f"--normalize: input {name!r} takes plain pixels, which are whole numbers.")
    if levels and len(levels[0]) not in (1, channels):
        raise InputError(f"--normalize has {len(levels[0])} means, but input {name!r} has {channels} channel(s).")
    return levels


def _resampled(pixels: Array, size: tuple[int, int], channels: int, resample: int) -> Array:
    """Height x width x channels, on the pixels' own scale."""
    from PIL import Image

    if pixels.dtype == np.uint8:
        picture = Image.fromarray(pixels).convert(_CHANNEL_COUNTS[channels])
        return np.atleast_3d(np.asarray(picture.resize(size, resample)))
    # Pillow has no colour mode of more than 8 bits, so each channel is a picture of floats.
    planes = list(np.moveaxis(np.atleast_3d(pixels), -1, 0).astype(np.float32))
    alpha = planes.pop() if len(planes) % 2 == 0 else np.full_like(planes[0], np.iinfo(pixels.dtype).max)
    if channels > 1:
        planes = [*planes * (3 // len(planes)), alpha][:channels]
    elif len(planes) > 1:
        planes = [np.tensordot(np.array(_LUMA, np.float32), planes, 1)]
    return np.dstack([np.asarray(Image.fromarray(each).resize(size, resample)) for each in planes])


def fit_picture(
    pixels: Array, specs: InputSpecs, pair: Pair, requested: Range | None, preprocessing: Preprocessing, file: str
) -> tuple[Array, str]:
    """Real values in the reference's layout, and how they were made."""
    dims = tuple(next((dim for dim in both if isinstance(dim, int)), None) for both in specs.dims() or ())
    is_plane = len(dims) == 2 and min(dim or 0 for dim in dims) > 1
    padded = (1, *dims) if is_plane else dims
    layout = _layout(padded)
    if layout is None:
        raise InputError(
            f"{file} is an image, but input {specs.reference.name!r} is {specs.reference}, which is not one."
        )
    batch, height, width, channels = layout.as_nhwc(tuple(dim or 0 for dim in padded))
    config = preprocessing.config or Config(((0.0,), (1.0,), ""))
    order = "gray" if channels == 1 else "bgr" if config.is_bgr else "rgb"
    order = _image_info(specs).channels or order
    whole = config.resized(*pixels.shape[1::-1])
    size = (width or (config.crop or whole)[0], height or (config.crop or whole)[1])
    # A crop of another size than the input's was meant for another model.
    whole = (max(whole[0], size[0]), max(whole[1], size[1])) if config.crop == size else size
    steps = [] if whole == pixels.shape[1::-1] else [f"resized to {whole[0]}x{whole[1]} ({_FILTERS[config.resample]})"]
    steps += [f"cropped to {size[0]}x{size[1]}"] * (whole != size)
    left, top = ((outer - inner) // 2 for outer, inner in zip(whole, size, strict=True))
    values = _resampled(pixels, whole, channels or 3, config.resample)[
        np.newaxis, top : top + size[1], left : left + size[0]
    ]
    if order == "bgr":
        values = values[..., [2, 1, 0, 3][: values.shape[-1]]]
    full, is_plain = int(np.iinfo(pixels.dtype).max), any(end.encoding.is_exact for end in pair.ends)
    configured = config.levels if preprocessing.config and not (is_plain or _image_info(specs).black) else None
    ranged: Levels | None = requested and ((requested[0],), (requested[1],), "")
    chosen = (
        normalized(preprocessing, pair, values.shape[-1]) or ranged or configured or pixel_levels(specs, pair, full)
    )
    black, white, reason = chosen or ((0.0,), (1.0,), " (--range or --normalize changes that)")
    placed = layout.place(values.repeat(batch or 1, 0), black, white, full)
    steps += [order.upper(), "NCHW" if layout.channels_first else "NHWC"]
    steps.append(f"scaled to {min(black):.4g} to {max(white):.4g}{reason}")
    return placed.reshape(placed.shape[-len(dims) :]), ", ".join(steps)
