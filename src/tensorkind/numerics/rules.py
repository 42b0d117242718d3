"""What a cast does where libraries disagree: rounding, overflow and NaN."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, get_args

from tensorkind.dtypes import SCALARS, DType, Kind
from tensorkind.errors import InputError, suggest

type Rounding = Literal["nearest_even", "nearest_away", "toward_zero", "up", "down", "stochastic"]
type Overflow = Literal["saturate", "infinity", "nan", "wrap", "error"]
type CastRules = Literal["onnx", "torch", "ml_dtypes"]


@dataclass(frozen=True)
class CastRule:
    rounding: Rounding
    overflow: Overflow
    nan_code: int | None = None  # the code that NaN gets in a type without one; None makes it an error
    through_float32: bool = False  # round twice
    by_exponent_field: bool = False  # for e8m0: no sign, and float32 subnormals round as if they were normal


def require_choice(subject: str, found: object, known: Iterable[str]) -> None:
    names = list(known)
    if found not in names:
        raise InputError(f"{subject} is {found!r}; expected one of {', '.join(names)}.{suggest(str(found), names)}")


def overflow_choices(target: DType) -> list[Overflow]:
    """The first is the default."""
    layout = target.float_format
    if layout is None:
        return ["saturate", "wrap", "error"]
    if layout.has_infinity:
        return ["infinity", "saturate", "nan", "error"]
    return ["saturate", "nan", "error"] if layout.has_nan else ["saturate", "error"]


def _is_scale(target: DType) -> bool:
    return target.float_format is not None and not target.float_format.has_zero


def _as_c(source: DType, target: DType) -> CastRule:
    """C's conversions. It leaves floats beyond an integer's range undefined; those saturate, and NaN is an error."""
    if target.kind is Kind.BOOL:
        return CastRule("nearest_even", "saturate", nan_code=1)
    if target.is_integer:
        return CastRule("toward_zero", "saturate" if source.is_float else "wrap")
    choices = overflow_choices(target)
    return CastRule("nearest_even", "nan" if "nan" in choices and "infinity" not in choices else choices[0])


def _onnx(source: DType, target: DType) -> CastRule:
    if target.is_float and target.bits == 8:
        return CastRule("up" if _is_scale(target) else "nearest_even", "saturate")
    if target.is_integer and target.bits < 8:
        return CastRule("nearest_even", "wrap")
    return _as_c(source, target)


def _rounds_twice(source: DType, target: DType) -> bool:
    return target.is_float and target.bits < 32 and not source.is_lossless_to(SCALARS["float32"])


def _torch(source: DType, target: DType) -> CastRule:
    rule = replace(_as_c(source, target), through_float32=_rounds_twice(source, target))
    if _is_scale(target):
        return replace(rule, rounding="nearest_away", by_exponent_field=True)
    return replace(rule, overflow="saturate") if target.name == "float8_e4m3fn" else rule


def _ml_dtypes(source: DType, target: DType) -> CastRule:
    rule = _as_c(source, target)
    if _is_scale(target):
        return replace(rule, rounding="nearest_away")
    if target.float_format and not target.float_format.has_nan:
        return replace(rule, nan_code=1 << target.bits - 1)
    return rule


_CONVENTIONS: dict[str, Callable[[DType, DType], CastRule]] = {"onnx": _onnx, "torch": _torch, "ml_dtypes": _ml_dtypes}


def cast_rule(
    source: DType, target: DType, rounding: Rounding | None, overflow: Overflow | None, rules: CastRules | None
) -> CastRule:
    """The rule for two real scalar types. `rounding` and `overflow` override the convention's."""
    rule = CastRule("nearest_even", overflow_choices(target)[0])
    if rules is not None:
        require_choice("rules", rules, _CONVENTIONS)
        rule = _CONVENTIONS[rules](source, target)
    if rounding is not None:
        require_choice("rounding", rounding, get_args(Rounding.__value__))
        rule = replace(rule, rounding=rounding)
    if overflow is not None:
        require_choice(f"overflow for {target}", overflow, overflow_choices(target))
        rule = replace(rule, overflow=overflow)
    return rule
