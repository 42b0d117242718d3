"""Repairs of models that ONNX Runtime's own quantiser made, measured in the plain runtimes."""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from builders import TfliteBuilder
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime import quantization

import tensorkind as tk
from tensorkind.repairing.forecast import Forecast
from tensorkind.repairing.search import Trial, cheapest

sys.path.append(str(Path(__file__).parent / "checking"))
from small_models import model, normal, saved

WIDTH = 32
DATA = normal(96, 1, WIDTH, scale=1, seed=7)


class Reader(quantization.CalibrationDataReader):
    def __init__(self, data):
        self.feeds = iter({"x": sample} for sample in data)

    def get_next(self):
        return next(self.feeds, None)


def named(content, path):
    proto = onnx.load_from_string(content)
    for node in proto.graph.node:
        node.name = f"node_{node.output[0]}"
    proto.metadata_props.add(key="author", value="kept")
    onnx.save(proto, path)
    return path


def snr_db(reference, other, data=DATA):
    sessions = [ort.InferenceSession(path) for path in (reference, other)]
    expected, actual = (np.stack([session.run(None, {"x": x})[0] for x in data]) for session in sessions)
    return tk.compare(actual, expected).snr_db


def spiked(seed, height):
    """One weight that no input reaches sets the scale of all."""
    weights = np.vstack([np.linalg.qr(normal(WIDTH, WIDTH, seed=seed))[0], np.zeros((1, WIDTH), np.float32)])
    weights[-1, 0] = height
    return weights


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Layers 2 and 7 are fragile. Four side branches are noisier still, but add little to the stream."""
    folder, lines, constants = tmp_path_factory.mktemp("deep"), ["h0 = Identity(x)"], {}
    for n in range(10):
        constants[f"w{n}"] = spiked(n, 20 if n in (2, 7) else 0)
        lines += [f"p{n} = Pad(h{n}, pads)", f"m{n} = MatMul(p{n}, w{n})"]
        if n in (0, 3, 5, 8):
            constants[f"v{n}"] = spiked(n + 20, 60) * 1e-3
            lines += [f"s{n} = MatMul(p{n}, v{n})", f"h{n + 1} = Add(m{n}, s{n})"]
        else:
            lines += [f"h{n + 1} = Identity(m{n})"]
    signature = f"(float[1,{WIDTH}] x) => (float[1,{WIDTH}] y)"
    content = model("; ".join([*lines, "y = Identity(h10)"]), signature, pads=np.int64([0, 0, 0, 1]), **constants)
    reference = named(content, folder / "float.onnx")

    def quantized(name, **options):
        reader = Reader(normal(200, 1, WIDTH, scale=1.2, seed=8))
        quantization.quantize_static(reference, folder / name, reader, op_types_to_quantize=["MatMul"], **options)
        return folder / name

    np.save(folder / "x.npy", DATA)
    return reference, quantized("int8.onnx"), quantized


def test_it_picks_the_layers_that_matter(deep, tmp_path):
    reference, candidate, quantized = deep
    plan = tk.repair(reference, candidate, inputs=DATA, min_snr=22)
    assert plan.ok and plan.keep_float == ["node_m2", "node_m7"]
    assert {layer.reference for layer in plan.check.noisiest[:4]} == {"s0", "s3", "s5", "s8"}
    worst = max(plan.harms, key=lambda harm: harm.share)
    assert sum(harm.share for harm in plan.harms) == pytest.approx(1) and worst.weights_share > 0.9 * worst.share
    assert snr_db(reference, candidate) < 14
    assert snr_db(reference, quantized("again.onnx", nodes_to_exclude=plan.keep_float)) > 22

    assert plan.save(tmp_path / "mixed.onnx").ok
    mixed, original = onnx.load(tmp_path / "mixed.onnx"), onnx.load(candidate)
    onnx.checker.check_model(mixed, full_check=True)
    assert (mixed.graph.input, mixed.graph.output) == (original.graph.input, original.graph.output)
    assert mixed.metadata_props == original.metadata_props
    (chosen,) = (row for row in plan.trade_offs if row.is_chosen)
    assert snr_db(reference, tmp_path / "mixed.onnx") == pytest.approx(chosen.snr_db, abs=0.5)


def test_the_command(cli, deep, tmp_path):
    reference, candidate, _ = deep
    before, flags = candidate.read_bytes(), ("-i", reference.with_name("x.npy"), "--min-snr")
    done = cli(
        "repair", reference, candidate, *flags, 22, "-o", tmp_path / "m.onnx", "--json", "--html", tmp_path / "m.html"
    )
    document = json.loads(done.stdout)
    assert done.returncode == 0 and document["keep_float"] == ["node_m2", "node_m7"]
    assert document["mixed"]["verdict"] == "agree" and (tmp_path / "m.onnx").exists()
    assert all(
        f'id="{name}"' in (tmp_path / "m.html").read_text() for name in ("harm-chart", "range-chart", "trade-off")
    )
    done = cli("repair", reference, candidate, *flags, 200, "-o", tmp_path / "never.onnx")
    assert done.returncode == 1 and "NOT REPAIRED" in done.stdout and not (tmp_path / "never.onnx").exists()
    for output, words in ((candidate, "never overwritten"), (tmp_path / "m.tflite", "has to end in .onnx")):
        done = cli("repair", reference, candidate, *flags, 22, "-o", output)
        assert done.returncode == 2 and words in done.stderr
    assert candidate.read_bytes() == before


def test_a_candidate_that_passes_needs_nothing(deep):
    plan = tk.repair(*deep[:2], inputs=DATA, min_snr=3)
    assert plan.ok and not plan.keep_float and "already meets" in str(plan)


def test_a_wrong_calibration_is_said(tmp_path):
    content = model(
        "t = MatMul(x, w); u = Tanh(t); y = MatMul(u, w)", "(float[1,32] x) => (float[1,32] y)", w=normal(32, 32)
    )
    reference = named(content, tmp_path / "float.onnx")
    quantization.quantize_static(reference, tmp_path / "int8.onnx", Reader(DATA / 20))
    plan = tk.repair(reference, tmp_path / "int8.onnx", inputs=DATA)
    assert plan.recalibrate[0].is_clipped and "recalibrating" in str(plan)


def test_a_convolution_stays_in_float_when_it_is_loaded(tmp_path):
    """ONNX Runtime would quantise the weights of one that lies between a dequantiser and a quantiser."""
    body = "a = Conv(x, w); b = Pad(a, pads); c = Conv(b, v); d = Relu(c); y = Conv(d, w)"
    weights = {"w": spiked(0, 0)[:-1, :, None, None], "v": spiked(1, 30).T[..., None, None].copy()}
    content = model(body, "(float[n,32,4,4] x) => (float[n,32,4,4] y)", pads=np.int64([0] * 5 + [1, 0, 0]), **weights)
    reference, data = named(content, tmp_path / "float.onnx"), normal(24, 1, 32, 4, 4, scale=1)
    quantization.quantize_static(reference, tmp_path / "int8.onnx", Reader(data))
    plan = tk.repair(reference, tmp_path / "int8.onnx", inputs=data, min_snr=25)
    plan.save(tmp_path / "mixed.onnx")
    assert plan.keep_float == ["node_c"] and snr_db(reference, tmp_path / "mixed.onnx", data) > 25


def test_dynamic_quantisation_takes_the_names(tmp_path):
    body = "a = Gemm(x, w, b); p = Pad(a, pads); c = Gemm(p, v, b); y = Gemm(c, u, b)"
    weights = {"w": spiked(0, 0)[:-1], "v": spiked(1, 30), "u": spiked(2, 0)[:-1], "b": normal(32)}
    content = model(body, "(float[1,32] x) => (float[1,32] y)", pads=np.int64([0, 0, 0, 1]), **weights)
    reference, options = named(content, tmp_path / "float.onnx"), {"reduce_range": True}
    quantization.quantize_dynamic(reference, tmp_path / "int8.onnx", **options)
    plan = tk.repair(reference, tmp_path / "int8.onnx", inputs=DATA, min_snr=25)
    quantization.quantize_dynamic(reference, tmp_path / "again.onnx", nodes_to_exclude=plan.keep_float, **options)
    assert len(plan.keep_float) == 1 and snr_db(reference, tmp_path / "again.onnx") > 25


def test_a_float16_overflow(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    body = "t = MatMul(x, w); q = Mul(t, t); m = ReduceMean(q, last); r = Sqrt(m); n = Div(t, r); y = MatMul(n, v)"
    weights = {"w": normal(32, 32, scale=60), "v": normal(32, 32), "last": np.int64([-1])}
    reference = named(model(body, "(float[1,32] x) => (float[1,32] y)", **weights), tmp_path / "float.onnx")
    onnx.save(convert_float_to_float16(onnx.load(reference), keep_io_types=True), tmp_path / "half.onnx")
    plan = tk.repair(reference, tmp_path / "half.onnx", inputs=DATA)
    assert plan.keep_float == ["node_q", "node_m", "node_r"] and plan.save(tmp_path / "mixed.onnx").ok


def test_a_faulty_operator_in_another_opset_and_layout(tmp_path):
    signature, weights = "(float[2,3,8] x) => (float[2,3] y)", {"w": normal(8, 8), "last": np.int64([-1])}
    old = onnx.load_from_string(
        model("t = MatMul(x, w); s = Tanh(t); y = ReduceMean<axes=[-1], keepdims=0>(s)", signature, **weights)
    )
    old.opset_import[0].version = 13
    wrong = "t = MatMul(x, w); u = Transpose<perm=[0,2,1]>(t); s = Tanh(u); y = ReduceMax<keepdims=0>(s, middle)"
    paths = (
        named(old.SerializeToString(), tmp_path / "a.onnx"),
        saved(tmp_path / "b.onnx", model(wrong, signature, middle=np.int64([1]), **weights)),
    )
    plan = tk.repair(*paths)
    assert plan.keep_float == ["node_y"] and plan.save(tmp_path / "mixed.onnx").ok and "generated" in str(plan)


def detector(path, is_quantized):
    """Its scores share the output's scale with boxes in pixels."""
    builder, kind = TfliteBuilder(), "int8" if is_quantized else "float32"

    def tensor(name, width, scale, zero=0):
        return builder.tensor(name, kind, [1, width], scale if is_quantized else None, zero)

    def dense(name, weights, scale):
        step = float(np.abs(weights).max() / 127)
        stored = np.round(weights / step).astype(np.int8) if is_quantized else weights
        constant = builder.constant(f"{name}_w", stored, **({"scale": step} if is_quantized else {}))
        result = tensor(name, len(weights), scale)
        builder.operator("FULLY_CONNECTED", [x, constant, -1], [result], schema.FullyConnectedOptionsT())
        return result

    x = tensor("x", WIDTH, 4.5 / 127)
    boxes, logits = dense("boxes", normal(4, WIDTH, scale=20), 4.0), dense("logits", normal(8, WIDTH, seed=1), 0.05)
    builder.operator("LOGISTIC", [logits], [scores := tensor("scores", 8, 1 / 256, -128)])
    if is_quantized:
        builder.operator("QUANTIZE", [scores], [scores := tensor("coarse", 8, 4.0)])
    builder.operator(
        "CONCATENATION", [boxes, scores], [y := tensor("y", 12, 4.0)], schema.ConcatenationOptionsT(axis=1)
    )
    return builder.save(path, [x], [y])


