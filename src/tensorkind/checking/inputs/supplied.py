"""Inputs that the user supplies: arrays, tensor files, images, and folders of any of them."""

import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from tensorkind.checking.encoding import Encoding
from tensorkind.checking.inputs.folders import samples_in
from tensorkind.checking.inputs.images import fit_picture
from tensorkind.checking.inputs.preprocessing import Preprocessing
from tensorkind.checking.inputs.shapes import InputSpecs, dimension_kind, fit
from tensorkind.checking.pairing.layouts import Shape, channel_moves, reordered, squeezed
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.settings import Data, Range
from tensorkind.dtypes import DType, Kind, Quantization, TensorSpec, dtype, format_shape
from tensorkind.errors import FileError, InputError, suggest
from tensorkind.files.formats.table import IMAGE, RAW, by_suffix
from tensorkind.files.locate import locate
from tensorkind.files.store import TensorFile, load, peek
from tensorkind.files.text.cells import AmbiguousTextError
from tensorkind.numerics.arrays import Array, as_array
from tensorkind.numerics.quantize import dequantize
from tensorkind.numerics.quantized import Quantized


def split_value(value: Array | Quantized) -> tuple[Array, Quantization | None]:
    if not isinstance(value, Quantized):
        return np.asarray(value, value.dtype.newbyteorder("=")), None
    return (dequantize(value), None) if value.scheme else (value.values, value.quantization)


def load_flat(path: Path, spec: TensorSpec) -> Array:
    """A raw or text file in the tensor's type. Text for a quantised tensor may hold real numbers instead."""
    try:
        (value,) = _load_as(path, spec.dtype, spec).values()
    except FileError:
        if spec.quantization is None or by_suffix(path) is RAW:
            raise
        (value,) = _load_as(path, dtype("float32"), spec).values()
    return split_value(value)[0]


def _load_as(path: Path, element: DType, spec: TensorSpec) -> TensorFile:
    """The tensor's size may settle what ambiguous text leaves open."""
    for shape in (None, (-1, spec.size or 1)):
        try:
            return load(path, dtype=element, shape=shape, mmap=True)
        except FileError as error:
            if not isinstance(error.__cause__, AmbiguousTextError):
                raise
            refusal = f"{error} Those are options of `tensorkind convert`, which can make a .npy file of it."
    raise FileError(refusal)


@dataclass(frozen=True)
class Slot:
    """An input that can be supplied."""

    specs: InputSpecs
    pair: Pair
    names: tuple[str, ...]  # on either side
    requested_range: Range | None
    preprocessing: Preprocessing
    rows: int | None  # of the smallest constant table that it indexes


@dataclass(frozen=True)
class Given:
    """Samples of one input along a leading axis, as the side at `position` lays them out."""

    values: Array
    encoding: Encoding | None  # None for real values
    position: int
    how: str = ""
    label: str = ""


@dataclass(frozen=True)
class Supply:
    """One tensor of a file, or an array, that holds one sample or a leading axis of them."""

    slot: Slot
    label: str
    origin: Path | Array
    key: str = ""
    splits_batches: bool = False

    def __getstate__(self) -> dict[str, object]:
        """A cluster's worker reads the file itself."""
        return {name: value for name, value in vars(self).items() if name != "_fitted"}

    @cached_property
    def _fitted(self) -> Given:
        slot, quantization, how = self.slot, None, ""
        is_flat = False
        if isinstance(self.origin, Path):
            file = peek(self.origin)
            is_flat = file.untyped
            values, quantization = (
                (load_flat(self.origin, slot.specs.reference), None) if is_flat else split_value(file[self.key])
            )
            if file.format is IMAGE and values.dtype.kind == "u":  # a TIFF of floats has no black and white
                values, how = fit_picture(
                    values, slot.specs, slot.pair, slot.requested_range, slot.preprocessing, self.label
                )
                return Given(values[np.newaxis], None, 0, how)
        else:
            values = self.origin
        arranged = _arrange(values, slot.specs, is_flat=is_flat, splits_batches=self.splits_batches)
        if arranged is None:
            raise InputError(
                f"{self.label} holds {format_shape(values.shape)}, which does not fit input {slot.names[0]!r}, "
                f"{slot.specs.reference}, with or without a leading axis of samples."
            )
        element = dtype(values.dtype)
        if (element.kind is Kind.STRING) != (slot.specs.reference.dtype.kind is Kind.STRING):
            raise InputError(f"{self.label} holds {element}, but input {slot.names[0]!r} is {slot.specs.reference}.")
        # Integers of a quantised input's own type are its stored values.
        own = next((end.encoding for end in slot.pair.ends if end.encoding.dtype == element), None)
        return replace(arranged, encoding=Encoding(element, quantization) if quantization else own)

    def __len__(self) -> int:
        return len(self._fitted.values)

    def read(self, indices: range) -> list[Given]:
        return [replace(self._fitted, values=self._fitted.values[indices.start : indices.stop], label=self.label)]

    def sample_name(self, index: int) -> str:
        return f"{self.label}[{index}]" if len(self) > 1 else self.label


