from .dtypes import DType as DType
from .dtypes import Quantization as Quantization
from .dtypes import TensorSpec as TensorSpec
from .dtypes import dtype as dtype
from .errors import Error as Error
