"""Feeds state outputs back, as a decoder or a stream runs. The reference chooses the tokens."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from tensorkind.checking.exploring.probes import Attempt, Probe, first_values, of_one_sample
from tensorkind.checking.inputs.dataset import Dataset, Feed
from tensorkind.checking.inputs.recipes import table_rows
from tensorkind.checking.judging.parting import Aim
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.sides.protocol import Values
from tensorkind.models.graph import Graph
from tensorkind.numerics.arrays import Array

USUAL_STEPS = 3  # a fault that needs a state to have been fed back twice shows in the second
_TIME_WORDS = re.compile(r"key_?values?|present|past|prev(ious)?|new|next|updated|init(ial)?|final|(in|out)(put)?s?")
_STATE_WORDS = re.compile(r"state|past|cache|hidden|memory|^[hc](\b|_|0|x)", re.IGNORECASE)


def _stem(graph: Graph, name: str) -> str:
    """What an input and the output that feeds it have in common."""
    return re.sub(r"[\W_]", "", _TIME_WORDS.sub("", graph.public_names.get(name, name).lower()))


def feedback(graph: Graph, dataset: Dataset, outputs: Sequence[Pair], example: Values) -> dict[str, Pair]:
    """The output that feeds each of the reference's state inputs: by name, else by being the only one that fits."""
    options = {
        feed.pair.reference.name: [
            pair
            for pair in outputs
            if pair.reference.encoding.dtype == feed.pair.reference.encoding.dtype
            and feed.specs.reference.accepts_shape(example[pair.reference.name].shape)
        ]
        for feed in dataset.feeds
        if feed.specs.only is None and not feed.pair.coarser.is_exact and len(dataset.feeds) > 1
    }
    found: dict[str, Pair] = {}
    for name, fitting in options.items():
        stem = _stem(graph, name)
        spellings = (stem, f"{stem}n", f"{stem.removesuffix('0')}n")
        named = [pair for pair in fitting if _stem(graph, pair.reference.name) in spellings]
        if len(named) == 1 and (stem or _STATE_WORDS.search(name)):
            found[name] = named[0]
    for name, fitting in options.items():
        left = [pair for pair in fitting if pair not in found.values()]
        # Without a name to go by, a state is not the first input, and is not the only thing that the model returns.
        is_likely = _STATE_WORDS.search(name) or name != dataset.feeds[0].pair.reference.name
        if name not in found and len(left) == 1 and is_likely and len(found) + 1 < len(outputs):
            found[name] = left[0]
    return found if len(found) < len(dataset.feeds) else {}


def decode(graph: Graph, start: Dataset, states: Mapping[str, Pair], steps: int, attempt: Attempt) -> bool:
    """`start` gives the prefill's inputs. A state that the user did not supply starts at zero.

    Returns whether the reference took the prefill.
    """
    fed, shapes = first_values(start), {feed.pair.reference.name: feed.shape for feed in start.feeds}
    rows = {name: table_rows(graph, name, shapes) or 0 for name, values in fed.items() if values.dtype.kind in "iu"}
    tokens = max(
        (name for name in rows if rows[name] and fed[name].ndim and not _is_mask(name) and not _is_position(name)),
        key=lambda name: ("decoder" in name, rows[name]),
        default=next((name for name in rows if name.endswith("input_ids")), None),
    )
    for feed in (feed for feed in start.feeds if feed.recipe):
        if (name := feed.pair.reference.name) in states:
            fed[name] = feed.pair.reference.encoding.store(np.zeros(feed.shape, np.float32))
        elif _is_mask(name):
            fed[name] = np.ones_like(fed[name])
        elif _is_cache_switch(feed):
            fed[name] = np.zeros_like(fed[name])
    carried = {
        feed.pair.candidate.name: output.candidate.name
        for feed in start.feeds
        if (output := states.get(feed.pair.reference.name))
        and (output.axes, output.candidate.encoding) == (feed.pair.axes, feed.pair.candidate.encoding)
    }
    for step in range(steps + 1):
        words = f"step {step} of decoding" if step else "the prefill, from an empty state"
        probe = Probe(
            Aim.STEP, words, of_one_sample(start, fed, words), ("--steps", str(max(step, 1))), carried if step else {}
        )
        if not (results := attempt(probe)):
            return bool(step)
        later = {feed.pair.reference.name: feed for feed in start.feeds if feed.pair.reference.name not in states}
        if tokens:
            chosen = _chosen(fed[tokens], rows[tokens], [v for n, v in results[0].items() if v.dtype.kind == "f"])
            fed |= {name: _advanced(feed, fed[name], fed[tokens].shape[-1]) for name, feed in later.items()}
            fed[tokens] = np.broadcast_to(chosen, fed[tokens].shape).astype(fed[tokens].dtype)
        else:
            index = (step + 1) % start.supplied_count if start.supplied_count else step + 1
            fed |= {name: values for name, values in first_values(start, index).items() if name in later}
        for name, output in states.items():
            real = output.reference.encoding.real(results[0][output.reference.name])
            encoding = next(feed.pair.reference.encoding for feed in start.feeds if feed.pair.reference.name == name)
            fed[name] = encoding.store(real) if real.size else fed[name]  # a cache that stays is returned empty
    return True


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _is_position(name: str) -> bool:
    return bool(re.search(r"position|pos(_|$)", name.lower()))


def _is_cache_switch(feed: Feed) -> bool:
    return feed.specs.reference.dtype.name == "bool" and "cache" in feed.pair.reference.name


def _chosen(tokens: Array, rows: int, outputs: Sequence[Array]) -> Array:
    """The best next token, if an output scores them. Else the last one is repeated."""
    batch = tokens.shape[:-1]
    for scores in outputs:
        if scores.ndim > len(batch) and scores.shape[: len(batch)] == batch and scores.shape[-1] == rows:
            return np.asarray(scores.reshape(*batch, -1, rows)[..., -1:, :].argmax(-1))
    return tokens[..., -1:]


def _advanced(feed: Feed, values: Array, length: int) -> Array:
    """An input of a model of tokens, once `length` of those have been consumed."""
    name, dims = feed.pair.reference.name, feed.specs.dims() or []
    is_free = bool(dims) and not any(isinstance(dim, int) for dim in dims[-1])
    if _is_cache_switch(feed):
        return np.ones_like(values)
    if "encoder" in name or values.dtype.kind not in "iub" + "f" * _is_mask(name):
        return values
    if _is_position(name):
        return np.asarray(values[..., -1:] + 1 if is_free else values + length, values.dtype)
    if _is_mask(name):
        return np.concatenate([values, np.ones_like(values[..., :1])], -1) if is_free else values
    return values[..., -1:] if is_free and values.shape[-1] == length else values
