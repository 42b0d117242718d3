import csv
import io
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from typer.testing import CliRunner

import tensorkind as tk
from tensorkind.cli.main import app
from tensorkind.errors import FileError

TABLE = [[1.5, -2.0, 3.0], [4.0, 5.25, 600.0]]


def load(text, **options):
    Path("a.csv").write_bytes(text.encode())
    return tk.load("a.csv", **options)[""]


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,3\n4,5.25,6e2",
        "1.5;-2;3\n4;5.25;600\n",
        "1,5;-2;3\r\n4;5,25;600\r\n",
        "1.5\t-2\t3\n4\t5.25\t600\n",
        "1,5\t-2\t3\n4\t5,25\t600\n",
        "  1.5   -2 3\n\t4 5.25  600 \n",
        "\ufeff1.5,-2,3\r\n4,5.25,600\r\n",
        "1.5,-2,3\r4,5.25,600\r",
        "a,b,c\n1.5,-2,3\n4,5.25,600\n",
        "Layer 3 outputs\n\nch 0,ch 1,ch 2\n1.5,-2,3\n\n4,5.25,600\n\n",
        'sep=;\n"1.5";"-2";"3"\n"4";"5.25";"600"\n',
        "# a comment\n1.5f, \N{MINUS SIGN}2, 0x3,\n4, 5.25, 600,\n",
        ",0,1,2\n0,1.5,-2,3\n1,4,5.25,600\n",
        ",a,b,c\n0,1.5,-2,3\n1,4,5.25,600\n",
        "INDEX,a,b,c\n1,1.5,-2,3\n2,4,5.25,600\n",
        ",a,b,c\n,1.5,-2,3\n,4,5.25,600\n",
        "a,b,c,index\n1.5,-2,3,0.0\n4,5.25,600,1.0\n",
        '# tensorkind: {"version": 1}\n1,5;-2;3\n4;5,25;600\n',
        "Saved 2024-01-05 at 12:30,,\n,,\n1.5,-2,3\n4,5.25,600\n",
        "1.5|-2|3\n4|5.25|600\n",
    ],
)
def test_text_as_people_save_it(text):
    assert load(text).tolist() == TABLE
    assert load(text, dtype="float16", shape=(-1, 2)).ravel().tolist() == np.ravel(TABLE).tolist()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1,2,3\n4,,6\n", {"dtype": "int8"}, "line 2 has NaN or an empty cell"),
        ("1,2,3\n#NAME?,5,6\n", {}, "line 2 has '#NAME"),
        ("#WERT!\n1.5\n", {}, "line 1 has '#WERT"),
        ("ovf\n1.5\n", {}, "line 1 has 'ovf'"),
        ("Output: 1.5\n4\n", {}, "line 1 has 'Output: 1.5'"),
        ("Output: 1.5 V\n4\n", {}, "line 1 has 'Output: 1.5 V'"),
        ("out [1.5,\n4\n", {}, "line 1 has 'out"),
        ("ff fe\n10 20\n", {}, "line 1 has 'ff fe'"),
        ("1f\n20\n", {}, "line 1 has '1f'"),
        ("y=1.5\n4\n", {}, "line 1 has 'y=1.5'"),
        ("logits: 1.5, -2,\n3, 4,\n", {}, "line 1 has 'logits: 1.5'"),
        ("a,b,c\n1,2,3\n4,5\n", {}, "line 3 does not have 3 values"),
        ("1\N{NO-BREAK SPACE}234.5\n2\N{NO-BREAK SPACE}345.5\n", {}, "line 1 has"),
        ("0,1,2\n3,4,5\n", {"shape": (1, 3)}, "column numbers"),
        ("0,1,2\n3,4,5\n", {"shape": (-1, 3)}, "column numbers"),
        ("0x00, 0x3c\n", {"dtype": "float16"}, "not the bit patterns of float16"),
        ("0x100\n", {"dtype": "int8"}, "int8 cannot hold"),
        ("1,2,3\n", {"columns": "2-4"}, "ends after column 3"),
        ("1,x,3\n4,5,6\n", {}, "line 1 has 'x'"),
        ("x,2,3\n4,5,6\n", {}, "line 1 has 'x'"),
        ("N/A\n4\n5\n", {}, "line 1 has 'N/A'"),
        ("1\n#N/A\n5\n", {}, "line 2 has '#N/A'"),
        ("1,2,3\n4,5\n6,7,8\n", {}, "line 2 does not have 3 values"),
        ("1,234;5,678\n", {}, "decimals or thousands"),
        ("1.234;5,5\n", {}, "decimals or thousands"),
        ("1,2.5\n", {"dtype": "int8"}, "2.5, which int8 cannot hold"),
        ("1,128\n", {"dtype": "int8"}, "128, which int8 cannot hold"),
        ("1, 1e39\n", {"dtype": "float32"}, "float32 cannot hold"),
        ("1, 500\n", {"dtype": "float8_e4m3fn"}, "out of range"),
        ("1,2,3\n", {"shape": (2, 2)}, "3 numbers, but the shape \\[2,2\\] needs 4"),
        ("\n\n", {}, "no numbers"),
    ],
)
def test_doubtful_text_is_refused(text, options, message):
    with pytest.raises(FileError, match=f"a.csv.*{message}"):
        load(text, **options)


