"""Lists what the rewrite left to XLA, with the reason that the matcher or the decision gave."""

from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxgrad._core.rules import Runs
from jaxgrad._dispatch import decision, rewritten
from jaxgrad._dispatch.decision import Route
from jaxgrad._rewrite.candidate import SHARDED, Candidate
from jaxgrad._rewrite.canonical import Graph, Node
from jaxgrad._rewrite.find import Candidates
from jaxgrad._rewrite.pattern import PATTERNS, Miss
from jaxgrad._rewrite.program import Rewrite
from jaxgrad._rewrite.select import Selection
from jaxgrad.ops.multiply.primitives import multiply_p

_HINTS = {
    decision.AUTOMATIC: "shard only the batch axis, or use explicit sharding or shard_map",
    decision.MIXES: SHARDED.hint,
}
_IN_CUSTOM_RULE = Miss(
    "it is inside a function with a custom derivative",
    "put jaxgrad.jit on that function, under its custom_jvp or custom_vjp",
)


class NearMiss(NamedTuple):
    op: str
    operands: list[Node]
    result: Node
    miss: Miss


def hint_for(route: Route) -> str | None:
    return _HINTS.get(route.reason)


def near_misses(rewrite: Rewrite) -> Iterator[NearMiss]:
    for found in reversed(rewrite.found.values()):
        yield from reversed(list(_among(found, rewrite.selection)))


def _among(found: Candidates, selection: Selection) -> Iterator[NearMiss]:
    """From the last equation back, so that a part of a larger candidate is not listed too."""
    covered = set[Node]().union(*(candidate.nodes for candidate in selection.taken(found)))
    for node in reversed(found.graph.nodes):
        judged = [c for c in found.at.get(node, ()) if c in selection.verdicts]
        judged = [c for c in judged if len(c.results) == 1] or judged
        if node in covered:
            continue
        if judged:
            covered |= judged[-1].nodes
            yield from _declined(judged[-1], selection)
        elif node in found.misses:
            name, miss = found.misses[node]
            yield NearMiss(name, list(node.given), node, miss)
        elif (
            node.eqn
            and node.eqn.primitive.name.startswith("custom_")
            and node.atom is node.eqn.outvars[0]
        ):
            for body in jaxprs_in_params(node.params):
                yield from _in_custom_rule(body)


def _declined(candidate: Candidate, selection: Selection) -> Iterator[NearMiss]:
    calls, routes = (
        rewritten.calls_in(candidate.ours),
        selection.verdicts[candidate].routes,
    )
    # XLA fuses products, and a program has hundreds. Only their gradients are of note.
    if routes and calls[-1].eqn.primitive is not multiply_p:
        miss = Miss(routes[-1].reason, hint_for(routes[-1]))
        if routes[-1].runs is not Runs.AS_WRITTEN:
            miss = Miss("the default implementation is 'xla'", "leave the default at 'auto'")
        yield NearMiss(calls[-1].op.name, candidate.operands, candidate.root, miss)


def _in_custom_rule(body: Jaxpr) -> Iterator[NearMiss]:
    names = {primitive: op for pattern in PATTERNS for primitive, op in pattern.needs.items() if op}
    for node in reversed(Graph(body).nodes):
        if node.name in names:
            yield NearMiss(names[node.name], list(node.given), node, _IN_CUSTOM_RULE)
        elif node.eqn and node.atom is node.eqn.outvars[0] and node.name != "rewritten":
            for inner in jaxprs_in_params(node.params):
                yield from _in_custom_rule(inner)
