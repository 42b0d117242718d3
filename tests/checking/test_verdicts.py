"""Whether outputs survive, whether there was anything to see, and what belongs to a model's interface."""

import json

import numpy as np
import pytest
from builders import TfliteBuilder
from small_models import causes, model, normal, rounded, saved

import tensorkind as tk
from tensorkind.reports.check.labels import Labels

W, OTHER, ZERO = normal(32, 32), normal(32, 32, seed=9), np.int8(0)
DATA = normal(40, 8, 32, seed=5, scale=1)


def dense(step=None, signature="(float[8,32] x) => (float[8,32] y)", name="y", w=W):
    body = f"t = MatMul(x, w); {rounded('t', name) if step else f'{name} = Identity(t)'}"
    return model(body, signature, w=w, s=step or 1.0, z=ZERO)


@pytest.mark.parametrize("options", [{}, {"outputs_only": True}, {"inputs": DATA}], ids=["noise", "outputs", "data"])
def test_a_scale_that_leaves_only_zeros(options):
    assert tk.check(dense(), dense(1 / 50), **options).verdict == "agree"
    report = tk.check(dense(), dense(50.0), **options)
    assert report.verdict == "lossy" and not report.faults
    assert "outputs_only" in options or "lies wholly below one step of 50" in str(report)


def test_faithful_operators_do_not_excuse_a_lost_output():
    def chaotic(is_rounded):
        body = "m = Less(x, far); t0 = Where(m, x, far)"
        for n in range(10):
            last = rounded(f"v{n}", f"t{n + 1}") if is_rounded else f"t{n + 1} = Identity(v{n})"
            body += f"; u{n} = MatMul(t{n}, w); v{n} = Sin(u{n}); {last}"
        return model(f"{body}; y = Neg(t10)", w=W * 3, far=1e4, s=1 / 127, z=ZERO)

    report = tk.check(chaotic(False), chaotic(True))
    assert report.verdict == "lossy" and report.candidate.operators_judged == report.candidate.operators


@pytest.mark.parametrize(
    "added", [-1e9 * (np.arange(32) < 4), -1e4 * (np.arange(32) < 4), np.full(32, 1e4), 1e5 * (np.arange(32) < 4)]
)
def test_no_mask_offset_or_large_neighbour_drowns_an_error(added):
    sides = [model("t = MatMul(x, w); y = Add(t, c)", w=w, c=added.astype(np.float32)) for w in (W, OTHER)]
    assert tk.check(*sides, outputs_only=True).verdict == "differ"
    assert [fault.op for fault in tk.check(*sides).faults] == ["MatMul"]


def test_a_mask_may_change_its_level():
    sides = [model("y = Add(x, c)", c=(level * (np.arange(32) < 4)).astype(np.float32)) for level in (-3e38, -1e4, -1)]
    assert [tk.check(sides[0], other).verdict for other in sides[1:]] == ["agree", "differ"]


def detector(step=None):
    body = "t = MatMul(x, w); p = Sigmoid(t); boxes = Mul(p, size); u = MatMul(x, v); scores = Sigmoid(u)"
    body += f"; j = Concat<axis=1>(boxes, scores); {rounded('j', 'y') if step else 'y = Identity(j)'}"
    constants = {"w": W, "v": OTHER[:, :1].copy(), "size": 640.0, "s": step or 1.0, "z": np.uint8(0)}
    return model(body, "(float[8,32] x) => (float[8,33] y)", **constants)


def test_one_score_that_shares_a_scale_with_many_boxes():
    report = tk.check(detector(), detector(2.51))
    assert report.verdict == "lossy" and report.outputs[0].snr_db > 40
    assert [(found.reference, found.is_part) for found in report.ranges if found.is_lost] == [("scores", True)]


def test_scores_that_noise_leaves_low_convict_no_calibration():
    sides = [
        model(f"t = MatMul(x, w); u = Sub(t, c); p = Sigmoid(u); {last}", w=W, c=9.0, s=1 / 256, z=np.uint8(0))
        for last in ("y = Identity(p)", rounded("p", "y"))
    ]
    assert tk.check(*sides).ok


