"""Ways of writing JAX's own ops that XLA:CPU runs faster, with no op of ours."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxgrad._base.config import Policy
from jaxgrad._core import sharding
from jaxgrad._dispatch.survey.flow import UNFUSED
from jaxgrad._rewrite.canonical import Node, Shape, without_units
from jaxgrad._rewrite.match import Match
from jaxgrad._rewrite.pattern import Example, Guess, pattern

_THIN = 32
# Fewer random words take next to no time, however they are made.
_MANY_WORDS = 2**12
# From its bits, a normal sample takes about half so many equations to be used.
_STEPS_TO_USE = 24

# The constants of Threefry-2x32 (Salmon et al., 2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


class _Product(NamedTuple):
    summed: int  # How many leading axes.
    precision: Any = None
    dtype: Any = None


def _product(spec: _Product, a: jax.Array, b: jax.Array) -> jax.Array:
    leading = tuple(range(spec.summed))
    return lax.dot_general(a, b, ((leading, leading), ((), ())), spec.precision, spec.dtype)


def _of_matrices(spec: _Product, policy: Policy, a: jax.Array, b: jax.Array) -> jax.Array:
    rows = math.prod(a.shape[: spec.summed])
    a, b, product = a.reshape(rows, -1), b.reshape(rows, -1), spec._replace(summed=1)
    # XLA still transposes the first, so that is the narrower, unless the other is a vector.
    return _product(product, b, a).T if a.size > b.size > rows else _product(product, a, b)


@pattern(_product, _of_matrices, [Example(_Product(1), [(2, 3)] * 2)], needs={"dot_general": None})
def sum_over_leading_axes(m: Match) -> Guess:
    """A dense layer's weight gradient. XLA transposes both operands unless they are matrices."""
    params = m.result.params
    axes = params["dimension_numbers"][0][0]
    if len(without_units(m.shape(0)[: len(axes)])) < 2 or 0 not in axes or _is_sharded(m.result):
        return None
    narrow, wide = sorted(math.prod(m.shape(i)[len(axes) :]) for i in (0, 1))
    # Without a cast after it, XLA turns that order back, and then loses on such a thin product.
    if m.result.dtype.itemsize > 2 and 1 < narrow <= min(_THIN, wide // 4):
        return None
    precision = params["precision"]
    if isinstance(precision, tuple) and len(set(precision)) > 1:
        return None
    return (_Product(len(axes), precision, params["preferred_element_type"]),)


def _is_sharded(node: Node) -> bool:
    return sharding.is_sharded(x.atom.aval for x in (node, *node.given))


class _Bits(NamedTuple):
    shape: Shape
    dtype: Any


def _bits(spec: _Bits, key: jax.Array) -> jax.Array:
    draw = functools.partial(jax.random.bits, shape=spec.shape, dtype=spec.dtype)
    return functools.reduce(lambda f, _: jax.vmap(f), key.shape, draw)(key)


def _threefry(spec: _Bits, policy: Policy, key: jax.Array) -> jax.Array:
    """Each word is the hash of its own position, with both halves of that folded together."""
    words, new_axes = jax.random.key_data(key), range(key.ndim, key.ndim + len(spec.shape))
    first, second = (lax.expand_dims(words[..., i], new_axes) for i in (0, 1))
    schedule = first, second, first ^ second ^ _PARITY
    positions = lax.iota(np.uint32, math.prod(spec.shape)).reshape((1,) * key.ndim + spec.shape)
    a, b = first, positions + second
    for i in range(1, 6):
        for bits in _ROTATIONS[1 - i % 2]:
            a += b
            b = (b << bits | b >> (32 - bits)) ^ a
        a, b = a + schedule[i % 3], b + schedule[(i + 1) % 3] + np.uint32(i)
    return (a ^ b).astype(spec.dtype)


def _is_broadcast(bits: Node) -> bool:
    """Whether the bits, or what is soon made of them element by element, fill a larger array."""
    reached, size = {bits.source}, bits.size
    for _ in range(_STEPS_TO_USE):
        made = {y for x in reached for y in x.readers if y.name and y.name not in UNFUSED}
        if any(y.size > size for y in made):
            return True
        reached = {y for y in made if y.size == size}
    return False


_KEY = jax.random.key_dtype("threefry2x32")


@pattern(
    _bits, _threefry, [Example(_Bits((2,), np.uint32), [((), _KEY)])], needs={"random_bits": None}
)
def random_bits(m: Match) -> Guess:
    """JAX runs Threefry's rounds on a CPU as a loop over whole arrays. Written out, they fuse."""
    bits: Any = m.result
    with bits.eqn.ctx.manager:  # The setting that it was traced under decides its bits.
        is_plain = jax.threefry_partitionable.value and bits.given[0].dtype == _KEY
    if not is_plain or bits.params["bit_width"] > 32 or _is_sharded(bits):
        return None
    # If they are broadcast, XLA would fuse the rounds into every copy.
    if not _MANY_WORDS <= bits.size < 2**32 or _is_broadcast(bits):
        return None
    return (_Bits(tuple(bits.params["shape"]), bits.dtype),)
