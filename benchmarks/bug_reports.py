"""Public bug reports, each rebuilt from its description as a small pair of models, and checked with no flags.

python benchmarks/bug_reports.py
"""

import sys
from pathlib import Path

import numpy as np

import tensorkind as tk

sys.path.append(str(Path(__file__).parents[1] / "tests/checking"))
from decoders import decoder, windowed
from small_models import model, normal

ONE = np.int64([1])


def pair(ours, theirs, signature="(float[8,32] x) => (float[8,32] y)", **constants):
    return model(ours, signature, **constants), model(theirs, signature, **constants)


def phase():
    angle = """r = Div(im, re); t = Atan(r); up = Greater(im, zero); a = Add(t, pi); b = Sub(t, pi)
        turned = Where(up, a, b); left = Less(re, zero); p = Where(left, turned, t)"""
    signature = "(float[batch,frames,9] re, float[batch,frames,9] im) => (float[batch,frames,4] y)"
    guarded = f"{angle}; bad = IsNaN(p); q = Where(bad, zero, p); y = MatMul(q, w)"
    return pair(guarded, f"{angle}; y = MatMul(p, w)", signature, zero=0.0, pi=float(np.pi), w=normal(9, 4))


def remainder():
    truncated = "q = Div(x, k); m = Mul(q, k); y = Sub(x, m)"
    return pair("y = Mod(x, k)", truncated, "(int64[n] x) => (int64[n] y)", k=np.int64(5))


def floor_division():
    floored = "m = Mod(x, d); s = Sub(x, m); y = Div(s, d)"
    return pair(floored, "y = Div(x, d)", "(int32[4,6] x, int32[4,6] d) => (int32[4,6] y)")


def naive_softmax():
    naive = "t = MatMul(x, w); e = Exp(t); s = ReduceSum(e, axis); y = Div(e, s)"
    return pair("t = MatMul(x, w); y = Softmax(t)", naive, w=normal(32, 32), axis=ONE)


def clamped_nan():
    dropped = "a = Greater(x, low); m = Where(a, x, low); b = Less(m, high); y = Where(b, m, high)"
    kept = "a = Less(x, low); m = Where(a, low, x); b = Greater(m, high); y = Where(b, high, m)"
    return pair(kept, dropped, low=-0.5, high=1.5)


def hard_sigmoid_of_nan():
    start = "c = Conv(x, w); l = Log(c); h = HardSigmoid(l)"
    signature = "(float[1,3,16,16] x) => (float[1,4,16,16] y)"
    ones = f"{start}; bad = IsNaN(h); y = Where(bad, one, h)"
    return pair(f"{start}; y = Identity(h)", ones, signature, w=np.abs(normal(4, 3, 1, 1)), one=1.0)


def baked_sequence_length():
    signature = "(float[steps,1,8] x) => (float[1,1,6] y)"
    weights = {"w": normal(1, 24, 8), "r": normal(1, 24, 6, seed=1), "b": normal(1, 48, seed=2), "n": np.int32([64])}
    cell = "every, y = LSTM<hidden_size=6>(x, w, r, b{})"
    return pair(cell.format(""), cell.format(", n"), signature, **weights)


def specialised_batch():
    body = "t = MatMul(x, w); r = Reshape(t, {}); y = Softmax(r)"
    shapes = {"free": np.int64([0, -1, 2, 4]), "baked": np.int64([1, 16, 2, 4]), "w": normal(8, 8)}
    return pair(body.format("free"), body.format("baked"), "(float[batch,16,8] x) => (float[batch,16,2,4] y)", **shapes)


def constant_batch():
    body, weights = "c = Conv(x, w); y = Relu(c)", normal(4, 3, 3, 3)
    return [model(body, f"(float[{n},3,32,32] x) => (float[{n},4,30,30] y)", w=weights) for n in ("batch", 1)]


_FROM_THE_START = "local = Range(zero, length, one); mine = Unsqueeze(local, last); ahead = Sub(mine, columns)"


def causal_mask_without_past():
    return decoder(), decoder(visible=f"{_FROM_THE_START}; visible = GreaterOrEqual(ahead, zero)")


def window_without_past():
    visible = "seen = GreaterOrEqual(behind, zero); near = Less(ahead, window); visible = And(seen, near)"
    return windowed(512), decoder(visible=f"{_FROM_THE_START}; {visible}", window=np.int64(512))


