"""Times GGUF reading beside the gguf package, and plants faults in a real model's GGUF. Needs the `gguf` extra.

    python benchmarks/gguf_diff.py [speed] [faults]

Fetches HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import sys
import tempfile
from collections import Counter
from contextlib import chdir
from functools import cache

import gguf
import numpy as np
from processes import TENSORKIND, measure
from timing import best_seconds, describe_machine, format_seconds, markdown_table

import tensorkind as tk
from tensorkind.files.locate import locate
from tensorkind.files.text.strict_json import parse_json

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
HEADS = {"q_proj": 9, "k_proj": 3}
TYPES = gguf.GGMLQuantizationType
KINDS = (TYPES.Q8_0, TYPES.Q4_0)
NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30)


@cache
def checkpoint():
    return tk.load(MODEL, mmap=True)


def stored_name(name):
    return NAMES.get_name(name, [".weight"])


def converted(name):
    values = checkpoint()[name].astype(np.float32)
    heads = HEADS.get(name.split(".")[-2])
    return values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape) if heads else values


def write(path, tensors, kind, tokenizer=None):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_head_count(HEADS["q_proj"])
    writer.add_head_count_kv(HEADS["k_proj"])
    if tokenizer:
        writer.add_token_list(list(tokenizer["vocab"]))
        writer.add_token_merges(list(map(str, tokenizer["merges"])))
    for name, values in tensors:
        is_matrix = values.ndim > 1
        data = gguf.quantize(values, kind) if is_matrix and values.dtype != np.uint8 else values
        writer.add_tensor(stored_name(name), data, raw_dtype=kind if is_matrix else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def speed():
    tokenizer = parse_json(locate(f"{MODEL}/tokenizer.json").read_text(encoding="utf-8"), "it")["model"]
    rows, commands = [], []

    def race(label, ours, theirs):
        best = best_seconds({"ours": ours, "theirs": theirs}, rounds=2)
        rows.append([label, *map(format_seconds, best.values()), f"{best['theirs'] / best['ours']:.1f}x"])

    def read_by_package(path):
        return [gguf.dequantize(tensor.data, tensor.tensor_type).size for tensor in gguf.GGUFReader(path).tensors]

    for kind in KINDS:
        path = write(f"{kind.name}.gguf", ((name, converted(name)) for name in checkpoint()), kind, tokenizer)
        race(
            f"Read all of {path}",
            lambda p=path: [a.size for a in tk.load(p).values()],
            lambda p=path: read_by_package(p),
        )
        done = measure([*TENSORKIND, "diff", checkpoint().path, path], repeats=3)
        commands.append([f"diff the checkpoint with {path}", done.output.partition(":")[0], str(done)])
    race("Open one, with its tokenizer", lambda: tk.load("Q8_0.gguf"), lambda: gguf.GGUFReader("Q8_0.gguf"))
    for kind in (*KINDS, TYPES.Q4_K, TYPES.Q6_K, TYPES.IQ4_XS, TYPES.IQ2_XS):
        blocks = np.random.default_rng(0).integers(1, 60, gguf.quant_shape_to_byte_shape((4096, 4096), kind), np.uint8)
        file = tk.load(write("one.gguf", [("lm_head.weight", blocks)], kind))
        race(
            f"Dequantise 4096x4096 {kind.name}",
            lambda f=file: f["output.weight"],
            lambda b=blocks, k=kind: gguf.dequantize(b, k),
        )
    return "\n\n".join(
        (
            markdown_table(["In one process", "tensorkind", "gguf", "Speed-up"], rows),
            markdown_table(["Whole process", "Verdict", "Time, private memory"], commands),
        )
    )


def faults():
    """Each of a layer's seven matrices gets a fault. It is named if it is given the right cause, and no other."""
    random, counts = np.random.default_rng(0), Counter()

    def with_row(values, row):
        values[random.integers(1, len(values))] = row
        return values

    def adapted(values):
        change = random.standard_normal((len(values), 8)) @ random.standard_normal((8, values.shape[1]))
        return (values + change * (values.std() / change.std() / 100)).astype(np.float32)

    plants = {
        "Missing permutation": ("q_proj", "missing-permutation", lambda name: checkpoint()[name].astype(np.float32)),
        "Another tensor": ("up_proj", "wrong-tensor", lambda name: converted(name.replace("up_", "gate_"))),
        "Times 1.02": ("v_proj", "factor", lambda name: converted(name) * np.float32(1.02)),
        "Times 0.95": ("gate_proj", "factor", lambda name: converted(name) * np.float32(0.95)),
        "One wrong row": ("down_proj", "rows", lambda name: with_row(converted(name), converted(name)[0])),
        "One row of zeros": ("k_proj", "rows", lambda name: with_row(converted(name), 0)),
        "An adapter of 1%": ("o_proj", "other-weights", lambda name: adapted(converted(name))),
    }
    by_role = {role: (label, cause, plant) for label, (role, cause, plant) in plants.items()}
    for kind in KINDS:
        for layer in range(30):
            names = [name for name in checkpoint() if f".{layer}." in name and "_proj" in name]
            write("a.gguf", [(name, by_role[name.split(".")[-2]][2](name)) for name in names], kind)
            for tensor in tk.diff(checkpoint().path, "a.gguf", include=names).tensors:
                label, cause, _ = by_role[tensor.name.split(".")[-2]]
                counts[label, kind, "found"] += tensor.verdict == "differ"
                counts[label, kind, "named"] += [found.kind for found in tensor.causes] == [cause]
    columns = [(kind, word) for kind in KINDS for word in ("found", "named")]
    rows = [[label, *(str(counts[label, *column]) for column in columns)] for label in plants]
    return markdown_table(["Of 30", *(f"{kind.name} {word}" for kind, word in columns)], rows)


if __name__ == "__main__":
    print(describe_machine())
    for part in sys.argv[1:] or ["speed", "faults"]:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            print(f"\n{ {'speed': speed, 'faults': faults}[part]() }", flush=True)
