"""`implementation="xla"`: traces an op to JAX's own primitives, which every tool knows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxgrad._core import sharding
from jaxgrad._core.op import Op, Spec
from jaxgrad._core.site import Partitioning, Site

# Marks the equations, so that the rewrite leaves them as they were asked for.
SCOPE = "jaxgrad.xla"


def traced(op: Op, spec: Spec, operands: Sequence[jax.Array]) -> Any:
    avals = [jax.typeof(x) for x in operands]
    types = op.as_list(op.types(spec, *avals))
    if any(aval.size == 0 for aval in (*avals, *types)):
        results = [ad.zeros_like_aval(aval) for aval in types]
        return results if op.multiple_results else results[0]

    mesh = sharding.mesh_of(avals)
    automatic = sharding.shard_count(mesh, mesh.auto_axes)
    partitioning = Partitioning.AUTOMATIC if automatic > 1 else Partitioning.EXPLICIT
    site = Site("", partitioning, automatic * sharding.shard_count(mesh, mesh.explicit_axes))
    spec = spec.partitioned(site.most_shards([*avals, *types]))

    def f(*operands: jax.Array) -> list[jax.Array]:
        with jax.named_scope(SCOPE), jax.named_scope(f"jaxgrad_{op.name}"):
            return op.as_list((op.in_jax or op.xla)(spec, *operands))

    # Types do not show an axis that `vmap` has taken away.
    has_rules = not mesh.explicit_axes or op.in_jax_shards
    run = f if has_rules else sharding.left_to_partitioner(f, types)
    results = list(map(_as_weak_as, run(*operands), types))
    return results if op.multiple_results else results[0]


def _as_weak_as(x: jax.Array, aval: ShapedArray) -> jax.Array:
    if jax.typeof(x).weak_type == aval.weak_type:
        return x
    cast = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
    return lax.convert_element_type_p.bind(x, **cast)


def with_transpose(forward: Op, backward: Op) -> Callable[..., jax.Array]:
    """A linear op's XLA version, whose gradient is that of its transpose.

    A `custom_vjp` would break forward mode. So the tangent is the transpose of `backward`, which
    reverse mode transposes back.
    """

    @partial(jax.custom_jvp, nondiff_argnums=(0,))
    def f(spec: Spec, x: jax.Array, *rest: jax.Array) -> jax.Array:
        return forward.xla(spec, x, *rest)

    @f.defjvp
    def jvp(spec: Spec, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        y, rest = f(spec, *primals), primals[1:]
        gradient = jax.named_scope(f"jaxgrad_{backward.name}")(partial(backward.xla, spec))
        transposed = jax.linear_transpose(lambda dout: gradient(dout, *rest), y)
        return y, transposed(tangents[0])[0]

    def in_jax(spec: Spec, x: jax.Array, *rest: jax.Array) -> jax.Array:
        return (f if jnp.issubdtype(x.dtype, jnp.inexact) else forward.xla)(spec, x, *rest)

    return in_jax
