"""The TOSA reader and writer, against Arm's schema."""

import re
import struct

import numpy as np
import pytest

import tensorkind as tk
from tensorkind.errors import FileError
from tensorkind.models.formats import read_graph
from tensorkind.models.graph import Role
from tensorkind.models.tosa import operators as tosa_operators
from tensorkind.models.tosa import parser as tosa_file

INT8, INT32, FP32 = 3, 5, 7


def small_model(version=(1, 1, 0), **root):
    """y = clamp(rescale(matmul(x, w))), with the operators listed backwards."""

    def node(op, inputs, outputs, **attribute):
        code = tosa_operators.NAMES.index(op)
        return {"op": code, "attribute_type": code, "attribute": attribute, "inputs": inputs, "outputs": outputs}

    constants = {
        "w": (INT8, np.arange(6, dtype=np.int8).reshape(1, 3, 2)),
        "zero": (INT8, np.int8([0])),
        "zero32": (INT32, np.int32([0])),
        "multiplier": (INT32, np.int32([2**30])),
        "shift": (INT8, np.int8([31])),
    }
    tensors = [
        {"name": n, "type": t, "shape": v.shape, "data": v.ravel().view("u1")} for n, (t, v) in constants.items()
    ]
    tensors += [{"name": "x", "type": INT8, "shape": (1, 2, 3)}, {"name": "sum", "type": INT32, "shape": (1, 2, 2)}]
    tensors += [{"name": name, "type": INT8, "shape": (1, 2, 2)} for name in ("scaled", "y")]
    operators = [
        node("CLAMP", ["scaled"], ["y"], min_val=np.uint8([0]), max_val=np.uint8([127]), nan_mode=1),
        node("RESCALE", ["sum", "multiplier", "shift", "zero32", "zero"], ["scaled"], scale32=True, rounding_mode=1),
        node("MATMUL", ["x", "w", "zero", "zero"], ["sum"]) | {"location": {"text": 'loc("dense"("m.tflite":0:0))'}},
        *(node("CONST", [], [name]) for name in constants),
    ]
    block = {
        "name": "main",
        "operators": operators,
        "tensors": tensors,
        "inputs": ["x"],
        "outputs": ["y"],
        "shapes": [],
    }
    numbers = dict(zip(("major", "minor", "patch"), version, strict=True))
    return {"version": numbers, "regions": [{"name": "main", "blocks": [block]}]} | root


def main_block(root):
    return root["regions"][0]["blocks"][0]


def test_view_is_in_execution_order_and_hides_accumulators():
    graph = read_graph(tosa_file.encode(small_model()))
    assert [(op.type, op.role) for op in graph.operators] == [
        ("MATMUL", Role.DOT),
        ("RESCALE", Role.CONVERT),
        ("CLAMP", Role.ELEMENTWISE),
    ]
    assert graph.operators[0].name == "dense"
    assert graph.inner_tensors == ("y",)
    assert graph.constant("w").tolist() == [[[0, 1], [2, 3], [4, 5]]]
    assert graph.specs["y"].quantization is None


def test_tables_match_arms_schema(new_tosa):
    schema = re.sub(r"//.*", "", new_tosa().schema)

    def members(header):
        return re.findall(r"[A-Z]\w*", re.search(header + r" \{(.*?)\}", schema, re.DOTALL)[1])

    assert list(tosa_operators.NAMES) == members("enum Op:uint32")
    kinds = {"int32": "i", "bool": "?", "[int32]": "ints", "[ubyte]": "bytes", "string": "text"}
    for name, table in zip(tosa_operators.NAMES[1:], members("union Attribute"), strict=True):
        body = re.search(rf"table {table} \{{(.*?)\}}", schema, re.DOTALL)[1]
        fields = re.findall(r"^\s*(\w+): ?([\w\[\]]+)", body, re.MULTILINE)
        assert tosa_operators.ATTRIBUTES.get(name, "") == " ".join(f"{n}:{kinds.get(k, 'I')}" for n, k in fields), name


