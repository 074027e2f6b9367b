"""Layer norm, RMS norm, group norm and batch norm."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxgrad._base import arguments
from jaxgrad._base.config import Implementation, Policy, resolve
from jaxgrad.ops.norm.primitives import Normalization, normalize

__all__ = ["batch_norm", "group_norm", "layer_norm", "rms_norm"]


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    implementation: Implementation | None = None,
) -> jax.Array:
    """``(x - mean) / sqrt(variance + epsilon) * scale + bias``, as PyTorch's `layer_norm`.

    Statistics are carried in float32 at least, and the result is rounded once.

    Args:
      x: a real array. Integers become floats.
      scale: None, or an array with the sizes of ``x`` along ``axis``, in the order of ``x``.
      bias: likewise.
      axis: the axis or axes that the statistics are taken over.
      epsilon: a static number, not negative.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      An array of the shape and dtype of ``x``.

    Examples:
      >>> jaxgrad.layer_norm(jnp.array([[1.0, 3.0]]), jnp.array([1.0, 2.0]), epsilon=0).round(3)
      Array([[-1.,  2.]], dtype=float32)
    """
    name = "layer_norm"
    axes = arguments.integers(axis, name, "axis")
    given = _given(name, x, scale, bias, epsilon)
    return _along_axes(*given, name, axes, resolve(implementation))


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-6,
    implementation: Implementation | None = None,
) -> jax.Array:
    """``x / sqrt(mean(x ** 2) + epsilon) * scale``, with the arguments of `layer_norm`.

    Examples:
      >>> jaxgrad.rms_norm(jnp.array([2.0, -2.0])).round(3)
      Array([ 1., -1.], dtype=float32)
    """
    name = "rms_norm"
    axes = arguments.integers(axis, name, "axis")
    given = _given(name, x, scale, None, epsilon)
    return _along_axes(*given, name, axes, resolve(implementation))


def group_norm(
    x: ArrayLike,
    num_groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Normalizes each group of channels of each example, as PyTorch's `group_norm`.

    With a group for each channel, this is instance norm.

    Args:
      x: a real array (batch, channels, ...), or (batch, ..., channels).
      num_groups: a divisor of the number of channels.
      scale: None, or one number for each channel.
      bias: likewise.
      epsilon: a static number, not negative.
      channels_last: which of the two layouts ``x`` has.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      An array of the shape and dtype of ``x``.

    Examples:
      >>> jaxgrad.group_norm(jnp.array([[0.0, 2.0, 9.0, 5.0]]), 2).round(3)
      Array([[-1.,  1.,  1., -1.]], dtype=float32)
    """
    name = "group_norm"
    groups = arguments.integer(num_groups, name, "num_groups", minimum=1)
    last = arguments.flag(channels_last, name, "channels_last")
    return _by_groups(*_given(name, x, scale, bias, epsilon), groups, last, resolve(implementation))


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Normalizes each channel by the statistics of the batch, as in training.

    The arguments are those of `group_norm`. If the batch is sharded, its statistics are still those
    of the whole batch. Inside `jax.shard_map` they are those of the shard.

    Returns:
      The normalized array, and for each channel the mean and the biased variance, in float32 at
      least. All three can be differentiated.

    Examples:
      >>> y, mean, variance = jaxgrad.batch_norm(jnp.array([[1.0], [5.0]]))
      >>> mean, variance
      (Array([3.], dtype=float32), Array([4.], dtype=float32))
    """
    last = arguments.flag(channels_last, "batch_norm", "channels_last")
    return _by_batch(*_given("batch_norm", x, scale, bias, epsilon), last, resolve(implementation))


def _given(name: str, x: Any, scale: Any, bias: Any, epsilon: Any) -> tuple[Any, ...]:
    if (epsilon := arguments.real(epsilon, name, "epsilon")) < 0:
        raise ValueError(f"{name}: epsilon must not be negative, got {epsilon}")
    weights = (arguments.optional_array(w, name, n) for w, n in ((scale, "scale"), (bias, "bias")))
    return arguments.array(x, name, "x"), *weights, epsilon


def _weights(name: str, x: jax.Array, axes: Sequence[int], *weights: Any) -> list[Any]:
    """At the rank of x."""
    sizes = tuple(x.shape[a] for a in axes)
    shape = [n if a in axes else 1 for a, n in enumerate(x.shape)]

    def placed(w: jax.Array, argument: str) -> jax.Array:
        if w.shape != sizes:
            raise ValueError(f"{name}: {argument} must have the shape {sizes}, got {w.shape}")
        return arguments.real_array(w, name, argument).reshape(shape)

    pairs = zip(weights, ("scale", "bias"), strict=True)
    return [None if w is None else placed(w, argument) for w, argument in pairs]


def _channel_axis(name: str, x: jax.Array, last: bool) -> int:
    if x.ndim < 2:
        raise ValueError(f"{name}: x must have a batch axis and a channel axis, got {x.shape}")
    return x.ndim - 1 if last else 1


@arguments.staged(arrays=3)
def _along_axes(
    x: jax.Array, scale: Any, bias: Any, epsilon: float, name: str, axes: Any, policy: Policy
) -> jax.Array:
    x = arguments.real_array(x, name, "x")
    axes = tuple(sorted(arguments.distinct_axes(axes, x.ndim, name, "axis")))
    if not axes:
        raise ValueError(f"{name}: axis must name at least one axis")
    spec = Normalization(axes, epsilon, name == "layer_norm", x.dtype)
    return normalize(spec, policy, x, *_weights(name, x, axes, scale, bias))[0]


@arguments.staged(arrays=3)
def _by_groups(
    x: jax.Array, scale: Any, bias: Any, epsilon: float, groups: int, last: bool, policy: Policy
) -> jax.Array:
    name = "group_norm"
    x, axis = arguments.real_array(x, name, "x"), _channel_axis(name, x, last)
    if x.shape[axis] % groups:
        raise ValueError(f"{name}: num_groups {groups} must divide the {x.shape[axis]} channels")

    def split(array: Any) -> Any:
        parts = groups, x.shape[axis] // groups
        return array.reshape(*array.shape[:axis], *parts, *array.shape[axis + 1 :])

    scale, bias = (w if w is None else split(w) for w in _weights(name, x, [axis], scale, bias))
    axes = tuple(a for a in range(1, x.ndim + 1) if a != axis)
    spec = Normalization(axes, epsilon, True, x.dtype)
    return normalize(spec, policy, split(x), scale, bias)[0].reshape(x.shape)


@arguments.staged(arrays=3)
def _by_batch(
    x: jax.Array, scale: Any, bias: Any, epsilon: float, last: bool, policy: Policy
) -> tuple[jax.Array, jax.Array, jax.Array]:
    name = "batch_norm"
    x, axis = arguments.real_array(x, name, "x"), _channel_axis(name, x, last)
    axes = tuple(a for a in range(x.ndim) if a != axis)
    if any(x.shape[a] == 0 for a in axes):
        raise ValueError(f"{name}: x must have an element for each channel, got {x.shape}")
    spec = Normalization(axes, epsilon, True, x.dtype)
    y, mean, variance = normalize(spec, policy, x, *_weights(name, x, [axis], scale, bias))
    return y, mean.squeeze(axes), variance.squeeze(axes)
