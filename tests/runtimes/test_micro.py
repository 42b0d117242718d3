"""TFLite Micro, and the forms in which models and tensors come from a board."""

import importlib.util
import re

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from builders import TfliteBuilder
from hypothesis import given
from hypothesis import strategies as st

import tensorkind as tk
from tensorkind.models.tflite.c_array import read_c_array
from tensorkind.plugins.conformance import assert_conforms

needs_micro = pytest.mark.skipif(not importlib.util.find_spec("tflite_micro"), reason="needs the micro extra")
INPUTS = np.random.default_rng(1).integers(-128, 128, (3, 1, 24), np.int8)


def dense(path, *, relu=True, activations="int8"):
    """Three layers with a free batch."""
    random, builder = np.random.default_rng(0), TfliteBuilder()
    scale = 0.05 if activations == "int8" else None
    tensors = [builder.tensor("serving/x:0", activations, [-1, 24], scale)]
    for place in range(3):
        weights = builder.constant(f"w{place}", random.integers(-127, 128, (24, 24), np.int8), scale=0.003)
        tensors.append(builder.tensor(f"net/dense_{place};Relu", activations, [-1, 24], scale))
        options = schema.FullyConnectedOptionsT(fusedActivationFunction=int(relu and place == 1))
        builder.operator("FULLY_CONNECTED", [tensors[-2], weights, -1], [tensors[-1]], options)
    return builder.save(path, tensors[:1], tensors[-1:])


@needs_micro
def test_it_conforms():
    assert_conforms("micro")


@needs_micro
def test_it_runs_the_stored_shapes_and_names_a_fault(tmp_path):
    honest, faulty = dense(tmp_path / "a.tflite"), dense(tmp_path / "b.tflite", relu=False)
    report = tk.check(f"{honest}@micro")
    assert (report.ok, report.inputs[0].shape) == (True, (1, 24))
    assert [fault.candidate for fault in tk.check(honest, f"{faulty}@micro").faults] == ["net/dense_1;Relu"]


@needs_micro
def test_a_refusal_has_its_own_words(tmp_path):
    with pytest.raises(tk.Error, match=r"Input type: FLOAT32 with filter type: INT8 not supported\. Node FULLY_CONN"):
        tk.open(dense(tmp_path / "m.tflite", activations="float32"), "micro")


@needs_micro
def test_the_arena_is_that_of_the_board(tmp_path):
    path = dense(tmp_path / "m.tflite")
    (note,) = (note for note in tk.check(f"{path}@micro").notes if "arena" in note)
    used = int(re.search(r"[\d,]+", note)[0].replace(",", ""))
    assert tk.check(f"{path}@micro:arena={2 * used}").ok
    with pytest.raises(tk.Error, match=r"Failed to (allocate|resize)"):
        tk.open(path, f"micro:arena={used - 200}")


def as_xxd(content, name="model_tflite"):
    rows = (", ".join(f"0x{byte:02x}" for byte in content[start : start + 12]) for start in range(0, len(content), 12))
    listed = ",\n  ".join(rows)
    return f"unsigned char {name}[] = {{\n  {listed}\n}};\nunsigned int {name}_len = {len(content)};\n"


def test_a_c_array_is_a_model_for_every_command(tmp_path, cli):
    model, source = dense(tmp_path / "m.tflite"), tmp_path / "m.h"
    source.write_text(text := as_xxd(model.read_bytes()))
    assert tk.check(model, source).verdict == "identical"
    assert "3 FULLY_CONNECTED" in cli("inspect", source).stdout
    assert cli("run", source, "-o", source).returncode == 2
    assert source.read_text() == text


