"""The XLA versions of the ops along edges: gathers and scatters."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._core.op import replaced
from jaxgrad._native.call import accumulator
from jaxgrad.ops.edges.spec import Edges, Outside


def _for_each_batch(f: Callable[..., jax.Array], spec: Edges, x: jax.Array, ids: jax.Array) -> Any:
    for _ in range(spec.axis):
        f = jax.vmap(f)
    return f(x, ids.reshape(spec.compact(ids)))


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(accumulator(x.dtype))


def segment_sum(spec: Edges, data: jax.Array, ids: jax.Array) -> jax.Array:
    def add(data: jax.Array, ids: jax.Array) -> jax.Array:
        rows = jnp.zeros(replaced(data.shape, 0, spec.segments), data.dtype).at[ids]
        return rows.add(
            data, mode="drop", indices_are_sorted=spec.are_sorted, wrap_negative_indices=False
        )

    return _for_each_batch(add, spec, _wide(data), ids).astype(data.dtype)


def take(spec: Edges, x: jax.Array, ids: jax.Array, outside: Outside = Outside.ZERO) -> jax.Array:
    def rows(x: jax.Array, ids: jax.Array) -> jax.Array:
        if outside is Outside.NEAREST:
            return x.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)
        fill = np.nan if outside is Outside.NAN else 0
        return x.at[ids].get(mode="fill", fill_value=fill, wrap_negative_indices=False)

    return _for_each_batch(rows, spec, x, ids)


def messages(
    spec: Edges, x: jax.Array, receivers: jax.Array, senders: jax.Array, *weights: jax.Array
) -> jax.Array:
    terms = take(spec, _wide(x), senders, spec.outside)
    for w in weights:
        terms *= _wide(w)
    return segment_sum(spec, terms, receivers).astype(x.dtype)


def masked_messages(
    spec: Edges, x: jax.Array, receivers: jax.Array, senders: jax.Array, *weights: jax.Array
) -> jax.Array:
    """A product with a mask is exact as it is, and widening the mask would hide it from XLA."""
    terms = math.prod(weights, start=take(spec, x, senders, spec.outside))
    return segment_sum(spec, terms, receivers)


def dots(
    spec: Edges, x: jax.Array, receivers: jax.Array, senders: jax.Array, y: jax.Array
) -> jax.Array:
    terms = take(spec, _wide(x), senders, spec.outside) * take(spec, _wide(y), receivers)
    summed = range(spec.axis + 1 + spec.weighted_axes, x.ndim)
    return terms.sum(tuple(summed), keepdims=True).astype(x.dtype)
