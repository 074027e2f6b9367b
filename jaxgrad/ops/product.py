"""The primitives behind `multiply`: a product, its tangent, and sums of products.

The three are closed under differentiation and transposition. Below, c(x) is x or its conjugate.
Cotangents follow JAX, which pairs a cotangent r with a tangent t as Re(sum(r * t)).
"""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.custom_derivatives import CustomVJPPrimal
from jax.extend.core import JaxprEqn
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from jaxgrad import _sharding, _sums
from jaxgrad._arguments import is_static
from jaxgrad._config import Choice
from jaxgrad._kernels import Buffer, KernelCall, accumulator, attributes, scratch_for_sums
from jaxgrad._primitive import bind, define, define_composite
from jaxgrad._rules import Rules, Spec, inserted


@dataclass(frozen=True)
class Product(Spec):
    """c(x) * c(y), for factors of one precision. Only a complex factor is ever conjugated."""

    conjugate_x: bool = False
    conjugate_y: bool = False
    weak_type: bool = False

    def with_axis(self, axis: int) -> Self:
        return self

    def mixes(self, axis: int) -> bool:
        return False


@dataclass(frozen=True)
class Term:
    """The sum of c(dout) * c(factor) over the `summed` axes, or the real part of that."""

    summed: tuple[bool, ...]
    real: bool
    conjugate_dout: bool = False
    conjugate_factor: bool = False

    @classmethod
    def toward(cls, result: Any, dout: Any, **conjugation: bool) -> Self:
        """The term that gives an array like `result`."""
        summed = tuple(m != n for m, n in zip(result.shape, dout.shape, strict=True))
        return cls(summed, not _is_complex(result), **conjugation)

    def result(self, dout: Any) -> Buffer:
        shape = tuple(1 if summed else n for n, summed in zip(dout.shape, self.summed, strict=True))
        return Buffer(
            shape, jnp.finfo(dout.dtype).dtype if self.real and _is_complex(dout) else dout.dtype
        )


@dataclass(frozen=True)
class Sums(Spec):
    """One or two terms that share dout. The operands are dout and then each term's factor."""

    terms: tuple[Term, ...]

    def with_axis(self, axis: int) -> "Sums":
        return Sums(
            tuple(
                dataclasses.replace(t, summed=inserted(t.summed, axis, False)) for t in self.terms
            )
        )

    def mixes(self, axis: int) -> bool:
        return False  # Each shard gives a partial sum.


def _is_complex(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.complexfloating)


def _product_of(x: Any, y: Any) -> Buffer:
    return Buffer(lax.broadcast_shapes(x.shape, y.shape), x.dtype if _is_complex(x) else y.dtype)


# ---- XLA version

_MANY_ELEMENTS = 2**16  # Below this, the way a sum is written hardly matters.


def _times(x: jax.Array, y: jax.Array, conjugate_x: bool, conjugate_y: bool) -> jax.Array:
    x, y = jnp.conj(x) if conjugate_x else x, jnp.conj(y) if conjugate_y else y
    if _is_complex(x) == _is_complex(y):
        return x * y
    # Promoting the real factor would turn an infinite component's neighbour into NaN.
    z, scale = (x, y) if _is_complex(x) else (y, x)
    return lax.complex(z.real * scale, z.imag * scale)


def _multiply_xla(spec: Product, x: jax.Array, y: jax.Array) -> jax.Array:
    return _times(x, y, spec.conjugate_x, spec.conjugate_y)


def _multiply_grad_xla(spec: Sums, dout: jax.Array, *factors: jax.Array) -> list[jax.Array]:
    def gradient(term: Term, factor: jax.Array, is_second: bool) -> jax.Array:
        x, y = (z.astype(accumulator(z.dtype)) for z in (dout, factor))
        # In jnp's order, so that the program is the same wherever the sums are.
        products = (
            _times(y, x, term.conjugate_factor, term.conjugate_dout)
            if is_second
            else _times(x, y, term.conjugate_dout, term.conjugate_factor)
        )
        axes = [axis for axis, summed in enumerate(term.summed) if summed]
        # A few channels beside a very long axis are not what anyone shards.
        channels = [dout.ndim - 1] if is_static(dout.size) and dout.size > _MANY_ELEMENTS else []
        sums = _sums.widened(products.real if term.real else products, axes, dout.dtype, channels)
        return sums.astype(term.result(dout).dtype)

    return list(map(gradient, spec.terms, factors, (False, True)))


