"""Derivatives for an op that is not linear, and has one kernel for each pass.

Reverse mode runs those two kernels. Forward mode and higher orders differentiate the XLA versions.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxgrad._base.config import Policy
from jaxgrad._base.tracing import allowing_types
from jaxgrad._core import sharding, taylor
from jaxgrad._core.op import OPS, Spec

# From the spec, the policy, the positions of the inputs that are asked for, the results'
# cotangents (None for a zero), the results and the inputs, to a gradient for each position.
Pullback = Callable[..., dict[int, jax.Array]]


def of_some(
    f: Callable[..., Any], positions: Sequence[int], operands: Sequence[Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """`f` as a function of its operands at these positions, and those operands."""

    def restricted(*own: jax.Array) -> Any:
        given = dict(zip(positions, own, strict=True))
        return f(*(given.get(i, x) for i, x in enumerate(operands)))

    return restricted, [operands[i] for i in positions]


def summed_to(x: jax.Array, like: jax.Array) -> jax.Array:
    """The gradient of an array like this one, from that of its broadcast."""
    axes = tuple(a for a, (m, n) in enumerate(zip(x.shape, like.shape, strict=True)) if m != n)
    return (x.sum(axes, keepdims=True) if axes else x).astype(like.dtype)


def make_smooth(forward_p: Primitive, backward_p: Primitive, pullback: Pullback) -> None:
    """`backward_p` may be given results of `forward_p`, but only to save work: its XLA version
    must not read them. It is linear in its cotangents."""
    forward, backward = OPS[forward_p], OPS[backward_p]
    # Its operands are the inputs, the results, and the tangents of the inputs in `wrt`.
    tangent_p = Primitive(f"jaxgrad_{forward.name}_jvp")
    tangent_p.multiple_results = True

    def tangent(*operands: Any, spec: Spec, wrt: tuple[int, ...], inputs: int, **_: Any) -> Any:
        f, primals = of_some(partial(forward.xla, spec), wrt, operands[:inputs])
        return list(jax.jvp(f, primals, list(operands[-len(wrt) :]))[1])

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        results, wrt = forward_p.bind(*primals, **params), _perturbed(tangents)
        own = (tangents[i] for i in wrt)
        more = {"wrt": wrt, "inputs": len(primals)}
        return results, tangent_p.bind(*primals, *results, *own, **params, **more)

    def transpose(
        cotangents: Any, *operands: Any, spec: Spec, implementation: Policy, wrt: Any, inputs: int
    ) -> Any:
        known, linear = operands[: -len(wrt)], operands[-len(wrt) :]
        wanted = {i: x.aval for i, x in zip(wrt, linear, strict=True) if ad.is_undefined_primal(x)}
        given = [None if isinstance(dy, ad.Zero) else dy for dy in cotangents]
        found = pullback(spec, implementation, [*wanted], given, known[inputs:], known[:inputs])
        gradients = (
            sharding.resharded(found[i], wanted[i]) if i in found and i in wanted else None
            for i in wrt
        )
        return [*(None for _ in known), *gradients]

    def batch(operands: Any, axes: Any, **params: Any) -> Any:
        results = jax.vmap(partial(tangent, **params), tuple(axes))(*operands)
        return results, [0] * len(results)

    def lower(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        with allowing_types(ctx.avals_in):
            return mlir.lower_fun(tangent)(ctx, *operands, **params)

    tangent_p.def_impl(partial(xla.apply_primitive, tangent_p))
    tangent_p.def_abstract_eval(lambda *avals, wrt, inputs, **_: avals[inputs : -len(wrt)])
    mlir.register_lowering(tangent_p, lower)
    batching.primitive_batchers[tangent_p] = batch
    ad.primitive_jvps[forward_p], ad.primitive_transposes[tangent_p] = jvp, transpose

    def gradient(*operands: Any, spec: Spec, **_: Any) -> Any:
        return backward.as_list(backward.xla(spec, *operands))

    def value(*operands: Any, spec: Spec, **_: Any) -> Any:
        return forward.xla(spec, *operands)

    ad.primitive_transposes[backward_p] = partial(_transpose_through, gradient)
    for primitive, f in ((tangent_p, tangent), (backward_p, gradient)):
        ad.primitive_jvps[primitive] = partial(_jvp_through, primitive, f)
    for primitive, g in ((forward_p, value), (tangent_p, tangent), (backward_p, gradient)):
        taylor.OWN_RULES[primitive] = partial(_series_through, g)


def _perturbed(tangents: Sequence[Any]) -> tuple[int, ...]:
    return tuple(i for i, dx in enumerate(tangents) if not isinstance(dx, ad.Zero))


def _jvp_through(primitive: Primitive, f: Any, primals: Any, tangents: Any, **params: Any) -> Any:
    wrt = _perturbed(tangents)
    own = [tangents[i] for i in wrt]
    _, found = jax.jvp(*of_some(partial(f, **params), wrt, primals), own)
    return primitive.bind(*primals, **params), found


def _transpose_through(f: Any, cotangents: Any, *operands: Any, **params: Any) -> Any:
    wrt = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    g, linear = of_some(partial(f, **params), wrt, operands)
    _, back = jax.vjp(g, *(ad.zeros_like_aval(x.aval) for x in linear))
    found = dict(zip(wrt, back(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return list(map(found.get, range(len(operands))))


def _series_through(f: Any, primals: Any, series: Any, **params: Any) -> Any:
    from jax.experimental import jet

    wrt = [i for i, x in enumerate(primals) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return jet.jet2(*of_some(partial(f, **params), wrt, primals), [series[i] for i in wrt])
