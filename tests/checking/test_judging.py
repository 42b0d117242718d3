"""The verdict from numbers alone, and what may never turn a failure into a pass."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkind.checking.judging.operators import judge_constant, judge_error, judge_operator
from tensorkind.checking.judging.outputs import Background, judge_output, verdict_of
from tensorkind.checking.judging.status import Status, Verdict
from tensorkind.checking.measuring.figures import ConstantError, Energy, OutputError, OwnError, Rounding, Survival
from tensorkind.checking.settings import Tolerance
from tensorkind.models.constants import Use

many = settings(max_examples=400)
decibels = st.floats(-10, 170)
shares = st.floats(0, 1)


@st.composite
def output_errors(draw):
    whole = draw(decibels)
    choice = {"rows": 100, "top1": draw(shares), "kl": draw(shares), "regret": draw(st.floats(0, 0.2))}
    survival = Survival(
        whole, *[whole - draw(st.floats(0, 40))] * 2, draw(decibels), is_surely_choice=draw(st.booleans())
    )
    survival = replace(survival, **choice) if draw(st.booleans()) else survival
    snr = whole + draw(st.floats(0, 40))
    varies = draw(st.sampled_from([True, True, True, False]))
    return OutputError(survival, snr, snr - draw(st.floats(0, 10)), 1, varies=varies, candidate_varies=varies)


backgrounds = st.builds(
    Background,
    precision=st.sampled_from([4, 8, 11, 16, 24, 53]),
    is_invented=st.booleans(),
    statuses=st.sets(st.sampled_from(Status), min_size=1).map(frozenset),
    is_seen=st.booleans(),
    may_flip=st.booleans(),
    witnesses=st.lists(output_errors(), max_size=2),
    is_decided=st.booleans(),
    is_ranged=st.booleans(),
    is_mostly_clipped=st.booleans(),
)


def passes(error, background):
    return judge_output(error, background, Tolerance()).verdict.passes


def energy(values):
    return Energy(float(np.sum(values**2)), float(np.abs(values).max()))


def one_quantised_operator(expected, fault, step, *, is_invented=False):
    """The verdict on a model of one operator, which errs by `fault` and then rounds to `step`."""
    actual, on_grid = (np.round(values / step) * step for values in (expected + fault, expected))
    variation, error = expected.var() * expected.size, energy(actual - expected)
    own = OwnError(expected.size, energy(expected), variation, error=error, residual=energy(actual - on_grid))
    status = judge_operator(replace(own, unequal=1, is_exercised=True), Rounding(step), [], is_mirrored=True)
    db = 10 * math.log10(variation / error.total)
    background = Background(8, is_invented, frozenset([status]))
    ruling = judge_output(OutputError(Survival(db, db, db, db), db, db, 1), background, Tolerance())
    return verdict_of([ruling.verdict], [status], is_identical=False)


@given(st.integers(0, 999), st.floats(0.2, 3), st.sampled_from(["offset", "gain", "noise"]))
def test_a_coarser_scale_does_not_hide_a_fault(seed, size, kind):
    random = np.random.default_rng(seed)
    expected = random.normal(size=4096)
    fault = size * {"offset": 1, "gain": expected, "noise": random.normal(size=4096)}[kind]
    assert not any(one_quantised_operator(expected, fault, step).passes for step in np.geomspace(0.01, 100, 40))


@given(st.integers(0, 999), st.booleans())
def test_an_honest_operator_goes_from_agree_to_lossy_as_its_scale_coarsens(seed, is_invented):
    expected = np.random.default_rng(seed).normal(size=4096)
    verdicts = [one_quantised_operator(expected, 0, s, is_invented=is_invented) for s in np.geomspace(0.01, 100, 40)]
    assert set(verdicts) == {Verdict.AGREE, Verdict.LOSSY} and verdicts == sorted(verdicts, key=lambda v: v.rank)


@many
@given(st.floats(0, 1e3), st.floats(0, 10), st.booleans())
def test_no_scale_or_noise_excuses_a_wrong_constant(step, noise, is_exercised):
    own = OwnError(100, Energy(100, 3), 100, unequal=1, noise=Energy(noise, noise), is_exercised=is_exercised)
    rounding = Rounding(step, rounds_inside=True, relative_noise=noise)
    assert judge_operator(own, rounding, [Status.ROUNDING, Status.FAULT], is_mirrored=True) is Status.FAULT


@many
@given(output_errors(), backgrounds, st.sampled_from([2, 4, 8]))
def test_a_narrower_type_does_not_loosen_survival(error, background, bits):
    background = replace(background, precision=8)
    assert passes(error, replace(background, precision=bits)) == passes(error, background)


@many
@given(output_errors(), backgrounds)
def test_a_comparison_upstream_never_excuses_a_lost_output(error, background):
    background = replace(background, precision=8, may_flip=False, is_decided=False)
    assert passes(error, replace(background, may_flip=True)) == passes(error, background)


@many
@given(st.lists(st.sampled_from(Status)), st.sampled_from(Status), st.floats(0, 10), st.booleans())
def test_one_more_constant_never_helps_an_operator(constants, added, error, is_exercised):
    own = OwnError(100, Energy(100, 3), 100, residual=Energy(error, error), unequal=1, is_exercised=is_exercised)
    before, after = (
        judge_operator(own, Rounding(0.1), each, is_mirrored=True) for each in (constants, [*constants, added])
    )
    assert after.rank >= before.rank


@many
@given(output_errors(), backgrounds)
def test_hiding_inner_tensors_never_makes_an_output_easier_to_pass(error, background):
    hidden = Background(background.precision, background.is_invented)
    unjudged = replace(background, statuses=background.statuses | {Status.UNJUDGED}, is_seen=False)
    assert passes(error, hidden) <= passes(error, unjudged) <= passes(error, background)


@many
@given(st.floats(0.3, 3), st.floats(0, 100), st.floats(0, 1))
def test_no_noise_clears_a_wide_group_of_a_large_error(error, noise, weight_noise):
    own = OwnError(400, Energy(400, 4), 400, unequal=1, residual=Energy(400 * error**2, error))
    own.noise = Energy(400 * noise**2, noise)
    rounding = Rounding(eps=2**-23, inner_precision=8, rounds_inside=True, relative_noise=weight_noise)
    assert not judge_error(own, rounding).is_healthy


@many
@given(st.lists(st.sampled_from(Verdict)), st.lists(st.sampled_from(Status)), st.booleans())
def test_a_good_answer_never_excuses_a_bad_one(outputs, operators, is_identical):
    verdict = verdict_of(outputs, operators, is_identical=is_identical)
    assert verdict.passes == (all(each.passes for each in outputs) and Status.FAULT not in operators)


def test_differ_goes_before_lossy_and_that_before_inconclusive():
    outputs = [Verdict.INCONCLUSIVE, Verdict.LOSSY]
    verdicts = [
        verdict_of(*case, is_identical=False) for case in ((outputs, [Status.FAULT]), (outputs, []), (outputs[:1], []))
    ]
    assert [(verdict, verdict.exit_status) for verdict in verdicts] == [
        ("differ", 1),
        ("lossy", 1),
        ("inconclusive", 2),
    ]


@pytest.mark.parametrize(
    ("figures", "status"),
    [
        ({"most_steps": 0.5}, "rounding"),
        ({"most_steps": 1.0, "rms_steps": 0.4}, "close"),
        ({"most_steps": 190, "rms_steps": 60}, "fault"),
        ({"most_steps": 190, "rms_steps": 60, "is_counterpart": False}, "unjudged"),
        ({"most_steps": 190, "rms_steps": 60, "may_compensate": True}, "close"),
        ({"most_steps": 190, "rms_steps": 60, "may_compensate": True, "gain": 0, "gain_share": 1}, "fault"),
        ({"most_steps": 2.5, "rms_steps": 0.6, "gain": 1.02, "gain_share": 0.9, "steps_beside_gain": 0.3}, "fault"),
    ],
)
def test_constants(figures, status):
    assert judge_constant(ConstantError(Use.WEIGHTS, is_rounded=True, snr_db=30, **figures)) == status
