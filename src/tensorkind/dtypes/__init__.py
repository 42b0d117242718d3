"""Element types and tensor descriptors. Importing this does not import NumPy."""

from tensorkind.dtypes.catalog import SCALARS
from tensorkind.dtypes.core import DType, FloatFormat, Kind, Specials
from tensorkind.dtypes.ecosystems import ECOSYSTEMS
from tensorkind.dtypes.lookup import DTypeLike, dtype
from tensorkind.dtypes.spec import Dim, ImageInfo, Quantization, TensorSpec, format_shape

__all__ = [
    "ECOSYSTEMS",
    "SCALARS",
    "DType",
    "DTypeLike",
    "Dim",
    "FloatFormat",
    "ImageInfo",
    "Kind",
    "Quantization",
    "Specials",
    "TensorSpec",
    "dtype",
    "format_shape",
]
