"""PNG and JPEG images, as uint8 height x width x channels, or height x width if grey."""

from __future__ import annotations

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tensorkind.errors import InputError
from tensorkind.files.limits import MAX_IMAGE_PIXELS
from tensorkind.files.tensors import Contents, Hint, Tensor


def read(path: Path, hint: Hint) -> Contents:
    too_large = InputError(f"it has more than the limit of {MAX_IMAGE_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=("PNG", "JPEG")) as stored:
            if stored.width * stored.height > MAX_IMAGE_PIXELS:
                raise too_large
            image = ImageOps.exif_transpose(stored)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError) as error:
        raise InputError(f"it is not a whole PNG or JPEG image ({error})") from None
    if image.mode.startswith("I"):  # 16-bit grey keeps its depth
        return Contents([Tensor.of("", np.asarray(image).astype(np.uint16))])
    if image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB")
    return Contents([Tensor.of("", np.asarray(image))])
