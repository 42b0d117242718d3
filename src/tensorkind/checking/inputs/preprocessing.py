"""How pictures are prepared for a model: by the user's --normalize, or by the preprocessor_config.json beside it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tensorkind.errors import FileError, InputError
from tensorkind.files.limits import blaming, check_header_size
from tensorkind.files.locate import inside
from tensorkind.files.text.strict_json import parse_json
from tensorkind.models.graph import Graph

Levels = tuple[tuple[float, ...], tuple[float, ...], str]  # black, white, and where they come from
Normalization = str | tuple[Sequence[float], Sequence[float]]
_IMAGENET = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]
_FILE = "preprocessor_config.json"
_BILINEAR, _FILTERS = 2, 6  # as Pillow numbers them
_LONGEST_SIDE = 1 << 14
_UNCROPPED_SIDE = 384  # from here on, a processor with a `crop_pct` resizes the whole picture instead


def levels_of(normalization: Normalization) -> Levels:
    try:
        if not isinstance(normalization, str):
            parts = [list(map(float, part)) for part in normalization]
        elif normalization.strip().lower() == "imagenet":
            parts = _IMAGENET
        else:
            parts = [list(map(float, part.split(","))) for part in normalization.split(":")]
        means, deviations = parts
        return _levels(1.0, means, deviations, " (--normalize)")
    except ValueError, TypeError:
        expected = "imagenet, or MEAN,MEAN,MEAN:STD,STD,STD for pixels in 0 to 1, with no STD of 0"
        raise InputError(f"--normalize {normalization}: expected {expected}.") from None


def _levels(white: float, means: Sequence[float], deviations: Sequence[float], reason: str) -> Levels:
    count = max(len(means), len(deviations))
    both = list(zip(*([*each] * (count if len(each) == 1 else 1) for each in (means, deviations)), strict=True))
    if count not in (1, 3, 4) or not all(math.isfinite(mean + white) and 0 < std < math.inf for mean, std in both):
        raise ValueError("its means and deviations are not one for each channel, or a deviation is not positive")
    return tuple(-mean / std for mean, std in both), tuple((white - mean) / std for mean, std in both), reason


@dataclass(frozen=True)
class Config:
    """Sizes are (width, height)."""

    levels: Levels
    size: tuple[int, int] | None = None
    shortest_edge: int | None = None
    longest_edge: int | None = None
    crop: tuple[int, int] | None = None
    resample: int = _BILINEAR
    is_bgr: bool = False

    def resized(self, width: int, height: int) -> tuple[int, int]:
        if not self.shortest_edge:
            return self.size or (width, height)
        short, long = sorted((width, height))
        edge = max(round(min(self.shortest_edge, (self.longest_edge or math.inf) * short / long)), 1)
        return (edge, int(edge * long / short)) if width <= height else (int(edge * long / short), edge)


@dataclass(frozen=True)
class Preprocessing:
    levels: Levels | None
    folders: Sequence[Path]  # where the models lie

    @classmethod
    def of(cls, graphs: Sequence[Graph], normalization: Normalization | None) -> Preprocessing:
        folders = []
        for source in (graph.source for graph in graphs):
            if isinstance(path := source.content, Path):
                home = path if path.is_dir() else path.parent
                # A repository keeps its exports in a folder named after their format.
                folders += [home, home.parent] if home.name == source.format else [home]
        return cls(None if normalization is None else levels_of(normalization), list(dict.fromkeys(folders)))

    @cached_property
    def config(self) -> Config | None:
        for folder in self.folders:
            with suppress(FileError):  # of a model from the hub, it is fetched now
                inside(folder, _FILE, owner=folder)
            if (path := folder / _FILE).is_file():
                with blaming(path):
                    check_header_size(path.stat().st_size, "it")
                    fields = parse_json(path.read_text(encoding="utf-8-sig"), "it")
                    try:
                        return _config(fields)
                    except (TypeError, KeyError, AttributeError, ZeroDivisionError, OverflowError) as error:
                        raise InputError(f"it does not describe pictures as expected ({error})") from None
        return None


def _config(fields: dict[str, Any]) -> Config:
    def numbers(key: str) -> list[float]:
        return [float(each) for each in (fields[key] if isinstance(fields[key], list) else [fields[key]])]

    def side(value: Any) -> int:
        if not 0 < int(value) <= _LONGEST_SIDE:
            raise ValueError(f"it has a side of {value} pixels; expected 1 to {_LONGEST_SIDE}")
        return int(value)

    def both(size: Any) -> tuple[int, int]:
        if isinstance(size, dict):
            return side(size["width"]), side(size["height"])
        return (side(size[1]), side(size[0])) if isinstance(size, list) else (side(size), side(size))

    white = 255 * float(fields.get("rescale_factor", 1 / 255)) if fields.get("do_rescale", True) else 255.0
    is_normalized = fields.get("do_normalize", "image_mean" in fields)
    means, deviations = (numbers("image_mean"), numbers("image_std")) if is_normalized else ([0.0], [1.0])
    crop = both(fields["crop_size"]) if fields.get("do_center_crop") and fields.get("crop_size") else None
    size = fields.get("size") if fields.get("do_resize", True) else None
    share, longest = (
        fields.get("crop_pct"),
        size.get("longest_edge") if isinstance(size, dict) else fields.get("max_size"),
    )
    is_edge = isinstance(size, int) and (crop or share or longest)
    shortest = size.get("shortest_edge") if isinstance(size, dict) else size if is_edge else None
    if share and shortest and not crop:
        size, crop = shortest, both(shortest) if shortest < _UNCROPPED_SIDE else None
        shortest = shortest / share if crop else None
    if not 0 <= (resample := int(fields.get("resample", _BILINEAR))) < _FILTERS:
        raise ValueError(f"its resample is {resample}; expected one of Pillow's filters, 0 to {_FILTERS - 1}")
    return Config(
        _levels(white, means, deviations, f" ({_FILE})"),
        both(size) if size and not shortest else None,
        shortest and side(shortest),
        longest and side(longest),
        crop,
        resample,
        bool(fields.get("do_flip_channel_order")),
    )
