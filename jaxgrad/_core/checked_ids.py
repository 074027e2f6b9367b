"""An identity that shows `checkify` the ids that a kernel will use, before any are clipped."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir

from jaxgrad._base import internals
from jaxgrad._base.config import Policy
from jaxgrad._core import sharding


def checked_ids(policy: Policy, ids: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """`ids` index this axis of an array of this shape. JAX's own ops need no help."""
    if policy == "jax" or 0 in shape:
        return ids
    _introduce()
    return _checked_ids_p.bind(ids, shape=shape, axis=axis)


def _as_gather(ids: jax.Array, *, shape: tuple[int, ...], axis: int) -> tuple[JaxprEqn, Any]:
    numbers = lax.GatherDimensionNumbers((), tuple(range(len(shape))), (axis,))
    whole = sharding.gathered(ids, range(ids.ndim))
    operands = jnp.zeros_like(whole, bool, shape), whole[..., None]
    traced = jax.make_jaxpr(lambda x, at: lax.gather(x, at, numbers, (1,) * len(shape)))(*operands)
    return traced.eqns[-1], operands


@functools.cache
def _introduce() -> None:
    from jax.experimental import jet

    jet.jet_rules[_checked_ids_p] = lambda primals, series, **_: (primals[0], series[0])
    internals.check_as(_checked_ids_p, _as_gather)


_checked_ids_p = Primitive("checked_ids")
_checked_ids_p.def_impl(lambda ids, **_: ids)
_checked_ids_p.def_abstract_eval(lambda ids, **_: ids)
mlir.register_lowering(_checked_ids_p, lambda ctx, ids, **_: [ids])
batching.defvectorized(_checked_ids_p)