@given(
    st.binary(max_size=40),
    st.sampled_from(["0x{:02x}", "0X{:X}u", "{}", "0{:o}", "/* }} 1, */ {} // {{ 2,\n"]),
    st.sampled_from(["{}", '#include "m.h"\r\nalignas(16) const uint8_t m[] = {{{},}};int shape[] = {{1, 2}};']),
)
def test_c_arrays_in_any_style(tmp_path_factory, tail, cell, frame):
    content, path = b"\x1c\0\0\0TFL3" + tail, tmp_path_factory.getbasetemp() / "styled.cc"
    path.write_text(frame.format(" ,".join(map(cell.format, content))), encoding="utf-8-sig")
    assert read_c_array(path, "m") == content


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: text.replace("0x33, ", "0x33, 0x100, ", 1), "item 8 of its array is '0x100'"),
        (lambda text: text.replace("0x33, 0x00,", "0x33,", 1), "its length is given as"),
        (lambda text: text + text, "2 TFLite models"),
        (lambda text: "extern const unsigned char model[];", "name the file that defines it"),
    ],
)
def test_a_bad_c_array_is_refused(tmp_path, change, words):
    (tmp_path / "m.cc").write_text(change(as_xxd(dense(tmp_path / "m.tflite").read_bytes())))
    with pytest.raises(tk.Error, match=words):
        tk.open(tmp_path / "m.cc")


def dump(model, folder, name, runs):
    """Every tensor, as a board would write it: each run's bytes after the last one's."""
    board = Interpreter(
        str(model), experimental_op_resolver_type=OpResolverType.BUILTIN_REF, experimental_preserve_all_tensors=True
    )
    board.allocate_tensors()
    folder.mkdir()
    for values in INPUTS[:runs]:
        board.set_tensor(0, values)
        board.invoke()
        for tensor in filter(lambda each: each["name"], board.get_tensor_details()):
            file = folder / name.format(index=tensor["index"], name=re.sub(r"[/:;]", "-", tensor["name"]))
            with file.open("ab") as stream:
                board.get_tensor(tensor["index"]).tofile(stream, "" if file.suffix == ".bin" else "\n")
                stream.write(b"" if file.suffix == ".bin" else b"\n")
    return folder


@pytest.mark.parametrize(
    ("name", "runs"), [("{index}.bin", 1), ("tensor_{index:03}.txt", 1), ("{name}.bin", 3), ("{index}_{name}.bin", 3)]
)
def test_a_folder_of_dumps_is_a_side(tmp_path, name, runs):
    honest, faulty = dense(tmp_path / "a.tflite"), dense(tmp_path / "b.tflite", relu=False)
    report = tk.check(honest, dump(honest, tmp_path / "honest", name, runs))
    assert (report.ok, len(report.layers)) == (True, 3)
    report = tk.check(honest, dump(faulty, tmp_path / "faulty", name, runs))
    assert [(fault.op, fault.reference) for fault in report.faults] == [("FULLY_CONNECTED", "net/dense_1;Relu")]


def test_numbers_that_count_the_outputs_are_no_indices(tmp_path):
    builder = TfliteBuilder()
    x, y, z = (builder.tensor(name, "float32", [8]) for name in "xyz")
    builder.operator("NEG", [x], [y])
    builder.operator("ABS", [x], [z])
    values = np.linspace(-1, 2, 8, dtype=np.float32)
    (tmp_path / "dump").mkdir()
    for place, output in enumerate((-values, abs(values))):
        output.tofile(tmp_path / f"dump/{place}.bin")
    report = tk.check(builder.save(tmp_path / "m.tflite", [x], [y, z]), tmp_path / "dump", inputs=values)
    assert (report.verdict, len(report.outputs)) == ("identical", 2)


def test_a_dump_of_another_model_is_refused(tmp_path):
    model = dense(tmp_path / "m.tflite")
    folder = dump(model, tmp_path / "dump", "{index}.bin", 1)
    (folder / "2.bin").write_bytes(bytes(23))
    with pytest.raises(tk.Error, match=r"2\.bin holds 23 values, but tensor 'net/dense_0;Relu' is int8"):
        tk.check(model, folder)
    (folder / "2.bin").rename(folder / "99.bin")
    with pytest.raises(tk.Error, match="has no tensor 99"):
        tk.check(model, folder)
