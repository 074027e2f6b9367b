"""The product of two matrices, for the kinds that XLA:CPU runs far from the limit.

Only the rewrite puts it in. Any transformation sees JAX's own product instead, so it has no rules.
"""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxgrad._base import internals
from jaxgrad._core.op import Op, Spec
from jaxgrad._core.rules import SLICED, Rule, Runs
from jaxgrad._native import backends
from jaxgrad._native.call import Buffer, KernelCall, attributes
from jaxgrad.ops.epilogue import NO_EPILOGUE, Epilogue
from jaxgrad.ops.primitive import define


@dataclass(frozen=True)
class Product(Spec):
    """(batch, rows, terms) times (batch, terms, columns), either of which may be stored transposed.

    Any bias is (1, 1, columns), and any residual is like the result.
    """

    transposed: tuple[bool, bool]
    dtype: np.dtype  # Of the result.
    epilogue: Epilogue = NO_EPILOGUE

    def mixes(self, axis: int) -> bool:
        return True

    def shape(self, a: Any, b: Any) -> tuple[int, int, int]:
        return a.shape[0], a.shape[1 + self.transposed[0]], b.shape[2 - self.transposed[1]]


def product_xla(spec: Product, a: jax.Array, b: jax.Array, *addends: jax.Array) -> jax.Array:
    summed = (2 - spec.transposed[0],), (1 + spec.transposed[1],)
    a, b = (x if a.dtype == b.dtype else x.astype(np.float32) for x in (a, b))
    y = lax.dot_general(a, b, (summed, ((0,), (0,))), preferred_element_type=np.float32)
    return spec.epilogue(y.astype(spec.dtype), *addends)


def _product_call(spec: Product, *operands: Any) -> KernelCall:
    after, y = spec.epilogue, Buffer(spec.shape(*operands[:2]), spec.dtype)
    flags = attributes(
        a_is_transposed=spec.transposed[0],
        b_is_transposed=spec.transposed[1],
        bias=after.bias,
        residual=after.residual,
        rectifies=bool(after.activation),
    )
    return KernelCall("product_v1", tuple(map(Buffer.like, operands)), (y,), flags)


def multiplies_pairs() -> bool:
    """Whether the kernel runs bfloat16 twice as fast as float32 on this processor."""
    x, backend = Buffer((1, 64, 64), np.dtype(jax.numpy.bfloat16)), backends.backend_for("cpu")
    call = _product_call(Product((False, False), x.dtype), x, x)
    return not isinstance(backend, str) and "pairs" in call.strategy(backend)


def _product_type(spec: Product, a: ShapedArray, b: ShapedArray, *_: ShapedArray) -> ShapedArray:
    return a.update(shape=spec.shape(a, b), dtype=spec.dtype, weak_type=False)


class _Product(Primitive):
    def bind(self, *operands: Any, **params: Any) -> Any:
        if internals.is_staging():
            return super().bind(*operands, **params)
        return product_xla(params["spec"], *operands)


_RULES = SLICED, Rule("slow_kind", Runs.KERNEL, "XLA runs this kind of product far from the limit")
product_p = define(
    Op(
        "product",
        _product_type,
        product_xla,
        _product_call,
        computes=True,
        on_cpu=_RULES,
        on_gpu=(),
        anchors=lambda spec: True,
        multiply_adds=lambda spec, a, b, *_: a.size * spec.shape(a, b)[2],
    ),
    _Product,
)