@dataclass(frozen=True)
class FolderSupply:
    """A file, or a folder of files, for each sample."""

    slot: Slot
    label: str
    paths: Sequence[Path]
    key: str | None  # None where each file holds just this input

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, indices: range) -> list[Given]:
        return [self._read(self.paths[index]) for index in indices]

    def _read(self, path: Path) -> Given:
        supply = Supply(self.slot, str(path), path, next(iter(peek(path)), "") if self.key is None else self.key)
        if len(supply) != 1:
            raise InputError(f"{path} holds {len(supply)} samples; in a folder, each file is one.")
        return supply.read(range(1))[0]

    def sample_name(self, index: int) -> str:
        return self.paths[index].name


def _arrange(values: Array, specs: InputSpecs, *, is_flat: bool, splits_batches: bool) -> Given | None:
    """Finds the side whose input the values are shaped for, and their axis of samples."""
    sides = list(enumerate((specs.reference, specs.candidate)))
    if not is_flat:
        for position, spec in sides:
            has_batch = spec.shape and len(spec.shape) > 1 and dimension_kind(spec.shape, 0, spec.shape[0]) == "batch"
            is_batch = has_batch and values.ndim > 1 and spec.accepts_shape((1, *values.shape[1:]))
            if spec.accepts_shape(values.shape) and not (is_batch and splits_batches):
                return Given(values[np.newaxis], None, position)
            if is_batch:
                return Given(values[:, np.newaxis], None, position)
            if values.ndim and spec.accepts_shape(values.shape[1:]):
                return Given(values, None, position)
    spec = specs.reference
    if specs.candidate.static_shape is not None and spec.static_shape is None:
        spec = replace(
            spec, shape=tuple(next((d for d in both if isinstance(d, int)), None) for both in specs.dims() or ())
        )
    one: Shape = tuple(dim if isinstance(dim, int) else 1 for dim in spec.shape or ())
    if is_flat or values.ndim <= 1:
        shape = _sample_shape(spec, one, values, splits_batches)
        return None if shape is None else Given(values.reshape(-1, *shape), None, 0)
    # Only axes of size 1 differ, or the channels are at the other end.
    for axes in (None, *channel_moves(len(one))):
        stored_as = reordered(one, axes)
        if squeezed(stored_as) in (squeezed(values.shape), squeezed(values.shape[1:])):
            stacked = values.reshape(-1, *stored_as)
            if axes is None:
                return Given(stacked, None, 0)
            return Given(stacked.transpose(0, *(np.argsort(axes) + 1)), None, 0, "channels moved to the input's layout")
    fitted = (1, *values.shape)
    return Given(values.reshape(1, *fitted), None, 0) if spec.accepts_shape(fitted) else None


def _sample_shape(spec: TensorSpec, smallest: Shape, values: Array, splits_batches: bool) -> Shape | None:
    """For values that bring no shape of their own, beyond the rows of a text file."""
    size = math.prod(smallest)
    has_free_length = spec.shape is None or any(not isinstance(dim, int) for dim in spec.shape[len(smallest) > 1 :])
    if not values.size:
        return None
    if has_free_length:
        return values.shape if spec.accepts_shape(values.shape) else fit(spec, (values.size,))
    if spec.size is None and not splits_batches:
        return fit(spec, (values.size,))
    # Several samples need a row each, or a free batch: otherwise a file of the wrong type would pass for them.
    are_samples = values.shape[1:] == (size,) or (spec.size is None and size and values.size % size == 0)
    return smallest if values.size == size or are_samples else None


