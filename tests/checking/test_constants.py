"""Weights, biases and scales are compared themselves, wherever they lie."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from builders import TfliteBuilder
from onnxruntime import quantization
from small_models import causes, int8, model, normal, rounded, saved

import tensorkind as tk

W, B, ZERO = normal(32, 32), normal(32, seed=1, scale=0.004), np.int8(0)


def int8_dense(step=0.04, bias=B, **changed):
    """Its bias is a tenth of a step of its result, so no value shows it."""
    bias_scale = int8(W)["w_s"] * np.float32(0.03)
    body = f"""{rounded("x", "a", "in_s")}; w = DequantizeLinear<axis=1>(w_q, w_s)
        b = DequantizeLinear<axis=0>(b_q, b_s); t = Gemm(a, w, b); {rounded("t", "y")}"""
    constants = int8(W) | {"b_q": np.round(bias / bias_scale).astype(np.int32), "b_s": bias_scale}
    return model(body, **constants | changed, in_s=0.03, s=step, z=ZERO)


@pytest.mark.parametrize("step", [0.04, 0.4])
@pytest.mark.parametrize(
    ("changed", "said"),
    [
        ({"bias": 0 * B}, "bias is zero"),
        ({"bias": 2 * B}, r"bias is (2|1\.99)"),
        ({"w_s": int8(W)["w_s"] * np.float32(1.03)}, r"weights are 1\.0[23]"),
        ({"w_s": np.roll(int8(W)["w_s"], 1)}, "wrong scales"),
    ],
)
def test_a_wrong_constant_is_a_fault_however_coarse_the_result(step, changed, said):
    reference = model("y = Gemm(x, w, b)", w=W, b=B)
    assert tk.check(reference, int8_dense(step)).verdict == "agree"
    with pytest.raises(AssertionError, match=rf"(?s)DIFFER: Gemm at y.*{said}"):
        tk.assert_models_agree(reference, int8_dense(step, **changed))


def test_a_corrected_bias_and_tuned_rounding_are_only_close():
    tuned = np.clip(np.round(W / int8(W)["w_s"] + normal(32, 32, seed=2, scale=0.25)), -127, 127).astype(np.int8)
    for changed in ({"bias": B + normal(32, seed=3, scale=0.002)}, {"w_q": tuned}):
        assert tk.check(model("y = Gemm(x, w, b)", w=W, b=B), int8_dense(**changed)).verdict == "close"


def test_a_bias_that_fills_the_accumulator_is_noted():
    scale, codes = int8(W)["w_s"].copy(), int8(W)["w_q"]
    scale[3] = 1e-9
    bias = np.where(np.arange(32) == 3, -(2**31 - 9) * 0.03 * 1e-9, B).astype(np.float32)
    stored = np.clip(np.round(bias.astype(float) / (scale * 0.03)), -(2**31), None).astype(np.int32)
    candidate = int8_dense(w_s=scale, b_q=stored, b_s=scale * np.float32(0.03))
    report = tk.check(model("y = Gemm(x, w, b)", w=codes * scale, b=bias), candidate)
    assert report.ok and "fills the integer accumulator" in str(report)


@pytest.mark.parametrize(("mean", "verdict"), [(1, "agree"), (0, "differ")])
def test_through_another_order_of_axes_and_a_folded_normalisation(tmp_path, mean, verdict):
    kernel, (gain, shift, centre) = normal(8, 8, 3, 3), 1 + normal(3, 8, seed=1)
    body = "c = Conv<pads=[1,1,1,1]>(x, w); y = BatchNormalization<epsilon=0.0>(c, g, s, m, v)"
    statistics = {"g": gain, "s": shift, "m": centre / 500, "v": np.full(8, 4, np.float32)}
    reference = model(body, "(float[1,8,6,6] x) => (float[1,8,6,6] y)", w=kernel, **statistics)
    folded = (kernel * (gain / 2)[:, None, None, None]).transpose(0, 2, 3, 1)
    builder, scales = TfliteBuilder(), np.abs(folded).max((1, 2, 3)) / 127
    bias = (shift * (1 if mean else 0) - centre / 500 * gain / 2) / (scales * 0.03)
    operands = [
        builder.tensor("in", "int8", [1, 6, 6, 8], 0.03),
        builder.constant("w", np.round(folded / scales[:, None, None, None]).astype(np.int8), scale=scales),
        builder.constant("b", np.round(bias).astype(np.int32), scale=scales * 0.03),
    ]
    result = builder.tensor("out", "int8", [1, 6, 6, 8], 0.03)
    builder.operator("CONV_2D", operands, [result], schema.Conv2DOptionsT(strideW=1, strideH=1))
    report = tk.check(reference, builder.save(tmp_path / "m.tflite", operands[:1], [result]))
    assert report.verdict == verdict and all("bias" in fault.causes[0].text for fault in report.faults)


@pytest.mark.parametrize(
    "hiding", ["a = Abs(x); n = Neg(a); r = Sqrt(n); y = MatMul(r, w)", "t = MatMul(x, w); u = Sub(t, c); y = Relu(u)"]
)
def test_weights_behind_an_output_that_shows_nothing(hiding):
    sides = [model(hiding, w=weights, c=1e6) for weights in (W, -W)]
    assert [fault.op for fault in tk.check(*sides).faults] == ["MatMul"]
    assert tk.check(*sides, outputs_only=True).verdict == "inconclusive"


BRANCHES = """y = If(c) <then_branch = a () => (float[8,32] o) {{ o = {}(x) }},
    else_branch = b () => (float[8,32] p) {{ {}; p = MatMul(x, w) }}>"""


def test_weights_in_a_branch_that_is_never_taken():
    reference = model(BRANCHES.format("Tanh", "w = Identity(v)"), v=W, c=True)
    honest, wrong = (
        model(BRANCHES.format("Tanh", "w = DequantizeLinear<axis=1>(w_q, w_s)"), **int8(W * gain), c=True)
        for gain in (1, 1.2)
    )
    assert tk.check(reference, honest).ok
    (fault,) = tk.check(reference, wrong).faults
    assert (fault.op, fault.inner, fault.candidate, fault.status) == ("MatMul", "p", "y", "fault")


def test_an_operator_in_a_branch_is_named():
    (fault,) = tk.check(
        *(model(BRANCHES.format(kind, "w = Identity(v)"), v=W, c=True) for kind in ("Tanh", "Erf"))
    ).faults
    assert (fault.op, fault.inner) == ("Erf", "o")


def test_an_unused_narrow_constant_lowers_no_floor():
    reference, candidate = model("y = MatMul(x, w)", w=W), model("y = MatMul(x, w)", w=W * 1.02, **int8(W, "idle"))
    assert tk.check(reference, candidate, outputs_only=True).verdict == "differ"


def test_narrow_weights_lower_the_floor_only_of_outputs_that_they_reach():
    both = "(float[8,32] x) => (float[8,32] y, float[8,32] z)"
    reference = model("y = MatMul(x, w); z = MatMul(x, v)", both, w=W, v=W)
    body = "w = DequantizeLinear<axis=1>(w_q, w_s); y = MatMul(x, w); z = MatMul(x, v)"
    report = tk.check(reference, model(body, both, **int8(W), v=W * 1.02), outputs_only=True)
    assert [output.verdict for output in report.outputs] == ["agree", "differ"]


@pytest.mark.parametrize("gain", [1, 1.2])
def test_inside_a_function(gain):
    function = """<domain: "local", opset_import: ["": 21]>
        Linear (a, q, s) => (b) { w = DequantizeLinear<axis=1>(q, s); t = MatMul(a, w); b = Tanh(t) }"""
    candidate = model("y = local.Linear(x, w_q, w_s)", functions=function, **int8(W * gain))
    report = tk.check(model("t = MatMul(x, w); y = Tanh(t)", w=W), candidate)
    assert (report.ok, [fault.op for fault in report.faults]) == ((True, []) if gain == 1 else (False, ["MatMul"]))


def dense_in(builder, source, weights, kind, name="t"):
    """With weights of a kind: float32, float16 or int8."""
    if kind == "int8":
        scale = np.abs(weights).max() / 127
        stored = builder.constant("w", np.round(weights / scale).astype(np.int8), scale=scale)
    else:
        stored = builder.constant("w", weights.astype(kind))
    if kind == "float16":
        builder.operator("DEQUANTIZE", [stored], [stored := builder.tensor("wide", "float32", weights.shape)])
    result = builder.tensor(name, "float32", [8, 32])
    builder.operator("FULLY_CONNECTED", [source, stored, -1], [result], schema.FullyConnectedOptionsT())
    return result


def add_subgraph(builder):
    builder.graph = schema.SubGraphT(tensors=[], operators=[])
    builder.model.subgraphs.append(builder.graph)
    return [builder.tensor("i", "int32", [1]), builder.tensor("h", "float32", [8, 32])]


def recurrent(path, weights, kind):
    builder = TfliteBuilder()
    main, first = builder.graph, builder.tensor("x", "float32", [8, 32])
    results = [builder.tensor("n", "int32", [1]), builder.tensor("y", "float32", [8, 32])]
    builder.operator("WHILE", [builder.constant("zero", np.int32([0])), first], results, schema.WhileOptionsT(1, 2))
    count, _ = builder.graph.inputs = add_subgraph(builder)
    builder.graph.inputs, builder.graph.outputs = [0, 1], [builder.tensor("go", "bool", [1])]
    builder.operator("LESS", [count, builder.constant("steps", np.int32([4]))], builder.graph.outputs)
    count, state = add_subgraph(builder)
    builder.graph.inputs = [count, state]
    builder.graph.outputs = after = [builder.tensor("j", "int32", [1]), builder.tensor("next", "float32", [8, 32])]
    builder.operator("ADD", [count, builder.constant("one", np.int32([1]))], after[:1], schema.AddOptionsT())
    builder.operator("TANH", [dense_in(builder, state, weights, kind)], after[1:])
    builder.graph = main
    return builder.save(path, [first], results[1:])


@pytest.mark.parametrize("kind", ["float16", "int8"])
def test_inside_a_loop(tmp_path, kind):
    reference = recurrent(tmp_path / "a.tflite", W, "float32")
    assert tk.check(reference, recurrent(tmp_path / "b.tflite", W, kind)).verdict == "agree"
    (fault,) = tk.check(reference, recurrent(tmp_path / "c.tflite", W * 1.05, kind)).faults
    assert (fault.op, fault.inner, causes(fault)[0]) == ("FULLY_CONNECTED", "t", "factor")


@pytest.mark.parametrize("gain", [1, 1.05])
def test_inside_a_composite(tmp_path, gain):
    builder = TfliteBuilder()
    main, ends = builder.graph, [builder.tensor(name, "float32", [8, 32]) for name in "xy"]
    builder.operator("STABLEHLO_COMPOSITE", ends[:1], ends[1:])
    main.operators[0].builtinOptions2 = schema.StableHLOCompositeOptionsT("test.dense", 1, [0, 0, 1, 0, 0, 36, 1])
    main.operators[0].builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    _, source = add_subgraph(builder)
    builder.graph.inputs, builder.graph.outputs = [source], [dense_in(builder, source, W.T * gain, "int8")]
    builder.graph = main
    report = tk.check(model("y = MatMul(x, w)", w=W), builder.save(tmp_path / "m.tflite", ends[:1], ends[1:]))
    assert [fault.op for fault in report.faults] == ["FULLY_CONNECTED"] * (gain != 1) and report.ok == (gain == 1)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = ({"x": normal(8, 32, seed=seed, scale=1)} for seed in range(8))

    def get_next(self):
        return next(self.batches, None)


def four_bits(source, target):
    pytest.importorskip("onnx_ir")
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(source), block_size=16, is_symmetric=False)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


QUANTISERS = {
    "qdq": lambda a, b: quantization.quantize_static(a, b, Calibration(), per_channel=True),
    "operators": lambda a, b: quantization.quantize_static(
        a, b, Calibration(), quantization.QuantFormat.QOperator, activation_type=quantization.QuantType.QUInt8
    ),
    "dynamic": quantization.quantize_dynamic,
    "four bits": four_bits,
}


@pytest.mark.parametrize("quantise", QUANTISERS.values(), ids=QUANTISERS)
def test_what_onnx_runtime_quantises(tmp_path, quantise):
    def network(name, gain):
        body = "a = Gemm(x, w, b); r = Relu(a); t = MatMul(r, v); y = Add(t, x)"
        return saved(tmp_path / name, model(body, w=W, b=B * 50, v=normal(32, 32, seed=4) * np.float32(gain)))

    for name, gain in (("honest", 1), ("wrong", 1.3)):
        quantise(network(f"{name}.onnx", gain), tmp_path / f"{name}_q.onnx")
    honest = tk.check(tmp_path / "honest.onnx", tmp_path / "honest_q.onnx")
    assert honest.verdict == "agree" and honest.candidate.operators_judged == honest.candidate.operators
    (fault,) = tk.check(tmp_path / "honest.onnx", tmp_path / "wrong_q.onnx").faults
    assert fault.reference == "t" and "weights are 1." in fault.causes[0].text


def test_a_clamp_that_no_input_reaches():
    sides = [
        model(f"t = MatMul(x, w); y = {last}", w=W, low=0.0, high=60.0) for last in ("Relu(t)", "Clip(t, low, high)")
    ]
    bounded = [model(f"t = Sigmoid(x); y = {last}", low=0.0, high=6.0) for last in ("Relu(t)", "Clip(t, low, high)")]
    assert tk.check(*bounded).ok
    fused = model("y = Gemm(x, w)", w=W)
    assert "clamped to 0 to inf" in tk.check(sides[0], fused).faults[0].causes[0].text
    assert "clamped to 0 to 60" in tk.check(*sides).faults[0].causes[0].text


@pytest.mark.parametrize("kind", ["wrapped", "stuck"])
def test_one_weight_at_the_end_of_its_range(kind):
    weights = normal(32, 32)
    constants = int8(weights)
    place = np.unravel_index((weights.argmax if kind == "wrapped" else np.abs(weights).argmin)(), weights.shape)
    constants["w_q"][place] = -128 if kind == "wrapped" else 127
    quantized = model("w = DequantizeLinear<axis=1>(w_q, w_s); y = MatMul(x, w)", **constants)
    assert [fault.op for fault in tk.check(model("y = MatMul(x, w)", w=weights), quantized).faults] == ["MatMul"]


def test_one_wrong_row_among_millions_of_rounded_weights():
    table = normal(40_000, 64)
    signature, narrow = "(int64[2] x) => (float[2,64] y)", table.astype(np.float16)
    reference = model("y = Gather(w, x)", signature, w=table)
    body = "w = Cast<to=1>(h); y = Gather(w, x)"
    assert tk.check(reference, model(body, signature, h=narrow)).ok
    narrow[33_333] = narrow[33_334]
    assert [fault.op for fault in tk.check(reference, model(body, signature, h=narrow)).faults] == ["Gather"]


@pytest.mark.parametrize(("gain", "verdict"), [(1, "agree"), (1.1, "differ")])
def test_a_normalisation_folded_into_a_grouped_transposed_convolution(gain, verdict):
    kernel, scale = normal(4, 3, 2, 2), 1 + normal(6, seed=1)
    signature = "(float[1,4,5,5] x) => (float[1,6,6,6] y)"
    reference = model("t = ConvTranspose<group=2>(x, w); y = Mul(t, g)", signature, w=kernel, g=scale[:, None, None])
    folded = kernel * scale.reshape(2, 3).repeat(2, 0)[..., None, None] * np.float32(gain)
    assert tk.check(reference, model("y = ConvTranspose<group=2>(x, w)", signature, w=folded)).verdict == verdict


def test_a_clamp_in_the_place_of_a_curve_that_the_inputs_saturate():
    start, constants = "s = Sign(x); t = Mul(s, far)", {"far": 50.0, "low": 0.0, "high": 1.0}
    sides = [model(f"{start}; y = {last}", **constants) for last in ("Sigmoid(t)", "Clip(t, low, high)")]
    assert tk.check(*sides, outputs_only=True).ok
    assert [fault.op for fault in tk.check(*sides).faults] == ["Clip"]
