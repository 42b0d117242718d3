"""Working through a graph in windows: the same answers as at one go, from a bounded part of its tensors."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_models import model, normal, rounded, saved

import tensorkind as tk
from tensorkind.checking.sides import protocol
from tensorkind.checking.sketch import Sketch, sampled, sketch_of
from tensorkind.checking.windows import scratch, survey, walk
from tensorkind.runtimes.model import Program


def residual(depth, rows=8, *, wrong=None, step=None):
    """Each block also reads the shape of the first tensor, as attention layers do."""
    body, weights = "t0 = Tanh(x); s0 = Shape(t0)", {}
    for n in range(depth):
        weights[f"w{n}"] = normal(32, 32, seed=n, scale=0.05) * np.float32(1.3 if n == wrong else 1)
        last = rounded(f"v{n}", f"t{n + 1}") if step else f"t{n + 1} = Identity(v{n})"
        body += f"; m{n} = MatMul(t{n}, w{n}); r{n} = Reshape(m{n}, s0); v{n} = Add(t{n}, r{n}); {last}"
    signature = f"(float[{rows},32] x) => (float[{rows},32] y)"
    return model(f"{body}; y = Neg(t{depth})", signature, s=step or 1.0, z=np.int8(0), **weights)


def summary(report):
    return report.verdict, [(layer.reference, layer.candidate, layer.status) for layer in report.layers]


@pytest.mark.parametrize(
    ("options", "verdict"),
    [({}, "identical"), ({"wrong": 2}, "differ"), ({"step": 1 / 50}, "agree"), ({"step": 50.0}, "lossy")],
)
def test_the_verdict_does_not_depend_on_the_window_size(monkeypatch, options, verdict):
    sides = residual(4, 512), residual(4, 512, **options)
    at_one_go = summary(tk.check(*sides))
    assert at_one_go[0] == verdict
    monkeypatch.setattr(survey, "_WHOLE_BYTES", 0)
    for size in (1, 1 << 20):
        monkeypatch.setattr(walk, "WINDOW_BYTES", size)
        assert summary(tk.check(*sides)) == at_one_go


@pytest.mark.parametrize("candidate", ["model.tflite", "model_faulty.tflite"])
def test_nor_does_it_between_formats(monkeypatch, examples, candidate):
    at_one_go = summary(tk.check(examples / "model.onnx", examples / candidate))
    monkeypatch.setattr(walk, "WINDOW_BYTES", 1)
    assert summary(tk.check(examples / "model.onnx", examples / candidate)) == at_one_go


def test_one_wrong_value_that_no_sketch_holds(monkeypatch):
    monkeypatch.setattr(survey, "_WHOLE_BYTES", 0)
    body = "t = Tanh(x); p = Pad(t, pads, fill); q = Abs(p); y = ReduceMax<keepdims=0>(q)"
    sides = [model(body, "(float[500000] x) => (float y)", pads=np.array([0, 1]), fill=fill) for fill in (0.0, 0.5)]
    report = tk.check(*sides)
    assert report.outputs[0].identical and [fault.op for fault in report.faults] == ["Pad"]


def test_depth_costs_no_memory_for_tensors_and_each_window_loads_its_own_weights(monkeypatch):
    monkeypatch.setattr(survey, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(walk, "WINDOW_BYTES", 1 << 22)
    loaded, load = [], Program.load
    monkeypatch.setattr(Program, "load", lambda self: loaded.append(self.source) or load(self))
    peaks = []
    for depth in (3, 3, 24):  # the first loads what stays loaded
        sides = residual(depth, 8192), residual(depth, 8192, wrong=1)
        tracemalloc.start()
        report = tk.check(*sides)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert [fault.candidate for fault in report.faults] == ["m1"]
    assert peaks[2] - peaks[1] < 10 << 20  # the further tensors come to 168 MB a sample
    assert max(len(source.content) for source in loaded if source.is_variant) < 4 * 32 * 32 * 4


def test_large_sides_are_never_loaded_together(monkeypatch):
    sides, data = (residual(2), residual(2, step=1 / 50)), normal(300, 8, 32, scale=1)
    together = tk.check(*sides, inputs=data)
    monkeypatch.setattr(protocol, "_SHARED_WEIGHT_BYTES", 0)
    whole, load = set(), Program.load

    def watched(self):
        whole.update([] if self.source.is_variant else [self])
        assert not any(other.is_loaded for other in whole - {self})
        return load(self)

    monkeypatch.setattr(Program, "load", watched)
    in_turn = tk.check(*sides, inputs=data)
    assert len(whole) == 2 and summary(in_turn) == summary(together)
    assert in_turn.outputs[0].snr_db == pytest.approx(together.outputs[0].snr_db)


@pytest.mark.parametrize("samples", [1, 3])
def test_a_recording_that_went_through_scratch_files(monkeypatch, tmp_path, cli, samples):
    path = saved(tmp_path / "model.onnx", residual(3, 64))
    cli("run", path, "-o", tmp_path / "held.safetensors", "--layers", "--samples", samples)
    monkeypatch.setattr(walk, "WINDOW_BYTES", 1)
    monkeypatch.setattr(scratch, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(scratch, "_FILE_BYTES", 20_000)
    cli("run", path, "-o", tmp_path / "spilled.safetensors", "--layers", "--samples", samples)
    held, spilled = (tk.load(tmp_path / f"{name}.safetensors") for name in ("held", "spilled"))
    assert "m2" in held and held.keys() == spilled.keys()
    for name in held:
        np.testing.assert_allclose(spilled[name], held[name], atol=1e-6)


@given(st.lists(st.sampled_from([1, 3, 24, 31]), min_size=1, max_size=4))
def test_a_sketch_holds_what_its_transpose_would(sizes):
    shape = (*sizes[:-1], sizes[-1] * (13_000 // np.prod(sizes) + 1))
    values = np.arange(np.prod(shape)).reshape(shape)
    sketch = sketch_of(values)
    assert isinstance(sketch, Sketch)
    for axes in itertools.permutations(range(len(shape))):
        found = sampled(sketch, axes)
        if found is None:
            assert len(shape) == 4 and axes[0] != 0
        else:
            np.testing.assert_array_equal(found, sampled(sketch_of(values.transpose(axes).reshape(-1))))


def test_running_out_of_memory_says_what_to_try():
    body = "t = Expand(x, shape); u = Sin(t); y = ReduceSum<keepdims=0>(u)"
    huge = model(body, "(float[1] x) => (float y)", shape=np.array([1 << 46]))
    with pytest.raises(tk.Error, match="To need less memory"):
        tk.check(huge, huge)
