"""Tiny modules, and their exports."""

import copy
import inspect
import io
import warnings

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(True)
        nn.init.normal_(self.norm.running_mean, std=0.3)

    def forward(self, x):
        y = self.act(self.norm(self.conv(x)))
        y += x
        return y


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks, self.head = nn.Conv2d(3, 4, 3), nn.Sequential(Block(), Block()), nn.Linear(4, 5)
        self.eval()

    def forward(self, image):
        return self.head(self.blocks(self.stem(image)).mean((2, 3)))


IMAGE = torch.randn(1, 3, 8, 10, generator=torch.Generator().manual_seed(0))
BLOCK_LINE = f"torch_models.py:{inspect.getsourcelines(Block.forward)[1] + 1}"


def module_of(forward, **parts):
    module = type("Small", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        module.register_buffer(name, part) if type(part) is torch.Tensor else setattr(module, name, part)
    return module.eval()


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 32)).eval()


def scaled(module, weight, factor=1.5):
    other = copy.deepcopy(module)
    other.get_parameter(weight).data *= factor
    return other


def onnx_of(module, *args, dynamo=False, **options):
    """As bytes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            pytest.importorskip("onnxscript")
            return torch.onnx.export(module, args, verbose=False, **options).model_proto.SerializeToString()
        torch.onnx.export(module, args, file := io.BytesIO(), dynamo=False, **options)
    return file.getvalue()
