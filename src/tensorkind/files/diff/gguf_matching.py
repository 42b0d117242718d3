"""Pairs a checkpoint's tensors with those of a GGUF file, as llama.cpp's converter would have made them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorkind.dtypes import SCALARS
from tensorkind.errors import FileError, InputError
from tensorkind.files.diff.matching import Matching
from tensorkind.files.diff.pairs import Pair, TensorDiff, Tolerance, compare_pairs, explained
from tensorkind.files.gguf import architectures
from tensorkind.files.gguf.architectures import INTERLEAVE, ROPE_TENSORS, TRANSFORMS, Heads, Transform, interleaved
from tensorkind.files.gguf.names import NameMap, Place
from tensorkind.files.limits import blaming, check_header_size
from tensorkind.files.locate import inside
from tensorkind.files.quantized import dequantized
from tensorkind.files.selection import select
from tensorkind.files.store import TensorFile
from tensorkind.files.tensors import Tensor
from tensorkind.files.text.strict_json import parse_json
from tensorkind.files.views import part, rearranged
from tensorkind.numerics.compare import default_tolerance, underflow_error
from tensorkind.numerics.explain import Cause

_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"
_ROPE_TOLERANCE = Tolerance(1e-4, 0)  # the converter blends frequencies in float32
_PROBED_ROWS = 4  # that a guess is tried on before the whole tensor is


@dataclass(frozen=True)
class _Link:
    expected: Tensor  # what the converter makes of the checkpoint's tensor, under the checkpoint's name
    stored: Tensor
    original: Tensor
    transform: Transform | None = None
    limits: Tolerance | None = None

    def pair(self, *, flipped: bool = False) -> Pair:
        sides = (self.stored, self.expected) if flipped else (self.expected, self.stored)
        return Pair(*sides, self.limits or _one_rounding(self.original, self.stored))


def match(
    checkpoint: TensorFile, gguf: TensorFile, include: Sequence[str], exclude: Sequence[str], *, flipped: bool
) -> Matching | None:
    """None if the files' own names pair as many tensors. `flipped` puts the GGUF file first."""
    architecture = gguf.metadata.get("general.architecture", "")
    with blaming(gguf.path):
        names = NameMap(architecture, gguf.tensors)
    places = {name: names.places(name) for name in checkpoint}
    if sum(any(p.name in gguf for p in found) for found in places.values()) <= sum(name in gguf for name in checkpoint):
        return None
    with blaming(checkpoint.path, f"compare {gguf.path} with"):
        converter = _Converter(checkpoint, gguf, architecture)
        converter.link_all(places)
    links, unused, unmade = converter.links, converter.unused, converter.unmade
    everything = {*checkpoint, *gguf, *unused, *unmade}
    included = select(everything, include)
    excluded = everything - select(everything, (), exclude)

    def is_chosen(*names: str) -> bool:
        return not included.isdisjoint(names) and excluded.isdisjoint(names)

    pairs = [link.pair(flipped=flipped) for link in links if is_chosen(link.expected.name, link.stored.name)]
    alone = [[name for name in side if is_chosen(name)] for side in (unused, unmade)]
    only_in_a, only_in_b = alone[::-1] if flipped else alone
    return Matching(
        pairs,
        only_in_a,
        only_in_b,
        converter.explain,
        converted=True,
        notes=tuple(converter.notes),
        doubt=architectures.doubt(architecture, unused, unmade),
    )


