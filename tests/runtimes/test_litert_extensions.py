"""External delegates and custom operators."""

import subprocess
import sys
import threading
from textwrap import dedent

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from builders import TfliteBuilder
from flatbuffers import flexbuffers

import tensorkind as tk
from tensorkind.errors import InputError, ModelError
from tensorkind.runtimes.litert.interpreter import Interpreter

X = np.float32([[1, -2, 3, 0.5]])


def chain(path, *kinds, options=None, shape=(-1, 4)):
    """Each operator takes the last result; ADD and MUL also take the model's input."""
    builder = TfliteBuilder()
    x = last = builder.tensor("x", "float32", shape)
    for number, kind in enumerate(kinds):
        result = builder.tensor(f"{kind.lower()}{number}", "float32", shape)
        builtin = {"ADD": schema.AddOptionsT(), "MUL": schema.MulOptionsT()}.get(kind)
        builder.operator(kind, [last, x] if builtin else [last], [result], builtin, options and list(options))
        last = result
    return builder.save(path, [x], [last])


@pytest.fixture
def register():
    names = []

    def add(name, kernel):
        names.append(name)
        tk.custom_operator(name, kernel)

    yield add
    for name in names:
        tk.custom_operator(name, None)


def test_a_delegate_runs_and_says_what_it_took(delegate, tmp_path):
    path = chain(tmp_path / "m.tflite", "ADD", "MUL", "TANH", "ADD")
    with tk.open(f"{path}@litert:delegate={delegate},takes=MUL,ADD,wrong=MUL") as model:
        assert model.program.loaded.notes == (
            "libtest_delegate.so took 3 of 4 operators: 2 ADD, 1 MUL. It left 1 TANH to the builtin kernels.",
        )
        x = np.vstack([X, X]) / 4
        np.testing.assert_allclose(model.run(x)[0], np.tanh(1.25 * 2 * x * x) + x, atol=1e-6)


def test_xnnpacks_share_is_not_counted_as_the_delegates(delegate, tmp_path):
    path = chain(tmp_path / "m.tflite", "ADD", "TANH", shape=(1, 4))
    with pytest.raises(ModelError, match=r"takes no operator of this model \(1 ADD, 1 TANH\).*xnnpack"):
        tk.open(path, f"litert:delegate={delegate},takes=MUL,xnnpack")


def test_a_delegate_that_gives_up_on_larger_inputs_is_an_error(delegate, tmp_path):
    with tk.open(chain(tmp_path / "m.tflite", "ADD"), f"litert:delegate={delegate},largest=8,wrong=ADD") as model:
        assert model.run(X.repeat(2, 0))[0].tolist() == (2.5 * X).tolist() * 2
        for _ in range(2):
            with pytest.raises(ModelError, match=r"takes no operator of this model for inputs of shape \[3,4\]"):
                model.run(X.repeat(3, 0))
        assert model.run(X)[0].tolist() == (2.5 * X).tolist()


def branch(path, kind):
    """Both arms of an IF run the same operator."""
    builder, arm = TfliteBuilder(), TfliteBuilder()
    arm.model = builder.model
    arm.graph.inputs, arm.graph.outputs = ([arm.tensor(name, "float32", (1, 4))] for name in "ab")
    arm.operator(kind, arm.graph.inputs * 2, arm.graph.outputs, schema.AddOptionsT() if kind == "ADD" else None)
    builder.model.subgraphs.append(arm.graph)
    x, y = (builder.tensor(name, "float32", (1, 4)) for name in "xy")
    builder.operator("IF", [builder.constant("yes", np.array([True])), x], [y], schema.IfOptionsT(1, 1))
    return builder.save(path, [x], [y])


def test_a_delegates_share_includes_branches(delegate, tmp_path):
    with tk.open(branch(tmp_path / "m.tflite", "ADD"), f"litert:delegate={delegate},wrong=ADD") as model:
        assert "took 1 of 2 operators: 1 ADD" in model.program.loaded.notes[0]
        assert model.run(X)[0].tolist() == (2.5 * X).tolist()


def test_a_python_kernel_inside_a_branch_is_refused(tmp_path):
    with pytest.raises(ModelError, match="'MaxPool3D' is inside a loop or a branch"):
        tk.open(branch(tmp_path / "m.tflite", "MaxPool3D"))


