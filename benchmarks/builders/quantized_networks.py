"""Exports pretrained networks to ONNX, quantises each well and badly, and measures what each variant loses.

    python benchmarks/builders/quantized_networks.py OUT [--set SET] [--only TEXT]

Writes OUT/SET/NETWORK/{float.onnx,VARIANT.onnx,inputs.npz,truth.json}. No calibration uses the samples of inputs.npz.
"""

import argparse
import json
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from onnx_forms import dynamic, export, float16, pretrained, static, weights_only
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType
from real_inputs import IMAGENET_DEVIATION, IMAGENET_MEAN, crops, first_sentences, news, reviews, split, tokens
from safetensors.torch import load_file
from task_scores import decisions_kept, perplexity, similarity_ranks
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    ResNetConfig,
    ResNetForImageClassification,
)

IMAGES, TEXTS, CALIBRATED = 48, 32, 24
# From timm's names for a ResNet's weights to those of transformers.
RESNET_NAMES = {
    r"^conv1": "resnet.embedder.embedder.convolution",
    r"^bn1": "resnet.embedder.embedder.normalization",
    r"^layer(\d)": lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers",
    r"conv(\d)": lambda found: f"layer.{int(found[1]) - 1}.convolution",
    r"bn(\d)": lambda found: f"layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"^fc": "classifier.1",
}


def convolutional(network, path):
    data, calibration = split({"pixel_values": crops(IMAGES + CALIBRATED, seed=0)}, IMAGES)
    export(network, data, path, "logits")
    good = calibration["pixel_values"]
    unnormalized = good * IMAGENET_DEVIATION[:, None, None] + IMAGENET_MEAN[:, None, None]
    noise = np.random.default_rng(0).standard_normal(good.shape, np.float32)

    def calibrated(images, **options):
        return partial(static, calibration={"pixel_values": images}, activation_type=QuantType.QUInt8, **options)

    variants = {
        "float16": float16,
        "qdq": calibrated(good),
        "qdq_percentile": calibrated(good, calibrate_method=CalibrationMethod.Percentile),
        "qoperator_per_tensor": calibrated(good, quant_format=QuantFormat.QOperator, per_channel=False),
        "calibrated_on_noise": calibrated(noise),
        "calibrated_on_0_to_1": calibrated(unnormalized),
        "calibrated_on_0_to_255": calibrated(unnormalized * 255),
    }
    return data, decisions_kept, variants


def timm_resnet(repository, depths, path):
    config = ResNetConfig(depths=depths, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=1000)
    network, weights = ResNetForImageClassification(config), {}
    for name, values in load_file(hf_hub_download(repository, "model.safetensors")).items():
        for pattern, replacement in RESNET_NAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = values
    network.load_state_dict(weights)
    return convolutional(network, path)


def resnet50(path):
    return convolutional(pretrained("microsoft/resnet-50", ResNetForImageClassification), path)


def transformer_variants(calibration):
    return {
        "float16": float16,
        "weights_8_bits": partial(weights_only, bits=8, block=32),
        "weights_4_bits": partial(weights_only, bits=4, block=128),
        "dynamic": dynamic,
        "qdq_products": partial(static, calibration=calibration, op_types_to_quantize=["MatMul", "Gemm"]),
        "qdq_masks_included": partial(static, calibration=calibration, per_channel=False),
    }


def texts(name, source, length, *, masked):
    return split(tokens(AutoTokenizer.from_pretrained(name), source(TEXTS + CALIBRATED), length, masked=masked), TEXTS)


def mean_of_tokens(result, feeds):
    mask = feeds["attention_mask"][..., None]
    return torch.nn.functional.normalize((result.last_hidden_state * mask).sum(1) / mask.sum(1))


def embedder(name, path):
    data, calibration = texts(name, lambda count: first_sentences(news(count)), 48, masked=True)
    export(pretrained(name), data, path, "sentence_embedding", mean_of_tokens)
    return data, similarity_ranks, transformer_variants(calibration)


def distilbert_sst2(path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    data, calibration = texts(name, reviews, 48, masked=True)
    export(pretrained(name, AutoModelForSequenceClassification), data, path, "logits")
    return data, decisions_kept, transformer_variants(calibration)


def decoder(name, path):
    data, calibration = texts(name, news, 32, masked=False)
    export(pretrained(name, AutoModelForCausalLM, use_cache=False), data, path, "logits")
    return data, perplexity, transformer_variants(calibration)


# Each writes its float model, and returns the inputs, the measure of the task, and the makers of its variants.
SETS = {
    "development": {
        "resnet18": partial(timm_resnet, "timm/resnet18.a1_in1k", [2] * 4),
        "minilm": partial(embedder, "sentence-transformers/all-MiniLM-L6-v2"),
        "distilgpt2": partial(decoder, "distilbert/distilgpt2"),
    },
    "held-out": {
        "resnet50": resnet50,
        "distilbert_sst2": distilbert_sst2,
        "smollm2": partial(decoder, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    },
    "reserve": {
        "resnet34": partial(timm_resnet, "timm/resnet34.a1_in1k", [3, 4, 6, 3]),
        "e5_small": partial(embedder, "intfloat/e5-small-v2"),
        "gpt2": partial(decoder, "openai-community/gpt2"),
    },
}


def build(write_float, folder):
    reference = folder / "float.onnx"
    data, task, variants = write_float(reference)
    np.savez(folder / "inputs.npz", **data)
    measure, truths = task(reference, data), {}
    for name, make in variants.items():
        path = folder / f"{name}.onnx"
        make(reference, path)
        truths[name] = asdict(measure(path))
        print(f"{folder.name}/{name}: {truths[name]}", flush=True)
    (folder / "truth.json").write_text(json.dumps(truths, indent=2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--set", choices=SETS, default="development")
    parser.add_argument("--only", default="", help="the networks whose name holds this")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name, write_float in SETS[arguments.set].items():
        if arguments.only in name:
            build(write_float, arguments.out / arguments.set / name)


if __name__ == "__main__":
    main()
