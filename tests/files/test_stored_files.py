"""What version 0.1 wrote opens whole."""

import runpy
from pathlib import Path

import pytest

import tensorkind as tk

FOLDER = Path(__file__).with_name("stored_by_0.1")
WRITTEN = runpy.run_path(str(FOLDER / "contents.py"))


@pytest.mark.parametrize("name", WRITTEN["FILES"])
def test_every_tensor_and_note_comes_back(name, assert_same):
    file, tensors = tk.load(FOLDER / name), WRITTEN["FILES"][name]
    assert (sorted(file), dict(file.metadata)) == (sorted(tensors), WRITTEN["METADATA"])
    for key, wanted in tensors.items():
        assert file.specs[key].description == WRITTEN["DESCRIPTIONS"].get(key, "")
        if isinstance(wanted, tk.Quantized):
            assert file[key] == wanted
        else:
            assert_same(file[key], wanted, text=True)


def test_raw_bytes(assert_same):
    assert_same(tk.load(FOLDER / "int4.bin", dtype="int4", shape=[3])[""], WRITTEN["NUMBERS"]["int4"])
