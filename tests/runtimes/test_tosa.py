"""Arm's reference model, on TOSA files and on TFLite models."""

import os
import re

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from builders import TfliteBuilder

import tensorkind as tk
from tensorkind.errors import ModelError


def one_operator(new_tosa, path, op, dtype, shape, table=None):
    builder = new_tosa()
    x, y = builder.tensor("x", dtype, shape), builder.tensor("y", dtype, shape)
    builder.operator(op, [x] if op in ("IDENTITY", "ABS") else [x, x], [y], table)
    return builder.save(path, [x], [y])


def extremes(name, shape):
    element, values = tk.dtype(name), tk.random(name, shape, seed=1)
    values.flat[:2] = element.min, element.max
    return values


@pytest.mark.parametrize(
    "name",
    ["bool", "int4", "int8", "int16", "int32", "int48", "int64", "float32", "float16", "bfloat16", "e4m3fn", "e5m2"],
)
def test_every_type_crosses_unchanged(new_tosa, tmp_path, name):
    path = one_operator(new_tosa, tmp_path / "m.tosa", "IDENTITY", tk.dtype(name).spelling("tosa"), (3, 5))
    x = extremes(name, (3, 5))
    with tk.open(path) as model:
        y = model.run(x)["y"]
    assert (tk.dtype(y.dtype), y.shape, y.tobytes()) == (tk.dtype(name), x.shape, x.tobytes())


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3fn", "MXINT8"])
def test_block_scaled_types_mean_the_same_on_both_sides(new_tosa, tmp_path, name):
    element, step = ("int8", 1 / 64) if name == "MXINT8" else (name, 1)
    spelling = name if name == "MXINT8" else tk.dtype(name).spelling("tosa")
    builder = new_tosa()
    data, scale = builder.tensor("data", spelling, (2, 64)), builder.tensor("scale", "FP8UE8M0", (2, 2))
    real = builder.tensor("real", "FP32", (2, 64))
    again = [builder.tensor("data2", spelling, (2, 64)), builder.tensor("scale2", "FP8UE8M0", (2, 2))]
    builder.operator("CAST_FROM_BLOCK_SCALED", [data, scale], [real], block_size="BLOCK_SIZE_32")
    builder.operator("CAST_TO_BLOCK_SCALED", [real], again, block_size="BLOCK_SIZE_32")
    values = tk.random(element, (2, 64), seed=2)
    values[values == -128] = 0
    values[:, ::32] = tk.dtype(element).max
    scales = tk.cast(np.float32([[1, 2], [0.25, 64]]), "float8_e8m0fnu")

    def decoded(values, scales):
        return values.astype(np.float32) * step * scales.astype(np.float32).repeat(32, axis=1)

    with tk.open(builder.save(tmp_path / "m.tosa", [data, scale], [real, *again])) as model:
        outputs = model.run([values, scales])
    np.testing.assert_array_equal(outputs["real"], decoded(values, scales))
    np.testing.assert_array_equal(decoded(outputs["data2"], outputs["scale2"]), outputs["real"])


def test_int4_weights_and_an_int48_accumulator(new_tosa, tmp_path):
    builder = new_tosa()
    x, zero = builder.tensor("x", "INT16", (1, 1, 8)), builder.constant("zero", "INT16", np.int16([0]))
    weights = builder.constant("w", "INT16", np.full((1, 8, 1), -32768, np.int16))
    builder.operator("MATMUL", [x, weights, zero, zero], [builder.tensor("sum", "INT48", (1, 1, 1))], "MatMul")
    builder.operator("CONST", [], [builder.tensor("nibbles", "INT4", (3,), b"\xe1\x03")])
    builder.operator("IDENTITY", ["nibbles"], [builder.tensor("copy", "INT4", (3,))])
    with tk.open(builder.save(tmp_path / "m.tosa", [x], ["sum", "copy"])) as model:
        outputs = model.run(np.full((1, 1, 8), 32767, np.int16))
        assert outputs["sum"].item() == -8 * 32767 * 32768
        assert outputs["copy"].tolist() == model.graph.constant("nibbles").tolist() == [1, -2, 3]