def test_an_output_whose_own_scale_loses_the_scores(tmp_path):
    reference, candidate = detector(tmp_path / "float.tflite", False), detector(tmp_path / "int8.tflite", True)
    with zipfile.ZipFile(candidate, "a") as archive:
        archive.writestr("labels.txt", "cat\n")
    plan = tk.repair(reference, candidate, inputs=DATA)
    assert plan.check.verdict == "lossy" and plan.keep_float == ["scores", "y"] and "changes from int8" in str(plan)
    plan.save(tmp_path / "mixed.tflite")
    assert zipfile.ZipFile(tmp_path / "mixed.tflite").read("labels.txt") == b"cat\n"
    interpreter = Interpreter(str(tmp_path / "mixed.tflite"))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.round(DATA[0] * 127 / 4.5).astype(np.int8))
    interpreter.invoke()
    scores = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0, 4:]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-normal(8, WIDTH, seed=1) @ DATA[0, 0])), atol=0.03)


def test_across_formats_there_are_names_but_no_model(examples, tmp_path):
    plan = tk.repair(examples / "model.onnx", examples / "model_faulty.tflite")
    assert plan.ok and [harm.candidate for harm in plan.harms if harm.is_kept] == ["conv2d_2"]
    with pytest.raises(tk.Error, match="two ONNX or two TFLite"):
        plan.save(tmp_path / "mixed.tflite")


