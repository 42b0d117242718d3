"""OpenVINO, on models that its own API builds and saves."""

import os

import numpy as np
import psutil
import pytest
from builders import onnx_model
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import tensorkind as tk
from tensorkind.models.formats import read_graph
from tensorkind.plugins.conformance import assert_conforms

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
ov = pytest.importorskip("openvino")
ops = pytest.importorskip("openvino.opset13")
HAS_BFLOAT16 = "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def save(path, outputs, inputs, half=False, sinks=()):
    ov.save_model(ov.Model([ops.result(each) for each in outputs], list(sinks), inputs), path, compress_to_fp16=half)
    return path


def network(path, *, quantized=None, half=False, fault=None):
    """Three convolutions. `quantized` is the shape of the ranges of their inputs, laid out as NNCF does."""
    random = np.random.default_rng(0)
    x = given_input = ops.parameter([1, 8, 10, 10], np.float32, name="input_1")
    for place in range(3):
        weights = random.standard_normal((8, 8, 3, 3), np.float32) / 8
        bias = random.standard_normal((1, 8, 1, 1), np.float32) / 4
        is_faulty = place == 1
        weights *= np.float32(1.05 if is_faulty and fault == "weights" else 1)
        if quantized is not None:
            shape = quantized if place else ()
            high = np.linspace(2.5, 4, int(np.prod(shape)), dtype=np.float32).reshape(shape)
            low = high * np.float32(0 if place else -128 / 127)
            x = ops.fake_quantize(x, low, high, low, high, 256)
            scale = np.abs(weights).max((1, 2, 3), keepdims=True) / 63  # 8 bits saturate without VNNI
            weights = ops.multiply(ops.convert(ops.constant(np.rint(weights / scale).astype(np.int8)), "f32"), scale)
        pads = ([2, 1], [0, 1]) if is_faulty and fault == "padding" else ([1, 1], [1, 1])
        x = ops.convolution(x, weights, [1, 1], *pads, [1, 1], name=f"conv{place}")
        x = ops.relu(ops.add(x, bias), name=f"relu{place}")
    return save(path, [x], [given_input], half)


def test_it_conforms(tmp_path):
    assert_conforms("openvino")
    assert_conforms("openvino:f32", [network(tmp_path / "m.xml", quantized=())])


@pytest.mark.parametrize("form", [{}, {"half": True}, {"quantized": ()}, {"quantized": (1, 8, 1, 1)}], ids=str)
def test_honest_forms_pass_and_faults_are_named(tmp_path, form):
    reference = f"{network(tmp_path / 'float.xml')}@openvino:reference"
    report = tk.check(reference, network(tmp_path / "m.xml", **form), explore=False)
    assert (report.ok, report.faults, report.candidate.operators_judged) == (True, (), report.candidate.operators)
    for fault in ("weights", "padding"):
        report = tk.check(reference, network(tmp_path / f"{fault}.xml", fault=fault, **form), explore=False)
        assert (report.verdict, [each.node for each in report.faults]) == ("differ", ["conv1"])


def test_fake_quantize_is_quantisation(tmp_path):
    report = tk.check(network(tmp_path / "float.xml"), network(tmp_path / "m.xml", quantized=()), explore=False)
    assert [layer.step for layer in report.layers][:2] == pytest.approx([2.5 / 255] * 2)
    assert any("Calibration was not tested" in note for note in report.notes)
    assert any("int8" in note for note in report.notes)


@pytest.mark.skipif(not HAS_BFLOAT16, reason="needs a processor with bfloat16")
def test_the_precision_that_ran_is_reported_and_judged(examples):
    narrow, wide = (tk.check(f"{examples}/model.onnx@openvino:{word}", explore=False) for word in ("bf16", "f32"))
    assert (narrow.verdict, wide.verdict) == ("agree", "agree")
    assert narrow.outputs[0].snr_db < 70 < 100 < wide.outputs[0].snr_db
    assert ["in bfloat16" in " ".join(report.notes) for report in (narrow, wide)] == [True, False]
    report = tk.check(examples / "model.onnx", f"{examples}/model_faulty.tflite@openvino:precision=bf16", explore=False)
    assert [fault.candidate for fault in report.faults] == ["conv2d_2"]


