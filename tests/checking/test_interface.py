"""Pairing inputs and outputs, and choosing what to feed."""

import numpy as np
import pytest
from builders import onnx_model
from onnx.helper import make_node

import tensorkind as tk

VECTOR = ("float32", [2, 16])


def binary(path, inputs, operands, outputs=("difference", "product")):
    nodes = [make_node("Sub", operands, [outputs[0]]), make_node("Mul", operands, [outputs[1]])]
    return onnx_model(path, nodes, dict.fromkeys(inputs, VECTOR), dict.fromkeys(sorted(outputs), VECTOR))


def test_renamed_and_reordered(tmp_path):
    report = tk.check(binary(tmp_path / "a.onnx", "ab", "ab"), binary(tmp_path / "b.onnx", "qp", "pq", ("z", "y")))
    assert report.verdict == "identical"
    assert [(each.reference, each.candidate) for each in (*report.inputs, *report.outputs)] == [
        ("a", "p"),
        ("b", "q"),
        ("difference", "z"),
        ("product", "y"),
    ]


def test_swaps_under_the_same_names_are_faults_unless_paired_so(tmp_path):
    reference, swapped_inputs = binary(tmp_path / "a.onnx", "ab", "ab"), binary(tmp_path / "b.onnx", "ab", "ba")
    assert [fault.op for fault in tk.check(reference, swapped_inputs).faults] == ["Sub"]
    assert tk.check(reference, swapped_inputs, pairs={"a": "b", "b": "a"}).ok
    assert not tk.check(reference, binary(tmp_path / "c.onnx", "ab", "ab", ("product", "difference"))).ok


def test_layouts_of_equal_shape(tmp_path):
    cube, weights = ("float32", [1, 6, 6, 6]), {"w": tk.random("float32", (6, 6, 3, 3), seed=0, low=-1, high=1)}
    first = onnx_model(
        tmp_path / "a.onnx", [make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)], {"x": cube}, {"y": cube}, weights
    )
    nodes = [
        make_node("Transpose", ["in"], ["t"], perm=[0, 3, 1, 2]),
        make_node("Conv", ["t", "w"], ["c"], pads=[1] * 4),
        make_node("Transpose", ["c"], ["out"], perm=[0, 2, 3, 1]),
    ]
    last = onnx_model(tmp_path / "b.onnx", nodes, {"in": cube}, {"out": cube}, weights)
    assert tk.check(first, last).verdict == "differ"
    report = tk.check(first, last, pairs={"x": "in@nchw-nhwc", "y": "out@nchw-nhwc"})
    assert report.ok and report.inputs[0].mapping == report.outputs[0].mapping == "NCHW → NHWC"


def test_a_missing_output_differs_unless_it_is_skipped(tmp_path):
    reference = binary(tmp_path / "a.onnx", "ab", "ab")
    less = onnx_model(
        tmp_path / "b.onnx",
        [make_node("Sub", "ab", ["difference"])],
        dict.fromkeys("ab", VECTOR),
        {"difference": VECTOR},
    )
    assert not tk.check(reference, less).ok
    assert tk.check(reference, less, pairs={"product": ""}).ok


def test_unrelated_models_are_trouble_not_a_verdict(tmp_path, examples):
    reference = binary(tmp_path / "a.onnx", "ab", "ab")
    with pytest.raises(tk.Error, match=r"no counterpart.*--pair"):
        tk.check(reference, examples / "model.tflite")
    nodes = [make_node("Concat", "ab", ["joined"], axis=0)]
    with pytest.raises(tk.Error, match="Nothing could be compared"):
        tk.check(
            reference,
            onnx_model(tmp_path / "b.onnx", nodes, dict.fromkeys("ab", VECTOR), {"joined": ("float32", [4, 16])}),
        )


def free(path, node, **weights):
    return onnx_model(path, [node], {"x": ("float32", ["batch", "time", 4])}, {"y": ("float32", None)}, weights)


def test_free_dimensions_are_not_one(tmp_path):
    sides = [free(tmp_path / f"{axis}.onnx", make_node("Softmax", "x", "y", axis=axis)) for axis in (0, 1)]
    assert tk.check(*sides, dims={"batch": 1, "time": 1}).ok
    report = tk.check(*sides)
    assert not report.ok and report.inputs[0].shape == (2, 64, 4)
    with pytest.raises(tk.Error, match="Did you mean 'time'"):
        tk.check(*sides, dims={"tiem": 3})


def test_a_candidate_with_a_batch_baked_in_does_not_pass(tmp_path):
    sides = [
        free(tmp_path / f"{n}.onnx", make_node("Reshape", ["x", "to"], "y"), to=np.int64([n, 0, 4])) for n in (0, 1)
    ]
    report = tk.check(*sides)
    assert report.verdict == "differ" and report.faults[0].op == "Reshape"
    assert tk.check(sides[1]).inputs[0].shape[0] == 1


def test_an_input_that_cannot_be_worked_out_names_the_flag(tmp_path):
    path = free(tmp_path / "a.onnx", make_node("Reshape", ["x", "to"], "y"), to=np.int64([37, 4]))
    with pytest.raises(tk.Error, match="--dim NAME=N"):
        tk.check(path)
    assert tk.check(path, dims={"x:1": 37}).ok


def recorded(cli, tmp_path, model, *flags):
    assert cli("run", model, "-o", tmp_path / "run.npz", "--samples", 4, *flags).returncode == 0
    return tk.load(tmp_path / "run.npz")


def test_language_model_inputs(corpus, cli, tmp_path):
    fed = recorded(cli, tmp_path, corpus / "models/lfm2_tiny.onnx")
    assert (fed["input_ids"].min(), fed["input_ids"].max()) == (0, 999)
    assert np.histogram(fed["input_ids"], 20)[0].min() > 0
    mask = fed["attention_mask"]
    assert mask.shape[-1] == fed["input_ids"].shape[-1] + fed["past_key_values.1.key"].shape[-2]
    assert mask[..., 0].all() and not mask.all() and (np.diff(mask) <= 0).all()


def test_image_metadata_and_ranges(corpus, cli, tmp_path):
    pixels = recorded(cli, tmp_path, corpus / "models/mnist.onnx")["Input3"]
    assert pixels.min() >= 0 and 150 < pixels.max() <= 255
    pixels = recorded(cli, tmp_path, corpus / "models/mnist.onnx", "--range", "-3:-2")["Input3"]
    assert -3 <= pixels.min() < pixels.max() <= -2
    assert (
        "metadata" in tk.check(corpus / "models/ssd_postprocess.tflite", outputs_only=True, samples=1).inputs[0].values
    )


def test_seeds(examples):
    def error(seed):
        return (
            tk.check(examples / "model.onnx", examples / "model_faulty.tflite", seed=seed, outputs_only=True)
            .outputs[0]
            .snr_db
        )

    assert error(1) == error(1) != error(2)


def test_a_reshape_in_the_place_of_a_transpose_is_a_fault(tmp_path):
    plain = onnx_model(tmp_path / "a.onnx", [make_node("Neg", "x", "y")], {"x": VECTOR}, {"y": VECTOR})
    for node, ok in ((make_node("Transpose", "n", "y"), True), (make_node("Reshape", ["n", "to"], "y"), False)):
        nodes, weights = [make_node("Neg", "x", "n"), node], {"to": np.int64([16, 2])}
        assert (
            tk.check(
                plain, onnx_model(tmp_path / "b.onnx", nodes, {"x": VECTOR}, {"y": ("float32", [16, 2])}, weights)
            ).ok
            is ok
        )
