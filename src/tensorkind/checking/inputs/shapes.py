"""Sizes for free dimensions. A size of 1 hides faults, so real ones are tried first."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorkind.checking.pairing.layouts import Axes, Shape, reordered
from tensorkind.dtypes import Dim, TensorSpec, format_shape
from tensorkind.errors import InputError, suggest

MAX_GENERATED_ELEMENTS = 1 << 30
Axis = tuple[int | None, list[str]]  # its size if that is pinned, and its names if either side leaves it free


@dataclass(frozen=True)
class Sizes:
    """One size for each kind of free dimension."""

    batch: int = 2
    length: int = 64
    height: int = 192  # unequal sides expose a swap
    width: int = 256
    past: int = 8
    channels: int = 3


def attempts(batches: Sequence[int], *, is_supplied: bool) -> Iterator[Sizes]:
    """Best first. Models often declare a dimension free that takes only certain sizes."""
    usual = Sizes()
    for change in (
        {"past": 0} if is_supplied else {},  # real data does not follow a past of noise
        {},
        {"length": 16, "height": 224, "width": 224, "past": 0},
        {"length": 512, "height": 256, "width": 256},
        {"length": 16000, "height": 640, "width": 640},
    ):
        yield from (replace(usual, batch=batch, **change) for batch in batches)


@dataclass(frozen=True)
class InputSpecs:
    """The descriptors of one input on both sides. An input that only one side has is that side's twice."""

    reference: TensorSpec
    candidate: TensorSpec
    axes: Axes = None
    only: int | None = None  # the position of that side

    def dims(self) -> list[tuple[Dim, Dim]] | None:
        """Each axis, in the reference's order, as the two sides declare it."""
        ours, theirs = self.reference.shape, self.candidate.shape
        if ours is None:
            return None if theirs is None else [(dim, dim) for dim in theirs]
        if theirs is not None and len(theirs) == len(ours):
            place = {axis: position for position, axis in enumerate(self.axes or range(len(ours)))}
            return [(dim, theirs[place[axis]]) for axis, dim in enumerate(ours)]
        # Of another rank, only the batch is known to correspond.
        is_single = bool(theirs) and self.candidate.static_shape is not None
        return [(dim, 1 if is_single and axis == 0 and len(ours) > 1 else dim) for axis, dim in enumerate(ours)]

    def largest(self) -> list[int | None]:
        """The most that each axis may be, in the reference's order."""
        ours, theirs = (replace(spec, shape=spec.largest or spec.shape) for spec in (self.reference, self.candidate))
        both = replace(self, reference=ours, candidate=theirs).dims() or ()
        return [min((dim for dim in dims if isinstance(dim, int)), default=None) for dims in both]


def dimension_kind(dims: Sequence[Dim], axis: int, *names: Dim) -> str:
    name = " ".join(str(each).lower() for each in names if isinstance(each, str))
    for kind, pattern in (
        ("total", r"total|\+"),
        ("past", r"past|cache"),
        ("batch", r"batch|\b(n|b|bs)\b"),
        ("channels", r"channel|\bc\b"),
        ("height", r"height|\bh\b"),
        ("width", r"width|\bw\b"),
        ("length", r"seq|len|time|token|frame|sample|step"),
    ):
        if re.search(pattern, name):
            return kind
    if axis == 0:
        return "batch" if len(dims) > 1 else "length"
    if len(dims) == 4 and (dims[3] in (1, 3, 4) or not isinstance(dims[3], int)):
        kinds = ("height", "width", "channels") if isinstance(dims[3], int) else ("channels", "height", "width")
        return kinds[axis - 1]
    # A recurrent state is [layers, batch, units].
    return "batch" if len(dims) == 3 and axis == 1 and dims[0] in (2, 4) else "length"


def _axis_names(specs: InputSpecs, axis: int, declared: tuple[Dim, Dim], kind: str) -> list[str]:
    """What --dim may call an axis, most specific first."""
    position = specs.axes.index(axis) if specs.axes else axis
    by_place = [f"{specs.reference.name}:{axis}"]
    if specs.candidate.name != specs.reference.name:
        by_place.append(f"{specs.candidate.name}:{position}")
    return [*by_place, *(dim for dim in declared if isinstance(dim, str)), kind]


def pinned_size(specs: InputSpecs, axis: int, requested: Mapping[str, int]) -> int | None:
    """That of one axis, if a model or the user gives it."""
    if not specs.dims():
        return None
    size, names = _axes([specs], {})[0][0][axis]
    return size if size is not None else next((requested[name] for name in names if name in requested), None)


