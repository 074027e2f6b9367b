"""jaxgrad's functions as people write them in plain JAX."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

tile, multiply, flip = jnp.tile, jnp.multiply, jnp.flip


def mul_conj(x: jax.Array, y: jax.Array) -> jax.Array:
    return x * jnp.conj(y)


def conv_layer(x: jax.Array, w: jax.Array) -> jax.Array:
    """It keeps the size of its maps, and has as many groups as its filter implies."""
    layout, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // w.shape[2]
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout, groups)


def repeat(
    x: jax.Array, repeats: Any, axis: Any, total_repeat_length: int | None = None
) -> jax.Array:
    if isinstance(axis, int):
        return jnp.repeat(x, repeats, axis, total_repeat_length=total_repeat_length)
    for count, one_axis in zip(repeats, axis, strict=True):
        x = jnp.repeat(x, count, one_axis)
    return x


def avg_pool(
    x: jax.Array,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Any = 0,
    *,
    channels_last: bool = False,
) -> jax.Array:
    def around(pooled: Sequence[Any], other: Any) -> tuple[Any, ...]:
        return (
            (other,) * (x.ndim - len(window) - channels_last)
            + tuple(pooled)
            + (other,) * channels_last
        )

    pads = around([(pad, pad) for pad in np.broadcast_to(padding, len(window)).tolist()], (0, 0))
    sums = lax.reduce_window(
        x, np.zeros((), x.dtype), lax.add, around(window, 1), around(stride, 1), pads
    )
    return sums / math.prod(window)


avg_pool3d = avg_pool


def adaptive_avg_pool(x: jax.Array, output_size: Sequence[int]) -> jax.Array:
    """A product with a matrix of weights along each axis, or a mean where there is one bin."""
    axes = range(x.ndim - len(output_size), x.ndim)
    if set(output_size) == {1}:
        return x.mean(tuple(axes), keepdims=True)
    for axis, count in zip(axes, output_size, strict=True):
        size, bins = x.shape[axis], np.arange(count)[:, None]
        held = (bins * size // count <= np.arange(size)) & (
            np.arange(size) < -(-(bins + 1) * size // count)
        )
        weights = jnp.asarray(held / held.sum(1, keepdims=True), x.dtype)
        x = jnp.moveaxis(jnp.tensordot(x, weights, (axis, 1), precision="highest"), -1, axis)
    return x


def hermitian_complete(half: jax.Array, n: int) -> jax.Array:
    """Over the last two axes: a pad, two flips and two slice assignments."""
    m = half.shape[-1]
    full = jnp.pad(half, [(0, 0)] * (half.ndim - 1) + [(0, n - m)])
    full = full.at[..., 0, m:].set(jnp.flip(half[..., 0, 1 : 1 + n - m], -1).conj())
    return full.at[..., 1:, m:].set(jnp.flip(half[..., 1:, 1 : 1 + n - m], (-2, -1)).conj())


def resize(
    x: jax.Array,
    size: tuple[int, ...],
    mode: str,
    channels_last: bool,
    align_corners: bool = False,
    antialias: bool = False,
) -> jax.Array:
    """JAX's nearest is PyTorch's nearest-exact, and its cubic is PyTorch's with antialiasing."""
    axes = range(2 - channels_last, x.ndim - channels_last)
    shape, method = (*x.shape[: axes.start], *size, *x.shape[axes.stop :]), mode.split("-")[0]
    if not align_corners:
        return jax.image.resize(x, shape, method, antialias)
    scale = jnp.array([(shape[axis] - 1) / (x.shape[axis] - 1) for axis in axes])
    return jax.image.scale_and_translate(x, shape, axes, scale, (1 - scale) / 2, method, antialias)
