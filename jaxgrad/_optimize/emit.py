"""Turns an offer into equations, unless that would change a type."""

import functools
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, Var

from jaxgrad import _sharding
from jaxgrad._config import Choice
from jaxgrad._lowering import has_kernel_for
from jaxgrad._optimize.flips import FLIPS
from jaxgrad._optimize.graph import Op, Shape, without_units
from jaxgrad._primitive import RULES


def emit(op: Op, choice: Choice, at: JaxprEqn) -> list[JaxprEqn] | None:
    """The equations for `op`, with the source and the context of `at`."""
    types = _types(
        op.primitive,
        op.spec,
        tuple((view.atom.aval, view.shape) for view in op.operands),
        tuple((view.atom.aval, view.shape) for view in op.results),
    )
    if types is None:
        return None

    def reshape(x: Any, y: Any) -> JaxprEqn:
        sharding = y.aval.sharding if _sharding.is_sharded([y.aval]) else None
        params = {"new_sizes": y.aval.shape, "dimensions": None, "sharding": sharding}
        return at.replace([x], [y], lax.reshape_p, params)

    if op.primitive in FLIPS and not op.spec.axes:
        return [reshape(op.operands[0].atom, op.results[0].atom)]
    atoms = [view.atom for view in op.operands + op.results]
    own = [x if x.aval.shape == t.shape else Var(t) for x, t in zip(atoms, types, strict=True)]
    n, pairs = len(op.operands), list(zip(atoms, own, strict=True))
    return [
        *(reshape(atom, operand) for atom, operand in pairs[:n] if atom is not operand),
        at.replace(own[:n], own[n:], op.primitive, {"spec": op.spec, "implementation": choice}),
        *(reshape(result, atom) for atom, result in pairs[n:] if atom is not result),
    ]


def left_to_xla(eqn: JaxprEqn) -> JaxprEqn:
    """One of our own equations, as something that XLA can fuse."""
    if eqn.primitive in FLIPS:  # Its XLA version ends in a barrier, for want of knowing its reader.
        return eqn.replace(primitive=lax.rev_p, params={"dimensions": eqn.params["spec"].axes})
    return eqn.replace(params={**eqn.params, "implementation": "xla"})


@functools.lru_cache(maxsize=4096)
def _types(
    primitive: Primitive,
    spec: Any,
    operands: tuple[tuple[ShapedArray, Shape], ...],
    results: tuple[tuple[ShapedArray, Shape], ...],
) -> list[ShapedArray] | None:
    """The types of the views, if the primitive takes those operands and gives those results."""
    rules = RULES[primitive]
    views = [_reshaped(*view) for view in operands + results]
    types = [aval for aval in views if aval is not None]
    if len(types) < len(views) or not has_kernel_for(types[0].dtype, rules.computes):
        return None
    taken, wanted = types[: len(operands)], types[len(operands) :]
    if not _are_aligned(spec, taken):
        return None
    given = rules.as_list(rules.types(spec, *taken))
    return types if list(map(_essence, given)) == list(map(_essence, wanted)) else None


def _essence(aval: ShapedArray) -> tuple[Any, ...]:
    sharding = _sharding.partitions(aval), aval.manual_axis_type
    return aval.shape, aval.dtype, aval.weak_type, aval.memory_space, sharding


def _reshaped(aval: ShapedArray, shape: Shape) -> ShapedArray | None:
    """A sharded array only gains and loses unit axes, which moves nothing between devices."""
    if _sharding.has_pending_reduction(aval) or 0 in aval.shape:
        return None
    if aval.shape == shape:
        return aval
    if _sharding.is_sharded([aval]) and without_units(aval.shape) != without_units(shape):
        return None
    entries = (e for n, e in zip(aval.shape, _sharding.partitions(aval), strict=True) if n != 1)
    spec = jax.P(*(None if n == 1 else next(entries, None) for n in shape))
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=spec))


def _are_aligned(spec: Any, operands: list[ShapedArray]) -> bool:
    """Whether the operands are as `bind` would leave them, and each shard can go on alone."""
    entries = _sharding.common_partitions(operands)
    return entries == _sharding.kept_partitions(spec, operands) and all(
        _sharding.partitions(aval) == tuple(_sharding.following(aval.shape, entries))
        and aval.manual_axis_type == operands[0].manual_axis_type
        for aval in operands
    )
