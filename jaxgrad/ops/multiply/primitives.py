"""The primitives behind `multiply`: a product, its tangent, and sums of products.

Below, c(x) is x or its conjugate.
"""

import dataclasses
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jaxgrad._base.arguments import is_static
from jaxgrad._base.config import Policy, resolve
from jaxgrad._core import sharding, sums
from jaxgrad._core.op import Op, Spec, inserted
from jaxgrad._native.call import Buffer, KernelCall, accumulator, attributes, scratch_for_sums
from jaxgrad.ops.multiply import dispatch
from jaxgrad.ops.primitive import bind, define, define_composite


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
        return cls(summed, not is_complex(result), **conjugation)

    def result(self, dout: Any) -> Buffer:
        shape = tuple(1 if summed else n for n, summed in zip(dout.shape, self.summed, strict=True))
        return Buffer(
            shape, jnp.finfo(dout.dtype).dtype if self.real and is_complex(dout) else dout.dtype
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


def is_complex(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.complexfloating)


def _product_of(x: Any, y: Any) -> Buffer:
    return Buffer(lax.broadcast_shapes(x.shape, y.shape), x.dtype if is_complex(x) else y.dtype)


# ---- XLA version

_MANY_ELEMENTS = 2**16  # Below this, the way a sum is written hardly matters.


def _unsharded_axes(product: Any) -> list[int]:
    """A few channels beside a very long axis are not what anyone shards."""
    size = math.prod(product.shape)
    return [len(product.shape) - 1] if is_static(size) and size > _MANY_ELEMENTS else []


def _times(x: jax.Array, y: jax.Array, conjugate_x: bool, conjugate_y: bool) -> jax.Array:
    x, y = jnp.conj(x) if conjugate_x else x, jnp.conj(y) if conjugate_y else y
    if is_complex(x) == is_complex(y):
        return x * y
    # Promoting the real factor would turn an infinite component's neighbour into NaN.
    z, scale = (x, y) if is_complex(x) else (y, x)
    return lax.complex(z.real * scale, z.imag * scale)


def _multiply_xla(spec: Product, x: jax.Array, y: jax.Array) -> jax.Array:
    return _times(x, y, spec.conjugate_x, spec.conjugate_y)


def _multiply_in_jax(spec: Product, x: jax.Array, y: jax.Array) -> jax.Array:
    """The same values. JAX's gradient of this carries its sums in float32."""
    product = _product_of(x, y)
    wide = (sums.widen(z, product.shape, _unsharded_axes(product)) for z in (x, y))
    return _multiply_xla(spec, *wide).astype(product.dtype)


def _multiply_grad_xla(
    spec: Sums, dout: jax.Array, *factors: jax.Array, masked: bool = False
) -> list[jax.Array]:
    """A product with a mask is exact as it is, and widening the mask would hide it from XLA."""

    def gradient(term: Term, factor: jax.Array, is_second: bool) -> jax.Array:
        x, y = (z if masked else z.astype(accumulator(z.dtype)) for z in (dout, factor))
        # In jnp's order, so that the program is the same wherever the sums are.
        products = (
            _times(y, x, term.conjugate_factor, term.conjugate_dout)
            if is_second
            else _times(x, y, term.conjugate_dout, term.conjugate_factor)
        )
        products = products.astype(accumulator(products.dtype))
        axes = [axis for axis, summed in enumerate(term.summed) if summed]
        channels = _unsharded_axes(dout)
        totals = sums.widened(products.real if term.real else products, axes, dout.dtype, channels)
        return totals.astype(term.result(dout).dtype)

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


# ---- Primitives


def _type(result: Buffer, weak_type: bool, *operands: ShapedArray) -> ShapedArray:
    whole = lax.broadcast_shapes(*(operand.shape for operand in operands))
    spec = sharding.within(result.shape, whole, sharding.common_partitions(operands))
    placed = jax.NamedSharding(sharding.mesh_of(operands), spec)
    return operands[0].update(*result, weak_type, sharding=placed)


def _multiply_type(spec: Product, x: ShapedArray, y: ShapedArray) -> ShapedArray:
    return _type(_product_of(x, y), spec.weak_type, x, y)


def _multiply_grad_types(spec: Sums, dout: ShapedArray, *_: ShapedArray) -> list[ShapedArray]:
    return [_type(term.result(dout), False, dout) for term in spec.terms]


def _multiply_tangent_type(
    spec: Product, x: ShapedArray, y: ShapedArray, dx: ShapedArray, dy: ShapedArray
) -> ShapedArray:
    return _type(_product_of(_product_of(dx, y), _product_of(x, dy)), spec.weak_type, x, y, dx, dy)


def _multiply_tangent(spec: Product, policy: Policy, x: Any, y: Any, dx: Any, dy: Any) -> jax.Array:
    """c(dx) c(y) + c(x) c(dy). It is one primitive so that it transposes to one call."""
    policy = "kernel" if policy == "kernel" else "xla"  # XLA fuses the three steps into one.
    return bind(multiply_p, spec, policy, dx, y) + bind(multiply_p, spec, policy, x, dy)


def _terms_apart(spec: Sums) -> list[tuple[Sums, tuple[int, ...]]]:
    return [(Sums((term,)), (0, i)) for i, term in enumerate(spec.terms, 1)]


def _example(x: jax.Array) -> jax.Array:
    return bind(multiply_p, Product(), resolve(None), x, x[:1, :, :1])


multiply_p = define(
    Op(
        "multiply",
        _multiply_type,
        _multiply_xla,
        _multiply_call,
        computes=True,
        on_cpu=dispatch.PRODUCT_ON_CPU,
        gains_backward=dispatch.has_large_gradient,
        with_mask=_multiply_xla,
        full_operands=0,
        in_jax=_multiply_in_jax,
        in_jax_shards=True,
        example=_example,
    )
)
multiply_grad_p = define(
    Op(
        "multiply_grad",
        _multiply_grad_types,
        _multiply_grad_xla,
        _multiply_grad_call,
        computes=True,
        on_cpu=dispatch.SUMS_ON_CPU,
        on_gpu=dispatch.SUMS_ON_GPU,
        with_mask=partial(_multiply_grad_xla, masked=True),
        multiple_results=True,
        parts=_terms_apart,
    )
)
multiply_tangent_p = define_composite("multiply_tangent", _multiply_tangent_type, _multiply_tangent)
