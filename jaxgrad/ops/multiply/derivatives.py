"""The derivatives of multiply's three primitives, which are closed under them.

Below, c(x) is x or its conjugate. Cotangents follow JAX, which pairs a cotangent r with a tangent t
as Re(sum(r * t)).
"""

import itertools
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal
from jax.extend.core import JaxprEqn
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from jaxgrad._base.config import Policy
from jaxgrad._core import sharding, taylor
from jaxgrad.ops.multiply.primitives import (
    Product,
    Sums,
    Term,
    is_complex,
    multiply_grad_p,
    multiply_p,
    multiply_tangent_p,
)
from jaxgrad.ops.primitive import bind


def _total(parts: Sequence[Any], like: jax.Array) -> Any:
    """The sum of the tangents that are not None."""
    present = [part for part in parts if part is not None]
    return reduce(lax.add, present) if present else ad.Zero(jax.typeof(like).to_tangent_aval())


def _tangent(spec: Product, policy: Policy, x: Any, y: Any, dx: Any, dy: Any) -> jax.Array | None:
    if isinstance(dx, ad.Zero):
        return None if isinstance(dy, ad.Zero) else bind(multiply_p, spec, policy, x, dy)
    if isinstance(dy, ad.Zero):
        return bind(multiply_p, spec, policy, dx, y)
    return bind(multiply_tangent_p, spec, policy, x, y, dx, dy)


def _multiply_jvp_rule(
    primals: Any, tangents: Any, *, spec: Product, implementation: Policy
) -> Any:
    result = bind(multiply_p, spec, implementation, *primals)
    return result, _total([_tangent(spec, implementation, *primals, *tangents)], result)


def _multiply_tangent_jvp_rule(
    primals: Any, tangents: Any, *, spec: Product, implementation: Policy
) -> Any:
    (x, y, dx, dy), (tx, ty, tdx, tdy) = primals, tangents
    result = bind(multiply_tangent_p, spec, implementation, *primals)
    first = _tangent(spec, implementation, dx, y, tdx, ty)
    return result, _total([first, _tangent(spec, implementation, x, dy, tx, tdy)], result)


def _multiply_grad_jvp_rule(
    primals: Any, tangents: Any, *, spec: Sums, implementation: Policy
) -> Any:
    (dout, *factors), (ddout, *dfactors) = primals, tangents
    results = bind(multiply_grad_p, spec, implementation, *primals)
    absent = [None] * len(results)
    by_dout = (
        absent
        if isinstance(ddout, ad.Zero)
        else bind(multiply_grad_p, spec, implementation, ddout, *factors)
    )
    wanted = [
        None if isinstance(d, ad.Zero) else (t, d)
        for t, d in zip(spec.terms, dfactors, strict=True)
    ]
    by_factor = _wanted_sums(implementation, dout, wanted)
    return results, [
        _total(parts, like) for *parts, like in zip(by_dout, by_factor, results, strict=True)
    ]


def _wanted_sums(
    policy: Policy, dout: jax.Array, wanted: Sequence[tuple[Term, jax.Array] | None]
) -> list[Any]:
    """One call for the (term, factor) pairs that are wanted, and None for the others."""
    pairs = [pair for pair in wanted if pair is not None]
    if not pairs:
        return [None] * len(wanted)
    terms, factors = zip(*pairs, strict=True)
    results = iter(bind(multiply_grad_p, Sums(terms), policy, dout, *factors))
    return [None if pair is None else next(results) for pair in wanted]


# The operands are (x, y), or (x, y, dx, dy) for a tangent. Either way, each is multiplied by the
# one in the mirrored place, so one rule serves both.
@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(spec: Product, policy: Policy, *operands: jax.Array) -> jax.Array:
    return bind(multiply_p if len(operands) == 2 else multiply_tangent_p, spec, policy, *operands)


def _product_fwd(spec: Product, policy: Policy, *operands: CustomVJPPrimal) -> Any:
    # The residuals' structure says which gradients are wanted.
    residuals = [
        (own.value, other.value) if own.perturbed else None
        for own, other in zip(operands, operands[::-1], strict=True)
    ]
    return _product.fun(spec, policy, *(x.value for x in operands)), residuals


