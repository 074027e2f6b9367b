"""Says why the rewrite left an op of one of our kinds alone, and what a user can do about it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxgrad._base.tracing import type_of
from jaxgrad._core import decision, sharding
from jaxgrad._core.decision import Route, has_kernel_for
from jaxgrad._core.op import OPS
from jaxgrad._optimize.emit import is_marked, operand_types, restated
from jaxgrad._optimize.graph import Graph, Offer, Restatement
from jaxgrad._optimize.patterns.pool import MAX_AXES
from jaxgrad._optimize.placement import Placement, own_equations
from jaxgrad._optimize.rows import rows_of
from jaxgrad.ops.conv import layouts
from jaxgrad.ops.multiply.primitives import multiply_p


class Miss(NamedTuple):
    op: str
    types: list[ShapedArray]  # The operands', and last one result's.
    source: Any
    reason: str
    hint: str | None = None


_SHARDED = "it works along a sharded axis", "shard only the batch axis"

_HINTS = {
    decision.AUTOMATIC: "use explicit sharding or shard_map",
    decision.MIXES: _SHARDED[1],
}

# The primitives that are worth a word even where no pattern fits.
_KINDS = {
    "conv_general_dilated": "conv",
    "reduce_window": "pool",
    "reduce_window_max": "max_pool",
    "reduce_window_min": "max_pool",
    "reduce_window_sum": "avg_pool",
    "scatter-add": "segment_sum",
    "select_and_scatter_add": "max_pool_grad",
}


def hint_for(route: Route) -> str | None:
    if route.call is None and route.basis == "rule":
        return "jaxgrad.tune(f, *args) tries the kernel, and keeps it if it wins"
    return _HINTS.get(route.reason)


def among(
    eqns: Iterable[JaxprEqn],
    graph: Graph,
    declined: Mapping[JaxprEqn, Restatement],
    placement: Placement,
) -> Iterator[Miss]:
    """`eqns` are those of the graph that stay as they are."""
    for eqn in eqns:
        offer = graph.offers.get(eqn.outvars[0])
        parts = offer.parts if offer else ()
        offer = next((part for part in parts if part.results[0].atom in eqn.outvars), offer)
        if eqn.primitive in OPS or is_marked(eqn.source_info):
            continue
        if eqn in declined:
            yield from _declined_restatement(declined[eqn], eqn, placement)
        elif offer:
            # XLA fuses products, and a program has hundreds. Only their gradients are of note.
            if offer.primitive is not multiply_p and not _is_absorbed(offer, graph):
                yield _declined_offer(offer, eqn, placement)
        elif eqn.primitive.name in _KINDS:
            yield _miss(eqn, *_why_unmatched(eqn, graph))
        elif eqn.primitive.name.startswith("custom_"):
            yield from _within_custom_rule(eqn)


def _miss(eqn: JaxprEqn, reason: str, hint: str | None) -> Miss:
    return Miss(_KINDS[eqn.primitive.name], _types(eqn), eqn.source_info, reason, hint)


def _types(eqn: JaxprEqn) -> list[ShapedArray]:
    return [type_of(x) for x in (*eqn.invars, eqn.outvars[0])]


def _is_absorbed(offer: Offer, graph: Graph) -> bool:
    """Whether it is only a part of the op that reads it, as a filter's reversal is."""
    result = offer.results[0].atom
    readers = graph.readers[result]
    if len(readers) != 1 or not readers[0].outvars:
        return False
    if readers[0].primitive.name == "conv_general_dilated":
        return readers[0].invars[1] is result
    outer = graph.offers.get(readers[0].outvars[0])
    return outer is not None and all(view.atom is not result for view in outer.operands)


def _declined_offer(offer: Offer, at: JaxprEqn, placement: Placement) -> Miss:
    op, types = OPS[offer.primitive], [type_of(v.atom) for v in offer.operands + offer.results]
    why: tuple[str, str | None]
    if operand_types(offer):
        route = placement.route(offer)
        why = route.reason, hint_for(route)
        if placement.choice == "xla":
            why = "the default implementation is 'xla'", "leave the default at 'auto'"
        elif route.call:
            why = "XLA can fuse it with its neighbours", None
    elif not has_kernel_for(types[0].dtype, op.computes):
        why = f"there is no kernel for {types[0].dtype}", None
    else:
        why = _SHARDED if sharding.is_sharded(types) else ("its result's type would change", None)
    return Miss(op.name, types, at.source_info, *why)


def _declined_restatement(
    restatement: Restatement, at: JaxprEqn, placement: Placement
) -> Iterator[Miss]:
    call = restated(restatement, "auto", at)
    for eqn in own_equations(call)[-1:] if call else ():
        route, name = placement.route_within(restatement, at, eqn), OPS[eqn.primitive].name
        yield Miss(name, _types(eqn), at.source_info, route.reason, hint_for(route))


def _why_unmatched(eqn: JaxprEqn, graph: Graph) -> tuple[str, str | None]:
    name, params, x = eqn.primitive.name, eqn.params, type_of(eqn.invars[0])
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return f"there is no kernel for {x.dtype}", None
    if name == "conv_general_dilated":
        return str(layouts.read(eqn)), _SHARDED[1] if sharding.is_sharded([x]) else None
    if name == "reduce_window":
        return (
            "JAX does not know its reduction as a sum or a maximum",
            "reduce with lax.add from 0.0, or with lax.max from -inf",
        )
    if name == "reduce_window_min":
        return "there are kernels for maxima alone", "negate the maximum of the negated array"
    if sharding.is_sharded([x]):
        return "its arrays are explicitly sharded", "call it inside shard_map"
    if name == "scatter-add":
        if rows_of(eqn) and graph.constant(eqn.invars[0]) != 0:
            return "it adds into an array that is not zeros", "add jax.ops.segment_sum's result"
        return "it does not add whole rows by one id each", None
    if max(params.get("base_dilation", [1])) > 1:
        return "its input is dilated", None
    if name == "reduce_window_sum" and max(params["window_dilation"]) > 1:
        return "its windows are dilated", None
    pooled = [axis for axis, n in enumerate(params["window_dimensions"]) if n != 1]
    if pooled and pooled[-1] - pooled[0] >= MAX_AXES:
        return f"its windows span over {MAX_AXES} axes", "pool a few neighbouring axes at a time"
    return "its padding is negative, or fills a window", "pad or slice before pooling"


def _within_custom_rule(call: JaxprEqn) -> Iterator[Miss]:
    for body in jaxprs_in_params(call.params):
        for eqn in body.eqns:
            if eqn.primitive.name in _KINDS:
                yield _miss(
                    eqn,
                    "it is inside a function with a custom derivative",
                    "put jaxgrad.jit on that function, under its custom_jvp or custom_vjp",
                )
            yield from _within_custom_rule(eqn)
