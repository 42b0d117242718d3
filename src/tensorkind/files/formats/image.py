"""Images, as height x width x channels, or height x width if grey, in the type that they are stored in."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tensorkind.errors import InputError
from tensorkind.files.limits import MAX_IMAGE_PIXELS
from tensorkind.files.tensors import Contents, Hint, Tensor
from tensorkind.numerics.arrays import Array

_CODECS = ("PNG", "JPEG", "BMP", "WEBP", "TIFF", "GIF")
_TIFF_BITS_PER_SAMPLE = 258


def read(path: Path, hint: Hint) -> Contents:
    try:
        with warnings.catch_warnings(action="ignore"):
            return Contents([Tensor.of("", _pixels(path))])
    except Image.DecompressionBombError:
        raise InputError(f"it has more than the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise InputError(f"it is not a whole {', '.join(_CODECS[:-1])} or {_CODECS[-1]} image ({error})") from None


def _pixels(path: Path) -> Array:
    with Image.open(path, formats=_CODECS) as stored:
        if stored.width * stored.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        # The further pictures of a camera's JPEG are previews.
        if stored.format != "MPO" and getattr(stored, "is_animated", False):
            raise InputError("it holds several frames or pages; save each as an image of its own")
        if stored.format == "PNG" and stored.tile and stored.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B"):
            return _deep_png(path, str(stored.tile[0].args))
        depths = getattr(stored, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE, ())
        if len(depths) > 1 and max(depths) > 8:
            raise InputError(f"it is a colour TIFF of {max(depths)} bits, which is not read; save it as PNG or .npy")
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):
        return np.asarray(image).astype(np.uint16)
    if image.mode not in ("L", "LA", "RGB", "RGBA", "I", "F"):
        image = image.convert("L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def _deep_png(path: Path, layout: str) -> Array:
    """Pillow keeps one byte of a 16-bit colour, so the image is decoded once for each byte."""

    def decoded_as(raw_mode: str) -> Array:
        with Image.open(path, formats=["PNG"]) as stored:
            stored.tile = [tile._replace(args=raw_mode) for tile in stored.tile]
            return np.asarray(ImageOps.exif_transpose(stored))

    if layout == "LA;16B":
        return decoded_as("RGBA").view(">u2").astype(np.uint16)
    high, low = decoded_as(layout), decoded_as(layout.replace("16B", "16L"))
    return np.stack([low, high], axis=-1).view("<u2")[..., 0]
