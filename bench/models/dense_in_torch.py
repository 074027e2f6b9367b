"""The networks of dense_in_jax.py, in PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.models import sizes


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _layer(inputs, width, 3, stride), nn.ReLU(inplace=True), _layer(width, width, 3)
        )
        self.skip = nn.Identity() if stride == 1 else _layer(inputs, width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.skip(x)).relu_()


def _layer(inputs: int, width: int, taps: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, width, taps, stride, taps // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width))


def cifar_resnet() -> nn.Module:
    inputs = sizes.RESNET_BLOCKS[0][0]
    layers = [_layer(3, inputs, 3), nn.ReLU(inplace=True)]
    for width, stride in sizes.RESNET_BLOCKS:
        layers.append(BasicBlock(inputs, width, stride))
        inputs = width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, sizes.CLASSES)
    return nn.Sequential(*layers, *head)


def vgg(side: int) -> nn.Module:
    layers, inputs = list[nn.Module](), 3
    for width, depth in sizes.VGG_STAGES:
        for _ in range(depth):
            layers += [conv := nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(inplace=True)]
            nn.init.kaiming_normal_(conv.weight)
            inputs = width
        layers.append(nn.MaxPool2d(2))
        side //= 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(side * side * inputs, sizes.CLASSES))


def _activated(inputs: int, width: int) -> nn.Module:
    norm = nn.GroupNorm(sizes.GROUPS, inputs)
    return nn.Sequential(norm, nn.SiLU(), nn.Conv2d(inputs, width, 3, padding=1))


class DiffusionBlock(nn.Module):
    def __init__(self, inputs: int, width: int, side: int) -> None:
        super().__init__()
        self.first, self.second = _activated(inputs, width), _activated(width, width)
        self.time = nn.Linear(4 * sizes.DIFFUSION_WIDTHS[0], width)
        self.skip = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)
        self.attends = side == sizes.ATTENTION_SIDE
        if self.attends:
            self.norm = nn.GroupNorm(sizes.GROUPS, width)
            self.attention = nn.MultiheadAttention(width, 1, batch_first=True)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        x = self.second(self.first(x) + self.time(F.silu(time))[..., None, None]) + self.skip(x)
        if not self.attends:
            return x
        tokens = self.norm(x).flatten(2).mT
        mixed, _ = self.attention(tokens, tokens, tokens, need_weights=False)
        return x + mixed.mT.reshape(x.shape)


class DiffusionUNet(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        widths = sizes.DIFFUSION_WIDTHS
        inputs, hidden = widths[0], 4 * widths[0]
        self.time = nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, hidden))
        self.down, self.up = nn.ModuleList([nn.Conv2d(3, inputs, 3, padding=1)]), nn.ModuleList()
        skips = [inputs]
        for level, width in enumerate(widths, 1):
            self.down.append(DiffusionBlock(inputs, width, side))
            skips.append(inputs := width)
            if level < len(widths):
                self.down.append(nn.Conv2d(width, width, 3, 2, 1))
                skips.append(width)
                side //= 2
        self.middle = nn.ModuleList(DiffusionBlock(inputs, inputs, side) for _ in range(2))
        for width in reversed(widths):
            for _ in range(2):
                self.up.append(DiffusionBlock(inputs + skips.pop(), width, side))
                inputs = width
            if skips:
                conv = nn.Conv2d(width, width, 3, padding=1)
                self.up.append(nn.Sequential(nn.Upsample(scale_factor=2), conv))
                side *= 2
        self.last = _activated(inputs, 3)

    def forward(self, x: Tensor) -> Tensor:
        rates = 1e-4 ** torch.linspace(0, 1, sizes.DIFFUSION_WIDTHS[0], device=x.device)
        time = self.time(torch.sin(torch.arange(len(x), device=x.device)[:, None] * rates))
        skips = []
        for layer in self.down:
            skips.append(x := layer(x, time) if isinstance(layer, DiffusionBlock) else layer(x))
        for layer in self.middle:
            x = layer(x, time)
        for layer in self.up:
            is_block = isinstance(layer, DiffusionBlock)
            x = layer(torch.cat([x, skips.pop()], 1), time) if is_block else layer(x)
        return self.last(x)
