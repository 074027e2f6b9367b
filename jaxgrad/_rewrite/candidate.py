"""A candidate is another way to compute some of a program's values, traced at their types."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad

from jaxgrad._base import internals
from jaxgrad._base.config import Policy
from jaxgrad._base.tracing import type_of, without_dead_code
from jaxgrad._core import sharding
from jaxgrad._dispatch.decision import has_kernel_for
from jaxgrad._dispatch.rewritten import calls_in
from jaxgrad._rewrite.canonical import Graph, Node, Shape, View
from jaxgrad._rewrite.match import Found
from jaxgrad._rewrite.pattern import Miss, Pattern, applying, neutral_settings, pullback

SHARDED = Miss("it works along a sharded axis", "shard only the batch axis")


class Applied(NamedTuple):
    """One of our primitives, between views of the program's values."""

    primitive: Primitive
    spec: Any
    operands: tuple[View, ...]
    results: tuple[View, ...]


@dataclass(frozen=True, eq=False)
class Candidate:
    """`f(spec, policy, *inputs)` gives its results, in the place of its `nodes`."""

    f: Callable[..., Any]
    spec: Any
    inputs: tuple[View, ...]
    results: tuple[Node, ...]
    nodes: frozenset[Node]
    is_direct: bool = False  # A call of jaxgrad. It is there already, but others may fuse with it.

    @classmethod
    def of(cls, op: Applied, *fused: Iterable[Node]) -> "Candidate":
        results = tuple(view.node for view in op.results)
        return cls(applying(op.primitive), op.spec, op.operands, results, frozenset().union(*fused))

    @classmethod
    def from_match(cls, pattern: Pattern, found: Found) -> "Candidate":
        first, shapes = found.matches[0], [shape for shape, _ in found.types]
        nodes = frozenset().union(*(m.nodes for m in found.matches))
        results = tuple(m.result for m in found.matches)
        each = zip(*(m.inputs for m in found.matches), strict=True)
        read = [
            None if i in pattern.constants else next(filter(None, views), None)
            for i, views in enumerate(each)
        ]
        if first.is_gradient:
            shapes.append(first.template.inputs[-1].shape)
        inputs = [x.reshaped(shape) for x, shape in zip(read, shapes, strict=True) if x]
        if not first.is_gradient:
            return cls(pattern.ours, found.spec, tuple(inputs), results, nodes)
        wrt = {m.template.wrt: (m.result.atom.aval, len(m.others)) for m in found.matches}
        gradients = _Gradients(
            pattern.ours, tuple(found.types), tuple(map(bool, read)), tuple(wrt.items())
        )
        others = (x for m in found.matches for x in m.others)
        return cls(gradients, found.spec, (*inputs, *others), results, nodes)

    def with_twins(self, graph: Graph) -> "Candidate":
        """Also gives the later nodes that compute its results again. XLA would have merged them,
        and cannot once only the first is ours."""
        twins = [graph.twins_of(node) for node in self.results]
        if all(len(own) == 1 for own in twins):
            return self
        f = _Repeating(self.f, tuple(map(len, twins)))
        return replace(self, f=f, results=tuple(node for own in twins for node in own))

    @functools.cached_property
    def operands(self) -> list[Node]:
        return [view.nearest() for view in self.inputs]

    @property
    def root(self) -> Node:
        return max(self.results, key=lambda node: node.position)

    @property
    def is_closed(self) -> bool:
        """Whether the program computes its results from nothing but its operands."""
        seen, pending = {node.source for node in self.operands}, list(self.results)
        given = set(seen)
        while pending:
            node = pending.pop()
            if node in seen or node.is_fixed or (node.source in given and not node.is_view):
                continue
            if not node.name:
                return False
            seen.add(node)
            pending += node.given
        return True

    def traced(self, policy: Policy) -> ClosedJaxpr | Miss:
        """From the operands to the results, in their own types."""
        types = (tuple(x.atom.aval for x in side) for side in (self.operands, self.results))
        shapes, eqn = tuple(view.shape for view in self.inputs), self.root.eqn
        return _traced(
            self.f, self.spec, policy, shapes, *types, eqn and eqn.ctx, jax.enable_x64.value
        )

    @functools.cached_property
    def ours(self) -> Any:
        return self.traced("auto")

    @functools.cached_property
    def primitive(self) -> Primitive | None:
        """That of its op, if it has just one."""
        calls = calls_in(self.ours)
        return calls[0].eqn.primitive if len(calls) == 1 else None

    @functools.cached_property
    def op(self) -> Applied | None:
        """What it is, if that is one op between reshapes."""
        if not self.primitive:
            return None
        [(eqn, _, types, inputs, outputs)] = calls_in(self.ours)
        if None in (*inputs, *outputs) or len(eqn.invars) > len(inputs):
            return None
        read = zip(inputs, types, strict=True)
        written = zip(outputs, map(type_of, eqn.outvars), strict=True)
        operands = tuple(self.inputs[i or 0].reshaped(x.shape) for i, x in read)
        results = tuple(View(self.results[i or 0], y.shape) for i, y in written)
        return Applied(eqn.primitive, eqn.params["spec"], operands, results)


