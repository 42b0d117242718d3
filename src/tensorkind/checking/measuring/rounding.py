"""What the types in a group say about its rounding."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tensorkind.checking.encoding import Encoding
from tensorkind.checking.measuring.constants import ROUNDING, Match, operators_behind
from tensorkind.checking.measuring.figures import Rounding
from tensorkind.checking.measuring.precision import FULL_PRECISION, precision_of, with_bodies
from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.pairing.likeness import likeness, spread_of
from tensorkind.checking.pairing.structure import POINTWISE, Structure, Structures
from tensorkind.checking.sides.protocol import Sides
from tensorkind.checking.sketch import Glimpse, Glimpses, infinities_in, kept_of
from tensorkind.models.constants import Use
from tensorkind.models.graph import PRODUCTS, Role
from tensorkind.numerics.arrays import Array

_LONGEST_ABSORPTION = 8  # operators; the cubic in a GELU has three
_CLIPPED_SHARE = 0.002  # a range that was calibrated on the largest value is touched, but not by this many
_FEWEST_LEVELS = 16  # below this, moving the inputs by a step or two does not move a tensor to other levels
# Weights reach about six deviations across a block; with one scale for a whole tensor, outliers make that fifty.
_BLOCK_DEVIATIONS, _TENSOR_DEVIATIONS = 6, 25


def rounding_of(
    group: Group,
    matches: Sequence[Match],
    remaining: Sequence[Match],
    sides: Sides,
    structures: Structures,
    seen: Glimpses,
) -> Rounding:
    """`remaining` are the matches whose rounding is still in the group's error."""
    pair, grids = group.pair, [end.grid for end in group.pair.ends]
    inner = list(_inner_tensors(group, structures))
    bits = [encoding.precision for _, _, encoding in inner]
    relative = [match.noise for match in remaining if match.is_relative]
    absolute = [match.noise for match in remaining if not match.is_relative]
    # Given integer weights, a runtime is free to quantise the other operand too.
    has_codes = any(t and t.constant.codes is not None and t.reader.role in PRODUCTS for m in matches for t in m.terms)
    bits += [8] if has_codes and any(8 < read.coarser.precision < math.inf for read in group.reads) else []
    is_compound, has_numbers = False, not all(each.coarser.is_exact for each in (pair, *group.reads))
    for side, (structure, span) in enumerate(zip(structures, group.spans, strict=True)):
        inside = list(with_bodies(structure.graph, span.operators))
        bits += [precision_of(g, op) for g, op in inside if g is not structure.graph]
        bits += [8 for _, operator in inside if operator.quantizes_at_run_time]
        narrow = [Encoding(op.computes_in) for op in span.operators if op.computes_in and has_numbers]
        # Indices cannot be nudged, and a nudge by whole steps would move a fault's error far more than this rounding.
        if pair.coarser.step or all(read.coarser.is_exact for read in group.reads):
            relative += [ROUNDING * encoding.eps for encoding in narrow]
        else:
            bits += [encoding.precision for encoding in narrow]
        # Only sums, and results that are computed with further, are rounded on the way.
        sums = any(op.role not in (*POINTWISE, Role.DISCRETE, Role.SELECT, Role.LOOKUP) for op in span.working)
        is_compound |= (
            sums or any(op.role in POINTWISE for op in span.working[:-1]) or len(inside) > len(span.operators)
        )
        relative.append(_unread_noise(group, side, matches, sides, structures))
        # What is computed from shapes alone and then quantised, as positions are, is a constant that cannot be read.
        for operator in operators_behind(structure, span)[: -len(span.operators) or None]:
            spec = structure.graph.specs.get(operator.outputs[0]) if operator.role is Role.CONVERT else None
            if spec and spec.quantization and operator.inputs[0] not in structure.graph.constants:
                absolute.append(ROUNDING * Encoding.of(spec).step)

    inner_precision = min(bits, default=math.inf)
    # What only one side reads, the other computes for itself, with whatever error that has gathered.
    for read in group.reads if all(span.operators for span in group.spans) else ():
        if (read.names[0] in group.spans[0].reads) != (read.names[1] in group.spans[1].reads):
            relative.append(10 ** (-max(likeness(read, seen).snr_db, 0) / 20))
    is_regridded = any(len({end.grid.step for end in read.ends} - {0}) > 1 for read in group.reads)
    jumps, is_unknown = group.has(Role.DISCRETE), not all(span.operators for span in group.spans)
    rounds_inside = inner_precision < FULL_PRECISION or is_regridded
    rounds_inside |= (is_compound or is_unknown) and (jumps or not pair.coarser.step)
    rounds_inside |= jumps and any(read.coarser.step for read in group.reads)  # quantised values tie
    eps = max(grid.eps for grid in (*grids, *(read.coarser for read in group.reads if not pair.coarser.step)))
    layers = [len(span.having(*PRODUCTS)) for span in group.spans]
    is_unmatched = any(m.noise and m.is_relative and not (m.error and m.error.most_steps <= 1) for m in remaining)
    return Rounding(
        step=pair.coarser.step,
        finer_step=min(grid.step for grid in grids) if grids[0] != grids[1] else 0.0,
        is_shared_grid=grids[0] == grids[1],
        eps=eps,
        smallest=max((form.smallest_positive for g in grids if (form := g.dtype.float_format)), default=0.0),
        is_exact=pair.coarser.is_exact,
        is_approximated=group.has(Role.CURVE, Role.SOFTMAX),
        jumps=jumps,
        inner_precision=inner_precision,
        rounds_inside=rounds_inside,
        relative_noise=math.hypot(*relative),
        absolute_noise=math.hypot(*absolute),
        is_transplanted=len(remaining) < len(matches),
        is_strained=any(
            _is_strained(encoding, _codes_of(name, encoding, structures[side], [s[side] for s in seen]))
            for side, name, encoding in inner
        ),
        absorbs_overflow=eps > 2**-20 and _is_absorbed(structures[group.shown], pair.names[group.shown]),
        full_channels=_full_channels(matches),
        is_opaque=min(layers) > 1 and is_unmatched,
        lone_rectifier=None if rounds_inside or is_unknown else _lone_rectifier(group),
    )