def test_a_range_that_a_mask_has_set():
    def attention(last):
        body = f"t = MatMul(x, w); a = Add(t, mask); {last}; p = Softmax(b); u = MatMul(p, w); y = Add(u, x)"
        return model(body, w=W * 2, mask=(-3e38 * (np.arange(32) > 27)).astype(np.float32), s=1.2e36, z=np.int8(127))

    report = tk.check(attention("b = Identity(a)"), attention(rounded("a", "b")))
    assert report.verdict == "lossy" and report.worst_ranges[0].op == "Add" and report.outputs[0].snr_db > 8


def quantised_input(step):
    return model(f"{rounded('x', 'a')}; y = MatMul(a, w)", w=W, s=step, z=np.uint8(0))


@pytest.mark.parametrize(
    ("step", "limits", "verdict"), [(1 / 255, (0, 1), "agree"), (1.0, (0, 1), "lossy"), (1 / 255, (-2, 2), "lossy")]
)
def test_the_reference_gets_the_inputs_unrounded(step, limits, verdict):
    report = tk.check(dense(), quantised_input(step), ranges=limits)
    assert report.verdict == verdict and report.ranges[0].op == "input" and report.outputs[0].max_abs_error > 1e-4


def test_a_range_so_narrow_that_nothing_moves():
    sides = [
        model(f"{first}; t = MatMul(a, w); u = Sub(t, b); {last}", w=W, b=W[0], i=1e-8, s=0.01, z=ZERO)
        for first, last in (("a = Identity(x)", "y = Identity(u)"), (rounded("x", "a", "i"), rounded("u", "y")))
    ]
    assert tk.check(*sides).verdict == "inconclusive"


def test_louder_inputs_are_tried_before_giving_up():
    report = tk.check(model("t = Sub(x, c); y = Relu(t)", c=50.0), outputs_only=True)
    assert report.verdict == "identical" and "-100 to 100" in report.inputs[0].values


LOGITS = "(float[8,32] x) => (float[8,32] logits)"


def test_the_loss_in_the_users_terms(tmp_path, cli):
    exact = DATA @ (W * 4)
    rough = np.round(exact / 1.5) * 1.5
    labels = np.where(np.arange(8) < 6, exact.argmax(-1), 0)
    log_p, log_q = (side - np.log(np.exp(side).sum(-1, keepdims=True)) for side in (exact, rough))
    paths = [saved(tmp_path / f"{step}.onnx", dense(step, LOGITS, "logits", W * 4)) for step in (None, 1.5)]
    np.save(tmp_path / "x.npy", DATA)
    np.savetxt(tmp_path / "y.csv", labels.ravel(), "%d")
    result = cli("check", *paths, "-i", tmp_path / "x.npy", "--labels", tmp_path / "y.csv", "--json")
    (output,) = json.loads(result.stdout)["outputs"]
    assert output["top1_agreement"] == np.mean(exact.argmax(-1) == rough.argmax(-1)) < 0.95
    assert output["kl"] == pytest.approx((np.exp(log_p) * (log_p - log_q)).sum(-1).mean(), rel=1e-3)
    accuracies = [np.mean(side.argmax(-1) == labels) for side in (exact, rough)]
    assert [output["reference_accuracy"], output["candidate_accuracy"]] == accuracies
    for gate, limits in (("min_top1", (0.5, 0.99)), ("max_kl", (1, 0.01)), ("min_snr", (10, 40))):
        assert [tk.check(*paths, inputs=DATA, **{gate: each}).verdict for each in limits] == ["agree", "lossy"]


