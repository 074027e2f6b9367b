"""Networks that are mostly small, thin or tall matrix products."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from bench.inputs import noise
from bench.models import sizes


class Recurrent(nn.Module):
    cell: Any

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for _ in range(2):
            x = jnp.asarray(nn.RNN(self.cell(x.shape[-1]))(x))
        return nn.Dense(sizes.CLASSES)(x[:, -1])


class NarrowMlp(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for _ in range(sizes.MLP_LAYERS):
            x = nn.relu(nn.Dense(sizes.MLP_WIDTH)(x))
        return nn.Dense(sizes.CLASSES)(x)


def decoder_weights() -> Any:
    """Those of GPT-2 small, stored as (out, in), as equinox and PyTorch store them."""
    width, layers, words = sizes.GPT2
    shapes = (3 * width, width), (width, width), (4 * width, width), (width, 4 * width)
    blocks = [[noise(shape, seed=i) / 50 for shape in shapes] for i in range(layers)]
    return noise((words, width)) / 50, blocks


def generate(weights: Any, tokens: jax.Array) -> jax.Array:
    """Feeds each token past a cache of keys and values, and gives the logits after each."""
    table, blocks = weights
    heads = table.shape[1] // sizes.DEPTH

    def step(caches: Any, given: Any) -> Any:
        (place, token), updated = given, []
        x = table[token][None]
        for (qkv, out, up, down), cache in zip(blocks, caches, strict=True):
            q, *own = (jax.nn.standardize(x) @ qkv.T).reshape(3, 1, heads, -1)
            k, v = (
                lax.dynamic_update_index_in_dim(*pair, place, 0)
                for pair in zip(cache, own, strict=True)
            )
            mask = jnp.arange(sizes.CACHE) <= place
            x += jax.nn.dot_product_attention(q, k, v, mask=mask).reshape(x.shape) @ out.T
            x += nn.gelu(jax.nn.standardize(x) @ up.T) @ down.T
            updated.append((k, v))
        return updated, jax.nn.standardize(x) @ table.T

    empty = [(jnp.zeros((sizes.CACHE, heads, sizes.DEPTH)),) * 2] * len(blocks)
    return lax.scan(step, empty, (jnp.arange(len(tokens)), tokens))[1]