def test_a_variant_may_hold_nothing_for_the_delegate(delegate, tmp_path):
    path = chain(tmp_path / "m.tflite", "ABS", "ADD")
    with tk.open(path, f"litert:delegate={delegate}") as model, model.variant(model.graph.rewrite(["abs0"])) as variant:
        assert variant.run({"x": X})["abs0"].tolist() == abs(X).tolist()


def test_the_share_is_that_of_the_chosen_signature(delegate, corpus):
    side = f"{corpus}/models/multi_signature.tflite@litert:delegate={delegate}"
    with tk.open(side, signature="mul") as model:
        assert model.program.loaded.notes == ("libtest_delegate.so took 1 of 1 operators: 1 MUL.",)
    with pytest.raises(ModelError, match=r"takes no operator of this model \(1 SUB\)"):
        tk.open(side, signature="sub")


def test_a_library_in_the_current_folder_is_found(delegate, tmp_path, monkeypatch):
    monkeypatch.chdir(delegate.parent)
    with tk.open(chain(tmp_path / "m.tflite", "ADD"), f"litert:delegate={delegate.name}") as model:
        assert model.run(X)[0].tolist() == (2 * X).tolist()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("delegate={folder}/absent.so", "cannot load the delegate .*absent.so"),
        ("delegate={folder}/m.tflite", "cannot load the delegate"),
        ("delegate=libm.so.6", "not an external delegate"),
        ("delegate={library},colour=red", "did not start .*Unknown option colour"),
        ("delegate=", "names no library"),
        ("backends=CpuAcc", "no option 'backends'"),
    ],
)
def test_a_delegate_that_cannot_load_is_an_error(delegate, tmp_path, options, words):
    with pytest.raises(tk.Error, match=words):
        tk.open(chain(tmp_path / "m.tflite", "ADD"), "litert:" + options.format(folder=tmp_path, library=delegate))


def test_a_delegate_has_the_first_claim_on_a_custom_operator(delegate, tmp_path, register):
    register("Twice", lambda node, x: x * 3)
    path = chain(tmp_path / "m.tflite", "ADD", "Twice", "MUL")
    with tk.open(path, f"litert:delegate={delegate},takes=Twice") as model:
        assert model.run(X)[0].tolist() == (4 * X * X).tolist()
    for options in ("", ",largest=8"):
        with tk.open(path, f"litert:delegate={delegate}{options}") as model:
            assert model.run(X.repeat(2, 0))[0].tolist() == (6 * X * X).tolist() * 2
            assert "took 2 of 3 operators" in model.program.loaded.notes[0]


@pytest.mark.parametrize("kernels", ["xnnpack", "builtin", "reference"])
@pytest.mark.parametrize("shape", [(1, 4), (-1, 4)])
def test_an_unknown_custom_operator_is_refused_by_name(tmp_path, kernels, shape):
    path = chain(tmp_path / "m.tflite", "ADD", "My.Warp", shape=shape)
    with pytest.raises(ModelError, match=r"no kernel for the custom operator 'My\.Warp'.*custom_operator"):
        tk.open(path, f"litert:{kernels}")


def test_a_tensorflow_operator_is_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match="FlexErf"):
        tk.open(chain(tmp_path / "m.tflite", "FlexErf")).run(X)


@pytest.mark.parametrize("kernels", ["xnnpack", "reference"])
def test_python_kernels_run_between_litert_ones(tmp_path, register, kernels):
    def scale(node, x):
        x *= node.options["factor"]
        return x

    register("Scale", scale)
    path = chain(
        tmp_path / "m.tflite", "Scale", "ADD", "Scale", "Scale", "MUL", options=flexbuffers.Dumps({"factor": 3})
    )
    with tk.open(path, f"litert:{kernels}") as model:
        for x in (X, np.vstack([X, -X, X]), X):
            assert model.run(x)[0].tolist() == (36 * x * x).tolist()
        cut = model.graph.rewrite(["add1", "scale2"], {"add1": model.graph.specs["add1"]})
        with model.variant(cut) as variant:
            results = variant.run({"x": X, "add1": X + 1})
    assert (results["add1"].tolist(), results["scale2"].tolist()) == ((4 * X).tolist(), (3 * X + 3).tolist())


