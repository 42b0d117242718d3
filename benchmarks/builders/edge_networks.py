"""Small PyTorch networks of the kinds that ship to phones and boards. Their weights are seeded, not trained."""

import torch
from torch import nn


class Fused(nn.Sequential):
    """A layer with its normalisation and activation, which exporters make into one operator."""


def conv(narrow, wide, size=3, stride=1, groups=1, act=nn.ReLU, norm=True, dilation=1):
    layer = nn.Conv2d(narrow, wide, size, stride, size // 2 * dilation, dilation, groups)
    return Fused(layer, *[nn.BatchNorm2d(wide)] * norm, *([act()] if act else []))


def dense(narrow, wide, act=None):
    return Fused(nn.Linear(narrow, wide), *([act()] if act else []))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gated(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x)


class Joined(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.query, self.key, self.value, self.out = (dense(width, width) for _ in range(4))
        self.softmax, self.heads = nn.Softmax(-1), heads

    def forward(self, x):
        q, k, v = (
            each(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in (self.query, self.key, self.value)
        )
        weights = self.softmax(q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Swapped(nn.Module):
    def forward(self, x):
        return x.flatten(2).transpose(1, 2)


def head(width):
    return nn.AvgPool2d(2), nn.Flatten(), dense(width, 10)


def mobile():
    def inverted(width):
        wide = 2 * width
        return Residual(
            conv(width, wide, 1, act=nn.ReLU6), conv(wide, wide, groups=wide), conv(wide, width, 1, act=None)
        )

    return nn.Sequential(conv(3, 8), nn.MaxPool2d(2), inverted(8), conv(8, 12, stride=2), *head(48)), (1, 3, 16, 16)


def encoder():
    feed = Residual(nn.LayerNorm(32), dense(32, 48, nn.GELU), dense(48, 32))
    return nn.Sequential(dense(20, 32), Residual(nn.LayerNorm(32), Attention(32, 4)), feed), (1, 12, 20)


def fire():
    def module(narrow, wide):
        return nn.Sequential(conv(narrow, 6, 1, norm=False), Joined([conv(6, wide, n, norm=False) for n in (1, 3)]))

    layers = conv(3, 12, 5, 2, norm=False), module(12, 8), nn.MaxPool2d(2), module(16, 10), conv(20, 8, 1, act=nn.Tanh)
    return nn.Sequential(*layers, *head(72)), (1, 3, 24, 24)


def excited():
    gate = Gated(nn.AdaptiveAvgPool2d(1), conv(16, 6, 1, norm=False), conv(6, 16, 1, act=nn.Sigmoid, norm=False))
    block = Residual(conv(16, 16, 5, groups=16, act=nn.Hardswish), gate, conv(16, 16, 1, act=None))
    context = Joined([conv(16, 6, dilation=n, act=nn.LeakyReLU) for n in (1, 2)])
    return nn.Sequential(conv(3, 16, stride=2, act=nn.ReLU6), block, nn.MaxPool2d(2), context, *head(108)), (
        1,
        3,
        24,
        24,
    )


def patches():
    def block():
        feed = Residual(dense(24, 40, nn.ReLU), dense(40, 24))
        return nn.Sequential(Residual(Attention(24, 2)), nn.LayerNorm(24), feed, nn.LayerNorm(24))

    return nn.Sequential(conv(3, 24, 3, 4, norm=False), Swapped(), block(), dense(24, 6, nn.Sigmoid)), (1, 3, 16, 20)


def bottleneck():
    block = Residual(conv(16, 6, 1), conv(6, 6, groups=2), conv(6, 16, 1, act=None))
    stem = conv(3, 16, 5, act=nn.LeakyReLU), nn.AvgPool2d(2)
    return nn.Sequential(*stem, block, nn.ReLU(), conv(16, 10, stride=2, act=nn.Tanh), *head(60)), (1, 3, 16, 24)


def spotter():
    def separable(narrow, wide):
        return conv(narrow, narrow, groups=narrow, act=nn.ReLU6), conv(narrow, wide, 1, act=nn.Hardswish)

    tail = nn.Flatten(), dense(240, 24, nn.ReLU), dense(24, 12)
    return nn.Sequential(conv(1, 10, 5, 2), *separable(10, 16), nn.MaxPool2d(2), *separable(16, 20), *tail), (
        1,
        1,
        16,
        12,
    )


def hybrid():
    stem = conv(3, 12, stride=2, act=nn.GELU), nn.MaxPool2d(2), conv(12, 36, act=None), Swapped()
    feed = Residual(nn.LayerNorm(36), dense(36, 28, nn.Tanh), dense(28, 36))
    return nn.Sequential(*stem, Residual(nn.LayerNorm(36), Attention(36, 3)), feed, dense(36, 5)), (1, 3, 12, 20)


def preactivated():
    def block(width):
        first = nn.BatchNorm2d(width), nn.ReLU(), conv(width, width, norm=False, act=nn.ReLU6)
        return Residual(*first, conv(width, width, act=None, norm=False))

    layers = conv(2, 10, act=None), block(10), nn.MaxPool2d(2), block(10), conv(10, 6, 1, act=nn.Hardswish)
    return nn.Sequential(*layers, *head(72)), (1, 2, 12, 16)


def branched():
    wide = nn.Sequential(conv(14, 4, 1), conv(4, 6, 5, act=nn.Sigmoid))
    mixed = Joined([conv(14, 6, 1, act=nn.LeakyReLU), wide, conv(14, 14, groups=14, dilation=2)])
    tail = nn.Flatten(), dense(96, 32, nn.Tanh), dense(32, 8)
    return nn.Sequential(conv(3, 14, stride=2), mixed, nn.AvgPool2d(2), conv(26, 8, stride=2), *tail), (1, 3, 24, 32)


def tagger():
    gated = Residual(nn.LayerNorm(30), dense(30, 44, nn.Hardswish), Gated(dense(44, 44, nn.Sigmoid)), dense(44, 30))
    layers = dense(13, 30, nn.ReLU), Residual(Attention(30, 5)), gated, nn.LayerNorm(30), dense(30, 9)
    return nn.Sequential(*layers), (2, 10, 13)


def dense_block():
    def grown(width):
        return Joined(
            [nn.Identity(), nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), conv(width, 6, act=None, norm=False))]
        )

    layers = conv(3, 8, act=nn.LeakyReLU), grown(8), grown(14), nn.AvgPool2d(2), conv(20, 7, 1)
    return nn.Sequential(*layers, *head(63)), (1, 3, 12, 12)


def critic():
    down = conv(1, 6, 5, 2, act=nn.LeakyReLU, norm=False), conv(6, 14, stride=2, act=nn.LeakyReLU), conv(14, 9)
    return nn.Sequential(*down, nn.Flatten(), dense(315, 20, nn.ReLU), dense(20, 4, nn.Tanh)), (1, 1, 20, 28)


def mixer():
    tokens = Residual(Swapped(), dense(18, 26, nn.ReLU), dense(26, 18), Swapped())
    channels = Residual(nn.LayerNorm(22), dense(22, 34, nn.LeakyReLU), dense(34, 22))
    return nn.Sequential(dense(11, 22), tokens, channels, nn.ReLU(), dense(22, 7)), (1, 18, 11)


SETS = {
    "development": (mobile, encoder, fire, excited, patches, bottleneck, spotter, hybrid),
    "held-out": (preactivated, branched, tagger),
    "reserve": (dense_block, critic, mixer),
}


def built(make):
    """The network, and samples to calibrate it on."""
    torch.manual_seed(0)
    network, shape = make()
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, a=0.5)
        if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            nn.init.uniform_(layer.weight, 0.5, 1.5)
        if getattr(layer, "bias", None) is not None:
            nn.init.normal_(layer.bias, 0, 0.3)
    samples = [torch.randn(shape) + torch.randn(*shape[:2], *[1] * (len(shape) - 2)) for _ in range(24)]
    with torch.no_grad():
        for _ in range(20):  # the normalisations learn their statistics
            network(torch.cat(samples))
    return network.eval(), samples
