"""`jnp.multiply` and its relatives: promotion and checks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxgrad._base import arguments
from jaxgrad._base.config import Implementation, Policy, resolve
from jaxgrad._core import sharding
from jaxgrad._dispatch.decision import refuse_kernel
from jaxgrad._native.call import INEXACT
from jaxgrad.ops.multiply import derivatives  # noqa: F401 (it registers the rules)
from jaxgrad.ops.multiply.primitives import Product, Sums, Term, multiply_grad_p, multiply_p
from jaxgrad.ops.primitive import bind

__all__ = ["mul", "mul_conj", "mul_grad", "multiply"]


class _Multiply(jnp.ufunc):
    """Multiplies two arrays with broadcasting, as `jax.numpy.multiply` does.

    Both gradients come from one pass over the cotangent, with their broadcast sums carried in at
    least float32. A real number times a complex one is taken by components. The ufunc methods
    (``reduce``, ``outer``, ``at`` and so on) are jnp's own.

    Args:
      x: the first factor.
      y: the second factor.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      The product, in the dtype that jnp gives it.

    Examples:
      >>> jaxgrad.multiply(jnp.array([[1.0], [2.0]]), jnp.array([3.0, 4.0]))
      Array([[3., 4.],
             [6., 8.]], dtype=float32)
    """

    def __init__(self) -> None:
        super().__init__(jnp.multiply, nin=2, nout=1, identity=1)
        self.__doc__ = _Multiply.__doc__
        for method in ("accumulate", "at", "outer", "reduce", "reduceat"):
            setattr(self, method, getattr(jnp.multiply, method))

    def __call__(  # type: ignore[override]
        self,
        x: ArrayLike,
        y: ArrayLike,
        /,
        *,
        out: None = None,
        where: None = None,
        implementation: Implementation | None = None,
    ) -> jax.Array:
        if out is not None or where is not None:
            return jnp.multiply(x, y, out=out, where=where)
        x, y = arguments.array(x, "multiply", "x"), arguments.array(y, "multiply", "y")
        return _multiply(x, y, False, resolve(implementation))

    def __reduce__(self) -> str:
        return "multiply"


multiply = mul = _Multiply()


def mul_conj(
    x: ArrayLike, y: ArrayLike, /, *, implementation: Implementation | None = None
) -> jax.Array:
    """Computes ``x * conj(y)`` with broadcasting, without making a conjugated copy.

    Args:
      x: the first factor.
      y: the factor that is conjugated.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      The product, in the dtype that `multiply` gives it.

    Examples:
      >>> jaxgrad.mul_conj(jnp.array([1j, 2]), jnp.array([1j, 1j]))
      Array([1.+0.j, 0.-2.j], dtype=complex64)
    """
    x, y = arguments.array(x, "mul_conj", "x"), arguments.array(y, "mul_conj", "y")
    return _multiply(x, y, True, resolve(implementation))


def mul_grad(
    x: ArrayLike,
    y: ArrayLike,
    dout: ArrayLike,
    *,
    conjugate: bool = False,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Computes both gradients of ``x * y`` in one pass over ``dout``.

    Products and broadcast sums are carried in at least float32 and rounded once.

    Args:
      x: the first factor.
      y: the second factor.
      dout: the product's cotangent, in the product's shape.
      conjugate: False for JAX's convention, ``dx = dout * y``. True for that of PyTorch and
        Paddle, ``dx = dout * conj(y)``.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      ``(dx, dy)``, each in the shape and dtype of its factor. The gradient of an integer or
      weakly typed factor has the precision of the product.

    Examples:
      >>> jaxgrad.mul_grad(jnp.array([1.0, 2.0]), jnp.array(3.0, "float32"), jnp.ones(2))
      (Array([3., 3.], dtype=float32), Array(3., dtype=float32))
    """
    return _mul_grad(
        arguments.array(x, "mul_grad", "x"),
        arguments.array(y, "mul_grad", "y"),
        arguments.array(dout, "mul_grad", "dout"),
        arguments.flag(conjugate, "mul_grad", "conjugate"),
        resolve(implementation),
    )


def _product_type(x: jax.Array, y: jax.Array, function: str) -> jax.ShapeDtypeStruct:
    """What jnp makes of the product, under the promotion flags in force."""
    if any(
        m != n and m != 1 and n != 1 for m, n in zip(x.shape[::-1], y.shape[::-1], strict=False)
    ):
        raise TypeError(f"{function}: x {x.shape} and y {y.shape} do not broadcast together")
    return jax.eval_shape(jnp.multiply, x, y)


def _as_factor(x: jax.Array, dtype: Any, ndim: int) -> jax.Array:
    """Promotes `x` for a product in `dtype`, except that a real factor stays real."""
    if jnp.issubdtype(dtype, jnp.complexfloating) and not jnp.iscomplexobj(x):
        dtype = jnp.finfo(dtype).dtype
    return lax.expand_dims(lax.convert_element_type(x, dtype), range(ndim - x.ndim))


@arguments.staged(arrays=2)
def _multiply(x: jax.Array, y: jax.Array, conjugate: bool, policy: Policy) -> jax.Array:
    function = "mul_conj" if conjugate else "multiply"
    product = _product_type(x, y, function)
    arguments.check_size(product.shape, product.dtype, function, "the broadcast of x and y")
    if product.dtype not in INEXACT:
        refuse_kernel(function, f"there is no kernel for {product.dtype}", policy)
        return jnp.multiply(x, y)

    spec = Product(False, conjugate and jnp.iscomplexobj(y), product.weak_type)
    factors = [_as_factor(factor, product.dtype, product.ndim) for factor in (x, y)]
    mask = next((factor for factor in (x, y) if factor.dtype == jnp.bool_), None)
    if mask is None:
        return bind(multiply_p, spec, policy, *factors)
    # XLA turns a product with a mask into a select, so that False * NaN is 0. Programs rely on it.
    if policy != "kernel":
        return jnp.multiply(x, jnp.conj(y) if spec.conjugate_y else y)
    result = bind(multiply_p, spec, policy, *factors)
    if jnp.iscomplexobj(result):
        return result
    return jnp.where(mask, result, 0)


@arguments.staged(arrays=3)
def _mul_grad(
    x: jax.Array, y: jax.Array, dout: jax.Array, conjugate: bool, policy: Policy
) -> tuple[jax.Array, jax.Array]:
    product = _product_type(x, y, "mul_grad")
    if dout.shape != product.shape:
        raise ValueError(
            f"mul_grad: dout must have the product's shape {product.shape}, got {dout.shape}"
        )
    if jnp.iscomplexobj(dout) and not jnp.issubdtype(product.dtype, jnp.complexfloating):
        raise TypeError(f"mul_grad: dout must be real, as x and y are, got {dout.dtype}")
    dtype = jnp.result_type(x, y, dout)
    dout = lax.convert_element_type(dout, dtype)
    factors = [_as_factor(factor, dtype, dout.ndim) for factor in (x, y)]
    terms = (
        Term.toward(factor, dout, conjugate_factor=conjugate and jnp.iscomplexobj(other))
        for factor, other in (factors, factors[::-1])
    )
    dx, dy = bind(multiply_grad_p, Sums(tuple(terms)), policy, dout, *factors[::-1])

    def like(gradient: jax.Array, factor: jax.Array) -> jax.Array:
        own = jnp.issubdtype(factor.dtype, jnp.inexact) and not jax.typeof(factor).weak_type
        gradient = sharding.as_cotangent(gradient.reshape(factor.shape), jax.typeof(factor))
        return gradient.astype(factor.dtype if own else gradient.dtype)

    return like(dx, x), like(dy, y)
