"""Turns a candidate into one equation, which holds both our ops and the ones that they replace."""

from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxpr_as_fun

from jaxgrad._base.config import Policy
from jaxgrad._core import sharding
from jaxgrad._dispatch.rewritten import Fallback, Settled, rewritten_p
from jaxgrad._rewrite.candidate import Candidate, traced_in
from jaxgrad._rewrite.canonical import Graph
from jaxgrad.ops.primitive import introduce_primitives

# A candidate that cannot stand at its first result is moved over at most this many equations.
_MOST_BETWEEN = 512


def place_of(candidate: Candidate, graph: Graph) -> int | None:
    """That of a result, which is after all of its operands. Readers of the others will wait."""
    ready = max((node.position for node in candidate.operands), default=-1)
    positions = sorted(node.position for node in candidate.results)
    place = next((position for position in positions if position > ready), None)
    if place is None or place - positions[0] > _MOST_BETWEEN:
        return None
    waiting = {node.atom for node in candidate.results}
    for eqn in graph.jaxpr.eqns[positions[0] + 1 : place]:
        if any(isinstance(x, Var) and x in waiting for x in eqn.invars):
            if eqn.effects:
                return None
            waiting.update(eqn.outvars)
    given = (node.atom for node in candidate.operands if isinstance(node.atom, Var))
    return place if waiting.isdisjoint(given) else None


def emit(
    candidate: Candidate, graph: Graph, policy: Policy, settled: Settled | None
) -> dict[JaxprEqn, list[JaxprEqn]]:
    """What stands in the place of each result's equation."""
    at = graph.jaxpr.eqns[place_of(candidate, graph) or 0]
    ours: Any = candidate.traced(policy)
    operands, results = ([x.atom for x in side] for side in (candidate.operands, candidate.results))
    if policy == "jax":
        [call] = traced_in(at.ctx, jax.jit(jaxpr_as_fun(ours)), ours.in_avals).eqns
        primitive, params = call.primitive, call.params
    else:
        introduce_primitives()
        fallback = Fallback(_original(candidate, graph), policy, settled)
        primitive, params = rewritten_p, {"ours": ours, "fallback": fallback}
    gone = {graph.jaxpr.eqns[node.position]: list[JaxprEqn]() for node in candidate.results}
    return gone | {at: [at.replace(operands, results, primitive, params)]}


def _original(candidate: Candidate, graph: Graph) -> Jaxpr:
    """The program's equations from the operands to the results.

    Where they read an operand's twin, that is made of the operand.
    """
    given = {node.source: node for node in reversed(candidate.operands)}
    first = {node: i for i, node in reversed(list(enumerate(candidate.operands)))}
    eqns: dict[int, JaxprEqn] = {}
    pending, seen = list(candidate.results), set(candidate.operands)
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if not node.is_view and node.source in given:
            eqns[-1 - len(seen)] = _reshape(given[node.source].atom, node.atom, candidate.root.eqn)
        else:
            assert node.eqn, "a candidate must read nothing but its operands"
            eqns[node.position] = node.eqn
            pending += [x for x in node.given if isinstance(x.atom, Var)]
    invars = [
        x.atom if first[x] == i and isinstance(x.atom, Var) else Var(x.atom.aval)
        for i, x in enumerate(candidate.operands)
    ]
    return graph.jaxpr.replace(
        constvars=[],
        invars=invars,
        outvars=[node.atom for node in candidate.results],
        eqns=[eqns[position] for position in sorted(eqns)],
        effects=frozenset(),
    )


def _reshape(x: Any, y: Var, at: Any) -> JaxprEqn:
    aval: Any = y.aval
    placed = aval.sharding if sharding.is_sharded([aval]) else None
    params = {"new_sizes": aval.shape, "dimensions": None, "sharding": placed}
    return at.replace([x], [y], jax.lax.reshape_p, params)