# ---- Kernel call


def _multiply_call(spec: Product, x: Any, y: Any) -> KernelCall:
    flags = attributes(conjugate=(spec.conjugate_x, spec.conjugate_y))
    return KernelCall("multiply_v1", (Buffer.like(x), Buffer.like(y)), (_product_of(x, y),), flags)


def _multiply_grad_call(spec: Sums, *operands: Any) -> KernelCall:
    buffers = tuple(map(Buffer.like, operands))
    results = tuple(term.result(operands[0]) for term in spec.terms)
    flags = attributes(
        conjugate_dout=[term.conjugate_dout for term in spec.terms],
        conjugate_factor=[term.conjugate_factor for term in spec.terms],
    )
    return KernelCall(
        "multiply_grad_v1", buffers, results, flags, scratch_for_sums(buffers[0], results)
    )


# ---- Rules


def _type(result: Buffer, weak_type: bool, *operands: ShapedArray) -> ShapedArray:
    whole = lax.broadcast_shapes(*(operand.shape for operand in operands))
    spec = _sharding.within(result.shape, whole, _sharding.common_partitions(operands))
    sharding = jax.NamedSharding(_sharding.mesh_of(operands), spec)
    return operands[0].update(*result, weak_type, sharding=sharding)


def _multiply_type(spec: Product, x: ShapedArray, y: ShapedArray) -> ShapedArray:
    return _type(_product_of(x, y), spec.weak_type, x, y)


def _multiply_grad_types(spec: Sums, dout: ShapedArray, *_: ShapedArray) -> list[ShapedArray]:
    return [_type(term.result(dout), False, dout) for term in spec.terms]


def _multiply_tangent_type(
    spec: Product, x: ShapedArray, y: ShapedArray, dx: ShapedArray, dy: ShapedArray
) -> ShapedArray:
    return _type(_product_of(_product_of(dx, y), _product_of(x, dy)), spec.weak_type, x, y, dx, dy)


def _multiply_tangent(spec: Product, choice: Choice, x: Any, y: Any, dx: Any, dy: Any) -> jax.Array:
    """c(dx) c(y) + c(x) c(dy). It is one primitive so that it transposes to one call."""
    choice = "kernel" if choice == "kernel" else "xla"  # XLA fuses the three steps into one.
    return bind(multiply_p, spec, choice, dx, y) + bind(multiply_p, spec, choice, x, dy)


multiply_p = define(
    Rules("multiply", _multiply_type, _multiply_xla, _multiply_call, computes=True, full_operands=0)
)
multiply_grad_p = define(
    Rules(
        "multiply_grad",
        _multiply_grad_types,
        _multiply_grad_xla,
        _multiply_grad_call,
        computes=True,
        multiple_results=True,
        depends_on_origin=True,
    )
)
multiply_tangent_p = define_composite("multiply_tangent", _multiply_tangent_type, _multiply_tangent)


def _total(parts: Sequence[Any], like: jax.Array) -> Any:
    """The sum of the tangents that are not None."""
    present = [part for part in parts if part is not None]
    return reduce(lax.add, present) if present else ad.Zero(jax.typeof(like).to_tangent_aval())


def _tangent(spec: Product, choice: Choice, x: Any, y: Any, dx: Any, dy: Any) -> jax.Array | None:
    if isinstance(dx, ad.Zero):
        return None if isinstance(dy, ad.Zero) else bind(multiply_p, spec, choice, x, dy)
    if isinstance(dy, ad.Zero):
        return bind(multiply_p, spec, choice, dx, y)
    return bind(multiply_tangent_p, spec, choice, x, y, dx, dy)


