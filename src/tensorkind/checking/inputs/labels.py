"""The right answers for a data set, and the output that they belong to."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorkind.checking.inputs.supplied import split_value
from tensorkind.checking.measuring.choices import Form
from tensorkind.checking.measuring.output_loss import Watched
from tensorkind.checking.settings import Data
from tensorkind.dtypes import format_shape
from tensorkind.errors import InputError
from tensorkind.files.store import load, peek
from tensorkind.numerics.arrays import Array, as_array

_CLASSES = {Form.INDEX: np.inf, Form.RANKING: np.inf, Form.BINARY: 2, Form.FLAGS: 2}


def _read(labels: Data, count: int) -> tuple[Array, str]:
    if not isinstance(labels, str | os.PathLike):
        return as_array(labels), "the array of labels"
    file, name = peek(labels), os.fspath(labels)
    keys = list(file) if len(file) == 1 else [key for key in file if key.lower() in ("label", "labels", "y", "targets")]
    if len(keys) != 1:
        raise InputError(f"{name} holds {len(file)} tensors; expected one, or one named 'labels'.")
    return split_value((load(labels, shape=(count, -1)) if file.untyped else file)[keys[0]])[0], name


def with_labels(outputs: Sequence[Watched], examples: Sequence[Array], labels: Data, count: int) -> list[Watched]:
    """Gives them to the first choice that they fit. `examples` holds one sample of each, and `count` is of all."""
    values, name = _read(labels, count)
    if values.dtype.kind not in "iubf" or not np.array_equal(values, np.round(values)):
        raise InputError(f"{name} does not hold whole numbers; expected the index of a class for each decision.")
    needs = []
    for place, (watched, example) in enumerate(zip(outputs, examples, strict=True)):
        if not (choice := watched.choice):
            continue
        rows = choice.picks(example).size
        classes = _CLASSES.get(choice.form) or example.shape[choice.axis]
        is_one_hot = values.shape[-1:] == (classes,) and values.size == count * rows * classes
        indices = values.argmax(-1) if is_one_hot else values.astype(np.int64)
        if indices.size == count * rows:
            if indices.max() >= classes:
                raise InputError(f"{name} holds the class {indices.max()}, but there are {classes}, counted from 0.")
            return [*outputs[:place], replace(watched, labels=indices.reshape(count, rows)), *outputs[place + 1 :]]
        needs.append(f"{watched.pair.reference.name!r} makes {count * rows} decisions")
    raise InputError(f"{name} holds {format_shape(values.shape)} labels, but {' and '.join(needs)}.")
