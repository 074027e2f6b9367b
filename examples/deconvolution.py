"""Sharpens a blurred picture by gradient descent, in plain JAX.

XLA runs a filter on one channel, and its gradient, as a general convolution.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.signal import convolve2d

from examples import timing

RATE, SMOOTHNESS = 0.9, 1e-3


def loss(estimate: jax.Array, blurred: jax.Array, blur: jax.Array) -> jax.Array:
    misfit = convolve2d(estimate, blur, "same") - blurred
    roughness = sum((jnp.diff(estimate, axis=axis) ** 2).sum() for axis in (0, 1))
    return (misfit**2).sum() + SMOOTHNESS * roughness


def step(estimate: jax.Array, blurred: jax.Array, blur: jax.Array) -> tuple[jax.Array, jax.Array]:
    value, gradient = jax.value_and_grad(loss)(estimate, blurred, blur)
    return estimate - RATE * gradient, value


def problem(small: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A first estimate, a blurred chessboard, and the Gaussian that blurred it."""
    board = jnp.float32((np.indices((64 if small else 512,) * 2) // 16).sum(0) % 2)
    bell = np.exp(-(np.arange(-7, 8) ** 2) / 12)
    blur = jnp.float32(np.outer(bell, bell) / bell.sum() ** 2)
    return jnp.zeros_like(board), convolve2d(board, blur, "same"), blur


def main(small: bool = False) -> dict[str, list[float]]:
    return timing.both_ways(step, *problem(small))


if __name__ == "__main__":
    main(timing.small_flag(__doc__))
