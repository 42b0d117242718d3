"""onnx's own operator test cases pass through `tk.open` wherever ONNX Runtime itself gets them right."""

import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases

import tensorkind as tk
from tensorkind.models.formats import read_graph
from tensorkind.runtimes.model import Program

NEWEST_IR = 14


def plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def matches(actual, expected, case):
    if isinstance(expected, list) or expected is None:
        return (not actual and not expected) or (
            len(actual) == len(expected) and all(map(matches, actual, expected, [case] * len(actual), strict=True))
        )
    expected = np.asarray(expected)
    if not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
        return False
    if expected.dtype.kind in "OU":
        return actual.tolist() == expected.tolist()
    wide = [side.astype(np.float64) for side in (actual, expected)]
    return actual.dtype == expected.dtype and np.allclose(*wide, case.rtol, case.atol, equal_nan=True)


def passes(run, case):
    inputs, expected = ([plain(value) for value in side] for side in case.data_sets[0])
    try:
        results = run([np.asarray(value) if isinstance(value, np.generic) else value for value in inputs])
    except Exception:
        return False
    return len(results) == len(expected) and all(map(matches, results, expected, [case] * len(expected), strict=True))


def directly(content):
    def run(inputs):
        session = onnxruntime.InferenceSession(content)
        return session.run(None, {spec.name: value for spec, value in zip(session.get_inputs(), inputs, strict=True)})

    return run


def through_open(content):
    def run(inputs):
        with tk.open(content, threads=1) as model:
            return list(model.run(inputs).values())

    return run


def in_the_same_worker(model, content):
    """As `through_open`, without starting a process for each case."""

    def run(inputs):
        model.graph = read_graph(content)
        model.program.unload()
        model.program = Program(model, model.graph.source)
        return list(model.run(inputs).values())

    return run


def passing(runner):
    """The number of cases, and the names of those that pass."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        cases = collect_testcases(None)
        for case in cases:
            case.model.ir_version = min(case.model.ir_version, NEWEST_IR)
        return len(cases), {case.name for case in cases if passes(runner(case.model.SerializeToString()), case)}


def check_cases(ours):
    # In a process of its own, like every runtime: these are models that it has never met.
    listing = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=True)
    native, (count, passed) = set(listing.stdout.split()), passing(ours)
    print(f"{count} cases: {len(native)} pass in ONNX Runtime, {len(passed)} through tensorkind")
    assert len(native) > 1000
    assert sorted(native - passed) == []
    assert any("BFLOAT16" in name for name in passed - native)


def test_node_cases_in_one_worker(examples):
    with tk.open(examples / "model.onnx", threads=1) as model:
        check_cases(lambda content: in_the_same_worker(model, content))


@pytest.mark.slow
def test_node_cases_each_opened_afresh():
    check_cases(through_open)


if __name__ == "__main__":
    print(*passing(directly)[1])
