"""The search over shapes, edge values, steps and second calls."""

import json

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from builders import TfliteBuilder
from decoders import decoder, windowed
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import causes, model, normal, rounded, saved

import tensorkind as tk
from tensorkind.checking.judging.parting import do_part
from tensorkind.checking.measuring.figures import Gap

FREE = "(float[batch,length,8] x) => (float[batch,8] y)"
AXIS = np.int64([1])
MEAN = model("t = Tanh(x); y = ReduceMean<keepdims=0>(t, axis)", FREE, axis=AXIS)


def summed(body, **constants):
    return model(f"t = Tanh(x); {body}", FREE, axis=AXIS, **constants)


def found(report):
    return [(each.kind, each.verdict) for each in report.discoveries]


def test_a_baked_length_is_named_with_flags_that_repeat_it(cli, tmp_path):
    baked = summed("s = ReduceSum<keepdims=0>(t, axis); y = Div(s, n)", n=64.0)
    paths = saved(tmp_path / "a.onnx", MEAN), saved(tmp_path / "b.onnx", baked)
    document = json.loads(cli("check", *paths, "--json").stdout)
    (discovery,) = document["discoveries"]
    assert (document["verdict"], discovery["kind"], document["faults"][0]["candidate"]) == ("differ", "shape", "y")
    assert cli("check", *paths, "--no-explore").returncode == 0
    assert cli("check", *paths, "--no-explore", *discovery["flags"]).returncode == 1
    assert tk.check(MEAN, baked, dims={"length": 64}).ok  # what the user has fixed stays
    assert not tk.check(MEAN, baked, outputs_only=True).ok


@pytest.mark.parametrize("edge", [5, 100, 3000])
def test_a_size_that_one_side_compares_with(edge):
    body = """m = ReduceMean<keepdims=0>(t, axis); shape = Shape(x); length = Gather(shape, one)
        is_it = Equal(length, edge); other = Neg(m); y = Where(is_it, other, m)"""
    report = tk.check(MEAN, summed(body, one=np.int64(1), edge=np.int64(edge)))
    assert report.verdict == "differ" and f"length={edge}" in report.discoveries[0].flags


def test_a_size_too_large_to_try_is_said():
    wide = "(float[1,length,2048] x) => (float[1,n,2048] y)"
    cut = model("t = Tanh(x); y = Slice(t, start, end, axis)", wide, start=AXIS * 0, end=AXIS * 65536, axis=AXIS)
    assert "--dim length=81921" in str(tk.check(model("y = Tanh(x)", wide), cut))


def test_a_candidate_that_cannot_run_other_shapes():
    baked = summed("r = Reshape(t, shape); y = ReduceMean<keepdims=0>(r, axis)", shape=np.int64([2, 64, 8]))
    report = tk.check(MEAN, baked)
    assert report.verdict == "differ" and report.faults[0].op == "Reshape" and causes(report.outputs[0]) == ["refused"]
    assert tk.check(MEAN, baked, dims={"length": 5}).faults[0].op == "Reshape"
    assert tk.check(baked, MEAN).ok  # the reference sets what has to run
    assert "Reshape" in report.to_html() and "Reshape" in report.to_markdown()


def test_lengths_of_different_names_differ():
    signature = "(float[1,source,4] a, float[1,target,4] b) => (float[1,target,4] y)"
    body = """s = ReduceSum(a, axis); shape = Shape({}); n = Gather(shape, axis); f = Cast<to=1>(n); m = Div(s, f)
        y = Add(b, m)"""
    assert not tk.check(*(model(body.format(name), signature, axis=AXIS) for name in "ab")).ok


def test_a_fixed_axis_is_said():
    report = tk.check(
        MEAN, model("t = Tanh(x); y = ReduceMean<keepdims=0>(t, axis)", FREE.replace("batch", "1"), axis=AXIS)
    )
    assert report.ok and "fixes batch at 1" in str(report)