def test_unsigned_tensors_are_shown_and_carried_as_unsigned(new_tosa, tmp_path):
    builder = new_tosa()
    operands = [
        builder.tensor("x", "INT8", (3,)),
        builder.constant("multiplier", "INT32", np.int32([2**30])),
        builder.constant("shift", "INT8", np.int8([30])),
        builder.constant("middle", "INT8", np.uint8([128])),
        builder.constant("zero", "INT8", np.int8([0])),
    ]
    result = builder.tensor("y", "INT8", (3,))
    builder.operator("RESCALE", operands, [result], scale32=True, rounding_mode="SINGLE_ROUND", input_unsigned=True)
    with tk.open(builder.save(tmp_path / "m.tosa", ["x"], [result])) as model:
        assert model.inputs[0].dtype == tk.dtype("uint8")
        assert model.run(np.uint8([0, 128, 255]))[0].tolist() == [-128, 0, 127]


def test_names_stay_text_and_outputs_may_repeat(new_tosa, tmp_path):
    builder = new_tosa()
    x, y = builder.tensor('a,b "$(c)"', "FP32", ()), builder.tensor("../../é", "FP32", ())
    builder.operator("ABS", [x], [y])
    with tk.open(builder.save(tmp_path / "m.tosa", [x], [y, x, y])) as model:
        assert dict(model.run(np.float32(-2))) == {y: 2, x: -2}


@pytest.mark.parametrize(("keep_state", "expected"), [(False, [3, 3, 3]), (True, [3, 5, 7])])
def test_variables_restart_unless_state_is_kept(new_tosa, tmp_path, keep_state, expected):
    builder = new_tosa()
    total = builder.tensor("total", "FP32", (1,), np.float32([1]).tobytes(), variable=True, variable_name="total")
    x, before, after = (builder.tensor(name, "FP32", (1,)) for name in ("x", "before", "after"))
    builder.operator("IDENTITY", [total], [before], "VariableRead")
    builder.operator("ADD", [before, x], [after])
    builder.operator("IDENTITY", [after], [total], "VariableWrite")
    with tk.open(builder.save(tmp_path / "m.tosa", [x], [after]), keep_state=keep_state) as model:
        assert [model.run(np.float32([2]))[0].item() for _ in expected] == expected
        with model.variant(model.graph.rewrite([before, after])) as variant:
            assert variant.run({x: np.float32([2])}) == {before: 1, after: 3}


def test_a_branch_counts_as_one_operator(new_tosa, tmp_path):
    def body(name, op):
        inner = new_tosa()
        inner.operator(op, [inner.tensor("a", "FP32", (2,))], [inner.tensor("b", "FP32", (2,))])
        return inner.block | {"name": name, "inputs": ["a"], "outputs": ["b"]}

    builder = new_tosa()
    test, (x, y, z) = builder.tensor("test", "BOOL", ()), (builder.tensor(name, "FP32", (2,)) for name in "xyz")
    builder.operator("FLOOR", [x], [y])
    builder.operator("COND_IF", [test, y], [z], then_graph="yes", else_graph="no")
    path = builder.save(tmp_path / "m.tosa", [test, x], [z], bodies=[body("yes", "ABS"), body("no", "IDENTITY")])
    with tk.open(path) as model, model.variant(model.graph.rewrite([y, z], {y: model.graph.specs[y]})) as cut:
        assert model.run([np.array(False), np.float32([-1.5, 2])])[0].tolist() == [-2, 2]
        results = cut.run({test: np.array(True), x: np.float32([-1.5, 2]), y: np.float32([-7, 8])})
    assert (results[y].tolist(), results[z].tolist()) == ([-2, 2], [7, 8])


def test_an_unpredictable_result_is_an_error_and_the_model_lives_on(new_tosa, tmp_path):
    with tk.open(one_operator(new_tosa, tmp_path / "m.tosa", "ADD", "INT32", (1,))) as model:
        with pytest.raises(ModelError, match=r"m\.tosa: .*overflow.*UNPREDICTABLE"):
            model.run(np.int32([2**31 - 1]))
        assert model.run(np.int32([4]))[0].tolist() == [8]


def test_a_failure_that_exits_with_zero_is_still_reported(new_tosa, tmp_path):
    builder = new_tosa()
    x, y, _ = (builder.tensor(name, "FP32", (1,)) for name in ("x", "y", "stray"))
    builder.operator("ABS", [x], [y])
    with tk.open(builder.save(tmp_path / "m.tosa", [x], [y])) as model, pytest.raises(ModelError, match="stray has no"):
        model.run(np.float32([1]))


