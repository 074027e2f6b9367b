"""Sums of rows by their ids: `jax.ops.segment_sum`, the gradient of `x[ids]` or of `jnp.take`, and
message passing, in which the rows come from a gather and may be weighted."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._base.config import Policy
from jaxgrad._rewrite.match import Match
from jaxgrad._rewrite.pattern import Example, Guess, Miss, Phase, pattern
from jaxgrad._rewrite.rows import IDS, ROWS, Rows
from jaxgrad.ops.edges.primitives import messages_p, segment_sum_p
from jaxgrad.ops.edges.spec import Edges, Outside
from jaxgrad.ops.primitive import bind

_OTHER_ROWS = Miss("it does not add whole rows by one id each")
_NOT_ZEROS = Miss("it adds into an array that is not zeros", "add jax.ops.segment_sum's result")


def _segment_sum(to: Rows, policy: Policy, terms: jax.Array, ids: jax.Array) -> jax.Array:
    rows = to.flat(terms)
    spec = Edges(to.axis, rows.shape[to.axis], to.count)
    return bind(segment_sum_p, spec, policy, rows, to.operand(policy, ids, rows))


@pattern(
    Rows.add,
    _segment_sum,
    [Example(ROWS, [(4, 2), IDS])],
    needs={"scatter-add": "segment_sum"},
    misses={"constant": _NOT_ZEROS}
    | dict.fromkeys(("dimension_numbers", "shape", "reference"), _OTHER_ROWS),
)
def segment_sum(m: Match) -> Guess:
    if not jnp.issubdtype(m.result.dtype, jnp.inexact):
        return Miss(f"there is no kernel for {m.result.dtype}")
    return (Rows.of(m.result),)


class _Messages(NamedTuple):
    source: Rows
    to: Rows
    weighted_axes: int = 0  # Each edge has its own weight for so many first axes of a row.


def _passing(spec: _Messages, x: jax.Array, senders: Any, receivers: Any, *w: Any) -> jax.Array:
    terms = spec.source.take(x, senders)
    return spec.to.add(terms * w[0] if w else terms, receivers)


def _messages(
    spec: _Messages, policy: Policy, x: jax.Array, senders: Any, receivers: Any, *w: Any
) -> jax.Array:
    source, to, axes = spec
    edges = Edges(to.axis, source.count, to.count, source.outside, axes)
    ends = to.operand(policy, receivers, x), source.operand(policy, senders, x)
    weights = (jnp.broadcast_to(to.flat(own), edges.weights_shape(x, ends[0])) for own in w)
    return bind(messages_p, edges, policy, x, *ends, *weights)


_GRAPH, _WEIGHTED = [(3, 2), IDS, IDS], [(3, 2), IDS, IDS, (4, 1)]
_SPEC = _Messages(ROWS, ROWS)


# The gathered rows may have other readers, since they are as quick to read from where they came.
# x's gradient is message passing too, along the reversed edges.
@pattern(
    _passing,
    _messages,
    [Example(_SPEC, _GRAPH), Example(_SPEC, _WEIGHTED), Example(_SPEC, _WEIGHTED, wrt=3)],
    needs={"gather": None},
    phase=Phase.FUSED,
    shares={"gather"},
)
def messages(m: Match) -> Guess:
    ends = m.all("gather") if m.is_gradient else [m["gather"], m["scatter-add"]]
    (source, to), (x, senders, receivers, *_) = map(Rows.of, ends), m.inputs
    # Edges from each row to itself are a repeat and its gradient, which need no sort.
    is_repeat = senders.node.source is receivers.node.source
    if is_repeat or (source.axis, source.id_axes) != (to.axis, to.id_axes):
        return None
    if m.is_gradient and to.outside is not Outside.ZERO:  # Only x may read anything else outside.
        return None
    if "mul" not in m:
        return (_Messages(source, to),)
    full, edges = m["mul"].shape, slice(to.axis, to.axis + to.id_axes)
    if m.is_gradient:
        shape = tuple(1 if a in m["reduce_sum"].params["axes"] else n for a, n in enumerate(full))
    else:
        shape = m.shape(3)
    row = shape[edges.stop :]
    count = max((axis + 1 for axis, n in enumerate(row) if n != 1), default=0)
    is_own = shape[edges.start : edges.stop + count] == full[edges.start : edges.stop + count]
    is_masked = any(y.is_mask for y in m["mul"].given)
    if is_masked or not is_own or not jnp.issubdtype(x.node.dtype, jnp.floating):
        return None
    return _Messages(source, to, count), x.shape, senders.shape, receivers.shape, shape