@pytest.mark.parametrize("kernels", ["xnnpack", "reference"])
def test_constants_several_results_and_undeclared_shapes(tmp_path, register, kernels):
    register("Split", lambda node, x, at: (x[:, : at[0]], x[:, at[0] :]))
    builder = TfliteBuilder()
    x, at = builder.tensor("x", "float32", (1, 4)), builder.constant("at", np.int32([1]))
    head, tail, y = (builder.tensor(name, "float32", ()) for name in ("head", "tail", "y"))
    builder.operator("Split", [x, at], [head, tail])
    builder.operator(
        "FULLY_CONNECTED",
        [tail, builder.constant("w", np.ones((2, 3), np.float32)), -1],
        [y],
        schema.FullyConnectedOptionsT(),
    )
    builder.graph.tensors[y].shapeSignature = [-1, -1]
    with tk.open(builder.save(tmp_path / "m.tflite", [x], [y, head]), f"litert:{kernels}") as model:
        assert [value.tolist() for value in model.run(X).values()] == [[[1.5, 1.5]], [[1]]]


@pytest.mark.parametrize("kernels", ["xnnpack", "reference"])
@pytest.mark.parametrize(("keep_state", "expected"), [(False, [3, 3, 3]), (True, [3, 7, 15])])
def test_variables_are_shared_across_a_python_kernel(tmp_path, register, kernels, keep_state, expected):
    register("Grow", lambda node, x: 2 * x + 1)
    builder, setup = TfliteBuilder(), TfliteBuilder()
    setup.model = builder.model

    def handle_in(graph):
        handle = graph.tensor("handle", "float32", ())
        graph.graph.tensors[handle].type = schema.TensorType.RESOURCE
        graph.operator("VAR_HANDLE", [], [handle], schema.VarHandleOptionsT("", "state"))
        return handle

    setup.operator("ASSIGN_VARIABLE", [handle_in(setup), setup.constant("one", np.float32([1]))], [])
    builder.model.subgraphs.append(setup.graph)
    builder.operator("CALL_ONCE", [], [], schema.CallOnceOptionsT(1))
    handle, (x, before, after) = handle_in(builder), (builder.tensor(name, "float32", (1,)) for name in "xba")
    builder.operator("READ_VARIABLE", [handle], [before])
    builder.operator("Grow", [before], [after])
    builder.operator("ASSIGN_VARIABLE", [handle, after], [])
    with tk.open(
        builder.save(tmp_path / "m.tflite", [x], [after]), f"litert:{kernels}", keep_state=keep_state
    ) as model:
        assert [model.run(np.float32([0]))[0].item() for _ in expected] == expected


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda node, x: 1 / 0, "'Odd' failed: ZeroDivisionError"),
        (lambda node, x: x.astype(float), r"returned float64\[1,4\] for 'odd0'; expected float32\[\?,4\]"),
        (lambda node, x: x.T, r"returned float32\[4,1\]"),
        (lambda node, x: None, "returned NoneType; expected 1"),
        (lambda node, x: (x, x), "expected 1"),
    ],
)
def test_a_faulty_kernel_is_named(tmp_path, register, kernel, words):
    register("Odd", kernel)
    with tk.open(chain(tmp_path / "m.tflite", "Odd")) as model, pytest.raises(ModelError, match=words):
        model.run(X)


def test_a_kernel_that_cannot_reach_the_worker_is_named(tmp_path, register):
    lock = threading.Lock()
    register("Locked", lambda node, x: lock and x)
    with pytest.raises(InputError, match="'Locked' cannot be sent to the worker"):
        tk.open(chain(tmp_path / "m.tflite", "Locked"))


@pytest.mark.parametrize("as_file", [True, False], ids=["script", "interactive"])
def test_kernels_of_an_unguarded_script_or_a_prompt_reach_the_worker(tmp_path, as_file):
    chain(tmp_path / "m.tflite", "Offset", "Neighbour")
    (tmp_path / "neighbour.py").write_text("def negate(node, x):\n    return -x\n")
    code = dedent("""
        import numpy as np, tensorkind as tk, neighbour
        print("started")

        @tk.custom_operator("Offset")
        def offset(node, x):
            return x + np.float32(DEFINED_LATER)

        DEFINED_LATER = 10
        tk.custom_operator("Neighbour", neighbour.negate)
        print(tk.open("m.tflite").run(np.ones((1, 4), np.float32))[0].sum())
    """)
    (tmp_path / "script.py").write_text(code)
    command = [sys.executable, *(["script.py"] if as_file else ["-c", code])]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("started\n-44.0\n", "")


