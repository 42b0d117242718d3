"""JSON in which a repeated key is an error, since it would silently drop a tensor."""

import json
from collections import Counter
from typing import Any

from tensorkind.errors import InputError


def parse_json(text: str, what: str, **options: Any) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique, **options)
    except json.JSONDecodeError as error:
        raise InputError(f"{what} is not valid JSON: {error.msg} at line {error.lineno}") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise InputError(f"it has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r:.200} twice")
    return result
