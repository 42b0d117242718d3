"""Element types and tensor descriptors. Importing this does not import NumPy."""

from tensorkind.dtypes.catalog import Kind
from tensorkind.dtypes.core import ECOSYSTEMS, SCALARS, DType
from tensorkind.dtypes.float_format import FloatFormat, Specials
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
