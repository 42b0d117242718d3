"""The PyTorch networks that exports are checked against, each with example arguments.

The first five have trained weights. The small ones have random weights, so that many faults can be planted quickly.
"""

from functools import partial

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn


class Block(nn.Module):
    def __init__(self, narrow, wide):
        super().__init__()
        stride = wide // narrow
        self.conv1, self.bn1 = nn.Conv2d(narrow, wide, 3, stride, 1, bias=False), nn.BatchNorm2d(wide)
        self.act1 = nn.ReLU(inplace=True)
        self.conv2, self.bn2 = nn.Conv2d(wide, wide, 3, 1, 1, bias=False), nn.BatchNorm2d(wide)
        self.act2 = nn.ReLU(inplace=True)
        shortcut = [nn.Conv2d(narrow, wide, 1, stride, bias=False), nn.BatchNorm2d(wide)]
        self.downsample = nn.Sequential(*shortcut * (stride > 1))

    def forward(self, x):
        y = self.act1(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        y += self.downsample(x)
        return self.act2(y)


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.act1, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width)) for width in (64, 128, 256, 512)
        )
        self.pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(512, 1000)

    def forward(self, image):
        x = self.maxpool(self.act1(self.bn1(self.conv1(image))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.pool(x).flatten(1))


def _pretrained(kind, name, **changes):
    import transformers

    changes = {key: value for key, value in changes.items() if value is not None}
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **changes)


def _tokens(*names):
    ids = torch.randint(1000, 2000, (2, 16))
    mask = (torch.arange(16) < torch.tensor([[16], [11]])).long()
    return dict(zip(names, (ids, mask, torch.zeros_like(ids)), strict=False))


def resnet18(layers=None):
    network = ResNet18()
    network.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return network.eval(), {"image": torch.randn(1, 3, 224, 224)}


def vit(layers=None):
    network = _pretrained("ViTForImageClassification", "google/vit-base-patch16-224", num_hidden_layers=layers)
    return network, {"pixel_values": torch.randn(1, 3, 224, 224)}


def minilm(layers=None):
    network = _pretrained("BertModel", "sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=layers)
    return network, _tokens("input_ids", "attention_mask", "token_type_ids")


def distilgpt2(layers=None):
    network = _pretrained("GPT2LMHeadModel", "distilbert/distilgpt2", n_layer=layers)
    arguments = _tokens("input_ids") | {"attention_mask": torch.ones(2, 21, dtype=torch.long)}
    for layer in range(network.config.n_layer):
        arguments |= {f"past_key_values.{layer}.{part}": torch.randn(2, 12, 5, 64) for part in ("key", "value")}
    return network, arguments


def whisper(layers=None):
    network = _pretrained("WhisperModel", "openai/whisper-tiny", encoder_layers=layers).get_encoder()
    return network, {"input_features": torch.randn(1, 80, 3000)}


def _small(kind, inputs, layers=None, **sizes):
    import transformers

    kind = getattr(transformers, kind)
    network = kind(kind.config_class(**sizes)).eval()
    for weight in network.parameters():  # the usual tiny weights and zero biases would hide faults
        weight.data += torch.randn_like(weight) * (0.2 if weight.ndim == 1 else weight[0].numel() ** -0.5)
    return network, _tokens("input_ids", "attention_mask") if inputs == "text" else {inputs: torch.randn(1, 3, 32, 32)}


_TEXT = {"inputs": "text", "vocab_size": 2000, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
_IMAGE = {"inputs": "pixel_values", "depths": [1, 2]}
NETWORKS = {build.__name__: build for build in (resnet18, vit, minilm, distilgpt2, whisper)} | {
    "llama": partial(_small, "LlamaForCausalLM", intermediate_size=48, use_cache=False, **_TEXT),
    "opt": partial(_small, "OPTForCausalLM", ffn_dim=48, word_embed_proj_dim=32, use_cache=False, **_TEXT),
    "distilbert": partial(_small, "DistilBertModel", hidden_dim=48, **_TEXT),
    "convnext": partial(_small, "ConvNextForImageClassification", num_stages=2, hidden_sizes=[16, 24], **_IMAGE),
    "regnet": partial(_small, "RegNetForImageClassification", hidden_sizes=[16, 32], groups_width=8, **_IMAGE),
}


def network(name):
    """NAME, or NAME-N for its first N layers."""
    kind, _, layers = name.partition("-")
    torch.manual_seed(0)
    return NETWORKS[kind](layers=int(layers) if layers else None)
