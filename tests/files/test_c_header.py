import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensorkind as tk
from tensorkind.dtypes import ECOSYSTEMS, SCALARS
from tensorkind.dtypes.core import TYPES, VECTORS

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs gcc and g++")
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
DUMP = """
#include <stdio.h>
#include "t.h"
#include "t.h"
void dump(const void *data, size_t size) {
    if ((uintptr_t)data % 64) printf("misaligned");
    for (size_t i = 0; i < size; i++) printf("%02x", ((const unsigned char *)data)[i]);
    printf("\\n");
}
"""


def run(compiler, statements, head=""):
    Path("main.c").write_text(head + DUMP + "int main(void) {\n" + "\n".join(statements) + "\nreturn 0; }\n")
    built = subprocess.run([*compiler, "main.c", "-o", "main"], capture_output=True, text=True, check=False)
    assert built.returncode == 0, built.stderr[:3000]
    return subprocess.run(["./main"], capture_output=True, text=True, check=True).stdout.splitlines()


def with_plain_nans(array):
    dtype = tk.dtype(array.dtype)
    if dtype.float_format and dtype.float_format.bits >= 32:
        parts = array.view(f"f{dtype.float_format.bits // 8}")
        parts[np.isnan(parts)] = np.nan
    return array


@pytest.mark.parametrize("compiler", [["gcc", "-std=c99"], ["g++", "-std=c++11", "-x", "c++"]])
def test_a_program_holds_the_same_bytes(any_values, compiler):
    tensors = {name: with_plain_nans(any_values(name, (9, 31))) for name in TYPES if name != "string"}
    tensors["edges"] = np.array([np.nan, np.inf, -np.inf, -0.0, 1e-45, 3, 1e9, 1e10, 123456792], np.float32)
    tensors["lowest"] = np.array(-(2**63))
    tk.save("t.h", {**tensors, "empty": np.zeros((0, 2), tk.dtype("float32x2").numpy)})
    printed = run(compiler + STRICT, [f"dump(t_{name}, sizeof t_{name});" for name in tensors])
    assert printed == [tk.pack(array).tobytes().hex() for array in tensors.values()]


def test_names_strings_and_scales():
    evil = '*/ #error "\\\n??/ é'
    quantized = tk.quantize(np.eye(2), "int8", scale=[0.5, 0.25], axis=1)
    tensors = {evil: np.array([evil], object), "a.b": np.int8(1), "A/b": np.int8(2), "q": quantized}
    tk.save("t.h", tensors, metadata={evil: evil})
    statements = [
        "puts(T_ERROR_NAME); puts(t_error[0]); int shape[] = T_Q_SHAPE;",
        'printf("%d %d %d %g %d\\n", t_a_b[0], shape[1], T_Q_AXIS, t_q[3] * t_q_scale[1], T_Q_COUNT);',
    ]
    assert run(["gcc", "-std=c11", *STRICT], statements) == [*evil.splitlines() * 2, "1 2 1 1 4"]


@pytest.mark.skipif(not Path("/usr/include/hip/hip_vector_types.h").exists(), reason="needs HIP's headers")
def test_against_the_real_hip_headers(any_values):
    hip, arrays = ECOSYSTEMS["hip"].entries, ECOSYSTEMS["hip-array"].entries
    vectors = [name for name in VECTORS if name in hip and not hip[name].spelling.startswith("__")]
    assert len(vectors) == 40
    tensors = {name: with_plain_nans(any_values(name, (5,))) for name in dict.fromkeys([*vectors, *arrays])}
    tk.save("t.h", tensors)
    statements = [f"dump(t_{name}, sizeof t_{name});" for name in tensors]
    for name in vectors:
        dtype, spelling = tk.dtype(name), hip[name].spelling
        statements += [
            f"static_assert(std::is_same<decltype(t_{name}), const {spelling}[5]>::value);",
            f"static_assert(sizeof({spelling}) == {dtype.nbytes()} && alignof({spelling}) == {dtype.alignment});",
        ]
    for name, entry in arrays.items():
        statements += [f"static_assert(T_{name.upper()}_HIP_ARRAY_FORMAT == {entry.spelling});"]
        statements += [f"static_assert(T_{name.upper()}_HIP_CHANNELS == {tk.dtype(name).lanes});"]
    assert {name for name in arrays if name in SCALARS} >= {"float16", "uint8"}
    head = "#include <type_traits>\n#include <hip/hip_runtime_api.h>\n"
    printed = run(["g++", "-std=c++17", "-D__HIP_PLATFORM_AMD__", "-x", "c++"], statements, head)
    assert printed == [array.tobytes().hex() for array in tensors.values()]