def test_a_fatal_error_starts_no_debugger(new_tosa, tmp_path, monkeypatch):
    (tmp_path / "gdb").write_text(f"#!/bin/sh\ntouch {tmp_path}/debugged\n")
    (tmp_path / "gdb").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    builder = new_tosa()
    x, y = builder.tensor("x", "FP32", (2,)), builder.tensor("y", "FP32", (2,))
    builder.operator("CUSTOM", [x], [y], operator_name="Mystery", domain_name="test", implementation_attrs=[])
    for path, value in (
        (builder.save(tmp_path / "custom.tosa", [x], [y]), np.float32([0, 1])),
        (one_operator(new_tosa, tmp_path / "divide.tosa", "INTDIV", "INT32", (2,), "IntDiv"), np.int32([0, 1])),
    ):
        with tk.open(path) as model, pytest.raises(ModelError, match="reference model cannot run") as caught:
            model.run(value)
        assert not re.search("gdb|debugger", str(caught.value).removeprefix(str(path)))
    assert not (tmp_path / "debugged").exists()


def test_free_sizes_in_a_tosa_file_are_refused(new_tosa, tmp_path):
    with pytest.raises(ModelError, match=r"'x' has the shape \[\?,2\]"):
        tk.open(one_operator(new_tosa, tmp_path / "m.tosa", "ABS", "FP32", (-1, 2)))


def dense_tflite(path, dtype="float32"):
    """Two layers with a free batch size."""
    builder, random = TfliteBuilder(), np.random.default_rng(0)
    middle = {"uint8": 128, "int8": 0, "int16": 0}.get(dtype)
    scale = None if middle is None else 1e-4 if dtype == "int16" else 0.02
    x, hidden, y = (builder.tensor(name, dtype, (-1, 16), scale, middle) for name in ("a,b", "hidden", "y"))
    weights = random.uniform(-0.2, 0.2, (16, 16)).astype(np.float32)
    if scale:
        stored = (np.rint(weights / 0.002) + middle).astype("uint8" if middle else "int8")
        layer = builder.constant("w", stored, scale=0.002, zero_point=middle)
        bias = builder.constant("b", np.zeros(16, np.int64 if dtype == "int16" else np.int32), scale=scale * 0.002)
    else:
        layer, bias = builder.constant("w", weights), builder.constant("b", np.zeros(16, np.float32))
    builder.operator("FULLY_CONNECTED", [x, layer, bias], [hidden], schema.FullyConnectedOptionsT())
    builder.operator("ADD", [hidden, x], [y], schema.AddOptionsT(potScaleInt16=False))
    return builder.save(path, [x], [y, hidden])


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int16"])
def test_tflite_is_converted_for_each_batch_size(tosa, tmp_path, dtype):
    path = dense_tflite(tmp_path / "m.tflite", dtype)
    with tk.open(path, "litert:reference") as reference, tk.open(path, "tosa") as model:
        for batch in (1, 3, 1):
            x = tk.random(dtype, (batch, 16), seed=batch)
            for expected, actual in zip(reference.run(x).values(), model.run(x).values(), strict=True):
                assert (actual.dtype, actual.shape) == (expected.dtype, (batch, 16))
                np.testing.assert_allclose(actual.astype(float), expected, atol=1e-3 if dtype == "float32" else 1)


def test_an_operator_without_a_tosa_form_is_named(tosa, tmp_path):
    builder = TfliteBuilder()
    x, y = builder.tensor("x", "float32", (4,)), builder.tensor("running total", "float32", (4,))
    builder.operator("CUMSUM", [x, builder.constant("axis", np.array(0, np.int32))], [y], schema.CumsumOptionsT())
    with pytest.raises(ModelError, match="no rule for its CUMSUM"):
        tk.open(builder.save(tmp_path / "m.tflite", [x], [y]), "tosa")


def test_signatures_choose_the_subgraph(tosa, corpus):
    a, b = np.full((10, 10), 5, np.float32), np.full((10, 10), 2, np.float32)
    for signature, expected in (("add", 7), ("mul", 10), ("sub", 3)):
        with tk.open(corpus / "models/multi_signature.tflite", "tosa", signature=signature) as model:
            assert (model.run({"a": a, "b": b})["output"] == expected).all()
