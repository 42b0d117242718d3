"""The switches that let a GPU round float32 products. They can be read and set without one."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")

SCRIPT = """
from contextlib import suppress
import torch
import tensorkind as tk

backends, seen = torch.backends, {{"reference": set(), "candidate": set()}}

def switches():
    found = [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)]
    found.append(backends.mkldnn.matmul.fp32_precision)
    for older in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        with suppress(RuntimeError):
            found.append(older())
    return tuple(found)

def side(name):
    return lambda x: (seen[name].add(switches()), 2 * x)[1]

{setting}
usual = switches()
assert tk.check(side("reference"), side("candidate"), inputs=(torch.randn(3, 4),)).ok
(held,) = seen["reference"] - {{usual}}
assert set(held) <= {{"ieee", "none", "highest", False}} and len(held) >= len(usual), (held, usual)
assert seen["candidate"] == {{usual}} == {{switches()}}, (seen, usual, switches())
"""


@pytest.mark.parametrize(
    "setting",
    [
        "",
        "torch.set_float32_matmul_precision('medium')",
        "backends.cuda.matmul.allow_tf32 = True",
        "backends.cuda.matmul.fp32_precision = 'tf32'",
        "backends.fp32_precision = 'tf32'",
    ],
)
def test_only_the_reference_is_held_to_float32_and_the_switches_are_put_back(setting):
    result = subprocess.run([sys.executable, "-c", SCRIPT.format(setting=setting)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