def test_a_users_batch_runs_whole():
    signature = "(float[batch,8] x) => (float[batch,8] y)"
    rows, everything = (
        model(f"s = ReduceMax(x{axes}); y = Sub(x, s)", signature, axis=AXIS) for axes in (", axis", "")
    )
    report = tk.check(rows, everything, inputs=normal(5, 8), explore=False)
    assert found(report) == [("batch", "differ")] and report.inputs[0].shape == (5, 8) and not report.is_invented
    assert tk.check(rows, everything, inputs=normal(1, 8)).ok


INTEGERS = "(int64[8,32] x) => (int64[8,32] y)"
DIFFERENCES = {
    "clamp": ("y = Relu(x)", "y = Clip(x, zero, k)", {"zero": 0.0, "k": 6.0}),
    "far clamp": ("y = Relu(x)", "y = Clip(x, zero, k)", {"zero": 0.0, "k": 900.0}),
    "halves": ("y = Round(x)", "t = Add(x, k); y = Floor(t)", {"k": 0.5}),
    "or equal": ("c = Greater(x, k); y = Cast<to=1>(c)", "c = GreaterOrEqual(x, k); y = Cast<to=1>(c)", {"k": 0.3}),
    "softplus": ("y = Softplus(x)", "e = Exp(x); p = Add(e, k); y = Log(p)", {"k": 1.0}),
    "naive softmax": (
        "t = MatMul(x, w); y = Softmax(t)",
        "t = MatMul(x, w); e = Exp(t); s = ReduceSum(e, axis); y = Div(e, s)",
        {"w": normal(32, 32), "axis": AXIS},
    ),
    "no epsilon": ("n = ReduceL2(x); m = Max(n, k); y = Div(x, m)", "n = ReduceL2(x); y = Div(x, n)", {"k": 1e-12}),
    "maximum from zero": ("m = ReduceMax(x); y = Sub(x, m)", "r = Relu(x); m = ReduceMax(r); y = Sub(x, m)", {}),
    "remainder": ("y = Mod(x, k)", "y = Mod<fmod=1>(x, k)", {"signature": INTEGERS, "k": np.int64(7)}),
}


@pytest.mark.parametrize("name", DIFFERENCES)
@pytest.mark.parametrize("outputs_only", [False, True])
def test_differences_on_moderate_values(name, outputs_only):
    ours, theirs, constants = DIFFERENCES[name]
    pair = model(ours, **constants), model(theirs, **constants)
    report = tk.check(*pair, outputs_only=outputs_only)
    is_at_a_jump = name in ("halves", "or equal")
    assert report.verdict == ("close" if outputs_only and is_at_a_jump else "differ")
    assert bool(report.faults) != outputs_only
    if not outputs_only:
        assert tk.check(*pair, explore=False).ok


def test_negative_indices():
    signature = "(float[10,4] x, int64[6] i) => (float[6,4] y)"
    clamped = model("j = Max(i, zero); y = Gather(x, j)", signature, zero=np.int64(0))
    assert found(tk.check(model("y = Gather(x, i)", signature), clamped)) == [("values", "differ")]


def test_nan_and_huge_values_are_close_unless_supplied():
    guarded = model("n = IsNaN(x); t = Where(n, zero, x); y = Tanh(t)", zero=0.0)
    report = tk.check(guarded, model("y = Tanh(x)"))
    assert found(report) == [("nan", "close")] and report.ok and "with NaN" in str(report)
    assert tk.check(guarded, model("y = Tanh(x)"), inputs=np.full((8, 32), np.nan, np.float32)).verdict == "differ"
    clamped = model("y = Clip(x, low, high)", low=-65504.0, high=65504.0)
    assert ("huge", "close") in found(tk.check(model("y = Identity(x)"), clamped))


def test_a_clamp_that_nothing_reaches_is_no_fault():
    clamped = model("s = Sigmoid(x); y = Clip(s, low, high)", low=-2.0, high=2.0)
    assert tk.check(clamped, model("y = Sigmoid(x)")).verdict in ("identical", "agree")


