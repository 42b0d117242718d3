"""An output's error summed over samples, in constant memory. The losses of consecutive samples merge into one."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from string import ascii_letters

import numpy as np

from tensorkind.checking.judging.thresholds import LOST_POINTS, OCCURRING_ENERGY, PHANTOM_SHARE, SCORE_STEP
from tensorkind.checking.masks import without_masks
from tensorkind.checking.measuring.choices import Choice, Form
from tensorkind.checking.measuring.figures import Gap, OutputError, Survival
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.settings import Tolerance
from tensorkind.checking.sketch import Glimpses, Sketch
from tensorkind.dtypes import format_shape
from tensorkind.numerics.arrays import Array
from tensorkind.numerics.compare import compare
from tensorkind.numerics.measures import decibels

# A variance from fewer than eight values is often a small part of the true one, and from two nearly always.
_FEWEST_FOR_VARIATION, _FEWEST_FOR_ROUGH = 8, 3
# Below a few ulps of float32, at the size of the whole output, a part's variation is only rounding.
_RESOLUTION = 2.0**-20
_WHOLE = (0, 0)
_VALUES_AT_ONCE = 1 << 18  # each is widened to float64


@dataclass(frozen=True)
class Watched:
    """An output, and what else is measured about it."""

    pair: Pair
    choice: Choice | None = None
    labels: Array | None = None  # a row for each sample; negative where there is no label
    holds_scores: bool = False  # a softmax or a saturating curve wrote some of it


@dataclass
class Sums:
    samples: int = 0
    numbers: int = 0  # the reference's values that are not NaN
    signal: float = 0.0
    error: float = 0.0
    mismatches: int = 0
    nonfinite: int = 0
    cosine: float = 0.0
    rows: int = 0
    same_picks: int = 0
    kl: float = 0.0
    regret: float = 0.0
    labelled: int = 0
    reference_right: int = 0
    candidate_right: int = 0


@dataclass
class OutputLoss:
    sums: Sums = field(default_factory=Sums)
    largest_sample_error: float = 0.0
    max_abs_error: float = 0.0
    identical: bool = True
    shape_conflict: str | None = None
    worst: tuple[float, int] = (math.inf, 0)  # a sample's SNR and its index
    # By axis and its size, for each slice: the count, sum and energy of the reference's values, and the error's energy.
    parts: dict[tuple[int, int], Array] | None = None
    # Checksums of each side's first few different samples, or two if a lone sample holds different values.
    distinct: tuple[frozenset[int], frozenset[int]] = (frozenset(), frozenset())
    is_uneven: tuple[bool, bool] = (False, False)

    def merge(self, later: OutputLoss) -> None:
        for name in (each.name for each in fields(Sums)):
            setattr(self.sums, name, getattr(self.sums, name) + getattr(later.sums, name))
        self.largest_sample_error = max(self.largest_sample_error, later.largest_sample_error)
        self.max_abs_error = max(self.max_abs_error, later.max_abs_error)
        self.identical &= later.identical
        self.shape_conflict = self.shape_conflict or later.shape_conflict
        self.worst = min(self.worst, later.worst)
        if self.parts is None or later.parts is None:
            self.parts = self.parts or later.parts
        else:  # an axis whose size changes has no slices to follow
            self.parts = {key: sums + later.parts[key] for key, sums in self.parts.items() if key in later.parts}
        ours, theirs = (frozenset(sorted(a | b)[:2]) for a, b in zip(self.distinct, later.distinct, strict=True))
        self.distinct = ours, theirs
        self.is_uneven = self.is_uneven[0] or later.is_uneven[0], self.is_uneven[1] or later.is_uneven[1]

    def figures(self, watched: Watched) -> OutputError:
        sums = self.sums
        varies = [
            len(seen) > 1 if sums.samples > 1 else uneven
            for seen, uneven in zip(self.distinct, self.is_uneven, strict=True)
        ]
        return OutputError(
            self._survival(watched),
            snr_db=decibels(sums.signal, sums.error),
            worst_sample_db=decibels(sums.signal / sums.samples, self.largest_sample_error),
            mismatches=sums.mismatches,
            nonfinite=sums.nonfinite,
            shape_conflict=bool(self.shape_conflict),
            is_exact=watched.pair.coarser.is_exact,
            has_distance=bool(sums.error or not sums.mismatches),
            has_numbers=bool(sums.numbers) or not any(self.is_uneven),
            varies=varies[0] and bool(sums.numbers),
            candidate_varies=varies[1],
        )

    def gap(self, pair: Pair) -> Gap:
        sums, grid = self.sums, pair.coarser
        counts = sums.numbers, sums.signal, sums.error, self.max_abs_error, sums.mismatches, sums.nonfinite
        return Gap(grid.step, grid.eps, pair.is_counted, *counts, bool(self.shape_conflict), self.identical)

    def _survival(self, watched: Watched) -> Survival:
        sums, rows, choice = self.sums, self.sums.rows, watched.choice
        is_scores = watched.holds_scores and 0 < watched.pair.coarser.step <= SCORE_STEP
        whole_db = parts_db = rough_db = level_db = math.inf
        if self.parts and sums.error:
            count, total, energy, error = self.parts[_WHOLE][:, 0]
            # A constant has no variation to lose, so it is held to its size.
            whole_db = decibels(max(energy - total * total / max(count, 1), 0) or energy, error)
            floor = _RESOLUTION**2 * energy / max(count, 1)
            for counts, totals, energies, errors in (each for key, each in self.parts.items() if key != _WHOLE):
                variations = np.maximum(energies - totals * totals / np.maximum(counts, 1), 0)
                occurs, floors = np.maximum(energies, errors) >= OCCURRING_ENERGY, floor * counts
                sized = occurs | (not is_scores)
                level_db = min(level_db, _mean_db(errors[sized], energies[sized], floors[sized]))
                if watched.holds_scores:  # a mean over the parts would dilute a class that only the candidate has
                    fires = errors >= OCCURRING_ENERGY * np.maximum(LOST_POINTS * counts, 1)
                    level_db = -math.inf if (fires & (energies < PHANTOM_SHARE * errors)).any() else level_db
                varied = occurs if choice and choice.form is Form.PROBABILITIES else sized
                db = _mean_db(errors[varied], variations[varied], floors[varied])
                parts_db = min(parts_db, db) if counts.max() >= _FEWEST_FOR_VARIATION else parts_db
                rough_db = min(rough_db, db) if counts.max() >= _FEWEST_FOR_ROUGH else rough_db
        is_graded = choice and choice.form in (Form.LOGITS, Form.PROBABILITIES) and rows
        return Survival(
            whole_db,
            parts_db,
            rough_db,
            level_db,
            rows,
            top1=sums.same_picks / rows if rows else None,
            kl=sums.kl / rows if is_graded else None,
            regret=sums.regret / rows if is_graded else None,
            accuracy=(sums.reference_right / sums.labelled, sums.candidate_right / sums.labelled)
            if sums.labelled
            else None,
            is_surely_choice=bool(choice and choice.is_sure),
            is_probability=bool(choice and choice.form is Form.PROBABILITIES),
            cosine=sums.cosine / sums.samples if sums.cosine else None,
        )


def _mean_db(errors: Array, signals: Array, floors: Array) -> float:
    """Over the parts that hold anything."""
    counted = (signals > floors) | (errors > floors)
    with np.errstate(all="ignore"):
        return decibels(int(counted.sum()), float(np.minimum(errors / (signals + floors), 1)[counted].sum()))


def loss_of(
    watched: Watched, values: Sequence[tuple[Array, Array]], start: int, tolerance: Tolerance
) -> tuple[OutputLoss, list[float]]:
    """Takes both sides' stored values for consecutive samples. Also returns each sample's SNR."""
    pair = watched.pair
    is_regular = len({(ours.shape, theirs.shape) for ours, theirs in values}) == 1
    stacks = [
        side[0][np.newaxis] if len(side) == 1 else np.stack(side) for side in zip(*values, strict=True) if is_regular
    ]
    aligned = pair.stacked(len(values)).aligned(*stacks) if is_regular else None
    if len(values) > 1 and (aligned is None or aligned[0].dtype.kind not in "fiub"):
        loss, snrs = OutputLoss(), []
        for index, one in enumerate(values, start):
            later, snr = loss_of(watched, [one], index, tolerance)
            loss.merge(later)
            snrs += snr
        return loss, snrs
    if aligned is None:
        conflict = f"its shape is {format_shape(values[0][1].shape)}, against {format_shape(values[0][0].shape)}"
        return OutputLoss(Sums(1), identical=False, shape_conflict=conflict, worst=(-math.inf, start)), [-math.inf]
    return _loss_of_stack(watched, *aligned, start, tolerance)


def error_in(pair: Pair, seen: Glimpses) -> OutputError:
    """Of any pair, as if it were an output. A sketch has no parts, so it can only be taken as a whole."""
    stored = [(ours[pair.names[0]], theirs[pair.names[1]]) for ours, theirs in seen]
    whole = [(a, b) for a, b in stored if not (isinstance(a, Sketch) or isinstance(b, Sketch))]
    watched, loss = Watched(pair), OutputLoss(shape_conflict="not sketched in this order")
    if len(whole) == len(stored):
        loss, _ = loss_of(watched, whole, 0, Tolerance())
    elif sampled := [each for ours, theirs in stored if (each := pair.aligned(ours, theirs))]:
        actual, expected = (np.stack(side) for side in zip(*sampled, strict=True))
        loss, _ = _loss_of_stack(watched, actual, expected, 0, Tolerance())
        loss.parts = loss.parts and {_WHOLE: loss.parts[_WHOLE]}
    return OutputError(Survival(-math.inf)) if loss.shape_conflict or loss.sums.nonfinite else loss.figures(watched)


def _loss_of_stack(
    watched: Watched, actual: Array, expected: Array, start: int, tolerance: Tolerance
) -> tuple[OutputLoss, list[float]]:
    pair, count = watched.pair, len(actual)
    loss = OutputLoss(Sums(count), distinct=(_checksums(expected), _checksums(actual)))
    loss.is_uneven = _is_uneven(expected[0]), _is_uneven(actual[0])
    raw, (actual, expected) = actual, without_masks(actual, expected)
    found = compare(actual, expected, rtol=tolerance.rtol or 0, atol=tolerance.atol or 0)
    is_same = found.identical and (raw is actual or loss.distinct[0] == loss.distinct[1])
    loss.identical = is_same and pair.reference.encoding.dtype == pair.candidate.encoding.dtype
    loss.max_abs_error, sums = found.max_abs_error, loss.sums
    sums.signal, sums.error, sums.mismatches = found.signal_energy, found.error_energy, found.mismatches
    sums.nonfinite = found.nan_mismatches + found.inf_mismatches
    sums.numbers = found.count - (int(np.isnan(expected).sum()) if expected.dtype.kind in "fc" else 0)
    if watched.choice and actual.size:
        _add_choices(sums, watched, actual, expected, start)

    if actual.dtype.kind in "fiub" and actual.size:
        signals, errors = _add_values(loss, watched.choice, actual, expected)
    else:
        signals, errors = [sums.signal] * count, [sums.error] * count
    loss.largest_sample_error = max(errors)
    snrs = list(map(decibels, signals, errors, strict=True))
    if sums.nonfinite or (found.mismatches and not sums.error):
        snrs = [
            snr if compare(a, b, rtol=0, atol=0).ok else -math.inf
            for snr, a, b in zip(snrs, actual, expected, strict=True)
        ]
    loss.worst = min((snr, index) for index, snr in enumerate(snrs, start))
    return loss, snrs


def _checksums(stack: Array) -> frozenset[int]:
    """Of its first sample, and of one that differs from that."""
    sums: set[int] = set()
    for sample in stack.reshape(len(stack), stack[0].size if stack.ndim > 1 else 1):
        is_text = sample.dtype.kind in "OUST"
        sums.add(
            zlib.crc32(repr(sample.tolist()).encode() if is_text else np.ascontiguousarray(sample).view("u1").data)
        )
        if len(sums) > 1:
            break
    return frozenset(sums)


def _is_uneven(sample: Array) -> bool:
    """A lone number counts, unless it is zero. So do NaNs, which equal nothing."""
    flat = np.reshape(sample, -1)
    return bool(flat.size and (flat != (flat[0] if flat.size > 1 else 0)).any())


def _add_choices(sums: Sums, watched: Watched, actual: Array, expected: Array, start: int) -> None:
    choice = watched.choice
    assert choice
    theirs, ours = choice.picks(actual), choice.picks(expected)
    counted = ours | theirs if choice.form is Form.FLAGS else np.ones(len(ours), bool)
    sums.rows, sums.same_picks = (int(np.count_nonzero(each)) for each in (counted, counted & (ours == theirs)))
    if choice.form in (Form.LOGITS, Form.PROBABILITIES) and sums.error:
        sums.kl, sums.regret = choice.divergence(actual, expected)
    if watched.labels is not None:
        labels = watched.labels[start : start + len(actual)].reshape(-1)
        sums.labelled = int(np.count_nonzero(labels >= 0))
        sums.reference_right, sums.candidate_right = (int(np.count_nonzero(side == labels)) for side in (ours, theirs))


def _add_values(
    loss: OutputLoss, choice: Choice | None, actual: Array, expected: Array
) -> tuple[list[float], list[float]]:
    """Sums the parts, and returns each sample's signal and error."""
    shape = actual.shape
    # What all classes share changes no choice.
    centred = choice.axis % len(shape) if choice and choice.form is Form.LOGITS and choice.is_sure else None
    axes = [axis for axis in range(1, len(shape)) if shape[axis] > 1] or [0]
    split = max((axis for axis in axes if axis and axis != centred), key=shape.__getitem__, default=0)
    width = max(_VALUES_AT_ONCE * shape[split] // actual.size, 1) if split else shape[0]
    parts, totals = {axis: np.zeros((4, shape[axis])) for axis in axes}, np.zeros((3, shape[0]))
    with np.errstate(all="ignore"):
        for block in (slice(start, start + width) for start in range(0, shape[split], width)):
            index = (*[slice(None)] * split, block)
            by_sample, by_axis = _sums(actual[index], expected[index], axes, centred)
            totals += by_sample
            for axis, sums in zip(axes, by_axis, strict=True):
                parts[axis][:, block if axis == split else slice(None)] += sums
        signals, errors, along = totals
        if not choice and actual.size > shape[0]:
            norms = np.sqrt(signals * (signals + 2 * along + errors))
            loss.sums.cosine = float(np.where(errors > 0, np.nan_to_num((signals + along) / norms), 1).sum())
    loss.parts = {(axis, shape[axis]): sums for axis, sums in parts.items() if axis}
    loss.parts[_WHOLE] = parts[axes[-1]].sum(1, keepdims=True)
    return signals.tolist(), errors.tolist()


def _sums(actual: Array, expected: Array, axes: Sequence[int], centred: int | None) -> tuple[Array, list[Array]]:
    """Each sample's signal, error and their product; and for each of the axes, what `OutputLoss.parts` holds."""
    signal = expected.astype(np.float64)
    error = actual - signal
    counted = np.isfinite(error)
    if not (is_all := counted.all()):
        signal, error = np.where(counted, signal, 0), np.where(counted, error, 0)
    flat = signal.reshape(len(signal), -1), error.reshape(len(signal), -1)
    by_sample = np.stack([np.einsum("ij,ij->i", flat[a], flat[b]) for a, b in ((0, 0), (1, 1), (0, 1))])
    if centred is not None:
        classes = signal.shape[centred] if is_all else np.maximum(counted.sum(centred, keepdims=True), 1)
        for values in (signal, error):
            values -= values.sum(centred, keepdims=True) / classes * (1 if is_all else counted)
    letters, by_axis = ascii_letters[: signal.ndim], []
    for axis in axes:
        others = tuple(each for each in range(signal.ndim) if each != axis)
        counts = np.full(signal.shape[axis], signal.size / signal.shape[axis]) if is_all else counted.sum(others)
        energies = (np.einsum(f"{letters},{letters}->{letters[axis]}", values, values) for values in (signal, error))
        by_axis.append(np.stack([counts, signal.sum(others), *energies]))
    return by_sample, by_axis