def test_an_embedding_has_a_cosine_and_no_top1():
    named = "(float[8,32] x) => (float[8,32] embedding)"
    (output,) = tk.check(*(dense(step, named, "embedding") for step in (None, 0.3)), inputs=DATA).outputs
    exact = (DATA @ W).reshape(40, -1)
    rough = np.round(exact / 0.3) * 0.3
    cosines = (exact * rough).sum(1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(rough, axis=1)
    assert output.top1_agreement is None and output.cosine == pytest.approx(cosines.mean(), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"labels": np.zeros(7), "inputs": DATA}, r"\[7\] labels.*320 decisions"),
        ({"labels": np.full((40, 8), 32), "inputs": DATA}, "counted from 0"),
        ({"labels": np.full((40, 8), 0.5), "inputs": DATA}, "whole numbers"),
        ({"labels": np.zeros((4, 8))}, "--input"),
        ({"min_top1": 98}, "from 0 to 1"),
    ],
)
def test_labels_and_gates_that_cannot_be_meant(options, said):
    with pytest.raises(tk.Error, match=said):
        tk.check(dense(), dense(0.02), **options)


@pytest.mark.parametrize(("step", "verdict"), [(0.03, "agree"), (1.0, "lossy")])
def test_an_index_is_judged_by_how_often_it_changes(step, verdict):
    sides = [
        model(
            f"t = MatMul(x, w); {last}; y = ArgMax<axis=1>(a)", "(float[8,32] x) => (int64[8,1] y)", w=W, s=step, z=ZERO
        )
        for last in ("a = Identity(t)", rounded("t", "a"))
    ]
    report = tk.check(*sides, inputs=DATA)
    assert report.verdict == verdict and report.outputs[0].top1_agreement < 1


def test_a_fault_whose_effect_fades():
    def chain(odd):
        steps = (f"a{n} = Add(t{n}, {'d' if n == odd else 'c'}); t{n + 1} = Sin(a{n})" for n in range(30))
        return model(f"t0 = Neg(x); {'; '.join(steps)}; y = Add(t30, x)", c=0.7, d=0.5)

    assert [fault.candidate for fault in tk.check(chain(None), chain(7)).faults] == ["a7"]


def test_a_transposed_input_is_a_fault_within_one_format():
    square = "(float[1,32,32] x) => (float[1,32,32] y)"
    turned = model("t = Transpose<perm=[0,2,1]>(x); y = MatMul(t, w)", square, w=W)
    assert tk.check(model("y = MatMul(x, w)", square, w=W), turned).verdict == "differ"


def test_a_lost_signature(tmp_path):
    from ai_edge_litert import schema_py_generated as schema

    def with_signatures(*keys):
        builder = TfliteBuilder()
        ends = [builder.tensor(name, "float32", [4, 8]) for name in "xy"]
        builder.operator("TANH", ends[:1], ends[1:])
        mapped = [[schema.TensorMapT(name, index)] for index, name in enumerate("xy")]
        builder.model.signatureDefs = [schema.SignatureDefT(*mapped, key, 0) for key in keys]
        return builder.save(tmp_path / f"{len(keys)}.tflite", ends[:1], ends[1:])

    sides = with_signatures("encode", "decode"), with_signatures("encode")
    assert "DIFFER: the candidate lacks decode" in str(tk.check(*sides))
    assert tk.check(*sides, signature="encode").ok and tk.check(*sides[::-1]).ok


GATED = model("hidden = MatMul(x, w); active = Relu(hidden); y = MatMul(active, v)", w=W, v=OTHER)


def dump(path, names, negatives=1, **more):
    hidden = DATA[0] @ W
    tensors = [DATA[0], np.where(hidden < 0, hidden * negatives, hidden), hidden.clip(0), hidden.clip(0) @ OTHER]
    held = {name: tensor for name, tensor in zip(names, tensors, strict=True) if name} | more
    if path.suffix:
        np.savez(path, **held)
    else:
        path.mkdir()
        for name, tensor in held.items():
            np.save(path / f"{name}.npy", tensor)
    return path