@dataclass(frozen=True)
class _Repeating:
    f: Callable[..., Any]
    counts: tuple[int, ...]  # For each result.

    def __call__(self, *args: Any) -> list[jax.Array]:
        return [y for y, n in zip(self.f(*args), self.counts, strict=True) for _ in range(n)]


@dataclass(frozen=True)
class _Gradients:
    """The VJP of our op. XLA merges the forward call in it with the program's own."""

    f: Callable[..., Any]
    types: tuple[tuple[Shape, Any], ...]
    are_given: tuple[bool, ...]  # The gradients do not depend on the other inputs.
    wrt: tuple[tuple[Any, tuple[ShapedArray, int]], ...]  # Each result's type, and its other terms.

    def __call__(self, spec: Any, policy: Policy, *arrays: jax.Array) -> list[jax.Array]:
        given, wrt = iter(arrays), dict(self.wrt)

        def array(i: int, shape: Shape, dtype: Any) -> jax.Array:
            if self.are_given[i]:
                return next(given)
            if i in wrt:  # Its gradient has its sharding.
                return ad.zeros_like_aval(wrt[i][0]).reshape(shape)
            return jnp.zeros(shape, dtype)

        inputs = [array(i, *both) for i, both in enumerate(self.types)]
        _, back = pullback(functools.partial(self.f, spec, policy), list(wrt), inputs)
        gradients = back(next(given))
        return [
            functools.reduce(jnp.add, [next(given) for _ in range(others)], dx.reshape(like.shape))
            for dx, (like, others) in zip(gradients, wrt.values(), strict=True)
        ]


@functools.lru_cache(maxsize=4096)
def _traced(
    f: Callable[..., Any],
    spec: Any,
    policy: Policy,
    shapes: tuple[Shape, ...],
    operands: tuple[ShapedArray, ...],
    results: tuple[ShapedArray, ...],
    context: Any,
    x64: bool,
) -> ClosedJaxpr | Miss:
    def ours(*arrays: jax.Array) -> list[jax.Array]:
        found = f(spec, policy, *map(jnp.reshape, arrays, shapes))
        return [y.reshape(t.shape) for y, t in zip(jax.tree.leaves(found), results, strict=True)]

    try:
        traced = traced_in(context, ours, operands)
    except Exception:
        if all(aval.sharding.mesh.empty for aval in operands):
            raise
        return SHARDED  # JAX has no rule for some reshape of it.
    traced = traced.replace(jaxpr=without_dead_code(traced.jaxpr))
    for call in calls_in(traced):
        if not has_kernel_for(call.types[0].dtype, call.op.computes):
            return Miss(f"there is no kernel for {call.types[0].dtype}")
    if list(map(_essence, traced.out_avals)) != list(map(_essence, results)):
        return SHARDED if sharding.is_sharded(operands) else Miss("its result's type would change")
    return traced


def traced_in(context: Any, f: Callable[..., Any], types: Sequence[ShapedArray]) -> ClosedJaxpr:
    """As if it stood in an equation with this context, which may be inside a `shard_map`."""
    mesh, varies = sharding.mesh_of(types), any(aval.manual_axis_type.varying for aval in types)
    axes = [(name, mesh.shape[name]) for name in mesh.manual_axes] if varies else None
    tracking = internals.tracking_varying_axes() if varies else contextlib.nullcontext()
    with context.manager, neutral_settings(), tracking:
        return jax.make_jaxpr(f, axis_env=axes)(*types)


def _essence(aval: Any) -> tuple[Any, ...]:
    placement = aval.memory_space, sharding.partitions(aval), aval.manual_axis_type
    return aval.shape, aval.dtype, aval.weak_type, placement
