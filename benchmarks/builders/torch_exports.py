"""Exports the networks of torch_networks.py with both of torch's ONNX exporters, or with litert-torch.

    python benchmarks/builders/torch_exports.py OUT NETWORK... [--litert]

Writes OUT/NETWORK/{dynamo.onnx,torchscript.onnx}, or litert.tflite. litert-torch needs an environment of its own.
"""

import argparse
from pathlib import Path

import torch
from torch_networks import network

PAST = "past_key_values"


class Flat(torch.nn.Module):
    """Takes and returns plain tensors, as people wrap a Hugging Face model for export."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *values):
        arguments = {name: value for name, value in zip(self.names, values, strict=True) if PAST not in name}
        if past := values[len(arguments) :]:
            from transformers import DynamicCache

            cache = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
            result = self.model(**arguments, past_key_values=cache)
            return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))
        result = self.model(**arguments)
        return result if isinstance(result, torch.Tensor) else result[0]


def free_axes(name, arguments):
    if PAST in name:
        return {0: "batch", 2: "past"}
    is_total = name == "attention_mask" and any(PAST in each for each in arguments)
    return {} if arguments[name].is_floating_point() else {0: "batch", 1: "total" if is_total else "length"}


def to_onnx(model, arguments, path, *, dynamo):
    names = list(arguments)
    presents = [name.replace(PAST, "present") for name in names if PAST in name]
    is_headless = type(model).__name__.endswith(("BertModel", "Encoder"))
    axes = {name: free_axes(name, arguments) for name in names}
    free = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    return torch.onnx.export(
        Flat(model, names).eval(),
        tuple(arguments.values()),
        path,
        input_names=names,
        output_names=["last_hidden_state" if is_headless else "logits", *presents],
        dynamo=dynamo,
        external_data=False,
        verbose=False,
        **free if any(axes.values()) else {},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("networks", nargs="+")
    parser.add_argument("--litert", action="store_true")
    options = parser.parse_args()
    for name in options.networks:
        model, arguments = network(name)
        (folder := options.out / name).mkdir(parents=True, exist_ok=True)
        if options.litert:
            import litert_torch

            flat = Flat(model, list(arguments)).eval()
            litert_torch.convert(flat, tuple(arguments.values())).export(str(folder / "litert.tflite"))
        else:
            to_onnx(model, arguments, folder / "dynamo.onnx", dynamo=True)
            to_onnx(model, arguments, folder / "torchscript.onnx", dynamo=False)


if __name__ == "__main__":
    main()