def _axes(described: Sequence[InputSpecs], given: Mapping[int, Shape]) -> tuple[list[list[Axis]], dict[str, int]]:
    """Those of each input, and the sizes that a model or a supplied input pins, by name."""
    axes = []
    fixed: dict[str, int] = {}
    for position, specs in enumerate(described):
        declared = specs.dims()
        if declared is None and position not in given:
            name = specs.reference.name
            raise InputError(f"Input {name!r} declares no shape. Supply it with --input {name}=FILE.")
        merged = [next((dim for dim in both if isinstance(dim, int)), None) for both in declared or ()]
        row = []
        for axis, both in enumerate(declared or ()):
            size = given[position][axis] if position in given else merged[axis]
            is_free = not all(isinstance(dim, int) for dim in both)
            names = _axis_names(specs, axis, both, dimension_kind(merged, axis, *both)) if is_free else []
            # A size that one side or a supplied file pins holds for every dimension of that name.
            fixed |= {name: size for name in names if size is not None and name not in fixed}
            row.append((size, names))
        axes.append(row)
    return axes, fixed


@dataclass(frozen=True)
class FreeDimension:
    name: str  # as --dim takes it
    kind: str
    size: int
    symbols: tuple[str, ...]  # what the models call the axes that it covers


def free_dimensions(
    described: Sequence[InputSpecs], shapes: Sequence[Shape], supplied: Collection[int], requested: Collection[str]
) -> list[FreeDimension]:
    """Those that nothing pins. A kind goes by its own name, unless only some of its axes are free."""
    axes, fixed = _axes(described, {place: shapes[place] for place in supplied})
    sized = [
        (names, size)
        for row, shape in zip(axes, shapes, strict=True)
        for (_, names), size in zip(row, shape, strict=False)
    ]
    pinned = {*fixed, *(name for names, _ in sized if any(n in requested for n in names) for name in names)}
    found: dict[str, FreeDimension] = {}
    for names, size in (axis for axis in sized if axis[0] and axis[0][-1] != "total"):
        kind, symbols = names[-1], [name for name in names[:-1] if not re.search(r":\d+$", name)]
        is_open = symbols and kind not in requested and pinned.isdisjoint(names[:-1])
        if name := kind if kind not in pinned else symbols[0] if is_open else None:
            earlier = found[name].symbols if name in found else ()
            found[name] = FreeDimension(name, kind, size, tuple(dict.fromkeys([*earlier, *symbols[:1]])))
    return list(found.values())


def resolve(
    described: Sequence[InputSpecs], given: Mapping[int, Shape], requested: Mapping[str, int], sizes: Sizes
) -> tuple[list[Shape], dict[str, int]]:
    """Each input's shape on the reference's side, and the size of each kind of dimension.

    `given` holds the shapes of supplied inputs, by position.
    """
    axes, fixed = _axes(described, given)
    known = list(dict.fromkeys(name for row in axes for _, names in row for name in names))
    for name, size in requested.items():
        if name not in known:
            listed = f"the free ones are {', '.join(known)}" if known else "the inputs have no free dimension"
            raise InputError(f"There is no free dimension {name!r}; {listed}.{suggest(name, known)}")
        if fixed.get(name, size) != size:
            raise InputError(
                f"Dimension {name!r} cannot be {size}: a model or an input file fixes it at {fixed[name]}."
            )
    fixed |= requested
    kinds = dict(vars(sizes))
    for _, names in (axis for row in axes for axis in row):
        if pinned := [fixed[name] for name in names if name in fixed]:
            kinds[names[-1]] = pinned[0]
    for specs, row in zip(described, axes, strict=True):
        for (declared, names), most in zip(row, specs.largest(), strict=False):
            if declared is None and most is not None:
                if too_large := next((name for name in names if requested.get(name, 0) > most), None):
                    raise InputError(
                        f"Dimension {too_large!r} cannot be {requested[too_large]}: a model's limit is {most}."
                    )
                kinds[names[-1]] = min(kinds.get(names[-1], most), most)
    has_past = any(names[-1:] == ["past"] for row in axes for _, names in row)
    kinds["past"] *= has_past
    kinds.setdefault("total", kinds["past"] + kinds["length"])

    def size_of(size: int | None, names: list[str]) -> int:
        return size if size is not None else next((fixed[n] for n in names if n in fixed), kinds[names[-1]])

    return [given.get(position, tuple(size_of(*axis) for axis in row)) for position, row in enumerate(axes)], kinds


def candidate_shape(specs: InputSpecs, shape: Shape) -> Shape:
    """The candidate's shape for a reference input of this shape."""
    moved = reordered(shape, specs.axes)
    if specs.candidate.accepts_shape(moved):
        return moved
    fitted = fit(specs.candidate, moved)
    if fitted is None:
        raise InputError(
            f"Input {specs.reference.name!r} of shape {format_shape(shape)} does not fit the candidate's "
            f"{specs.candidate.name!r}, {specs.candidate}. Set the free sizes with --dim NAME=N."
        )
    return fitted


def fit(spec: TensorSpec, shape: Shape) -> Shape | None:
    """The shape that so many values take in `spec`: the last free dimension takes up the rest, and others are 1."""
    if spec.shape is None:
        return shape
    sizes = [dim if isinstance(dim, int) else 1 for dim in spec.shape]
    count, known = math.prod(shape), math.prod(sizes)
    free = [axis for axis, dim in enumerate(spec.shape) if not isinstance(dim, int)]
    if free and known and count % known == 0:
        sizes[free[-1]] = count // known
    elif count != known:
        return None
    return tuple(sizes)