@pytest.mark.parametrize("shape", [[2, 3], [-1, 3]])
def test_xnnpack_must_take_an_operator_only_if_it_is_asked_for(tmp_path, shape):
    def chain(*kinds):
        builder = TfliteBuilder()
        tensors = [builder.tensor(f"t{index}", "float32", shape) for index in range(len(kinds) + 1)]
        for index, kind in enumerate(kinds):
            builder.operator(kind, [tensors[index]], [tensors[index + 1]])
        return builder.save(tmp_path / f"{len(kinds)}.tflite", tensors[:1], tensors[-1:])

    with pytest.raises(ModelError, match=r"XNNPACK takes no operator of this model \(1 SIGN\)"):
        tk.open(chain("SIGN"), "litert:xnnpack")
    assert tk.check(chain("SIGN")).ok
    with tk.open(chain("ABS", "SIGN"), "litert:xnnpack") as model:
        assert model.program.loaded.notes == (
            "XNNPACK took 1 of 2 operators: 1 ABS. It left 1 SIGN to the builtin kernels.",
        )
        with model.variant(model.graph.rewrite(["t2"], {"t1": model.inputs[0]})) as sign_alone:
            assert (sign_alone.run({"t1": np.full((2, 3), -2, np.float32)})["t2"] == -1).all()


@pytest.mark.parametrize("kernels", ["litert", "litert:reference"])
def test_generative_attention(tmp_path, kernels):
    builder, shape = TfliteBuilder(), (1, 4, 1, 8)  # with more heads, the wheel's own kernel is wrong
    operands = [builder.tensor(name, "float32", shape) for name in "qkv"]
    mask, y = builder.constant("mask", np.zeros((1, 1, 4, 4), np.float32)), builder.tensor("y", "float32", shape)
    options = list(flexbuffers.Dumps({"scale": 0.5}))
    builder.operator("odml.scaled_dot_product_attention", [*operands, mask], [y], custom_options=options)
    q, k, v = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    scores = np.exp(0.5 * np.einsum("bqhd,bkhd->bhqk", q, k))
    expected = np.einsum("bhqk,bkhd->bqhd", scores / scores.sum(-1, keepdims=True), v)
    with tk.open(builder.save(tmp_path / "m.tflite", operands, [y]), kernels) as model:
        np.testing.assert_allclose(model.run([q, k, v])[0], expected, atol=1e-5)


@pytest.mark.parametrize("keep_state", [False, True])
def test_a_generative_cache_is_state(tmp_path, keep_state):
    builder, shape = TfliteBuilder(), (1, 1, 1, 2)
    inputs = [builder.tensor("at", "int64", [1]), *(builder.tensor(name, "float32", shape) for name in "kv")]
    caches = [builder.tensor(name, "float32", (1, 4, 1, 2)) for name in ("keys", "values")]
    options = list(flexbuffers.Dumps({"kv_cache_max": 4, "num_layers": 1, "layer_index": 0}))
    builder.operator("odml.update_kv_cache", inputs, caches, custom_options=options)
    builder.operator("NEG", caches[:1], [y := builder.tensor("y", "float32", (1, 4, 1, 2))])
    ones = np.ones(shape, np.float32)
    with tk.open(builder.save(tmp_path / "m.tflite", inputs, [y]), keep_state=keep_state) as model:
        model.run([[0], ones, ones])
        assert model.run([[1], 2 * ones, ones])[0][0, :2, 0, 0].tolist() == [-keep_state, -2]


def test_a_changed_private_interface_is_named(examples):
    interpreter = Interpreter(examples / "model.tflite", "builtin", 1, None, ())
    with pytest.raises(ModelError, match=r"private method Renamed .* ai-edge-litert \d+\.\d+"):
        interpreter._private("Renamed")
