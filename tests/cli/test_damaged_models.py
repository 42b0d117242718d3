"""A damaged model ends in a result, or in exit 2 with one message that names it. Nothing is left behind."""

import os
import random
import resource
from collections import Counter

import numpy as np
import psutil
import pytest

import tensorkind as tk
from tensorkind.models.formats import read_graph
from tensorkind.reports.model import model_report
from tensorkind.reports.text import render

MEMORY_CAP = 8 << 30
NAMES = ["model.onnx", "model.tflite"]


def structure_of(content):
    """The offsets that are not weights, where damage does the most."""
    graph, offsets = read_graph(content), np.ones(len(content), bool)
    for values in (graph.constant(name).tobytes() for name in graph.constants):
        if len(values) > 64 and (start := content.find(values)) >= 0:
            offsets[start : start + len(values)] = False
    return np.flatnonzero(offsets).tolist()


def damaged(content, count, seed):
    generator, offsets = random.Random(seed), structure_of(content)
    for _ in range(count):
        data = bytearray(content)
        for offset in generator.sample(offsets, generator.choice([1, 1, 2, 8])):
            data[offset] = generator.choice([0, 1, 2, 127, 128, 255, generator.getrandbits(8), data[offset] ^ 1])
        yield bytes(data[: generator.randrange(len(data))] if generator.random() < 0.05 else data)


def fuzz_readers(original, path, count):
    outcomes = Counter()
    for content in damaged(original.read_bytes(), count, original.name):
        path.write_bytes(content)
        try:
            graph = read_graph(path)
            render(*model_report(graph))
            graph.rewrite(graph.inner_tensors)
            dict(tk.load(path))
            outcomes["read"] += 1
        except tk.Error as error:
            assert path.name in str(error)
            outcomes["refused"] += 1
    print(original.name, dict(outcomes))
    assert len(outcomes) == 2


def fuzz_commands(original, folder, cli, count):
    path, scratch = folder / f"damaged{original.suffix}", folder / "scratch"
    scratch.mkdir(exist_ok=True)
    commands = [
        ["check", original, path, "--timeout", 20],
        ["check", path, "--timeout", 20],
        ["run", path, "--layers", "-o", folder / "run.npz", "--timeout", 20],
        ["inspect", path],
        ["convert", path, folder / "weights.safetensors"],
        ["diff", original, path],
    ]
    outcomes = Counter()
    for content in damaged(original.read_bytes(), count, f"commands {original.name}"):
        path.write_bytes(content)
        for command in commands:
            result = cli(
                *command,
                env=os.environ | {"TMPDIR": str(scratch)},
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP)),
            )
            outcomes[result.returncode] += 1
            if result.returncode in (0, 1):
                assert result.stdout and not result.stderr, (command, result.stderr)
            else:
                assert result.returncode == 2 and result.stderr.count("\n") == 1, (command, result.stderr)
                assert path.name in result.stderr and "Internal error" not in result.stderr, (command, result.stderr)
            assert not list(scratch.iterdir())
    assert not [
        each for each in psutil.process_iter(["cmdline"]) if str(scratch) in " ".join(each.info["cmdline"] or ())
    ]
    print(original.name, dict(outcomes))


@pytest.mark.parametrize("name", NAMES)
def test_readers(examples, tmp_path, name):
    fuzz_readers(examples / name, tmp_path / name, 400)


@pytest.mark.parametrize("name", NAMES)
def test_commands(examples, tmp_path, cli, name):
    fuzz_commands(examples / name, tmp_path, cli, 3)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", bytes(1 << 20)], ids=len)
def test_files_that_are_not_models(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tk.Error, match=f"{name}: not a"):
        tk.check(tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["keypoint.onnx", "resnet8_qdq.onnx", "hello_int8.tflite", "multi_signature.tflite"])
def test_at_length(corpus, tmp_path, cli, name):
    fuzz_readers(corpus / "models" / name, tmp_path / name, 5000)
    fuzz_commands(corpus / "models" / name, tmp_path, cli, 15)
