"""Rewrites a jaxpr, and those inside its control flow."""

import functools
from collections.abc import Callable
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxgrad._config import Choice
from jaxgrad._optimize.emit import emit, left_to_xla
from jaxgrad._optimize.graph import Graph, Op
from jaxgrad._optimize.inline import inlined
from jaxgrad._optimize.placement import INLINED_BY_XLA, Boundary, Placement
from jaxgrad._optimize.rules import RULES, own_call
from jaxgrad._tracing import without_dead_code

# Anything else that holds a jaxpr, such as a custom derivative or a Pallas kernel, is left whole.
_ENTERED = INLINED_BY_XLA | {"scan", "while", "cond"}


def rewrite(jaxpr: Jaxpr, default: Choice) -> Jaxpr:
    """Dead code goes first, since it would count as a use, and last, with what was fused."""

    @functools.cache
    def visit(value: Jaxpr | ClosedJaxpr, boundary: Boundary | None, backward: bool) -> Any:
        if isinstance(value, Jaxpr):
            return _rewrite_level(Graph(inlined(value), backward), boundary, default, visit)
        return value.replace(jaxpr=visit(value.jaxpr, boundary, backward))

    return without_dead_code(visit(without_dead_code(jaxpr), None, False))


def _rewrite_level(
    graph: Graph, boundary: Boundary | None, default: Choice, visit: Callable[..., Any]
) -> Jaxpr:
    candidates = list(filter(_is_candidate, graph.eqns))
    for rule in RULES:
        for eqn in candidates:
            if op := rule(graph, eqn):
                graph.offer(op)

    placement = Placement(graph, boundary, default)
    taken: dict[Var, list[JaxprEqn]] = {}

    def consider(op: Op) -> None:
        first, *others = (view.atom for view in op.results)
        choice = placement.choice(op)
        if choice and (emitted := emit(op, choice, graph.equation_of(op))):
            taken.update({first: emitted} | {var: [] for var in others})
        else:
            for part in op.parts:
                consider(part)

    for var, op in graph.ops.items():
        if var is op.results[0].atom:
            consider(op)

    eqns: list[JaxprEqn] = []
    for eqn in graph.eqns:
        if eqn.outvars and eqn.outvars[0] in taken:
            eqns += taken[eqn.outvars[0]]
        elif eqn.primitive.name in _ENTERED:
            context = placement.boundary(eqn), graph.is_backward(eqn)
            params = {k: _map_jaxprs(visit, value, *context) for k, value in eqn.params.items()}
            eqns.append(eqn.replace(params=params))
        elif (op := own_call(graph, eqn)) and _is_candidate(eqn) and not placement.choice(op):
            eqns.append(left_to_xla(eqn))
        else:
            eqns.append(eqn)
    return graph.jaxpr.replace(eqns=eqns)


def _is_candidate(eqn: JaxprEqn) -> bool:
    """Rules see only equations on arrays whose sizes are known and not zero."""
    return bool(eqn.outvars) and all(
        isinstance(x.aval, ShapedArray) and all(type(n) is int and n > 0 for n in x.aval.shape)
        for x in (*eqn.invars, *eqn.outvars)
    )


def _map_jaxprs(f: Callable[..., Any], value: Any, *context: Any) -> Any:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return f(value, *context)
    if type(value) is tuple:
        return tuple(_map_jaxprs(f, item, *context) for item in value)
    return value
