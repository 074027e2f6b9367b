"""Softmax cross-entropy, as in optax."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgrad._base import arguments
from jaxgrad._base.config import Implementation, Policy, resolve
from jaxgrad._native.call import accumulator
from jaxgrad.ops.cross_entropy.primitives import ExpSums, as_classes, exp_sums_p
from jaxgrad.ops.primitive import bind

__all__ = ["softmax_cross_entropy"]

_NAME = "softmax_cross_entropy"


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int | Sequence[int] = -1,
    implementation: Implementation | None = None,
) -> jax.Array:
    """``-sum(labels * log_softmax(logits))`` for each row, with no array of probabilities.

    Sums are carried in float32 at least.

    Args:
      logits: a real array.
      labels: weights with the shape of ``logits``, or integer classes with that shape less
        ``axis``. As in optax, a negative class counts from the end, and one that is out of range
        gives NaN.
      axis: the axis of the classes, or several, which integer labels count as if flattened.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      An array with the shape of ``logits`` less ``axis``, in the dtype that the logits and any
      weights promote to.

    Examples:
      >>> jaxgrad.softmax_cross_entropy(jnp.zeros((2, 4)), jnp.array([3, 0])).round(3)
      Array([1.386, 1.386], dtype=float32)
    """
    arrays = arguments.array(logits, _NAME, "logits"), arguments.array(labels, _NAME, "labels")
    return _loss(*arrays, arguments.integers(axis, _NAME, "axis"), resolve(implementation))


@arguments.staged(arrays=2)
def _loss(logits: jax.Array, labels: jax.Array, axes: tuple[int, ...], policy: Policy) -> jax.Array:
    logits = arguments.real_array(logits, _NAME, "logits")
    axes = arguments.distinct_axes(axes, logits.ndim, _NAME, "axis")
    rows = tuple(n for a, n in enumerate(logits.shape) if a not in axes)
    count, dtype = math.prod(logits.shape[a] for a in axes), logits.dtype
    if not axes or count == 0:
        raise ValueError(f"{_NAME}: logits {logits.shape} must have a class along axis {axes}")

    def as_rows(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, axes, range(-len(axes), 0)).reshape(*rows, count)

    has_classes = jnp.issubdtype(labels.dtype, jnp.integer) and labels.shape == rows
    if has_classes:
        ids = labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels
        labels = as_classes(jnp.where(ids < 0, ids + count, ids), count)[..., None]
    elif labels.shape == logits.shape:
        is_float = jnp.issubdtype(labels.dtype, jnp.inexact)
        labels = arguments.real_array(labels, _NAME, "labels") if is_float else labels.astype(dtype)
        dtype = jnp.promote_types(dtype, labels.dtype)
        labels = as_rows(labels)
        logits = logits.astype(dtype) if accumulator(dtype).itemsize > 4 else logits
    else:
        raise ValueError(
            f"{_NAME}: labels must be integers of shape {rows} or weights of shape {logits.shape}, "
            f"got {labels.dtype} of shape {labels.shape}"
        )
    spec = ExpSums(len(rows) + 1)
    sums, labelled, weights, _ = bind(exp_sums_p, spec, policy, as_rows(logits), labels)
    if has_classes:
        loss = jnp.log(sums) - labelled + jnp.where(labels < 0, jnp.nan, 0).astype(sums.dtype)
    else:
        loss = jnp.log(sums) * weights - labelled
    return loss[..., 0].astype(dtype)
