"""The factories that give every primitive its shared rules."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.interpreters import partial_eval as pe

from jaxgrad._base import internals
from jaxgrad._base.config import Policy
from jaxgrad._base.tracing import allowing_types
from jaxgrad._core import sharding, taylor
from jaxgrad._core.op import OPS, Op, Spec, replaced
from jaxgrad._dispatch import lowering
from jaxgrad._dispatch.decision import refuse_kernel
from jaxgrad._dispatch.rewritten import rewritten_p
from jaxgrad._native import backends
from jaxgrad.ops import in_jax

# What each primitive without a kernel is lowered as.
COMPOSITES: dict[Primitive, Callable[..., jax.Array]] = {}
_COMPUTING_COMPOSITES: list[Primitive] = []


def bind(primitive: Primitive, spec: Spec, policy: Policy, *operands: jax.Array) -> Any:
    """Applies a primitive to operands of one rank, however they are sharded."""
    op = OPS.get(primitive)
    if op and any(sharding.has_pending_reduction(jax.typeof(x)) for x in operands):
        refuse_kernel(op.name, "kernels take no reduced or unreduced array", policy)
        return op.xla(spec, *operands[: op.arity])
    if op and policy == "jax":
        return in_jax.traced(op, spec, sharding.aligned(spec, operands[: op.arity]))
    introduce_primitives()
    return primitive.bind(*sharding.aligned(spec, operands), spec=spec, implementation=policy)


@cache
def introduce_primitives() -> None:
    """Tells the rest of JAX about them. This waits for their first use, to keep importing quick."""
    taylor.register()
    internals.check_as_call(rewritten_p, lambda fallback: fallback)
    for primitive, op in OPS.items():
        if op.computes:
            internals.check_for_nans(primitive, op.only_selects)
    for primitive in _COMPUTING_COMPOSITES:
        internals.check_for_nans(primitive, lambda spec: False)
    for primitive in (*OPS, *COMPOSITES, rewritten_p) if backends.gpus_differ() else ():
        internals.lower_for_each_device(primitive)


def _primitive(
    name: str, types: Callable[..., Any], full_operands: int, kind: type[Primitive] = Primitive
) -> Primitive:
    primitive = kind(f"jaxgrad_{name}")
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(lambda *avals, spec, implementation: types(spec, *avals))
    batching.primitive_batchers[primitive] = partial(_batching_rule, primitive, full_operands)
    return primitive


def define(op: Op, kind: type[Primitive] = Primitive) -> Primitive:
    """A primitive that can be evaluated, batched and lowered. Derivatives are up to the caller."""
    primitive = _primitive(op.name, op.types, op.full_operands, kind)
    primitive.multiple_results = op.multiple_results
    OPS[primitive] = op
    # Not cached, since equal equations have different neighbours.
    mlir.register_lowering(primitive, partial(lowering.lower, op), cacheable=False)
    if op.parts:
        batching.primitive_batchers[primitive] = partial(_batching_by_parts, primitive)
        pe.custom_partial_eval_rules[primitive] = partial(_partial_eval_by_parts, primitive)
    return primitive


def define_composite(
    name: str,
    types: Callable[..., Any],
    f: Callable[..., jax.Array],
    full_operands: int = 0,
    only_selects: bool = False,
) -> Primitive:
    """A primitive with no kernel of its own, lowered as `f(spec, policy, *operands)`."""
    primitive = _primitive(name, types, full_operands)

    def expand(*operands: jax.Array, spec: Spec, implementation: Policy) -> jax.Array:
        return f(spec, implementation, *operands)

    def lower(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        with allowing_types(ctx.avals_in):
            return mlir.lower_fun(expand, multiple_results=False)(ctx, *operands, **params)

    COMPOSITES[primitive] = expand
    if not only_selects:
        _COMPUTING_COMPOSITES.append(primitive)
    mlir.register_lowering(primitive, lower)
    return primitive


def _batching_rule(
    primitive: Primitive,
    full_operands: int,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    spec: Spec,
    implementation: Policy,
) -> tuple[Any, Any]:
    """The batch axis becomes one more axis of a single call, if possible without moving it."""
    batched = [(x, axis) for x, axis in zip(operands, axes, strict=True) if axis is not None]
    leader, preferred = max(batched, key=lambda pair: sum(n != 1 for n in pair[0].shape))
    size, target = leader.shape[preferred], spec.batch_axis(preferred)
    entry = sharding.partitions(jax.typeof(leader))[preferred]

    def place(position: int, x: jax.Array, axis: int | None) -> jax.Array:
        if axis is not None:
            return jnp.moveaxis(x, axis, target)
        x = lax.expand_dims(x, (target,))
        if position >= full_operands:
            return x
        entries = replaced(sharding.partitions(jax.typeof(x)), target, entry)
        return sharding.broadcast(x, replaced(x.shape, target, size), entries)

    placed = map(place, range(len(operands)), operands, axes)
    results = bind(primitive, spec.with_axis(target), implementation, *placed)
    return results, [target] * len(results) if primitive.multiple_results else target


def _untouched_parts(primitive: Primitive, spec: Spec, touched: Sequence[bool]) -> list[Any]:
    """The op's parts, if a transformation touches some and not all. One call would tie them."""
    parts = OPS[primitive].parts(spec)  # type: ignore[misc]
    return parts if len({any(touched[i] for i in used) for _, used in parts}) > 1 else []


