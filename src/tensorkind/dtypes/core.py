"""Element types, with the facts that follow from their declarations and their place in each ecosystem."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tensorkind.dtypes.catalog import DECLARATIONS, LANE_NAMES, LANES, Kind
from tensorkind.dtypes.ecosystems import TABLES, Code, Entry
from tensorkind.dtypes.float_format import FloatFormat
from tensorkind.errors import DTypeError, suggest

if TYPE_CHECKING:
    import numpy as np

# NumPy has no int48, so its arrays are int64 with the type's name under this key in the dtype's metadata.
NUMPY_TAG = "tensorkind"


@dataclass(frozen=True, repr=False)
class DType:
    """An element type. Get one from `tensorkind.dtype`. `bits` and the limits are those of one lane."""

    name: str
    kind: Kind
    bits: int
    float_format: FloatFormat | None = None  # of each part, for a complex type
    lanes: int = 1
    lane_type: DType | None = None  # set for vectors, also those of one lane

    def __repr__(self) -> str:
        return f"dtype({self.name!r})"

    def __str__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def is_integer(self) -> bool:
        return self.kind in (Kind.INT, Kind.UINT)

    @property
    def is_vector(self) -> bool:
        return self.lane_type is not None

    @cached_property
    def is_packed(self) -> bool:
        """Whether files and runtimes hold it in fewer bits than a NumPy array does."""
        return self.bits not in (0, 8, 16, 32, 64, 128)

    @property
    def scalar(self) -> DType:
        return self.lane_type or self

    def vector(self, lanes: int) -> DType:
        if not 1 <= lanes <= len(LANE_NAMES):
            raise DTypeError(f"A vector of {self} cannot have {lanes} lanes; expected 1 to {len(LANE_NAMES)}.")
        if f"{self.scalar}x{lanes}" not in LANES:
            raise DTypeError(f"{self} has no vector form; lanes are integers or floats of 8, 16, 32 or 64 bits.")
        return replace(self.scalar, name=f"{self.scalar}x{lanes}", lanes=lanes, lane_type=self.scalar)

    @cached_property
    def min(self) -> int | float:
        """The lowest finite value."""
        if self.float_format:
            return self.float_format.min
        return -self.max - 1 if self.kind is Kind.INT else 0 * self.max

    @cached_property
    def max(self) -> int | float:
        """The highest finite value."""
        if self.float_format:
            return self.float_format.max
        self._require(self.kind is not Kind.STRING, "range")
        return 1 if self.kind is Kind.BOOL else (1 << self.bits - (self.kind is Kind.INT)) - 1

    @property
    def eps(self) -> float:
        """The distance from 1 to the next value."""
        self._require(self.kind is not Kind.STRING, "epsilon")
        return self.float_format.eps if self.float_format else 1.0

    def quantized_range(self, *, narrow: bool = False) -> tuple[int | float, int | float]:
        """The stored values that quantisation may produce; `narrow` keeps a signed range symmetric."""
        self._require(self.is_float or self.is_integer, "quantised range")
        return (-self.max if narrow and self.kind is Kind.INT else self.min), self.max

    @property
    def qmin(self) -> int | float:
        return self.quantized_range()[0]

    @property
    def qmax(self) -> int | float:
        return self.quantized_range()[1]

    def nbytes(self, count: int = 1) -> int:
        """The bytes that `count` elements take when packed."""
        if not self.bits:
            self._require(False, "fixed size")
        return -(-count * self.bits * self.lanes // 8)

    @property
    def alignment(self) -> int:
        """In bytes, as HIP lays it out: three lanes align as one does."""
        return self.storage.scalar.nbytes(1 if self.lanes == 3 else self.lanes)

    @property
    def storage(self) -> DType:
        """The standard C type that holds one unpacked element: its value if an integer, else its bits."""
        if self.kind is Kind.BOOL:
            return self._like("uint8")
        if self.is_integer:
            return self._like(f"{self.kind}{max(8, 1 << (self.bits - 1).bit_length())}")
        if self.is_float and self.bits < 32:
            return self._like(f"uint{max(8, self.bits)}")
        return self

    @property
    def compute(self) -> DType:
        """The type that reference implementations do arithmetic in."""
        if self.is_integer:
            return self._like(next(n for n in ("int32", "int64", "uint64") if self.is_lossless_to(self._like(n))))
        if self.is_float and self.bits < 32:
            return self._like("float32")
        return self._like("complex64") if self.kind is Kind.COMPLEX and self.bits < 64 else self

    @property
    def accumulator(self) -> DType:
        """The type that a dot product of such elements sums in; for int8 and int16, TOSA's."""
        if not self.is_integer or self.bits <= 8:
            return self.compute
        return self._like("int48" if self.bits <= 16 else "uint64" if self.max >= 2**63 else "int64")

    def is_lossless_to(self, other: DType) -> bool:
        """Whether a cast to `other` keeps every value, infinity, NaN and the sign of zero included."""
        if self.kind is Kind.STRING or other.kind is Kind.STRING or self.lanes != other.lanes:
            return self == other
        if self.kind is Kind.COMPLEX and other.kind is not Kind.COMPLEX:
            return False
        if self.float_format:
            return other.float_format is not None and self.float_format.fits_in(other.float_format)
        in_range = other.min <= self.min and self.max <= other.max
        if other.float_format:
            return in_range and max(-self.min, self.max) <= 2 << other.float_format.mantissa_bits
        return in_range

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The dtype of arrays of this type: objects for strings, and fields x, y, z, w for vectors."""
        import numpy as np

        if self.lane_type:
            return np.dtype([(lane, self.lane_type.numpy) for lane in LANE_NAMES[: self.lanes]])
        if self.kind is Kind.STRING:
            return np.dtype(object)
        if self.name == "int48":
            return np.dtype(np.int64, metadata={NUMPY_TAG: self.name})
        if hasattr(np, self.name):
            return np.dtype(self.name)
        import ml_dtypes  # slow to import, and most models need none of its types

        scalar_type: type[np.generic] = getattr(ml_dtypes, self.name)
        return np.dtype(scalar_type)

    def spelling(self, ecosystem: str) -> str:
        """The type's name in an ecosystem, such as "Float16" in "winml"."""
        return find_ecosystem(ecosystem).entry(self).spelling

    def code(self, ecosystem: str) -> Code:
        """The type's enum value in an ecosystem; a tuple for "dlpack" and "hip-channel"."""
        return find_ecosystem(ecosystem).code(self)

    def _like(self, scalar_name: str) -> DType:
        return SCALARS[scalar_name].vector(self.lanes) if self.is_vector else SCALARS[scalar_name]

    def _require(self, condition: bool, fact: str) -> None:
        if not condition:
            raise DTypeError(f"{self} has no {fact}.")