def test_too_few_samples(deep):
    with pytest.raises(tk.Error, match="two samples at least"):
        tk.repair(*deep[:2], inputs=DATA[0], min_snr=22)


UNITS = st.lists(st.tuples(*[st.integers(0, 64)] * 3, st.integers(1, 64)), min_size=1, max_size=8)


def chain(units, field):
    """Each unit has a harm of its own, and shares a rounding with the next."""
    harms = [(frozenset({place}), unit[field] / 64) for place, unit in enumerate(units)]
    harms += [(frozenset({place, place + 1}), unit[2] / 64) for place, unit in enumerate(units[:-1])]
    return Forecast(harms, [unit[3] for unit in units], frozenset(), range(len(units)))


@given(UNITS, st.floats(0, 2))
def test_a_forecast_is_met_and_none_of_its_set_is_needless(units, allowed):
    forecast = chain(units, 0)
    kept = forecast.cheapest(allowed)
    assert forecast.loss(kept) <= allowed and all(forecast.loss(kept - {place}) > allowed for place in kept)
    assert sorted(forecast.ranked) == list(range(len(units)))


@given(UNITS, st.floats(0.01, 2), st.booleans())
def test_runs_decide_however_wrong_the_forecast(units, allowed, is_distance_known):
    truth = chain(units, 1)

    def tried(kept):
        return Trial(truth.loss(kept) <= allowed, truth.loss(kept) / allowed if is_distance_known else np.nan)

    kept = cheapest(chain(units, 0), tried, truth.loss)
    assert tried(kept).is_enough and not (kept and tried(kept - set(truth.by_cost(kept)[:1])).is_enough)


