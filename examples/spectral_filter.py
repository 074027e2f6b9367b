"""Learns a complex filter over the spectra of real images, and relates its gradient to PyTorch's.

For a real loss, `jax.grad` gives the conjugate of what PyTorch and Paddle put in `.grad`. So
descent in JAX steps along `conj(gradient)`, and `mul_grad(conjugate=True)` gives PyTorch's values.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad
from examples.timing import report, small_flag, train

Filter = Callable[[jax.Array, jax.Array], jax.Array]


def with_jaxgrad(weights: jax.Array, half: jax.Array) -> jax.Array:
    spectra = jaxgrad.hermitian_complete(half, weights.shape[-1], axes=(-2, -1))
    return jaxgrad.multiply(spectra, weights)


def with_jnp(weights: jax.Array, half: jax.Array) -> jax.Array:
    n, m = weights.shape[-1], half.shape[-1]
    mirrored = jnp.roll(jnp.flip(half[..., 1 : 1 + n - m], (-2, -1)), 1, axis=-2)
    return jnp.concatenate([half, jnp.conj(mirrored)], axis=-1) * weights


def loss_of(f: Filter, weights: jax.Array, half: jax.Array, targets: jax.Array) -> jax.Array:
    error = f(weights, half) - targets
    return jnp.sum(error.real**2 + error.imag**2) / len(half)


@partial(jax.jit, static_argnums=0)
def descend(f: Filter, weights: jax.Array, *data: jax.Array) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(loss_of, 1)(f, weights, *data)
    return loss, weights - 0.2 * jnp.conj(gradient)


def fit(f: Filter, weights: jax.Array, *data: jax.Array) -> tuple[list[float], float]:
    def step() -> jax.Array:
        nonlocal weights
        loss, weights = descend(f, weights, *data)
        return loss

    return train(step, 20)


@jax.jit
def both_gradients(
    weights: jax.Array, half: jax.Array, targets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gradient for the weights by `jax.grad`, and as PyTorch's backward pass computes it."""
    spectra = jaxgrad.hermitian_complete(half, weights.shape[-1], axes=(-2, -1))
    dout = 2 * (spectra * weights - targets) / len(half)
    _, pytorchs = jaxgrad.mul_grad(spectra, weights, dout, conjugate=True)
    return jax.grad(loss_of, 1)(with_jaxgrad, weights, half, targets), pytorchs


def main(small: bool) -> tuple[dict[str, list[float]], np.ndarray, np.ndarray]:
    """Gives each version's losses, and the first gradient in JAX's and in PyTorch's convention."""
    count, size = (16, 8) if small else (64, 256)
    rng = np.random.default_rng(0)
    images = rng.standard_normal((count, size, size))
    hidden = np.exp(2j * np.pi * rng.random((size, size)))
    half = np.fft.rfft2(images, norm="ortho")
    targets = np.fft.fft2(images, norm="ortho") * hidden
    start = [jnp.asarray(x.astype(np.complex64)) for x in (0 * hidden, half, targets)]

    losses = {}
    for name, f in (("jaxgrad", with_jaxgrad), ("jnp", with_jnp)):
        losses[name], seconds = fit(f, *start)
        report(name, losses[name], seconds)
    jaxs, pytorchs = jax.device_get(both_gradients(*start))
    print(f"one weight's gradient: {jaxs[0, 1]:.4f} in JAX, {pytorchs[0, 1]:.4f} in PyTorch")
    return losses, jaxs, pytorchs


if __name__ == "__main__":
    main(small_flag(__doc__))