@pytest.mark.parametrize("name", ["dump.npz", "folder"])
@pytest.mark.parametrize("names", [("x", "hidden", "active", "y"), ("x", "fc1", "relu", "fc2")], ids=["own", "hooks"])
def test_inner_tensors_in_a_dump(tmp_path, name, names):
    honest = tk.check(dump(tmp_path / f"honest_{name}", names), GATED)
    assert honest.ok and honest.compared == 3
    wrong = dump(tmp_path / name, names, negatives=3)
    assert [fault.candidate for fault in tk.check(wrong, GATED).faults] == ["hidden"]
    assert [fault.reference for fault in tk.check(GATED, wrong).faults] == ["hidden"]


def test_an_output_that_a_dump_has_and_the_model_lost(tmp_path):
    path = dump(tmp_path / "dump.npz", ("x", None, None, "y"), pooled=DATA[0].max(0))
    assert "the candidate lacks pooled" in str(tk.check(path, GATED))
    assert tk.check(path, GATED, pairs={"pooled": ""}).ok


@pytest.mark.parametrize("outputs_only", [False, True])
def test_dropout_in_training_mode(outputs_only):
    sides = [model("t = MatMul(x, w); d = Dropout(t, p, on); y = Tanh(d)", w=W, p=0.1, on=on) for on in (False, True)]
    report = tk.check(*sides, outputs_only=outputs_only)
    assert report.verdict == "differ" and "draws random numbers, in Dropout" in str(report)


@pytest.mark.parametrize(
    ("last", "verdict"), [("m = ReduceMean(p); s = Sqrt(m); r = Div(t, s)", "differ"), ("r = Tanh(p)", "close")]
)
def test_an_overflow_that_the_kernel_hides(last, verdict):
    sides = [
        model(f"h = Cast<to={code}>(x); t = Mul(h, c); p = Mul(t, t); {last}; y = Cast<to=1>(r)", c=np.array(400, kind))
        for kind, code in (("float32", 1), ("float16", 10))
    ]
    report = tk.check(*sides, inputs=DATA[0] * np.geomspace(1e-4, 1, 32, dtype=np.float32))
    assert report.verdict == verdict and causes(report.faults[0])[0] == "float16-overflow"


def test_a_cause_has_to_hold_on_every_sample():
    sides = [model("y = Floor(x)"), model("y = Ceil(x)")]
    assert "every value is off by +1" in str(tk.check(*sides, inputs=DATA[:2]))
    assert "every value" not in str(tk.check(*sides, inputs=np.stack([DATA[0], np.round(DATA[1] * 3)])))


def test_short_names_stay_distinct():
    paths = [
        f"/m/encoder/layer.{n}/{part}/dense" for n in range(12) for part in ("attention/output", "output", "inner")
    ]
    names = [f"{path}/{kind}_output_0" for path in paths for kind in ("MatMul", "Add")] + [
        "a" * 99 + x + "a" * 99 for x in "12"
    ]
    label = Labels(names, 36)
    assert len({label(name) for name in names}) == len(names) and max(len(label(name)) for name in names) <= 36
    assert "layer.11" in label(names[-4]) and "#" not in "".join(map(label, names[:-2]))


@pytest.mark.parametrize(
    ("last", "result"),
    [("v, y = TopK(t, k)", "int64[8,3]"), ("y = Greater(t, level)", "bool[8,32]")],
    ids=["ranking", "flags"],
)
def test_decisions_other_than_an_index(last, result):
    def deciding(step=None):
        body = f"m = MatMul(x, w); {rounded('m', 't') if step else 't = Identity(m)'}; {last}"
        return model(body, f"(float[8,32] x) => ({result} y)", w=W, k=np.array([3]), level=1.0, s=step or 1.0, z=ZERO)

    assert [tk.check(deciding(), deciding(s), inputs=DATA).verdict for s in (1 / 30, 1.5)] == ["agree", "lossy"]


