"""Eight small convolutional networks, trained side by side under `vmap`, in plain JAX.

`vmap` turns their convolutions into grouped ones, which XLA runs very slowly on a CPU.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from examples import timing

MEMBERS, WIDTHS, CLASSES, RATE = 8, (3, 16, 32, 32), 4, 0.1


def logits(weights: Any, x: jax.Array) -> jax.Array:
    filters, head = weights
    for w in filters:
        x = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        x = jax.nn.relu(x)
    return x.mean((1, 2)) @ head


def loss(weights: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits(weights, images)), labels[:, None], 1)
    return -chosen.mean()


def step(members: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
    losses, gradients = jax.vmap(jax.value_and_grad(loss), (0, None, None))(members, images, labels)
    return jax.tree.map(lambda w, g: w - RATE * g, members, gradients), losses.mean()


def problem(small: bool) -> tuple[Any, jax.Array, jax.Array]:
    """The members' weights, and noisy images whose class is their brightness."""
    rng, side = np.random.default_rng(0), 8 if small else 24

    def normal(*shape: int) -> jax.Array:
        scale = (2 / np.prod(shape[:-1])) ** 0.5
        return jnp.asarray(rng.normal(0, scale, (MEMBERS, *shape)), jnp.float32)

    filters = [normal(3, 3, m, n) for m, n in itertools.pairwise(WIDTHS)]
    labels = np.arange(16) % CLASSES
    images = rng.normal(labels[:, None, None, None] / 2 - 0.75, 1, (16, side, side, WIDTHS[0]))
    return (filters, normal(WIDTHS[-1], CLASSES)), jnp.float32(images), jnp.asarray(labels)


def main(small: bool = False) -> dict[str, list[float]]:
    return timing.both_ways(step, *problem(small))


if __name__ == "__main__":
    main(timing.small_flag(__doc__))