@pytest.mark.parametrize("name", ["kws_int8", "resnet8_int8"])
def test_writing_a_published_model_again_changes_nothing(corpus, new_tosa, tmp_path, name):
    original = corpus / "models" / f"{name}.tosa"
    (tmp_path / "again.tosa").write_bytes(tosa_file.encode(tosa_file.decode(original.read_bytes(), name)))
    assert new_tosa().dump(tmp_path / "again.tosa", tmp_path) == new_tosa().dump(original, tmp_path)


@pytest.mark.parametrize(("version", "words"), [((0, 41, 0), "0.41.0"), ((0, 80, 0), "0.80.0"), ((2, 0, 0), "2.0.0")])
def test_other_versions_are_refused_by_number(version, words):
    with pytest.raises(FileError, match=f"is TOSA {words}"):
        read_graph(tosa_file.encode(small_model(version)))


def test_a_draft_from_before_the_release_is_refused():
    root = small_model()
    del main_block(root)["shapes"]
    with pytest.raises(FileError, match=r"TOSA 1\.1\.0 draft from before the 1\.0 release"):
        read_graph(tosa_file.encode(root))
    root["version"]["minor"] = 0
    assert read_graph(tosa_file.encode(root)).facts["format"] == "TOSA 1.0.0 draft"


def test_published_float32_draft_is_not_read_as_float16(corpus):
    with pytest.raises(FileError, match=r"add_f32\.tosa is TOSA 1\.1\.0 draft"):
        tk.open(corpus / "models/add_f32.tosa")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda block: block["tensors"][0].update(data=np.uint8([1])), "constant 'w'.* holds 1 bytes"),
        (lambda block: block["tensors"][0].update(type=99), "type code 99"),
        (lambda block: block["tensors"][5].update(shape=(2**31 - 1,) * 3), "impossible shape"),
        (lambda block: block["tensors"].pop(), "uses 'y', which it does not declare"),
        (lambda block: block["operators"][2].update(inputs=["y"]), "cycle"),
        (lambda block: block["operators"][0].update(op=999), "unknown operator"),
        (lambda block: block.update(name="other"), "no block named 'main'"),
    ],
)
def test_damage_is_named(damage, words):
    root = small_model()
    damage(main_block(root))
    with pytest.raises(FileError, match=words):
        read_graph(tosa_file.encode(root))


def test_unknown_features_are_refused():
    with pytest.raises(FileError, match="needs a newer tensorkind"):
        read_graph(tosa_file.encode(small_model(compatibility={"features": 1 << 9})))


def test_weights_past_the_flatbuffer_are_read_and_carried_into_variants():
    root = small_model()
    weights = main_block(root)["tensors"][0]
    stored = weights.pop("data")
    weights.update(offset=4096, size=stored.size)
    graph = read_graph(tosa_file.encode(root).ljust(4096, b"\0") + stored.tobytes())
    assert read_graph(graph.rewrite(["sum"]).content).constant("w").ravel().tolist() == stored.tolist()


def test_one_name_repeated_endlessly_is_refused():
    root = small_model()
    main_block(root)["operators"][0]["inputs"] = ["n" * 20_000] * 20_000
    with pytest.raises(FileError, match="refers to more data than it holds"):
        read_graph(tosa_file.encode(root))


@pytest.mark.parametrize("rounds", [1500, pytest.param(150_000, marks=pytest.mark.slow)])
def test_mutated_files_are_read_or_refused(rounds):
    original, random, refused = tosa_file.encode(small_model()), np.random.default_rng(rounds), 0
    for _ in range(rounds):
        data = bytearray(original)
        for place in random.integers(0, len(data) - 4, random.integers(1, 4)):
            if random.random() < 0.6:
                data[place] = random.integers(256)
            else:
                struct.pack_into("<i", data, place & ~3, random.choice([0, -1, 4, 2**31 - 1, -(2**31), len(data)]))
        data = data[: random.integers(8, len(data))] if random.random() < 0.1 else data
        data[4:8] = b"TOSA"
        try:
            graph = read_graph(bytes(data))
            values = [graph.constant(name) for name in graph.constants]
            cuts = {name: graph.specs[name] for name in graph.inner_tensors}
            assert graph.rewrite(graph.inner_tensors or graph.source.outputs, cuts).content[4:8] == b"TOSA", values
        except tk.Error:
            refused += 1
    assert rounds / 4 < refused < rounds