def test_equal_values_make_much_of_rounding():
    """Normalised, their rounding errors are all that is left."""
    tail = """m = ReduceMean(t, axis); d = Sub(t, m); q = Mul(d, d); v = ReduceMean(q, axis); e = Add(v, eps)
        s = Sqrt(e)"""
    constants = {"axis": AXIS, "eps": 1e-12, "a": 0.1}
    ours = model(f"t = Add(x, a); {tail}; y = Div(d, s)", **constants)
    theirs = model("t = Add(x, a); y = LayerNormalization<epsilon=1e-12>(t, ones)", ones=np.ones(32, np.float32), a=0.1)
    assert tk.check(ours, theirs).ok and tk.check(ours, theirs, outputs_only=True).ok


def test_quantised_sides_stay_within_their_range():
    parameters = {"s": 4 / 127, "z": np.int8(0)}
    quantized = model(f"{rounded('x', 'r')}; t = Abs(r); {rounded('t', 'y')}", **parameters)
    assert tk.check(model("y = Abs(x)"), quantized).verdict == "agree"


LAST = {"first": "y = ArgMax<axis=1>(x)", "last": "y = ArgMax<axis=1, select_last_index=1>(x)"}


def test_the_order_of_ties():
    pair = [model(body, "(float[8,32] x) => (int64[8,1] y)") for body in LAST.values()]
    report = tk.check(*pair)
    assert ("ties", "close") in found(report) and causes(report.faults[0]) == ["tie-order"]
    report = tk.check(*pair, inputs=np.round(normal(8, 32, scale=1)))
    assert report.verdict == "differ" and causes(report.faults[0]) == ["tie-order"]


def test_a_decision_on_equal_values_may_not_flip():
    """One row in a thousand has a tie, which one side marks twice."""
    signature = "(float[1000,8] x) => (float[1000,8] y)"
    marked = model("m = ReduceMax(x, axis); e = Equal(x, m); y = Cast<to=1>(e)", signature, axis=AXIS)
    values = normal(1000, 8)
    assert tk.check(model("y = Hardmax(x)", signature), marked, inputs=values).ok
    values[5, :2] = 3
    assert tk.check(model("y = Hardmax(x)", signature), marked, inputs=values).verdict == "differ"


def test_nan_is_blamed_where_it_arises():
    signature = "(float[4,8] x, bool[4,8] mask) => (float[4,8] y)"
    start = "m = Where(mask, x, low); p = Softmax(m)"
    guarded = model(f"{start}; n = IsNaN(p); q = Where(n, zero, p); y = Mul(q, x)", signature, low=-np.inf, zero=0.0)
    report = tk.check(guarded, model(f"{start}; y = Mul(p, x)", signature, low=-np.inf))
    assert [(fault.op, causes(fault)) for fault in report.faults] == [("Softmax", ["nan"])]


def test_branches_that_never_ran_are_named():
    def branching(limit, other):
        branches = f"""then_branch = a () => (float[8,32] p) {{ p = {other}(x) }},
            else_branch = b () => (float[8,32] q) {{ q = Abs(x) }}"""
        return model(f"t = Tanh(x); s = ReduceMean<keepdims=0>(t); c = Greater(s, k); y = If<{branches}>(c)", k=limit)

    report = tk.check(branching(2.0, "Neg"), branching(2.0, "Exp"))
    assert report.ok and "no input ran the then branch of If at y" in str(report)
    assert tk.check(branching(0.5, "Neg"), branching(0.5, "Exp")).verdict == "differ"


def test_a_loop_that_would_never_end_on_zeros():
    body = """b (int64 i, bool go, float[8,32] v) => (bool more, float[8,32] w)
        { w = Add(v, v); s = ReduceL1<keepdims=0>(w); more = Less(s, k) }"""
    content = model(f'y = Loop<body = {body}>("", yes, x)', yes=np.bool_(True), k=1e4)
    report = tk.check(content)
    assert report.ok and not report.tried


