import csv
from pathlib import Path

import numpy as np
import pytest

import tensorkind as tk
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
        "Layer 3 outputs\n\nch 0,ch 1,ch 2\n1.5,-2,3\n,,\n\n4,5.25,600\n\n",
        'sep=;\n"1.5";"-2";"3"\n"4";"5.25";"600"\n',
        "# a comment\n1.5f, \N{MINUS SIGN}2, 0x3,\n4, 5.25, 600,\n",
        ",0,1,2\n0,1.5,-2,3\n1,4,5.25,600\n",
        ",a,b,c\n0,1.5,-2,3\n1,4,5.25,600\n",
        "INDEX,a,b,c\n1,1.5,-2,3\n2,4,5.25,600\n",
        ",a,b,c\n,1.5,-2,3\n,4,5.25,600\n",
        "a,b,c,index\n1.5,-2,3,0.0\n4,5.25,600,1.0\n",
        '# tensorkind: {"version": 1}\n1,5;-2;3\n4;5,25;600\n',
        "1.5|-2|3\n4|5.25|600\n",
    ],
)
def test_text_as_people_save_it(text):
    assert load(text).tolist() == TABLE
    assert load(text, dtype="float16", shape=(-1, 2)).ravel().tolist() == np.ravel(TABLE).tolist()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1,2,3\n4,,6\n", {}, "line 2 has an empty cell"),
        ("1,x,3\n4,5,6\n", {}, "line 1 has 'x'"),
        ("x,2,3\n4,5,6\n", {}, "line 1 has 'x'"),
        ("N/A\n4\n5\n", {}, "line 1 has 'N/A'"),
        ("1\n#N/A\n5\n", {}, "line 2 has '#N/A'"),
        ("1,2,3\n4,5\n6,7,8\n", {}, "line 2 does not have 3 values"),
        ("1,234;5,678\n", {}, "decimals or thousands"),
        ("1.234;5,5\n", {}, "decimals or thousands"),
        ("Index,Value\n0,\n1,\n", {}, "an index and no value"),
        ("1,2.5\n", {"dtype": "int8"}, "2.5, which int8 cannot hold"),
        ("1,128\n", {"dtype": "int8"}, "128, which int8 cannot hold"),
        ("1,1e39\n", {"dtype": "float32"}, "float32 cannot hold"),
        ("1,500\n", {"dtype": "float8_e4m3fn"}, "out of range"),
        ("1,2,3\n", {"shape": (2, 2)}, "3 numbers, but the shape \\[2,2\\] needs 4"),
        ("\n\n", {}, "no numbers"),
    ],
)
def test_doubtful_text_is_refused(text, options, message):
    with pytest.raises(FileError, match=f"a.csv.*{message}"):
        load(text, **options)


def test_integers_stay_exact():
    assert load(f"{2**53 + 1},-1").tolist() == [2**53 + 1, -1]
    assert load(f"{2**64 - 1},1").tolist() == [2**64 - 1, 1]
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