@pytest.mark.parametrize(("before", "zero"), [("Identity", 0), ("LeakyRelu<alpha=0.1>", -128)])
def test_a_relu_that_only_the_candidate_has(before, zero):
    reference = model(f"t = MatMul(x, w); y = {before}(t)", w=W)
    clamped = "Relu" if zero == 0 else "Identity"  # a range that starts at zero clamps as well
    candidate = model(f"t = MatMul(x, w); r = {clamped}(t); {rounded('r', 'y')}", w=W, s=1 / 30, z=np.int8(zero))
    assert tk.check(reference, candidate).verdict == "differ"


@pytest.mark.parametrize(
    ("ours", "theirs", "zero", "verdict"),
    [
        ("Relu(t)", "LeakyRelu<alpha=0.001>(t)", 0, "differ"),
        ("Relu(t)", "PRelu(t, faint)", 0, "differ"),
        ("Relu(t)", "Max(t, m)", 0, "differ"),
        ("Max(t, m)", "Relu(t)", 0, "differ"),
        ("Relu(t)", "Max(t, m)", -128, "agree"),
        ("LeakyRelu<alpha=0.001>(t)", "LeakyRelu<alpha=0.002>(t)", 0, "differ"),
        ("LeakyRelu<alpha=0.001>(t)", "Relu(t)", 0, "differ"),
        ("LeakyRelu<alpha=0.001>(t)", "PRelu(t, faint)", 0, "agree"),
        ("LeakyRelu<alpha=0.0>(t)", "Relu(t)", 0, "agree"),
        ("Relu(t)", "LeakyRelu<alpha=0.001>(t)", -128, "agree"),
    ],
)
def test_a_leak_below_a_step(ours, theirs, zero, verdict):
    constants, start = {"w": W, "faint": np.float32([0.001]), "c": 0.01}, "t = MatMul(x, w); m = Mul(t, c)"
    candidate = model(f"{start}; r = {theirs}; {rounded('r', 'y')}", s=1 / 20, z=np.int8(zero), **constants)
    assert tk.check(model(f"{start}; y = {ours}", **constants), candidate).verdict == verdict


@pytest.mark.parametrize(("slope", "verdict"), [(0.01, "agree"), (0.2, "differ")])
def test_a_leak_that_is_spelt_with_two_relus(slope, verdict):
    reference = model("t = MatMul(x, w); r = LeakyRelu<alpha=0.01>(t); y = MatMul(r, w)", w=W)
    body = "t = MatMul(x, w); a = Relu(t); n = Neg(t); b = Relu(n); m = Mul(b, c); d = Sub(a, m)"
    candidate = model(f"{body}; {rounded('d', 'r')}; y = MatMul(r, w)", w=W, c=slope, s=1 / 25, z=ZERO)
    assert tk.check(reference, candidate).verdict == verdict


@pytest.mark.parametrize("spoil", [lambda t: np.full_like(t, np.nan), lambda t: t[:, :16]], ids=["nan", "shape"])
def test_a_spoilt_inner_tensor_in_a_dump(tmp_path, spoil):
    inner = DATA[0] @ W
    np.savez(tmp_path / "dump.npz", x=DATA[0], t=spoil(inner), y=np.tanh(inner))
    assert tk.check(tmp_path / "dump.npz", model("t = MatMul(x, w); y = Tanh(t)", w=W)).verdict == "differ"


@pytest.mark.parametrize(("step", "verdict"), [(1 / 256, "agree"), (1 / 3, "lossy")])
@pytest.mark.parametrize("kind", ["Softmax", "Sigmoid"])
def test_classes_that_never_occur_may_round_to_zero(step, verdict, kind):
    rarity = np.where(np.arange(1000) < 20, -3, -14).astype(np.float32) * (kind == "Sigmoid")

    def classifier(last):
        signature = "(float[8,32] x) => (float[8,1000] y)"
        body = f"m = MatMul(x, w); t = Add(m, b); p = {kind}(t); {last}"
        return model(body, signature, w=normal(32, 1000, scale=0.4), b=rarity, s=step, z=np.uint8(0))

    report = tk.check(classifier("y = Identity(p)"), classifier(rounded("p", "y")), inputs=DATA[:8])
    assert report.verdict == verdict
