"""Networks of dense convolutions, written from their papers as a flax user would."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bench.models import sizes


class CifarResNet(nn.Module):
    """He et al., 2016: ResNet-18 with the usual 3 × 3 stem. Its weights stay in float32."""

    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def layer(x: jax.Array, width: int, taps: int, stride: int = 1) -> jax.Array:
            conv = nn.Conv(width, (taps, taps), stride, taps // 2, use_bias=False, dtype=self.dtype)
            return nn.BatchNorm(not train, dtype=self.dtype)(conv(x))

        x = nn.relu(layer(x, sizes.RESNET_BLOCKS[0][0], 3))
        for width, stride in sizes.RESNET_BLOCKS:
            h = layer(nn.relu(layer(x, width, 3, stride)), width, 3)
            x = nn.relu(h + (x if stride == 1 else layer(x, width, 1, stride)))
        return nn.Dense(sizes.CLASSES)(x.mean((1, 2)))


class Vgg(nn.Module):
    """Simonyan and Zisserman, 2015: the convolutions of VGG-16, and one dense layer."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for width, depth in sizes.VGG_STAGES:
            for _ in range(depth):
                x = nn.relu(nn.Conv(width, (3, 3), kernel_init=nn.initializers.he_normal())(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(sizes.CLASSES)(x.reshape(len(x), -1))


class DiffusionUNet(nn.Module):
    """Ho et al., 2020."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        widths, norm = sizes.DIFFUSION_WIDTHS, partial(nn.GroupNorm, sizes.GROUPS)
        angles = jnp.arange(len(x))[:, None] * 1e-4 ** jnp.linspace(0, 1, widths[0])
        time = nn.Dense(4 * widths[0])(nn.silu(nn.Dense(4 * widths[0])(jnp.sin(angles))))

        def block(x: jax.Array, width: int) -> jax.Array:
            h = nn.Conv(width, (3, 3))(nn.silu(norm()(x)))
            h += nn.Dense(width)(nn.silu(time))[:, None, None]
            h = nn.Conv(width, (3, 3))(nn.silu(norm()(h)))
            x = h + (x if x.shape == h.shape else nn.Conv(width, (1, 1))(x))
            if x.shape[1] != sizes.ATTENTION_SIDE:
                return x
            return x + nn.SelfAttention(1)(norm()(x).reshape(len(x), -1, width)).reshape(x.shape)

        skips = [x := nn.Conv(widths[0], (3, 3))(x)]
        for level, width in enumerate(widths, 1):
            skips.append(x := block(x, width))
            if level < len(widths):
                skips.append(x := nn.Conv(width, (3, 3), 2, 1)(x))
        x = block(block(x, widths[-1]), widths[-1])
        for width in reversed(widths):
            for _ in range(2):
                x = block(jnp.concatenate([x, skips.pop()], -1), width)
            if skips:
                larger = jax.image.resize(x, (*skips[-1].shape[:3], width), "nearest")
                x = nn.Conv(width, (3, 3))(larger)
        return nn.Conv(3, (3, 3))(nn.silu(norm()(x)))
