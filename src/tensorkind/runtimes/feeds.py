"""Checks a caller's inputs against a model's descriptors before anything is copied."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import Kind, TensorSpec, dtype, format_shape
from tensorkind.errors import InputError, suggest
from tensorkind.runtimes.protocol import Value

Feeds = Mapping[str, Value] | Mapping[int, Value] | Sequence[Value] | NDArray[Any]


def position_of(key: str | int, specs: Sequence[TensorSpec], aliases: Mapping[str, str], subject: str) -> int:
    """Finds an input or output by index, by name, or by its name in `aliases`. `subject` says whose it is."""
    names = [spec.name for spec in specs]
    if isinstance(key, int | np.integer):
        if not -len(names) <= key < len(names):
            raise InputError(f"{subject} {key}; there are {len(names)}.")
        return int(key) % len(names)
    shown = [aliases.get(name, name) for name in names]
    for candidates in (shown, names):
        if key in candidates:
            return candidates.index(key)
    raise InputError(f"{subject} {key!r}; expected one of {shown}.{suggest(str(key), shown)}")


def arrange(feeds: Feeds, specs: Sequence[TensorSpec], aliases: Mapping[str, str], label: str) -> list[Value]:
    """One checked value for each input, in order; None for an optional one that is left out."""
    keyed: Mapping[Any, Value]
    if isinstance(feeds, Mapping):
        keyed = feeds
    else:
        keyed = dict(enumerate(feeds)) if isinstance(feeds, list | tuple) else {0: feeds}
    given: dict[int, Value] = {}
    for key, value in keyed.items():
        position = position_of(key, specs, aliases, f"{label} has no input")
        if position in given:
            raise InputError(f"{label}: input {specs[position].name!r} is given twice.")
        given[position] = value
    values = []
    for position, spec in enumerate(specs):
        value = given.get(position)
        subject = f"{label}: input {aliases.get(spec.name, spec.name)!r}"
        if value is None and spec.required:
            raise InputError(f"{subject} is missing; expected {spec}.")
        values.append(value if value is None else _checked(value, spec, subject))
    return [np.asarray(v, v.dtype.newbyteorder("="), order="C") if isinstance(v, np.ndarray) else v for v in values]


def _checked(value: Value, spec: TensorSpec, subject: str) -> Value:
    if spec.container:
        if not isinstance(value, list | tuple | dict):
            raise InputError(f"{subject} is a {type(value).__name__}; expected {spec}, as a list or a dict.")
        return list(value) if isinstance(value, tuple) else value
    array = _as_array(value, spec, subject)
    # NumPy has no int48, so an int64 array stands for one.
    if dtype(array.dtype) != spec.dtype and array.dtype != spec.dtype.numpy:
        remedy = "tensorkind.quantize" if spec.quantization else "tensorkind.cast"
        raise InputError(f"{subject} is {dtype(array.dtype)}; expected {spec.dtype}. Convert it with {remedy}.")
    if not spec.accepts_shape(array.shape):
        raise InputError(f"{subject} has shape {format_shape(array.shape)}; expected {format_shape(spec.shape)}.")
    if spec.dtype.kind is Kind.STRING:
        texts = array.ravel().tolist()
        if not all(isinstance(text, str | bytes) for text in texts):
            raise InputError(f"{subject} holds objects that are not strings; expected {spec}.")
        decoded = [text.decode(errors="surrogateescape") if isinstance(text, bytes) else text for text in texts]
        return np.array(decoded, dtype=object).reshape(array.shape)
    return array


def _as_array(value: Value, spec: TensorSpec, subject: str) -> NDArray[Any]:
    """Python numbers and lists have no element type of their own, so they take the input's if they fit it."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if spec.dtype.kind is Kind.STRING:
        return np.array(value, dtype=object)
    from tensorkind.numerics.cast import cast

    if not isinstance(value, list | tuple | int | float | complex):
        return cast(value, value.dtype) if hasattr(value, "__dlpack__") else np.asarray(value)
    converted = cast(value, spec.dtype)
    if not spec.dtype.float_format and not np.array_equal(converted, value):
        raise InputError(f"{subject} holds values that {spec.dtype} cannot; expected {spec}.")
    return converted
