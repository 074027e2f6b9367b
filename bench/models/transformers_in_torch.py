"""The networks of transformers_in_jax.py, in PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.models import sizes


def _heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, sizes.DEPTH)).transpose(1, 2)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = sizes.WIDTH
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        layers = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(*layers)

    def attend(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = map(_heads, self.qkv(x).chunk(3, -1))
        return self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


class Encoder(nn.Module):
    def __init__(self, embed: nn.Module, tokens: int) -> None:
        super().__init__()
        self.embed, self.positions = embed, nn.Parameter(torch.randn(tokens, sizes.WIDTH) / 100)
        self.blocks = [Block() for _ in range(sizes.LAYERS)]
        self.registered = nn.ModuleList(self.blocks)
        self.norm, self.head = nn.LayerNorm(sizes.WIDTH), nn.Linear(sizes.WIDTH, sizes.CLASSES)


class Vit(Encoder):
    def __init__(self, side: int) -> None:
        embed = nn.Conv2d(3, sizes.WIDTH, sizes.PATCH, sizes.PATCH)
        super().__init__(embed, (side // sizes.PATCH) ** 2)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x).flatten(2).mT + self.positions
        for block in self.blocks:
            x = x + block.attend(block.first(x))
            x = x + block.mlp(block.second(x))
        return self.head(self.norm(x).mean(1))


class Bert(Encoder):
    def __init__(self, tokens: int) -> None:
        super().__init__(nn.Embedding(sizes.WORDS, sizes.WIDTH), tokens)

    def forward(self, ids: Tensor) -> Tensor:
        x, mask = self.norm(self.embed(ids) + self.positions), (ids > 0)[:, None, None]
        for block in self.blocks:
            x = block.first(x + block.attend(x, mask))
            x = block.second(x + block.mlp(x))
        return self.head(x[:, 0])


def _rotated(x: Tensor) -> Tensor:
    half = sizes.DEPTH // 2
    places, steps = (torch.arange(n, device=x.device) for n in (x.shape[2], half))
    angles = places[:, None] * 1e-4 ** (steps / half)
    a, b, cos, sin = x[..., :half], x[..., half:], angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class LlamaBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width, shared = sizes.WIDTH, sizes.KEY_HEADS * sizes.DEPTH
        self.first, self.second = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.out, self.gate, self.up = (
            nn.Linear(width, n, False) for n in (width, shared, shared, width, *[sizes.GATED] * 2)
        )
        self.down = nn.Linear(sizes.GATED, width, False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.first(x)
        q, k, v = (_heads(layer(h)) for layer in (self.q, self.k, self.v))
        h = F.scaled_dot_product_attention(
            _rotated(q), _rotated(k), v, None, 0, True, enable_gqa=True
        )
        x = x + self.out(h.transpose(1, 2).flatten(2))
        h = self.second(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def llama() -> nn.Module:
    blocks = (LlamaBlock() for _ in range(sizes.LAYERS))
    head = nn.RMSNorm(sizes.WIDTH), nn.Linear(sizes.WIDTH, sizes.WORDS, False), nn.Flatten(0, 1)
    return nn.Sequential(nn.Embedding(sizes.WORDS, sizes.WIDTH), *blocks, *head)