def pool_indices():
    body = "p, i = MaxPool<kernel_shape=[2,2], strides=[2,2], storage_order={}>(x); y = Cast<to=1>(i)"
    return pair(body.format(0), body.format(1), "(float[2,3,4,4] x) => (float[2,3,2,2] y)")


def pool_without_ceiling():
    pools = (f"p{n + 1} = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode={{0}}>(p{n})" for n in range(5))
    body = f"p0 = Conv<pads=[1,1,1,1]>(x, w); {'; '.join(pools)}; y = GlobalAveragePool(p5)"
    return pair(body.format(1), body.format(0), "(float[1,3,h,w] x) => (float[1,4,1,1] y)", w=normal(4, 3, 3, 3))


def offset_folded_without_its_gain():
    w, signature = normal(2, 1), "(float[1,2] x) => (float[1,1] y)"
    ours = model("a = Add(x, m); b = Mul(a, r); c = MatMul(b, w); y = Add(c, k)", signature, m=-4.0, r=-7.0, w=w, k=1.0)
    return ours, model("y = Gemm(x, w, k)", signature, w=w * -7, k=np.float32([1 - 4 * w.sum()]))


def bias_folded_without_its_gain():
    w, first, gain = normal(32, 32), normal(32, seed=1), normal(32, seed=2, scale=1)
    ours = model("a = MatMul(x, w); b = Add(a, c); d = Mul(b, g); y = Add(d, g)", w=w, c=first, g=gain)
    return ours, model("y = Gemm(x, w, c)", w=w * gain, c=first + gain)


def logits_of_the_last_window():
    body, signature = "e = Gather(table, ids); t = MatMul(e, w)", "(int64[1,length] ids) => (float[1,n,50] y)"
    constants = {"table": normal(50, 8), "w": normal(8, 50), "start": ONE * -64, "end": ONE << 62, "axis": ONE}
    return pair(f"{body}; y = Identity(t)", f"{body}; y = Slice(t, start, end, axis)", signature, **constants)


# The report, the pair, the right verdict, and the operators of which one has to be named first.
REPORTS = [
    ("pytorch/pytorch 162570", phase, "differ", "Div Atan Where"),
    ("pytorch/pytorch 64230", remainder, "differ", "Div Mul Sub"),
    ("pytorch/pytorch 78442", floor_division, "differ", "Div"),
    ("pytorch/pytorch 34585", naive_softmax, "differ", "Exp ReduceSum Div"),
    ("pytorch/pytorch 130826", clamped_nan, "close", "Greater Less Where"),
    ("apache/tvm 17999", hard_sigmoid_of_nan, "close", "Log HardSigmoid IsNaN Where"),
    ("onnx/onnx 654", baked_sequence_length, "differ", "LSTM"),
    ("hqucms/weaver-core 29", specialised_batch, "differ", "Reshape"),
    ("openpifpaf/openpifpaf 436", constant_batch, "fixes", ""),
    ("tinygrad/tinygrad 15949", causal_mask_without_past, "differ", "Where"),
    ("trymirai/lalamo 200", window_without_past, "differ", "Where"),
    ("onnx/tensorflow-onnx 1449", pool_indices, "differ", "MaxPool"),
    ("PINTO0309/onnx2tf 207", pool_without_ceiling, "differ", "MaxPool"),
    ("tensorflow/tensorflow 61967", offset_folded_without_its_gain, "differ", "Gemm"),
    ("tensorflow/tensorflow 39572", bias_folded_without_its_gain, "differ", "Gemm"),
    ("microsoft/onnxruntime-genai 1385", logits_of_the_last_window, "differ", "Slice"),
]


def answer(build, truth, operators):
    """Whether the verdict is right, whether the operator is too, and the headline."""
    try:
        report = tk.check(*build())
    except tk.Error as error:
        return False, False, f"error: {error}"[:100]
    is_right = report.ok and "fixes" in str(report) if truth == "fixes" else report.verdict == truth
    is_named = not operators or any(fault.op in operators.split() for fault in report.faults[:1])
    return is_right, is_right and is_named, str(report).splitlines()[0]


if __name__ == "__main__":
    answers = [answer(*row[1:]) for row in REPORTS]
    print("| Report | Right verdict | Right operator | Headline |\n|---|---|---|---|")
    for (name, *_), (is_right, is_named, headline) in zip(REPORTS, answers, strict=True):
        print(f"| {name} | {'yes' if is_right else 'NO'} | {'yes' if is_named else 'NO'} | {headline} |")
    print(f"\nOf {len(answers)}: {sum(a[0] for a in answers)} verdicts, {sum(a[1] for a in answers)} with the operator")