def test_an_honest_decoder():
    report = tk.check(decoder(), steps=5)
    assert report.verdict in ("identical", "agree") and "a prefill and 5 steps" in report.tried
    with pytest.raises(tk.Error, match="feeds one of its inputs"):
        tk.check(MEAN, steps=2)


def test_a_baked_past_and_a_stray_window():
    report = tk.check(decoder(), decoder(past="past = Identity(eight)", eight=np.int64(8)))
    assert report.verdict == "differ" and "past" in report.discoveries[0].inputs and report.faults[0].candidate == "x"
    for size in (128, 1024):
        report = tk.check(decoder(), windowed(size))
        assert report.verdict == "differ" and (report.faults[0].op, causes(report.faults[0])) == ("Where", ["mask"])


def test_the_first_step_that_parts():
    """With every size fixed by the user, only decoding gets as far as the window."""
    report = tk.check(decoder(), windowed(6), dims={"past": 0, "length": 4}, steps=8)
    assert found(report) == [("step", "differ")] and report.discoveries[0].inputs == "step 3 of decoding"


def recurrent(path, gain, is_kept):
    builder = TfliteBuilder()
    x, y = builder.tensor("x", "float32", [1, 4]), builder.tensor("y", "float32", [1, 4])
    weights, bias = builder.constant("w", normal(4, 4, scale=1)), builder.constant("b", normal(4))
    if is_kept:
        state = builder.tensor("h", "float32", [1, 4], variable=True)
        loop = builder.constant("r", normal(4, 4, seed=1, scale=gain))
        builder.operator("RNN", [x, weights, loop, bias, state], [y], schema.RNNOptionsT())
    else:
        builder.operator("FULLY_CONNECTED", [x, weights, bias], [y], schema.FullyConnectedOptionsT())
    return builder.save(path, [x], [y])


def test_state_that_outlives_a_call(tmp_path):
    plain, kept, other = (
        recurrent(tmp_path / f"{n}.tflite", *each) for n, each in enumerate([(1, 0), (1, 1), (-1, 1)])
    )
    report = tk.check(plain, kept)
    assert found(report) == [("state", "close")] and "only the candidate keeps state" in str(report)
    assert tk.check(kept, kept).verdict == "identical"
    assert found(tk.check(kept, other, outputs_only=True)) == [("state", "differ")]


def test_a_wrong_fusion_gets_an_operator():
    """ONNX Runtime takes this for a normalisation, though the means lose their axis."""
    body = """t = MatMul(x, w); p = Pow(t, two); v = ReduceMean<keepdims=0>(p, last); e = Add(v, eps); s = Sqrt(e)
        d = Div(t, s); g = Mul(d, gain); y = Tanh(g)"""
    constants = {"w": normal(8, 8), "two": 2.0, "last": np.int64([-1]), "eps": 1e-5, "gain": normal(8, scale=1)}
    report = tk.check(model(body, "(float[8,8] x) => (float[8,8] y)", **constants))
    if not report.candidate.observer_effect > 1e-3:
        pytest.skip("this ONNX Runtime no longer fuses it")
    (fault,) = report.faults
    assert fault.candidate == "g" and "Pow + ReduceMean + Add + Sqrt + Div + Mul" in fault.causes[0].text


def test_a_model_that_only_the_optimiser_breaks():
    content = model(
        "c = Cast<to=1>(x); d = Div(a, b); y = Mul(d, c)",
        "(float[4] x) => (float[4] y)",
        a=np.float32([1]),
        b=np.float32([3]),
    )
    report = tk.check(content)
    if report.ok:
        pytest.skip("this ONNX Runtime loads it")
    assert report.verdict == "differ" and report.faults[0].op == "Mul" and causes(report.outputs[0]) == ["refused"]


def test_lone_outputs_pair_whatever_their_shapes():
    report = tk.check(model("y = Tanh(x)"), model("z = Concat<axis=0>(x, x)", "(float[8,32] x) => (float[16,32] z)"))
    assert report.verdict == "differ" and causes(report.outputs[0]) == ["shape"]