class _Converter:
    def __init__(self, checkpoint: TensorFile, gguf: TensorFile, architecture: str) -> None:
        self._checkpoint, self._stored, self._architecture = checkpoint.tensors, gguf.tensors, architecture
        self._config = _config(checkpoint)
        self._heads = _heads(self._config, gguf.metadata, architecture)
        tokens = re.match(r"\[([\d,]+) values", gguf.metadata.get("tokenizer.ggml.tokens", ""))
        self._vocabulary = int(tokens[1].replace(",", "")) if tokens else None
        self.links: list[_Link] = []
        self.unused: list[str] = []  # of the checkpoint
        self.unmade: list[str] = []  # of the GGUF file
        self.notes: list[str] = []

    def link_all(self, places: Mapping[str, list[Place]]) -> None:
        experts: dict[str, set[int]] = defaultdict(set)
        left_out: list[str] = []
        for name, found in places.items():
            present = [place for place in found if self._has(place)]
            if architectures.BUFFERS.search(name) and not present:
                continue
            if not present:
                is_head = self._architecture == "bert" and architectures.BERT_HEAD.match(name)
                (left_out if is_head or architectures.LEFT_OUT.search(name) else self.unused).append(name)
            for place in present:
                self.links.append(self._link(self._checkpoint[name], place))
                if place.expert is not None:
                    experts[place.name].add(place.expert)
        self._link_tied(places)
        self._link_rope()
        made = {link.stored.name for link in self.links}
        self.unmade = [n for n in self._stored if n not in made and (self._config or n not in ROPE_TENSORS)]
        for name, linked in experts.items():
            count = self._stored[name].shape[0]
            self.unmade += [f"{name}[{count - len(linked):,} of its experts]"] * (len(linked) < count)
        if left_out:
            groups = ", ".join(dict.fromkeys(".".join(name.split(".")[:2]) for name in left_out))
            self.notes.append(f"Not compared, since the converter leaves them out: {groups:.300}")

    def _has(self, place: Place) -> bool:
        stored = self._stored.get(place.name)
        return stored is not None and (
            place.expert is None or (len(stored.shape) > 1 and place.expert < stored.shape[0])
        )

    def _link(self, tensor: Tensor, place: Place) -> _Link:
        original, stored = dequantized(tensor), self._stored[place.name]
        if place.expert is not None:
            stored = part(stored, place.expert * math.prod(stored.shape[1:]), stored.shape[1:])
        if place.half is not None and len(original.shape) == 3:
            experts, rows, columns = original.shape
            half = slice(place.half * (rows // 2), (place.half + 1) * (rows // 2))
            original = rearranged(original, lambda both: both[:, half], (experts, rows // 2, columns))
        original = architectures.trimmed(original, stored, self._architecture, self._vocabulary)
        transform = next((t for t in TRANSFORMS.get(self._architecture, ()) if t.applies_to(tensor.name)), None)
        expected = transform.apply(original, self._heads) if transform else original
        if [size for size in expected.shape if size != 1] == [size for size in stored.shape if size != 1]:
            expected = part(expected, 0, stored.shape)
        return _Link(expected, stored, original, transform)

    def _link_tied(self, places: Mapping[str, list[Place]]) -> None:
        """Where the output layer is the embedding, either file may leave it out."""
        sources = {place.name: name for name, found in places.items() for place in found}
        if _EMBEDDING not in sources or (_OUTPUT in sources) == (_OUTPUT in self._stored):
            return
        embedding = self._checkpoint[sources[_EMBEDDING]]
        if _OUTPUT in self._stored:
            if self._config.get("tie_word_embeddings") is not False:
                self.links.append(self._link(embedding, Place(_OUTPUT)))
        elif sources[_OUTPUT] in self.unused and _agrees(
            Pair(embedding, self._checkpoint[sources[_OUTPUT]], Tolerance(0, 0))
        ):
            self.unused.remove(sources[_OUTPUT])

    def _link_rope(self) -> None:
        if not self._config and (names := [name for name in ROPE_TENSORS if name in self._stored]):
            self.notes.append(f"Not compared, for lack of a config.json beside the checkpoint: {', '.join(names)}")
        try:
            tensors = architectures.rope_tensors(self._config)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"the rope scaling in its config.json cannot be used: {error!r:.100}") from None
        for name, tensor in tensors.items():
            if name in self._stored:
                self.links.append(_Link(tensor, self._stored[name], tensor, limits=_ROPE_TOLERANCE))
            else:
                self.unused.append(f"{name} (from config.json)")

    def explain(self, pair: Pair, result: TensorDiff) -> TensorDiff:
        if result.verdict != "differ":
            return result
        link = next(link for link in self.links if {id(link.expected), id(link.stored)} == {id(pair.a), id(pair.b)})
        for cause, guess in self._guesses(link):
            if guess.shape == link.stored.shape and _fits(replace(link, expected=guess)):
                return replace(result, causes=(cause,))
        return explained(pair, result)

    def _guesses(self, link: _Link) -> Iterator[tuple[Cause, Tensor]]:
        """Mistakes that a converter can make, each with the tensor that it would give."""
        if link.transform:
            yield link.transform.omitted, link.original
        if INTERLEAVE.applies_to(link.original.name) and link.original.shape:
            for heads in dict.fromkeys(self._heads):
                if heads and link.original.size and link.original.shape[0] % (2 * heads) == 0:
                    once = interleaved(link.original, heads)
                    if link.transform:
                        yield Cause("wrong-permutation", f"the rows are permuted as for {heads} heads"), once
                        yield Cause("wrong-permutation", "the rows are permuted twice"), interleaved(once, heads)
                    else:
                        text = f"the rows are permuted as for Llama, which {self._architecture} does not want"
                        yield Cause("wrong-permutation", text), once
        for other in self.links:
            if other is not link:
                text = f"the GGUF file has the values of {other.expected.name} here"
                yield Cause("wrong-tensor", text), other.expected


def _one_rounding(original: Tensor, stored: Tensor) -> Tolerance | None:
    """The converter rounds a value at most once, so floats get half a step of the coarser type."""
    layouts = [side.dtype.float_format for side in (original, stored) if side.dtype.float_format and not side.blocks]
    if len(layouts) < 2:
        return None
    coarser = max(layout.eps for layout in layouts)
    return Tolerance(
        coarser / 2 + default_tolerance(SCALARS["float32"])[0], underflow_error(original.dtype, stored.dtype)
    )


def _agrees(pair: Pair) -> bool:
    return compare_pairs([pair], Tolerance(), None)[0].verdict != "differ"


def _fits(link: _Link) -> bool:
    shape = link.stored.shape
    if len(shape) > 1 and shape[0] > _PROBED_ROWS:
        expected, stored = (part(side, 0, (_PROBED_ROWS, *shape[1:])) for side in (link.expected, link.stored))
        if not _agrees(replace(link, expected=expected, stored=stored).pair()):
            return False
    return _agrees(link.pair())


def _config(checkpoint: TensorFile) -> dict[str, Any]:
    """The language model's settings, if a config.json lies beside the checkpoint."""
    try:
        path = inside(checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent, "config.json", owner="")
    except FileError:
        return {}
    with blaming(path):
        check_header_size(path.stat().st_size, "it")
        match parse_json(path.read_text(encoding="utf-8-sig"), "it"):
            case {"text_config": dict(text), **rest}:
                return {**rest, **text}
            case dict(config):
                return config
    return {}


def _heads(config: Mapping[str, Any], metadata: Mapping[str, str], architecture: str) -> Heads:
    """The checkpoint's own word counts for more than that of the file which is being judged."""
    counts = [
        str(config.get(own) or metadata.get(f"{architecture}.attention.{key}"))
        for own, key in (("num_attention_heads", "head_count"), ("num_key_value_heads", "head_count_kv"))
    ]
    query, key = (int(count) if count.isdecimal() else 0 for count in counts)
    return Heads(query, key or query)
