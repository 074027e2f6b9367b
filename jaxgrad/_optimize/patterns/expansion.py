"""Patterns for `jnp.tile`, for `jnp.repeat` by one count, and for their gradients."""

import operator
from collections.abc import Collection

from jax.extend.core import JaxprEqn

from jaxgrad._base.tracing import type_of
from jaxgrad._optimize.graph import Graph, Offer, Shape, View, reorders
from jaxgrad._optimize.patterns.registry import finds
from jaxgrad.ops.expansion import Expansion
from jaxgrad.ops.repeat import Repetition, repeat_grad_p, repeat_p
from jaxgrad.ops.tile import Tiling, tile_grad_p, tile_p

EXPANSIONS = (tile_p, repeat_p)
REDUCTIONS = (tile_grad_p, repeat_grad_p)


@finds(tile_p)
def tile(graph: Graph, eqn: JaxprEqn) -> Offer | None:
    """tile(x)"""
    if eqn.primitive.name != "tile" or all(count == 1 for count in eqn.params["reps"]):
        return None
    spec = Tiling(tuple(map(int, eqn.params["reps"])))
    return Offer(tile_p, spec, (graph.view(eqn.invars[0]),), (View.of(eqn.outvars[0]),))


@finds(*EXPANSIONS)
def broadcast_and_merge(graph: Graph, eqn: JaxprEqn) -> Offer | None:
    """reshape(broadcast_in_dim(x)), where each axis of copies merges with a neighbour."""
    if eqn.primitive.name != "reshape" or reorders(eqn):
        return None
    copies, result = graph.view(eqn.invars[0]), View.of(eqn.outvars[0])
    broadcast = graph.fusible_eqn(copies, "broadcast_in_dim")
    if not broadcast or reorders(broadcast) or len(result.shape) >= len(copies.shape):
        return None
    small, full = unbroadcast_shape(broadcast), copies.atom.aval.shape
    spec = _merging(full, {i for i, n in enumerate(small) if n == 1}, result.shape)
    if not spec:
        return None
    x = graph.view(broadcast.invars[0]).reshaped(spec.reduced(result.shape))
    return Offer(tile_p if isinstance(spec, Tiling) else repeat_p, spec, (x,), (result,))


@finds(*REDUCTIONS)
def split_and_sum(graph: Graph, eqn: JaxprEqn) -> Offer | None:
    """reduce_sum(reshape(dout)), the transpose of the above."""
    if eqn.primitive.name != "reduce_sum":
        return None
    split = graph.private_producer(eqn.invars[0], "reshape")
    if not split or reorders(split):
        return None
    dout, full = graph.view(split.invars[0]), type_of(split.outvars[0]).shape
    spec = _merging(full, eqn.params["axes"], dout.shape)
    if not spec or len(full) <= len(dout.shape):
        return None
    result = View(eqn.outvars[0], spec.reduced(dout.shape))
    return Offer(
        tile_grad_p if isinstance(spec, Tiling) else repeat_grad_p, spec, (dout,), (result,)
    )


@finds(*EXPANSIONS, *REDUCTIONS)
def chain(graph: Graph, eqn: JaxprEqn) -> Offer | None:
    """repeat(repeat(x)), and likewise tiles and both gradients: the counts multiply."""
    outer = graph.offer_at(eqn, *EXPANSIONS, *REDUCTIONS)
    inner = outer and graph.fusible_offer(outer.operands[0], outer.primitive)
    if not outer or not inner or inner.results[0].shape != outer.operands[0].shape:
        return None
    spec = type(outer.spec)(tuple(map(operator.mul, inner.spec.counts, outer.spec.counts)))
    return Offer(outer.primitive, spec, inner.operands, outer.results)


def unbroadcast_shape(broadcast: JaxprEqn) -> Shape:
    """The shape of a broadcast's operand, at the rank of its result."""
    axes, shape = broadcast.params["broadcast_dimensions"], type_of(broadcast.invars[0]).shape
    sizes = dict(zip(axes, shape, strict=True))
    return tuple(sizes.get(axis, 1) for axis in range(type_of(broadcast.outvars[0]).ndim))


def _merging(full: Shape, copies: Collection[int], merged: Shape) -> Expansion | None:
    """The tile or repeat that reshapes `full`, with copies along these axes, to `merged`."""
    pending = [(n, axis in copies) for axis, n in reversed(list(enumerate(full))) if n != 1]
    counts: list[int] = []
    kinds: set[type[Expansion]] = set()
    for size in merged:
        outer, outer_is_copies = pending.pop() if size != 1 else (1, False)
        if outer == size:
            counts.append(size if outer_is_copies else 1)
            continue
        inner, inner_is_copies = pending.pop() if pending else (1, False)
        if outer * inner != size or outer_is_copies == inner_is_copies:
            return None
        counts.append(outer if outer_is_copies else inner)
        kinds.add(Tiling if outer_is_copies else Repetition)
    if len(kinds) > 1 or all(count == 1 for count in counts):
        return None
    # Copies of a unit axis are of either kind. A tile's come first.
    return (kinds.pop() if kinds else Tiling if 0 in copies else Repetition)(tuple(counts))
