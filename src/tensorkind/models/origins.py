"""Which line of a stack is the model's own."""

import os
import re
from functools import lru_cache
from pathlib import Path, PureWindowsPath

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_FRAMEWORKS = "torch|torchao|litert_torch|ai_edge_torch|keras|tensorflow|jax|numpy"
# Installed frameworks, the standard library and generated code. The path may be from another machine.
_PLUMBING = re.compile(rf"-packages/({_FRAMEWORKS})/|/(Lib|lib/python[\d.]+)/\w+\.py$|^<(frozen|eval_with_key)")
_FRAME = re.compile(r'File "([^"\n]*)", line (\d+)')


@lru_cache(maxsize=1024)
def is_users(filename: str) -> bool:
    return not (filename.startswith(_PACKAGE) or _PLUMBING.search(filename.replace("\\", "/")))


def source_line(filename: str, line: object) -> str:
    return f"{PureWindowsPath(filename).name}:{line}"  # reads both kinds of separator


def source_in(stack_trace: str) -> str | None:
    """The innermost line of the model's own code in a printed stack."""
    frames = (frame for frame in reversed(_FRAME.findall(stack_trace)) if is_users(frame[0]))
    return next((source_line(*frame) for frame in frames), None)
