"""Hugging Face's cache classes, from the flat tensors that an export takes."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any


def cache_of(parts: Mapping[str, Any], config: Any) -> Any:
    """`parts` are named like "0.key", "key_cache_0", "3.encoder.value" or "0_1", or else just numbered."""
    from transformers import DynamicCache, EncoderDecoderCache

    layers: dict[bool, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(lambda: [None, None]))
    for place, (name, tensor) in enumerate(parts.items()):
        numbers, words = list(map(int, re.findall(r"\d+", name))), re.findall("[a-z]+", name.lower())
        named = [word[0] == "v" for word in words if word in ("k", "key", "keys", "v", "value", "values")]
        layer, part = (numbers[0], named[0]) if named else numbers[:2] if len(numbers) > 1 else divmod(place, 2)
        layers["encoder" in words or "cross" in words or part > 1][layer][part % 2] = tensor

    def filled(found: Mapping[int, list[Any]], **options: Any) -> Any:
        cache = DynamicCache(**options)
        for layer, (keys, values) in sorted(found.items()):
            if keys.shape[-2]:
                cache.update(keys, values, layer)
        return cache

    if config.is_encoder_decoder or layers[True]:
        return EncoderDecoderCache(filled(layers[False]), filled(layers[True]))
    return filled(layers[False], config=config)  # which says where a layer keeps only a sliding window