@dataclass(frozen=True)
class Ecosystem:
    name: str
    title: str
    entries: Mapping[str, Entry]  # by our name; where types share a spelling or a code, the first is meant

    def entry(self, dtype: DType) -> Entry:
        if dtype.name in self.entries:
            return self.entries[dtype.name]
        nearest = self.nearest_lossless(dtype)
        remedy = (
            f"The nearest type there that holds every value is {nearest} ({self.entries[nearest.name].spelling})."
            if nearest
            else "No type there holds every value."
        )
        raise DTypeError(f"{self.title} has no {dtype}. {remedy}")

    def code(self, dtype: DType) -> Code:
        spelling, code = self.entry(dtype)
        if code is None:
            raise DTypeError(f"{self.title} has no code for {dtype}, only the spelling {spelling!r}.")
        return code

    def from_code(self, code: Code) -> DType:
        for name, entry in self.entries.items():
            if entry.code == code:
                return TYPES[name]
        known = sorted({entry.code for entry in self.entries.values() if isinstance(entry.code, int)})
        expected = f"; expected one of {', '.join(map(str, known))}" if known else ""
        raise DTypeError(f"{self.title} has no element type with the code {code}{expected}.")

    def nearest_lossless(self, dtype: DType) -> DType | None:
        holders = [TYPES[name] for name in self.entries if dtype.is_lossless_to(TYPES[name])]
        return min(
            holders,
            key=lambda held: (
                held.kind is Kind.COMPLEX,
                held.is_float != dtype.is_float,
                held.bits,
                held.kind != dtype.kind,
            ),
            default=None,
        )


SCALARS = {declared.name: DType(*declared) for declared in DECLARATIONS}
VECTORS = {name: SCALARS[lane.name].vector(count) for name, (lane, count) in LANES.items() if name not in SCALARS}
TYPES = SCALARS | VECTORS
ECOSYSTEMS = {name: Ecosystem(name, *table) for name, table in TABLES.items()}
_OTHER_NAMES = {
    "ml-dtypes": "numpy",
    "pytorch": "torch",
    "litert": "tflite",
    "js": "web",
    "onnxruntime-js": "web",
    "micro": "tflite",
    "tflite-micro": "tflite",
    "ggml": "gguf",
}


def find_ecosystem(name: str) -> Ecosystem:
    key = name.lower().replace("_", "-")
    key = _OTHER_NAMES.get(key, key)
    if key not in ECOSYSTEMS:
        raise DTypeError(
            f"Unknown ecosystem {name!r}; expected one of {', '.join(ECOSYSTEMS)}.{suggest(key, ECOSYSTEMS)}"
        )
    return ECOSYSTEMS[key]
