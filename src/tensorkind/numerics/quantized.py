"""A quantised tensor, and the block formats that have a name."""

from dataclasses import dataclass

import numpy as np

from tensorkind.dtypes import SCALARS, DType, Quantization
from tensorkind.numerics.arrays import Array


@dataclass(frozen=True)
class BlockScheme:
    """real = element * element_scale * the block's scale, and times a global scale if the scheme has one."""

    name: str
    element: DType
    scale: DType = SCALARS["float8_e8m0fnu"]
    block: int = 32
    element_scale: float = 1.0
    has_global_scale: bool = False


BLOCK_SCHEMES: dict[str, BlockScheme] = {
    scheme.name: scheme
    for scheme in (
        BlockScheme("mxfp8_e4m3", SCALARS["float8_e4m3fn"]),
        BlockScheme("mxfp8_e5m2", SCALARS["float8_e5m2"]),
        BlockScheme("mxfp6_e2m3", SCALARS["float6_e2m3fn"]),
        BlockScheme("mxfp6_e3m2", SCALARS["float6_e3m2fn"]),
        BlockScheme("mxfp4", SCALARS["float4_e2m1fn"]),
        BlockScheme("mxint8", SCALARS["int8"], element_scale=2.0**-6),
        BlockScheme("nvfp4", SCALARS["float4_e2m1fn"], SCALARS["float8_e4m3fn"], 16, has_global_scale=True),
    )
}


@dataclass(frozen=True, eq=False)
class Quantized:
    """Stored values, one element per item, and what they mean. `dequantize` gives the real values."""

    values: Array
    quantization: Quantization
    scheme: str | None = None  # a key of BLOCK_SCHEMES
    global_scale: float | None = None  # multiplies every scale

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Quantized)
            and (self.scheme, self.global_scale, self.quantization)
            == (other.scheme, other.global_scale, other.quantization)
            and self.values.dtype == other.values.dtype
            and np.array_equal(self.values, other.values)
        )