def _lone_rectifier(group: Group) -> int | None:
    clamps = [any(op.bounds and op.bounds[0] == 0 for op in span.working[-1:]) for span in group.spans]
    return clamps.index(True) if group.pair.coarser.step and sum(clamps) == 1 else None


def _is_absorbed(structure: Structure, name: str) -> bool:
    """Whether a tensor only ever reaches a saturating curve, which treats an infinity as any large value."""
    pending = [name]
    for each in pending:
        readers = structure.readers(each)
        if structure.is_output(each) or not readers:
            return False
        for reader in (reader for reader in readers if reader.kind not in ("tanh", "sigmoid", "erf")):
            if reader.kind not in ("add", "mul") or len(pending) > _LONGEST_ABSORPTION:
                return False
            pending += reader.outputs
    return True


def _full_channels(matches: Sequence[Match]) -> tuple[bool, ...]:
    """Where an integer bias takes over half of its type's range, and so leaves the sum of products too little."""
    for constant in (term.constant for match in matches for term in match.terms if term):
        if constant.use is Use.OFFSET and constant.codes is not None and constant.codes.itemsize >= 4:
            full = np.abs(constant.codes.reshape(-1).astype(float)) > constant.code_limits[1] / 2
            if full.any() and not full.all():
                return tuple(full.tolist())
    return ()


def _inner_tensors(group: Group, structures: Structures) -> Iterator[tuple[int, str, Encoding]]:
    """The unpaired ones that are rounded otherwise than the paired ones are."""
    for side, (structure, span) in enumerate(zip(structures, group.spans, strict=True)):
        edges = [pair.ends[side].grid for pair in (group.pair, *group.reads)]
        for name in (name for operator in span.operators for name in operator.outputs):
            spec = structure.graph.specs.get(name)
            encoding = structure.end(name).encoding if name in structure.observed else spec and Encoding.of(spec)
            if encoding and encoding.precision < FULL_PRECISION and encoding not in edges:
                yield side, name, encoding


def _codes_of(name: str, encoding: Encoding, structure: Structure, samples: Sequence[Glimpse]) -> list[Array]:
    """Where a runtime shows them only once they are dequantised, they are recovered from that."""
    if name in structure.observed:
        return [kept_of(values[name]) for values in samples if name in values]
    readers = (op for op in structure.graph.consumers.get(name, []) if op.role is Role.CONVERT)
    copies = [copy for op in readers for copy in op.outputs[:1] if copy in structure.observed]
    is_shown = (
        copies and encoding.step and structure.end(copies[0]).grid == encoding != structure.end(copies[0]).encoding
    )
    return [encoding.store(kept_of(values[copies[0]])) for values in samples] if is_shown else []


def _is_strained(encoding: Encoding, stored: Sequence[Array]) -> bool:
    if not (encoding.step and stored):
        return False
    codes = np.concatenate([values.reshape(-1) for values in stored]).astype(np.float32)
    # A range that ends at zero is an activation, not a calibration.
    ends = [code for code, real in zip((encoding.dtype.min, encoding.dtype.max), encoding.limits, strict=True) if real]
    return bool(codes.size) and bool(np.isin(codes, ends).mean() > _CLIPPED_SHARE or np.ptp(codes) < _FEWEST_LEVELS)


def _unread_noise(group: Group, side: int, matches: Sequence[Match], sides: Sides, structures: Structures) -> float:
    """The relative rounding of weights that cannot be read, from their bits alone."""
    if recorded := sides[side].recorded:
        bits = recorded.precision if group.has(*PRODUCTS, Role.LOOKUP) else math.inf
    else:
        structure, span = structures[side], group.spans[side]
        terms = (term for match in matches if (term := match.terms[side]))
        read = {term.reader.index for term in terms if term.constant.use is Use.WEIGHTS and not term.is_inner}
        unread = [op for op in span.having(*PRODUCTS, Role.LOOKUP) if op.index not in read]
        preparing = operators_behind(structure, type(span)(unread, ()))[: -len(unread) or None]
        sizes = [precision_of(structure.graph, op) for op in preparing] + [op.weight_bits or math.inf for op in unread]
        bits = min(sizes, default=math.inf)
    if bits >= FULL_PRECISION:
        return 0.0
    return ROUNDING * (_BLOCK_DEVIATIONS if bits != 8 else _TENSOR_DEVIATIONS) / 2**bits


def overflows_inside(group: Group, structures: Structures, seen: Glimpses) -> int:
    """The infinities that narrow floats on the way came to hold, in runs in which the group read none."""
    count = 0
    for side, (structure, span) in enumerate(zip(structures, group.spans, strict=True)):
        names = [name for operator in span.operators for name in operator.outputs if name in structure.observed]
        narrow = [
            n for n in names if n != group.pair.names[side] and structure.end(n).encoding.eps > 2**-FULL_PRECISION * 2
        ]
        for values in (sample[side] for sample in seen if narrow):
            if not any(
                infinities_in(values[name]) or spread_of(kept_of(values[name])).infinities for name in span.reads
            ):
                count += sum(infinities_in(values[name]) for name in narrow)
    return count