def test_the_sum_in_a_mixed_model_does_not_turn_clipping_into_a_fault():
    signature = "(float[1,8,16,16] x) => (float[1,8,16,16] y)"
    weights, data = {"w": normal(8, 8, 1, 1), "v": normal(8, 8, 1, 1, seed=1)}, normal(8, 1, 8, 16, 16, scale=1)
    data[..., 0, 0] *= 12
    step = np.abs(np.einsum("oi,nbihw->nbohw", weights["w"][..., 0, 0], data)).max() / 250
    reference = model("t = Conv(x, w); c = Conv(t, v); y = Add(c, t)", signature, **weights)
    body = """t = Conv(x, w); s = Sum(t); q = QuantizeLinear(s, k, z); d = DequantizeLinear(q, k, z)
        c = Conv(d, v); y = Add(c, t)"""
    assert tk.check(reference, model(body, signature, k=np.float32(step), z=np.int8(0), **weights), inputs=data).ok


def test_no_operator_makes_up_for_an_input_below_a_step(tmp_path):
    def dense(path, step):
        builder, kind, weights = TfliteBuilder(), "int8" if step else "float32", normal(8, WIDTH)
        x, y = builder.tensor("x", kind, [1, WIDTH], step, 0), builder.tensor("y", kind, [1, 8], step and 0.05, 0)
        stored = np.round(weights * 100).astype(np.int8) if step else weights
        constant = builder.constant("w", stored, **({"scale": 0.01} if step else {}))
        builder.operator("FULLY_CONNECTED", [x, constant, -1], [y], schema.FullyConnectedOptionsT())
        return builder.save(path, [x], [y])

    pixels = np.random.default_rng(0).random((32, 1, WIDTH), np.float32)
    plan = tk.repair(dense(tmp_path / "a.tflite", None), dense(tmp_path / "b.tflite", 1.0), inputs=pixels, min_snr=1)
    assert not plan.ok and "no mix" in str(plan) and plan.recalibrate[0].is_lost
    assert plan.trade_offs[-1].snr_db > 1
