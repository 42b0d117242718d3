"""MaxPool3D and AveragePool3D, against ONNX Runtime and against exact arithmetic."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnxruntime
import pytest
from builders import TfliteBuilder, onnx_model
from flatbuffers import flexbuffers
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import tensorkind as tk
from tensorkind.errors import ModelError
from tensorkind.runtimes.litert.pool3d import KERNELS


def pool_options(window, strides, padding, /, **changes):
    options = {"data_format": "NDHWC", "padding": padding, "ksize": [1, *window, 1], "strides": [1, *strides, 1]}
    return bytes(flexbuffers.Dumps(options | changes))


def pool_model(path, kind, dtype, options, scales=(None, None)):
    builder = TfliteBuilder()
    x, y = (builder.tensor(name, dtype, (-1, -1, -1, -1, 2), scale) for name, scale in zip("xy", scales, strict=True))
    builder.operator(kind, [x], [y], custom_options=list(options))
    return builder.save(path, [x], [y])


def on_onnxruntime(folder, kind, x, window, strides, padding):
    auto_pad = {"SAME": "SAME_UPPER", "VALID": "VALID"}[padding]
    node = helper.make_node(kind[:-2], ["x"], ["y"], kernel_shape=window, strides=strides, auto_pad=auto_pad)
    path = onnx_model(folder / "pool.onnx", [node], {"x": ("float32", None)}, {"y": ("float32", None)})
    return onnxruntime.InferenceSession(path).run(None, {"x": x.transpose(0, 4, 1, 2, 3)})[0].transpose(0, 2, 3, 4, 1)


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("window", "strides"), [((2, 2, 2), (2, 2, 2)), ((3, 2, 4), (1, 2, 3))])
def test_float_results_equal_onnxruntimes(tmp_path, kind, padding, window, strides):
    x = np.random.default_rng(0).normal(-1, 1, (2, 5, 6, 7, 2)).astype(np.float32)
    with tk.open(pool_model(tmp_path / "m.tflite", kind, "float32", pool_options(window, strides, padding))) as model:
        actual = model.run(x)[0]
    expected = on_onnxruntime(tmp_path, kind, x, window, strides, padding)
    np.testing.assert_allclose(actual, expected, atol=0 if kind == "MaxPool3D" else 1e-6, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_integer_averages_round_ties_away_and_do_not_overflow(tmp_path, dtype):
    low, high = tk.dtype(dtype).min, tk.dtype(dtype).max
    x = np.array([[1, -1], [2, -2], [high, low], [high, low], [5, -5]], dtype).reshape(1, 5, 1, 1, 2)
    options = pool_options((2, 1, 1), (2, 1, 1), "SAME")
    with tk.open(pool_model(tmp_path / "m.tflite", "AveragePool3D", dtype, options, (0.5, 0.5))) as model:
        assert model.run(x)[0].reshape(3, 2).tolist() == [[2, -2], [high, low], [5, -5]]


triples = st.tuples(*[st.integers(1, 4)] * 3)


@given(st.sampled_from(list(KERNELS)), st.sampled_from(["int8", "int16"]), triples, triples, triples, st.booleans())
def test_integer_results_are_exact(kind, dtype, sizes, window, strides, same):
    x = tk.random(dtype, (1, *sizes, 1), seed=sum(sizes))
    spec = (tk.TensorSpec(tk.dtype(dtype)),)
    actual = KERNELS[kind](
        tk.CustomNode(kind, pool_options(window, strides, "SAME" if same else "VALID"), spec, spec), x
    )

    def spans(size, length, stride):
        starts = range(0, size if same else size - length + 1, stride)
        before = max(starts[-1] + length - size, 0) // 2 if same else 0
        return [slice(max(start - before, 0), start - before + length) for start in starts]

    def pooled(values):
        mean = Fraction(sum(values), len(values))
        return max(values) if kind == "MaxPool3D" else math.copysign(math.floor(abs(mean) + Fraction(1, 2)), mean)

    axes = list(map(spans, sizes, window, strides, strict=True))
    assert (actual.dtype, actual.shape) == (x.dtype, (1, *map(len, axes), 1))
    assert actual.ravel().tolist() == [pooled(x[0][box].ravel().tolist()) for box in itertools.product(*axes)]


@pytest.mark.parametrize(
    ("dtype", "changes", "scales", "words"),
    [
        ("float32", {"data_format": "NCDHW"}, (None, None), "as NCDHW; expected NDHWC"),
        ("float32", {"padding": "EXPLICIT"}, (None, None), "padding is 'EXPLICIT'"),
        ("float32", {"strides": [1, 0, 1, 1, 1]}, (None, None), "its strides is"),
        ("float32", {"ksize": [1, 1, 1, 1, 2]}, (None, None), "its ksize is"),
        ("float32", None, (None, None), "not a FlexBuffer map"),
        ("int32", {}, (None, None), "of int32"),
        ("int8", {}, (0.5, 0.25), "expected the same for both"),
    ],
)
def test_what_the_operator_does_not_define_is_refused(tmp_path, dtype, changes, scales, words):
    options = b"\xff\xff" if changes is None else pool_options((1, 1, 1), (1, 1, 1), "SAME", **changes)
    path = pool_model(tmp_path / "m.tflite", "MaxPool3D", dtype, options, scales)
    with tk.open(path) as model, pytest.raises(ModelError, match=f"'MaxPool3D' failed: .*{words}"):
        model.run(np.zeros((1, 2, 2, 2, 2), dtype))