def _is_one_sample_for(slots: Iterable[Slot], path: Path) -> bool:
    for slot in slots:
        with suppress(FileError, InputError):
            if any(len(Supply(slot, str(path), path, key)) == 1 for key in peek(path)):
                return True
    return False


def gather(
    data: Sequence[tuple[str | None, Data]], slots: Sequence[Slot], *, splits_batches: bool
) -> dict[int, Supply | FolderSupply]:
    """The supply of each input that has one, by position. Named data is placed first."""
    supplies: dict[int, Supply | FolderSupply] = {}
    for name, item in sorted(data, key=lambda entry: entry[0] is None):
        open_slots = {place: slot for place, slot in enumerate(slots) if place not in supplies}
        if name is not None:
            known = [each for slot in slots for each in slot.names]
            if name not in known:
                raise InputError(f"There is no input {name!r}; expected one of {known}.{suggest(name, known)}")
            open_slots = {place: slot for place, slot in open_slots.items() if name in slot.names}
        if not open_slots:
            raise InputError(
                f"Input {name!r} is supplied twice." if name else "More inputs are supplied than the model has."
            )
        if not isinstance(item, str | os.PathLike):
            place, slot = next(iter(open_slots.items()))
            stored = split_value(item)[0] if isinstance(item, Quantized) else as_array(item)
            supplies[place] = Supply(slot, f"the array for {slot.names[0]!r}", stored, "", splits_batches)
            continue
        path, label = locate(item), os.fspath(item)
        samples = samples_in(path, partial(_is_one_sample_for, open_slots.values())) if path.is_dir() else []
        first = samples[0] if samples else path

        def supply(slot: Slot, key: str, path: Path = first, label: str = label) -> Supply:
            return Supply(slot, f"{label}" if len(keys) == 1 else f"{label}:{key}", path, key, splits_batches)  # noqa: B023

        file = peek(first)
        keys = [key for key, spec in file.specs.items() if spec.description != "output"]
        for place, key in _assign(keys, open_slots, supply, label).items():
            in_folder = FolderSupply(slots[place], label, samples, key if len(file) > 1 else None)
            supplies[place] = in_folder if samples else supply(slots[place], key)
    return supplies


def _assign(
    keys: Sequence[str], slots: dict[int, Slot], supply: Callable[[Slot, str], Supply], label: str
) -> dict[int, str]:
    """Which of a file's tensors goes to which input: by name, else by shape, else in order."""
    assigned = {place: key for place, slot in slots.items() for key in keys if key in slot.names}
    if len(slots) == len(keys) == 1:
        return dict.fromkeys(slots, keys[0])

    def fits(slot: Slot, key: str) -> bool:
        try:
            return len(supply(slot, key)) > 0
        except InputError:
            return False

    rest = {place: slot for place, slot in slots.items() if place not in assigned}
    unused = [key for key in keys if key not in assigned.values()]
    is_positional = len(unused) == len(rest) and all(re.fullmatch(r"(arr|input)?_?\d*", key) for key in unused)
    if is_positional and all(map(fits, rest.values(), unused, strict=True)):
        return assigned | dict(zip(rest, unused, strict=True))
    matches = [(place, key) for place, slot in rest.items() for key in unused if fits(slot, key)]
    is_unambiguous = len(matches) == len(dict(matches)) == len({key for _, key in matches})
    if not is_unambiguous or not (assigned or matches):
        inputs = ", ".join(f"{slot.names[0]!r} {slot.specs.reference}" for slot in rest.values())
        raise InputError(
            f"Cannot tell which tensor of {label} ({', '.join(map(repr, unused[:8]))}) feeds which input ({inputs}). "
            "Name the tensors after the inputs, or pass --input NAME=FILE."
        )
    return assigned | dict(matches)


def reference_shape(given: Given, specs: InputSpecs) -> Shape:
    shape = given.values.shape[1:]
    if given.position == 0:
        return shape
    if specs.reference.shape is None or len(specs.reference.shape) == len(shape):
        return shape if specs.axes is None else tuple(shape[place] for place in np.argsort(specs.axes))
    return fit(specs.reference, shape) or shape