NAN = float("nan")


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a,b\n,1.5\n,2.5\n", [[NAN, 1.5], [NAN, 2.5]]),
        ("a,b\n1.5,\n2.5,\n", [[1.5, NAN], [2.5, NAN]]),
        ("a,b\n1.5,2.0\n,\n3.0,\n,\n", [[1.5, 2], [NAN, NAN], [3, NAN], [NAN, NAN]]),
        ("1.5,\n2.5,3.0\n", [[1.5, NAN], [2.5, 3]]),
        ('a\n1.5\n""\n7.0\n', [1.5, NAN, 7]),
        (",a,b\n7,1.5,2.0\n2,,\n", [[1.5, 2], [NAN, NAN]]),
        (",,a\n0,0,1.5\n0,1,2.0\n", [1.5, 2]),
        (",0\n0,1.5\n1,\n", [1.5, NAN]),
        ('"","V1","V2"\n"cat",1,2\n"dog",3,4\n', [[1, 2], [3, 4]]),
        ("-nan(ind)\n1.#QNAN0\n-1.#INF00\n1.5\n", [NAN, NAN, -np.inf, 1.5]),
        ("0\n1.5\n0\n", [0, 1.5, 0]),
        ("1, 2, 3,\n4, 5, 6\n", [[1, 2, 3], [4, 5, 6]]),
        ("1, 2, 3,\n4, 5,\n", [1, 2, 3, 4, 5]),
        ('"1,234.5","2,000"\n', [1234.5, 2000]),
        ("1.234,5;2.000\n", [1234.5, 2000]),
    ],
)
def test_no_cell_is_lost(text, values):
    np.testing.assert_array_equal(load(text), np.array(values, float), strict=False)


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ("0,1\n1.5,2.5\n", {"--skip-rows 0": [[0, 1], [1.5, 2.5]], "--skip-rows 1": [1.5, 2.5]}),
        ("0\n1.5\n4.0\n", {"--skip-rows 0": [0, 1.5, 4], "--skip-rows 1": [1.5, 4]}),
        ("Layer 3\n1.5\n4\n", {"--skip-rows 1": [1.5, 4]}),
        ("1,5\n4,25\n", {"--separator ,": [[1, 5], [4, 25]], "--decimal ,": [1.5, 4.25]}),
        ("1,234;5,678\n", {"--decimal .": [1234, 5678], "--decimal ,": [1.234, 5.678]}),
        ("1.200\t4\n", {"--decimal .": [1.2, 4], "--decimal ,": [1200, 4]}),
        ("1.5,\n2.5,\n", {"--columns 1-": [[1.5, NAN], [2.5, NAN]], "--columns 1-1": [1.5, 2.5]}),
        ("0,1.5\n1,2.5\n", {"--columns 1-2": [[0, 1.5], [1, 2.5]], "--columns 2-2": [1.5, 2.5]}),
        ("index,p\n7,0.5\n3,0.25\n", {"--columns 1-2": [[7, 0.5], [3, 0.25]], "--columns 2-2": [0.5, 0.25]}),
        ("a,b\n1,2\n,\n", {"--empty-rows nan": [[1, 2], [NAN, NAN]], "--empty-rows skip": [1, 2]}),
        ("a,b\n1.5,2.5\n,\n,\n", {"--empty-rows skip": [1.5, 2.5]}),
    ],
)
def test_ambiguous_text_names_the_options_that_settle_it(text, readings):
    with pytest.raises(FileError) as refusal:
        load(text)
    for flag, values in readings.items():
        assert flag in str(refusal.value)
        name, value = flag[2:].replace("-", "_", flag[2:].split()[0].count("-")).split()
        np.testing.assert_array_equal(load(text, **{name: int(value) if name == "skip_rows" else value}), values)
        np.save("a.npy", values)
        commands = (["convert", "a.csv", "b.npy"], ["diff", "a.npy", "a.csv"], ["inspect", "a.csv"])
        assert [CliRunner().invoke(app, [*command, *flag.split()]).exit_code for command in commands] == [0, 0, 0]


