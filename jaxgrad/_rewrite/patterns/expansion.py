"""`jnp.tile`, `jnp.repeat` by one count, and their gradients."""

import operator

import jax
import jax.numpy as jnp

from jaxgrad._base.config import Policy
from jaxgrad._core import sharding
from jaxgrad._rewrite.candidate import Applied, Candidate
from jaxgrad._rewrite.canonical import Node, Shape, without_units
from jaxgrad._rewrite.find import Candidates, fusion
from jaxgrad._rewrite.match import Match
from jaxgrad._rewrite.pattern import Example, Guess, Phase, both_passes, pattern
from jaxgrad.ops.expansion import Expansion
from jaxgrad.ops.primitive import bind
from jaxgrad.ops.repeat import Repetition, repeat_grad_p, repeat_p
from jaxgrad.ops.tile import Tiling, tile_grad_p, tile_p

EXPANSIONS = (tile_p, repeat_p)
REDUCTIONS = (tile_grad_p, repeat_grad_p)


@pattern(
    lambda spec, x: jnp.tile(x, spec.counts),
    tile_p,
    [Example(Tiling((2,)), [(3,)])],
    needs={"tile": None},
)
def tile(m: Match) -> Guess:
    counts = tuple(map(int, m["tile"].params["reps"]))
    return (Tiling(counts),) if max(counts, default=1) > 1 else None


def _broadcast_and_merge(spec: Expansion, x: jax.Array) -> jax.Array:
    small, full = spec.views(x.shape)
    return jnp.broadcast_to(x.reshape(small), full).reshape(spec.expanded(x.shape))


def _expand(spec: Expansion, policy: Policy, x: jax.Array) -> jax.Array:
    return bind(tile_p if isinstance(spec, Tiling) else repeat_p, spec, policy, x)


@pattern(
    _broadcast_and_merge, _expand, both_passes(Repetition((2,)), (3,)), needs={"reshape": None}
)
def copies(m: Match) -> Guess:
    """Each axis of copies merges with a neighbour."""
    found = merging(m)
    return found and (found[0], found[0].reduced(found[1]))


def merging(m: Match) -> tuple[Expansion, Shape] | None:
    """The expansion, and its shape, that is a broadcast and a reshape, or their transposes."""
    if "reduce_sum" in m:
        split, axes = m["reduce_sum"].given[0], m["reduce_sum"].params["axes"]
        reshape, full, merged = split, split.shape, split.given[0].shape if split.is_view else ()
    else:
        reshape, broadcast = m.result, m["broadcast_in_dim"]
        full, merged = broadcast.shape, reshape.shape
        axes = [axis for axis, n in enumerate(broadcast.operands[0].shape) if n == 1]
        if without_units(reshape.given[0].shape) != without_units(full):
            return None
    if reshape.name != "reshape" or not 0 < len(merged) < max(
        len(full), len(reshape.given[0].shape)
    ):
        return None
    pending = [(n, axis in axes) for axis, n in reversed(list(enumerate(full))) if n != 1]
    counts, kind = [], Tiling if 0 in axes else Repetition  # Copies of a unit axis are of either.
    for size in merged:
        outer, is_copies = pending.pop() if size != 1 and pending else (1, False)
        if outer != size and pending:
            kind = Tiling if is_copies else Repetition
            outer, is_copies = max((outer, is_copies), pending.pop(), key=operator.itemgetter(1))
        counts.append(outer if is_copies else 1)
    divides = not any(map(operator.mod, merged, counts))
    return (kind(tuple(counts)), merged) if divides and max(counts) > 1 else None


def _sum(spec: Tiling, x: jax.Array) -> jax.Array:
    return jax.lax.reduce_sum(x, [axis for axis, count in enumerate(spec.counts) if count > 1])


@pattern(
    _sum,
    tile_grad_p,
    [Example(Tiling((2, 1)), [(2, 3)])],
    needs={"reduce_sum": None},
    phase=Phase.PLAIN,
    may_pay=lambda root: root.dtype.itemsize == 2,
)
def sum_of_rows(m: Match) -> Guess:
    """The gradient of a bias in half precision, which XLA widens and then adds slowly."""
    [x], axes = m.result.given, m.result.params["axes"]
    counts = tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))
    is_half = x.dtype in (jnp.bfloat16, jnp.float16) and not sharding.is_sharded([x.atom.aval])
    return (Tiling(counts), x.shape) if is_half and axes and counts[-1] == 1 < max(counts) else None


@fusion
def expansions(found: Candidates, node: Node) -> Candidate | None:
    """repeat(repeat(x)), and likewise tiles and both gradients: the counts multiply."""
    pair = found.pair(node, *EXPANSIONS, *REDUCTIONS)
    if not pair or pair[0].primitive is not pair[1].primitive:
        return None
    inner, outer, nodes = pair
    spec = type(outer.spec)(tuple(map(operator.mul, inner.spec.counts, outer.spec.counts)))
    return Candidate.of(Applied(outer.primitive, spec, inner.operands, outer.results), nodes)
