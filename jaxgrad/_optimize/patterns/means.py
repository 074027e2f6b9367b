"""Patterns for pooling that is written as a mean over a reshape, by hand or by equinox."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from jaxgrad._base.config import Choice
from jaxgrad._base.tracing import type_of
from jaxgrad._core import sharding
from jaxgrad._core.primitive import bind
from jaxgrad._optimize.chains import Link, chain_to
from jaxgrad._optimize.graph import Graph, Offer, Restatement, Shape, View, reorders
from jaxgrad._optimize.patterns import expansion, pool
from jaxgrad._optimize.patterns.registry import finds
from jaxgrad.ops.pool.primitives import avg_pool_grad_p, avg_pool_p
from jaxgrad.ops.pool.windows import Pooling, Windows
from jaxgrad.ops.resize.bands import Band, Resizing
from jaxgrad.ops.resize.primitives import resize_p

# What equinox names the equations of its adaptive pooling.
_SCOPE = "AdaptivePool"


@finds(avg_pool_p)
def mean_over_reshape(graph: Graph, eqn: JaxprEqn) -> Offer | None:
    """reduce_sum(reshape(x)) / count, where the reshape splits axes into runs."""
    view = graph.view(eqn.invars[0]) if eqn.primitive.name == "div" else None
    sums = view and graph.fusible_offer(view, expansion.repeat_grad_p)
    if not sums or type_of(eqn.outvars[0]).size != math.prod(sums.results[0].shape):
        return None
    result = View(eqn.outvars[0], sums.results[0].shape)
    return _pooling(graph, avg_pool_p, sums.spec.counts, eqn, sums.operands[0], result)


@finds(avg_pool_grad_p)
def its_gradient(graph: Graph, eqn: JaxprEqn) -> Offer | None:
    """repeat(dout / count)"""
    copies = graph.offer_at(eqn, expansion.repeat_p) if graph.is_backward(eqn) else None
    division = copies and graph.fusible_eqn(copies.operands[0], "div")
    if not copies or not division:
        return None
    if type_of(division.invars[0]).shape != type_of(division.outvars[0]).shape:
        return None
    dout = graph.view(division.invars[0]).reshaped(copies.operands[0].shape)
    return _pooling(graph, avg_pool_grad_p, copies.spec.counts, division, dout, copies.results[0])


def _pooling(
    graph: Graph, primitive: Primitive, runs: Shape, division: JaxprEqn, x: View, result: View
) -> Offer | None:
    if graph.constant(division.invars[1]) != math.prod(runs):
        return None
    counts = map(min, x.shape, result.shape)
    windows = [Windows(n * run, n, run, run) for n, run in zip(counts, runs, strict=True)]
    # A whole axis is a plain sum, as in a norm over groups of channels.
    if any(w.count == 1 < w.window for w in windows):
        return None
    return pool.over_windows(primitive, windows, x, result, math.prod(runs))


@dataclass(frozen=True)
class _Bins(Band):
    """equinox's: they lie side by side, and the longer ones come first."""

    only_picks = False

    @property
    def taps(self) -> int:
        return -(-self.size // self.count)

    def terms(self, xp: Any) -> tuple[Any, Any]:
        (short, longer), j = divmod(self.size, self.count), xp.arange(self.count)[:, None]
        lengths, k = short + (j < longer), xp.arange(self.taps)
        indices = j * short + xp.minimum(j, longer) + k
        return xp.minimum(indices, self.size - 1), (k < lengths) / lengths


@dataclass(frozen=True)
class _Binned:
    bins: tuple[tuple[int, _Bins], ...]  # In the order of their axes.
    order: tuple[int, ...]

    def __call__(self, choice: Choice, x: jax.Array) -> jax.Array:
        bins = dict(self.bins)
        if any(own.size % own.count for own in bins.values()):
            y = bind(resize_p, Resizing(tuple(bins), tuple(bins.values())), choice, x)
        else:
            sizes = list(enumerate(x.shape))[min(bins) : max(bins) + 1]
            windows = (Windows.adaptive(n, bins[a].count if a in bins else n) for a, n in sizes)
            y = bind(avg_pool_p, Pooling(min(bins), tuple(windows)), choice, x)
        return y.transpose(self.order)


def _even_bins(graph: Graph, eqn: JaxprEqn | None) -> Link | None:
    """A mean over equal runs of the last axis, or over no axis at all."""
    if not eqn or eqn.primitive.name != "div":
        return None
    if not (total := graph.private_producer(eqn.invars[0], "reduce_sum")):
        return None
    order, run = tuple(range(type_of(eqn.outvars[0]).ndim)), graph.constant(eqn.invars[1])
    if not total.params["axes"]:
        return Link(total.invars[0], order) if run == 1 else None
    split = graph.private_producer(total.invars[0], "reshape")
    if not split or reorders(split) or tuple(total.params["axes"]) != (len(order),):
        return None
    shape, (*leading, count) = type_of(split.invars[0]).shape, type_of(eqn.outvars[0]).shape
    is_mean = run is not None and shape == (*leading, count * run)
    return Link(split.invars[0], order, order[-1], _Bins(shape[-1], count)) if is_mean else None


def _bins(graph: Graph, eqn: JaxprEqn) -> Link | None:
    """The same, or such means of the two parts of an axis, joined."""
    if eqn.primitive.name != "concatenate":
        return _even_bins(graph, eqn)
    shape, parts = type_of(eqn.outvars[0]).shape, []
    for means in eqn.invars:
        last = graph.private_producer(means, "div")
        part = last and chain_to(graph, last, _even_bins)
        cut = part and graph.private_producer(part.x, "slice")
        if not part or not cut or list(part.actions) != [part.order[-1]] or cut.params["strides"]:
            return None
        parts.append((cut, part.order, part.actions[part.order[-1]]))
    if len(parts) != 2 or eqn.params["dimension"] != len(shape) - 1:
        return None
    (head, order, longer), (tail, same_order, shorter) = parts
    x, axis = head.invars[0], order[-1]
    whole = _Bins(type_of(x).shape[axis], shape[-1])
    is_whole = (
        tail.invars[0] is x
        and order == same_order
        and shape[:-1] == tuple(np.take(type_of(x).shape, order[:-1]))
        and [cut.params["start_indices"][axis] for cut in (head, tail)] == [0, longer.size]
        and longer.size + shorter.size == whole.size
        and longer.taps == shorter.taps + 1
    )
    return Link(x, order, axis, whole, reads=2) if is_whole else None


@finds(avg_pool_p, resize_p)
def adaptive_pooling(graph: Graph, eqn: JaxprEqn) -> Restatement | None:
    """equinox pools one axis after another, and moves each to the end for that."""
    result = type_of(eqn.outvars[0])
    if _SCOPE not in str(eqn.source_info.name_stack) or sharding.is_sharded([result]):
        return None
    x, order, actions = chain_to(graph, eqn, _bins)
    bins = {axis: own for axis, own in sorted(actions.items()) if own.size != own.count}
    if (
        not bins
        or max(bins) - min(bins) >= pool.MAX_AXES
        or not jnp.issubdtype(result.dtype, jnp.floating)
    ):
        return None
    return Restatement(_Binned(tuple(bins.items()), order), (x,))
