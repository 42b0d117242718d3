"""Which side is right: each one's distance from the reference's operator computed in float64."""

import math

import numpy as np

from tensorkind.checking.inspection.findings import Finding
from tensorkind.checking.masks import without_masks
from tensorkind.checking.results import Example
from tensorkind.models.graph import Graph
from tensorkind.numerics.compare import compare

# A convolution in plain NumPy holds each value once for every place of its kernel, at eight bytes.
_MOST_VALUES = 1 << 21


def distances_db(finding: Finding, example: Example, reference: Graph) -> tuple[float, float] | None:
    """The reference's SNR and the candidate's. None unless the operator is a float one that can be computed so."""
    pair, stored = finding.group.pair, example.reference_values
    is_quantized = any(each.coarser.quantization for each in (pair, *finding.group.reads))
    is_float = pair.coarser.eps and not is_quantized and finding.group.spans[0].operators
    if not is_float or max(values.size for values in stored.values()) > _MOST_VALUES:
        return None
    truth = reference.in_float64(pair.reference.name, {n: v for n, v in stored.items() if n != pair.reference.name})
    if truth is None or not pair.fits(truth.shape, example.actual.shape):
        return None
    truth = pair.lay_out(truth).reshape(example.actual.shape)
    found = [compare(*without_masks(side.astype(np.float64), truth)) for side in (example.expected, example.actual)]
    ours, theirs = (-math.inf if each.nan_mismatches or each.inf_mismatches else each.snr_db for each in found)
    return ours, theirs