def _multiply_jvp_rule(
    primals: Any, tangents: Any, *, spec: Product, implementation: Choice
) -> Any:
    result = bind(multiply_p, spec, implementation, *primals)
    return result, _total([_tangent(spec, implementation, *primals, *tangents)], result)


def _multiply_tangent_jvp_rule(
    primals: Any, tangents: Any, *, spec: Product, implementation: Choice
) -> Any:
    (x, y, dx, dy), (tx, ty, tdx, tdy) = primals, tangents
    result = bind(multiply_tangent_p, spec, implementation, *primals)
    first = _tangent(spec, implementation, dx, y, tdx, ty)
    return result, _total([first, _tangent(spec, implementation, x, dy, tx, tdy)], result)


def _multiply_grad_jvp_rule(
    primals: Any, tangents: Any, *, spec: Sums, implementation: Choice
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
    choice: Choice, dout: jax.Array, wanted: Sequence[tuple[Term, jax.Array] | None]
) -> list[Any]:
    """One call for the (term, factor) pairs that are wanted, and None for the others."""
    pairs = [pair for pair in wanted if pair is not None]
    if not pairs:
        return [None] * len(wanted)
    terms, factors = zip(*pairs, strict=True)
    results = iter(bind(multiply_grad_p, Sums(terms), choice, dout, *factors))
    return [None if pair is None else next(results) for pair in wanted]


# The operands are (x, y), or (x, y, dx, dy) for a tangent. Either way, each is multiplied by the
# one in the mirrored place, so one rule serves both.
@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(spec: Product, choice: Choice, *operands: jax.Array) -> jax.Array:
    return bind(multiply_p if len(operands) == 2 else multiply_tangent_p, spec, choice, *operands)


def _product_fwd(spec: Product, choice: Choice, *operands: CustomVJPPrimal) -> Any:
    # The residuals' structure says which gradients are wanted.
    residuals = [
        (own.value, other.value) if own.perturbed else None
        for own, other in zip(operands, operands[::-1], strict=True)
    ]
    return _product.fun(spec, choice, *(x.value for x in operands)), residuals


def _product_bwd(spec: Product, choice: Choice, residuals: Any, dout: jax.Array) -> Any:
    """Re(dout conj(x) c(y)) = Re(conj(dout) x conj(c(y))), so conjugating x turns over the rest."""

    def wanted(residual: Any, conjugated: bool) -> tuple[Term, jax.Array] | None:
        if residual is None:
            return None
        own, other = residual
        differ = spec.conjugate_x != spec.conjugate_y
        return Term.toward(own, dout, conjugate_dout=conjugated, conjugate_factor=differ), other

    conjugated = itertools.cycle((spec.conjugate_x, spec.conjugate_y))
    return tuple(_wanted_sums(choice, dout, list(map(wanted, residuals, conjugated))))


_product.defvjp(_product_fwd, _product_bwd, symbolic_zeros=True)


def _product_transpose_rule(
    dout: Any, *operands: Any, spec: Product, implementation: Choice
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
    cotangents: Any, dout: Any, *factors: Any, spec: Sums, implementation: Choice
) -> Any:
    """Each term's pairing is Re(sum(r c(dout) c(factor))), which is linear in all three."""
    live = [
        None if isinstance(r, ad.Zero) else (term, factor, r)
        for term, factor, r in zip(spec.terms, factors, cotangents, strict=True)
    ]

    def to_dout(term: Term, factor: jax.Array, r: jax.Array) -> jax.Array:
        turned = term.conjugate_dout
        product = Product(
            turned and _is_complex(r), turned != term.conjugate_factor and _is_complex(factor)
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
        layout = dout.aval.shape, _sharding.partitions(dout.aval)
        parts = [_sharding.broadcast(to_dout(*entry), *layout) for entry in live if entry]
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