def _product_bwd(spec: Product, policy: Policy, residuals: Any, dout: jax.Array) -> Any:
    """Re(dout conj(x) c(y)) = Re(conj(dout) x conj(c(y))), so conjugating x turns over the rest."""

    def wanted(residual: Any, conjugated: bool) -> tuple[Term, jax.Array] | None:
        if residual is None:
            return None
        own, other = residual
        differ = spec.conjugate_x != spec.conjugate_y
        return Term.toward(own, dout, conjugate_dout=conjugated, conjugate_factor=differ), other

    conjugated = itertools.cycle((spec.conjugate_x, spec.conjugate_y))
    return tuple(_wanted_sums(policy, dout, list(map(wanted, residuals, conjugated))))


_product.defvjp(_product_fwd, _product_bwd, symbolic_zeros=True)


def _product_transpose_rule(
    dout: Any, *operands: Any, spec: Product, implementation: Policy
) -> Any:
    if isinstance(dout, ad.Zero):
        return [None] * len(operands)

    def op(linear: dict[int, jax.Array]) -> jax.Array:
        return _product(spec, implementation, *(linear.get(i, x) for i, x in enumerate(operands)))

    zeros = {
        i: ad.zeros_like_aval(x.aval) for i, x in enumerate(operands) if ad.is_undefined_primal(x)
    }
    (cotangents,) = jax.vjp(op, zeros)[1](dout)
    return list(map(cotangents.get, range(len(operands))))


def _multiply_grad_transpose_rule(
    cotangents: Any, dout: Any, *factors: Any, spec: Sums, implementation: Policy
) -> Any:
    """Each term's pairing is Re(sum(r c(dout) c(factor))), which is linear in all three."""
    live = [
        None if isinstance(r, ad.Zero) else (term, factor, r)
        for term, factor, r in zip(spec.terms, factors, cotangents, strict=True)
    ]

    def to_dout(term: Term, factor: jax.Array, r: jax.Array) -> jax.Array:
        turned = term.conjugate_dout
        product = Product(
            turned and is_complex(r), turned != term.conjugate_factor and is_complex(factor)
        )
        return bind(multiply_p, product, implementation, r, factor)

    def to_factor(term: Term, factor: Any, r: jax.Array) -> tuple[Term, jax.Array] | None:
        if not ad.is_undefined_primal(factor):
            return None
        turned = term.conjugate_factor
        return Term.toward(
            factor.aval, dout, conjugate_dout=turned != term.conjugate_dout, conjugate_factor=turned
        ), r

    if ad.is_undefined_primal(dout):
        layout = dout.aval.shape, sharding.partitions(dout.aval)
        parts = [sharding.broadcast(to_dout(*entry), *layout) for entry in live if entry]
        return reduce(lax.add, parts) if parts else None, *(None for _ in factors)
    return None, *_wanted_sums(
        implementation, dout, [entry and to_factor(*entry) for entry in live]
    )


def _multiply_grad_dce_rule(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drops the gradient that nobody reads. The equation comes last in every JAX version."""
    eqn = rest[-1]
    inputs = [any(used), *used]
    if not any(used):
        return inputs, None

    def kept(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
        return [item for item, flag in zip(items, flags, strict=True) if flag]

    params = dict(eqn.params, spec=Sums(tuple(kept(eqn.params["spec"].terms, used))))
    return inputs, eqn.replace(
        invars=kept(eqn.invars, inputs), outvars=kept(eqn.outvars, used), params=params
    )


ad.primitive_jvps[multiply_p] = _multiply_jvp_rule
ad.primitive_jvps[multiply_tangent_p] = _multiply_tangent_jvp_rule
ad.primitive_jvps[multiply_grad_p] = _multiply_grad_jvp_rule
ad.primitive_transposes[multiply_p] = _product_transpose_rule
ad.primitive_transposes[multiply_tangent_p] = _product_transpose_rule
ad.primitive_transposes[multiply_grad_p] = _multiply_grad_transpose_rule
pe.dce_rules[multiply_grad_p] = _multiply_grad_dce_rule
taylor.FACTORS.update(
    {
        multiply_p: ((0,), (1,)),
        multiply_grad_p: ((0,), (1, 2)),
        multiply_tangent_p: ((0, 2), (1, 3)),
    }
)