def _batching_by_parts(
    primitive: Primitive, operands: Any, axes: Any, *, spec: Spec, implementation: Policy
) -> tuple[Any, Any]:
    def batched(spec: Spec, used: Sequence[int]) -> tuple[Any, Any]:
        own, where = [operands[i] for i in used], [axes[i] for i in used]
        if all(axis is None for axis in where):
            return bind(primitive, spec, implementation, *own), [None]
        full = OPS[primitive].full_operands
        return _batching_rule(primitive, full, own, where, spec=spec, implementation=implementation)

    parts = _untouched_parts(primitive, spec, [axis is not None for axis in axes])
    calls = [batched(*part) for part in parts or [(spec, range(len(operands)))]]
    return [y for ys, _ in calls for y in ys], [axis for _, where in calls for axis in where]


def _partial_eval_by_parts(primitive: Primitive, trace: Any, *tracers: Any, **params: Any) -> Any:
    parts = _untouched_parts(primitive, params["spec"], [not x.pval.is_known() for x in tracers])
    return [
        result
        for spec, used in parts or [(params["spec"], range(len(tracers)))]
        for result in trace.default_process_primitive(
            primitive, [tracers[i] for i in used], {**params, "spec": spec}
        )
    ]


def define_linear(forward: Op, backward: Op) -> tuple[Primitive, Primitive]:
    """Two primitives that are linear in their first operand, and each other's transpose.

    Any further operands are integers. A bare `jax.custom_vjp` would break forward mode, so it sits
    inside the forward primitive's transpose rule, where `jax.grad` runs it.
    """
    forward_p, backward_p = (
        define(dataclasses.replace(op, in_jax=op.in_jax or in_jax.with_transpose(op, other)))
        for op, other in ((forward, backward), (backward, forward))
    )

    @partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
    def op(spec: Spec, policy: Policy, like: ShapedArray, *operands: jax.Array) -> jax.Array:
        return bind(forward_p, spec, policy, *operands)

    def op_fwd(spec: Spec, policy: Policy, like: ShapedArray, *operands: jax.Array) -> Any:
        return bind(forward_p, spec, policy, *operands), operands[1:]

    def op_bwd(spec: Spec, policy: Policy, like: ShapedArray, rest: Any, dout: jax.Array) -> Any:
        return _transposed(backward_p, spec, policy, like, dout, *rest), *(None for _ in rest)

    op.defvjp(op_fwd, op_bwd)

    def forward_transpose(dout: Any, x: Any, *rest: Any, spec: Spec, implementation: Policy) -> Any:
        static = spec, implementation, x.aval
        if not jnp.issubdtype(dout.dtype, jnp.inexact):  # `linear_transpose` takes integers too.
            return _transposed(backward_p, *static, dout, *rest)
        # The forward call that this traces is dead, and jit removes it.
        return jax.vjp(lambda x: op(*static, x, *rest), ad.zeros_like_aval(x.aval))[1](dout)[0]

    make_transposes(forward_p, backward_p)
    ad.primitive_transposes[forward_p] = partial(_linear_transpose_rule, forward_transpose)
    return forward_p, backward_p


def make_transposes(first: Primitive, second: Primitive) -> None:
    """Gives their derivatives to two primitives like those of `define_linear`."""

    def transpose(
        other: Primitive, y: Any, x: Any, *rest: Any, spec: Spec, implementation: Policy
    ) -> Any:
        return _transposed(other, spec, implementation, x.aval, y, *rest)

    for primitive, other in ((first, second), (second, first)):
        taylor.FACTORS[primitive] = (0,), ()
        ad.primitive_jvps[primitive] = partial(_linear_jvp_rule, primitive)
        ad.primitive_transposes[primitive] = partial(
            _linear_transpose_rule, partial(transpose, other)
        )


def make_bilinear(
    primitive: Primitive,
    gradients: Mapping[int, Callable[..., jax.Array]],
    for_first: Callable[[Any], Spec] = lambda spec: spec,
) -> None:
    """Gives its derivatives to a primitive that is linear in each of two operands.

    `gradients` has for either's position a function of the spec, the policy, the cotangent and the
    operands, of which that one is only a type. `for_first` gives the spec for the first's tangent.
    """

    def jvp(primals: Any, tangents: Any, *, spec: Spec, implementation: Policy) -> Any:
        result = bind(primitive, spec, implementation, *primals)
        terms = [
            bind(
                primitive, spec if i else for_first(spec), implementation, *replaced(primals, i, dx)
            )
            for i, dx in enumerate(tangents)
            if i in gradients and not isinstance(dx, ad.Zero)
        ]
        return result, sum(terms[1:], terms[0])

    def transpose(dout: Any, *operands: Any, spec: Spec, implementation: Policy) -> Any:
        [i] = (i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
        nothing, like = (None,) * len(operands), operands[i].aval
        if isinstance(dout, ad.Zero):
            return nothing
        dx = gradients[i](spec, implementation, dout, *replaced(operands, i, like))
        return replaced(nothing, i, sharding.resharded(dx, like))

    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    first, second = gradients
    taylor.FACTORS[primitive] = (first,), (second,)


def _transposed(
    primitive: Primitive, spec: Spec, policy: Policy, like: ShapedArray, *operands: jax.Array
) -> jax.Array:
    # The way there may have had to drop the sharding of an axis, which the way back restores.
    return sharding.resharded(bind(primitive, spec, policy, *operands), like)


def _linear_jvp_rule(
    primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[jax.Array, Any]:
    result = primitive.bind(*primals, **params)
    if isinstance(tangents[0], ad.Zero):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, bind(
        primitive, params["spec"], params["implementation"], tangents[0], *primals[1:]
    )


def _linear_transpose_rule(transpose: Any, cotangent: Any, *operands: Any, **params: Any) -> Any:
    first = None if isinstance(cotangent, ad.Zero) else transpose(cotangent, *operands, **params)
    return [first, *(None for _ in operands[1:])]
