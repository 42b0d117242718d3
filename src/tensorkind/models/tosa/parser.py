"""Reads and writes TOSA flatbuffers."""

import numpy as np

from tensorkind.errors import FileError
from tensorkind.models.flatbuffer import Schema, Table
from tensorkind.models.tosa.operators import ATTRIBUTES, NAMES

IDENTIFIER = b"TOSA"
_TABLES = {
    "Preamble": "version:Version",
    "Graph": "version:Version regions:[Region] writer:Release compatibility:Compatibility",
    "Version": "major:i minor:i patch:i draft:?",
    "Release": "major:i minor:i micro:i modifier:text",
    "Compatibility": "min_reader:Release features:Q",
    "Region": "name:text blocks:[Block]",
    "Block": "name:text operators:[Operator] tensors:[Tensor] inputs:[text] outputs:[text] shapes:[Shape]",
    "Operator": "op:I attribute_type:B attribute:Attribute inputs:[text] outputs:[text] location:Location",
    "Location": "text:text",
    "Tensor": """name:text shape:ints type:I data:bytes variable:? is_unranked:? variable_name:text offset:Q size:Q
        scale_type:I scale_data:bytes block_shape:I scale_offset:Q scale_size:Q""",
    "Shape": "name:text rank:I data:bytes",
} | dict.fromkeys(NAMES, "") | ATTRIBUTES  # fmt: skip
_SCHEMA = Schema(_TABLES, {"Attribute": NAMES})
_KNOWN_FEATURES = 0b111
_REMEDY = "Convert the model again with current TOSA tools."


def version_text(root: Table) -> str:
    version = root["version"]
    number = ".".join(str(version.get(part, -1)) for part in ("major", "minor", "patch"))
    return number + (" draft" if version.get("draft", True) else "")


def blocks_of(root: Table) -> list[Table]:
    return [block for region in root.get("regions", ()) for block in region.get("blocks", ())]


def decode(data: bytes, label: str) -> Table:
    """The root table of a file whose codes mean what they do today."""
    if data[4:8] != IDENTIFIER:
        raise FileError(f"{label}: not a TOSA model: its identifier is {data[4:8]!r}, expected {IDENTIFIER!r}.")
    try:
        # Only the version has kept its place in every schema.
        preamble = _SCHEMA.decode(data, "Preamble")
        if (major := preamble["version"].get("major", -1)) != 1:
            remedy = _REMEDY if major < 1 else "Update tensorkind."
            raise FileError(f"{label} is TOSA {version_text(preamble)}; expected 1.x, whose codes differ. {remedy}")
        root = _SCHEMA.decode(data, "Graph")
        _refuse_other_schemas(root, label)
        for tensor in (tensor for block in blocks_of(root) for tensor in block.get("tensors", ())):
            for prefix in ("", "scale_"):
                offset, size = tensor.pop(f"{prefix}offset", 0), tensor.pop(f"{prefix}size", 0)
                if offset > 1:  # past the flatbuffer, as in models over 2 GB
                    tensor[f"{prefix}data"] = np.frombuffer(data, np.uint8, size, offset)
    except (IndexError, KeyError, ValueError, OverflowError) as error:
        raise FileError(f"{label}: the TOSA model is truncated, damaged or from another schema ({error}).") from None
    return root


def _refuse_other_schemas(root: Table, label: str) -> None:
    # The drafts that led up to 1.0 also called themselves 1.1. They name no writer and have no table of shapes.
    is_early_draft = "writer" not in root and not any("shapes" in block for block in blocks_of(root))
    if root["version"].get("minor", -1) != 0 and root["version"].get("draft", True) and is_early_draft:
        raise FileError(
            f"{label} is TOSA {version_text(root)} from before the 1.0 release, when types and operators had other "
            f"codes; expected the schema of 1.0 or later. {_REMEDY}"
        )
    codes = [node.get("op", 0) for block in blocks_of(root) for node in block.get("operators", ())]
    if root.get("compatibility", {}).get("features", 0) & ~_KNOWN_FEATURES or max(codes, default=0) >= len(NAMES):
        raise FileError(
            f"{label}: this TOSA {version_text(root)} model uses an unknown operator or feature. "
            "It is damaged, or needs a newer tensorkind."
        )


def encode(root: Table) -> bytes:
    return _SCHEMA.encode(root, "Graph", IDENTIFIER)
