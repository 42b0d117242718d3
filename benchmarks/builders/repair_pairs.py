"""Float networks and real inputs for benchmarks/repair.py.

    python benchmarks/builders/repair_pairs.py OUT RESNET8_ONNX

Writes OUT/NETWORK/{float.onnx,calibration.npz,inputs.npz,test.npz}, from samples that do not overlap.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from onnx_forms import export, pretrained
from quantized_networks import timm_resnet
from real_inputs import IMAGENET_DEVIATION, IMAGENET_MEAN, crops, news, split, tokens
from transformers import AutoTokenizer

PARTS = {"calibration": 32, "inputs": 64, "test": 64}
COUNT = sum(PARTS.values())


def save(data, folder):
    for name, count in PARTS.items():
        part, data = split(data, count)
        np.savez(folder / f"{name}.npz", **part)


if __name__ == "__main__":
    minilm, resnet8, resnet18 = (Path(sys.argv[1], name) for name in ("minilm_2_layers", "resnet8", "resnet18"))
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = tokens(AutoTokenizer.from_pretrained(name), news(COUNT), 48, masked=True)
    export(pretrained(name, num_hidden_layers=2), texts, minilm / "float.onnx", "last_hidden_state")
    save(texts, minilm)

    timm_resnet("timm/resnet18.a1_in1k", [2] * 4, resnet18 / "float.onnx")
    save({"pixel_values": crops(COUNT, seed=1)}, resnet18)

    resnet8.mkdir(exist_ok=True)
    shutil.copyfile(sys.argv[2], resnet8 / "float.onnx")
    pixels = crops(COUNT, seed=1, size=32) * IMAGENET_DEVIATION[:, None, None] + IMAGENET_MEAN[:, None, None]
    save({"input_1": pixels * 255}, resnet8)
