"""A vendor's compiled model, which only the board can read. MODEL.json beside it lists its inputs and outputs:

{"inputs": [{"name": "x", "type": "int8", "shape": [1, 8], "scale": 0.1, "zero_point": 0}], "outputs": [...]}
"""

import json
from dataclasses import replace

import tensorkind as tk
from tensorkind.plugins import FileError, opaque_graph


def read(content, label, signature):
    listing = content.with_suffix(".json")
    try:
        described = json.loads(listing.read_bytes())
        inputs, outputs = ([_spec(entry) for entry in described[role]] for role in ("inputs", "outputs"))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise FileError(f"{label}: {listing.name} should list its inputs and outputs ({error!r}).") from None
    return replace(opaque_graph(label, "image", content, inputs, outputs), data_files=(listing,))


def _spec(entry):
    scales = tk.Quantization(entry["scale"], entry.get("zero_point", 0)) if "scale" in entry else None
    return tk.TensorSpec(tk.dtype(entry["type"]), tuple(entry["shape"]), entry["name"], quantization=scales)