@pytest.mark.skipif(not HAS_BFLOAT16, reason="needs a processor with bfloat16")
def test_bfloat16_excuses_no_error_in_integers(tmp_path):
    def model(name, offset):
        x, count = ops.parameter([4, 8], np.float32, name="x"), ops.parameter([4], np.int32, name="count")
        product = ops.matmul(x, np.random.default_rng(0).standard_normal((8, 8), np.float32), False, False)
        return save(tmp_path / name, [product, ops.add(count, np.int32(offset), name="sum")], [x, count])

    report = tk.check(model("a.xml", 5000), f"{model('b.xml', 5001)}@openvino:bf16", explore=False)
    assert (report.verdict, [fault.node for fault in report.faults]) == ("differ", ["sum"])


@pytest.mark.skipif(not HAS_BFLOAT16, reason="needs a processor with bfloat16")
def test_bfloat16_hides_no_leak_through_a_relu(tmp_path):
    def model(name, activation):
        x = ops.parameter([4, 16], np.float32)
        weights = np.random.default_rng(0).standard_normal((16, 16), np.float32)
        return save(tmp_path / name, [activation(ops.matmul(x, weights, False, False))], [x])

    leaky = model("b.xml", lambda x: ops.prelu(x, np.float32([0.002])))
    report = tk.check(model("a.xml", ops.relu), f"{leaky}@openvino:bf16", explore=False)
    assert (report.verdict, [fault.op for fault in report.faults]) == ("differ", ["PRelu"])


def test_clipping_inside_a_group_is_no_fault(tmp_path):
    def model(name, between):
        x = ops.parameter([4, 16], np.float32)
        weights = np.random.default_rng(0).standard_normal((16, 16), np.float32)
        return save(tmp_path / name, [ops.matmul(between(x), weights, False, False)], [x])

    ends = np.float32(-128 / 127 * 4), np.float32(4)
    doubled = model("a.xml", lambda x: ops.multiply(x, np.float32(2)))
    clipped = model("b.xml", lambda x: ops.fake_quantize(ops.add(x, x), *ends, *ends, 256))
    assert tk.check(doubled, clipped, explore=False).faults == ()


def test_a_fault_is_written_with_its_weights(tmp_path):
    sides = network(tmp_path / "a.xml"), network(tmp_path / "b.xml", fault="padding")
    for _ in range(2):  # the second replaces the first
        tk.check(*sides, repro=tmp_path / "repro", explore=False)
    assert not tk.check(tmp_path / "repro/fault_1/expected.npz", tmp_path / "repro/fault_1/operator.xml").ok


def test_state_lasts_only_if_asked(tmp_path):
    from openvino.op.util import Variable, VariableInfo

    info = VariableInfo()
    info.data_shape, info.data_type, info.variable_id = ov.PartialShape([4]), ov.Type.f32, "sum"
    x, variable = ops.parameter([4], np.float32), Variable(info)
    total = ops.add(x, ops.read_value(ops.constant(np.zeros(4, np.float32)), variable))
    path = save(tmp_path / "m.xml", [total], [x], sinks=[ops.assign(total, variable)])
    for keep_state, expected in ((False, [1, 1]), (True, [1, 2])):
        with tk.open(path, keep_state=keep_state) as model:
            assert [model.run(np.ones(4, np.float32))[0][0] for _ in range(2)] == expected
    assert tk.check(path).ok


