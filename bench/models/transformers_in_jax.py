"""Transformers, written from their papers as a flax user would."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bench.models import sizes


def _mlp(x: jax.Array) -> jax.Array:
    return nn.Dense(x.shape[-1], dtype=x.dtype)(
        nn.gelu(nn.Dense(4 * x.shape[-1], dtype=x.dtype)(x))
    )


def _with_positions(module: nn.Module, x: jax.Array) -> jax.Array:
    return x + module.param("positions", nn.initializers.normal(), x.shape[1:])


class Vit(nn.Module):
    """Dosovitskiy et al., 2021, at the width of ViT-S. Its weights stay in float32."""

    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.Conv(sizes.WIDTH, (sizes.PATCH,) * 2, sizes.PATCH, dtype=self.dtype)(x)
        x = _with_positions(self, x.reshape(len(x), -1, sizes.WIDTH))
        for _ in range(sizes.LAYERS):
            x += nn.SelfAttention(sizes.WIDTH // sizes.DEPTH, self.dtype)(
                nn.LayerNorm(dtype=self.dtype)(x)
            )
            x += _mlp(nn.LayerNorm(dtype=self.dtype)(x))
        return nn.Dense(sizes.CLASSES)(nn.LayerNorm()(x).mean(1))


class Bert(nn.Module):
    """Devlin et al., 2019, with a mask for padding, classifying each sequence."""

    @nn.compact
    def __call__(self, ids: jax.Array, train: bool) -> jax.Array:
        mask = (ids > 0)[:, None, None]
        x = nn.LayerNorm()(_with_positions(self, nn.Embed(sizes.WORDS, sizes.WIDTH)(ids)))
        for _ in range(sizes.LAYERS):
            x = nn.LayerNorm()(x + nn.SelfAttention(sizes.WIDTH // sizes.DEPTH)(x, mask))
            x = nn.LayerNorm()(x + _mlp(x))
        return nn.Dense(sizes.CLASSES)(x[:, 0])


def _rotated(x: jax.Array) -> jax.Array:
    half = sizes.DEPTH // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e-4 ** (jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class Llama(nn.Module):
    """Touvron et al., 2023, with grouped queries, predicting each token."""

    @nn.compact
    def __call__(self, ids: jax.Array, train: bool) -> jax.Array:
        def dense(width: int, x: jax.Array) -> jax.Array:
            return nn.Dense(width, use_bias=False)(x)

        x = nn.Embed(sizes.WORDS, sizes.WIDTH)(ids)
        for _ in range(sizes.LAYERS):
            h, widths = nn.RMSNorm()(x), (sizes.WIDTH, *[sizes.KEY_HEADS * sizes.DEPTH] * 2)
            q, k, v = (dense(n, h).reshape(*ids.shape, -1, sizes.DEPTH) for n in widths)
            h = jax.nn.dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True)
            x += dense(sizes.WIDTH, h.reshape(x.shape))
            h = nn.RMSNorm()(x)
            x += dense(sizes.WIDTH, nn.silu(dense(sizes.GATED, h)) * dense(sizes.GATED, h))
        return dense(sizes.WORDS, nn.RMSNorm()(x))
