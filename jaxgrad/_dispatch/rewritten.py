"""The equation that the rewrite puts in: our ops, with the program's own equations beside them.

Lowering takes one or the other. Any other transformation sees our ops, as if they were called.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var, jaxpr_as_fun
from jax.interpreters import ad

from jaxgrad._base import internals
from jaxgrad._base.config import Policy
from jaxgrad._base.tracing import type_of
from jaxgrad._core.neighbours import Neighbours, Place
from jaxgrad._core.op import OPS, Op
from jaxgrad._core.rules import Runs
from jaxgrad._core.site import Partitioning, Site
from jaxgrad._dispatch import decision
from jaxgrad._dispatch.decision import Route

# Names our ops once a transformation has taken them out, so that `explain` can tell them apart.
SCOPE = "jaxgrad.rewritten"


class Settled(NamedTuple):
    """The route of each op, and the neighbours that it rests on."""

    routes: tuple[Route, ...]
    neighbours: Neighbours


@dataclass(frozen=True, eq=False, repr=False)
class Fallback:
    """What goes with our ops. It is no jaxpr itself, so that tools do not count its ops too."""

    original: Jaxpr
    policy: Policy
    # None unless the program is whole. A caller could still cast a mask or write a result back.
    settled: Settled | None

    @property
    def has_direct_calls(self) -> bool:
        """Their neighbours would not be known, so the op that they were fused into stays."""
        return any(eqn.primitive in OPS for eqn in self.original.eqns)

    def __repr__(self) -> str:
        return f"<{len(self.original.eqns)} equations>"

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(self.original, (), *operands)


class Call(NamedTuple):
    """One of our ops in a jaxpr, and which of its inputs and outputs it has, but for reshapes."""

    eqn: JaxprEqn
    op: Op
    types: list[ShapedArray]
    inputs: list[int | None]
    outputs: list[int | None]

    def among(self, outer: Neighbours) -> Neighbours:
        """Its neighbours, given those of the whole jaxpr."""
        inner = Place.SLICED if set(outer.results) == {Place.SLICED} else Place.FUSABLE
        return dataclasses.replace(
            outer,
            operands=tuple(Place.FUSABLE if i is None else outer.operands[i] for i in self.inputs),
            results=tuple(inner if i is None else outer.results[i] for i in self.outputs),
        )


@functools.lru_cache(maxsize=4096)
def calls_in(ours: ClosedJaxpr) -> list[Call]:
    jaxpr, sources = ours.jaxpr, dict[Any, Any]()

    def source(x: Any) -> Any:
        return sources.get(x, x) if isinstance(x, Var) else None

    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "reshape":
            sources[eqn.outvars[0]] = source(eqn.invars[0])
    inputs = {x: i for i, x in enumerate(jaxpr.invars)}
    outputs = {source(x): i for i, x in enumerate(jaxpr.outvars)}
    calls = []
    for eqn in jaxpr.eqns:
        if op := OPS.get(eqn.primitive):
            read = eqn.invars[: op.arity]
            ends = [inputs.get(source(x)) for x in read], list(map(outputs.get, eqn.outvars))
            calls.append(Call(eqn, op, list(map(type_of, read)), *ends))
    return calls


def routes_of(
    ours: ClosedJaxpr, policy: Policy, site: Site, outer: Neighbours
) -> tuple[Route, ...]:
    return tuple(
        decision.decide(c.op, c.eqn.params["spec"], c.types, policy, site, c.among(outer), True)
        for c in calls_in(ours)
    )


def pays(routes: Sequence[Route], site: Site) -> bool:
    """With no op of ours, it is a way of writing that XLA:CPU runs faster."""
    if not routes:
        return site.platform == "cpu" and site.partitioning is not Partitioning.AUTOMATIC
    return any(route.runs is not Runs.AS_WRITTEN for route in routes)


@functools.lru_cache(maxsize=4096)
def routed(ours: ClosedJaxpr, routes: tuple[Route, ...]) -> Callable[..., Any]:
    """Our ops, each carrying its route. It is a `jit`, so that like layers are lowered once."""
    new = {
        call.eqn: call.eqn.replace(params={**call.eqn.params, "implementation": route})
        for call, route in zip(calls_in(ours), routes, strict=True)
    }
    jaxpr = ours.jaxpr.replace(eqns=[new.get(eqn, eqn) for eqn in ours.jaxpr.eqns])

    def rewritten(*operands: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(jaxpr, ours.consts, *operands)

    return jax.jit(rewritten)


class _Rewritten(Primitive):
    multiple_results = True

    def bind(self, *operands: Any, **params: Any) -> Any:
        if internals.is_staging():
            return super().bind(*operands, **params)
        with jax.named_scope(SCOPE):
            return jaxpr_as_fun(params["ours"])(*operands)


def _transpose(cotangents: Any, *operands: Any, ours: ClosedJaxpr, fallback: Fallback) -> Any:
    def f(linear: dict[int, jax.Array]) -> list[jax.Array]:
        return jaxpr_as_fun(ours)(*(linear.get(i, x) for i, x in enumerate(operands)))

    linear = (i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
    pullback = jax.vjp(f, {i: ad.zeros_like_aval(operands[i].aval) for i in linear})[1]
    (gradients,) = pullback(list(map(ad.instantiate_zeros, cotangents)))
    return list(map(gradients.get, range(len(operands))))


rewritten_p = _Rewritten("rewritten")
rewritten_p.def_abstract_eval(lambda *_, ours, fallback: ours.out_avals)
ad.primitive_transposes[rewritten_p] = _transpose
