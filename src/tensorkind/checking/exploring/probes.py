"""One try of the search."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensorkind.checking.inputs.dataset import Dataset
from tensorkind.checking.inputs.supplied import Given
from tensorkind.checking.judging.parting import Aim
from tensorkind.checking.sides.protocol import REFERENCE, Values

# A probe is one sample, or enough of them to hold this many values.
_ENOUGH_VALUES, _MOST_SAMPLES = 256, 16


@dataclass(frozen=True)
class Probe:
    aim: Aim
    words: str  # what is special about its inputs
    dataset: Dataset
    flags: Sequence[str] = ()  # those that make a check feed such inputs
    carried: Mapping[str, str] = field(default_factory=dict)  # the candidate's inputs that get its own last outputs


# Has both sides run a probe. Returns the reference's outputs, or None if it does not take these inputs.
Attempt = Callable[[Probe], Sequence[Values] | None]


def with_few_samples(dataset: Dataset) -> Dataset:
    return replace(dataset, count=min(max(_ENOUGH_VALUES // max(dataset.elements, 1), 1), _MOST_SAMPLES))


@dataclass(frozen=True)
class _Fixed:
    label: str
    given: Given

    def __len__(self) -> int:
        return 1

    def read(self, indices: range) -> list[Given]:
        return [self.given]

    def sample_name(self, index: int) -> str:
        return self.label


def of_one_sample(usual: Dataset, fed: Values, label: str) -> Dataset:
    """`fed` holds the reference's stored values, under its name for each of the usual inputs."""
    feeds = []
    for feed in usual.feeds:
        values = fed[feed.pair.reference.name]
        supplier = _Fixed(label, Given(values[np.newaxis], feed.pair.reference.encoding, REFERENCE, label=label))
        feeds.append(
            replace(feed, pair=feed.pair_for(values.shape), shape=values.shape, recipe=None, supplier=supplier)
        )
    return replace(usual, feeds=tuple(feeds), count=1, is_replayed_noise=usual.is_invented)


def first_values(dataset: Dataset, index: int = 0) -> Values:
    """A sample as `of_one_sample` takes it."""
    ours, theirs = dataset.sample(index).feeds
    return theirs | ours