def test_an_input_that_is_passed_straight_on_is_fed(tmp_path):
    nodes = [helper.make_node("Dropout", ["a"], ["y"]), helper.make_node("Neg", ["b"], ["z"])]
    ends = ({name: ("float32", [4]) for name in names} for names in ("ab", "yz"))
    with tk.open(onnx_model(tmp_path / "m.onnx", nodes, *ends), "openvino") as model:
        outputs = model.run([np.full(4, value, np.float32) for value in (1, 2)])
    assert [outputs["y"][0], outputs["z"][0]] == [1, -2]


@settings(max_examples=12)
@given(st.sampled_from([(), (6, 1, 1), (6, 4, 1), (1, 4, 1)]), st.sampled_from(["int8", "uint8"]), st.booleans())
def test_weights_are_what_openvino_computes_with(tmp_path_factory, scales, element, has_zero):
    random = np.random.default_rng(0)
    weights = ops.convert(ops.constant(random.integers(0, 100, (6, 4, 8)).astype(element)), "f32")
    if has_zero:
        weights = ops.subtract(weights, ops.convert(ops.constant(random.integers(1, 9, scales).astype(element)), "f32"))
    weights = ops.multiply(weights, random.uniform(0.1, 1, scales).astype(np.float32))
    x = ops.parameter([6, 4, 8], np.float32)
    path = save(tmp_path_factory.mktemp("ir") / "m.xml", [ops.multiply(x, weights)], [x])
    (expected,) = ov.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(np.ones((6, 4, 8), "f4")).values()
    graph = read_graph(path)
    (found,) = graph.constants_of(graph.operators[-1])
    assert found.is_rounded
    np.testing.assert_allclose(found.values, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.with_suffix(".bin").unlink(), r"'m\.bin', which is missing"),
        (lambda path: path.with_suffix(".bin").write_bytes(b"short"), r"of the \.bin file, which has 5"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "truncated or damaged"),
        (lambda path: path.write_text(path.read_text().replace('from-layer="0"', 'from-layer="4"')), "damaged"),
        (lambda path: path.write_text("<annotation/>"), "not an OpenVINO model"),
    ],
)
def test_a_damaged_model_is_refused(tmp_path, damage, words):
    damage(path := network(tmp_path / "m.xml"))
    with pytest.raises(tk.Error, match=words):
        read_graph(path)


@pytest.mark.parametrize(("option", "words"), [("bf61", "Did you mean 'bf16'"), ("f32,bf16", "one precision")])
def test_a_wrong_option_is_refused(examples, option, words):
    with pytest.raises(tk.Error, match=words):
        tk.open(examples / "model.onnx", f"openvino:{option}")


def test_the_worker_has_telemetry_off(examples, monkeypatch):
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT")
    with tk.open(examples / "model.onnx", "openvino") as model:
        assert psutil.Process(model.worker()._process.pid).environ()["OPENVINO_TELEMETRY_OPTOUT"] == "1"


def test_repair_drops_a_quantiser_that_clips_between_floats(tmp_path):
    """The reshape behind it has no error of its own, but rounds as well."""

    def model(name, between, stored):
        x = ops.parameter([1, 4, 16], np.float32)
        first, last = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)
        hidden = ops.relu(ops.matmul(x, first.astype(stored).astype(np.float32), False, False))
        moved = ops.reshape(between(ops.max_pool(hidden, [1], [1], [0], [0], [1]).output(0)), [4, 16], False)
        return f"{save(tmp_path / name, [ops.matmul(moved, last, False, False)], [x])}@openvino:f32"

    def clipping(x):
        return ops.fake_quantize(x, *[np.float32([end]) for end in (0, 2.55)] * 2, 256)

    data = np.random.default_rng(1).standard_normal((16, 1, 4, 16), np.float32)
    sides = model("a.xml", lambda x: x, np.float32), model("b.xml", clipping, np.float16)
    plan = tk.repair(*sides, inputs=data, min_snr=40)
    assert plan.ok and not plan.harms[0].is_kept
