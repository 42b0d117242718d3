"""Times tensorkind.compare against numpy.allclose: python benchmarks/compare.py"""

from functools import partial

import numpy as np
from timing import best_seconds, describe_machine, format_seconds, markdown_table

import tensorkind as tk

GOALS = {("float32", 16): 3, ("float32", 24): 8}


def pair(kind: str, power: int) -> tuple[np.ndarray, np.ndarray]:
    """Two tensors that differ by rounding noise, as two runtimes' outputs do."""
    generator = np.random.default_rng(0)
    expected = generator.standard_normal(1 << power)
    actual = expected * (1 + 2e-7 * generator.standard_normal(expected.size))
    if kind == "int8":
        return tk.cast(actual * 30, kind), tk.cast(expected * 30, kind)
    if kind == "float32, one side transposed":
        shape = (1 << power // 2, -1)
        return np.asfortranarray(actual.reshape(shape), np.float32), expected.reshape(shape).astype(np.float32)
    return actual.astype(kind), expected.astype(kind)


def table() -> str:
    cases = [("float32", power) for power in (4, 10, 16, 20, 24)]
    cases += [(kind, 22) for kind in ("float16", "float64", "int8", "float32, one side transposed")]
    rows = []
    for kind, power in cases:
        sides = pair(kind, power)
        best = best_seconds({"ours": partial(tk.compare, *sides), "numpy": partial(np.allclose, *sides)}, budget=0.4)
        ratio, goal = best["numpy"] / best["ours"], GOALS.get((kind, power))
        verdict = "" if goal is None else f"{goal}x" + " (missed)" * (ratio < goal)
        rows.append([kind, f"2^{power}", *map(format_seconds, best.values()), f"{ratio:.1f}x", verdict])
    return markdown_table(["Type", "Elements", "`tk.compare`", "`np.allclose`", "Ratio", "Goal"], rows)


if __name__ == "__main__":
    print(describe_machine(), table(), sep="\n\n")
