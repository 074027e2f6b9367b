"""Ways of writing JAX's own ops that XLA:CPU runs faster, with no op of ours."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgrad._base.config import Choice
from jaxgrad._base.tracing import type_of
from jaxgrad._core import sharding
from jaxgrad._optimize.graph import Graph, Restatement
from jaxgrad._optimize.patterns.registry import finds

# Fewer random words take next to no time, however they are made.
_MANY_WORDS = 2**12

# The constants of Threefry-2x32 (Salmon et al., 2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


@dataclass(frozen=True)
class _FlatProduct:
    summed: int  # How many leading axes.
    precision: Any
    dtype: Any

    def __call__(self, choice: Choice, a: jax.Array, b: jax.Array) -> jax.Array:
        rows = math.prod(a.shape[: self.summed])
        product = lax.dot_general(
            a.reshape(rows, -1),
            b.reshape(rows, -1),
            (((0,), (0,)), ((), ())),
            self.precision,
            self.dtype,
        )
        return product.reshape(*a.shape[self.summed :], *b.shape[self.summed :])


@finds()
def sum_over_leading_axes(graph: Graph, eqn: JaxprEqn) -> Restatement | None:
    """A dense layer's weight gradient. XLA transposes both operands unless they are matrices."""
    if eqn.primitive.name != "dot_general" or sharding.is_sharded(map(type_of, eqn.invars)):
        return None
    summed, batch = eqn.params["dimension_numbers"]
    leading = tuple(range(len(summed[0])))
    if len(leading) < 2 or any(batch) or any(tuple(axes) != leading for axes in summed):
        return None
    flat = _FlatProduct(len(leading), eqn.params["precision"], eqn.params["preferred_element_type"])
    return Restatement(flat, tuple(eqn.invars))


@dataclass(frozen=True)
class _Threefry:
    shape: tuple[int, ...]
    dtype: Any

    def __call__(self, choice: Choice, key: jax.Array) -> jax.Array:
        """Each word is the hash of its own position, with both halves of that folded together."""
        words = jax.random.key_data(key)
        first, second = (
            lax.expand_dims(words[..., i], range(key.ndim, key.ndim + len(self.shape)))
            for i in (0, 1)
        )
        schedule = first, second, first ^ second ^ _PARITY
        positions = lax.iota(np.uint32, math.prod(self.shape)).reshape((1,) * key.ndim + self.shape)
        a, b = first, positions + second
        for i in range(1, 6):
            for bits in _ROTATIONS[1 - i % 2]:
                a += b
                b = (b << bits | b >> (32 - bits)) ^ a
            a, b = a + schedule[i % 3], b + schedule[(i + 1) % 3] + np.uint32(i)
        return (a ^ b).astype(self.dtype)


@finds()
def random_bits(graph: Graph, eqn: JaxprEqn) -> Restatement | None:
    """JAX runs Threefry's rounds on a CPU as a loop over whole arrays. Written out, they fuse."""
    if eqn.primitive.name != "random_bits":
        return None
    with eqn.ctx.manager:  # The setting that it was traced under decides its bits.
        if not jax.threefry_partitionable.value:
            return None
    key, result = type_of(eqn.invars[0]), type_of(eqn.outvars[0])
    if key.dtype != jax.random.key_dtype("threefry2x32") or eqn.params["bit_width"] > 32:
        return None
    if not _MANY_WORDS <= result.size < 2**32 or sharding.is_sharded([key, result]):
        return None
    return Restatement(_Threefry(tuple(eqn.params["shape"]), result.dtype), tuple(eqn.invars))
