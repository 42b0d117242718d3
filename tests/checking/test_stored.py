"""Files that release 0.1.0 wrote, with version 1 of the notes and of the recording's manifest. Never rewrite them."""

from pathlib import Path

import numpy as np
import pytest
from small_models import model, normal, rounded

import tensorkind as tk

STORED = Path(__file__).with_name("stored")
pytestmark = pytest.mark.parametrize("suffix", [".npz", ".safetensors"])


def test_a_recording_still_judges_operators(suffix):
    def recorded(last):
        body = f"t = MatMul(x, w); {rounded('t', 'u')}; y = {last}(u)"
        return model(body, "(float[2,8] x) => (float[2,8] y)", w=normal(8, 8), s=1 / 50, z=np.int8(3))

    path = STORED / f"recording{suffix}"
    report = tk.check(path, recorded("Tanh"))
    assert report.ok and report.samples == 2 and len(report.layers) == 2
    assert [fault.op for fault in tk.check(path, recorded("Sin")).faults] == ["Sin"]


def test_tensors_keep_their_types_and_scales(suffix):
    x, loaded = normal(2, 32), tk.load(STORED / f"tensors{suffix}")
    assert tk.compare(loaded["narrow"], tk.cast(x, "float8_e4m3fn")).identical
    for name, expected in (("block", tk.quantize(x, "mxfp4")), ("int4", tk.quantize(x, "int4", axis=0))):
        assert loaded[name].values.dtype == expected.values.dtype
        np.testing.assert_array_equal(tk.dequantize(loaded[name]), tk.dequantize(expected))
    assert loaded.metadata == {"note": "kept"}
