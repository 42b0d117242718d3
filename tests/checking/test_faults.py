"""Small models with one known flaw, or a known harmless difference."""

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from builders import TfliteBuilder, onnx_model
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.helper import make_node

import tensorkind as tk

WIDTH = 24


def weights_of(layers, seed=0):
    random = np.random.default_rng(seed)
    return {
        name: (random.normal(size=shape) * scale).astype(np.float32)
        for layer in range(layers)
        for name, shape, scale in ((f"w{layer}", (WIDTH, WIDTH), 0.3), (f"b{layer}", WIDTH, 0.3))
    }


def perceptron(path, weights, last="Identity"):
    nodes, tensor = [], "x"
    for layer in range(len(weights) // 2):
        nodes.append(make_node("Gemm", [tensor, f"w{layer}", f"b{layer}"], [f"sum{layer}"]))
        nodes.append(make_node("Relu", [f"sum{layer}"], [tensor := f"relu{layer}"]))
    nodes.append(make_node(last, [tensor], ["y"]))
    return onnx_model(path, nodes, {"x": ("float32", ["batch", WIDTH])}, {"y": ("float32", ["batch", WIDTH])}, weights)


def fused_perceptron(path, weights, without_activation=()):
    builder = TfliteBuilder()
    first = tensor = builder.tensor("in", "float32", [-1, WIDTH])
    for layer in range(len(weights) // 2):
        operands = [
            tensor,
            builder.constant(f"k{layer}", weights[f"w{layer}"].T),
            builder.constant(f"c{layer}", weights[f"b{layer}"]),
        ]
        tensor = builder.tensor(f"dense{layer}", "float32", [-1, WIDTH])
        options = schema.FullyConnectedOptionsT(fusedActivationFunction=int(layer not in without_activation))
        builder.operator("FULLY_CONNECTED", operands, [tensor], options)
    return builder.save(path, [first], [tensor])


def kinds(finding):
    return [cause.kind for cause in finding.causes]


def test_the_examples(examples):
    assert tk.check(examples / "model.onnx", examples / "model.tflite").verdict == "agree"
    assert tk.check(examples / "model.onnx", examples / "model.onnx").verdict == "identical"
    report = tk.check(examples / "model.onnx", examples / "model_faulty.tflite")
    assert not report and [(f.op, f.reference, f.candidate) for f in report.faults] == [
        ("CONV_2D", "down.relu", "conv2d_2")
    ]
    assert kinds(report.faults[0]) == ["offset"]


@settings(max_examples=12)
@given(st.sets(st.integers(0, 5), max_size=3), st.sampled_from(["transposed", "scaled", "no bias"]), st.integers(0, 99))
def test_each_fault_is_found_and_no_other(tmp_path_factory, layers, flaw, seed):
    folder, weights = tmp_path_factory.mktemp("pair"), weights_of(6, seed)
    changed = dict(weights)
    for layer in layers:
        name = f"b{layer}" if flaw == "no bias" else f"w{layer}"
        changed[name] = {"transposed": weights[name].T, "scaled": weights[name] * 1.05, "no bias": weights[name] * 0}[
            flaw
        ]
    report = tk.check(perceptron(folder / "a.onnx", weights), fused_perceptron(folder / "b.tflite", changed))
    assert [fault.candidate for fault in report.faults] == [f"dense{layer}" for layer in sorted(layers)]
    assert report.verdict == ("differ" if layers else "agree")


def test_a_dropped_activation_is_blamed_on_the_layer_that_lacks_it(tmp_path):
    weights = weights_of(4)
    report = tk.check(perceptron(tmp_path / "a.onnx", weights), fused_perceptron(tmp_path / "b.tflite", weights, {1}))
    assert [(fault.reference, fault.candidate) for fault in report.faults] == [("relu1", "dense1")]


def test_a_saturated_softmax_hides_nothing(tmp_path):
    weights = weights_of(2)
    weights["b1"][0] = 500
    sides = (
        perceptron(tmp_path / "a.onnx", weights, "Softmax"),
        perceptron(tmp_path / "b.onnx", weights | {"w0": weights["w0"].T}, "Softmax"),
    )
    assert tk.check(*sides, outputs_only=True).verdict == "inconclusive"
    report = tk.check(*sides)
    assert report.verdict == "differ" and [fault.candidate for fault in report.faults] == ["sum0"]


@pytest.mark.parametrize("change", ["equalised", "permuted"])
def test_changes_that_cancel_are_no_fault(tmp_path, change):
    weights, random = weights_of(3), np.random.default_rng(1)
    mix = np.diag(random.uniform(0.7, 1.4, WIDTH)) if change == "equalised" else random.permutation(np.eye(WIDTH))
    moved = {"w1": weights["w1"] @ mix, "b1": weights["b1"] @ mix, "w2": np.linalg.inv(mix) @ weights["w2"]}
    changed = weights | {name: values.astype(np.float32) for name, values in moved.items()}
    assert (
        tk.check(perceptron(tmp_path / "a.onnx", weights), fused_perceptron(tmp_path / "b.tflite", changed)).verdict
        == "agree"
    )


def elementwise(path, nodes, dtype="float32", **weights):
    return onnx_model(path, nodes, {"x": (dtype, [4, 32])}, {"y": (dtype, [4, 32])}, weights)


def test_the_first_nan(tmp_path):
    def model(name, first):
        return elementwise(
            tmp_path / name,
            [make_node(first, ["x"], ["a"]), make_node("Sqrt", ["a"], ["b"]), make_node("Neg", ["b"], ["y"])],
        )

    nodes = [
        make_node("Abs", ["x"], ["a"]),
        make_node("Sub", ["a", "one"], ["s"]),
        make_node("Sqrt", ["s"], ["b"]),
        make_node("Neg", ["b"], ["y"]),
    ]
    report = tk.check(model("a.onnx", "Abs"), elementwise(tmp_path / "b.onnx", nodes, one=np.float32(0.5)))
    assert report.verdict == "differ" and "nan" in kinds(report.faults[0]) + kinds(report.outputs[0])


def test_float16_overflow(tmp_path):
    nodes = [make_node("Mul", ["x", "big"], ["wide"]), make_node("Div", ["wide", "big"], ["y"])]
    sides = (
        elementwise(tmp_path / f"{name}.onnx", nodes, name, big=np.array(5e4, name)) for name in ("float32", "float16")
    )
    report = tk.check(*sides)
    assert [fault.op for fault in report.faults] == ["Mul"] and "float16-overflow" in kinds(report.faults[0])


def test_clipping_at_a_quantised_range(tmp_path):
    def model(name, *tail):
        return elementwise(
            tmp_path / name, [make_node("Exp", ["x"], ["e"]), *tail], scale=np.float32(0.002), zero=np.uint8(0)
        )

    squeezed = (
        make_node("QuantizeLinear", ["e", "scale", "zero"], ["q"]),
        make_node("DequantizeLinear", ["q", "scale", "zero"], ["d"]),
    )
    sides = model("a.onnx", make_node("Neg", ["e"], ["y"])), model("b.onnx", *squeezed, make_node("Neg", ["d"], ["y"]))
    invented = tk.check(*sides)
    assert invented.ok and not invented.faults and kinds(invented.outputs[0]) == ["untested"]
    assert "Calibration was not tested" in str(invented) and "rounding explains" not in str(invented)
    real = tk.check(*sides, inputs=tk.random("float32", (8, 4, 32), seed=0, low=-2, high=2))
    (found,) = real.ranges
    assert real.verdict == "lossy" and not real.faults and found.op == "Exp" and 0.6 < found.clipped_share < 0.75
    assert found.quantized == pytest.approx((0, 0.51)) and found.real[1] == pytest.approx(np.exp(2), rel=0.02)


def test_outputs_that_are_all_nan_compare_nothing(tmp_path, cli):
    nodes = [make_node("Abs", ["x"], ["a"]), make_node("Neg", ["a"], ["n"]), make_node("Sqrt", ["n"], ["y"])]
    result = cli("check", elementwise(tmp_path / "a.onnx", nodes))
    assert result.returncode == 2 and result.stdout.startswith("INCONCLUSIVE") and "NaN on both" in result.stdout


def test_tolerances_override_the_default(tmp_path):
    sides = [
        elementwise(tmp_path / f"{n}.onnx", [make_node("Add", ["x", "c"], ["y"])], c=np.float32(n)) for n in (0, 0.01)
    ]
    assert "offset" in kinds(tk.check(*sides).faults[0])
    assert [tk.check(*sides, atol=atol).verdict for atol in (0.02, 0.005)] == ["close", "differ"]
    assert [tk.check(*sides, min_snr=snr, outputs_only=True).ok for snr in (30, 50)] == [True, False]


def test_int64_outputs_are_exact(tmp_path):
    sides = [
        elementwise(tmp_path / f"{n}.onnx", [make_node("Add", ["x", "c"], ["y"])], "int64", c=np.int64(2**60 + n))
        for n in (0, 1)
    ]
    assert tk.check(*sides).verdict == tk.check(*sides, outputs_only=True).verdict == "differ"


def test_a_few_zeroed_embedding_rows(tmp_path):
    table = np.random.default_rng(0).normal(size=(20000, 8)).astype(np.float32)
    damaged = table.copy()
    damaged[12000:12100] = 0
    nodes = [make_node("Gather", ["table", "ids"], ["rows"]), make_node("Tanh", ["rows"], ["y"])]
    sides = (
        onnx_model(
            tmp_path / f"{n}.onnx",
            nodes,
            {"ids": ("int64", ["batch", "sequence"])},
            {"y": ("float32", None)},
            {"table": rows},
        )
        for n, rows in enumerate((table, damaged))
    )
    assert [fault.op for fault in tk.check(*sides).faults] == ["Gather"]


def test_a_long_graph_is_paired_throughout(tmp_path):
    random = np.random.default_rng(0)
    weights = {f"c{n}": random.normal(size=32).astype(np.float32) for n in range(600)}

    def model(name, constants):
        names = ["x", *(f"{name}{n}" for n in range(1, 1200)), "y"]
        nodes = [
            make_node("Sin", [names[n]], [names[n + 1]])
            if n % 2
            else make_node("Add", [names[n], f"c{n // 2}"], [names[n + 1]])
            for n in range(1200)
        ]
        return elementwise(tmp_path / f"{name}.onnx", nodes, **constants)

    report = tk.check(model("a", weights), model("b", weights | {"c300": weights["c299"]}))
    assert [fault.candidate for fault in report.faults] == ["b601"] and report.candidate.tensors_paired == 1200


def test_the_examples_are_what_their_script_builds(examples, tmp_path):
    import runpy

    runpy.run_path(str(examples / "build.py"))["main"](tmp_path)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert all(tk.check(built, examples / built.name).verdict in ("identical", "agree") for built in tmp_path.iterdir())


def test_a_difference_that_only_fusion_makes(tmp_path):
    """ONNX Runtime merges two quantisations in a row into one, unless it is asked for the tensor between them."""
    nodes, tensor = [make_node("Abs", ["x"], ["d0"])], "d0"
    for number in (1, 2):
        parameters = [f"scale{number}", f"zero{number}"]
        nodes.append(make_node("QuantizeLinear", [tensor, *parameters], [f"q{number}"]))
        nodes.append(make_node("DequantizeLinear", [f"q{number}", *parameters], [tensor := f"d{number}"]))
    parameters = {"scale1": np.float32(0.5), "scale2": np.float32(0.02), "zero1": np.uint8(0), "zero2": np.uint8(0)}
    report = tk.check(elementwise(tmp_path / "m.onnx", [*nodes, make_node("Neg", [tensor], ["y"])], **parameters))
    assert kinds(report.outputs[0])[0] == "fused" and report.candidate.observer_effect > 0.1 and not report.faults
    assert "only in the fused graph" in str(report)


def test_the_labels_of_a_map_count(corpus, tmp_path):
    model = onnx.load(corpus / "models/forest_zipmap.onnx")
    next(node for node in model.graph.node if node.op_type == "ZipMap").attribute[0].ints[-1] += 1
    assert not tk.check(corpus / "models/forest_zipmap.onnx", model.SerializeToString()).ok


def test_an_ulp_in_a_constant_is_rounding(tmp_path):
    weights = weights_of(3)
    nudged = weights | {"b1": np.nextafter(weights["b1"], np.float32(9))}
    assert (
        tk.check(perceptron(tmp_path / "a.onnx", weights), perceptron(tmp_path / "b.onnx", nudged)).verdict == "agree"
    )


def test_ties_rounded_another_way_are_named_but_no_fault(tmp_path):
    builder = TfliteBuilder()
    real, stored = builder.tensor("x", "float32", [1, 64]), builder.tensor("y", "int8", [1, 64], scale=1.0)
    builder.operator("QUANTIZE", [real], [stored])
    halves = np.arange(-32, 32, dtype=np.float32)[np.newaxis] + 0.5
    report = tk.check(builder.save(tmp_path / "m.tflite", [real], [stored]), inputs=halves)
    assert report.verdict == "agree" and kinds(report.layers[0]) == ["ties"] and "ties round to even" in str(report)
