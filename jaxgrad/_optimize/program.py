"""Rewrites a jaxpr, and those inside its control flow."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxgrad._config import Choice
from jaxgrad._optimize.emit import emit, left_to_xla
from jaxgrad._optimize.graph import Graph
from jaxgrad._optimize.inline import inlined
from jaxgrad._optimize.memory import INLINED_BY_XLA, Boundary, Memory
from jaxgrad._optimize.placement import place
from jaxgrad._optimize.rules import RULES, own_call
from jaxgrad._tracing import without_dead_code

_Visit = Callable[..., Any]

_LOOPS = frozenset({"scan", "while"})

# Anything else that holds a jaxpr, such as a custom derivative or a Pallas kernel, is left whole.
_ENTERED = INLINED_BY_XLA | _LOOPS | {"cond"}


class _Context(NamedTuple):
    """What a jaxpr knows of the program around it."""

    boundary: Boundary | None = None
    backward: bool = False
    in_loop: bool = False


def rewrite(jaxpr: Jaxpr, default: Choice) -> Jaxpr:
    """Dead code goes first, since it would count as a use, and last, with what was fused."""

    @functools.cache
    def visit(value: Jaxpr | ClosedJaxpr, context: _Context) -> Any:
        if isinstance(value, Jaxpr):
            return _rewrite_level(inlined(value), context, default, visit)
        return value.replace(jaxpr=visit(value.jaxpr, context))

    return without_dead_code(visit(without_dead_code(jaxpr), _Context()))


def _rewrite_level(jaxpr: Jaxpr, context: _Context, default: Choice, visit: _Visit) -> Jaxpr:
    graph, memory = Graph(jaxpr, context.backward), Memory(jaxpr, context.boundary)
    candidates = list(filter(_is_candidate, jaxpr.eqns))
    for rule in RULES:
        for eqn in candidates:
            if op := rule(graph, eqn):
                graph.offer(op)

    # The equations that take the place of each variable's own.
    replacements: dict[Var, list[JaxprEqn]] = {
        eqn.outvars[0]: [left_to_xla(eqn)] for eqn in candidates if own_call(graph, eqn)
    }
    for op, choice in place(graph, memory, default, context.in_loop).items():
        first, *others = (view.atom for view in op.results)
        if emitted := emit(op, choice, graph.equation_of(op)):
            replacements |= {first: emitted} | {var: [] for var in others}
        elif own_call(graph, eqn := graph.equation_of(op)):
            del replacements[first]  # Its lowering knows what to do with these types.

    eqns: list[JaxprEqn] = []
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _ENTERED:
            in_loop = context.in_loop or eqn.primitive.name in _LOOPS
            inner = _Context(memory.boundary(eqn), graph.is_backward(eqn), in_loop)
            eqn = eqn.replace(params={k: _visited(v, inner, visit) for k, v in eqn.params.items()})
        eqns += replacements.get(eqn.outvars[0], [eqn]) if eqn.outvars else [eqn]
    return jaxpr.replace(eqns=eqns)


def _is_candidate(eqn: JaxprEqn) -> bool:
    """Rules see only equations on arrays whose sizes are known and not zero."""
    return bool(eqn.outvars) and all(
        isinstance(x.aval, ShapedArray) and all(type(n) is int and n > 0 for n in x.aval.shape)
        for x in (*eqn.invars, *eqn.outvars)
    )


def _visited(param: Any, context: _Context, visit: _Visit) -> Any:
    if isinstance(param, Jaxpr | ClosedJaxpr):
        return visit(param, context)
    if type(param) is tuple:
        return tuple(_visited(item, context, visit) for item in param)
    return param