def noisy(draw="n = RandomNormalLike(r)"):
    """Its output's length depends on the draws."""
    body = f"""u = RandomUniform<shape=[1], low=3.0, high=9.0>(); s = ReduceMax<keepdims=0>(x); t = Add(u, s)
        c = Ceil(t); k = Cast<to=7>(c); r = Tile(x, k); {draw}; y = Add(r, n)"""
    return model(body, "(float[16] x) => (float[n] y)")


def test_models_that_draw_noise():
    assert tk.check(noisy(), noisy()).verdict == "identical"
    assert tk.check(noisy(), noisy("n = RandomNormalLike<scale=1.1>(r)")).verdict == "differ"
    assert tk.check(noisy(), noisy("n = RandomUniformLike(r)")).verdict == "differ"


def test_the_same_draws_across_formats(tmp_path):
    builder = TfliteBuilder()
    x, noise, y = (builder.tensor(name, "float32", [8, 32]) for name in ("x", "noise", "y"))
    shape = builder.constant("shape", np.int32([8, 32]))
    builder.operator("RANDOM_STANDARD_NORMAL", [shape], [noise], schema.RandomOptionsT())
    builder.operator("ADD", [x, noise], [y], schema.AddOptionsT())
    path = builder.save(tmp_path / "m.tflite", [x], [y])
    assert tk.check(model("n = RandomNormalLike(x); y = Add(x, n)"), path).ok
    assert not tk.check(model("n = RandomNormalLike(x); y = Sub(x, n)"), path).ok


def test_an_unstable_reference_is_not_blamed_on_the_candidate():
    start, end = "t = Add(x, far)", "y = Identity(v)"
    signature, constants = "(float[8,32] x) => (float[8,1] y)", {"far": 300.0, "axis": AXIS}
    cancelling = "q = Mul(t, t); a = ReduceMean(q, axis); m = ReduceMean(t, axis); b = Mul(m, m); v = Sub(a, b)"
    centred = "m = ReduceMean(t, axis); d = Sub(t, m); q = Mul(d, d); v = ReduceMean(q, axis)"
    unstable, stable = (model(f"{start}; {body}; {end}", signature, **constants) for body in (cancelling, centred))
    report = tk.check(unstable, stable, explore=False)
    assert report.ok, report
    assert not tk.check(stable, unstable, explore=False).ok


def test_each_sides_distance_from_float64():
    (fault,) = tk.check(
        model("y = MatMul(x, w)", w=normal(32, 32)), model("y = MatMul(x, w)", w=normal(32, 32) * 1.1)
    ).faults
    assert fault.reference_float64_db > 120 and fault.candidate_float64_db == pytest.approx(20, abs=0.01)


def test_a_class_that_only_the_candidate_has():
    signature, bias = "(float[8,32] x) => (float[8,100] y)", np.float32(np.where(np.arange(100) < 5, 0, -14))

    def scores(bias, last):
        body = f"m = MatMul(x, w); t = Add(m, b); p = Sigmoid(t); {last}"
        return model(body, signature, w=normal(32, 100, scale=0.3), b=bias, s=1 / 256, z=np.uint8(0))

    reference, options = scores(bias, "y = Identity(p)"), {"inputs": normal(12, 8, 32, scale=1), "outputs_only": True}
    assert tk.check(reference, scores(bias, rounded("p", "y")), **options).ok
    bias[50] = -2
    assert not tk.check(reference, scores(bias, rounded("p", "y")), **options).ok


@settings(derandomize=True, max_examples=200)
@given(st.floats(1e-3, 1e3), st.floats(1e-7, 0.1), st.floats(1e-3, 1e3))
def test_parting_goes_by_the_growth_of_the_error(size, share, gain):
    def gap(size, error):
        return Gap(eps=2**-23, values=100, signal=100 * size**2, error=100 * error**2, peak=3 * error, unequal=100)

    usual = gap(size, size * share)
    assert not do_part(gap(size * gain, size * gain * share), usual)
    assert do_part(gap(size, size * max(11 * share, 1e-3)), usual)
