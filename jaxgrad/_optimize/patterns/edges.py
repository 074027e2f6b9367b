"""Patterns for sums of rows by their ids: `jax.ops.segment_sum`, the gradient of `x[ids]` or of
`jnp.take`, and message passing, in which the rows come from a gather and may be weighted."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxgrad._base.config import Choice
from jaxgrad._base.tracing import type_of
from jaxgrad._core.primitive import bind
from jaxgrad._optimize.graph import Graph, Restatement, Shape
from jaxgrad._optimize.patterns import ragged, resize  # noqa: F401 (they take their scatters first)
from jaxgrad._optimize.patterns.registry import finds
from jaxgrad._optimize.rows import Rows, rows_of
from jaxgrad.ops.edges.primitives import messages_grad_p, messages_p, segment_sum_p
from jaxgrad.ops.edges.spec import Edges, Outside


class _Gather(NamedTuple):
    rows: Rows
    x: Any
    indices: Any


def _gather(graph: Graph, atom: Any) -> _Gather | None:
    """Other readers are no obstacle, since the rows are as quick to read from where they came."""
    eqn = graph.producer(atom, "gather")
    rows = rows_of(eqn)
    return _Gather(rows, *eqn.invars) if eqn and rows else None


def _product(graph: Graph, atom: Any) -> JaxprEqn | None:
    """A real product that nothing else reads, of which neither factor is a mask."""
    eqn, dtype = graph.private_producer(atom, "mul"), atom.aval.dtype
    if not eqn or not jnp.issubdtype(dtype, jnp.floating):
        return None
    is_plain = all(
        type_of(x).dtype == dtype and jnp.dtype(bool) not in graph.origin(x)[1] for x in eqn.invars
    )
    return eqn if is_plain else None


def _weighted_axes(rows: Rows, shape: Shape) -> int | None:
    """For weights of this shape, if each edge has its own for some first axes of a row."""
    own = shape[rows.axis + len(rows.ids) :]
    if shape[rows.axis : rows.axis + len(rows.ids)] != rows.ids or len(own) != len(rows.row):
        return None
    count = max((axis + 1 for axis, n in enumerate(own) if n != 1), default=0)
    return count if own[:count] == rows.row[:count] else None


@dataclass(frozen=True)
class _SegmentSum:
    to: Rows

    def __call__(self, choice: Choice, data: jax.Array, ids: jax.Array) -> jax.Array:
        spec = Edges(self.to.axis, math.prod(self.to.ids), self.to.count)
        return bind(segment_sum_p, spec, choice, self.to.flat(data), self.to.operand(ids))


@dataclass(frozen=True)
class _Messages:
    source: Rows
    to: Rows
    weighted_axes: int = 0

    @property
    def spec(self) -> Edges:
        sizes = self.source.count, self.to.count
        return Edges(self.to.axis, *sizes, self.source.outside, self.weighted_axes)

    def __call__(
        self, choice: Choice, x: jax.Array, receivers: Any, senders: Any, *weights: jax.Array
    ) -> jax.Array:
        ends = self.to.operand(receivers), self.source.operand(senders)
        shape = self.spec.weights_shape(x, ends[0])
        full = (jnp.broadcast_to(self.to.flat(w), shape) for w in weights)
        return bind(messages_p, self.spec, choice, x, *ends, *full)


class _Dots(_Messages):
    def __call__(
        self, choice: Choice, x: jax.Array, receivers: Any, senders: Any, *y: jax.Array
    ) -> jax.Array:
        ends = self.to.operand(receivers), self.source.operand(senders)
        dots = bind(messages_grad_p, self.spec, choice, x, *ends, *y)
        return dots.reshape(*self.to.leading, *self.to.ids, *self.to.row[: self.weighted_axes])


def _is_by_counts(graph: Graph, atom: Any) -> bool:
    """Whether the ids behind it come from counts, whose kernels need no sort."""
    eqn = graph.producer(atom)
    return bool(eqn and graph.offer_at(eqn, ragged.ragged_repeat_p, ragged.ragged_repeat_grad_p))


def _scatter(graph: Graph, eqn: JaxprEqn) -> Rows | None:
    is_sum = eqn.primitive.name == "scatter-add" and graph.constant(eqn.invars[0]) == 0
    return (
        rows_of(eqn)
        if is_sum and jnp.issubdtype(type_of(eqn.invars[0]).dtype, jnp.inexact)
        else None
    )


@finds(messages_p)
def messages(graph: Graph, eqn: JaxprEqn) -> Restatement | None:
    """scatter_add(zeros, receivers, gather(x, senders) * weights), with or without the weights."""
    if not (to := _scatter(graph, eqn)):
        return None
    _, receivers, terms = eqn.invars
    if _is_by_counts(graph, eqn.outvars[0]) and _is_by_counts(graph, terms):
        return None
    product = _product(graph, terms)
    for factor, *weights in (product.invars, product.invars[::-1]) if product else [[terms]]:
        gather = _gather(graph, factor)
        axes = _weighted_axes(to, type_of(weights[0]).shape) if weights else 0
        if gather and gather.rows.is_like(to) and axes is not None:
            operands = gather.x, receivers, gather.indices, *weights
            return Restatement(_Messages(gather.rows, to, axes), operands)
    return None


@finds(segment_sum_p)
def segment_sum(graph: Graph, eqn: JaxprEqn) -> Restatement | None:
    """scatter_add(zeros, ids, data), unless the ids come from counts."""
    to = None if _is_by_counts(graph, eqn.outvars[0]) else _scatter(graph, eqn)
    return Restatement(_SegmentSum(to), (eqn.invars[2], eqn.invars[1])) if to else None


@finds(messages_grad_p)
def dots(graph: Graph, eqn: JaxprEqn) -> Restatement | None:
    """reduce_sum(gather(x, senders) * gather(y, receivers)), which is the weights' gradient."""
    product = _product(graph, eqn.invars[0]) if eqn.primitive.name == "reduce_sum" else None
    gathers = [_gather(graph, x) for x in product.invars] if product else []
    if not gathers or not gathers[0] or not gathers[1]:
        return None
    # Only the first may read anything but zero outside its array.
    source, to = sorted(filter(None, gathers), key=lambda g: g.rows.outside is Outside.ZERO)
    if to.rows.outside is not Outside.ZERO:
        return None
    axes, rank = sorted(eqn.params["axes"]), type_of(eqn.invars[0]).ndim
    kept = len(to.rows.row) - len(axes)
    if not axes or kept < 0 or axes != list(range(rank - len(axes), rank)):
        return None
    if not source.rows.is_like(to.rows):
        return None
    return Restatement(
        _Dots(source.rows, to.rows, kept), (source.x, to.indices, source.indices, to.x)
    )
