"""Cuts a pretrained transformer down to two layers, and writes it as float, dynamic int8 and static int8 ONNX.

    python benchmarks/builders/transformer_pairs.py OUT [--set SET]

Writes OUT/SET/NETWORK/{float.onnx,dynamic.onnx,qdq.onnx,inputs.npz}.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx_forms import dynamic, export, pretrained, static
from real_inputs import crops, first_sentences, news, split, tokens
from transformers import AutoTokenizer, T5EncoderModel

KEPT, CALIBRATED, TOKENS = 8, 64, 32


def on_text(name, network):
    """Keeps only the embeddings of the tokens in use, so that a mutant is quick to write and to load."""
    texts = first_sentences(news(KEPT + CALIBRATED))
    data = tokens(AutoTokenizer.from_pretrained(name), texts, TOKENS, masked=True)
    used, data["input_ids"] = np.unique(data["input_ids"], return_inverse=True)
    network.set_input_embeddings(torch.nn.Embedding.from_pretrained(network.get_input_embeddings().weight[used]))
    return network, data


def bert():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return on_text(name, pretrained(name, num_hidden_layers=2))


def dinov2():
    network = pretrained("facebook/dinov2-small", num_hidden_layers=2, out_features=["stage2"], out_indices=[2])
    size = 5 * network.config.patch_size
    with torch.no_grad():
        embeddings = network.embeddings
        positions = embeddings.interpolate_pos_encoding(torch.zeros(1, 26, network.config.hidden_size), size, size)
    embeddings.interpolate_pos_encoding = lambda *_: positions  # the size is fixed, so they are a constant
    return network, {"pixel_values": crops(KEPT + CALIBRATED, seed=0, size=size)}


def t5():
    name = "google-t5/t5-small"
    return on_text(name, pretrained(name, T5EncoderModel, num_layers=2))


def narrowing_products(path):
    """The last product of each feed-forward block. Its outliers ruin static int8, and the honest pair must be sound."""
    graph = onnx.load(path).graph
    narrowing = {
        tensor.name for tensor in graph.initializer if len(tensor.dims) == 2 and tensor.dims[0] > tensor.dims[1]
    }
    return [node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in narrowing]


SETS = {"development": bert, "held-out": dinov2, "reserve": t5}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--set", choices=SETS, default="development")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network, data = SETS[arguments.set]()
    kept, calibration = split(data, KEPT)
    folder = arguments.out / arguments.set / SETS[arguments.set].__name__
    original = folder / "float.onnx"
    export(network, kept, original, "last_hidden_state")
    dynamic(original, folder / "dynamic.onnx", op_types_to_quantize=["MatMul"])
    in_float = narrowing_products(original)
    static(original, folder / "qdq.onnx", calibration, op_types_to_quantize=["MatMul"], nodes_to_exclude=in_float)
    np.savez(folder / "inputs.npz", **kept)


if __name__ == "__main__":
    main()
