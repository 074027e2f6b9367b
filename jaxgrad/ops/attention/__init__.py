"""`jax.nn.dot_product_attention`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgrad._base import arguments
from jaxgrad._base.config import Implementation, Policy, resolve
from jaxgrad._native.call import accumulator
from jaxgrad.ops.attention.primitives import ENDLESS, Attention, attention_p
from jaxgrad.ops.primitive import bind

__all__ = ["dot_product_attention"]

_NAME = "dot_product_attention"
# The score that `jax.nn` gives a masked key.
_FILL = float(np.float32(-0.7 * float(np.finfo(np.float32).max)))


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | Sequence[int] | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """``softmax(scale * query . key + bias) . value``, as `jax.nn.dot_product_attention`.

    The kernel never builds the scores, so its memory is linear in the lengths. Scores, weights and
    sums are carried in float32 at least. As in JAX, a query whose keys are all masked gets the mean
    of the values.

    Args:
      query: (batch, T, heads, depth). The batch axis may be left out, here and below.
      key: (batch, S, groups, depth), where the groups divide the heads.
      value: (batch, S, groups, any depth).
      bias: broadcasts to (batch, heads, T, S).
      mask: booleans that broadcast likewise, and are True where a query sees a key.
      scale: a scalar, by default ``1 / sqrt(depth)``.
      is_causal: whether query t sees only the keys up to t.
      query_seq_lengths: (batch,) integers. Queries past these give zeros.
      key_value_seq_lengths: (batch,) integers. Keys past these are masked.
      local_window_size: how far back and ahead a query sees, as one integer or two.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      An array like ``query``, with the depth of ``value``.

    Examples:
      >>> q, v = jnp.zeros((3, 1, 1)), jnp.array([2.0, 4.0, 6.0]).reshape(3, 1, 1)
      >>> jaxgrad.dot_product_attention(q, q, v, is_causal=True).ravel()[:2]
      Array([2., 3.], dtype=float32)
    """
    window = (ENDLESS,) * 2
    if local_window_size is not None:
        sides = arguments.integers(local_window_size, _NAME, "local_window_size")
        if len(sides) not in (1, 2):
            raise ValueError(f"{_NAME}: local_window_size must have 1 or 2 entries, got {sides}")
        window = (max(min(sides[0], ENDLESS), -ENDLESS), max(min(sides[-1], ENDLESS), -ENDLESS))
    if arguments.flag(is_causal, _NAME, "is_causal"):
        window = (window[0], min(window[1], 0))
    is_traced = isinstance(scale, jax.core.Tracer)
    factor = None if scale is None else 1.0 if is_traced else arguments.real(scale, _NAME, "scale")
    required = {"query": query, "key": key, "value": value}
    optional = {
        "bias": bias,
        "mask": mask,
        "query_seq_lengths": _as_array(query_seq_lengths),
        "key_value_seq_lengths": _as_array(key_value_seq_lengths),
        "scale": scale if is_traced else None,
    }
    return _attend(
        *(arguments.array(x, _NAME, name) for name, x in required.items()),
        *(arguments.optional_array(x, _NAME, name) for name, x in optional.items()),
        factor,
        window,
        resolve(implementation),
    )


def _as_array(lengths: Any) -> Any:
    return jnp.asarray(lengths) if isinstance(lengths, list | tuple) else lengths


def _checked(x: jax.Array, name: str, shape: Sequence[Any], broadcasts: bool = False) -> jax.Array:
    """With four axes. None stands for any size."""
    full = (1,) * (4 - x.ndim) + x.shape
    fits = (
        m is None or m == n or (broadcasts and n == 1) for m, n in zip(shape, full, strict=True)
    )
    if x.ndim > 4 or (x.ndim < 3 and not broadcasts) or not all(fits):
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        verb = "broadcast to" if broadcasts else "have"
        raise ValueError(f"{_NAME}: {name} must {verb} the shape ({wanted}), got {x.shape}")
    return lax.expand_dims(x, range(4 - x.ndim))


def _before(lengths: jax.Array, name: str, batch: int, count: int, axis: int) -> jax.Array:
    """A mask of five axes."""
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        given = f"{lengths.dtype} of shape {lengths.shape}"
        raise ValueError(f"{_NAME}: {name} must be integers of shape ({batch},), got {given}")
    places = lax.broadcasted_iota(jnp.int32, [count if a == axis else 1 for a in range(5)], axis)
    return places < lax.expand_dims(lengths, range(1, 5))


@arguments.staged(arrays=8)
def _attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: Any,
    mask: Any,
    query_lengths: Any,
    key_lengths: Any,
    traced_scale: Any,
    scale: float | None,
    window: tuple[int, int],
    policy: Policy,
) -> jax.Array:
    q = _checked(arguments.real_array(query, _NAME, "query"), "query", [None] * 4)
    batch, queries, heads, depth = q.shape
    k = _checked(arguments.real_array(key, _NAME, "key"), "key", (batch, None, None, depth))
    _, keys, groups, _ = k.shape
    v = _checked(arguments.real_array(value, _NAME, "value"), "value", (batch, keys, groups, None))
    for name, x in (("key", k), ("value", v)):
        if x.dtype != q.dtype:
            raise TypeError(f"{_NAME}: {name} must have query's dtype {q.dtype}, got {x.dtype}")
    if groups == 0 or heads % groups:
        raise ValueError(f"{_NAME}: key's {groups} heads must divide query's {heads}")
    if depth == 0:
        raise ValueError(f"{_NAME}: query must have a depth of at least 1, got {query.shape}")

    def grouped(x: jax.Array) -> jax.Array:
        parts = (1, 1) if x.shape[2] == 1 else (groups, x.shape[2] // groups)
        return x.reshape(*x.shape[:2], *parts, x.shape[3])

    def of_scores(x: jax.Array, name: str) -> jax.Array:
        return grouped(_checked(x, name, (batch, heads, queries, keys), True).swapaxes(1, 2))

    rest, dtype = [], q.dtype
    if bias is not None:
        bias = arguments.real_array(bias, _NAME, "bias")
        rest.append(
            of_scores(bias if bias.dtype == dtype else bias.astype(accumulator(dtype)), "bias")
        )
    if mask is not None:
        if mask.dtype != bool:
            raise TypeError(f"{_NAME}: mask must be boolean, got {mask.dtype}")
        rest.append(of_scores(mask, "mask"))
    if key_lengths is not None:
        rest.append(_before(key_lengths, "key_value_seq_lengths", batch, keys, 4))
    if traced_scale is not None:
        if traced_scale.size != 1:
            raise ValueError(f"{_NAME}: scale must be a scalar, got the shape {traced_scale.shape}")
        q, k = (x.astype(accumulator(dtype)) for x in (q, k))
        q *= arguments.real_array(traced_scale, _NAME, "scale").reshape(()).astype(q.dtype)
    if query_lengths is not None:
        is_query = _before(query_lengths, "query_seq_lengths", batch, queries, 1)
        rest.append(is_query)

    scale = 1 / math.sqrt(depth) if scale is None else scale
    spec = Attention(5, 1, dtype, scale, _FILL, window, bias is not None)
    out, _ = bind(attention_p, spec, policy, *map(grouped, (q, k, v)), *rest)
    out = out if query_lengths is None else jnp.where(is_query, out, 0)
    return out.reshape(*query.shape[:-1], v.shape[-1])