@given(
    table=arrays(float, array_shapes(min_dims=2, max_dims=2), elements=st.sampled_from([NAN, 0, 1, 2, -0.5, 1e-7])),
    separator=st.sampled_from(",;\t"),
    header=st.sampled_from(["", "numbers", "names"]),
    index=st.booleans(),
)
@settings(max_examples=500)
def test_a_table_as_pandas_writes_it_is_read_or_refused(table, separator, header, index):
    rows = [[row] * index + ["" if np.isnan(v) else v for v in values] for row, values in enumerate(table.tolist())]
    names = [""] * index + [f"c{n}" if header == "names" else n for n in range(table.shape[1])]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([names] * bool(header) + rows)
    try:
        found = load(text.getvalue())
    except FileError as refusal:
        assert "give --" in str(refusal) or np.isnan(table).all()
    else:
        # Nothing marks the index of a single row, or of rows without values, if there is no header.
        assume(header or not index or (len(table) > 1 and not np.isnan(table).all()))
        np.testing.assert_array_equal(found, table if min(table.shape) > 1 else table.ravel(), strict=False)
        assert found.size == table.size


def test_a_known_size_settles_doubt_without_dropping_a_line(cli):
    assert load("0,1,2\n3,4,5\n", shape=(2, 3)).tolist() == [[0, 1, 2], [3, 4, 5]]
    model = '<ir_version: 10, opset_import: ["": 21]> m (float[4] x) => (float[4] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(model), "m.onnx")
    Path("x.csv").write_text("0\n1\n2\n3\n")
    assert cli("run", "m.onnx", "-i", "x.csv", "-o", "y.npy").returncode == 0
    assert np.load("y.npy").tolist() == [0, -1, -2, -3]


def test_hexadecimal_dumps_are_bit_patterns():
    assert load("0x80, 0x7F, 0xff,\n0xffffff85,\n", dtype="int8").tolist() == [-128, 127, -1, -123]
    assert load("0x3c00 0xc000 0x0", dtype="float16").tolist() == [1, -2, 0]
    assert load("0x80, 0xff").tolist() == [128, 255]
    np.save("a.npy", np.int8([-128, -1]))
    assert tk.diff("a.npy", "a.csv").verdict == "identical"


def test_long_lines_with_labels_or_a_last_separator():
    table = np.random.default_rng(0).integers(-9999, 9999, (2, 300_000))
    lines = [",".join(map(str, row)) for row in table.tolist()]
    assert np.array_equal(load("".join(f"{line},\n" for line in lines)), table)
    assert np.array_equal(load("".join(f"row,{line}\n" for line in lines), columns="2-"), table)


def test_integers_stay_exact():
    assert load(f"{2**53 + 1},-1").tolist() == [2**53 + 1, -1]
    assert load(f"{2**64 - 1}, 1").tolist() == [2**64 - 1, 1]
    assert load("1.000e+00 2.0", dtype="int4").tolist() == [1, 2]


@pytest.mark.parametrize("shape", [(1, 400_000), (2, 300_000), (200_000, 2)])
@pytest.mark.parametrize("separator", [",", " ", "\t"])
def test_text_of_several_blocks(shape, separator):
    table = np.random.default_rng(0).integers(-9999, 9999, shape)
    text = "\n".join(separator.join(map(str, row)) for row in table.tolist())
    assert np.array_equal(load(text), table.squeeze())


def test_nothing_that_we_write_is_a_formula():
    strings = np.array(["=cmd()", "+1", "@a", "-2", "\tx"], object)
    tk.save("a.csv", {'a,=cmd(),";-1': strings}, metadata={",@k": ";+v"})
    for separator in ",;\t":
        with Path("a.csv").open(newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.strip(' "').startswith(tuple("=+-@"))]
