"""Turns an offer or a restatement into equations, unless that would change a type."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, Var

from jaxgrad._base.config import Choice
from jaxgrad._base.tracing import type_of
from jaxgrad._core import plain, sharding
from jaxgrad._core.decision import has_kernel_for
from jaxgrad._core.op import OPS
from jaxgrad._optimize.graph import Offer, Restatement, Shape, without_units

# The scope of the equations that the rewrite puts in, which tells them from direct calls.
SCOPE = "jaxgrad.rewritten"


def operand_types(offer: Offer) -> list[ShapedArray] | None:
    """The types that the op would be given, or None if it cannot stand in."""
    types = _types_of(offer)
    return types and types[: len(offer.operands)]


def emit(offer: Offer, choice: Choice, at: JaxprEqn) -> list[JaxprEqn]:
    """The equations for an offer that can stand in, with the source and the context of `at`."""

    def reshape(x: Any, y: Any) -> JaxprEqn:
        placed = y.aval.sharding if sharding.is_sharded([y.aval]) else None
        params = {"new_sizes": y.aval.shape, "dimensions": None, "sharding": placed}
        return at.replace([x], [y], lax.reshape_p, params)

    if offer.spec.is_identity:
        return [reshape(offer.operands[0].atom, offer.results[0].atom)]
    atoms, types = [view.atom for view in offer.operands + offer.results], _types_of(offer) or []
    own = [x if x.aval.shape == t.shape else Var(t) for x, t in zip(atoms, types, strict=True)]
    n, pairs = len(offer.operands), list(zip(atoms, own, strict=True))
    primitive, params = offer.primitive, {"spec": offer.spec, "implementation": choice}
    if choice == "plain":
        call = jax.jit(lambda *operands: plain.traced(OPS[offer.primitive], offer.spec, operands))
        with at.ctx.manager:
            [traced] = jax.make_jaxpr(call)(*types[:n]).eqns
        primitive, params = traced.primitive, traced.params
    return [
        *(reshape(atom, operand) for atom, operand in pairs[:n] if atom is not operand),
        _marked(at).replace(own[:n], own[n:], primitive, params),
        *(reshape(result, atom) for atom, result in pairs[n:] if atom is not result),
    ]


def restated(restatement: Restatement, choice: Choice, at: JaxprEqn) -> JaxprEqn | None:
    """One `jit` equation for the restatement, if it gives the type of `at`."""
    types = tuple(x.aval for x in restatement.operands)
    with at.ctx.manager:
        [traced] = _tracer(restatement.f, choice)(*types).eqns
    if _essence(traced.outvars[0].aval) != _essence(type_of(at.outvars[0])):
        return None
    operands = list(restatement.operands)
    return _marked(at).replace(operands, at.outvars, traced.primitive, traced.params)


def is_restated(eqn: JaxprEqn) -> bool:
    return (
        eqn.primitive.name == "jit"
        and eqn.params["name"] == "restated"
        and is_marked(eqn.source_info)
    )


def is_marked(source: Any) -> bool:
    return SCOPE in str(source.name_stack)


def _marked(at: JaxprEqn) -> JaxprEqn:
    source = at.source_info
    return at.replace(source_info=source.replace(name_stack=source.name_stack.extend(SCOPE)))


@functools.lru_cache(maxsize=4096)
def _tracer(f: Callable[..., Any], choice: Choice) -> Callable[..., Any]:
    def restated(*operands: jax.Array) -> jax.Array:
        return f(choice, *operands)

    return jax.make_jaxpr(jax.jit(restated))


def _types_of(offer: Offer) -> list[ShapedArray] | None:
    sides = (
        tuple((v.atom.aval, v.shape) for v in side) for side in (offer.operands, offer.results)
    )
    return _types(offer.primitive, offer.spec, *sides)


@functools.lru_cache(maxsize=4096)
def _types(
    primitive: Primitive,
    spec: Any,
    operands: tuple[tuple[ShapedArray, Shape], ...],
    results: tuple[tuple[ShapedArray, Shape], ...],
) -> list[ShapedArray] | None:
    """The types of the views, if the primitive takes those operands and gives those results."""
    op = OPS[primitive]
    views = [_reshaped(*view) for view in operands + results]
    types = [aval for aval in views if aval is not None]
    if len(types) < len(views) or not has_kernel_for(types[0].dtype, op.computes):
        return None
    taken, wanted = types[: len(operands)], types[len(operands) :]
    if not _are_aligned(spec, taken):
        return None
    given = op.as_list(op.types(spec, *taken))
    return types if list(map(_essence, given)) == list(map(_essence, wanted)) else None


def _essence(aval: ShapedArray) -> tuple[Any, ...]:
    placement = aval.memory_space, sharding.partitions(aval), aval.manual_axis_type
    return aval.shape, aval.dtype, aval.weak_type, placement


def _reshaped(aval: ShapedArray, shape: Shape) -> ShapedArray | None:
    """A sharded array only gains and loses unit axes, which moves nothing between devices."""
    if sharding.has_pending_reduction(aval) or 0 in aval.shape:
        return None
    if aval.shape == shape:
        return aval
    if sharding.is_sharded([aval]) and without_units(aval.shape) != without_units(shape):
        return None
    entries = (e for n, e in zip(aval.shape, sharding.partitions(aval), strict=True) if n != 1)
    spec = jax.P(*(None if n == 1 else next(entries, None) for n in shape))
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=spec))


def _are_aligned(spec: Any, operands: list[ShapedArray]) -> bool:
    """Whether the operands are as `bind` would leave them, and each shard can go on alone."""
    entries = sharding.common_partitions(operands)
    return entries == sharding.kept_partitions(spec, operands) and all(
        sharding.partitions(aval) == tuple(sharding.following(aval.shape, entries))
        and aval.manual_axis_type == operands[0].manual_axis_type
        for aval in operands
    )
