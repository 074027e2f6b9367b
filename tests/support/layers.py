"""Attention, norms and cross-entropy in plain jnp, and a check against them in float64."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.harness import noise, wide, with_vjp


def normalized(x, axes, epsilon=1e-5, centres=True):
    rest = x - x.mean(axes, keepdims=True) if centres else x
    return rest / jnp.sqrt((rest * rest).mean(axes, keepdims=True) + epsilon)


def attention(q, k, v, bias=0, mask=True, fill=-1e30):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bthd,bshd->bhts", q, k) * q.shape[-1] ** -0.5 + bias
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(jnp.where(mask, scores, fill)), v)


def band(queries, keys, back, ahead):
    distances = np.arange(keys) - np.arange(queries)[:, None]
    return (-back <= distances) & (distances <= ahead)


def assert_near(got, exact, roundings=16):
    """NaNs and infinities are in the same places, and the rest is within so many roundings of
    float32, and two of its own dtype, of the largest value or of 1."""
    allowed = roundings * np.finfo(np.float32).eps + float(jnp.finfo(got.dtype).eps)
    largest = np.abs(exact[np.isfinite(exact)]).max(initial=1)
    np.testing.assert_allclose(wide(got), exact, rtol=0, atol=allowed * largest)


def check_both_passes(run, kernel, calls, roundings=16):
    """Each call is (ours, the same in plain jnp, operands). They run as one program."""
    inputs = []
    for ours, _, args in calls:
        with jax.numpy_dtype_promotion("standard"):
            result = jax.eval_shape(ours, *args)
        inputs.append((jax.tree.map(lambda y: noise(y.shape, y.dtype, 9), result), *args))

    def everything(which):
        return lambda inputs: [
            with_vjp(c[which])(*own) for c, own in zip(calls, inputs, strict=True)
        ]

    with jax.enable_x64():
        want = jax.device_get(jax.jit(everything(1))(jax.tree.map(wide, inputs)))
    for results in run(everything(0), inputs, calls=[kernel, f"{kernel}_grad"] * len(calls)):
        for got, exact in zip(jax.tree.leaves(results), jax.tree.leaves(want), strict=True):
            assert_near(got, exact, roundings)
